"""Splits a stream of examples and writes it as shards with an index, in bounded memory."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import (
    INDEX,
    Dataset,
    Examples,
    ShardRecord,
    Shards,
    Spec,
    count,
    rebatch,
    select,
)
from swag_dist.data.shards import write_shard
from swag_dist.data.statistics import LabelCounts, Statistics
from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed
from swag_dist.store.location import Location, locked

SPLITS = ("train", "validation", "test")
SHARD_BYTES = 32 << 20
_BLOCK_BYTES, _BLOCK_EXAMPLES = 4 << 20, 1024
_UNFINISHED = "unfinished-pack"  # marks the shards of an interrupted pack in an object store

ProgressCallback = Callable[[int, int], None]


@dataclass(frozen=True)
class Stream:
    """One split of a source, read block by block."""

    examples: int
    blocks: Iterable[Examples]


@dataclass(frozen=True)
class Source:
    """Raw data: `train`, and the other splits that came with it. The spec has no statistics yet."""

    spec: Spec
    streams: dict[str, Stream]
    owners: NDArray[np.int8] | None = None  # the split of each example of `train`, if it has chosen
    notes: Sequence[tuple[str, str]] = ()  # what became of each column
    warnings: Sequence[str] = ()


def held_out_sizes(total: int, held_out: Mapping[str, int | float]) -> dict[str, int]:
    """A float in `held_out` is a fraction, and an int a number of examples."""
    sizes = {
        name: size if isinstance(size, int) else max(size > 0, round(size * total))
        for name, size in held_out.items()
    }
    if min(sizes.values(), default=0) < 0 or sum(sizes.values()) >= total:
        asked = " and ".join(f"{size:,} for {name}" for name, size in sizes.items())
        raise UsageError(f"There are only {total:,} examples: too few to hold out {asked}.")
    return sizes


class Splitter:
    """Deals a stream of known length at random to splits of exact sizes."""

    def __init__(self, total: int, held_out: dict[str, int | float], seed: int) -> None:
        sizes = held_out_sizes(total, held_out)
        self._names = ["train", *sizes]
        self._left = np.array([total - sum(sizes.values()), *sizes.values()])
        self._generator = np.random.default_rng(derive_seed(seed, "split"))

    def deal(self, size: int) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Yield each split that gets any of the next `size` examples, and which."""
        shares = self._generator.multivariate_hypergeometric(self._left, size)
        self._left -= shares
        owners = self._generator.permutation(np.repeat(np.arange(len(shares)), shares))
        return ((name, owners == i) for i, name in enumerate(self._names) if shares[i])


class _Chosen:
    """Deals examples to the splits that their source has chosen."""

    def __init__(self, owners: NDArray[np.int8]) -> None:
        self._left = owners

    def deal(self, size: int) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        owners, self._left = self._left[:size], self._left[size:]
        return ((name, owners == i) for i, name in enumerate(SPLITS) if (owners == i).any())


class _SplitWriter:
    def __init__(self, folder: Location, name: str, shard_bytes: int) -> None:
        self._folder, self._name, self._limit = folder, name, shard_bytes
        self._blocks: list[Examples] = []
        self._bytes = 0
        self.records: list[ShardRecord] = []

    def add(self, block: Examples) -> None:
        self._blocks.append(block)
        self._bytes += sum(
            sum(map(len, v)) if v.dtype == object else v.nbytes for v in block.values()
        )
        if self._bytes >= self._limit:
            self.flush()

    def flush(self) -> None:
        if self._blocks:
            path = f"{self._name}-{len(self.records):05d}.tar"
            first = sum(record["examples"] for record in self.records)
            self.records.append(write_shard(self._folder, path, self._blocks, first))
            self._blocks, self._bytes = [], 0


def block_size(spec: Spec) -> int:
    return 16 if spec.encoded else max(1, min(_BLOCK_EXAMPLES, _BLOCK_BYTES // spec.example_bytes))


def check_unused(out: Location) -> None:
    """Raise if packing to `out` would lose anything. An unfinished pack's shards don't count."""
    names = [out.name] if out.size() is not None else out.children()
    if names and (INDEX in names or _UNFINISHED not in names):
        raise UsageError(f"{out} exists and isn't empty. Name another folder, or delete it first.")


def pack(
    source: Source,
    out: Location,
    *,
    validation: int | float = 0.1,
    test: int | float = 0.1,
    seed: int = 0,
    shard_bytes: int = SHARD_BYTES,
    progress: ProgressCallback = lambda done, total: None,
) -> Dataset:
    """Write a packed set, holding out from `train` each split that the source doesn't have.

    On disk the folder appears whole or not at all. In an object store the index comes last.
    """
    check_unused(out)
    held_out = {"validation": validation, "test": test}
    held_out = {name: size for name, size in held_out.items() if name not in source.streams}
    examples = source.streams["train"].examples
    splitter = (
        Splitter(examples, held_out, seed) if source.owners is None else _Chosen(source.owners)
    )
    staging = out.parent / f".{out.name}.{uuid.uuid4().hex[:8]}.partial" if out.is_local else out
    writers = {n: _SplitWriter(staging, n, shard_bytes) for n in SPLITS}
    statistics, labels = Statistics(source.spec), LabelCounts(source.spec)
    done, total = 0, sum(stream.examples for stream in source.streams.values())
    in_use = ExitStack()
    try:
        if out.is_local:
            out.clear_partial_writes()
        (staging / _UNFINISHED).write_bytes(b"", durable=False)
        if out.is_local:
            in_use.enter_context(locked(staging.base))
        for name, stream in source.streams.items():
            # Blocks of a fixed size make the split independent of how the source was read.
            for block in rebatch(stream.blocks, block_size(source.spec)):
                deals = splitter.deal(count(block)) if name == "train" else [(name, slice(None))]
                for split, rows in deals:
                    writers[split].add(part := select(block, rows))
                    labels.add(split, part["y"])
                    if split == "train":
                        statistics.add(part)
                progress(done := done + count(block), total)
        for writer in writers.values():
            writer.flush()
        splits = {name: Shards(out, w.records) for name, w in writers.items() if w.records}
        warnings = [*source.warnings, *labels.check(given=source.streams), *statistics.warnings()]
        dataset = Dataset(statistics.spec(), splits, warnings)
        dataset.write_index(staging)
        (staging / _UNFINISHED).delete()
        if out.is_local:
            _publish(staging, out)
    except BaseException:
        if out.is_local or not (out / INDEX).exists():
            staging.delete()
        raise
    finally:
        in_use.close()
    return dataset


def _publish(staging: Location, out: Location) -> None:
    try:
        Path(staging.base).rename(out.base)
    except OSError:
        raise UsageError(f"{out} was filled by someone else while this pack ran.") from None
