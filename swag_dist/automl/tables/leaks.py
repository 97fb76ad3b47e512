"""Finds the columns that give the target away."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables.encoding import Column
from swag_dist.training.data import evidence
from swag_dist.training.data.evidence import Probe

_LEAST_ROWS = 60
_LEFT_OVER = 0.02  # of the error of guessing, at or below which a column all but gives the target


def _nearest(x: NDArray[Any], y: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """The target of the row whose `x` is nearest to each new value."""
    order = np.argsort(x, kind="stable")
    midpoints = (x[order][1:] + x[order][:-1]) / 2
    guesses: NDArray[Any] = y[order][midpoints.searchsorted(new)]
    return guesses


def _is_recoded(values: NDArray[Any], y: NDArray[Any], column: Column) -> bool:
    """Whether each value stands for one target and the other way round. Numbers must keep their order."""
    pairs = np.unique(np.column_stack([values, y]), axis=0)
    if not len(pairs) == len(np.unique(values)) == len(np.unique(y)):
        return False
    if evidence.are_classes(y):
        return True
    return not column.categories and len(np.unique(np.sign(np.diff(pairs[:, 1])))) == 1


def recoded_targets(probe: Probe, columns: Sequence[Column]) -> list[str]:
    """The columns that are the target in another form, such as its logarithm or its classes' codes.

    There are none if the other columns predict nothing, as those are then what it is meant to follow from.
    """
    if len(probe.y) < _LEAST_ROWS or probe.y.ndim > 1:
        return []
    found = [
        column.name
        for column, values in zip(columns, probe.x.T, strict=True)
        if column.part == "value" and _is_recoded(values, probe.y, column)
    ]
    for name in found:
        probe = probe.without(name)
    return found if found and probe.beats_base_rate(probe.folds()) else []


def leak_warnings(x: NDArray[Any], y: NDArray[Any], columns: Sequence[Column]) -> list[str]:
    """Warn of a feature that all but gives the target. Only the user knows whether it will be at hand.

    `y` (n,) is guessed for half of the rows from their nearest others, by each column of `x` alone.
    """
    if len(y) < _LEAST_ROWS:
        return []
    rows = np.random.default_rng(0).permutation(len(y))[: evidence.MOST_PROBED_ROWS]
    classes = evidence.are_classes(y)
    # Ranks, so that a few large values don't decide.
    ranks = np.stack(
        [np.unique(values, return_inverse=True)[1] for values in (*x[rows].T, y[rows])], 1
    )
    seen, new = ranks[::2], ranks[1::2]

    def error(guesses: Any) -> float:
        return float((guesses != new[:, -1] if classes else (guesses - new[:, -1]) ** 2).mean())

    blind = error(np.bincount(seen[:, -1]).argmax() if classes else seen[:, -1].mean())
    names = [
        column.name
        for index, column in enumerate(columns)
        if blind
        and error(_nearest(seen[:, index], seen[:, -1], new[:, index])) <= _LEFT_OVER * blind
    ]
    return [
        f"Column {name!r} alone all but gives the target. If it won't be known when you predict, "
        f"pack with --drop {name!r}."
        for name in dict.fromkeys(names)
    ]
