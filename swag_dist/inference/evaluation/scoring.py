"""Scores one fitted method on every split, keeping only a few numbers an example."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.inference.calibration.conformal import (
    Conformal,
    conformal_scores,
    kind_for,
    resampled,
    tie_breakers,
    with_allowance,
)
from swag_dist.inference.calibration.quantiles import Knots, fit_knots, for_a_mixture
from swag_dist.inference.calibration.temperature import Temperature, evidence_ratio
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Block
from swag_dist.inference.ensembles.splits import Scores, SplitScorer
from swag_dist.inference.evaluation import coverage
from swag_dist.inference.evaluation.corrupted import corruption_figures
from swag_dist.inference.evaluation.intervals import error_interval
from swag_dist.inference.evaluation.predicted import count_pairs, pair_columns
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.data.corrupted import CORRUPTED, CorruptedSplit
from swag_dist.training.data.examples import effective_count
from swag_dist.training.data.module import Split
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.metrics import auroc, risk_by_coverage
from swag_dist.training.tasks.regression import Regression

# Further numbers to keep of a block, from its rows, averaged statistics (n, m) and targets.
_Extra = Callable[[slice, Tensor, Tensor], dict[str, Tensor]]
_CURVE_POINTS, _PIT_BINS, _MIXED_ROWS = 50, 10, 1000


@dataclass(frozen=True)
class Scored:
    """What scoring a method has found."""

    metrics: dict[str, dict[str, float]]  # by split
    entries: dict[str, dict[str, Any]]  # by table of `results.json`
    warnings: list[str]
    conformal: Conformal | None
    losses: Tensor  # (n,): the NLL of each example of the judged split
    outcomes: dict[str, Tensor]  # for `--max-error`, if there are held-out examples
    knots: Knots
    corrupted_losses: list[float]  # the NLL of each corrupted example, if there are any


def temperature_warnings(
    splits: SplitScorer, ensemble: Ensemble, temperature: Temperature
) -> list[str]:
    """Say if there were too few examples for the temperature that was fitted."""
    task = splits.scorer.task
    if type(task).temper is Task.temper:
        return []
    averaged, targets = splits.fitting_examples(ensemble)
    ratio = evidence_ratio(task, temperature.apply(task, averaged), targets, 1.0)
    return coverage.weak_temperature_warning(ratio, splits.splits["validation"].examples)


class MethodScoring:
    """Scores one fitted method on every split. Create it, and call `run`, on every rank.

    With `guarantees`, held-out validation data gives conformal thresholds, which the test set then
    checks. Without validation data, `conformal` can bring thresholds that were fitted earlier.

    `knots` recalibrate a regression's quantiles. With None they are fitted on the validation data.
    """

    def __init__(
        self,
        splits: SplitScorer,
        settings: EvaluateConfig,
        ensemble: Ensemble,
        temperature: Temperature,
        *,
        guarantees: bool,
        conformal: Conformal | None = None,
        knots: Sequence[tuple[float, float]] | None = (),
    ) -> None:
        self._splits, self._settings, self._task = splits, settings, splits.scorer.task
        self._ensemble, self._temperature, self._conformal = ensemble, temperature, conformal
        self._guarantees = guarantees and len(splits.rows.held_out) > 0
        self._kind = kind_for(settings.conformal, self._task)
        self._warnings: list[str] = []
        self._knots = knots
        self._applied_knots = list(map(tuple, knots or ()))

    def run(self) -> Scored:
        splits, outcomes = self._splits, {}
        splits.prefetch(self._ensemble)
        knots = self._recalibrate_quantiles()
        scores: dict[str, Scores] = {}
        if splits.has_validation:
            scores["validation"] = self._score("validation", self._conformal_columns)
            if self._guarantees:
                self._fit_conformal(scores["validation"])
                outcomes = self._outcomes(scores["validation"])
        judged = scores[splits.judged] = self._score(splits.judged, self._judging_columns)
        metrics = {name: split_scores.metrics() for name, split_scores in scores.items()}
        for name in splits.splits:
            if name not in scores and name not in ("ood", CORRUPTED):
                metrics[name] = self._score(name, lambda *_: {}).metrics()
        entries = self._judged_entries(judged) if judged.finite else {}
        entries["cost"] = {
            "forward_passes": self._ensemble.passes_on(splits.judged),
            "prediction_seconds": splits.seconds.get(self._ensemble, 0.0),
        }
        corrupted_losses = []
        if isinstance(corrupted := splits.splits.get(CORRUPTED), CorruptedSplit):
            found = self._score(CORRUPTED, self._coverage_columns)
            if found.finite:
                entries["corrupted"] = corruption_figures(found, corrupted)
                corrupted_losses = found.losses.tolist()
        return Scored(
            metrics,
            entries,
            self._warnings,
            self._conformal,
            judged.losses,
            outcomes,
            knots,
            corrupted_losses,
        )

    def _recalibrate_quantiles(self) -> Knots:
        """Score with the knots from now on, and return those that `predict` should use."""
        task, splits = self._task, self._splits
        if not isinstance(task, Regression):
            return []
        if self._knots is not None:
            self._task = task.with_knots(self._knots) if self._knots else task
            return list(self._knots)
        averaged, targets = splits.fitting_examples(self._ensemble)
        scores = task.scores_to_fit(self._temperature.apply(task, averaged), targets)
        if not scores.isfinite().all():
            return []
        if isinstance(splits.fitting_weights, Tensor):
            scores = scores[resampled(torch.arange(len(scores)), splits.fitting_weights)]
        validation = splits.splits["validation"]
        groups = validation.metadata.get("groups")
        share = 1 if groups is None else effective_count(groups) / len(groups)
        self._task = task.with_knots(knots := fit_knots(scores.numpy(), share * len(scores)))
        self._applied_knots = list(map(tuple, knots))
        if "folds" in validation.metadata and self._ensemble.is_mixture:
            return for_a_mixture(knots, *self._in_sample_scores(task, validation))
        return knots

    def _in_sample_scores(self, task: Regression, validation: Split) -> list[NDArray[Any]]:
        """Of some rows: under the next chain to the one that left them out, and under all the others."""
        chosen = (
            torch.arange(validation.examples) % math.ceil(validation.examples / _MIXED_ROWS) == 0
        )
        batches, chains = list(validation.only(chosen)()), self._ensemble.chains
        block, folds = (
            Block(lambda: batches),
            torch.from_numpy(validation.metadata["folds"])[chosen].long(),
        )
        each = torch.stack(  # (chains, n, m)
            [
                self._splits.scorer.average(self._ensemble.of_fold(c), [block])[0]
                for c in range(chains)
            ]
        )
        rows, targets = torch.arange(len(folds)), torch.cat([batch["y"] for batch in batches]).cpu()
        single, mixed = (
            each[(folds + 1) % chains, rows],
            (each.sum(0) - each[folds, rows]) / (chains - 1),
        )
        return [
            task.scores_to_fit(self._temperature.apply(task, averaged), targets).numpy()
            for averaged in (single, mixed)
        ]

    def _score(self, split: str, extra: _Extra) -> Scores:
        """Return a split's `example_scores`, and the `extra` columns."""
        splits, temperature = self._splits, self._temperature
        examples, weights = (
            splits.splits[split].examples,
            splits.splits[split].metadata.get("weights"),
        )
        scores = Scores(self._task, examples, weights)
        known: dict[str, Tensor] = splits.once(
            self._ensemble, split, (temperature, *self._applied_knots), dict
        )
        for rows, averaged, targets in splits.blocks(self._ensemble, split):
            averaged = temperature.apply(self._task, averaged)
            # The labels of out-of-domain examples aren't the model's classes.
            is_scored = split != "ood" and not known
            more = extra(rows, averaged, targets)
            scores.add(averaged, targets if is_scored else None, **more)
        if not known:
            known |= {name: column for name, column in scores.columns.items() if name not in more}
        scores.columns |= known
        return scores

    def _labels(self, targets: Tensor) -> dict[str, Tensor]:
        return {"label": targets} if self._task.spec.classes and targets.ndim == 1 else {}

    def _conformal_columns(
        self, rows: slice, averaged: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        if not self._guarantees:
            return {}
        examples = self._splits.splits["validation"].examples
        uniform = tie_breakers(examples, self._settings.seed)[rows]
        found = conformal_scores(self._kind, self._task, averaged, targets, uniform)
        columns = {"conformal_score": found, "predicted": self._task.predicted_class(averaged)}
        return {
            name: values for name, values in columns.items() if values is not None
        } | self._labels(targets)

    def _fit_conformal(self, validation: Scores) -> None:
        level, used = self._settings.conformal_level, self._splits.rows
        if level is None or "conformal_score" not in validation.columns:
            return
        parts = [used.spare, used.held_out]
        if validation.weights is not None:
            parts = [resampled(part, validation.weights[part]) for part in parts]
        rows = torch.cat(parts)
        scores = validation.columns["conformal_score"][rows]
        labels = (
            validation.columns["label"][rows] if "label" in validation.columns else torch.empty(0)
        )
        if not scores.isfinite().all():
            return
        strict = level
        if used.overlap and isinstance(self._task, Regression):
            strict = with_allowance(level, len(scores))
        self._conformal = Conformal.fit(
            self._kind, strict, self._task, scores, labels, 0 if used.overlap else len(parts[0])
        )
        if self._conformal.threshold is None:
            names = self._task.spec.classes or self._task.spec.labels or []
            self._warnings += coverage.rare_classes_warning(self._conformal, level, names)

    def _outcomes(self, validation: Scores) -> dict[str, Tensor]:
        """Of one example of each group."""
        if not validation.finite or not {"doubt", "error"} <= validation.columns.keys():
            return {}
        used = self._splits.rows
        rows = torch.cat([used.spare, used.held_out]).sort().values
        names = [name for name in ("doubt", "error", "predicted") if name in validation.columns]
        held_out = torch.isin(rows, used.held_out)
        return {name: validation.columns[name][rows] for name in names} | {"held_out": held_out}

    def _uncertainty_column(
        self, rows: slice, averaged: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        parts = self._task.uncertainty(averaged) if "ood" in self._splits.splits else None
        if parts is None:
            return {}
        return {"uncertainty": parts[0] + parts[1], "model_uncertainty": parts[1]}

    def _coverage_columns(
        self, rows: slice, averaged: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        return self._conformal.assess(self._task, averaged, targets) if self._conformal else {}

    def _judging_columns(self, rows: slice, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        columns = self._uncertainty_column(rows, averaged, targets)
        if self._guarantees or not self._splits.has_validation:  # so it may be the default
            columns |= pair_columns(self._task, averaged, targets)
        if self._conformal:
            columns |= self._conformal.assess(self._task, averaged, targets) | self._labels(targets)
        return columns

    def _judged_entries(self, scores: Scores) -> dict[str, dict[str, Any]]:
        """Reliability, risk, conformal coverage and out-of-domain detection."""
        entries: dict[str, dict[str, Any]] = {}
        classes, level = self._task.spec.classes, self._settings.conformal_level
        if "error" in scores.columns and scores.columns["error"].ndim == 1:
            notes = self._splits.splits[self._splits.judged].metadata
            entries["error"] = error_interval(
                scores.columns["error"].numpy(), notes.get("groups"), notes.get("weights")
            )
            entries["by_category"] = coverage.by_category(self._splits.categories, scores)
        if counts_of_pairs := count_pairs(scores.columns, classes):
            entries["predicted"] = counts_of_pairs
        if "pit" in scores.columns:
            counts = np.histogram(scores.columns["pit"], _PIT_BINS, (0, 1), weights=scores.weights)[
                0
            ]
            entries["pit"] = {"shares": (counts / counts.sum()).tolist()}
        if points := scores.reliability():
            entries["reliability"] = {"stated": points[0].tolist(), "observed": points[1].tolist()}
        if {"doubt", "error"} <= scores.columns.keys():
            risk = risk_by_coverage(scores.columns["doubt"], scores.columns["error"])
            kept = (
                (torch.arange(1, _CURVE_POINTS + 1) * len(risk) // _CURVE_POINTS)
                .clamp_min(1)
                .unique()
            )
            shares = [count / len(risk) for count in kept.tolist()]
            entries["risk_coverage"] = {"coverage": shares, "risk": risk[kept - 1].tolist()}
        if self._conformal and level:
            entries["conformal"] = coverage.coverage_figures(
                self._conformal, level, scores, sets=bool(classes)
            )
            if classes and "label" in scores.columns:
                by_class = coverage.coverage_by_class(
                    scores.columns, scores.columns["label"], classes
                )
                entries["conformal_by_class"] = by_class
                if self._conformal.kind in ("marginal", "adaptive"):
                    self._warnings += coverage.uncovered_classes_warning(
                        by_class, level, self._settings.prefix
                    )
        if "uncertainty" in scores.columns:
            both = scores.columns, self._score("ood", self._uncertainty_column).columns
            total, model = (
                [scores[n].numpy() for scores in both] for n in ("uncertainty", "model_uncertainty")
            )
            entries["ood"] = separation(
                total[0], total[1], math.log(len(classes)) if classes else None
            )
            entries["ood"]["auroc_model"] = auroc(*model) if self._ensemble.size > 1 else None
        return entries


_BINS = 20
_EMPTY_BIN = 1e-7  # keeps the divergence finite


def separation(inside: NDArray[Any], outside: NDArray[Any], top: float | None) -> dict[str, Any]:
    """Compare uncertainties on the two sets, with histograms from 0 to `top`.

    `fpr_at_95_tpr` is the share of outside examples that pass the threshold which 95% of the
    inside ones pass.
    """
    top = top or float(np.quantile(np.concatenate([inside, outside]), 0.99)) or 1.0
    edges = np.linspace(0, top, _BINS + 1)
    p, q = (np.histogram(u.clip(0, top), edges)[0] / len(u) for u in (inside, outside))
    threshold = np.quantile(inside, 0.95, method="inverted_cdf")
    return {
        "auroc": auroc(inside, outside),
        "fpr_at_95_tpr": float((outside <= threshold).mean()),
        "symmetrised_kl": float(((p - q) * np.log((p + _EMPTY_BIN) / (q + _EMPTY_BIN))).sum()),
        "histogram": {"edges": edges.tolist(), "inside": p.tolist(), "outside": q.tolist()},
    }
