"""Indexes over shards that stay where they are: someone's own, or some classes of a packed set."""

import os
import posixpath
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from braceexpand import braceexpand
from numpy.typing import NDArray

from swag_dist.data.images import open_image
from swag_dist.data.index import Dataset, Examples, ShardRecord, Shards, Spec, count, select
from swag_dist.data.packing import ProgressCallback, Splitter
from swag_dist.data.shards import fetch, keeping, kept_rows, parse_shard, read_whole
from swag_dist.data.sources.arrays import StoredArray, input_spec
from swag_dist.data.sources.image_folder import image_spec
from swag_dist.data.statistics import LabelCounts, Statistics
from swag_dist.errors import UsageError, listing, suggest
from swag_dist.store.location import Location

MAX_SHARDS = 200_000
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")

Listed = tuple[Location, list[str]]  # a folder, and the paths of shards in it


def expand(pattern: str) -> Listed:
    """Return the folder and the shards' paths, of a brace pattern, one tar or a folder of them."""
    location = Location.of(pattern)
    if "{" not in location.base and not location.name.endswith(TAR_SUFFIXES):
        names = [n for n in location.children() if n.endswith(TAR_SUFFIXES) and n[0] != "."]
        if not names:
            raise UsageError(f"{location} holds no .tar shards.")
        return location, names
    root = posixpath.dirname(location.base.split("{")[0])
    try:
        paths = list(islice(braceexpand(location.base[len(root) :].lstrip("/")), MAX_SHARDS + 1))
    except ValueError:
        raise UsageError(f"The braces in {location} don't pair up.") from None
    if len(paths) > MAX_SHARDS:
        raise UsageError(f"{location} names more than {MAX_SHARDS:,} shards.")
    return Location(root, location.query), paths


def without_overlap(splits: Mapping[str, Listed]) -> dict[str, Listed]:
    """Take the shards of the held-out splits out of `train`, and list no shard twice."""
    owners: dict[str, str] = {}
    kept: dict[str, list[str]] = {name: [] for name in splits}
    for name in sorted(splits, key=lambda name: name == "train"):
        root, paths = splits[name]
        for path in paths:
            file = root / path
            identity = os.path.realpath(file.base) if file.is_local else file.base
            if identity not in owners:
                owners[identity] = name
                kept[name].append(path)
            elif name not in ("train", owners[identity]):
                raise UsageError(f"{file} is in both data.{owners[identity]} and data.{name}.")
    if not kept["train"]:
        raise UsageError("data.validation and data.test take every shard of data.source.")
    return {name: (root, kept[name]) for name, (root, _) in splits.items()}


def _refuse_copies(splits: Mapping[str, Listed], records: Mapping[str, list[ShardRecord]]) -> None:
    seen: dict[tuple[int, int], tuple[str, Location]] = {}
    for name, own in records.items():
        for record in own:
            file = splits[name][0] / record["path"]
            other, original = seen.setdefault((record["bytes"], record["crc32"]), (name, file))
            if other != name:
                raise UsageError(
                    f"The {name} shard {file} is a copy of the {other} shard {original}. "
                    "Splits must not share examples."
                )


def _describe(file: Location, examples: Examples, keys: list[str]) -> Spec:
    if not keys:
        raise UsageError(f"{file} is packed data: name its folder, which must have its index.json.")
    x = examples["x"]
    if x.dtype == object:
        images = (open_image(c, f"{key} in {file}") for key, c in zip(keys, x, strict=True))
        return image_spec({image.size for image in images}, [])
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        key = keys[np.argwhere(~np.isfinite(x))[0, 0]]
        raise UsageError(f"{key}.npy in {file} has a missing or infinite value.")
    return Spec(**input_spec({"x": StoredArray.of(str(file), x)}), classes=[])


def scan(
    splits: Mapping[str, Listed],
    held_out: dict[str, int | float],
    seed: int,
    progress: ProgressCallback,
) -> Dataset:
    """Read every shard once, to count and check it. The held-out splits are rows of `train`."""
    records: dict[str, list[ShardRecord]] = {name: [] for name in splits}
    labels: list[tuple[str, NDArray[np.int64]]] = []
    spec, classes, total = None, 0, sum(len(paths) for _, paths in splits.values())
    for name, (root, paths) in splits.items():
        for path in paths:
            content = fetch(root / path)
            examples, keys = parse_shard(root / path, content)
            own = _describe(root / path, examples, keys)
            spec = spec or own
            if own != spec:
                if not (own.encoded and spec.encoded):
                    raise UsageError(
                        f"{root / path} holds examples of another shape than the first shard."
                    )
                spec = image_spec(set(), [])
            classes = max(classes, int(examples["y"].max()) + 1)
            labels.append((name, examples["y"]))
            records[name].append(
                {
                    "path": path,
                    "bytes": len(content),
                    "crc32": zlib.crc32(content),
                    "examples": len(keys),
                }
            )
            progress(sum(map(len, records.values())), total)
    assert spec is not None
    spec = spec.model_copy(update={"classes": [str(label) for label in range(classes)]})
    _refuse_copies(splits, records)
    counts = LabelCounts(spec)
    for name, values in labels:
        counts.add(name, values)
    warnings = counts.check(given=splits)

    whole = Shards(splits["train"][0], records["train"])
    splitter, statistics = Splitter(whole.examples, held_out, seed), Statistics(spec)
    records |= {name: [] for name in ("train", *held_out)}
    for index, record in enumerate(whole.records):
        for name, rows in splitter.deal(record["examples"]):
            records[name].append(keeping(record, rows))
            if name == "train" and index % -(-len(whole.records) // 16) == 0:  # 16 shards suffice
                statistics.add(select(read_whole(whole, record), rows))
    roots = {name: splits.get(name, splits["train"])[0] for name in records}
    shards = {name: Shards(roots[name], own) for name, own in records.items() if own}
    return Dataset(statistics.spec(), shards, [*warnings, *statistics.warnings()])


def narrow(dataset: Dataset, chosen: Sequence[int | str]) -> Dataset:
    """Keep some classes. The test examples of the others become the split `ood`."""
    names = dataset.spec.classes
    if names is None:
        raise UsageError("data.classes needs data with classes.")
    for item in chosen:
        if item not in (names if isinstance(item, str) else range(len(names))):
            raise UsageError(
                f"data.classes names {item!r}, but the classes are {listing(names)} "
                f"(or 0 to {len(names) - 1}).{suggest(str(item), names)}"
            )
    kept = sorted({names.index(item) if isinstance(item, str) else item for item in chosen})
    labels = [kept.index(label) if label in kept else -1 for label in range(len(names))]
    spec = dataset.spec.model_copy(update={"classes": [names[label] for label in kept]})
    statistics = Statistics(spec)  # the other classes mustn't leak in through the normalisation
    splits: dict[str, Shards] = {}
    for name, shards in dataset.splits.items():
        for record in shards.records:
            examples = read_whole(shards, record)
            used, inside = kept_rows(record, count(examples)), np.isin(examples["y"], kept)
            for split, rows in ((name, used & inside), ("ood", used & ~inside & (name == "test"))):
                if rows.any():
                    empty = replace(shards, records=[], labels=labels)
                    splits.setdefault(split, empty).records.append(keeping(record, rows))
                    if split == "train":
                        statistics.add(select(examples, rows))
    if "train" not in splits:
        raise UsageError("No training example has one of data.classes.")
    return Dataset(statistics.spec(), splits)
