"""Predictions against the truth, as counts. No single example can be read from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.regression import Regression

_TRUTH, _PREDICTION = "pair:truth", "pair:prediction"
_MOST_CLASSES, _BINS = 15, 40


def pair_columns(task: Task, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return each example's target and prediction, if the task has one class or one number for it."""
    if isinstance(task, Regression) and type(task).example_scores is Regression.example_scores:
        predictions: Tensor | None = task.mean(averaged)
    else:
        predictions = task.predicted_class(averaged) if task.spec.classes else None
    if predictions is None or targets.shape != predictions.shape:
        return {}
    return {_TRUTH: targets, _PREDICTION: predictions}


def count_pairs(columns: Mapping[str, Tensor], classes: Sequence[str] | None) -> dict[str, Any]:
    """Count the `pair_columns` of a split, as a confusion matrix or a histogram in two dimensions."""
    if _TRUTH not in columns:
        return {}
    truth, predictions = columns[_TRUTH].numpy(), columns[_PREDICTION].numpy()
    if classes:
        return _confusion(truth, predictions, classes)
    both = np.concatenate([truth, predictions])
    edges = np.histogram_bin_edges(both, _BINS, tuple(np.quantile(both, [0.002, 0.998])))
    ends = edges[0], edges[-1]
    counts = np.histogram2d(truth.clip(*ends), predictions.clip(*ends), edges)[0]
    return {"edges": edges.tolist(), "counts": counts.astype(int).tolist()}


def _confusion(truth: Any, predictions: Any, classes: Sequence[str]) -> dict[str, Any]:
    """The commonest classes each get a row and a column, and the others share one."""
    sizes = np.bincount(truth, minlength=len(classes))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    names = [classes[index] for index in shown] + ["(others)"] * (len(shown) < len(classes))
    places = np.full(len(classes), len(shown))
    places[shown] = range(len(shown))
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (places[truth], places[predictions]), 1)
    return {"classes": names, "counts": counts.tolist()}
