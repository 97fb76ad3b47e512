"""Copies a few rows out of many shards once, so that scoring them doesn't read all the others."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from swag_dist.data.index import INDEX, Dataset, SampleFields, ShardRecord, Shards, count, select
from swag_dist.data.packing import ProgressCallback
from swag_dist.data.shards import kept_rows, read_whole, write_shard
from swag_dist.data.survey import Spread, in_threads
from swag_dist.keys import tag
from swag_dist.store.location import Location

_Source = tuple[Shards, dict[str, ShardRecord]]  # a shard, and each split's record of it


def _copy(source: _Source, folder: Location) -> dict[str, ShardRecord]:
    shards, records = source
    examples, copies = read_whole(shards, next(iter(records.values()))), {}
    for name, record in records.items():
        rows = select(examples, kept_rows(record, count(examples)))
        copies[name] = write_shard(folder, f"{name}-{tag(record)}.tar", [rows], 0)
    return copies


def copy_rows(
    splits: Mapping[str, Shards],
    folder: Location,
    spread: Spread = in_threads,
    progress: ProgressCallback = lambda done, total: None,
) -> dict[str, Shards]:
    """The same examples in the same order, in shards that hold nothing else."""
    sources: dict[Location, _Source] = {}
    for name, shards in splits.items():
        for record in shards.records:
            source: _Source = (replace(shards, records=[]), {})
            sources.setdefault(shards.root / record["path"], source)[1][name] = record
    copies = {}
    results = spread(partial(_copy, folder=folder), list(sources.values()))
    for file, written in zip(sources, results, strict=True):
        copies[file] = written
        progress(len(copies), len(sources))
    return {
        name: Shards(
            folder,
            [copies[shards.root / record["path"]][name] for record in shards.records],
            shards.labels,
            SampleFields(numeric=shards.fields.numeric),
            shards.groups,
        )
        for name, shards in splits.items()
    }


def with_held_out_copied(
    dataset: Dataset, cache: Location, spread: Spread, progress: ProgressCallback
) -> Dataset:
    """Replace each evaluated split that is only some of its shards' rows by a copy in `cache`."""
    scattered = {
        name: shards
        for name, shards in dataset.splits.items()
        if name != "train" and any("keep" in record for record in shards.records)
    }
    if not scattered:
        return dataset
    key = tag({name: shards.described() for name, shards in scattered.items()})
    folder = cache / f"held-out-{key}"
    if not (folder / INDEX).exists():
        Dataset(dataset.spec, copy_rows(scattered, folder, spread, progress)).write_index(folder)
    copies = Dataset.open(folder).splits
    copies = {name: replace(own, groups=scattered[name].groups) for name, own in copies.items()}
    return replace(dataset, splits=dataset.splits | copies)
