"""Recalibrates a regression's quantiles (Kuleshov, Fenner and Ermon 2018).

A temperature is one number, so it can't mend a prediction that is too wide in the middle and right in
its tails. Each level is therefore mapped to the one at which that share of held-out targets lay below.
Levels are written as normal scores z, and the map is linear between its knots.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

Knots = list[
    tuple[float, float]
]  # the score that is asked for, and the model's score that gives it

_TAILS = np.array([0.005, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4])
_PRIOR_EXAMPLES = 50  # the weight of leaving the quantiles as they are
_LEAST_BEYOND = 5  # examples beyond a knot
_LEAST_RATIO, _LEAST_SLOPE = 0.4, 1e-3


def _levels(independent: float) -> NDArray[np.float64]:
    tails = _TAILS[independent * _TAILS >= _LEAST_BEYOND]
    return np.concatenate([tails, [0.5], 1 - tails[::-1]])


def _rising(asked: NDArray[Any], given: NDArray[Any]) -> Knots:
    slope = _LEAST_SLOPE * asked
    rising = np.maximum.accumulate(given - slope) + slope
    return list(zip(asked.tolist(), rising.tolist(), strict=True))


def fit_knots(scores: NDArray[Any], independent: float) -> Knots:
    """Fit the map of quantiles to held-out targets' normal scores (n,), which count as so many independent
    examples.
    """
    levels, trust = _levels(independent), independent / (independent + _PRIOR_EXAMPLES)
    asked = ndtri(levels)
    return _rising(asked, trust * np.quantile(scores, levels) + (1 - trust) * asked)


def for_a_mixture(knots: Knots, single: NDArray[Any], mixed: NDArray[Any]) -> Knots:
    """Narrow the knots that were fitted out of fold, on single chains, as much as mixing the chains does.

    `single` and `mixed` (n,) are the scores of the same targets under one chain and under a mixture. All
    those chains have trained on them, which flatters both alike.
    """
    asked, given = np.array(knots).T
    ends = [ndtr(np.abs(asked)), ndtr(-np.abs(asked))]
    before, after = (np.subtract(*np.quantile(scores, ends)) for scores in (single, mixed))
    ratio = np.divide(after, before, out=np.ones(len(asked)), where=before > 0)
    middle = given[len(given) // 2]
    return _rising(asked, middle + (given - middle) * ratio.clip(_LEAST_RATIO, 1))
