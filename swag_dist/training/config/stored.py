"""The config that a run keeps."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from swag_dist.core.store.location import Location
from swag_dist.core.store.migrations import migrate_config
from swag_dist.core.store.publishing import current_evaluation
from swag_dist.core.store.registry import locate_run
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError, listing
from swag_dist.redaction import redact_tree
from swag_dist.training.config.load import (
    change,
    flatten,
    read_tree,
    user_modules_of,
    validate,
    validate_as,
)
from swag_dist.training.config.schema import Calibration, Config
from swag_dist.training.config.sections.base import is_import_path
from swag_dist.training.config.sections.data import DataConfig
from swag_dist.user_code import use_stored_code

# Where and how a run is carried out, as opposed to what it computes.
OPERATIONAL = (
    "run.name",
    "run.storage",
    "run.code",
    "data.folder",
    "data.keep_apart",  # what it changes shows in the data itself
    "data.memory_mb",  # but a split that streams is shuffled by it, which `check_same_order` guards
    "data.loader_threads",
    "train.find_unused_parameters",
    "train.channels_last",
    "train.compile",
    "train.activation_checkpointing",
    "swag.offload",
    "evaluate.memory_mb",
    "scaling.",
    "checkpoint.",
    "tracking.",
    "sweep.max_concurrent",
    "by_data",
)
AFTER_TRAINING = ("evaluate.", "distill.", "baselines.")


def folder_of(config: Config) -> RunFolder:
    """The folder in which a config's run is kept."""
    return RunFolder(Location.of(config.run.storage) / config.run.name)


def use_code_of(run: RunFolder, config: Config) -> None:
    """Import the user's modules that a config names as they were when the run began."""
    originals = []
    if config.data.is_function and config.run.code:
        # Ray puts a submitted job's folder at the start of PYTHONPATH, and it may differ between nodes.
        originals = [
            config.run.code,
            os.environ.get("PYTHONPATH", "").partition(os.pathsep)[0] or ".",
        ]
    use_stored_code(run.code, originals, user_modules_of(config))
    if config.run.code and any(map(is_import_path, config.evaluate.corruptions)):
        sys.path.append(
            config.run.code
        )  # a later evaluation may name one that the run hasn't stored


def settings_of(config: Config | Calibration, without: tuple[str, ...]) -> dict[str, Any]:
    """A config's settings by dotted key, without secrets and without the keys that begin so."""
    flat = flatten(redact_tree(config.model_dump()))
    return {key: value for key, value in flat.items() if not key.startswith(without)}


def open_folder(uri: str) -> tuple[RunFolder, Config | Calibration]:
    """Read the config of a run or of what `calibrate` wrote, wherever it has been moved to."""
    run = RunFolder(locate_run(uri))
    if run.root.size() is not None or not run.config.exists():
        inside = [] if run.root.size() is not None else run.root.children()
        runs = [
            name
            for name in inside[:100]
            if (run.root / name).size() is None and RunFolder(run.root / name).config.exists()
        ]
        hint = f" It holds these runs: {listing(runs)}." if runs else ""
        raise UsageError(f"{run.root} isn't a run: it has no config.yaml.{hint}")
    config = read_any_config(current_evaluation(run).config)
    if isinstance(config, Calibration):
        return run, config
    return run, change(config, {"run.storage": run.root.parent.uri})


def data_settings_of(uri: str) -> DataConfig | None:
    """Return the `data` section of a run's config, or None if `calibrate` wrote the folder."""
    config = open_folder(uri)[1]
    return config.data if isinstance(config, Config) else None


def open_run(uri: str) -> tuple[RunFolder, Config]:
    """Open a run that a job has trained, and return its folder and its config."""
    run, config = open_folder(uri)
    return run, _of_a_job(config, run.root)


def beside_any_run(sweep: Config) -> Config:
    """Return the config under which a sweep is stored: NAME-sweep, if NAME has been trained as a run."""
    named, other = folder_of(sweep), change(sweep, {"run.name": f"{sweep.run.name[:120]}-sweep"})
    is_trained = named.config.exists() and read_config(named.config).sweep is None
    return other if is_trained else sweep


def swept_chains(sweep: Config) -> list[int]:
    """The numbers of chains in the recipes that this sweep was begun with, if it was."""
    file = folder_of(sweep).config
    begun = read_config(file).sweep if file.exists() else None
    # The first recipe of a default sweep is the config's own.
    return sorted({recipe.get("swag.chains", 1) for recipe in begun.recipes[1:]}) if begun else []


def read_config(file: Location) -> Config:
    """Read the stored config of a job."""
    return _of_a_job(read_any_config(file), file.parent)


def _of_a_job(config: Config | Calibration, folder: Location) -> Config:
    if isinstance(config, Calibration):
        raise UsageError(
            f"calibrate wrote {folder}, so it has no training or data. Call that again."
        )
    return config


def read_any_config(file: Location) -> Config | Calibration:
    """Read a stored config, of a job or of `calibrate`."""
    tree = migrate_config(read_tree(file.read_bytes(), str(file)))
    return validate_as(Calibration, tree) if "made_by" in tree else validate(tree)


def for_evaluation(stored: Config | Calibration, given: Mapping[str, Any]) -> Config | Calibration:
    """The stored config with the user's changes, which may not touch what training has fixed."""
    if isinstance(stored, Calibration):
        if other := [key for key in given if not key.startswith("evaluate.")]:
            raise UsageError(f"calibrate wrote this folder, so it has no {other[0]}.")
        return change(stored, given)
    # The stored addresses may be someone else's, and would be sent this user's credentials.
    afresh: dict[str, object] = {"scaling.address": None}
    if not (stored.tracking.uri or "sqlite").startswith("sqlite"):
        afresh |= {"tracking.uri": None, "tracking.enabled": "MLFLOW_TRACKING_URI" in os.environ}
    changed = change(
        stored,
        afresh | ({"tracking.enabled": True} if "tracking.uri" in given else {}) | dict(given),
    )
    free = (*OPERATIONAL, *AFTER_TRAINING, "data.source")  # the data may have moved
    before, after = settings_of(stored, free), settings_of(changed, free)
    if fixed := [key for key in {**before, **after} if before.get(key) != after.get(key)]:
        raise UsageError(
            f"{fixed[0]} was fixed by training. Only evaluate.*, scaling.* and the like can change."
        )
    return changed
