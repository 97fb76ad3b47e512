"""Tasks without data, and examples whose true probabilities are known."""

import torch

from swag_dist import Classification, Regression
from swag_dist.training.data.kinds.arrays import Arrays

CLASSIFY = Classification(Arrays(inputs={}, classes=list("abcd")))
REGRESS = Regression(Arrays(inputs={}, target_mean=100, target_std=10))


def labelled(count, seed=0, shift=0):
    """True logits (count, 4), and labels drawn from them."""
    generator = torch.Generator().manual_seed(seed)
    logits = 1.5 * torch.randn(count, 4, generator=generator) + shift
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
