"""95% intervals of an error or a difference, in which examples that are related count as one group.

An error rate gets Clopper and Pearson's interval, for as many independent examples as would give its
variance between groups (Korn and Graubard 1998). A mean squared error gets that of a gamma distribution
with its variance between groups.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, gammaincinv, stdtrit
from scipy.stats import bootstrap

LEAST_EXAMPLES = 30  # for the interval of a difference
_TAIL, _RESAMPLES = 0.025, 2000
_NORMAL_FROM = 20_000  # examples, from which the bootstrap is slow and the normal interval as good


def group_sums(
    values: NDArray[Any], groups: NDArray[Any] | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each group's sum of the `values`, and its number of examples."""
    if groups is None:
        return values.astype(np.float64), np.ones(len(values))
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.bincount(group, values), sizes


def variance_of_mean(sums: NDArray[Any], sizes: NDArray[Any]) -> float:
    """Estimate the variance of a mean over examples, from each group's sum and size."""
    mean, count = sums.sum() / sizes.sum(), len(sums)
    return float(count / (count - 1) * np.square((sums - mean * sizes) / sizes.sum()).sum())


def _rate_interval(sums: NDArray[Any], sizes: NDArray[Any]) -> tuple[float, float]:
    total, rate = sizes.sum(), sums.sum() / sizes.sum()
    # A few groups may have shown no sign yet that their examples err together, so one that is all
    # wrong and one that is all right are imagined among them.
    typical = np.square(sizes).sum() / total
    more_sums, more_sizes = np.append(sums, [typical, 0]), np.append(sizes, [typical, typical])
    more_rate = more_sums.sum() / more_sizes.sum()
    independent = (
        more_rate
        * (1 - more_rate)
        / variance_of_mean(more_sums, more_sizes)
        * total
        / more_sizes.sum()
    )
    independent = total if typical == 1 else min(total, independent)
    wrong, right = rate * independent, (1 - rate) * independent
    low = betaincinv(wrong, right + 1, _TAIL) if wrong else 0.0
    high = betaincinv(wrong + 1, right, 1 - _TAIL) if right else 1.0
    return float(low), float(high)


def _rmse_interval(sums: NDArray[Any], sizes: NDArray[Any]) -> tuple[float, float]:
    """A sample that has missed the largest errors looks both small and steady.

    So the spread is taken for at least that of Gaussian errors, one for each group.
    """
    if not (mean := sums.sum() / sizes.sum()):
        return 0.0, 0.0
    relative = max(
        variance_of_mean(sums, sizes) / mean**2, 2 * np.square(sizes / sizes.sum()).sum()
    )
    shape = (stdtrit(np.inf, _TAIL) / stdtrit(len(sums) - 1, _TAIL)) ** 2 / relative
    high, low = np.sqrt(mean * shape / gammaincinv(shape, [_TAIL, 1 - _TAIL]))
    return float(low), float(high)


def error_interval(
    errors: NDArray[Any], groups: NDArray[Any] | None, weights: NDArray[Any] | None = None
) -> dict[str, Any]:
    """Return the error rate or RMSE with its 95% interval.

    `errors` (n,) say whether each prediction was wrong, or by how much. One group has no interval.
    """
    is_rate = errors.dtype == bool
    sums, sizes = group_sums(errors if is_rate else np.square(errors), groups)
    if weights is not None:  # they count for as many equal examples as would vary as much
        weights = weights * weights.sum() / np.square(weights).sum()
        sums, sizes = (
            group_sums(values, groups)[0]
            for values in (weights * np.square(errors, dtype=float), weights)
        )
    mean, interval = float(sums.sum() / sizes.sum()), _rate_interval if is_rate else _rmse_interval
    return {
        "metric": "error_rate" if is_rate else "rmse",
        "value": mean if is_rate else mean**0.5,
        "interval": interval(sums, sizes) if len(sums) > 1 else None,
        "examples": len(errors),
        "groups": len(sums),
    }


def paired_interval(
    differences: NDArray[Any], groups: NDArray[Any] | None = None
) -> tuple[float, float] | None:
    """The 95% interval of the mean of `differences` (n,), or None if their groups are too few for one."""
    sums, sizes = group_sums(differences, groups)
    count = len(sums)
    if count < LEAST_EXAMPLES:
        return None
    if count >= _NORMAL_FROM:
        mean, margin = differences.mean(), 1.96 * math.sqrt(variance_of_mean(sums, sizes))
        return float(mean - margin), float(mean + margin)
    low, high = bootstrap(
        (sums, sizes),
        lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
        n_resamples=_RESAMPLES,
        batch=50,
        paired=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    return float(low), float(high)
