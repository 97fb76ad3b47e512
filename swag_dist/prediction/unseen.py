"""Marks the inputs that lie far outside all that training saw.

A classifier is often surest there, and its draws agree, so its uncertainty can't be relied on to say so.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Examples, Spec
from swag_dist.prediction.options import NEW

_SMALLER = 10  # a number that was always well above 0 is far if it is this many times too small
_LATER_SPANS, _LATER_DAYS = 20, 36_525


def _limits(spec: Spec) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Of each stored input, or each channel: the training range, and as much again on both sides."""
    columns = spec.columns or []
    low, high = np.array(spec.low), np.array(spec.high)
    if not spec.low:  # packed before ranges were stored, though a table's quantiles have them
        if not any(column.knots for column in columns):
            return None
        knots = [column.knots or [0.0] for column in columns]
        low, high = np.array([own[0] for own in knots]), np.array([own[-1] for own in knots])
    mean, std = np.array(spec.mean), np.array(spec.std)
    least, most = low - np.maximum(mean - low, std), high + np.maximum(high - mean, std)
    least = np.where((low > 0) & (low > mean / _SMALLER), np.maximum(least, low / _SMALLER), least)
    is_judged = std > 0  # the model never gets a constant input
    for index, column in enumerate(columns):
        is_judged[index] &= not column.categories and column.part == "value"
        if column.is_date:
            most[index] = high[index] + _LATER_DAYS
        elif column.is_time:
            most[index] = high[index] + max(abs(high[index]), _LATER_SPANS * (high - low)[index])
    return np.where(is_judged, least, -np.inf), np.where(is_judged, most, np.inf)


class Unseen:
    """Judges a table's columns, or an array's features or channels."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._limits = spec, _limits(spec)
        what = "channel" if spec.kind == "image" else "feature"
        self._names = [own.name for own in spec.columns or ()]
        self._names = self._names or [f"{what} {index}" for index in range(len(spec.mean))]

    def __call__(self, block: Examples) -> NDArray[np.bool_] | None:
        """(n, inputs): which values are far, or a new category or gap. None if the run can't tell."""
        if self._limits is None:
            return block.get(NEW)
        smallest = largest = x = block["x"]
        if self._spec.kind == "image":
            x = (
                x[:, None]
                if x.ndim == 3
                else np.moveaxis(x, -1, 1)
                if self._spec.channels_last
                else x
            )
            x = x.reshape(*x.shape[:2], -1)
            smallest, largest = x.min(2), x.max(2)
        far: NDArray[np.bool_] = (smallest < self._limits[0]) | (largest > self._limits[1])
        return far | block[NEW] if NEW in block else far

    def by_name(self, marks: NDArray[np.bool_]) -> dict[str, int]:
        """How many rows are marked in each column. A date has several inputs, of which the first counts."""
        counts: dict[str, int] = {}
        for name, count in zip(self._names, marks.sum(0).tolist(), strict=True):
            counts.setdefault(name, count)
        return counts
