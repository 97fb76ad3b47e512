"""The commands for many runs, and for many machines."""

from enum import StrEnum
from typing import Annotated

import typer

from swag_dist.cli.options import ConfigName, Overrides, Verbose, resumable, terminal
from swag_dist.errors import UsageError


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
    from swag_dist.config.load import load_config
    from swag_dist.config.stored import beside_any_run, check_claim, folder_of, swept_chains
    from swag_dist.jobs.launch import Launcher
    from swag_dist.sweep.default import with_default_sweep
    from swag_dist.sweep.space import Space

    settings = beside_any_run(load_config(config, overrides or ()))
    settings = with_default_sweep(settings, swept_chains(settings))
    launcher = Launcher(settings, terminal(), not no_ray, verbose)
    if no_ray and launcher.workers > 1:
        raise UsageError("sweep --no-ray works in one process, so it can't run under torchrun.")
    space = Space(settings, launcher.workers)
    check_claim(folder_of(settings), settings)
    with resumable():
        from swag_dist.jobs import sweep as job

        job.sweep(launcher, space, dry_run=dry_run)


def submit(
    address: Annotated[
        str, typer.Option(help="The Ray dashboard's URL, such as http://HEAD:8265.")
    ],
    command: Command,
    config: ConfigName,
    overrides: Overrides = None,
    detach: Annotated[bool, typer.Option("--detach", help="Don't follow the job.")] = False,
) -> None:
    """Run train or sweep on a cluster through Ray Jobs, and exit with the job's status."""
    from swag_dist.config.load import load_config
    from swag_dist.config.machine import check_workers
    from swag_dist.jobs import submit as job
    from swag_dist.sweep.space import Space

    settings = load_config(config, overrides or (), reads_data=False)
    check_workers(settings, settings.scaling.workers)
    if command is Command.sweep:
        Space(settings)
    job.submit(address, command.value, settings, terminal(), detach=detach)
