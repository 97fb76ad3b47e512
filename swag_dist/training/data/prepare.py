"""From a config's `data` section to a Dataset, packing or indexing it on first use."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import SwagError, UsageError, suggest
from swag_dist.keys import tag
from swag_dist.plugins import ADD_BACKBONE, MODELS, load
from swag_dist.training.config.load import BUILT_IN_DATA, change
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.data import AugmentConfig, DataConfig
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.built_in import built_in
from swag_dist.training.data.folds import with_folds
from swag_dist.training.data.in_place import narrow, scan
from swag_dist.training.data.index import INDEX, Dataset
from swag_dist.training.data.options import ProgressCallback
from swag_dist.training.data.packing import pack
from swag_dist.training.data.patterns import TAR_SUFFIXES, expand, is_pattern, without_overlap
from swag_dist.training.data.samples import SampleFields
from swag_dist.training.data.shards import Spread, copy_rows, in_threads
from swag_dist.training.data.starting_weights import for_starting_weights

CACHE = "_data"  # under run.storage, which every node reaches


def prepare_data(
    config: Config,
    progress: ProgressCallback = lambda done, total: None,
    spread: Spread = in_threads,
    run: RunFolder | None = None,
    embedding: tuple[Spread | None, ProgressCallback] | None = None,
) -> Dataset:
    """Open the job's data, packing or indexing it on first use.

    `spread` runs the work on each shard, if there is any left to do. `embedding` has the same two for a
    backbone's features.

    `run` is the config's own, if it has begun. It remembers what its starting weights had seen.
    """
    cache, settings = Location.of(config.run.storage) / CACHE, config.data
    if settings.is_function:
        raise UsageError(
            f"This needs packed data, but the run's data comes from {settings.source}."
        )
    fields = SampleFields(
        label=settings.label, input=settings.input, numeric=config.task.name == "regression"
    )
    dataset = _open(settings, fields, cache, progress, spread)
    dataset.check_present()
    if settings.classes is not None:
        whole = dataset
        classes = tag(
            settings.classes,
            [shards.records for shards in whole.splits.values()],
            fields.model_dump(),
        )
        roots = {name: shards.root for name, shards in whole.splits.items()}
        roots |= {"ood": roots["test"]} if "test" in roots else {}
        dataset = _indexed(
            cache / f"classes-{classes}", roots, lambda: narrow(whole, settings.classes or [])
        )
    if config.evaluate.ood is not None:
        other = _open(DataConfig(source=config.evaluate.ood), fields, cache, progress, spread)
        dataset = _with_ood(dataset, other)
    if config.folds:
        dataset = with_folds(dataset, config.swag.chains, settings.seed)
    dataset = for_starting_weights(config, dataset, run, prepare_data)
    warnings = list(dataset.warnings)
    has_vectors = dataset.spec.task == "regression" and len(dataset.spec.target_shape) == 1
    if has_vectors and settings.augment != AugmentConfig():
        warnings.append(
            "data.augment moves the images but not their targets. If those are positions in the "
            "image, such as boxes or key points, turn it off."
        )
    spec = dataset.spec
    built_in_model = MODELS.get(config.model.name)
    has_distribution = built_in_model and built_in_model.predicts_distribution
    if not has_distribution or config.task.name not in (None, "regression"):
        spec = spec.model_copy(update={"grid": None})  # other models have a Gaussian head
    spec = spec.model_copy(update={"sample_transform": settings.transform})
    dataset = replace(dataset, spec=spec, warnings=warnings)
    if config.model.backbone:
        dataset = load(ADD_BACKBONE)(
            dataset, config, run or folder_of(config), cache, *(embedding or (None, progress))
        )
    else:
        dataset = replace(dataset, spec=spec.with_settings(settings))
    return _with_held_out_copied(dataset, cache, spread, progress)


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
    key = tag(versions, held_out, settings.seed, settings.keep_apart, fields.model_dump())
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
    ours, theirs = dataset.spec, other.spec
    if not ours.takes(theirs):
        raise UsageError(
            f"evaluate.ood has inputs of another form than the training data: "
            f"{theirs.input_shape} and {ours.input_shape}, or other columns or types."
        )
    other.check_present()
    return replace(
        dataset, splits=dataset.splits | {"ood": other.splits.get("test", other.splits["train"])}
    )


def _with_held_out_copied(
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
        copied = copy_rows(scattered, folder, spread, progress)
        Dataset(
            dataset.spec, {n: replace(split, metadata={}) for n, split in copied.items()}
        ).write_index(folder)
    copies = Dataset.open(folder).splits
    copies = {
        name: replace(split, metadata=scattered[name].metadata) for name, split in copies.items()
    }
    return replace(dataset, splits=dataset.splits | copies)


def settings_for_data(config: Config) -> Config:
    """Apply the entries of `by_data` that suit its packed data, the later over the earlier."""
    if not config.by_data:
        return config
    changes: dict[str, Any] = {}
    with suppress(SwagError):  # what is wrong with the data is reported when it is prepared
        folder = Location.of(config.data.source)
        dataset = Dataset.open(folder.parent if folder.name == INDEX else folder)
        spec, examples = dataset.spec, dataset.splits["train"].examples
        for entry in config.by_data:
            is_meant = entry.kind in (None, spec.kind) and entry.task in (None, spec.task)
            if is_meant and examples >= entry.examples:
                changes |= entry.set
        if not dataset.allows_folds and changes.get("swag.mode", config.swag.mode) == "folds":
            changes["swag.mode"] = "independent"
    return change(config, changes | {"by_data": []})
