"""A stored posterior spread over the ranks, which make their draws together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from swag_dist.distributed.mesh import Axis
from swag_dist.evaluation.averaging import Members
from swag_dist.library.posterior import choose_chains
from swag_dist.posterior.derived import replacing_weights
from swag_dist.posterior.draws import draw_into
from swag_dist.posterior.gaussian import Gaussian
from swag_dist.posterior.layout import FlatWeights
from swag_dist.posterior.state import check_fit, load_tensors
from swag_dist.posterior.vector import Vector, share
from swag_dist.store.snapshot import Snapshot


@dataclass(frozen=True)
class Recipe:
    """Says which draws make a prediction. Draw i of a mixture comes from chain i mod C."""

    mixture: bool
    scale: float
    rank: int | None
    draws: int
    seed: int


class SharedPosterior:
    """Each rank maps 1/W of every chain. Create it, and load its members, on every rank."""

    def __init__(self, snapshot: Snapshot, model: nn.Module, world: Axis) -> None:
        self.snapshot, self.model, self.world = snapshot, model, world
        self._spans = [share(0, snapshot.layout.size, r, world.size) for r in range(world.size)]
        self.span = self._spans[world.rank]
        self.chains = len(snapshot.counts)
        self.states = [snapshot.chain(chain, self.span) for chain in range(self.chains)]
        self._rests = [snapshot.rest(chain) for chain in range(self.chains)]
        rest = {name: tensor.shape for name, tensor in self._rests[0].items()}
        check_fit(model, snapshot.layout.shapes | rest, str(snapshot.folder))
        self._weights = FlatWeights(model, snapshot.layout)

    def gaussian(self, rank: int | None = None, chain: int | None = None) -> Gaussian:
        chosen = choose_chains(self.chains, self.snapshot.independent, chain, pool=False)
        return Gaussian([self.states[index] for index in chosen], rank)

    def members(
        self,
        count: int,
        fill: Callable[[range, Tensor], None],
        chain_of: Callable[[int], int] = lambda index: 0,
    ) -> Members:
        """`fill(indices, rows)` writes this rank's share of each of those members to its row."""
        world, length = self.world, self.span[1] - self.span[0]

        def load(indices: range) -> None:
            rows = torch.empty(
                len(indices), length, dtype=self.snapshot.dtype, device=self._weights.device
            )
            fill(indices, rows)
            takes = world.rank < len(indices)
            whole = world.exchange(
                rows.view(-1),
                [length * (rank < len(indices)) for rank in range(world.size)],
                [(stop - start) * takes for start, stop in self._spans],
            )
            if takes:
                with replacing_weights(self.model):
                    self._weights.write(whole)
                    load_tensors(self.model, self._rests[chain_of(indices[world.rank])])

        return Members(self.model, count, load)

    def draws(self, recipe: Recipe, chain: int | None = None) -> Members:
        chains: Sequence[int | None] = range(self.chains) if recipe.mixture else [chain]
        gaussians = [self.gaussian(recipe.rank, chain) for chain in chains]

        def fill(indices: range, rows: Tensor) -> None:
            for turn, gaussian in enumerate(gaussians):
                own = [index for index in indices if index % len(chains) == turn]
                targets = [Vector(self.span[0], [rows[index - indices.start]]) for index in own]
                draw_into(targets, gaussian, own, self.span, seed=recipe.seed, scale=recipe.scale)

        return self.members(recipe.draws, fill, lambda index: chains[index % len(chains)] or 0)

    def iterates(self) -> Members:
        """The collected iterates that the columns still describe, newest first.

        θ_i = μ_i + D_i, and μ_{i−1} = μ_i − D_i / (i − 1).
        """

        def fill(indices: range, rows: Tensor) -> None:
            for index, row in zip(indices, rows, strict=True):
                age, chain = divmod(index, self.chains)
                state = self.states[chain]
                row.copy_(state.mean.read(*self.span))
                for back in range(age + 1):
                    weight = 1 if back == age else -1 / (state.count - back - 1)
                    row.add_(state.columns[-1 - back].read(*self.span).to(row.device), alpha=weight)

        return self.members(
            self.snapshot.held * self.chains, fill, lambda index: index % self.chains
        )


def fixed_members(
    model: nn.Module, world: Axis, states: Sequence[Callable[[], Mapping[str, Tensor]]]
) -> Members:
    """Trained networks, with the BatchNorm statistics that training left them."""

    def load(indices: range) -> None:
        if world.rank < len(indices):
            with replacing_weights(model):
                load_tensors(model, states[indices[world.rank]]())

    return Members(model, len(states), load, refresh=False)
