"""Two-sample tests on counts in bins: did the new examples come from where the reference did?

Related examples are less evidence, so both samples are scaled down to their effective sizes.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import hypergeom

from swag_dist.training.data.schema.drift import Histogram

# A change counts only if it moves this share of the examples. Enough examples would show any smaller one.
LEAST_SHARE = 0.03


class Sample(NamedTuple):
    """Counts by bin."""

    counts: NDArray[Any]
    independent: float

    @property
    def shares(self) -> NDArray[np.float64]:
        return np.asarray(self.counts / self.counts.sum())


@dataclass(frozen=True)
class Change:
    """How one histogram differs from its reference."""

    histogram: Histogram
    before: Sample
    now: Sample
    moved: float  # the share of examples that would have to move to undo it
    p_value: float

    def is_drift(self, level: float) -> bool:
        return self.p_value < level and self.moved >= LEAST_SHARE

    @property
    def vanished(self) -> float:
        """The reference's share of values that no longer occur, as in a subgroup or another unit."""
        is_absent = self.now.counts == 0
        if self.histogram.is_ordered and len(present := np.flatnonzero(~is_absent[:-1])):
            is_absent[present[0] : present[-1]] = False
        return float(self.before.shares[is_absent].sum())

    def in_words(self) -> str:
        """The bin that grew most or, for numbers, where the distribution functions differ most."""
        before, now, labels = self.before.shares, self.now.shares, self.histogram.labels
        index = int((now - before).argmax())
        found = f"{labels[index]}: from {before[index]:.0%} to {now[index]:.0%}"
        is_mostly_there = now[index] - before[index] > self.moved / 2
        if not self.histogram.is_ordered or (index in _outer(before) and is_mostly_there):
            return found
        index = int(np.abs((now - before).cumsum()).argmax())
        reach = labels[index] if index % 2 == 0 else f"up to {labels[index]}"
        return f"{reach}: from {before[: index + 1].sum():.0%} to {now[: index + 1].sum():.0%}"


def _outer(bins: NDArray[Any]) -> list[int]:
    return [0, len(bins) - 2, len(bins) - 1]


def _exact(before: Sample, now: Sample, bins: Any) -> NDArray[np.float64]:
    """Fisher's two-sided p-value of each of these bins against all others."""
    m, n = round(before.independent), round(now.independent)
    first, second = np.round(m * before.shares[bins]), np.round(n * now.shares[bins])
    law = m + n, first + second, n
    return np.asarray(2 * np.minimum(hypergeom.cdf(second, *law), hypergeom.sf(second - 1, *law)))


def _kolmogorov(distance: float, before: Sample, now: Sample) -> float:
    """One-sided, and conservative for binned values."""
    return math.exp(-2 * distance**2 / (1 / before.independent + 1 / now.independent))


def compare(histogram: Histogram, before: Sample, now: Sample) -> Change:
    """Test whether a sample differs from its reference.

    Each bin of categories is tested. For numbers it is their distribution function, their ends and their
    missing values.
    """
    differences = now.shares - before.shares
    if histogram.is_ordered:
        moved, outer = float(np.abs(differences.cumsum()).max()), _outer(differences)
        p_values = [2 * _kolmogorov(moved, before, now), *_exact(before, now, outer)]
    else:
        used = np.flatnonzero(before.counts + now.counts)
        moved, p_values = float(np.abs(differences).sum() / 2), list(_exact(before, now, used))
    return Change(histogram, before, now, moved, min(1.0, float(min(p_values)) * len(p_values)))


def compare_rise(histogram: Histogram, before: Sample, now: Sample) -> Change:
    """Test whether a score has risen. Lower values are no change."""
    moved = max(0.0, float((before.shares - now.shares).cumsum().max()))
    return Change(histogram, before, now, moved, _kolmogorov(moved, before, now))
