"""Snapshots written by all ranks at once. Each writes its share; the manifest comes last."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

from torch import Tensor

from swag_dist.distributed.aggregator import ShardedMomentAggregator
from swag_dist.errors import StorageError, UsageError
from swag_dist.posterior.state import FROZEN, check_fit
from swag_dist.store.arrow import dtype_name, write_tensors, write_vector
from swag_dist.store.documents import FileRecord
from swag_dist.store.location import Location
from swag_dist.store.snapshot import SHARDS, ChainRecord, Manifest, Snapshot, VectorShardRecord


class Part(TypedDict):
    """What one rank adds to a manifest."""

    count: int
    collections: list[int]
    vectors: list[list[VectorShardRecord]]  # the mean, M2, then the columns
    rest: FileRecord | None


class SnapshotWriter:
    """Writes one aggregator to one folder, again and again. A column is written only once."""

    def __init__(self, aggregator: ShardedMomentAggregator, folder: Location) -> None:
        self.aggregator, self.folder = aggregator, folder
        self._columns: dict[int, list[VectorShardRecord]] = {}  # this rank's records, by collection

    def stage(self, *, durable: bool, copy: bool = False) -> Callable[[], Part]:
        """Return the function that writes this rank's files. It uses no collective.

        With `copy` it works on a host copy of what is new, so that training can go on meanwhile.
        """
        aggregator, state = self.aggregator, self.aggregator.state()
        (start, stop), mesh = aggregator.span, aggregator.mesh
        attempt = uuid.uuid4().hex[:8]  # no name is used twice, so no file in use is replaced
        count, collections = state.count, list(state.collections)

        def held(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", copy=True) if copy else tensor

        keys = [("mean", count), ("m2", count), *(("column", i) for i in collections)]
        new = {
            (kind, index): held(vector.read(start, stop))
            for (kind, index), vector in zip(keys, state.vectors, strict=True)
            if kind != "column" or index not in self._columns
        }
        rest = None
        if mesh.replicas.rank == 0:
            rest = {name: held(tensor) for name, tensor in aggregator.rest().items()}

        def path(kind: str, index: int) -> str:
            owner = f"{SHARDS}/chain{mesh.chain}"
            return f"{owner}-{kind}-{index:06d}-share{mesh.replicas.rank}-{attempt}.arrow"

        def shards(key: tuple[str, int]) -> list[VectorShardRecord]:
            if key not in new:
                return self._columns[key[1]]
            if start == stop:
                return []
            record = write_vector(self.folder, path(*key), new[key], durable=durable)
            return [{**record, "start": start, "stop": stop}]

        def write() -> Part:
            with ThreadPoolExecutor(4) as pool:
                vectors = list(pool.map(shards, keys))
            record = None
            if rest is not None:
                record = write_tensors(self.folder, path("rest", count), rest, durable=durable)
            return {"count": count, "collections": collections, "vectors": vectors, "rest": record}

        return write

    def assemble(self, parts: Sequence[Part]) -> Manifest:
        """Make the manifest from all ranks' parts. Call on every rank."""
        aggregator, mesh = self.aggregator, self.aggregator.mesh
        chains: list[ChainRecord] = []
        for first in range(0, len(parts), mesh.replicas.size):
            replicas = parts[first : first + mesh.replicas.size]
            leader = replicas[0]
            mean, m2, *columns = (
                [shard for shards in vector for shard in shards]
                for vector in zip(*(part["vectors"] for part in replicas), strict=True)
            )
            assert leader["rest"] is not None
            chains.append(
                {
                    "count": leader["count"],
                    "mean": mean,
                    "m2": m2,
                    "columns": [
                        {"collection": index, "shards": shards}
                        for index, shards in zip(leader["collections"], columns, strict=True)
                    ],
                    "rest": leader["rest"],
                }
            )
        manifest: Manifest = {
            "dtype": dtype_name(aggregator.moments.mean.dtype),
            "max_rank": aggregator.moments.max_rank,
            "independent": aggregator.independent,
            "parameters": [
                {"name": name, "shape": list(shape)}
                for name, shape in aggregator.layout.shapes.items()
            ],
            "chains": chains,
        }
        self._adopt(manifest)
        return manifest

    def check_visible(self, parts: Sequence[Part]) -> None:
        """Raise unless this rank can see a file of every other: the folder must be shared."""
        for rank, part in enumerate(parts):
            for shard in part["vectors"][0]:
                if not (self.folder / shard["path"]).exists():
                    raise StorageError(
                        f"What rank {rank} wrote to {self.folder} can't be seen from here. "
                        "The ranks need shared storage, such as NFS or s3://."
                    )

    def forget_missing(self) -> None:
        """Write again any column with a shard that was deleted or cut. Call on every rank."""

        def missing() -> list[int]:
            return [
                index
                for index, shards in self._columns.items()
                if any((self.folder / s["path"]).size() != s["bytes"] for s in shards)
            ]

        for index in (index for own in self.aggregator.mesh.world.each(missing) for index in own):
            self._columns.pop(index, None)

    def restore(self, snapshot: Snapshot) -> None:
        """Load this rank's share, whatever the number of replicas that wrote the snapshot."""
        aggregator, mesh = self.aggregator, self.aggregator.mesh
        if len(snapshot.counts) != mesh.chains.size:
            raise UsageError(
                f"{snapshot.folder} holds {len(snapshot.counts)} chains, so it can't go on with "
                f"{mesh.chains.size}. The number of replicas may change; that of chains may not."
            )
        rest = {name: tensor.shape for name, tensor in snapshot.rest(mesh.chain).items()}
        check_fit(aggregator.weights.model, snapshot.layout.shapes | rest, str(snapshot.folder))
        if snapshot.layout != aggregator.layout or aggregator.moments.mean.is_meta:
            aggregator.follow_model()
        if list(snapshot.layout.shapes) != list(aggregator.layout.shapes):
            raise UsageError(f"{snapshot.folder} covers other parameters than are being collected.")
        aggregator.settle()
        aggregator.moments.restore(snapshot.chain(mesh.chain, aggregator.span))
        aggregator.frozen_layers.restored = [
            name.removesuffix(FROZEN) for name in rest if name.endswith(FROZEN)
        ]
        aggregator.independent |= snapshot.independent
        self._columns = {}
        if snapshot.folder == self.folder:
            self._adopt(snapshot.manifest)

    def _adopt(self, manifest: Manifest) -> None:
        """Take over the column shards that start in this rank's range, whoever wrote them."""
        start, stop = self.aggregator.span
        self._columns = {
            column["collection"]: [s for s in column["shards"] if start <= s["start"] < stop]
            for column in manifest["chains"][self.aggregator.mesh.chain]["columns"]
        }
