"""The commands that run a job: here, or on a cluster."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast

import typer

from swag_dist.cli.options import (
    Address,
    ConfigName,
    Decimal,
    ModelFactory,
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
    from swag_dist.training.config import load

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
    from swag_dist.service.jobs.start import start_training
    from swag_dist.training.config.load import load_config

    with resumable():
        start_training(
            load_config(config, overrides or ()), terminal(), use_ray=not no_ray, verbose=verbose
        )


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
    model: ModelFactory = None,
    no_ray: NoRay = False,
    trust_code: TrustCode = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate a stored run with other settings or on new data, into RUN/evaluations/."""
    from swag_dist.core.store.registry import refuse_copies
    from swag_dist.service.jobs.launch import Launcher
    from swag_dist.training.config.load import parse_overrides, resolve_paths, user_modules_of
    from swag_dist.training.config.schema import Calibration, Config
    from swag_dist.training.config.stored import for_evaluation, open_folder
    from swag_dist.user_code import require_trust

    if data is None and (recalibrate or decimal or model):
        raise UsageError(
            "--recalibrate, --decimal and --model need labelled examples: name them with --data."
        )
    if data is not None and replace and not recalibrate:
        raise UsageError(
            "With --data, --replace needs --recalibrate: nothing else changes predict."
        )
    if data is None or replace:
        refuse_copies(run, "--replace" if replace else "evaluate without --data")
    folder, stored = open_folder(run)
    if folder.trained != folder:
        raise UsageError(f"{folder.root} is an evaluation. Name its run, {folder.trained.root}.")
    if isinstance(stored, Calibration):
        user_code_of = [stored.task.split(":")[0]] if stored.task and ":" in stored.task else []
    elif stored.sweep:
        raise UsageError(f"{folder.root} is a sweep. Its winner is the run {folder.root / 'best'}.")
    else:
        user_code_of = user_modules_of(stored)
    require_trust(user_code_of, trust_code)
    changed = for_evaluation(stored, parse_overrides(overrides or ()))
    if isinstance(stored, Config) and (stored.run.code or folder.code.exists()):
        # A module that is named now would be looked for among the run's own files.
        require_trust(user_modules_of(cast(Config, changed)), trust_code)
    if data is not None:
        from swag_dist.service.jobs.new_data import evaluate_on_new_data

        evaluate_on_new_data(
            folder,
            stored,
            changed,
            data,
            decimal,
            terminal(),
            recalibrate=recalibrate,
            replace=replace,
            model=model,
        )
        return
    if isinstance(changed, Calibration):
        raise UsageError(
            f"calibrate wrote {folder.root}, so it has no data. Call that again, or add --data."
        )
    launcher = Launcher(
        resolve_paths(changed, Path()), terminal(), not no_ray, verbose, trains=False
    )
    with resumable():
        from swag_dist.service.jobs import train as job

        job.evaluate(launcher, folder, replace=replace)


class Command(StrEnum):
    """The commands that can be submitted to a cluster."""

    train = "train"
    sweep = "sweep"


def sweep(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and stop.")] = False,
    verbose: Verbose = False,
    no_ray: Annotated[bool, typer.Option("--no-ray", help="Work in this process alone.")] = False,
) -> None:
    """Search sweep.space, or by default rates, starts and chains. The same command resumes."""
    from swag_dist.service.jobs.start import start_sweep
    from swag_dist.training.config.load import load_config

    settings = load_config(config, overrides or ())
    with resumable():
        start_sweep(settings, terminal(), use_ray=not no_ray, verbose=verbose, dry_run=dry_run)


def submit(
    command: Command,
    config: ConfigName,
    overrides: Overrides = None,
    address: Address = None,
    detach: Annotated[bool, typer.Option("--detach", help="Don't follow the job.")] = False,
    no_checks: Annotated[
        bool, typer.Option("--no-checks", help="Don't run `doctor --quick` there first.")
    ] = False,
) -> None:
    """Run train or sweep on a cluster through Ray Jobs, and exit with the job's status."""
    from swag_dist.service.ray import submit as job
    from swag_dist.service.sweeps.space import Space
    from swag_dist.training.config.load import load_config
    from swag_dist.training.config.machine import check_workers

    settings = load_config(config, overrides or ())
    check_workers(settings, settings.scaling.workers)
    if command is Command.sweep:
        Space(settings)
    job.submit(address, command.value, settings, terminal(), detach=detach, checks=not no_checks)
