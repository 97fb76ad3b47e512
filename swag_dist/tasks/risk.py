"""How well a score ranks examples: the risk–coverage curve, and the area under the ROC curve."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def risk_by_coverage(doubt: Tensor, error: Tensor) -> Tensor:
    """Entry k is the mean error of the k + 1 examples with the least doubt: (n,).

    Examples with equal doubt share their mean error, so their order doesn't matter.
    """
    _, group, sizes = doubt.unique(return_inverse=True, return_counts=True)
    errors: Tensor = (torch.bincount(group, error.double()) / sizes).repeat_interleave(sizes)
    return errors.cumsum(0) / torch.arange(1, len(errors) + 1)


def aurc(doubt: Tensor, error: Tensor) -> float:
    """The area under that curve (Geifman et al. 2019). Lower is better."""
    return float(risk_by_coverage(doubt, error).mean()) if doubt.isfinite().all() else torch.nan


def auroc(negatives: NDArray[Any], positives: NDArray[Any]) -> float:
    """The chance that a positive example has the higher score of a pair. NaN if there is no pair."""
    if not len(negatives) or not len(positives):
        return np.nan
    ordered = np.sort(negatives)
    below = (ordered.searchsorted(positives, "left") + ordered.searchsorted(positives, "right")) / 2
    return float(below.mean() / len(negatives))
