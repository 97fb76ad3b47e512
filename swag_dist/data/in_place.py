"""Indexes over shards that stay where they are: someone's own, or some classes of a packed set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from swag_dist.data.index import (
    Dataset,
    Label,
    SampleFields,
    ShardRecord,
    Shards,
    Spec,
    count,
    select,
)
from swag_dist.data.packing import ProgressCallback, Splitter
from swag_dist.data.patterns import Listed
from swag_dist.data.shards import keeping, kept_rows, read_shard, read_whole
from swag_dist.data.sources.image_folder import image_spec
from swag_dist.data.statistics import LabelCounts, Statistics
from swag_dist.data.survey import Spread, Survey, survey_shard
from swag_dist.errors import UsageError, listing, suggest
from swag_dist.store.location import Location

_MAX_CLASSES = 1_000_000
_STATISTICS_SHARDS = 16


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


def _common_spec(surveys: Mapping[Location, Survey]) -> Spec:
    spec = next(iter(surveys.values())).spec
    for file, survey in surveys.items():
        if survey.spec != spec:
            if not (survey.spec.encoded and spec.encoded):
                raise UsageError(f"{file} holds examples of another shape than the first shard.")
            spec = image_spec(set(), [])
    return spec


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
    spec = _common_spec(surveys).model_copy(update={"classes": classes})

    records: dict[str, list[ShardRecord]] = {name: [] for name in splits}
    counts = LabelCounts(spec)
    for name, (root, paths) in splits.items():
        for path in paths:
            own = surveys[root / path]
            counts.add(name, fields.targets(own.labels))
            records[name].append(
                {
                    "path": path,
                    "bytes": own.size,
                    "crc32": own.checksum,
                    "examples": len(own.labels),
                }
            )
    _refuse_copies(splits, records)
    warnings = counts.check(given=splits)

    whole = records["train"]
    splitter = Splitter(sum(record["examples"] for record in whole), held_out, seed)
    records |= {name: [] for name in ("train", *held_out)}
    for record in whole:
        for name, rows in splitter.deal(record["examples"]):
            records[name].append(keeping(record, rows))
    shards = {
        name: Shards(splits.get(name, splits["train"])[0], own, fields=fields)
        for name, own in records.items()
        if own
    }
    some = {record["path"] for record in whole[:: -(-len(whole) // _STATISTICS_SHARDS)]}
    sampled = [record for record in records["train"] if record["path"] in some]
    measured = replace(shards["train"], records=sampled or records["train"][:1])
    ((spec, doubts),) = spread(partial(_normalised, spec=spec), [measured])
    if len(measured.records) < len(records["train"]) and 0 in spec.std:  # it may vary elsewhere
        spec, doubts = spec.model_copy(update={"std": [std or 1.0 for std in spec.std]}), []
    return Dataset(spec, shards, [*warnings, *doubts])


def narrow(dataset: Dataset, chosen: Sequence[int | str]) -> Dataset:
    """Keep some classes. The test examples of the others become the split `ood`."""
    names = dataset.spec.classes
    if names is None or dataset.spec.has_masks:
        raise UsageError("data.classes needs data with one class an example.")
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
