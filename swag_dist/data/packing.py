"""Splits a stream of examples and writes it as shards with an index, in bounded memory."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swag_dist.data.copies import training_keys
from swag_dist.data.index import (
    INDEX,
    Dataset,
    Examples,
    Keys,
    ShardRecord,
    Shards,
    Spec,
    count,
    distinct,
    rebatch,
    select,
)
from swag_dist.data.shards import write_shard
from swag_dist.data.splitting import SPLITS, Assignment, assign_at_random
from swag_dist.data.statistics import LabelCounts, Statistics
from swag_dist.errors import UsageError
from swag_dist.store.location import Location, locked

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
    assignment: Assignment | None = None  # if it has chosen the splits itself
    notes: Sequence[tuple[str, str]] = ()  # what became of each column
    warnings: Sequence[str] = ()
    remarks: Sequence[str] = ()  # what else was decided for the user
    copies: dict[str, Keys] | None = (
        None  # each stream's keys, if `pack` is to keep copies together
    )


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


def _assignment(source: Source, asked: Mapping[str, int | float], seed: int) -> Assignment:
    examples = {name: stream.examples for name, stream in source.streams.items()}
    whole, rest = divmod(examples["train"], size := block_size(source.spec))
    return assign_at_random(
        examples, source.copies, asked, [size] * whole + [rest] * (rest > 0), seed
    )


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
    chosen = source.assignment or _assignment(
        source, {"validation": validation, "test": test}, seed
    )
    staging = out.parent / f".{out.name}.{uuid.uuid4().hex[:8]}.partial" if out.is_local else out
    writers = {n: _SplitWriter(staging, n, shard_bytes) for n in SPLITS}
    statistics, labels = Statistics(source.spec), LabelCounts(source.spec)
    done, total = 0, sum(stream.examples for stream in source.streams.values())
    seen: list[Keys] = []
    in_use = ExitStack()
    try:
        if out.is_local:
            out.clear_partial_writes()
        (staging / _UNFINISHED).write_bytes(b"", durable=False)
        if out.is_local:
            in_use.enter_context(locked(staging.base))
        for name, stream in source.streams.items():
            left = chosen.owners[name]
            for block in rebatch(stream.blocks, block_size(source.spec)):
                owners, left = left[: count(block)], left[count(block) :]
                for index in np.unique(owners[owners >= 0]):
                    writers[SPLITS[index]].add(part := select(block, owners == index))
                    labels.add(SPLITS[index], part["y"])
                    if not index:
                        statistics.add(part)
                        seen.append(training_keys(part, source.spec))
                progress(done := done + count(block), total)
        splits = {}
        for name, writer in writers.items():
            writer.flush()
            if writer.records:
                groups = None if name == "train" else chosen.groups_in(name)
                splits[name] = Shards(out, writer.records, groups=groups)
        if (groups := chosen.groups_in("train")) is not None:
            seen.append(groups)
        warnings = [*source.warnings, *chosen.warnings, *labels.check(given=source.streams)]
        dataset = Dataset(
            statistics.spec().model_copy(update={"positive": labels.positive}),
            splits,
            [*warnings, *statistics.warnings()],
            [*source.remarks, *chosen.remarks],
            lambda: distinct(np.concatenate(seen)),
        )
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
