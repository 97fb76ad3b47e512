"""Whether a target of a few whole numbers is a quantity, as counts and ratings are, or codes of classes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.training.data.evidence import CHANCE, Probe, ranks

_MOST_OF_THE_GAIN = 0.7
_MANY_VALUES, _FEW_ROWS = 8, 5  # so many values of so few rows each couldn't be learned as classes
_SEPARATE = 0.9  # the accuracy from which a label says all


def _out_of_fold(scores: NDArray[Any], y: NDArray[Any], folds: NDArray[Any]) -> tuple[float, float]:
    """A logistic regression on `scores` (k, n): its gain in log-likelihood over the base rate, and its accuracy."""
    from sklearn.linear_model import LogisticRegression

    x = ((scores - scores.mean(1, keepdims=True)) / (scores.std(1, keepdims=True) + 1e-9)).T
    ours, base = np.zeros((2, len(y), y.max() + 1))
    for fold in np.unique(folds):
        known = folds != fold
        base[~known] = ours[~known] = np.bincount(y[known], minlength=y.max() + 1) / known.sum()
        if len(np.unique(y[known])) > 1:
            model = LogisticRegression(max_iter=500).fit(x[known], y[known])
            ours[np.ix_(~known, model.classes_)] = model.predict_proba(x[~known])
    rows, floor = np.arange(len(y)), 1 / len(y)
    gain = np.log((ours[rows, y] + floor) / (base[rows, y] + floor)).sum()
    return float(gain), float((ours.argmax(1) == y).mean())


def _falls_off(counts: NDArray[Any]) -> bool:
    """Whether the values have one clear peak, and get rarer on each side of it, but for noise."""
    roots, peak = np.sqrt(counts), counts.argmax()  # a count's root has a standard deviation of 0.5
    sides = roots[peak:], roots[: peak + 1][::-1]
    rise = max((side - np.minimum.accumulate(side)).max() for side in sides)
    return bool(len(counts) > 3 and rise < 1.5 and np.ptp(roots) > 2)


def order_helps(probe: Probe) -> bool:
    """Whether one out-of-fold score along the targets' order predicts about as well as one for each value.

    If the columns say nothing either way, the values' own frequencies decide.
    """
    values, y = np.unique(probe.y, return_inverse=True)
    folds = probe.folds()
    indicators = np.array(y == np.arange(1, len(values))[:, None], float)
    ordered, _ = _out_of_fold(probe.predicted(folds, ranks(y)[None]), y, folds)
    unordered, accuracy = _out_of_fold(probe.predicted(folds, indicators), y, folds)
    counts = np.bincount(y)
    are_sparse = len(counts) >= _MANY_VALUES and np.median(counts) <= _FEW_ROWS
    if max(ordered, unordered) < -np.log(CHANCE):
        return bool(are_sparse or _falls_off(counts))
    if accuracy >= _SEPARATE > counts.max() / len(y):
        return False
    # Counts and ratings don't skip a value between two common ones, as codes may.
    steps = np.diff(values)
    skips = ((steps > steps.min()) & (np.minimum(counts[1:], counts[:-1]) > _FEW_ROWS)).any()
    share = 0 if are_sparse else 1 if skips else _MOST_OF_THE_GAIN
    return ordered >= share * unordered
