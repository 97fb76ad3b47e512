"""Snapshots written by all ranks at once. Each writes its share; the manifest comes last.

Frozen weights, such as the base under LoRA adapters, are written once for all saves and all chains.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict, cast

from torch import Tensor, nn

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.distributed.mesh import checksum
from swag_dist.core.posterior.shards import Place
from swag_dist.core.posterior.state import FROZEN, check_fit
from swag_dist.core.store.location import Location
from swag_dist.core.store.snapshot import SHARDS, ChainRecord, Manifest, Snapshot, VectorShardRecord
from swag_dist.core.store.tensors import (
    TensorsRecord,
    dtype_name,
    files_in,
    join_records,
    local_part,
    write_tensors,
    write_vector,
)
from swag_dist.errors import StorageError, UsageError


def split_frozen(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split a model's tensors into those that training changes, and the frozen parameters."""
    frozen: dict[str, Tensor] = {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    }
    return {name: tensor for name, tensor in tensors.items() if name not in frozen}, frozen


def without_repeats(records: Sequence[TensorsRecord]) -> list[TensorsRecord]:
    """Give each chain the first one's frozen weights, if its own are the same."""

    def content(record: TensorsRecord) -> list[tuple[int, int]]:
        return [(file["bytes"], file["crc32"]) for file in files_in(record)]

    return [records[0] if content(record) == content(records[0]) else record for record in records]


class FrozenWriter:
    """Writes this rank's shard of a chain's frozen weights, unless a file with the same values is there."""

    def __init__(self, folder: Location, chain: int) -> None:
        self._folder, self._prefix = folder, f"{SHARDS}/chain{chain}-frozen"
        self._stored: list[TensorsRecord] = []  # a file for each shard
        self._written: TensorsRecord | None = None  # since the last `adopt`

    def adopt(self, record: TensorsRecord | None) -> None:
        """Take over the files that a manifest or a checkpoint names. A new one that it leaves out is deleted."""
        self._stored = files_in(record)
        if self._written and self._written["path"] not in (file["path"] for file in self._stored):
            (self._folder / self._written["path"]).delete()
        self._written = None

    def stage(
        self, frozen: Mapping[str, Tensor], place: Place, *, durable: bool = True
    ) -> Callable[[], TensorsRecord | None]:
        """Return a function that writes the frozen weights. Training may go on meanwhile, as they don't change."""
        part = local_part(frozen, place)

        def write() -> TensorsRecord | None:
            if not frozen:
                return None
            values = checksum(part.values(), start=repr(list(part)))
            if len(self._stored) == place.shards:
                old = self._stored[place.shard].copy()
                old.pop("more", None)
                if (old.get("values"), old["bytes"]) == (
                    values,
                    (self._folder / old["path"]).size(),
                ):
                    return old
            path = f"{self._prefix}-share{place.shard}-{uuid.uuid4().hex[:8]}.arrow"
            written = write_tensors(self._folder, path, part, durable=durable)
            self._written = cast(TensorsRecord, {**written, "values": values})
            return self._written

        return write


class Part(TypedDict):
    """What one rank adds to a manifest."""

    count: int
    collections: list[int]
    vectors: list[list[VectorShardRecord]]  # the mean, M2, then the columns
    shard: int  # of the model
    rest: TensorsRecord | None
    frozen: TensorsRecord | None


def _position(shard: VectorShardRecord) -> list[int]:
    return shard["place"] if "place" in shard else [shard["start"]]


class SnapshotWriter:
    """Writes one aggregator to one folder, again and again. A column is written only once."""

    def __init__(self, aggregator: ShardedMomentAggregator, folder: Location) -> None:
        self.aggregator, self.folder = aggregator, folder
        self._columns: dict[int, list[VectorShardRecord]] = {}  # this rank's records, by collection
        self._moments = aggregator.moments  # that they are of
        self.frozen = FrozenWriter(folder, aggregator.mesh.chain)

    def stage(self, *, durable: bool, copy: bool = False) -> Callable[[], Part]:
        """Return the function that writes this rank's files. It uses no collective.

        With `copy` it works on a host copy of what is new, so that training can go on meanwhile.
        """
        aggregator, state = self.aggregator, self.aggregator.state()
        if aggregator.moments is not self._moments:  # it has been reset
            self._columns, self._moments = {}, aggregator.moments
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
        rest, write_frozen, place = None, None, aggregator.ownership.place
        if (place.copy if place else mesh.replicas.rank) == 0:
            changing, frozen = split_frozen(aggregator.rest())
            rest = {name: held(t) for name, t in local_part(changing, place or Place()).items()}
            write_frozen = self.frozen.stage(frozen, place or Place(), durable=durable)

        def path(kind: str, index: int) -> str:
            owner = f"{SHARDS}/chain{mesh.chain}"
            return f"{owner}-{kind}-{index:06d}-share{mesh.replicas.rank}-{attempt}.arrow"

        def shards(key: tuple[str, int]) -> list[VectorShardRecord]:
            if key not in new:
                return self._columns[key[1]]
            if start == stop and place is None:
                return []
            record = write_vector(self.folder, path(*key), new[key], durable=durable)
            where = {"place": list(place)} if place else {"start": start, "stop": stop}
            return [cast(VectorShardRecord, {**record, **where})]

        def write() -> Part:
            with ThreadPoolExecutor(4) as pool:
                vectors = list(pool.map(shards, keys))
            record = None
            if rest is not None:
                record = write_tensors(self.folder, path("rest", count), rest, durable=durable)
            return {
                "count": count,
                "collections": collections,
                "vectors": vectors,
                "shard": place.shard if place else 0,
                "rest": cast(TensorsRecord | None, record),
                "frozen": write_frozen() if write_frozen else None,
            }

        return write

    def assemble(self, parts: Sequence[Part]) -> Manifest:
        """Make the manifest from all ranks' parts. Call on every rank."""
        aggregator, mesh = self.aggregator, self.aggregator.mesh
        chains: list[ChainRecord] = []
        for first in range(0, len(parts), mesh.replicas.size):
            replicas = parts[first : first + mesh.replicas.size]
            leader = replicas[0]
            mean, m2, *columns = (
                sorted((shard for shards in vector for shard in shards), key=_position)
                for vector in zip(*(part["vectors"] for part in replicas), strict=True)
            )
            by_shard = sorted(replicas, key=lambda part: part["shard"])
            (rest,) = join_records((p["shard"], p["rest"]) for p in by_shard if p["rest"])
            chains.append(
                {
                    "count": leader["count"],
                    "mean": mean,
                    "m2": m2,
                    "columns": [
                        {"collection": index, "shards": shards}
                        for index, shards in zip(leader["collections"], columns, strict=True)
                    ],
                    "rest": rest,
                }
            )
            for frozen in join_records((p["shard"], p["frozen"]) for p in by_shard if p["frozen"]):
                chains[-1]["frozen"] = frozen
        with_frozen = [chain for chain in chains if "frozen" in chain]
        for chain, record in zip(
            with_frozen, without_repeats([c["frozen"] for c in with_frozen]), strict=True
        ):
            chain["frozen"] = record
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

        for index in (
            index for indices in self.aggregator.mesh.world.each(missing) for index in indices
        ):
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
        if snapshot.layout != aggregator.layout or not aggregator.moments.count:
            aggregator.follow_model()
        if list(snapshot.layout.shapes) != list(aggregator.layout.shapes):
            raise UsageError(f"{snapshot.folder} covers other parameters than are being collected.")
        aggregator.restore(snapshot.chain(mesh.chain, aggregator.ownership.ranges))
        aggregator.frozen_layers.restored = [
            name.removesuffix(FROZEN) for name in rest if name.endswith(FROZEN)
        ]
        aggregator.independent |= snapshot.independent
        self._columns = {}
        if snapshot.folder == self.folder:
            self._adopt(snapshot.manifest)

    def _adopt(self, manifest: Manifest) -> None:
        """Share out the stored files among the replicas, whoever wrote them."""
        mesh = self.aggregator.mesh
        chain = manifest["chains"][mesh.chain]
        self._columns = {
            column["collection"]: column["shards"][mesh.replicas.rank :: mesh.replicas.size]
            for column in chain["columns"]
        }
        self.frozen.adopt(chain.get("frozen"))
