"""What a run knows of its data: which it was, and which examples its weights have seen."""

from dataclasses import replace
from typing import Any

import numpy as np

from swag_dist.core.store.documents import Format
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError
from swag_dist.training.data.duplicates import are_among
from swag_dist.training.data.examples import Keys, distinct
from swag_dist.training.data.index import Dataset, Inheritance, read_keys, write_keys
from swag_dist.training.data.shards import read_shard

_FORMAT = Format("lineage", 2)


def keys_trained_on(dataset: Dataset) -> Keys:
    """Return the sorted keys of the training examples, with those that the starting weights had seen."""
    dataset = dataset.raw or dataset
    if dataset.seen and not dataset.chains:
        keys = dataset.seen()
    else:
        train = dataset.splits["train"]
        shards = (read_shard(train, record, dataset.spec) for record in train.records)
        keys = np.concatenate([dataset.spec.training_keys(examples) for examples in shards])
        keys = keys if train.groups is None else np.append(keys, train.groups)
    return distinct(keys if dataset.inherited is None else np.append(keys, dataset.inherited))


def write_lineage(run: RunFolder, dataset: Dataset | None, origin: dict[str, str]) -> None:
    """Store which data a run has seen. `origin` tells its data and starting weights from any others.

    Single examples are recorded only of a `dataset` of shards.
    """
    body: dict[str, Any] = {"origin": origin}
    if dataset:
        body["seen"] = write_keys(run.root, "seen.npy", keys_trained_on(dataset))
        body["inheritance"] = dataset.inheritance.model_dump()
        if dataset.inherited is not None:
            body["inherited"] = write_keys(run.root, "inherited.npy", dataset.inherited)
    _FORMAT.write(run.lineage, body)


def stored_origin(run: RunFolder) -> dict[str, str] | None:
    """Return the tags of what a run was trained from, or None for a run without a lineage."""
    return _FORMAT.read(run.lineage)["origin"] if run.lineage.exists() else None


def stored_inheritance(run: RunFolder) -> Inheritance:
    """Read what a run's data took over from its starting weights."""
    body = _FORMAT.read(run.lineage) if run.lineage.exists() else {}
    return Inheritance.model_validate(body.get("inheritance", {}))


def stored_keys(run: RunFolder, which: str) -> Keys | None:
    """Return the keys of a run's training examples.

    `which` is `seen`, or `inherited` for the part that its starting weights had seen.
    """
    body = _FORMAT.read(run.lineage) if run.lineage.exists() else {}
    return read_keys(run.root, body[which]) if which in body else None


def lineage_files(run: RunFolder) -> list[Location]:
    """List the files that a run's lineage may have."""
    return [run.lineage, run.root / "seen.npy", run.root / "inherited.npy"]


def without_seen(dataset: Dataset, seen: Keys, weights: str) -> Dataset:
    """Leave out the held-out examples that trained the starting `weights`, or whose group did."""
    splits, warnings = dict(dataset.splits), list(dataset.warnings)
    for name in [name for name in ("validation", "test") if name in splits]:
        shards = splits[name]
        parts = (read_shard(shards, record, dataset.spec) for record in shards.records)
        known = np.concatenate([dataset.spec.were_seen(examples, seen) for examples in parts])
        if shards.groups is not None:
            known |= are_among(shards.groups, seen)
        if known.all():
            raise UsageError(
                f"Every {name} example has trained {weights}, so none can score a run that starts from "
                "it. Add new examples, or use the packed data of that run."
            )
        if known.any():
            splits[name] = shards.only(~known)
            warnings.append(
                f"{known.sum():,} of the {len(known):,} {name} examples have trained {weights}, "
                "which this run starts from, and are left out."
            )
    return replace(dataset, splits=splits, warnings=warnings, inherited=seen)
