"""Warns of a feature that gives the target away, as one that is computed from it does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Column

_LEAST_ROWS, _MOST_ROWS = 60, 4000
_LEFT_OVER = 0.01  # of the error of guessing, at or below which a feature gives the target away
_LEAVES = 64


def _guesses(x: NDArray[Any], y: NDArray[Any], new: NDArray[Any], *, classes: bool) -> NDArray[Any]:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    kind = DecisionTreeClassifier if classes else DecisionTreeRegressor
    leaves = max(_LEAVES, 2 * len(np.unique(y))) if classes else _LEAVES
    guesses: NDArray[Any] = kind(max_leaf_nodes=leaves, random_state=0).fit(x, y).predict(new)
    return guesses


def leak_warnings(x: NDArray[Any], y: NDArray[Any], columns: Sequence[Column]) -> list[str]:
    """A tree learns `y` (n,) from each column of `x` alone, on half of the rows, and guesses the rest."""
    if len(y) < _LEAST_ROWS:
        return []
    rows = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    classes = y.dtype.kind != "f"
    # Ranks, since the tree works in float32, and a few large targets shouldn't decide.
    ranks = np.stack([np.unique(own, return_inverse=True)[1] for own in (*x[rows].T, y[rows])], 1)
    seen, new = ranks[::2], ranks[1::2]

    def error(guesses: Any) -> float:
        return float((guesses != new[:, -1] if classes else (guesses - new[:, -1]) ** 2).mean())

    blind = error(np.bincount(seen[:, -1]).argmax() if classes else seen[:, -1].mean())
    names = [
        column.name
        for index, column in enumerate(columns)
        if blind
        and error(_guesses(seen[:, [index]], seen[:, -1], new[:, [index]], classes=classes))
        <= _LEFT_OVER * blind
    ]
    return [
        f"Column {name!r} alone all but gives the target. If it won't be known when you predict, or "
        f"was computed from the target, pack with --drop {name!r}."
        for name in dict.fromkeys(names)
    ]
