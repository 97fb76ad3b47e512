"""Calibration of examples with many targets, such as pixels or tokens, from counts by confidence."""

import torch
from torch import Tensor

from swag_dist.tasks.classification import WIDTH_BINS


def counted(kinds: int, kind: Tensor, weights: Tensor) -> Tensor:
    """Sum `weights` by `kind`: from (n, targets) each, to (n, kinds)."""
    return torch.zeros(len(kind), kinds, dtype=torch.float64).scatter_add_(
        1, kind, weights.double()
    )


def confidence_bins(confidence: Tensor, correct: Tensor, labelled: Tensor) -> Tensor:
    """From (n, targets) each, to (n, 3, bins): the targets, their confidence, and the correct ones."""
    bins = ((confidence * WIDTH_BINS).ceil().nan_to_num() - 1).long().clamp(0, WIDTH_BINS - 1)
    sums = (labelled, confidence * labelled, correct)
    return torch.stack([counted(WIDTH_BINS, bins, own) for own in sums], 1)


def accuracy_and_ece(bins: Tensor) -> tuple[float, float]:
    targets, confidence, correct = bins.sum(0)
    total = targets.sum()
    return float(correct.sum() / total), float((confidence - correct).abs().sum() / total)


def reliability_points(bins: Tensor) -> tuple[Tensor, Tensor]:
    targets, confidence, correct = bins.sum(0)
    return (confidence / targets)[targets > 0], (correct / targets)[targets > 0]
