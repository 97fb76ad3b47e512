"""WebDataset shards: tar files in which neighbouring entries with one key form a sample.

Arrays are stored in blocks (`000007.x.npy`, `000007.y.npy`), since a tar entry for each small
example would decode far slower than a network trains. Images are one `.jpg` or `.png` and one
`.cls` to a key. `samples.py` parses them.
"""

import base64
import io
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NotRequired, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from swag_dist.core.store.documents import FileRecord, check_content, locate, write_recorded
from swag_dist.core.store.location import Location
from swag_dist.errors import FormatError
from swag_dist.keys import tag
from swag_dist.training.data.examples import Examples, Keys, count, select
from swag_dist.training.data.options import ProgressCallback
from swag_dist.training.data.samples import SampleFields, parse_shard
from swag_dist.training.data.spec import Spec

T = TypeVar("T")

U = TypeVar("U")

_THREADS = 4  # each holds a shard in memory


# The stored notes: a key that related examples share, each one's time, and how much it counts.
# `rows` is its position in the sources, and `train_only` marks those that are never held out.
# A run adds `folds`: the chain whose prediction of the example is scored.
METADATA = ("groups", "times", "weights", "rows", "train_only")


class ShardRecord(FileRecord):
    """One tar file of a split."""

    examples: int  # those in use
    keep: NotRequired[str]  # which are in use, if not all: a bit for each, in base64


@dataclass(frozen=True)
class Shards:
    """One split: shards whose paths start from `root`."""

    root: Location
    records: list[ShardRecord]
    labels: list[int] | None = None  # each stored label's class, if they were renumbered
    fields: SampleFields = field(default_factory=SampleFields)
    # What is known of each example besides, by the names of `METADATA`.
    metadata: Mapping[str, NDArray[Any]] = field(default_factory=dict, compare=False)

    @property
    def groups(self) -> Keys | None:
        return self.metadata.get("groups")

    @property
    def weights_tag(self) -> list[int]:
        """A tag of the sample weights, which is empty if all examples count alike."""
        return (
            [zlib.crc32(self.metadata["weights"].tobytes())] if "weights" in self.metadata else []
        )

    def only(self, chosen: NDArray[np.bool_]) -> "Shards":
        """The examples that the mask marks."""
        metadata = {name: values[chosen] for name, values in self.metadata.items()}
        return replace(self, records=only_rows(self.records, chosen), metadata=metadata)

    def described(self) -> dict[str, Any]:
        """Its entry in an index."""
        return {
            "examples": self.examples,
            "labels": self.labels,
            "fields": self.fields.model_dump(exclude_defaults=True),
            "shards": self.records,
        }

    @property
    def examples(self) -> int:
        return sum(record["examples"] for record in self.records)


def _entries(examples: Examples, first_key: int) -> Iterator[tuple[str, bytes]]:
    if "x" in examples and examples["x"].dtype == object:
        for key, (image, label) in enumerate(
            zip(examples["x"], examples["y"], strict=True), first_key
        ):
            yield f"{key:09d}.{'jpg' if image.startswith(bytes([255, 216])) else 'png'}", image
            yield f"{key:09d}.cls", str(label).encode()
        return
    for name, values in examples.items():
        content = io.BytesIO()
        np.save(content, values, allow_pickle=False)
        yield f"{first_key:09d}.{name}.npy", content.getvalue()


def write_shard(folder: Location, path: str, blocks: Iterable[Examples], first: int) -> ShardRecord:
    """Write blocks of examples, whose keys count from `first`. The bytes are reproducible."""
    blocks = list(blocks)

    def produce(sink: Any) -> None:
        with tarfile.open(fileobj=sink, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            key = first
            for block in blocks:
                for name, content in _entries(block, key):
                    info = tarfile.TarInfo(name)
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
                key += count(block)

    record = write_recorded(folder, path, produce, durable=False)
    return cast(ShardRecord, {**record, "examples": sum(map(count, blocks))})


def fetch(file: Location) -> bytes:
    """Read a shard's bytes, or raise FormatError if it is missing."""
    try:
        return file.read_bytes()
    except FileNotFoundError:
        raise FormatError(f"{file} is missing.") from None


def kept_rows(record: ShardRecord, total: int | None) -> NDArray[np.bool_]:
    """Return the mask of a shard's rows that are in use."""
    if "keep" not in record:
        return np.ones(total or 0, dtype=bool)
    bits = np.frombuffer(base64.b64decode(record["keep"]), np.uint8)
    return np.unpackbits(bits, count=total).astype(bool)


def keeping(record: ShardRecord, rows: NDArray[np.bool_]) -> ShardRecord:
    """The record of the same file with only these rows in use."""
    narrowed: ShardRecord = {**record, "examples": int(rows.sum())}
    if not rows.all():
        narrowed["keep"] = base64.b64encode(np.packbits(rows).tobytes()).decode()
    return narrowed


def only_rows(records: Iterable[ShardRecord], chosen: NDArray[np.bool_]) -> list[ShardRecord]:
    """The records of the examples that the mask marks, among those in use."""
    kept, done = [], 0
    for record in records:
        if (rows := chosen[done : (done := done + record["examples"])]).any():
            in_use = kept_rows(record, None if "keep" in record else len(rows))
            in_use[in_use.copy()] = rows
            kept.append(keeping(record, in_use) if not rows.all() else record)
    return kept


def read_whole(shards: Shards, record: ShardRecord) -> Examples:
    """Verify a shard and return all that it stores."""
    file = locate(shards.root, record["path"])
    content = fetch(file)
    check_content(file, record["bytes"], record["crc32"], content)
    examples, keys = parse_shard(file, content, shards.fields)
    if keys:
        examples["y"] = shards.fields.targets(examples["y"])
    return examples


def read_shard(shards: Shards, record: ShardRecord, spec: Spec) -> Examples:
    """Verify a shard and return the examples in use."""
    examples = read_whole(shards, record)
    if "keep" in record:
        examples = select(examples, kept_rows(record, count(examples)))
    if count(examples) != record["examples"] or set(examples) != {*spec.inputs, "y"}:
        raise FormatError(f"{shards.root / record['path']} doesn't hold what its index says.")
    if shards.labels is not None:
        examples["y"] = np.array(shards.labels)[examples["y"]]
    return examples


class Spread(Protocol):
    """Like `map`, but the calls may run side by side, and on other machines."""

    def __call__(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]: ...


def in_threads(function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """The `Spread` of a job on one machine."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


_Source = tuple[Shards, dict[str, ShardRecord]]  # a shard, and each split's record of it


def _copy(source: _Source, folder: Location) -> dict[str, ShardRecord]:
    shards, records = source
    examples, duplicates = read_whole(shards, next(iter(records.values()))), {}
    for name, record in records.items():
        rows = select(examples, kept_rows(record, count(examples)))
        duplicates[name] = write_shard(folder, f"{name}-{tag(record)}.tar", [rows], 0)
    return duplicates


def copy_rows(
    splits: Mapping[str, Shards],
    folder: Location,
    spread: Spread = in_threads,
    progress: ProgressCallback = lambda done, total: None,
) -> dict[str, Shards]:
    """Copy a few rows out of many shards, in order, so that scoring them doesn't read all the others."""
    sources: dict[Location, _Source] = {}
    for name, shards in splits.items():
        for record in shards.records:
            source: _Source = (replace(shards, records=[]), {})
            sources.setdefault(shards.root / record["path"], source)[1][name] = record
    duplicates = {}
    results = spread(partial(_copy, folder=folder), list(sources.values()))
    for file, written in zip(sources, results, strict=True):
        duplicates[file] = written
        progress(len(duplicates), len(sources))
    return {
        name: Shards(
            folder,
            [duplicates[shards.root / record["path"]][name] for record in shards.records],
            shards.labels,
            SampleFields(numeric=shards.fields.numeric),
            shards.metadata,
        )
        for name, shards in splits.items()
    }
