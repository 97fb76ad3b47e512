"""`swag-dist jobs`: the jobs that `submit` has sent to a cluster."""

from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from swag_dist.cli.options import Address, terminal
from swag_dist.errors import SwagError

if TYPE_CHECKING:
    from swag_dist.service.ray.submit import SubmittedJob

app = typer.Typer(help="List, follow and stop submitted jobs.", no_args_is_help=True)
JobName = Annotated[str, typer.Argument(metavar="JOB", help="A job's id, or its run's name.")]


def _progress(job: "SubmittedJob") -> tuple[str, str, str]:
    """Its epoch, its time left and its MLflow link, from the run's folder if that can be read here."""
    from swag_dist.core.store.run import read_if_present
    from swag_dist.service.report.summary import mlflow_link

    with suppress(SwagError):
        history, now = read_if_present(job.run.history), read_if_present(job.run.progress, {})
        epoch, left = f"{history[-1]['epoch']}/{job.epochs}" if history else "", ""
        if not job.is_over and "seconds_left" in now:
            left = f"{timedelta(seconds=round(now['seconds_left']))} {now['stage']}"
        return epoch, left, mlflow_link(read_if_present(job.run.mlflow, {}))
    return "?", "?", ""


@app.command("list")
def list_jobs(address: Address = None) -> None:
    """Show each run's latest job, with its state, epoch, time left and MLflow link."""
    from swag_dist.service.ray.submit import JobsClient

    client, rows, links = JobsClient(address), {}, []
    for job in client.jobs():
        if job.run not in rows:
            epoch, left, link = _progress(job)
            rows[job.run] = [job.run.root.name, job.id, job.state, epoch, left]
            links += [f"{job.run.root.name} in MLflow: {link}"] if link else []
    if not rows:
        terminal().say(f"Nothing has been submitted to {client.address}.")
        return
    terminal().table(["run", "job", "state", "epoch", "time left"], list(rows.values()))
    for link in links:  # in a cell, a link would be folded
        terminal().say(link)


@app.command()
def logs(
    job: JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it ends, and exit with its status.")
    ] = False,
    address: Address = None,
) -> None:
    """Print what a job has printed."""
    from swag_dist.service.ray.submit import JobsClient

    client = JobsClient(address)
    if follow:
        client.follow(client.find(job).id, terminal().say)
    else:
        terminal().say(client.log(client.find(job).id).rstrip())


@app.command()
def stop(job: JobName, address: Address = None) -> None:
    """Let a job write a checkpoint, and end it. The same submit resumes it."""
    from swag_dist.service.ray.submit import JobsClient

    client = JobsClient(address)
    if (found := client.find(job)).is_over:
        terminal().say(f"{found.id} has ended already: it {found.state}.")
        return
    terminal().progress(f"waiting for {found.id} to write a checkpoint")
    state = client.stop(found.id)
    terminal().say(f"{found.id} has {state}. The same submit resumes it.")
