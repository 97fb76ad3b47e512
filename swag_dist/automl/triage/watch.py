"""What `monitor` counts of new examples, and the reference from the run that it compares them with."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from swag_dist.automl.triage.drift import Change, Sample, compare, compare_rise
from swag_dist.core.store.tensors import read_tensors
from swag_dist.errors import UsageError
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.training.data.examples import GROUP, ROW, Examples, Keys, effective_count
from swag_dist.training.data.labels import normalize_label
from swag_dist.training.data.schema.drift import Histogram
from swag_dist.training.data.splitting import NO_GROUP
from swag_dist.training.tasks.regression import Z_95

LEAST_EXAMPLES = 30  # independent ones, below which only a vast change would show
_RANKS = 20
# The estimate is withheld above this share of `unfamiliar` rows, or this mean `unfamiliarity`.
_MOST_UNFAMILIAR, _MOST_UNFAMILIARITY = 0.1, 0.7
# Out of fold only single chains are seen. Their mixture may have up to this much less error than they suggest.
_MIXING_GAIN = 0.2
_FLAG = Histogram("unfamiliar", ["familiar", "unfamiliar"], is_ordered=False)
RANK = Histogram(
    "unfamiliarity",
    [f"{rank / _RANKS:.2f}–{(rank + 1) / _RANKS:.2f}" for rank in range(_RANKS)],
    is_ordered=False,
)


@dataclass
class Tally:
    """What `monitor` has counted of all new examples, or of those of one period."""

    counts: dict[int, NDArray[Any]] = field(default_factory=dict)  # for each of the histograms
    groups: list[Keys] = field(default_factory=list)
    examples: int = 0
    unfamiliar: int = 0
    unfamiliarity: float = 0.0  # this and the next are sums
    expected_error: float = 0.0

    def add(self, other: "Tally") -> None:
        self.counts = {
            index: added + self.counts.get(index, 0) for index, added in other.counts.items()
        }
        self.groups += other.groups
        self.examples += other.examples
        self.unfamiliar += other.unfamiliar
        self.unfamiliarity += other.unfamiliarity
        self.expected_error += other.expected_error

    @property
    def independent(self) -> float:
        return effective_count(np.concatenate(self.groups))


class Watch:
    """Compares new examples with a run's training data.

    A table is watched by its columns, and other data by its unfamiliarity and its predicted classes.

    `ignored` is a column that may move, as it tells the time.
    """

    def __init__(self, predictor: Predictor, ignored: str | None) -> None:
        run, self._spec = predictor.stored, predictor.spec
        columns, familiarity = run.record.columns, run.record.familiarity
        if not (familiarity or columns) or (self._spec.histograms() and not columns):
            raise UsageError(
                "This run has nothing to compare new data with. To add that, run: "
                f"swag-dist evaluate {run.folder.root} evaluate.familiar_level=0.99 --replace"
            )
        file = run.method(predictor.method).outcomes
        self._outcomes = (
            {
                name: tensor.double().numpy()
                for name, tensor in read_tensors(run.files, file).items()
            }
            if file
            else {}
        )
        ensemble = run.method(predictor.method).ensemble
        recipe = ensemble.network_recipe
        self._gain = _MIXING_GAIN if ensemble.trees or (recipe and recipe.mixture) else 0
        self.importance = columns.importance if columns else {}
        self._columns, self._ignored = self._spec.histograms(), normalize_label(ignored or "")
        self._references = [
            (histogram, Sample(np.array(columns.counts[histogram.name]), columns.independent))
            for histogram in self._columns
            if columns
        ]
        if familiarity:
            held_out = len(
                self._outcomes.get("doubt", read_tensors(run.files, familiarity.file)["held_out"])
            )
            self._references.append(
                (_FLAG, Sample(np.array([familiarity.level, 1 - familiarity.level]), held_out))
            )
            if familiarity.network or not self._columns:
                self._references.append((RANK, Sample(np.ones(_RANKS), held_out)))
        if (
            "predicted" in self._outcomes
            and self._spec.classes
            and (run.record.backbone or not self._columns)
        ):
            counts = np.bincount(
                self._outcomes["predicted"].astype(int), minlength=len(self._spec.classes)
            )
            labels = Histogram("predicted label", self._spec.classes, is_ordered=False)
            self._references.append((labels, Sample(counts, counts.sum())))
        self.measure = {"classification": "accuracy", "regression": "rmse"}.get(self._spec.task)
        if not {"confidence", "std"} & set(predictor.columns):
            self.measure = None

    def tally(self, block: Examples, frame: pd.DataFrame) -> Tally:
        bins = self._spec.bins(block)
        for histogram, _ in self._references[len(bins) :]:
            if histogram is _FLAG:
                bins.append(frame["unfamiliar"].to_numpy(np.intp))
            elif histogram is RANK:
                bins.append(
                    (frame["unfamiliarity"] * _RANKS).to_numpy(np.intp).clip(max=_RANKS - 1)
                )
            else:
                bins.append(pd.Index(histogram.labels).get_indexer(frame["label"]))
        keys = (
            block[ROW].astype(np.uint64)
            if self._spec.repeats_by_chance
            else self._spec.keys_of_inputs(block)
        )
        ids = block.get(GROUP, keys)
        expected = {"accuracy": lambda: 1 - frame["confidence"], "rmse": lambda: frame["std"] ** 2}
        return Tally(
            {
                index: np.bincount(example_bins, minlength=len(histogram.labels)).astype(np.int32)
                for index, (example_bins, (histogram, _)) in enumerate(
                    zip(bins, self._references, strict=True)
                )
            },
            [np.where(ids == NO_GROUP, keys, ids)],
            len(frame),
            int(np.sum(frame.get("unfamiliar", 0))),
            float(np.sum(frame.get("unfamiliarity", 0))),
            float(expected[self.measure]().sum()) if self.measure else 0.0,
        )

    def changes(self, tally: Tally) -> tuple[list[Change], list[Change]]:
        """Test what has changed. Return the columns' tests, and those of all else."""
        columns, others, independent = [], [], tally.independent
        for index, (histogram, before) in enumerate(self._references):
            now = Sample(tally.counts[index], independent)
            if index >= len(self._columns):
                change = (compare_rise if histogram is RANK else compare)(histogram, before, now)
                is_fewer = histogram is _FLAG and now.shares[1] < before.shares[1]
                others.append(replace(change, moved=0.0) if is_fewer else change)
            elif normalize_label(histogram.name) != self._ignored:
                columns.append(compare(histogram, before, now))
        return columns, others

    def estimate(self, tally: Tally) -> dict[str, Any]:
        """Estimate the error on new examples without their labels.

        It is the calibrated predictions' own expectation, corrected by how far off that was on held-out
        examples.
        """
        if self.measure is None or not {"doubt", "error"} <= self._outcomes.keys():
            return {
                "withheld": "It needs one class or one number an example, and held-out examples."
            }
        share, rank = tally.unfamiliar / tally.examples, tally.unfamiliarity / tally.examples
        if share > _MOST_UNFAMILIAR or rank > _MOST_UNFAMILIARITY + 0.6 / math.sqrt(tally.examples):
            why = f"{share:.0%} of the examples are unfamiliar, and the mean unfamiliarity is {rank:.2f}, not 0.50."
            return {
                self.measure: None,
                "interval": None,
                "withheld": f"{why} The model's confidence can't be trusted there.",
            }
        expected, doubt, error = (
            tally.expected_error / tally.examples,
            self._outcomes["doubt"],
            self._outcomes["error"],
        )
        reach = Z_95 * math.sqrt(1 / tally.independent + 1 / len(error))
        if self.measure == "accuracy":
            middle = 1 - expected - (error - doubt).mean()
            reach *= (error - doubt).std() * math.sqrt(max(1, expected / max(doubt.mean(), 1e-9)))
            low, middle, high = np.clip(
                [middle - reach, middle, middle + reach + self._gain * expected], 0, 1
            ).tolist()
        else:
            ratio = (error**2).mean() / (doubt**2).mean()
            reach *= (error**2 - ratio * doubt**2).std() / (error**2).mean()
            low, middle, high = np.sqrt(
                ratio * expected * np.exp([-reach - self._gain, 0, reach])
            ).tolist()
        return {self.measure: middle, "interval": [low, high], "withheld": None}
