"""The statistical tests by which columns and splits are decided."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

CHANCE = 1e-3  # the level of each test
MOST_PROBED_ROWS = 4000
_SHUFFLES, _MOST_TARGETS, _BINS = 100, 10, 8
_FOLDS, _RIDGE, _MOST_INDICATORS, _MOST_CURVED = 5, 3.0, 200, 60
_LEAST_SHARE = 0.05  # of the unexplained variance, for the groups' effects to matter
_LEAST_GAIN = 0.02  # of the squared error of the base rate, for a probe to be better than that


def ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return the values' ranks, from 0 to 1. Equal values share their middle rank."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / (
        2 * len(values)
    )


def are_classes(y: NDArray[Any]) -> bool:
    """Whether these targets are the codes of classes, and no numbers."""
    return y.ndim == 1 and y.dtype.kind != "f"


def target_columns(y: NDArray[Any], *, ranked: bool = True) -> NDArray[np.float64]:
    """Return the targets as columns (targets, n): numbers or their ranks, or the commonest classes one-hot."""
    if are_classes(y):
        return np.array(y == np.bincount(y).argsort()[-_MOST_TARGETS:, None], np.float64)
    columns = y.reshape(len(y), -1).T[:_MOST_TARGETS]
    return np.array([ranks(column) if ranked else column for column in columns], np.float64)


def shared_variance(groups: NDArray[Any], columns: NDArray[np.float64]) -> float:
    """The share of the variance of `columns` (k, n) that `groups` (n,) explain, or 0 if it may be chance.

    It is compared with that of shuffled groups.
    """
    from scipy.special import gammaincc

    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(groups):
        return 0.0
    columns = columns - columns.mean(1, keepdims=True)
    if not (total := np.square(columns).sum()):
        return 0.0

    def between(order: NDArray[Any]) -> float:
        return float(
            sum((np.bincount(order, column) ** 2 / sizes).sum() for column in columns) / total
        )

    generator = np.random.default_rng(0)
    shuffled = np.array([between(generator.permutation(group)) for _ in range(_SHUFFLES)])
    found, mean, variance = between(group), shuffled.mean(), shuffled.var()
    # The tail of a gamma distribution with the shuffles' mean and variance.
    if variance < 1e-20 or gammaincc(mean**2 / variance, found * mean / variance) > CHANCE:
        return 0.0
    return float((found - mean) / (1 - mean))


def share_an_effect(groups: NDArray[Any], residuals: NDArray[np.float64]) -> bool:
    """Whether the rows of one group err the same way in any of the `residuals` (k, n).

    It sums the products of all pairs within groups, so a group that only varies more doesn't count.
    """
    from scipy.special import ndtri

    group = np.unique(groups, return_inverse=True)[1]
    for errors in residuals - residuals.mean(1, keepdims=True):
        sums, squares, fourths = (np.bincount(group, errors**power) for power in (1, 2, 4))
        products, variance = (sums**2 - squares).sum() / 2, (squares**2 - fourths).sum() / 2
        if products > -ndtri(CHANCE) * max(0, variance) ** 0.5 > 0:
            return bool(shared_variance(groups, residuals) >= _LEAST_SHARE)
    return False


def correlated(inputs: NDArray[Any], columns: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which of the `inputs` (m, n) correlate with any of the `columns` (k, n), allowing for m · k tests."""
    from scipy.special import ndtri

    def standardised(values: NDArray[Any]) -> Any:
        spread = values.std(1, keepdims=True)
        return (values - values.mean(1, keepdims=True)) / np.where(spread > 0, spread, np.inf)

    scores = standardised(inputs) @ standardised(columns).T / columns.shape[1] ** 0.5
    return np.asarray(np.abs(scores).max(1) > -ndtri(CHANCE / scores.size))


def moves_with(values: NDArray[Any], columns: NDArray[np.float64]) -> bool:
    """Whether the `columns` (k, n) depend on these numbers (n,), in a line or in any other way."""
    ranked = ranks(values)
    return bool(
        correlated(ranked[None], columns)[0] or shared_variance(ranked * _BINS // 1, columns)
    )


def are_whole(values: NDArray[Any]) -> bool:
    """Whether there are values that aren't NaN, and all those are whole numbers."""
    known = values[~np.isnan(values)]
    return bool(len(known) and np.isfinite(known).all() and not (known % 1).any())


def counts_rows(values: NDArray[Any]) -> bool:
    """Whether these numbers, in the file's order, are a row counter, perhaps thinned or shuffled.

    A quantity has about one pair of equal values for every two pairs that differ by 1. A counter has
    many of the second kind, and none of the first.
    """
    if not are_whole(values):
        return False
    known = values[~np.isnan(values)]
    steps = np.diff(np.sort(known))
    repeats, neighbours = (steps == 0).sum(), (steps == 1).sum()
    if neighbours / 2 > -np.log(CHANCE):
        return bool(repeats <= neighbours // 50)
    return bool(len(known) >= 5 and (np.diff(known) > 0).all() and 2 * neighbours >= len(steps))


def related_pairs(groups: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Random pairs of rows that are in one group. Each row is in at most two."""
    order = np.random.default_rng(0).permutation(len(groups))
    order = order[groups[order].argsort(kind="stable")]
    is_pair = groups[order[1:]] == groups[order[:-1]]
    return order[:-1][is_pair], order[1:][is_pair]


def agreement(values: NDArray[Any], pairs: tuple[NDArray[np.intp], NDArray[np.intp]]) -> float:
    """How often the rows of a pair have equal `values`: 0 if as often as any two, and 1 if always."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True, axis=0)
    by_chance = (counts * (counts - 1.0)).sum() / max(1, len(codes) * (len(codes) - 1))
    if by_chance == 1 or not len(pairs[0]):
        return 0.0
    return float(((codes[pairs[0]] == codes[pairs[1]]).mean() - by_chance) / (1 - by_chance))


def likeness(values: NDArray[Any], pairs: tuple[NDArray[np.intp], NDArray[np.intp]]) -> float:
    """The correlation of the ranks of numbers within pairs. It is `agreement` for values that needn't be equal."""
    ranked = ranks(values)
    if not ranked.var() or not len(pairs[0]):
        return 0.0
    return float(1 - np.square(ranked[pairs[0]] - ranked[pairs[1]]).mean() / (2 * ranked.var()))


def probed_rows(count: int) -> NDArray[np.bool_]:
    """A seeded mask of as many rows as a `Probe` should get."""
    return np.random.default_rng(0).permutation(count) < MOST_PROBED_ROWS


class ProbedColumn(Protocol):
    """What a `Probe` must know of an input."""

    @property
    def name(self) -> str: ...

    @property
    def categories(self) -> Sequence[str] | None:
        """Their names, if the values are codes of categories."""

    @property
    def knots(self) -> Sequence[float]:
        """Some quantiles of a number. With more than two, it gets a curve."""


class Probe:
    """A quick additive model, whose out-of-fold errors stand in for those of the real one.

    It is a ridge regression on one-hot categories and on piecewise linear ranks. `x` (n, columns)
    holds the stored inputs of `columns`, and `y` the targets.
    """

    def __init__(self, x: NDArray[Any], columns: Sequence[ProbedColumn], y: NDArray[Any]) -> None:
        self.x, self.columns, self.y, self.targets = x, columns, y, target_columns(y)

    @cached_property
    def _design(self) -> NDArray[np.float64]:
        is_curved = sum(len(column.knots) > 2 for column in self.columns) <= _MOST_CURVED
        parts = [np.zeros((1, len(self.x)))]
        for column, values in zip(self.columns, self.x.T, strict=True):
            if column.categories:
                codes, counts = np.unique(values, return_counts=True)
                parts.append(values == codes[counts.argsort()[-_MOST_INDICATORS:], None])
                continue
            ranked = 4 * ranks(values)[None]
            parts.append(ranked)
            if is_curved and len(column.knots) > 2:
                parts.append(np.maximum(ranked - [[1], [2], [3]], 0))
        return np.vstack(parts).T

    def folds(self, groups: NDArray[Any] | None = None) -> NDArray[np.intp]:
        """Each row's fold, at random. The rows of one of the `groups` (n,) share theirs."""
        group = (
            np.arange(len(self.x)) if groups is None else np.unique(groups, return_inverse=True)[1]
        )
        return np.asarray(np.random.default_rng(0).permutation(group.max() + 1)[group] % _FOLDS)

    def predicted(self, folds: NDArray[np.intp], targets: NDArray[Any] | None = None) -> Any:
        """Predict each fold from the other rows: (targets, n). Those of the fold −1 only train."""
        from sklearn.linear_model import Ridge

        targets = self.targets if targets is None else targets
        found = np.zeros(targets.shape)
        for fold in np.unique(folds[folds >= 0]):
            if (held_out := folds == fold).all():
                continue
            model = Ridge(_RIDGE).fit(self._design[~held_out], targets[:, ~held_out].T)
            found[:, held_out] = model.predict(self._design[held_out]).T
        return found

    @cached_property
    def residuals(self) -> NDArray[np.float64]:
        """What the columns leave unexplained, in random folds: (targets, n)."""
        return np.asarray(self.targets - self.predicted(self.folds()))

    def errors(self, folds: NDArray[np.intp]) -> tuple[float, float]:
        """Its summed squared error out of fold, and that of the base rate."""
        base = np.zeros(self.targets.shape)
        for fold in np.unique(folds[folds >= 0]):
            if (folds != fold).any():
                base[:, folds == fold] = self.targets[:, folds != fold].mean(1, keepdims=True)
        ours, theirs = (
            np.square(guess - self.targets)[:, folds >= 0].sum()
            for guess in (self.predicted(folds), base)
        )
        return float(ours), float(theirs)

    def beats_base_rate(self, folds: NDArray[np.intp]) -> bool:
        ours, theirs = self.errors(folds)
        return ours < (1 - _LEAST_GAIN) * theirs

    def loses_categories(self, folds: NDArray[np.intp], *, or_labels: bool = False) -> bool:
        """Whether most held-out rows have a category that their training lacks, unlike in random folds.

        With `or_labels`, whole numbers count as categories, as they may name subjects.
        """

        def lost_share(codes: NDArray[Any], folds: NDArray[np.intp]) -> float:
            held_out = (folds == fold for fold in np.unique(folds[folds >= 0]))
            return float(
                np.concatenate([~np.isin(codes[rows], codes[~rows]) for rows in held_out]).mean()
            )

        return any(
            lost_share(codes, folds) - lost_share(codes, self.folds()) > 0.5
            for column, codes in zip(self.columns, self.x.T, strict=True)
            if column.categories or (or_labels and column.knots and are_whole(codes))
        )

    def without(self, name: str) -> "Probe":
        others = [index for index, column in enumerate(self.columns) if column.name != name]
        return Probe(self.x[:, others], [self.columns[index] for index in others], self.y)
