"""Metrics that several tasks share: how well a score ranks examples, and calibration by bins."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

WIDTH_BINS, MASS_BINS = 15, 20


def mean_of(values: Tensor, weights: Tensor | None) -> float:
    """Return the weighted mean. Values and weights are (n,), and the weights have a mean of 1."""
    return float((values.double() if weights is None else values * weights).mean())


def risk_by_coverage(doubt: Tensor, error: Tensor) -> Tensor:
    """Return the risk–coverage curve (n,). Entry k is the mean error of the k + 1 least uncertain examples.

    Examples with equal doubt share their mean error, so their order doesn't matter.
    """
    _, group, sizes = doubt.unique(return_inverse=True, return_counts=True)
    errors: Tensor = (torch.bincount(group, error.double()) / sizes).repeat_interleave(sizes)
    return errors.cumsum(0) / torch.arange(1, len(errors) + 1)


def aurc(doubt: Tensor, error: Tensor) -> float:
    """Return the area under the risk–coverage curve (Geifman et al. 2019). Lower is better."""
    return float(risk_by_coverage(doubt, error).mean()) if doubt.isfinite().all() else torch.nan


def auroc(
    negatives: NDArray[Any], positives: NDArray[Any], weights: NDArray[Any] | None = None
) -> float:
    """The chance that a positive example has the higher score of a pair. NaN if there is no pair."""
    from sklearn.metrics import roc_auc_score  # slow to import, and predicting doesn't need it

    scores = np.concatenate([negatives, positives])
    if not (len(negatives) and len(positives) and np.isfinite(scores).all()):
        return np.nan
    return float(
        roc_auc_score(np.arange(len(scores)) >= len(negatives), scores, sample_weight=weights)
    )


def counted(kinds: int, kind: Tensor, weights: Tensor) -> Tensor:
    """Sum `weights` by `kind`: from (n, targets) each, to (n, kinds)."""
    return torch.zeros(len(kind), kinds, dtype=torch.float64).scatter_add_(
        1, kind, weights.double()
    )


def confidence_bins(confidence: Tensor, correct: Tensor, labelled: Tensor) -> Tensor:
    """Bin predictions by their confidence.

    From (n, targets) each, it gives (n, 3, bins): the targets, their confidence, and the correct ones.
    """
    bins = ((confidence * WIDTH_BINS).ceil().nan_to_num() - 1).long().clamp(0, WIDTH_BINS - 1)
    sums = (labelled, confidence * labelled, correct)
    return torch.stack([counted(WIDTH_BINS, bins, values) for values in sums], 1)


def accuracy_and_ece(bins: Tensor) -> tuple[float, float]:
    """Return the accuracy and the expected calibration error, from `confidence_bins`."""
    targets, confidence, correct = bins.sum(0)
    total = targets.sum()
    return float(correct.sum() / total), float((confidence - correct).abs().sum() / total)


def reliability_points(bins: Tensor) -> tuple[Tensor, Tensor]:
    """Return each filled bin's mean confidence and accuracy."""
    targets, confidence, correct = bins.sum(0)
    return (confidence / targets)[targets > 0], (correct / targets)[targets > 0]


def calibration_bins(
    confidence: Tensor, correct: Tensor, weights: Tensor | None = None, *, equal_mass: bool
) -> Tensor:
    """Return (3, bins): each filled bin's share of the examples, mean confidence and accuracy."""
    if equal_mass:  # cut by value, so that ties stay together whatever their order
        ranks = torch.arange(1, MASS_BINS) * len(confidence) // MASS_BINS
        edges = confidence.sort().values[(ranks - 1).clamp_min(0)]
    else:
        edges = torch.arange(1, WIDTH_BINS, dtype=torch.float64) / WIDTH_BINS
    bins = torch.bucketize(confidence, edges)
    counted = torch.ones_like(confidence) if weights is None else weights
    sizes, stated, observed = (
        torch.bincount(bins, (counted * values).double()) for values in (1, confidence, correct)
    )
    return torch.stack([sizes / len(bins), stated / sizes, observed / sizes])[:, sizes > 0]
