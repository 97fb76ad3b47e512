"""The bins in which a table's columns are counted, to compare new rows with the training rows.

A number has a bin for each of its knots, as many rows may have just that value, and one between each two.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables.encoding import MISSING_CATEGORY, Column
from swag_dist.training.data.examples import NEW, Examples
from swag_dist.training.data.schema.drift import Histogram


def _counted(columns: Sequence[Column]) -> list[tuple[int, Column]]:
    return [
        (index, column)
        for index, column in enumerate(columns)
        if column.part == "value"
        and (column.categories or column.knots)
        and not (column.is_date or column.is_time)
    ]


def described(columns: Sequence[Column]) -> list[Histogram]:
    """Describe the bins of each column that can drift."""
    found = []
    for _, column in _counted(columns):
        labels = [*(column.categories or ()), "(new)"]
        if not column.categories:
            labels = [label for knot in column.knots for label in (f"under {knot:g}", f"{knot:g}")]
            labels += [f"over {column.knots[-1]:g}", MISSING_CATEGORY]
        found.append(Histogram(column.name, labels, is_ordered=not column.categories))
    return found


def _on_knots(values: NDArray[np.float64], knots: NDArray[np.float64]) -> NDArray[np.float64]:
    """Move each value onto a knot of which it is the rounding to float32, or the other way round."""
    with np.errstate(over="ignore"):
        short_values, short_knots = values.astype(np.float32), knots.astype(np.float32)
    nearest = short_knots.searchsorted(short_values).clip(max=len(knots) - 1)
    is_rounded = (values == short_knots[nearest]) | (knots[nearest] == short_values)
    return np.where(is_rounded & (values % 1 != 0), knots[nearest], values)


def bins(examples: Examples, columns: Sequence[Column]) -> list[NDArray[np.intp]]:
    """Return each example's bin in each of those columns."""
    x, found = examples["x"], []
    are_new = examples.get(NEW, np.zeros(x.shape, bool))
    are_missing = {
        column.name: x[:, index] == 1
        for index, column in enumerate(columns)
        if column.part == "gap"
    }
    for index, counted in _counted(columns):
        values, is_last = x[:, index], are_new[:, index] | are_missing.get(counted.name, False)
        if counted.categories:
            found.append(
                np.where(is_last | (values < 0), len(counted.categories), values).astype(np.intp)
            )
        else:
            values = _on_knots(values, np.array(counted.knots))
            places = np.searchsorted(counted.knots, values) + np.searchsorted(
                counted.knots, values, "right"
            )
            found.append(np.where(is_last, 2 * len(counted.knots) + 1, places))
    return found
