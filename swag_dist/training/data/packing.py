"""`pack`: reads a source, splits its examples and writes them as shards with an index, in bounded memory."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from swag_dist.core.store.location import Location, locked
from swag_dist.errors import UsageError, listing, suggest
from swag_dist.plugins import KINDS, is_present
from swag_dist.terminal import Terminal
from swag_dist.training.config.load import BUILT_IN_DATA
from swag_dist.training.data.built_in import built_in
from swag_dist.training.data.examples import Examples, Keys, count, distinct, rebatch, select
from swag_dist.training.data.index import INDEX, Dataset
from swag_dist.training.data.kinds import kind_named
from swag_dist.training.data.options import ProgressCallback, SourceOptions
from swag_dist.training.data.shards import ShardRecord, Shards, write_shard
from swag_dist.training.data.spec import Source, Spec
from swag_dist.training.data.splitting import SPLITS, Assignment, assign_at_random
from swag_dist.training.data.statistics import LabelCounts, Statistics

SHARD_BYTES = 32 << 20
_BLOCK_BYTES, _BLOCK_EXAMPLES = 4 << 20, 1024
_UNFINISHED = "unfinished-pack"  # marks the shards of an interrupted pack in an object store


def kind_of(path: Path, options: SourceOptions) -> type[Spec]:
    """Find the kind of data that a file or folder holds, or raise."""
    if not path.exists():
        raise UsageError(f"{path} doesn't exist.{suggest(path.name, BUILT_IN_DATA)}")
    if path.suffix.lower() == ".tar" or any(path.glob("[!.]*.tar")):
        raise UsageError(
            f"{path} is WebDataset already, and is used in place: name it in data.source."
        )
    for name, reference in KINDS.items():
        if is_present(reference) and (kind := kind_named(name)).recognises(path, options):
            return kind
    raise UsageError(
        f"{path} isn't a .csv, .tsv, .parquet, .jsonl, .xlsx or .npz file, or a folder of images."
    )


def _check_flags(options: SourceOptions, flags: set[str], title: str) -> None:
    flags = flags | {"backbone", "seed", "random_split", "validation_size", "test_size"}
    if options.more and "more" not in flags:
        raise UsageError(f"Only tables and folders of images can be joined, and this is {title}.")
    flags |= {"task"} if options.task == "classification" else set()
    for option, value in vars(options).items():
        if value not in (getattr(SourceOptions, option), []) and option not in flags:
            raise UsageError(f"--{option.replace('_', '-')} doesn't apply to {title}.")


def open_source(
    name: str, options: SourceOptions, progress: ProgressCallback = lambda done, total: None
) -> Source:
    """Read a path, or a built-in set, as whichever kind of data it is."""
    if "://" in name or "{" in name:
        raise UsageError(
            "pack reads local files. WebDataset shards need no packing: name them in data.source."
        )
    if name in BUILT_IN_DATA:
        _check_flags(options, {"folder"}, "a built-in set")
        return built_in(name, options.folder)
    kind = kind_of(path := Path(name).expanduser(), options)
    _check_flags(options, kind.flags, kind.title)
    sources = [file.resolve() for file in (path, *options.more_paths)]
    if len(set(sources)) < len(sources):
        raise UsageError("One of the sources is named twice.")
    if options.test_path and options.test_path.resolve() in sources:
        raise UsageError(
            f"--test is {options.test_path} itself. Leave it out, and a part is held out for testing."
        )
    source = kind.source(path, options, progress)
    return (
        replace(source, duplicates=None, finds_duplicates=False) if options.random_split else source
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
    """The number of examples that are packed at a time."""
    return 16 if spec.encoded else max(1, min(_BLOCK_EXAMPLES, _BLOCK_BYTES // spec.example_bytes))


def _assignment(source: Source, asked: Mapping[str, int | float], seed: int) -> Assignment:
    examples = {name: stream.examples for name, stream in source.streams.items()}
    whole, rest = divmod(examples["train"], size := block_size(source.spec))
    return assign_at_random(
        examples,
        source.duplicates,
        asked,
        [size] * whole + [rest] * (rest > 0),
        seed,
        source.train_only,
    )


def _positions(source: Source) -> dict[str, NDArray[np.int64]]:
    """Of each stream's examples, counted through all streams."""
    positions, done = {}, 0
    for name, stream in source.streams.items():
        positions[name] = np.arange(done, done := done + stream.examples)
    return positions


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
    chosen = replace(chosen, metadata={"rows": _positions(source)} | chosen.metadata)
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
                        seen.append(source.spec.training_keys(part))
                progress(done := done + count(block), total)
        splits = {}
        for name, writer in writers.items():
            writer.flush()
            if writer.records:
                splits[name] = Shards(out, writer.records, metadata=chosen.metadata_of(name))
        if (groups := splits["train"].groups) is not None:
            seen.append(groups)
        warnings = [*source.warnings, *chosen.warnings, *labels.check(given=source.streams)]
        dataset = Dataset(
            statistics.spec().model_copy(
                update={"positive": labels.positive, "shares": labels.shares}
            ),
            splits,
            [*warnings, *statistics.warnings()],
            [*source.remarks, *chosen.remarks],
            lambda: distinct(np.concatenate(seen)),
            finds_duplicates=source.finds_duplicates,
            given=[
                name
                for name, owned_by in chosen.owners.items()
                if (owned_by > 0).any() and name != "train"
            ],
            files=lambda: (
                source.files or [(name, stream.examples) for name, stream in source.streams.items()]
            ),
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


def pack_path(
    name: str, options: SourceOptions, out: Location, terminal: Terminal
) -> tuple[Dataset, Sequence[tuple[str, str]]]:
    """Pack a path or a built-in set. It also returns what became of each of a table's columns."""
    check_unused(out)
    source = open_source(name, options, partial(terminal.progress, "checking"))
    sizes, progress = (
        (options.validation_size, options.test_size),
        partial(terminal.progress, "packing"),
    )
    packed = pack(
        source, out, validation=sizes[0], test=sizes[1], seed=options.seed, progress=progress
    )
    return packed, source.column_uses


def _publish(staging: Location, out: Location) -> None:
    try:
        Path(staging.base).rename(out.base)
    except OSError:
        raise UsageError(f"{out} was filled by someone else while this pack ran.") from None


def show_packed(
    terminal: Terminal, packed: Dataset, columns: Sequence[tuple[str, str]], out: Location
) -> None:
    """Print what was packed. `columns` says what became of each of a table's."""
    terminal.end_progress()
    width = min(30, max((len(name) for name, _ in columns), default=0))
    for name, description in columns:
        terminal.say(f"  {name:{width}}  {description}")
    counts = ", ".join(f"{shards.examples:,} {name}" for name, shards in packed.splits.items())
    terminal.say(f"Packed {counts} examples to {out}")
    if not columns:
        fields = packed.spec.inputs.items()
        terminal.say(f"Inputs: {listing(f'{n} {f.dtype}{f.shape}' for n, f in fields)}")
    terminal.say(packed.spec.description())
    for remark in packed.remarks:
        terminal.explain(remark)
    are_grouped = any(shards.groups is not None for shards in packed.splits.values())
    if are_grouped or packed.spec.time_column:
        terminal.say("--random-split holds out single examples at random instead.")
    for warning in packed.warnings:
        terminal.warn(warning)
