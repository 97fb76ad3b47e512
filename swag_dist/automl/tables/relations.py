"""Finds the columns that tie a table's rows together: an id that repeats, or a date with a trend.

Both are put to one test. The rows are grouped by the id, or by stretches of time, and the share of the
target's variance that lies between the groups is compared with that of shuffled rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.training.data.evidence import are_classes, shared_variance, target_columns
from swag_dist.training.data.examples import Keys, distinct
from swag_dist.training.data.splitting import NO_GROUP, joined

_MOST_ROWS = 20_000
_LEAST_GROUPS, _GROUPS_A_CLASS, _LARGEST_GROUP = 10, 3, 0.2  # the last is a share of the rows
_STRETCHES, _LEAST_TREND, _LEAST_DATED = 4, 0.02, 0.8
_NEIGHBOURS, _MANY_DAYS = 8, 30
_STEPS, _STEADY = 12, 3.8  # a t statistic that one random walk in a hundred exceeds


@dataclass(frozen=True)
class Relations:
    """The columns that the split follows."""

    groups: list[str]
    time: str | None


def _kinship(keys: Keys, y: NDArray[Any]) -> float:
    """How much of their target the rows of one key share. Many rows are thinned, keeping neighbours."""
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    rows = np.flatnonzero(sizes[group] > 1)
    rows = rows[keys[rows].argsort(kind="stable")]
    if (every := -(-len(rows) // _MOST_ROWS)) > 1:
        rows = rows[np.arange(len(rows)) // _NEIGHBOURS % every == 0]
    return shared_variance(keys[rows], target_columns(y[rows])) if len(rows) else 0.0


def one_of_each(keys: Keys) -> NDArray[np.intp]:
    """Choose a random row for each key, so that duplicates or a group's rows count once."""
    order = np.random.default_rng(0).permutation(len(keys))
    return order[np.unique(keys[order], return_index=True)[1]]


def trend(times: NDArray[Any], y: NDArray[Any]) -> float:
    """The share of the target's variance that time explains, or 0 if it is small or may be chance.

    It compares a few long stretches, so that seasons and odd days don't count.
    """
    known = np.flatnonzero(~np.isnan(times))
    rows = known[:: 1 + len(known) // _MOST_ROWS]
    moments, moment, sizes = np.unique(times[rows], return_inverse=True, return_counts=True)
    if len(known) < _LEAST_DATED * len(times) or len(moments) < _STRETCHES:
        return 0.0
    edges = np.quantile(times[rows], np.arange(1, _STRETCHES) / _STRETCHES)
    share = shared_variance(edges.searchsorted(times[rows]), columns := target_columns(y[rows]))
    if len(moments) >= _MANY_DAYS:  # the rows of one day may be alike for reasons of their own
        means = np.array([np.bincount(moment, column) / sizes for column in columns])
        share *= shared_variance(edges.searchsorted(moments), means) > 0
    return share if share >= _LEAST_TREND else 0.0


def drifts_steadily(times: NDArray[Any], y: NDArray[Any]) -> bool:
    """Whether the target moves one way from each stretch of time to the next, as a random walk doesn't."""
    stretches = np.array_split(times.argsort(kind="stable"), _STEPS + 1)
    if not len(stretches[-1]):
        return False
    columns = target_columns(y, ranked=False)
    steps = np.diff([columns[:, rows].mean(1) for rows in stretches], axis=0)
    return bool((np.abs(steps.mean(0)) > _STEADY * steps.std(0, ddof=1) / _STEPS**0.5).any())


def _are_long_lived(groups: Keys, times: NDArray[Any]) -> bool:
    """Whether the groups' rows are spread over all the time, so that none is wholly late."""
    known = ~np.isnan(times)
    _, group, sizes = np.unique(groups[known], return_inverse=True, return_counts=True)
    return bool((np.bincount(group, times[known]) / sizes)[group].var() < times[known].var() / 2)


def find_relations(
    ids: Mapping[str, Keys], times: Mapping[str, NDArray[Any]], duplicates: Keys, y: NDArray[Any]
) -> Relations:
    """Choose among candidate columns, each with a value for every row. `duplicates` are the rows' keys."""
    originals, shares = one_of_each(duplicates), {}
    classes = len(np.unique(y)) if are_classes(y) else 0
    for name, keys in ids.items():
        rows = originals[keys[originals] != NO_GROUP]
        # A column with about one value a class is another name for the target.
        if len(distinct(keys[rows])) >= max(_LEAST_GROUPS, _GROUPS_A_CLASS * classes):
            shares[name] = _kinship(keys[rows], y[rows])
    chosen, groups = list[str](), duplicates
    for name in sorted(filter(shares.get, shares), key=lambda name: -shares[name]):
        together = joined([ids[name], groups])
        # Two ids, such as those of users and of products, may link nearly all rows.
        largest = np.unique(together, return_counts=True)[1].max()
        if not chosen or largest <= _LARGEST_GROUP * len(y):
            chosen, groups = [*chosen, name], together

    rows = one_of_each(groups)
    trends = {name: trend(moments[rows], y[rows]) for name, moments in times.items()}
    if chosen:  # few groups have too few rows to show a trend, but one within them is plain
        spread = [name for name, moments in times.items() if _are_long_lived(groups, moments)]
        within = {name: trend(times[name][originals], y[originals]) for name in spread}
        if within and max(within.values()) > shares[chosen[0]]:
            return Relations([], max(within, key=within.__getitem__))
        trends = {name: share for name, share in trends.items() if name not in spread}
    return Relations(chosen, max(filter(trends.get, trends), key=trends.__getitem__, default=None))
