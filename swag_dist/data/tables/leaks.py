"""Warns of a feature that gives the target away, as one that is computed from it does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Column

_LEAST_ROWS, _MOST_ROWS = 60, 4000
_LEFT_OVER = 0.02  # of the error of guessing, at or below which a feature gives the target away


def _nearest(x: NDArray[Any], y: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """The target of the row whose `x` is nearest to each new value."""
    order = np.argsort(x, kind="stable")
    midpoints = (x[order][1:] + x[order][:-1]) / 2
    guesses: NDArray[Any] = y[order][midpoints.searchsorted(new)]
    return guesses


def leak_warnings(x: NDArray[Any], y: NDArray[Any], columns: Sequence[Column]) -> list[str]:
    """Guess `y` (n,) for half of the rows from their nearest others, by each column of `x` alone."""
    if len(y) < _LEAST_ROWS:
        return []
    rows = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    classes = y.dtype.kind != "f"
    # Ranks, so that a few large values don't decide.
    ranks = np.stack([np.unique(own, return_inverse=True)[1] for own in (*x[rows].T, y[rows])], 1)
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
        f"Column {name!r} alone all but gives the target. If it won't be known when you predict, or "
        f"was computed from the target, pack with --drop {name!r}."
        for name in dict.fromkeys(names)
    ]
