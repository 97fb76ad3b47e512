"""Indexes over shards that stay where they are: someone's own, or some classes of a packed set."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from swag_dist.core.store.documents import Format
from swag_dist.core.store.location import Location
from swag_dist.errors import FormatError, UsageError, listing, suggest
from swag_dist.keys import tag
from swag_dist.training.data.array_files import StoredArray
from swag_dist.training.data.examples import count, distinct, select
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.kinds import read_spec
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.kinds.images.files import Levels, image_size
from swag_dist.training.data.kinds.images.kind import ImageArrays, Images
from swag_dist.training.data.options import ProgressCallback
from swag_dist.training.data.patterns import Listed
from swag_dist.training.data.replicates import vectors_are_replicates
from swag_dist.training.data.samples import Label, SampleFields, check_whole, parse_shard
from swag_dist.training.data.shards import (
    ShardRecord,
    Shards,
    Spread,
    fetch,
    keeping,
    kept_rows,
    only_rows,
    read_shard,
    read_whole,
)
from swag_dist.training.data.spec import Spec
from swag_dist.training.data.splitting import SPLITS, assign_at_random
from swag_dist.training.data.statistics import DECODED_FILES, LabelCounts, Statistics

_FORMAT = Format("shard-survey", 3)
_MAX_CLASSES = 1_000_000
_STATISTICS_SHARDS = 16


class Survey(BaseModel):
    """One shard's size and checksum, the form of its inputs, and each example's label and key."""

    size: int
    checksum: int
    spec: dict[str, Any]
    labels: list[Label]
    keys: list[int]  # equal for duplicates
    repeats_by_chance: bool


def survey_shard(file: Location, *, fields: SampleFields, kept_in: Location) -> Survey:
    """Read a shard once, to count and check it.

    The result is kept, so neither an interruption nor another split reads the shard again.
    """
    key = tag(_FORMAT.version, str(file), file.version(), fields.label, fields.input)
    kept = kept_in / f"{key}.json"
    try:
        return Survey.model_validate(_FORMAT.read(kept))
    except FormatError:
        survey = _survey(file, fields)
    _FORMAT.write(kept, survey.model_dump(), durable=False)
    return survey


def _survey(file: Location, fields: SampleFields) -> Survey:
    check_whole(file, content := fetch(file))
    examples, keys = parse_shard(file, content, fields)
    if not keys:
        raise UsageError(f"{file} is packed data: name its folder, which must have its index.json.")
    x, labels, spec = examples["x"], examples["y"], _describe(file, examples["x"], keys)
    return Survey(
        size=len(content),
        checksum=zlib.crc32(content),
        spec=spec.model_dump(),
        labels=labels.tolist(),
        keys=spec.example_keys(examples).tolist(),
        repeats_by_chance=x.ndim == 2 and vectors_are_replicates(x, labels),
    )


def _describe(file: Location, x: Any, keys: Sequence[str]) -> Spec:
    if x.dtype == object:
        return Images.of_sizes(set(map(image_size, x)))
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        key = keys[np.argwhere(~np.isfinite(x))[0, 0]]
        raise UsageError(f"{key}.npy in {file} has a missing or infinite value.")
    return (ImageArrays if x.ndim > 2 else Arrays).of({"x": StoredArray.of(str(file), x)})


def _refuse_copies(splits: Mapping[str, Listed], records: Mapping[str, list[ShardRecord]]) -> None:
    seen: dict[tuple[int, int], tuple[str, Location]] = {}
    for name, split_records in records.items():
        for record in split_records:
            file = splits[name][0] / record["path"]
            other, original = seen.setdefault((record["bytes"], record["crc32"]), (name, file))
            if other != name:
                raise UsageError(
                    f"The {name} shard {file} is a copy of the {other} shard {original}. "
                    "Splits must not share examples."
                )


def _common_spec(surveys: Mapping[Location, Survey]) -> Spec:
    first = next(iter(surveys.values())).spec
    for file, survey in surveys.items():
        if not read_spec(first).takes(read_spec(survey.spec)):
            raise UsageError(f"{file} holds examples of another shape than the first shard.")
    are_alike = all(survey.spec == first for survey in surveys.values())
    return read_spec(first) if are_alike else Images.of_sizes(())


def _interpreted(
    fields: SampleFields, surveys: Mapping[Location, Survey]
) -> tuple[SampleFields, list[str] | None]:
    """Decide from all labels what they mean, and return the classes too."""
    places: dict[Label, Location] = {}
    for file, survey in surveys.items():
        places |= dict.fromkeys(survey.labels, file)
    names = [label for label in places if isinstance(label, str)]
    if names and fields.numeric:
        raise UsageError(f"A regression needs numbers, but {places[names[0]]} has {names[0]!r}.")
    if names:
        classes = sorted({str(label) for survey in surveys.values() for label in survey.labels})
        return fields.model_copy(update={"names": classes}), classes
    if fields.numeric or any(float(label) % 1 for label in places):
        return fields.model_copy(update={"numeric": True}), None
    for label, file in places.items():
        if not 0 <= float(label) < _MAX_CLASSES:
            raise UsageError(
                f"{file} has the label {label}, but classes are numbered from 0 to "
                f"{_MAX_CLASSES - 1:,}. If the labels are numbers to predict, set task=regression."
            )
    return fields, [str(label) for label in range(int(max(map(float, places))) + 1)]


def _normalised(train: Shards, spec: Spec) -> tuple[Spec, list[str]]:
    if spec.encoded:
        levels = Levels()
        images = (
            image for record in train.records for image in read_shard(train, record, spec)["x"]
        )
        for image in islice(images, DECODED_FILES):
            levels.add(image)
        spec = spec.model_copy(update={"levels": levels.found()})
    statistics = Statistics(spec)
    for record in train.records:
        if not statistics.has_enough:
            statistics.add(read_shard(train, record, spec))
    return statistics.spec(), statistics.warnings()


def scan(
    splits: Mapping[str, Listed],
    held_out: dict[str, int | float],
    seed: int,
    fields: SampleFields,
    *,
    keep_apart: bool,
    surveys_in: Location,
    spread: Spread,
    progress: ProgressCallback,
) -> Dataset:
    """Have every shard read once, to count and check it. The held-out splits are rows of `train`."""
    files = [root / path for root, paths in splits.values() for path in paths]
    surveys: dict[Location, Survey] = {}
    results = spread(partial(survey_shard, fields=fields, kept_in=surveys_in), files)
    for file, survey in zip(files, results, strict=True):
        surveys[file] = survey
        progress(len(surveys), len(files))
    fields, classes = _interpreted(fields, surveys)
    by_chance = 2 * sum(survey.repeats_by_chance for survey in surveys.values()) > len(surveys)
    spec = _common_spec(surveys).model_copy(
        update={"classes": classes, "repeats_by_chance": by_chance}
    )

    records: dict[str, list[ShardRecord]] = {name: [] for name in splits}
    counts = LabelCounts(spec)
    for name, (root, paths) in splits.items():
        for path in paths:
            shard_survey = surveys[root / path]
            counts.add(name, fields.targets(shard_survey.labels))
            records[name].append(
                {
                    "path": path,
                    "bytes": shard_survey.size,
                    "crc32": shard_survey.checksum,
                    "examples": len(shard_survey.labels),
                }
            )
    _refuse_copies(splits, records)
    warnings = counts.check(given=splits)

    whole = records["train"]
    keys = {
        name: np.concatenate([np.array(surveys[root / path].keys, np.uint64) for path in paths])
        for name, (root, paths) in splits.items()
    }
    chosen = assign_at_random(
        {name: len(split_keys) for name, split_keys in keys.items()},
        keys if keep_apart and not by_chance else None,
        held_out,
        [record["examples"] for record in whole],
        seed,
    )
    shards = {}
    for index, split in enumerate(SPLITS):
        part = split if split in splits else "train"
        if kept := only_rows(records[part], chosen.owners[part] == index):
            shards[split] = Shards(
                splits[part][0],
                kept,
                fields=fields,
                metadata=chosen.metadata_of(split),
            )
        elif split in splits:
            raise UsageError(f"Every example of data.{split} is a copy of one in another split.")
    records["train"] = shards["train"].records
    some = {record["path"] for record in whole[:: -(-len(whole) // _STATISTICS_SHARDS)]}
    sampled = [record for record in records["train"] if record["path"] in some]
    measured = replace(shards["train"], records=sampled or records["train"][:1])
    ((spec, doubts),) = spread(partial(_normalised, spec=spec), [measured])
    if len(measured.records) < len(records["train"]) and 0 in spec.std:  # it may vary elsewhere
        spec, doubts = spec.model_copy(update={"std": [std or 1.0 for std in spec.std]}), []
    return Dataset(
        spec.model_copy(update={"positive": counts.positive}),
        shards,
        [*warnings, *chosen.warnings, *doubts],
        chosen.remarks,
        lambda: distinct(keys["train"][chosen.owners["train"] == 0]),
        given=[name for name in splits if name != "train"],
    )


def narrow(dataset: Dataset, chosen: Sequence[int | str]) -> Dataset:
    """Keep some classes. The test examples of the others become the split `ood`."""
    names = dataset.spec.classes
    if names is None or dataset.spec.task != "classification":
        raise UsageError("data.classes needs data with one class an example.")
    for item in chosen:
        if item not in (names if isinstance(item, str) else range(len(names))):
            raise UsageError(
                f"data.classes names {item!r}, but the classes are {listing(names)} "
                f"(or 0 to {len(names) - 1}).{suggest(str(item), names)}"
            )
    kept = sorted({names.index(item) if isinstance(item, str) else item for item in chosen})
    labels = [kept.index(label) if label in kept else -1 for label in range(len(names))]
    spec = dataset.spec.model_copy(
        update={"classes": [names[label] for label in kept], "positive": 1, "shares": []}
    )
    statistics = Statistics(spec)  # the other classes mustn't leak in through the normalisation
    splits: dict[str, Shards] = {}
    in_use: dict[str, list[NDArray[np.bool_]]] = {}  # which of a split's examples stay
    for name, shards in dataset.splits.items():
        for record in shards.records:
            examples = read_whole(shards, record)
            used, inside = kept_rows(record, count(examples)), np.isin(examples["y"], kept)
            in_use.setdefault(name, []).append(inside[used])
            for split, rows in ((name, used & inside), ("ood", used & ~inside & (name == "test"))):
                if rows.any():
                    empty = replace(shards, records=[], labels=labels, metadata={})
                    splits.setdefault(split, empty).records.append(keeping(record, rows))
                    if split == "train":
                        statistics.add(select(examples, rows))
    if "train" not in splits:
        raise UsageError("No training example has one of data.classes.")
    for name, rows_used in in_use.items():
        if name in splits:
            metadata = {
                key: values[np.concatenate(rows_used)]
                for key, values in dataset.splits[name].metadata.items()
            }
            splits[name] = replace(splits[name], metadata=metadata)
    return Dataset(
        statistics.spec(),
        splits,
        seen=dataset.seen,
        allows_folds=dataset.allows_folds,
        given=dataset.given,
    )
