"""The method written densely in float64, as the reference for everything else."""

import torch
from torch import nn

from swag_dist import SWAG
from tests.support.devices import own_device


class Bag(nn.Module):
    """Parameters of the given shapes and nothing else."""

    def __init__(self, *shapes, dtype=torch.float32):
        super().__init__()
        self.items = nn.ParameterList([torch.zeros(shape, dtype=dtype) for shape in shapes])
        self.to(own_device())


def flatten(model):
    whole = (
        p.full_tensor() if hasattr(p, "full_tensor") else p
        for p in model.parameters()
        if p.requires_grad
    )
    return torch.cat([p.detach().reshape(-1) for p in whole])


def assign(model, flat):
    trainable = [p for p in model.parameters() if p.requires_grad]
    with torch.no_grad():
        for p, part in zip(trainable, flat.split([p.numel() for p in trainable]), strict=True):
            p.copy_(part.view(p.shape))


def walk(count, size, seed=0):
    """Correlated iterates: (count, size)."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, size, generator=generator).cumsum(0) * 0.1 + 1


def fit(model, iterates, max_rank=20, **options):
    swag = SWAG(model, max_rank, **options)
    for iterate in iterates:
        assign(model, iterate)
        swag.collect()
    return swag


def deviations(iterates, rank):
    x = iterates.double()
    running = x.cumsum(0) / torch.arange(1, len(x) + 1)[:, None]
    return (x - running)[max(0, len(x) - rank) :]


def gaussian(chains, rank):
    """The pooled mean, variance and covariance at scale 1."""
    everything = torch.cat(chains).double()
    mean, variance = everything.mean(0), everything.var(0, correction=0)
    covariance = torch.diag(variance)
    for chain in chains if rank else []:
        weight, columns = len(chain) / len(everything), deviations(chain, rank)
        if len(columns) > 1:
            covariance += weight * columns.T @ columns / (len(columns) - 1)
        offset = chain.double().mean(0) - mean
        covariance += weight * torch.outer(offset, offset)
    return mean, variance, covariance


def covariance_of(posterior):
    columns = posterior.deviations.double()
    return torch.diag(posterior.variance.double()) + columns.T @ columns / max(1, len(columns) - 1)


def close(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(
        actual.double().cpu(), expected.double().cpu(), rtol=tolerance, atol=tolerance
    )
