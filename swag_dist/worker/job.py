"""A job from a worker's side: train, train the baselines, evaluate, and report any error."""

import re
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from swag_dist.config.load import own_modules
from swag_dist.config.schema import Config
from swag_dist.data.index import Dataset
from swag_dist.data.run_data import RunData
from swag_dist.distributed.mesh import Mesh
from swag_dist.errors import SwagError
from swag_dist.evaluation.evaluate import evaluate_run
from swag_dist.evaluation.progress import start_evaluation
from swag_dist.methods.context import FitContext
from swag_dist.redaction import redact
from swag_dist.store.documents import write_json
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.tasks.choose import build_task
from swag_dist.training.build import build_trainer
from swag_dist.training.reporter import FolderReporter, Reporter
from swag_dist.user_code import describe, use_code
from swag_dist.worker.baselines import train_baselines

_LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)


@dataclass(frozen=True)
class Job:
    """What the driver hands to each worker."""

    config: Config
    dataset: Dataset
    run: RunFolder
    token: str  # of the lease on the run
    cuda: bool
    trains: bool = True
    evaluates: bool = False  # into the run's pending folder
    burn_in: Location | None = None  # where trainings with the same burn-in share it


def work(job: Job) -> None:
    """Call on every rank. An error that a retry wouldn't cure is left in the run's error file."""
    leads = not dist.is_initialized() or dist.get_rank() == 0
    reporter = FolderReporter(job.run, job.token, leads=leads)
    try:
        _work(job, reporter)
    except Exception as error:
        lost = isinstance(error, dist.DistError) or (
            isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
        )
        if lost:
            raise
        if "find_unused_parameters" in str(error):
            error = SwagError(
                "Some parameters got no gradient in a step. Set train.find_unused_parameters=true."
            )
        own = isinstance(error, SwagError)
        message = redact(
            str(error)
            if own
            else f"The job failed with {describe(error)}\nTraceback: {job.run.error}"
        )
        kind = type(error) if isinstance(error, SwagError) else SwagError
        with suppress(SwagError):
            reporter.check_ownership()
            details = redact(traceback.format_exc()).splitlines()
            write_json(
                job.run.error, {"kind": kind.__name__, "message": message, "traceback": details}
            )
        raise kind(message) from error
    finally:
        reporter.close()


def _work(job: Job, reporter: Reporter) -> None:
    config, run = job.config, job.run
    use_code(run.code, own_modules(config))
    device = torch.device("cuda", torch.cuda.current_device()) if job.cuda else torch.device("cpu")
    data, task = RunData(config, job.dataset, device), build_task(config.task, job.dataset.spec)
    if job.trains:
        mesh = Mesh.create(config.swag.chains)
        if not build_trainer(config, data, task, mesh, run, reporter, burn_in=job.burn_in).run():
            return
    if job.evaluates:
        world = Mesh.create().world
        world.first(partial(start_evaluation, run, data))
        train_baselines(data, task, run, world, reporter)
        evaluate_run(FitContext(data, task, run, world, reporter))
