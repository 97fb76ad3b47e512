"""The commands that train and evaluate."""

import os
from pathlib import Path
from typing import Annotated

import typer

from swag_dist.cli.options import (
    ConfigName,
    Decimal,
    NoRay,
    Overrides,
    RunName,
    TrustCode,
    Verbose,
    resumable,
    terminal,
)
from swag_dist.errors import UsageError


def examples(
    name: Annotated[str | None, typer.Argument(help="Print this example.")] = None,
    out: Annotated[Path | None, typer.Option(help="Copy it, or all, to this folder.")] = None,
) -> None:
    """List, print or copy the example configs."""
    from swag_dist.config import load

    files = [load.find_config(name)] if name else list(load.examples().values())
    if out is not None:
        files += load.examples()["digits"].parent.glob("*.py")  # the models that they name
        for file in files:
            if (out / file.name).exists() and (out / file.name).read_bytes() != file.read_bytes():
                raise UsageError(f"{out / file.name} exists and differs. Name another folder.")
        out.mkdir(parents=True, exist_ok=True)
        for file in files:
            (out / file.name).write_bytes(file.read_bytes())
        terminal().say(f"Copied {len(files)} files to {out}.")
    elif name:
        print(files[0].read_text("utf-8"), end="")
    else:
        for file in files:
            terminal().say(f"{file.stem:26}{file.read_text('utf-8').splitlines()[0].lstrip('# ')}")


def train(
    config: ConfigName, overrides: Overrides = None, no_ray: NoRay = False, verbose: Verbose = False
) -> None:
    """Train a posterior and evaluate it. The same command resumes."""
    from swag_dist.config.load import load_config
    from swag_dist.config.stored import check_claim, folder_of
    from swag_dist.jobs.launch import Launcher

    settings = load_config(config, overrides or ())
    if settings.sweep is not None:
        raise UsageError(f"{config} describes a sweep. Use `swag-dist sweep`, or add sweep=null.")
    launcher = Launcher(settings, terminal(), not no_ray, verbose)
    if launcher.leads:
        check_claim(folder_of(settings), settings)
    with resumable():
        from swag_dist.jobs import train as job

        job.train(launcher)


def evaluate(
    run: RunName,
    overrides: Overrides = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Make this the run's results, and what predict uses.")
    ] = False,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Score on this labelled data, in any form that predict reads."
        ),
    ] = None,
    recalibrate: Annotated[
        bool,
        typer.Option(
            "--recalibrate", help="Calibrate again on half of --data, and score on the other half."
        ),
    ] = False,
    decimal: Decimal = None,
    no_ray: NoRay = False,
    trust_code: TrustCode = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate a stored run with other settings or on new data, into RUN/evaluations/."""
    from swag_dist.config.load import change, own_modules, parse_overrides, resolve_paths
    from swag_dist.config.stored import AFTER_TRAINING, OPERATIONAL, open_run, settings_of
    from swag_dist.jobs.launch import Launcher
    from swag_dist.user_code import require_trust

    if data is None and (recalibrate or decimal):
        raise UsageError(
            "--recalibrate and --decimal need labelled examples: name them with --data."
        )
    if data is not None and replace and not recalibrate:
        raise UsageError(
            "With --data, --replace needs --recalibrate: nothing else changes predict."
        )
    folder, stored = open_run(run)
    if folder.trained != folder:
        raise UsageError(f"{folder.root} is an evaluation. Name its run, {folder.trained.root}.")
    if stored.sweep is not None:
        raise UsageError(f"{folder.root} is a sweep. Its winner is the run {folder.root / 'best'}.")
    if stored.own_loop:
        raise UsageError(
            f"calibrate wrote {folder.root}, so it has no model or data. Call that again."
        )
    require_trust(own_modules(stored), trust_code)
    # The stored addresses may be someone else's, and would be sent this user's credentials.
    afresh: dict[str, object] = {"scaling.address": None}
    if not (stored.tracking.uri or "sqlite").startswith("sqlite"):
        afresh |= {"tracking.uri": None, "tracking.enabled": "MLFLOW_TRACKING_URI" in os.environ}
    given = parse_overrides(overrides or ())
    changed = change(
        stored, afresh | ({"tracking.enabled": True} if "tracking.uri" in given else {}) | given
    )
    free = (*OPERATIONAL, *AFTER_TRAINING, "data.source")  # the data may have moved
    before, after = settings_of(stored, free), settings_of(changed, free)
    if fixed := [key for key in {**before, **after} if before.get(key) != after.get(key)]:
        raise UsageError(
            f"{fixed[0]} was fixed by training. Only evaluate.*, scaling.* and the like can change."
        )
    if data is not None:
        from swag_dist.jobs.new_data import evaluate_on_new_data

        evaluate_on_new_data(
            folder,
            stored,
            changed,
            data,
            decimal,
            terminal(),
            recalibrate=recalibrate,
            replace=replace,
        )
        return
    launcher = Launcher(
        resolve_paths(changed, Path()), terminal(), not no_ray, verbose, trains=False
    )
    with resumable():
        from swag_dist.jobs import train as job

        job.evaluate(launcher, folder, replace=replace)
