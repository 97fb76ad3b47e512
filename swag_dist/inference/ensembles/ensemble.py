"""`Ensemble`: the networks whose predictions are averaged.

Members are never all in memory. They take turns in one model on each rank, a round of W members at
a time on W ranks, so that a forward pass needs no collective. Under FSDP2 the ranks hold one member
together. An ensemble's `world` is then this rank alone, and the scorer shares out the examples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.batchnorm import batchnorm_statistics
from swag_dist.core.posterior.derived import replacing_weights
from swag_dist.core.posterior.noise import seed_global_generator
from swag_dist.core.posterior.shards import Stored
from swag_dist.core.posterior.state import load_tensors
from swag_dist.core.store.predictor import Recipe
from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed

Refresh = Callable[[nn.Module], None]  # recomputes a model's BatchNorm statistics


class Ensemble(ABC):
    """The networks whose predictions are averaged.

    Subclasses say how to write a member's weights into the model. One network is an ensemble too.

    Attributes:
        model: the module that holds each member in turn.
        size: the number of members.
        world: the ranks that share the members. Rank r takes members r, r + W and so on.
        batchnorm: the statistics of this rank's members, kept once they have been computed.
    """

    needs_batchnorm_refresh = True  # False where training left the right statistics
    recipe: Recipe | None = None  # how to make the members again from the run's posterior
    alike_out_of_fold: object = None  # equal for ensembles whose `of_fold` are the same
    is_mixture = False  # of all chains' predictions, where `of_fold` has one
    chains = 1  # how many of the run's chains it draws on, which counts towards its cost

    def __init__(self, model: nn.Module, size: int, world: Axis) -> None:
        self.model, self.size, self.world = model, size, world
        self.batchnorm: dict[int, dict[str, Tensor]] = {}

    @abstractmethod
    def write_weights(self, members: Sequence[int]) -> None:
        """Put `members[r]` into the model on each rank r that has one. Call on every rank."""

    def local_member(self, members: Sequence[int]) -> int | None:
        return members[self.world.rank] if self.world.rank < len(members) else None

    def load(self, members: Sequence[int], refresh: Refresh | None) -> None:
        """Make the model that member, ready to predict. Call on every rank."""
        with replacing_weights(self.model):
            self.write_weights(members)
        self.model.eval()
        member = self.local_member(members)
        if member in self.batchnorm:
            load_tensors(self.model, self.batchnorm[member])
        elif member is not None and refresh and self.needs_batchnorm_refresh:
            refresh(self.model)
            statistics = batchnorm_statistics(self.model).items()
            self.batchnorm[member] = {name: t.to("cpu", copy=True) for name, t in statistics}

    def passes_on(self, split: str) -> float:
        """The forward passes that an example of this split has taken, on average."""
        return self.size

    def of_fold(self, fold: int) -> "Ensemble":
        """The same way of predicting, from only the chain that has left out this fold."""
        raise UsageError("It can't predict out of fold. Train with swag.mode=independent.")

    @contextmanager
    def predicting(self, member: int, block_key: tuple[str | int, ...]) -> Iterator[None]:
        """Surrounds a member's forward passes over one block of examples."""
        yield


class TrainedNetworks(Ensemble):
    """Networks with stored weights: a single net, or a deep ensemble.

    Each of `readers` returns one member's whole state. With folds it takes the chain, by default the first.
    """

    needs_batchnorm_refresh = False

    def __init__(
        self, model: nn.Module, readers: Sequence[Callable[..., Mapping[str, Stored]]], world: Axis
    ) -> None:
        super().__init__(model, len(readers), world)
        self._readers = readers

    def write_weights(self, members: Sequence[int]) -> None:
        if (member := self.local_member(members)) is not None:
            load_tensors(self.model, self._readers[member]())

    def of_fold(self, fold: int) -> Ensemble:
        return TrainedNetworks(
            self.model, [partial(read, fold) for read in self._readers], self.world
        )


class SomeMembers(Ensemble):
    """A range of another ensemble's members."""

    def __init__(self, whole: Ensemble, members: range) -> None:
        super().__init__(whole.model, len(members), whole.world)
        self._whole, self._members = whole, members

    def write_weights(self, members: Sequence[int]) -> None:
        self._whole.write_weights([self._members[member] for member in members])

    def load(self, members: Sequence[int], refresh: Refresh | None) -> None:
        self._whole.load([self._members[member] for member in members], refresh)

    def of_fold(self, fold: int) -> Ensemble:
        return SomeMembers(self._whole.of_fold(fold), self._members)


class DropoutMasks(Ensemble):
    """Passes of one network with its dropout on. Each pass has its own seeded masks."""

    def __init__(self, network: Ensemble, passes: int, seed: int) -> None:
        super().__init__(network.model, passes, network.world)
        self._network, self._seed = network, seed

    def write_weights(self, members: Sequence[int]) -> None:
        self._network.write_weights([0] * len(members))

    def load(self, members: Sequence[int], refresh: Refresh | None) -> None:
        if members[0] == 0:  # the weights stay the same in the later rounds
            self._network.load([0] * len(members), refresh)

    def of_fold(self, fold: int) -> Ensemble:
        return DropoutMasks(self._network.of_fold(fold), self.size, self._seed)

    @contextmanager
    def predicting(self, member: int, block_key: tuple[str | int, ...]) -> Iterator[None]:
        device = next(self.model.parameters()).device
        seed_global_generator(derive_seed(self._seed, "member", member, *block_key), device)
        for layer in self.model.modules():
            if isinstance(layer, _DropoutNd):
                layer.train()
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # torch's fused layers skip their dropout
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
