"""Which configs may go on with a run's folder. It loads no torch, so that a refusal is quick."""

import textwrap
from collections.abc import Mapping
from typing import Any

from swag_dist.core.store.location import Location
from swag_dist.core.store.publishing import current_evaluation
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import FormatError, UsageError, listing
from swag_dist.training.config.load import change, config_text
from swag_dist.training.config.migrations import with_stored_defaults
from swag_dist.training.config.schedule import LENGTH, why_not_longer
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import (
    AFTER_TRAINING,
    OPERATIONAL,
    open_run,
    read_config,
    settings_of,
)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changed = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return [f"{key} was {_brief(old.get(key))}, not {_brief(new.get(key))}" for key in changed]


def _brief(value: Any) -> str:
    return textwrap.shorten(repr(value), 80) if isinstance(value, list) else repr(value)


def _has_other_length(stored: Config, config: Config) -> bool:
    """Whether it has another number of epochs, and trains alike otherwise."""
    free = (*OPERATIONAL, *AFTER_TRAINING, *LENGTH)
    is_alike = settings_of(stored, free) == settings_of(config, free)
    return is_alike and config.train.epochs != stored.train.epochs and not config.sweep


def _earlier(run: RunFolder, epochs: int) -> RunFolder:
    return RunFolder(run.root / f"earlier/{epochs}-epochs")


def _as_trained(run: RunFolder, stored: Config) -> tuple[Config, int]:
    """The config behind the last checkpoint, and the epochs that it has begun."""
    from swag_dist.core.store.checkpoint import read_last

    try:
        last = read_last(run.checkpoints)
    except FormatError:
        return stored, stored.train.epochs
    epochs = len(last["history"])
    if last["step"] != last["steps"]:
        return stored, epochs + 1
    before = _earlier(run, epochs).config  # if it was made longer, but has stored nothing since
    return read_config(before) if before.exists() else stored, epochs


def _set_aside(run: RunFolder, epochs: int) -> None:
    """Keep the results of a run that will train on, and drop what was made for its posterior."""
    earlier, evaluations = _earlier(run, epochs), run.root / "evaluations"
    evaluations.copy_tree(earlier.root / "evaluations")
    if run.results.exists():
        for file in (run.config, run.losses, run.report, run.results):
            if file.exists():
                file.copy_to(earlier.root / file.name, durable=True)
    stale = (run.results, run.report, run.figures, run.losses, run.predictor, run.pending.root)
    # MLflow can't change a run's results, so the longer training becomes another run there.
    for outdated in (
        *stale,
        evaluations,
        run.first_config,
        run.root / "baselines",
        run.mlflow,
    ):
        outdated.delete()


def _is_ours(file: Location) -> bool:
    """A run's config has every section, and no comments."""
    lines = file.read_bytes().splitlines()
    return (
        b"checkpoint:" in lines
        and b"baselines:" in lines
        and not any(line.startswith(b"#") for line in lines)
    )


def check_claim(run: RunFolder, config: Config) -> None:
    """Raise unless the folder is new, holds nothing trained yet, or is this config's own."""
    contents = set(run.root.children()) - {"lease.json"}
    if not run.config.exists():
        if any(not name.endswith(".partial") for name in contents):
            raise UsageError(f"{run.root} exists and isn't a run. Set another run.name.")
        return
    is_sweep = bool(contents & {"trials", "sweep.json"})
    if not is_sweep and not contents & {"checkpoints", "posterior", "results.json"}:
        if not _is_ours(run.config):
            raise UsageError(
                f"{run.config} isn't a run's, and would be replaced. Set another run.name."
            )
        return
    config = with_stored_defaults(run, config)
    evaluated = is_sweep or current_evaluation(run).results.exists()
    free = OPERATIONAL + (() if evaluated else (*AFTER_TRAINING, "train.accumulate"))
    if run.first_config.exists():
        first = settings_of(read_config(run.first_config), free)
        if not _differences(first, settings_of(config, free)):
            return
    stored = open_run(run.root.uri)[1]
    if stored.sweep and not config.sweep:
        raise UsageError(
            f"{run.root} holds a sweep, whose winner is {run.root / 'best'}. Set another run.name."
        )
    if differences := _differences(settings_of(stored, free), settings_of(config, free)):
        advice = "Set another run.name, or delete that folder."
        if not evaluated:
            advice += f" To finish it as it was, run: swag-dist train {run.config}"
        if _has_other_length(stored, config):
            if (why := why_not_longer(*_as_trained(run, stored), config)) is None:
                return
            advice = f"{why} Or set another run.name."
        if all(text.startswith(AFTER_TRAINING) for text in differences) and not config.sweep:
            advice = f"To evaluate it anew, run: swag-dist evaluate {run.root} key=value"
        elif stored.swag.chains != config.swag.chains:
            advice = f"On resume the workers may change, but not the chains. {advice}"
        raise UsageError(
            f"{run.root} already holds a run with other settings: {listing(differences, 4)}. {advice}"
        )


def claim(run: RunFolder, config: Config) -> Config:
    """Check the folder, and store the config. The caller holds the lease.

    Return the config to go on with: after `evaluate --replace`, that evaluation's settings stay.
    """
    check_claim(run, config)
    config = with_stored_defaults(run, config)
    if run.config.exists() and _has_other_length(stored := open_run(run.root.uri)[1], config):
        _set_aside(run, stored.train.epochs)
    if run.first_config.exists() and run.results.exists():
        kept = open_run(run.root.uri)[1].model_dump()
        config = change(
            config, {section.rstrip("."): kept[section.rstrip(".")] for section in AFTER_TRAINING}
        )
    run.config.write_bytes(config_text(config).encode())
    return config
