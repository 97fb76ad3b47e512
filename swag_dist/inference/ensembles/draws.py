"""The ensembles that come from a stored posterior: its draws, and the iterates behind it.

Each rank maps only its 1/W of the snapshot. It computes that part of W members at a time, and the
ranks then exchange parts, so that each ends with one whole member. Under FSDP2 its part is its shards
of the model, so nothing is exchanged.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.distributed.ownership import Ownership
from swag_dist.core.posterior.draws import draw_into
from swag_dist.core.posterior.gaussian import Gaussian, choose_chains
from swag_dist.core.posterior.layout import FlatWeights
from swag_dist.core.posterior.shards import Place
from swag_dist.core.posterior.state import check_fit, load_changed
from swag_dist.core.posterior.summary import Summary
from swag_dist.core.posterior.vector import Range, Vector, chunks
from swag_dist.core.store.predictor import Recipe
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.inference.ensembles.ensemble import Ensemble


class ShardedPosterior:
    """This rank's part of a snapshot, and the model that it belongs to.

    Its `world` is the ranks that take different members, so this one alone if the model is sharded.
    """

    def __init__(self, snapshot: Snapshot, model: nn.Module, world: Axis) -> None:
        self.snapshot, self.model, self.chains = snapshot, model, len(snapshot.counts)
        # A chain's files are mapped and verified when it is first used.
        self.state = cache(lambda chain: snapshot.chain(chain, self.ownership.ranges))
        self.rest = cache(snapshot.rest)
        rest = {name: tensor.shape for name, tensor in self.rest(0).items()}
        check_fit(model, snapshot.layout.shapes | rest, str(snapshot.folder))
        self.weights = FlatWeights(model, snapshot.layout)
        self.ownership = Ownership.of(self.weights, world)
        self.sharded, self.owners = False, world  # whose parts make up the whole
        if place := self.ownership.place:  # under HSDP, each holder of a shard draws all of it
            self.sharded, self.owners = True, Axis.sharing(model)
            self.ownership = Ownership(
                snapshot.layout, self.owners, Place(place.shard, place.shards)
            )
        self.world = Axis() if self.sharded else world

    def summary(self, gaussian: Gaussian) -> Summary:
        """Summarise the whole posterior. Call on every rank."""
        summary = Summary.zero(gaussian.columns, gaussian.device)
        for start, stop in self.spans:
            summary.add(gaussian, gaussian.block(start, stop))
        return summary.summed(self.owners.sum)

    @property
    def spans(self) -> list[Range]:
        """This rank's part, in pieces that fit a cache."""
        return [span for owned in self.ownership.ranges for span in chunks(*owned, 1 << 15)]

    def gaussian(self, rank: int | None = None, chain: int | None = None) -> Gaussian:
        """The Gaussian of one chain if named, else of all forked chains or the first independent one."""
        chosen = choose_chains(self.chains, self.snapshot.independent, chain, pool=False)
        return Gaussian([self.state(index) for index in chosen], rank)


class PosteriorEnsemble(Ensemble):
    """Members whose weights are computed from a snapshot, part by part on all ranks."""

    def __init__(self, posterior: ShardedPosterior, size: int) -> None:
        super().__init__(posterior.model, size, posterior.world)
        self.posterior = posterior

    @abstractmethod
    def fill(self, members: Sequence[int], parts: Tensor) -> None:
        """Write this rank's part of each member to its row of `parts` (members, length)."""

    def chain_of(self, member: int) -> int:
        """The chain whose buffers and uncovered weights a member has."""
        return 0

    def write_weights(self, members: Sequence[int]) -> None:
        posterior, members = self.posterior, members[: self.world.size]
        shape = len(members), posterior.ownership.length
        parts = torch.empty(shape, dtype=posterior.snapshot.dtype, device=posterior.weights.device)
        self.fill(members, parts)
        ownership = posterior.ownership
        vector = ownership.spread(parts[0]) if posterior.sharded else ownership.assemble(parts)
        if vector is not None:
            posterior.weights.write(vector)
            load_changed(self.model, posterior.rest(self.chain_of(members[self.world.rank])))


class PosteriorDraws(PosteriorEnsemble):
    """SWAG's draws: from the whole posterior, from one `chain`, or from each chain in turn."""

    def __init__(self, posterior: ShardedPosterior, recipe: Recipe, chain: int | None = None):
        super().__init__(posterior, recipe.draws)
        self._recipe = recipe
        self._sources = list(range(posterior.chains)) if recipe.mixture else [chain]
        self._gaussians = [posterior.gaussian(recipe.rank, source) for source in self._sources]
        self.chains = sum(len(gaussian.chains) for gaussian in self._gaussians)
        self.recipe, self.is_mixture = recipe if chain is None else None, recipe.mixture
        self._of_one = recipe.model_copy(
            update={"mixture": False, "draws": recipe.draws if recipe.scale else 1}
        )
        self.alike_out_of_fold = posterior, self._of_one

    def of_fold(self, fold: int) -> Ensemble:
        return PosteriorDraws(self.posterior, self._of_one, fold)

    def chain_of(self, member: int) -> int:
        return self._sources[member % len(self._sources)] or 0

    def fill(self, members: Sequence[int], parts: Tensor) -> None:
        ownership, recipe = self.posterior.ownership, self._recipe
        for turn, gaussian in enumerate(self._gaussians):
            rows = [i for i, member in enumerate(members) if member % len(self._sources) == turn]
            targets = [ownership.spread(parts[row]) for row in rows]
            draws = [members[row] for row in rows]
            draw_into(
                targets, gaussian, draws, ownership.ranges, seed=recipe.seed, scale=recipe.scale
            )


class CollectedIterates(PosteriorEnsemble):
    """The SGD iterates that the deviation columns still describe, newest first.

    θ_i = μ_i + D_i, and μ_{i−1} = μ_i − D_i / (i − 1).
    """

    def __init__(self, posterior: ShardedPosterior, chain: int | None = None) -> None:
        self._sources = range(posterior.chains) if chain is None else [chain]
        super().__init__(posterior, posterior.snapshot.held * len(self._sources))
        self.chains = len(self._sources)

    def chain_of(self, member: int) -> int:
        return self._sources[member % self.chains]

    def of_fold(self, fold: int) -> Ensemble:
        return CollectedIterates(self.posterior, fold)

    def fill(self, members: Sequence[int], parts: Tensor) -> None:
        ownership = self.posterior.ownership

        def read(vector: Vector) -> Tensor:
            return ownership.packed(vector).read(*ownership.span)

        for member, part in zip(members, parts, strict=True):
            age, state = member // self.chains, self.posterior.state(self.chain_of(member))
            part.copy_(read(state.mean))
            for back in range(age + 1):
                weight = 1 if back == age else -1 / (state.count - back - 1)
                part.add_(read(state.columns[-1 - back]).to(part.device), alpha=weight)
