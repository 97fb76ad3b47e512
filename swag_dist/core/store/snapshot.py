"""The snapshot format (docs/reference/formats.md): its manifest, and reading any range of it."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NotRequired, TypedDict, cast

import torch
from torch import Tensor

from swag_dist.core.posterior.layout import Layout
from swag_dist.core.posterior.moments import ChainState
from swag_dist.core.posterior.shards import Place, Stored
from swag_dist.core.posterior.vector import Range, Vector
from swag_dist.core.store.documents import FileRecord, Format, interpreting
from swag_dist.core.store.location import Location
from swag_dist.core.store.tensors import (
    TensorsRecord,
    dtype_named,
    files_in,
    map_file,
    read_parts,
    view_vector,
)
from swag_dist.errors import FormatError, UsageError

FORMAT = Format("snapshot", 2)
MANIFEST = "manifest.json"
SHARDS = "shards"
_OWN_FILE = re.compile(r"chain\d+-(mean|m2|column|rest|frozen)-.*\.(arrow|partial)")


class VectorShardRecord(FileRecord):
    """A file that holds [start, stop) of a flat vector, or under FSDP2 what a `Place` owns of it."""

    start: NotRequired[int]
    stop: NotRequired[int]
    place: NotRequired[list[int]]


class ColumnRecord(TypedDict):
    """One deviation column, and the collection that it is from."""

    collection: int
    shards: list[VectorShardRecord]


class ChainRecord(TypedDict):
    """The files of one chain's moments and columns."""

    count: int
    mean: list[VectorShardRecord]
    m2: list[VectorShardRecord]
    columns: list[ColumnRecord]
    rest: TensorsRecord
    frozen: NotRequired[TensorsRecord]  # the part of the rest that is written only once


class ParameterRecord(TypedDict):
    """One parameter of the flat vector."""

    name: str
    shape: list[int]


class Manifest(TypedDict):
    """`manifest.json`: all that a snapshot consists of."""

    dtype: str
    max_rank: int
    independent: bool
    parameters: list[ParameterRecord]
    chains: list[ChainRecord]


def _vectors(chain: ChainRecord) -> list[list[VectorShardRecord]]:
    return [chain["mean"], chain["m2"], *(column["shards"] for column in chain["columns"])]


def files_of(manifest: Manifest) -> Iterator[FileRecord]:
    """Yield the record of each file that a manifest names."""
    frozen = files_in(*(chain.get("frozen") for chain in manifest["chains"]))
    yield from {file["path"]: file for file in frozen}.values()  # which chains may share
    for chain in manifest["chains"]:
        yield from files_in(chain["rest"])
        for shards in _vectors(chain):
            yield from shards


def delete_unnamed(
    folder: Location, kept: Iterable[Manifest], others: Iterable[FileRecord] = ()
) -> None:
    """Delete the shards that no kept manifest names, except for these `others`. Nobody may be writing meanwhile."""
    named = {file["path"] for manifest in kept for file in files_of(manifest)}
    named |= {file["path"] for file in others}
    for name in (folder / SHARDS).children():
        if _OWN_FILE.fullmatch(name) and f"{SHARDS}/{name}" not in named:
            (folder / SHARDS / name).delete()


def _covers(shards: Sequence[VectorShardRecord], size: int) -> bool:
    if not shards or "place" not in shards[0]:
        return [0, *(s["stop"] for s in shards)] == [*(s["start"] for s in shards), size]
    _, count, _, copies = shards[0]["place"]
    return len(shards) == count * copies and [s["place"] for s in shards] == [
        [shard, count, copy, copies] for shard in range(count) for copy in range(copies)
    ]


def _overlap(ours: Sequence[Range], theirs: Sequence[Range]) -> bool:
    """Both must be in order."""
    for start, stop in ours:
        after = bisect_right(theirs, start, key=lambda span: span[1])
        if start < stop and after < len(theirs) and theirs[after][0] < stop:
            return True
    return False


class Snapshot:
    """A stored posterior. A shard is verified when it is first opened."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        with interpreting(folder / MANIFEST):
            self.layout = Layout({p["name"]: tuple(p["shape"]) for p in manifest["parameters"]})
            self.dtype = dtype_named(manifest["dtype"])
            self.independent = manifest["independent"]
            self.counts = [int(chain["count"]) for chain in manifest["chains"]]
            self.held = max(len(chain["columns"]) for chain in manifest["chains"])
            self.bytes = sum(file["bytes"] for file in files_of(manifest))
            for shards in (s for chain in manifest["chains"] for s in _vectors(chain)):
                if not _covers(shards, self.layout.size):
                    raise ValueError("the shards of a vector don't cover it")
        self._frozen: dict[object, dict[str, Stored]] = {}
        self._ranges_of = cache(self.layout.ranges_of)

    @classmethod
    def open(cls, folder: Location) -> "Snapshot":
        if not (folder / MANIFEST).exists():
            inner = folder / "posterior"
            hint = f" For this run, use {inner}." if (inner / MANIFEST).exists() else ""
            raise FormatError(f"There is no snapshot: {folder / MANIFEST} is missing.{hint}")
        return cls(folder, cast(Manifest, FORMAT.read(folder / MANIFEST)))

    def _ranges(self, shard: VectorShardRecord) -> list[Range]:
        if "place" in shard:
            return self._ranges_of(Place(*shard["place"]))
        return [(shard["start"], shard["stop"])]

    def chain(self, index: int, ranges: Sequence[Range] | None = None) -> ChainState:
        """Map the shards of one chain that overlap these ranges, by default all."""
        if not 0 <= index < len(self.counts):
            raise UsageError(f"{self.folder} has chains 0 to {len(self.counts) - 1}, not {index}.")
        wanted = [
            [shard for shard in shards if ranges is None or _overlap(self._ranges(shard), ranges)]
            for shards in _vectors(self.manifest["chains"][index])
        ]
        files = [shard for shards in wanted for shard in shards]
        with ThreadPoolExecutor(4) as pool:
            contents = iter(list(pool.map(lambda file: map_file(self.folder, file), files)))

        def vector(shards: Sequence[VectorShardRecord]) -> Vector:
            pieces: dict[int, Tensor] = {}
            for shard in shards:
                held, file, done = self._ranges(shard), self.folder / shard["path"], 0
                length = sum(stop - start for start, stop in held)
                stored = Vector(0, view_vector(file, next(contents), self.dtype, length))
                for start, stop in held:
                    views = stored.views(done, done + stop - start)
                    pieces |= {start + at - done: view for at, view in views}
                    done += stop - start
            starts = sorted(pieces)
            nothing = [torch.empty(0, dtype=self.dtype)]
            return Vector(0, [pieces[start] for start in starts] or nothing, starts)

        mean, m2, *columns = map(vector, wanted)
        return ChainState(index, self.counts[index], mean, m2, columns)

    def rest(self, index: int) -> dict[str, Stored]:
        """A chain's buffers, and the parameters that SWAG doesn't cover.

        Chains with the same frozen weights get the same tensors, which then needn't be loaded again.
        """
        chain = self.manifest["chains"][index]
        key = tuple((file["bytes"], file["crc32"]) for file in files_in(chain.get("frozen")))
        if key not in self._frozen:
            self._frozen[key] = read_parts(self.folder, chain.get("frozen"))
        return read_parts(self.folder, chain["rest"]) | self._frozen[key]

    def verify(self) -> None:
        """Raise FormatError unless all its files are whole, and hold what the manifest says."""
        for file in files_of(self.manifest):  # `rest` opens only the first shard's
            map_file(self.folder, file)
        for index in range(len(self.counts)):
            self.chain(index)
            self.rest(index)

    def copy_to(self, folder: Location) -> None:
        """Copy the shards, and then the manifest."""
        for file in files_of(self.manifest):
            map_file(self.folder, file)  # damage is named here, not found later in the copy
            (self.folder / file["path"]).copy_to(folder / file["path"])
        FORMAT.write(folder / MANIFEST, self.manifest)
