"""What packing learns about the data as it passes: its normalisation, and what looks wrong."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.images import open_image, to_array
from swag_dist.data.index import Examples, Spec, count
from swag_dist.errors import UsageError, listing

LARGEST_VALUE = 1e140  # beyond this, a sum of squares overflows float64
STATISTICS_IMAGES = 2000  # image files decoded for the normalisation
_DOMINANT_SHARE, _LEAST_ROWS = 0.99, 50  # of a column's variance, from one value
_POSITIVE, _RARER = ("1", "1.0", "y", "yes", "t", "true", "pos", "positive"), 0.4


def too_large(value: float) -> str:
    return f"{value:g} is too large to compute with; the limit is {LARGEST_VALUE:g}."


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
        self._images = 0

    def add(self, examples: Examples) -> None:
        spec = self._spec
        if not (spec.predicts_classes or spec.is_language) and len(spec.target_shape) < 2:
            self._target.add(np.log(examples["y"]) if spec.log_target else examples["y"])
        if spec.encoded:
            for content in examples["x"][: max(0, STATISTICS_IMAGES - self._images)]:
                image = open_image(content, levels=spec.levels)
                self._inputs.add(to_array(image, spec.input_shape).reshape(3, -1).T)
            self._images += count(examples)
        elif spec.kind == "image":
            x = examples["x"][:, None] if examples["x"].ndim == 3 else examples["x"]
            x = x if spec.channels_last else np.moveaxis(x, 1, -1)
            self._inputs.add(x.reshape(-1, x.shape[-1]))
        elif spec.kind == "features":
            self._inputs.add(examples["x"])

    @property
    def has_enough(self) -> bool:
        """Whether further examples would change nothing."""
        return self._images >= STATISTICS_IMAGES and self._spec.classes is not None

    def spec(self) -> Spec:
        update: dict[str, Any] = {}
        if self._inputs.count:
            update |= {"mean": self._inputs.mean.tolist(), "std": self._inputs.std.tolist()}
        if self._inputs.count and (self._spec.kind, self._spec.inputs["x"].dtype) != (
            "image",
            "uint8",
        ):
            update["low"] = self._inputs.low.astype(float).tolist()
            update["high"] = self._inputs.high.astype(float).tolist()
        if self._target.count and self._spec.target_shape:
            stds = [std or 1.0 for std in self._target.std.tolist()]
            update |= {"target_means": self._target.mean.tolist(), "target_stds": stds}
        elif self._target.count:
            update |= {
                "target_mean": float(self._target.mean),
                "target_std": float(self._target.std) or 1.0,
            }
        return self._spec.model_copy(update=update)

    def warnings(self) -> list[str]:
        spec, found = self._spec, []
        if (
            self._inputs.count
            and not spec.table
            and (constant := np.flatnonzero(self._inputs.std == 0).tolist())
        ):
            kind = "channels" if spec.kind == "image" else "columns"
            names = [spec.columns[i].name for i in constant] if spec.columns else constant
            found.append(
                f"These {kind} are constant in the training data, so they have no effect on "
                f"predictions: {listing(names)}."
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
                    "which then look alike to the model. If it stands for a gap, remove its row."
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
        """Of two classes: the second of a pair such as no and yes, and else the clearly rarer."""
        if len(self._classes) != 2 or self._classes[1].casefold() in _POSITIVE:
            return 1
        first, second = self._counts["train"]
        return 0 if first < _RARER * (first + second) else 1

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
