"""The snapshot format (docs/formats.md): its manifest, and reading any range of it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict, cast

import torch
from torch import Tensor

from swag_dist.errors import FormatError, UsageError
from swag_dist.posterior.layout import Layout
from swag_dist.posterior.moments import ChainState
from swag_dist.posterior.vector import Vector
from swag_dist.store.arrow import dtype_named, map_file, read_tensors, view_vector
from swag_dist.store.documents import FileRecord, Format, interpreting
from swag_dist.store.location import Location

FORMAT = Format("snapshot", 2)
MANIFEST = "manifest.json"
SHARDS = "shards"
_OWN_FILE = re.compile(r"chain\d+-(mean|m2|column|rest)-.*\.(arrow|partial)")


class VectorShardRecord(FileRecord):
    """A file that holds [start, stop) of a flat vector."""

    start: int
    stop: int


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
    rest: FileRecord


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
    for chain in manifest["chains"]:
        yield chain["rest"]
        for shards in _vectors(chain):
            yield from shards


def delete_unnamed(folder: Location, kept: Iterable[Manifest]) -> None:
    """Delete the shards that no kept manifest names. Nobody may be writing meanwhile."""
    named = {file["path"] for manifest in kept for file in files_of(manifest)}
    for name in (folder / SHARDS).children():
        if _OWN_FILE.fullmatch(name) and f"{SHARDS}/{name}" not in named:
            (folder / SHARDS / name).delete()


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
            size = self.layout.size
            for shards in (s for chain in manifest["chains"] for s in _vectors(chain)):
                if [0, *(s["stop"] for s in shards)] != [*(s["start"] for s in shards), size]:
                    raise ValueError("the shards of a vector don't cover it")

    @classmethod
    def open(cls, folder: Location) -> "Snapshot":
        if not (folder / MANIFEST).exists():
            inner = folder / "posterior"
            hint = f" For this run, use {inner}." if (inner / MANIFEST).exists() else ""
            raise FormatError(f"There is no snapshot: {folder / MANIFEST} is missing.{hint}")
        return cls(folder, cast(Manifest, FORMAT.read(folder / MANIFEST)))

    def chain(self, index: int, span: tuple[int, int] | None = None) -> ChainState:
        """Map the shards of one chain that overlap `span`, by default all."""
        if not 0 <= index < len(self.counts):
            raise UsageError(f"{self.folder} has chains 0 to {len(self.counts) - 1}, not {index}.")
        start, stop = span or (0, self.layout.size)
        wanted = [
            [shard for shard in shards if shard["start"] < stop and start < shard["stop"]]
            for shards in _vectors(self.manifest["chains"][index])
        ]
        files = [shard for shards in wanted for shard in shards]
        with ThreadPoolExecutor(4) as pool:
            contents = iter(list(pool.map(lambda file: map_file(self.folder, file), files)))

        def vector(shards: Sequence[VectorShardRecord]) -> Vector:
            pieces: list[Tensor] = []
            for shard in shards:
                file, length = self.folder / shard["path"], shard["stop"] - shard["start"]
                pieces += view_vector(file, next(contents), self.dtype, length)
            first = shards[0]["start"] if shards else start
            return Vector(first, pieces or [torch.empty(0, dtype=self.dtype)])

        mean, m2, *columns = map(vector, wanted)
        return ChainState(index, self.counts[index], mean, m2, columns)

    def rest(self, index: int) -> dict[str, Tensor]:
        """A chain's buffers, and the parameters that SWAG doesn't cover."""
        return read_tensors(self.folder, self.manifest["chains"][index]["rest"])

    def copy_to(self, folder: Location) -> None:
        """Copy the shards, and then the manifest."""
        for file in files_of(self.manifest):
            map_file(self.folder, file)  # damage is named here, not found later in the copy
            (self.folder / file["path"]).copy_to(folder / file["path"])
        FORMAT.write(folder / MANIFEST, self.manifest)
