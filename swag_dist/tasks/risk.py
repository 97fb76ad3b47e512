"""The risk–coverage curve: the mean error of the predictions that a model is surest of."""

import torch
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
