"""The `swag-dist` command, and how it ends: a message and an exit code, not a traceback."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer

from swag_dist.cli import doctor, jobs, pack, predict, runs, serving, training, triage
from swag_dist.cli.options import terminal
from swag_dist.errors import SwagError
from swag_dist.redaction import redact
from swag_dist.version import __version__

app = typer.Typer(
    help="Distributed SWA-Gaussian: honest uncertainty for neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    pack.fit,
    training.examples,
    pack.pack,
    training.train,
    training.evaluate,
    predict.predict,
    triage.select,
    triage.audit,
    triage.monitor,
    serving.serve,
    serving.export,
    training.sweep,
    doctor.doctor,
    training.submit,
    runs.inspect,
    runs.compare,
    runs.ui,
    runs.sync,
):
    app.command()(command)
app.add_typer(jobs.app, name="jobs")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"swag-dist {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end as cleanly as on Ctrl-C


def main() -> None:
    """Run the command line, and end any expected error with a message."""
    # Importing torch and MLflow makes a million lasting objects, which each full collection walks again.
    gc.set_threshold(50_000)
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch's idle threads would spin for milliseconds, on the cores that the loader's processes need.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        app(prog_name="swag-dist")
    except (SwagError, OSError) as error:
        if os.environ.get("SWAG_DIST_DEBUG"):
            raise
        terminal().fail(redact(f"Error: {error}"))
        sys.exit(1)
    finally:
        terminal().end_progress()
        gc.freeze()  # or Python walks them several more times as it exits
