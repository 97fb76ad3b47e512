"""From a config's `data` section to a Dataset, packing or indexing it on first use."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from swag_dist.config.load import BUILT_IN_DATA
from swag_dist.config.schema import AugmentConfig, Config, DataConfig
from swag_dist.config.stored import open_run
from swag_dist.data.held_out import with_held_out_copied
from swag_dist.data.in_place import narrow, scan
from swag_dist.data.index import INDEX, Dataset, Field, Keys, SampleFields, Spec, fingerprint
from swag_dist.data.lineage import keys_trained_on, stored_keys, without_seen
from swag_dist.data.packing import ProgressCallback, pack
from swag_dist.data.patterns import TAR_SUFFIXES, expand, is_pattern, without_overlap
from swag_dist.data.sources.built_in import built_in
from swag_dist.data.survey import Spread, in_threads
from swag_dist.errors import SwagError, UsageError, suggest
from swag_dist.keys import tag
from swag_dist.store.checkpoint import read_last
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder

CACHE = "_data"  # under run.storage, which every node reaches


def prepare_data(
    config: Config,
    progress: ProgressCallback = lambda done, total: None,
    spread: Spread = in_threads,
    run: RunFolder | None = None,
) -> Dataset:
    """`spread` runs the work on each shard, if there is any left to do.

    `run` is the config's own, if it has begun. It remembers what its starting weights had seen.
    """
    cache, settings = Location.of(config.run.storage) / CACHE, config.data
    fields = SampleFields(
        label=settings.label, input=settings.input, numeric=config.task == "regression"
    )
    dataset = _open(settings, fields, cache, progress, spread)
    dataset.check_present()
    if settings.classes is not None:
        whole = dataset
        classes = tag(
            settings.classes, [shards.records for shards in whole.splits.values()], *_custom(fields)
        )
        roots = {name: shards.root for name, shards in whole.splits.items()}
        roots |= {"ood": roots["test"]} if "test" in roots else {}
        dataset = _indexed(
            cache / f"classes-{classes}", roots, lambda: narrow(whole, settings.classes or [])
        )
    if config.evaluate.ood is not None:
        other = _open(DataConfig(source=config.evaluate.ood), fields, cache, progress, spread)
        dataset = _with_ood(dataset, other)
    dataset = with_held_out_copied(dataset, cache, spread, progress)
    if (
        settings.keep_apart
        and (seen := _seen_by_starting_weights(config, dataset, run)) is not None
    ):
        dataset = without_seen(dataset, seen, str(Location.of(config.model.weights or "")))
        dataset = with_held_out_copied(dataset, cache, spread, progress)
    warnings = list(dataset.warnings)
    if (
        len(dataset.spec.target_shape) == 1
        and not dataset.spec.labels
        and settings.augment != AugmentConfig()
    ):
        warnings.append(
            "data.augment moves the images but not their targets. If those are positions in the "
            "image, such as boxes or key points, turn it off."
        )
    return replace(dataset, spec=_adjusted(dataset.spec, settings), warnings=warnings)


def _seen_by_starting_weights(
    config: Config, dataset: Dataset, run: RunFolder | None
) -> Keys | None:
    """None unless `model.weights` is a run that a job trained. Of other weights nothing is known."""
    if config.model.weights is None:
        return None
    parent = RunFolder(Location.of(config.model.weights))
    if parent.root.size() is not None or not parent.config.exists():
        return stored_keys(run, "inherited") if run else None
    if (seen := stored_keys(parent, "seen")) is not None:
        return seen
    if (theirs := open_run(parent.root.uri)[1]).own_loop:
        return None
    with suppress(SwagError):  # an earlier release stored it, so its data must say
        trained_on = read_last(parent.checkpoints)["data"]
        if trained_on == fingerprint(dataset) and theirs.model.weights is None:
            return keys_trained_on(dataset)
        if trained_on == fingerprint(their_data := prepare_data(theirs)):
            return keys_trained_on(their_data)
    raise UsageError(
        f"It can't be told which examples trained {parent.root}, as its data, {theirs.data.source}, is "
        "gone or has changed. If none of the held-out ones did, set data.keep_apart=false."
    )


def _custom(fields: SampleFields) -> list[dict[str, Any]]:
    """The part of a cache key for these fields: none by default, as in the keys of version 1."""
    return [] if fields == SampleFields() else [fields.model_dump()]


def _indexed(folder: Location, roots: dict[str, Location], make: Callable[[], Dataset]) -> Dataset:
    if not (folder / INDEX).exists():
        make().write_index(folder)
    return Dataset.open(folder, roots)


def _open(
    settings: DataConfig,
    fields: SampleFields,
    cache: Location,
    progress: ProgressCallback,
    spread: Spread,
) -> Dataset:
    source = settings.source
    given = {"validation": settings.validation, "test": settings.test}
    patterns = {name: value for name, value in given.items() if isinstance(value, str)}
    held_out = {n: 0.1 if v is None else v for n, v in given.items() if not isinstance(v, str)}
    for text in (source, *patterns.values()):
        if re.search(r"(^|::)pipe:", text):
            raise UsageError("`pipe:` would run a command, so it is refused. Use a path or s3://.")

    if source in BUILT_IN_DATA:
        if patterns or (settings.test is not None and source != "digits"):
            raise UsageError(
                f"{source} has its own test set, and data.validation is a size for it."
            )
        folder = cache / f"{source}-{tag(held_out, settings.seed, settings.folder)}"
        if not (folder / INDEX).exists():
            try:
                pack(
                    built_in(source, settings.folder),
                    folder,
                    validation=held_out["validation"],
                    test=held_out["test"],
                    seed=settings.seed,
                    progress=progress,
                )
            except UsageError:
                if not (folder / INDEX).exists():  # else another job was quicker
                    raise
        return Dataset.open(folder)

    location = Location.of(source)
    if not is_pattern(source):
        folder = location.parent if location.name == INDEX else location
        if folder.size() is None and (folder / INDEX).exists():
            if any(value is not None for value in given.values()):
                raise UsageError(
                    f"{folder} was split when it was packed, so data.validation and data.test "
                    "can't be set. Set them to null, or pack again with other options."
                )
            return Dataset.open(folder)
        if not folder.exists():
            raise UsageError(
                f"data.source is {folder}, which doesn't exist and isn't built in "
                f"({', '.join(BUILT_IN_DATA)}).{suggest(folder.name, BUILT_IN_DATA)}"
            )
        if folder.size() is not None or not any(
            n.endswith(TAR_SUFFIXES) for n in folder.children()
        ):
            raise UsageError(f"{folder} isn't packed. First run: swag-dist pack {folder} --out DIR")

    patterns = {"train": source} | patterns
    splits = without_overlap({name: expand(pattern) for name, pattern in patterns.items()})
    versions = [
        [(str(root / p), (root / p).version()) for p in paths] for root, paths in splits.values()
    ]
    roots = {name: splits.get(name, splits["train"])[0] for name in ("train", *given)}
    key = tag(versions, held_out, settings.seed, settings.keep_apart, *_custom(fields))
    make = partial(
        scan,
        splits,
        held_out,
        settings.seed,
        fields,
        keep_apart=settings.keep_apart,
        surveys_in=cache / "surveys",
    )
    return _indexed(cache / f"shards-{key}", roots, partial(make, spread=spread, progress=progress))


def _with_ood(dataset: Dataset, other: Dataset) -> Dataset:
    own, theirs = dataset.spec, other.spec
    same = (own.inputs, own.columns, own.encoded) == (theirs.inputs, theirs.columns, theirs.encoded)
    if own.text and theirs.text:  # of any length
        same = own.text.tokenizer == theirs.text.tokenizer
    if not same and not (own.encoded and theirs.encoded):
        raise UsageError(
            f"evaluate.ood has inputs of another form than the training data: "
            f"{theirs.input_shape} and {own.input_shape}, or other columns or types."
        )
    other.check_present()
    return replace(
        dataset, splits=dataset.splits | {"ood": other.splits.get("test", other.splits["train"])}
    )


def _adjusted(spec: Spec, settings: DataConfig) -> Spec:
    """Apply the image settings."""
    if settings.center_crop < 1:
        if not spec.encoded or spec.has_masks:
            raise UsageError(
                "data.center_crop applies to image files of several sizes, without masks. "
                "These examples were packed as arrays."
            )
        spec = spec.model_copy(update={"center_crop": settings.center_crop})
    if not (settings.image_size or settings.normalize or settings.augment != AugmentConfig()):
        return spec
    if spec.kind != "image" or len(spec.input_shape) != 3:
        raise UsageError("data.image_size, data.normalize and data.augment apply to images only.")
    if spec.has_masks and settings.image_size:
        raise UsageError(
            "data.image_size wouldn't resize the masks. Pack with --image-size instead."
        )
    if len(spec.target_shape) > 1 and not spec.has_masks and settings.augment != AugmentConfig():
        raise UsageError(
            f"data.augment moves the images but not their targets, which have shape "
            f"{tuple(spec.target_shape)}, as masks do. Turn it off, or pack with --task segmentation."
        )
    update: dict[str, Any] = {}
    if (size := settings.image_size) and spec.encoded:
        update["inputs"] = {"x": Field(dtype="uint8", shape=[3, size, size])}
    elif size:
        update["image_size"] = size
    if settings.normalize:
        unit = 255 if spec.inputs["x"].dtype == "uint8" else 1
        for name in ("mean", "std"):
            update[name] = [unit * value for value in getattr(settings.normalize, name)]
            if len(update[name]) != spec.input_shape[0]:
                raise UsageError(
                    f"data.normalize.{name} needs {spec.input_shape[0]} values, one a channel."
                )
    return spec.model_copy(update=update)
