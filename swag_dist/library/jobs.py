"""`train` and `sweep`: the commands of those names, for notebooks and pipelines."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError
from swag_dist.service.jobs.start import start_sweep, start_training
from swag_dist.service.ray.cluster import cluster_address
from swag_dist.service.sweeps.winner import SWEEP_FORMAT
from swag_dist.terminal import Terminal
from swag_dist.training.config.load import (
    complete_config,
    flatten,
    nested,
    read_config_file,
    user_modules_of,
)
from swag_dist.training.config.schema import Config

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def _plain(value: Any) -> Any:
    """Turn paths, tuples and NumPy's numbers into what a config file would have."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        raise UsageError(f'A setting can\'t be {value!r}. Name it as a string, "module:name".')
    return value.tolist() if hasattr(value, "tolist") else copy.copy(value)


def _load(config: ConfigSource, settings: Mapping[str, Any] | None) -> Config:
    changes = flatten(_plain(settings or {}))
    if not isinstance(config, Mapping):
        return read_config_file(os.fspath(config), changes)
    return complete_config(nested(_plain(config)), changes, "run", Path())


def _needs_ray(config: Config) -> bool:
    needed = config.scaling.workers > 1 or bool(
        cluster_address(config.scaling.address) or config.tracking.callbacks
    )
    if needed and "__main__" in user_modules_of(config):
        raise UsageError(
            "Other workers can't import from a notebook or a script's `__main__`. Move that code to a file."
        )
    return needed


def train(config: ConfigSource, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Train and evaluate a run as `swag-dist train` does, or resume it.

    With one worker it trains in this process. It starts Ray for several, or joins the cluster that is named.

    Args:
        config: a YAML file, an example's name, or a dict with the same sections. A dict's run is named `run`,
            unless it sets `run.name`.
        settings: values that override it, such as `{"swag.lr": 0.02}`.

    Returns:
        What `results.json` holds, and under `run` the folder to give to `Predictor`.
    """
    loaded = _load(config, settings)
    run = start_training(loaded, Terminal(), use_ray=_needs_ray(loaded))
    return run.read_results().as_stored() | {"run": run.root.uri}


def sweep(config: ConfigSource, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run a sweep as `swag-dist sweep` does, or resume it. It takes the same arguments as `train`.

    With one worker and no cluster, the trials run in this process, one after another.

    Returns:
        What `sweep.json` holds: the `rows` of all combinations, the `best` and the `recommended`. The winner's
        folder is under `run`, and its own results are under `results`.
    """
    loaded = _load(config, settings)
    use_ray = _needs_ray(loaded) or bool(loaded.sweep and loaded.sweep.asha)
    folder = start_sweep(loaded, Terminal(), use_ray=use_ray)
    winner = RunFolder(folder.root / "best")
    summary: dict[str, Any] = SWEEP_FORMAT.read(folder.root / "sweep.json")
    return summary | {"run": winner.root.uri, "results": winner.read_results().as_stored()}
