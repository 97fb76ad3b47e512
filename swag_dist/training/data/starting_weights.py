"""Fits a run's data to the weights that it starts from: what they have seen, and how they take their inputs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from swag_dist.core.store.checkpoint import newest_first, read_last
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import read_predictor
from swag_dist.core.store.run import PREDICTOR_FILE, RunFolder
from swag_dist.errors import SwagError, UsageError
from swag_dist.keys import derive_seed
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import folder_of, open_folder
from swag_dist.training.data.examples import Keys
from swag_dist.training.data.index import Dataset, Inheritance, fingerprint
from swag_dist.training.data.kinds import read_spec
from swag_dist.training.data.lineage import (
    keys_trained_on,
    stored_inheritance,
    stored_keys,
    without_seen,
)
from swag_dist.training.data.spec import Spec

_OF_INPUTS = {"mean", "std", "columns", "levels"}
_OF_TARGETS = {"target_mean", "target_std", "target_means", "target_stds", "grid", "shares"}
_LEAST_VALIDATION = 1000  # examples that are taken from a test set, if it has twice as many


def parent_run(config: Config) -> tuple[RunFolder, Config] | None:
    """The run that `model.weights` names, if a job trained it. Of other weights nothing is known."""
    parent = RunFolder(Location.of(config.model.weights or ""))
    if not config.model.weights or parent.root.size() is not None or not parent.config.exists():
        return None
    theirs = open_folder(parent.root.uri)[1]
    return (parent, theirs) if isinstance(theirs, Config) else None


def _seen(
    config: Config, dataset: Dataset, run: RunFolder | None, prepare: Callable[[Config], Dataset]
) -> Keys | None:
    """The keys of the examples that are known to have trained the starting weights."""
    if (found := parent_run(config)) is None:
        return stored_keys(run, "inherited") if run else None
    parent, theirs = found
    if (seen := stored_keys(parent, "seen")) is not None:
        return seen
    with suppress(SwagError):  # it has no lineage, so its data must say
        trained_on = read_last(parent.checkpoints)["data"]
        if trained_on == fingerprint(dataset) and theirs.model.weights is None:
            return keys_trained_on(dataset)
        if trained_on == fingerprint(their_data := prepare(theirs)):
            return keys_trained_on(their_data)
    raise UsageError(
        f"It can't be told which examples trained {parent.root}, as its data, {theirs.data.source}, is "
        "gone or has changed. If none of the held-out ones did, set data.keep_apart=false."
    )


def _may_have_seen_validation(config: Config, dataset: Dataset) -> bool:
    """Whether validation examples may have trained the weights, and can't be told from the others."""
    settings = config.data
    is_vouched = settings.validation_unseen or not settings.keep_apart
    if is_vouched or config.model.reinitialize or "validation" not in dataset.splits:
        return False
    if "validation" in dataset.given and not config.folds:
        return False
    if (found := parent_run(config)) is None:
        return True
    parent, theirs = found
    if stored_inheritance(parent).validates_on_test:
        return True
    if not dataset.spec.repeats_by_chance:
        return False
    # Replicates look alike, so only the very same split is known to be unseen.
    same_folds = (config.folds, config.data.seed) == (theirs.folds, theirs.data.seed)
    return (
        config.folds
        or not same_folds
        or read_last(parent.checkpoints)["data"] != fingerprint(dataset)
    )


def _parent_s_preparation(config: Config, spec: Spec) -> dict[str, Any]:
    """The fields of the parent run's spec by which its weights expect their inputs and targets."""
    found = parent_run(config)
    if not found or config.model.backbone or not (found[0].predictor / PREDICTOR_FILE).exists():
        return {}
    theirs = read_spec(read_predictor(found[0].predictor).spec).raw
    keeps_head = not config.model.reinitialize
    if theirs.kind != spec.kind or len(theirs.mean) != len(spec.mean):
        differs = "inputs" if theirs.mean or spec.mean else None
    elif theirs.meaning[3:] != spec.meaning[3:]:
        differs = "columns or categories"
    else:
        differs = "classes" if keeps_head and theirs.meaning != spec.meaning else None
    if differs:
        remedy = (
            "name its head in model.reinitialize" if differs == "classes" else "train from scratch"
        )
        raise UsageError(
            f"{found[0].root} was trained on other {differs} than this data has, so its weights would "
            f"misread them. Use data that is packed alike, or {remedy}."
        )
    return theirs.model_dump(include=_OF_INPUTS | (_OF_TARGETS if keeps_head else set()))


def _decide(config: Config, dataset: Dataset) -> Inheritance:
    preparation = _parent_s_preparation(config, dataset.spec)
    if not _may_have_seen_validation(config, dataset):
        return Inheritance(preparation=preparation)
    if config.folds or "test" not in dataset.given:
        unseen = "train without folds, and " if config.folds else ""
        raise UsageError(
            f"{config.model.weights} may have trained on the validation examples, which would make every "
            "calibration too confident. If it has seen none of this data, set data.validation_unseen=true. "
            f"Otherwise {unseen}give examples that it hasn't seen, with pack --test or data.test: a part of "
            "them is then the validation set."
        )
    return Inheritance(validates_on_test=True, preparation=preparation)


def _validating_on_test(dataset: Dataset, seed: int) -> Dataset:
    """Replace the validation set by up to half of the test set. Related examples stay together."""
    test, wanted = dataset.splits["test"], dataset.splits["validation"].examples
    group = np.arange(test.examples)
    if test.groups is not None:
        group = np.unique(test.groups, return_inverse=True)[1]
    share = min(0.5, max(wanted, _LEAST_VALIDATION) / test.examples)
    order = np.random.default_rng(derive_seed(seed, "validation")).permutation(group.max() + 1)
    chosen = order[group] < int(share * len(order))
    if not chosen.any():
        raise UsageError("The test set is too small to take validation examples from.")
    remark = (
        f"The starting weights may have seen the training data, so {chosen.sum():,} of the test examples "
        "are the validation set instead. If they haven't, set data.validation_unseen=true."
    )
    splits = dataset.splits | {"validation": test.only(chosen), "test": test.only(~chosen)}
    return replace(dataset, splits=splits, remarks=[*dataset.remarks, remark])


def for_starting_weights(
    config: Config, dataset: Dataset, run: RunFolder | None, prepare: Callable[[Config], Dataset]
) -> Dataset:
    """Prepare the inputs as the weights know them, and hold out only what they haven't seen.

    `run` is the config's own, if it is only evaluated. One that has begun keeps what was decided then.
    `prepare` opens another config's data.
    """
    if config.model.weights is None:
        return dataset
    folder = run or folder_of(config)
    has_begun = run is not None or bool(newest_first(folder.checkpoints))
    inheritance = stored_inheritance(folder) if has_begun else _decide(config, dataset)
    spec = read_spec(dataset.spec.model_dump() | inheritance.preparation)
    dataset = replace(dataset, spec=spec, inheritance=inheritance)
    if inheritance.validates_on_test:
        dataset = _validating_on_test(dataset, config.data.seed)
    seen = _seen(config, dataset, run, prepare) if config.data.keep_apart else None
    if seen is None or spec.repeats_by_chance:
        return dataset
    return without_seen(dataset, seen, str(Location.of(config.model.weights)))
