"""The command that checks a machine or a cluster."""

import os
from pathlib import Path
from typing import Annotated

import typer

from swag_dist.cli.options import Address, Verbose, terminal


def doctor(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG] [key=value ...]",
            help="A job to rehearse and estimate, and settings such as run.storage=s3://bucket/runs.",
        ),
    ] = None,
    address: Address = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Make only the checks that need no workers.")
    ] = False,
    verbose: Verbose = False,
    # For the doctor on a cluster, whose settings always arrive as a config.
    no_job: Annotated[bool, typer.Option("--no-job", hidden=True)] = False,
    all_workers: Annotated[bool, typer.Option("--all-workers", hidden=True)] = False,
) -> None:
    """Check this machine or a cluster on real workers, and estimate a job's time, memory and storage."""
    from swag_dist.service.ray.submit import STOP_WAIT, dashboard_address, submit_doctor
    from swag_dist.training.config.load import complete_config, load_config, parse_overrides
    from swag_dist.training.config.machine import check_workers

    given = arguments or []
    if given and ("=" not in given[0] or Path(given[0]).is_file()):
        config = load_config(given[0], given[1:])
    else:
        settings = parse_overrides(given)
        config = complete_config({"data": {"source": "digits"}}, settings, "doctor", Path())
        no_job, all_workers = True, "scaling.workers" not in settings
    check_workers(config, config.scaling.workers)
    # A submitted doctor mustn't submit again, though its cluster's environment may name the dashboard.
    is_submitted = STOP_WAIT in os.environ
    if not is_submitted and (address or (dashboard_address(None) and not config.scaling.address)):
        flags = {
            "--quick": quick,
            "--verbose": verbose,
            "--no-job": no_job,
            "--all-workers": all_workers,
        }
        is_well = submit_doctor(
            address, config, [flag for flag in flags if flags[flag]], terminal()
        )
    else:
        from swag_dist.service.doctor.examination import Scope, examine

        is_well = examine(config, Scope(quick, not no_job, all_workers), terminal(), verbose)
    if not is_well:
        raise typer.Exit(1)
