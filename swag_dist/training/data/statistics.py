"""What packing learns about the data as it passes: its normalisation, and what looks wrong."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError, listing
from swag_dist.training.data.examples import Examples
from swag_dist.training.data.rounding import coarse_range
from swag_dist.training.data.spec import Spec
from swag_dist.training.data.target_grid import fit_grid

DECODED_FILES = 2000  # for the normalisation
_DOMINANT_SHARE, _LEAST_ROWS = 0.99, 50  # of a column's variance, from one value
_POSITIVE, _RARER = ("1", "1.0", "y", "yes", "t", "true", "pos", "positive"), 0.4


class _Spread:
    """A running mean and standard deviation of each column (Chan's merge of Welford's sums)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self.m2: Any = 0.0
        self.low: Any = np.inf
        self.high: Any = -np.inf

    def add(self, rows: NDArray[Any]) -> None:
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        rows = rows.astype(np.float64)
        delta, total = rows.mean(0) - self.mean, self.count + len(rows)
        self.m2 = self.m2 + rows.var(0) * len(rows) + delta**2 * self.count * len(rows) / total
        self.mean, self.count = self.mean + delta * len(rows) / total, total

    @property
    def std(self) -> NDArray[np.float64]:
        """0 for a column that is constant, up to rounding."""
        std = np.sqrt(self.m2 / self.count)
        return np.where(std > 1e-13 * np.abs(self.mean), std, 0.0)


class Statistics:
    """The normalisation of inputs and target, from the training examples alone."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._inputs, self._target = spec, _Spread(), _Spread()
        self._files_left = DECODED_FILES
        self._targets: list[NDArray[Any]] = []

    def add(self, examples: Examples) -> None:
        spec = self._spec
        if spec.task == "regression" and len(spec.target_shape) < 2:
            self._target.add(np.log(examples["y"]) if spec.log_target else examples["y"])
        if spec.task == "regression" and not spec.target_shape:
            self._targets.append(examples["y"])
        parts: Iterable[Examples] = [examples]
        if spec.encoded:
            files = examples["x"][: self._files_left]
            self._files_left -= len(files)
            parts = ({"x": spec.decode(file, None)[None]} for file in files)
        for part in parts:
            if (values := spec.measured(part)) is not None:
                self._inputs.add(values)

    @property
    def has_enough(self) -> bool:
        """Whether further examples would change nothing."""
        return not self._files_left and self._spec.classes is not None

    def spec(self) -> Spec:
        update: dict[str, Any] = {}
        if self._inputs.count:
            update |= {"mean": self._inputs.mean.tolist(), "std": self._inputs.std.tolist()}
        if self._inputs.count and self._spec.has_range:
            ends = (end.astype(float).tolist() for end in (self._inputs.low, self._inputs.high))
            update["low"], update["high"] = map(list, zip(*map(coarse_range, *ends), strict=True))
        if self._target.count and self._spec.target_shape:
            stds = [std or 1.0 for std in self._target.std.tolist()]
            update |= {"target_means": self._target.mean.tolist(), "target_stds": stds}
        elif self._target.count:
            update |= {
                "target_mean": float(self._target.mean),
                "target_std": float(self._target.std) or 1.0,
            }
        if self._targets:
            update["grid"] = fit_grid(np.concatenate(self._targets))
        return self._spec.model_copy(update=update)

    def warnings(self) -> list[str]:
        spec, found = self.spec(), []
        if constant := spec.constant_features():
            found.append(
                "These are constant in the training data, so they have no effect on predictions: "
                f"{listing(constant)}."
            )
        target = self._target
        if spec.target_shape or spec.log_target:
            return found
        if target.count and not target.std:
            found.append(f"The target {spec.target} is {target.mean:g} in every training example.")
        elif target.count >= _LEAST_ROWS:
            extreme = max(target.low, target.high, key=lambda value: abs(value - target.mean))
            if (extreme - target.mean) ** 2 / target.m2 * target.count / (
                target.count - 1
            ) > _DOMINANT_SHARE:
                found.append(
                    f"One value of the target {spec.target}, {extreme:g}, dwarfs all the others, "
                    "which then look alike to the model. If it stands for a missing value, remove its row."
                )
        return found


class LabelCounts:
    """Counts each split's examples by class, to find classes that training would never see."""

    def __init__(self, spec: Spec) -> None:
        self._classes = spec.classes or []
        self._counts: dict[str, NDArray[np.int64]] = {}

    def add(self, split: str, labels: NDArray[Any]) -> None:
        if self._classes:
            counts = np.bincount(labels[labels >= 0], minlength=len(self._classes))
            self._counts[split] = self._counts.get(split, 0) + counts

    @property
    def positive(self) -> int:
        """The positive one of two classes: the second of a pair such as no and yes, and else the clearly rarer."""
        if len(self._classes) != 2 or self._classes[1].casefold() in _POSITIVE:
            return 1
        first, second = self._counts["train"]
        return 0 if first < _RARER * (first + second) else 1

    @property
    def shares(self) -> list[float]:
        """Each class's share of the training examples, with half an example more of each so that none is 0."""
        counts = self._counts["train"] + 0.5 if self._classes else np.empty(0)
        return list(map(float, counts / counts.sum()))

    def check(self, given: Collection[str]) -> list[str]:
        """Return warnings. Raise if most of a split that the user `given` has such classes."""
        found = []
        for split, counts in self._counts.items():
            unseen = np.flatnonzero((counts > 0) & (self._counts["train"] == 0))
            if not len(unseen):
                continue
            trained = [self._classes[label] for label in np.flatnonzero(self._counts["train"])]
            problem = (
                f"{counts[unseen].sum():,} of the {counts.sum():,} {split} examples have a class "
                f"that no training example has: {listing(repr(self._classes[i]) for i in unseen)}."
            )
            if split in given and counts[unseen].sum() > counts.sum() / 2:
                raise UsageError(
                    f"{problem} Training has {listing(map(repr, trained))}. Spell the labels alike "
                    f"or, if the {split} labels are hidden, leave those examples out."
                )
            found.append(f"{problem} They will all count as wrong.")
        return found
