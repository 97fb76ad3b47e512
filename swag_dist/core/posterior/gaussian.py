"""The Gaussian that one or more chains define: N(μ, scale · (diag v + L Lᵀ)).

With N = Σ n_c, w_c = n_c / N and δ_c = μ_c − μ:

    μ  = Σ w_c μ_c
    v  = Σ (M2_c + n_c δ_c²) / N
    L  = [ √(w_c / (K_c − 1)) · D_c …  |  √w_c · δ_c … ]

One chain has no δ, which leaves the paper's L = D / √(K − 1).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from swag_dist.core.posterior.moments import ChainState, check_rank
from swag_dist.core.posterior.vector import Vector
from swag_dist.errors import UsageError


class FactorColumn(NamedTuple):
    """A column of L: `weight` times a deviation column or, for collection 0, the chain's δ."""

    chain: int
    collection: int
    weight: float


class GaussianSlice(NamedTuple):
    """The Gaussian over n adjacent weights. Every tensor is (n,); none may be written to."""

    mean: Tensor
    variance: Tensor
    within: Tensor  # the part of the variance that lies within chains
    between: Tensor | None  # and between them
    columns: list[Tensor]  # not yet weighted


class Gaussian:
    """Pools chains block by block as they are read, so it holds nothing of size d itself."""

    def __init__(self, chains: Sequence[ChainState], rank: int | None = None) -> None:
        """`rank=k` uses the last k columns of each chain; 0 leaves only the diagonal."""
        self.chains = [chain for chain in chains if chain.count]
        self.count = sum(chain.count for chain in self.chains)
        if self.count < 2:
            raise UsageError(
                f"A posterior needs at least 2 collected iterates, but there are {self.count}."
            )
        held = max(len(chain.columns) for chain in self.chains)
        if rank is not None:
            check_rank(rank)
            if rank > held:
                raise UsageError(f"rank={rank} was asked for, but only {held} columns are held.")
        rank = held if rank is None else rank

        self.columns: list[FactorColumn] = []
        self._deviations: list[Vector] = []
        for chain in self.chains:
            used = min(rank, len(chain.columns))
            if used >= 2:  # a lone column is D_1, which is zero
                weight = math.sqrt(chain.count / self.count / (used - 1))
                self.columns += [
                    FactorColumn(chain.chain, i, weight) for i in chain.collections[-used:]
                ]
                self._deviations += chain.columns[-used:]
        self._has_offsets = rank > 0 and len(self.chains) > 1
        if self._has_offsets:
            self.columns += [
                FactorColumn(chain.chain, 0, math.sqrt(chain.count / self.count))
                for chain in self.chains
            ]

    @property
    def dtype(self) -> torch.dtype:
        return self.chains[0].mean.pieces[0].dtype

    @property
    def device(self) -> torch.device:
        return self.chains[0].mean.pieces[0].device

    def block(self, start: int, stop: int, device: torch.device | None = None) -> GaussianSlice:
        """Read [start, stop) onto `device`, by default that of the mean."""

        def read(vector: Vector) -> Tensor:
            return vector.read(start, stop).to(device or self.device)

        columns = [read(column) for column in self._deviations]
        if len(self.chains) == 1:
            (chain,) = self.chains
            variance = read(chain.m2) / self.count
            return GaussianSlice(read(chain.mean), variance, variance, None, columns)

        means = torch.stack([read(chain.mean) for chain in self.chains])
        weights = means.new_tensor([chain.count / self.count for chain in self.chains])[:, None]
        # Relative to the first chain, so that δ keeps its digits when it is far smaller than μ.
        relative = means - means[0]
        shift = (weights * relative).sum(0)
        offsets = relative - shift
        between = (weights * offsets.square()).sum(0)
        within = torch.stack([read(chain.m2) for chain in self.chains]).sum(0) / self.count
        if self._has_offsets:
            columns += offsets.unbind()
        return GaussianSlice(means[0] + shift, within + between, within, between, columns)

    def factor(self, block: GaussianSlice) -> Tensor:
        """Return the block's rows of L, transposed: (columns, n), in float64."""
        if not block.columns:
            return block.mean.new_empty((0, len(block.mean)), dtype=torch.float64)
        factor = torch.stack(block.columns).double()
        return factor.mul_(factor.new_tensor([column.weight for column in self.columns])[:, None])


def choose_chains(chains: int, independent: bool, chain: int | None, pool: bool) -> list[int]:
    """The chains that make up a posterior: one if named, else all forked ones or the first."""
    if pool and chain is not None:
        raise UsageError("Ask for one chain or for the pool, not both.")
    if pool and independent:
        raise UsageError(CANNOT_POOL)
    if chain is None:
        return [0] if independent else list(range(chains))
    if not 0 <= chain < chains:
        raise UsageError(f"There is no chain {chain}: the chains are 0 to {chains - 1}.")
    return [chain]


CANNOT_POOL = (
    "Independent chains can't be pooled: each started from its own initialisation, so their "
    "weights don't correspond and their average is no working network. Use one chain, or mix "
    "the chains' predictions (MultiSWAG)."
)
