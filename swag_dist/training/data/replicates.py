"""Tells duplicates, which must stay in one split, from replicates, which are observations of their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swag_dist.training.data import evidence
from swag_dist.training.data.duplicates import keys_of
from swag_dist.training.data.evidence import Probe, ProbedColumn
from swag_dist.training.data.examples import Keys, distinct

LEAST_GROUPS = 30  # with fewer, there would be no conformal regions
_FEW_REPEATS = 0.05  # of the rows
_BEYOND_CHANCE = 0.1  # of the rows that repeat, the share that chance may explain
_AGREEING = 0.6  # the `agreement` of their targets from which rows may be duplicates


class _PlainNumber(NamedTuple):
    """A vector's entry, as a `ProbedColumn`."""

    name: str = "x"
    categories: None = None
    knots: tuple[float, ...] = ()


def input_keys(x: NDArray[Any]) -> Keys:
    """A hash of each row of `x`: (n,)."""
    return keys_of(np.ascontiguousarray(x))


def sampled_probe(
    x: NDArray[Any], columns: Sequence[ProbedColumn], y: NDArray[Any]
) -> tuple[Probe, NDArray[Any]]:
    """A probe on a sample of the rows, and the mask that marks those."""
    rows = evidence.probed_rows(len(x))
    return Probe(x[rows], columns, y[rows]), rows


def groups_can_stay_together(probe: Probe, groups: Keys) -> bool:
    """Whether holding out whole groups still leaves the model something to learn from."""
    if len(distinct(groups)) < LEAST_GROUPS or probe.loses_categories(folds := probe.folds(groups)):
        return False
    # Any gain counts, as a rare class allows only a small one.
    ours, base_rate = probe.errors(folds)
    # In a random split, a row's group would tell its target.
    return ours < base_rate or not evidence.shared_variance(groups, probe.targets)


def repeat_often(x: NDArray[Any]) -> bool:
    """Whether so many rows of `x` are equal that a training row can't be known again by its inputs."""
    return len(distinct(input_keys(x))) < (1 - _FEW_REPEATS) * len(x)


def are_replicates(x: NDArray[Any], columns: Sequence[ProbedColumn], y: NDArray[Any]) -> bool:
    """Whether rows with equal inputs `x` (n, columns) are separate observations, and no duplicates.

    Duplicates agree in their targets, and repeat far more than rows do once each column is shuffled.
    Replicates do neither. Rows that do only one stay together, unless that is a wrong guess.
    """
    keys = input_keys(x)
    if not (repeats := len(x) - len(distinct(keys))):
        return False
    shuffled = input_keys(np.random.default_rng(0).permuted(x, axis=0))
    by_chance = (len(x) - len(distinct(shuffled))) / repeats
    agree = evidence.agreement(y, evidence.related_pairs(keys)) >= _AGREEING
    if agree == (by_chance < _BEYOND_CHANCE):
        return not agree
    probe, rows = sampled_probe(x, columns, y)
    if agree:  # as a class that the inputs settle does too. But few inputs repeat most of the time.
        are_few = len(distinct(keys)) < max(LEAST_GROUPS, len(x) / 20) and repeats > len(x) / 2
        return are_few or probe.loses_categories(probe.folds(keys[rows]))
    if probe.loses_categories(probe.folds(keys[rows]), or_labels=True):
        return True  # that column will mark new ones `unseen`
    return not groups_can_stay_together(probe, keys[rows])


def vectors_are_replicates(x: NDArray[Any], y: NDArray[Any]) -> bool:
    """Whether plain vectors (n, features) have many replicates. Their targets may also be the names of classes."""
    targets = (
        y if y.dtype.kind == "f" or y.ndim > 1 else np.unique(y.astype(str), return_inverse=True)[1]
    )
    return repeat_often(x) and are_replicates(x, [_PlainNumber()] * x.shape[1], targets)
