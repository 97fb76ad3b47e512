"""The commands that look at stored runs."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from swag_dist.cli.options import RunName, terminal
from swag_dist.errors import SwagError, UsageError


def inspect(run: RunName) -> None:
    """Summarise a run and verify all that predict needs. None of the run's code is run."""
    from swag_dist.service.jobs.inspect import inspect_run
    from swag_dist.training.config.stored import open_folder

    inspect_run(*open_folder(run), terminal())


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN RUN...", help="The later ones are measured against the first."),
    ],
) -> None:
    """Set runs side by side: the settings that differ, the metrics and the costs."""
    if len(runs) < 2:
        raise UsageError("Name at least two runs to compare.")
    from swag_dist.service.report.compare import show_comparison

    show_comparison(terminal(), runs)


def ui(
    storage: Annotated[Path, typer.Option(help="The run.storage that holds mlflow.db.")] = Path(
        "runs"
    ),
    port: Annotated[int, typer.Option(min=1, max=65535, help="A port on loopback.")] = 5000,
) -> None:
    """Open MLflow's pages for the runs on this machine."""
    import socket

    from swag_dist.mlflow_settings import apply_defaults

    database = (storage / "mlflow.db").absolute()
    if not database.is_file():
        raise UsageError(f"{database} doesn't exist. Train first, or name the runs' --storage.")
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise UsageError(f"Port {port} is in use. Name another with --port.")
    apply_defaults()
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # saves 2 GB
    terminal().say(f"MLflow will be at http://127.0.0.1:{port} in a few seconds. Ctrl-C ends it.")
    server = ["server", "--backend-store-uri", f"sqlite:///{database}", "--workers", "1"]
    server += ["--host", "127.0.0.1", "--port", str(port), "--uvicorn-opts", "--log-level warning"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", *server])


def sync(
    run: RunName,
    uri: Annotated[
        str | None, typer.Option(help="Another MLflow store than the run's own.")
    ] = None,
    register: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also register its model under this name.")
    ] = None,
) -> None:
    """Send to MLflow whatever it is missing of a run, or of a folder that `calibrate` wrote."""
    from swag_dist.core.store.lease import lease
    from swag_dist.core.store.publishing import finish_publishing
    from swag_dist.core.store.registry import refuse_copies
    from swag_dist.service.mlflow.tracker import Tracker, connect_run
    from swag_dist.training.config.load import change
    from swag_dist.training.config.stored import open_folder

    refuse_copies(run, "sync")
    folder, config = open_folder(run)
    config = change(config, {"tracking.uri": uri or config.tracking.uri})
    if register:
        config = change(config, {"tracking.register": register})
    with lease(folder.root):
        finish_publishing(folder)
        finished = folder.report.exists()
        status = "FINISHED" if finished else "FAILED" if folder.error.exists() else "KILLED"
        if problem := Tracker(lambda: connect_run(folder, config), terminal().warn).finish(status):
            raise SwagError(f"MLflow can't be reached: {problem}")
    terminal().say(f"MLflow is up to date with {folder.root}.")
