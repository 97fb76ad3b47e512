"""Rounds the statistics that a run stores, so that none is one training example's own value."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def coarse(value: float, span: float, how: Callable[[float], int] = round) -> float:
    """Round to the third digit of the `span`, or of the value if that is smaller."""
    size = min(span, abs(value))
    if not 1e-290 < size < math.inf:
        return value
    digits = 2 - math.floor(math.log10(size))
    if round(value, digits) == value:
        return value
    return round(how(value * 10.0**digits) / 10.0**digits, digits)


def coarse_range(low: float, high: float) -> tuple[float, float]:
    """A slightly wider range."""
    return coarse(low, high - low, math.floor), coarse(high, high - low, math.ceil)


def without_rare_digits(chosen: NDArray[Any], values: NDArray[Any]) -> list[float]:
    """Round each of the `chosen` quantiles, which are sorted, unless several of the `values` have it."""
    ordered = np.sort(values)
    is_shared = ordered.searchsorted(chosen, "right") - ordered.searchsorted(chosen) > 1
    gaps = np.diff(chosen, prepend=-np.inf, append=np.inf)
    room = np.minimum(10 * np.minimum(gaps[:-1], gaps[1:]), np.ptp(ordered))
    rounded = [coarse(value, span) for value, span in zip(chosen.tolist(), room, strict=True)]
    rounded[0], rounded[-1] = coarse_range(float(chosen[0]), float(chosen[-1]))
    return sorted(set(np.where(is_shared, chosen, rounded).tolist()))
