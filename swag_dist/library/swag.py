"""`SWAG`: collects the iterates of a user's own training loop."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from swag_dist.core.distributed import state_dict
from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.distributed.saving import SnapshotWriter
from swag_dist.core.posterior.gaussian import choose_chains
from swag_dist.core.posterior.shards import joined
from swag_dist.core.store.location import Location
from swag_dist.core.store.snapshot import FORMAT, MANIFEST, Snapshot, delete_unnamed
from swag_dist.library.posterior import Posterior


class SWAG:
    """Fits a Gaussian to a model's iterates, sharded over the ranks if there are several.

    Create it on every rank, once the model is on its device.

    Args:
        model: any module, also wrapped in DDP, compiled, or after `fully_shard`.
        max_rank: K, the most deviation columns to keep. 0 gives SWAG-Diagonal.
        chains: split the ranks into this many chains. Give `swag.mesh.replica_group` to DDP.
        independent: the chains have their own initialisations, so they may not be pooled.
        parameters: name patterns such as `"head"` or `"*.lora_*"`; by default all trainable ones.
        offload: keep the columns in pinned host memory instead of on the GPU.
        process_group: the ranks that train this model; by default all. Wherever a method says
            "every rank", it means these.
    """

    def __init__(
        self,
        model: nn.Module,
        max_rank: int = 20,
        *,
        chains: int = 1,
        independent: bool = False,
        parameters: Sequence[str] | None = None,
        offload: bool = False,
        process_group: Any = None,
    ) -> None:
        device = next((p.device for p in model.parameters()), None)
        self.mesh = Mesh.create(chains, device, process_group)
        self.aggregator = ShardedMomentAggregator(
            model,
            max_rank,
            mesh=self.mesh,
            parameters=parameters,
            independent=independent,
            offload=offload,
        )
        self._writer: SnapshotWriter | None = None

    @property
    def count(self) -> int:
        """How many iterates this rank's chain has collected."""
        self.aggregator.settle()
        return self.aggregator.moments.count

    def collect(self) -> None:
        """Add the model's current weights. Call on every rank; it causes no traffic.

        Weights that aren't finite raise an error and change nothing. On a GPU that error comes at
        the next call, so that the host needn't wait.
        """
        self.aggregator.collect()

    def save(self, uri: str | os.PathLike[str]) -> None:
        """Write a snapshot to a folder or `s3://` URI that all ranks share. Call on every rank.

        A snapshot already there stays whole until the new one is, and only new columns are
        written when this object saves to the same place again.
        """
        folder, world = Location.of(uri), self.mesh.world
        if self._writer is None or self._writer.folder != folder:
            self._writer = SnapshotWriter(self.aggregator, folder)
        writer = self._writer
        self.aggregator.check_replicas()
        # Reading it first refuses to replace a file that is someone else's, or of a newer format.
        replaces = world.first(
            lambda: (folder / MANIFEST).exists() and bool(FORMAT.read(folder / MANIFEST))
        )
        writer.forget_missing()
        # Waiting for the disk matters only where an older snapshot is about to be deleted.
        parts = world.each(lambda: writer.stage(durable=replaces)())
        manifest = writer.assemble(parts)

        def commit() -> None:
            writer.check_visible(parts)
            FORMAT.write(folder / MANIFEST, manifest, durable=replaces)
            delete_unnamed(folder, [manifest])

        world.first(commit)

    def load(self, uri: str | os.PathLike[str]) -> None:
        """Go on from a snapshot, on any number of replicas. Call on every rank.

        The model's own weights are left alone.
        """
        folder = Location.of(uri)
        writer = self._writer = SnapshotWriter(self.aggregator, folder)
        self.mesh.world.each(lambda: writer.restore(Snapshot.open(folder)))

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of this chain's state, for your own checkpoint. Call on every rank.

        It is whole on the CPU of each rank, unless the model is sharded, and then it is sharded
        alike. It has `max_rank` + 2 copies of the weights from the start, so for a large model
        `save` and `load` are cheaper.
        """
        return state_dict.state_dict(self.aggregator)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from a `state_dict`, on any number of ranks. Call on every rank."""
        state_dict.load_state_dict(self.aggregator, state)
        self._writer = None  # the columns that it has written are no longer ours

    def posterior(self, *, chain: int | None = None, pool: bool = False) -> Posterior:
        """Return the posterior so far, which later collections don't change. Call on every rank.

        With several ranks, each gets a whole copy. For a large model, `save` and then
        `Posterior.load`, which maps the files instead. The arguments are those of `load`.
        """
        aggregator, mesh = self.aggregator, self.mesh
        chosen = choose_chains(mesh.chains.size, aggregator.independent, chain, pool)
        counts = aggregator.check_replicas()
        states = [aggregator.gather(index, counts[index]) for index in chosen]
        other_tensors = {name: joined(tensor) for name, tensor in aggregator.rest().items()}
        rest = mesh.world.broadcast_tensors(other_tensors, chosen[0] * mesh.replicas.size)
        return Posterior(aggregator.layout, states, rest, mesh.chains.size)
