"""A job from a worker's side: train, train the baselines, evaluate, and report any error."""

import gc
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.store.checkpoint import read_last
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import SmallerPassesError, SwagError
from swag_dist.inference.evaluation.evaluate import evaluate_run
from swag_dist.inference.evaluation.progress import start_evaluation
from swag_dist.inference.hooks.early_stopping import as_trained
from swag_dist.inference.methods.context import TrainedJob
from swag_dist.inference.methods.registry import methods_for
from swag_dist.service.workers import failures
from swag_dist.service.workers.connection import check_connection
from swag_dist.service.workers.node_load import sampling_load
from swag_dist.service.workers.reporter import FolderReporter, Listener, RankLog
from swag_dist.service.workers.stalls import Heart, interval, repeating, this_process
from swag_dist.service.workers.trainings import branches_for, train_baselines, train_chains
from swag_dist.training.config.load import flatten
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import use_code_of
from swag_dist.training.data.module import DataModule
from swag_dist.training.reporter import Reporter
from swag_dist.training.tasks.registry import build_task


@dataclass(frozen=True)
class Job:
    """What the driver hands to each worker."""

    config: Config
    data: DataModule
    run: RunFolder
    token: str  # of the lease on the run
    cuda: bool
    trains: bool = True
    evaluates: bool = False  # into the run's pending folder
    burn_in: Location | None = None  # where trainings with the same burn-in share it
    then: Callable[[bool], object] | None = None  # more work for every rank, which is told `cuda`
    attempt: str = ""  # tells this start's heartbeats from those of earlier ones


def own_device(cuda: bool) -> torch.device:
    """The device that this worker computes on."""
    return torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")


def work(job: Job, listener: Listener | None = None, group: str | None = None) -> None:
    """Do one rank's part of a job: train, train the baselines, and evaluate. Call on every rank.

    The first error, unless it is a lost peer, is left in the run's error file.

    `group` is the id of Ray's placement group, if there is one.
    """
    run, world = job.run, Mesh.create().world
    device = own_device(job.cuda)
    log = RankLog(run.log(world.rank))
    log.note(f"started as rank {world.rank} of {world.size}, {this_process()}, using {device}")
    reporter = FolderReporter(run, job.token, world, log, listener)
    is_sharded = job.config.scaling.sharding == "fsdp"
    heart = Heart(run, world.rank, job.attempt, group, lambda: reporter.ticks, sharded=is_sharded)

    def keep_alive() -> None:
        heart.beat()
        log.flush()

    try:
        with log.capturing(), repeating(keep_alive, interval(job.config.scaling.stall_seconds)):
            if connection := check_connection(world, device):
                log.note(str(connection))
            with sampling_load(run, world, job.cuda):
                while not _ends(partial(_work, job, device, reporter, listener), world, reporter):
                    gc.collect()
        log.note("ended")
    except Exception as error:
        log.note(traceback.format_exc())
        failure = failures.classified(error, run, world)
        with suppress(SwagError):
            reporter.check_ownership()
            failures.record(failure, run)
        raise failure from error
    finally:
        reporter.close()
        with suppress(SwagError):
            heart.beat(done=True)
            log.flush()


def _ends(attempt: Callable[[], None], world: Axis, reporter: Reporter) -> bool:
    """Return False if a lone worker should start again with smaller passes. Several need new processes for that."""
    try:
        attempt()
    except SmallerPassesError as error:
        if world.size > 1:
            raise
        reporter.warn(f"{error} Resuming from the last checkpoint.")
        return False
    return True


def _work(job: Job, device: torch.device, reporter: Reporter, listener: Listener | None) -> None:
    config, run = job.config, job.run
    use_code_of(run, config)
    data = job.data.with_config(config).on(device)
    data.check_same_everywhere(Mesh.create().world)
    task = build_task(config.task, data.spec)
    if job.trains:
        branches = branches_for(data, run) if job.evaluates and config.start_epoch else None
        if not train_chains(data, task, run, reporter, burn_in=job.burn_in, branches=branches):
            return
        gc.collect()  # FSDP2's hooks keep the trained model alive in cycles
    if job.then:
        job.then(job.cuda)
    if job.evaluates:
        world = Mesh.create().world
        world.first(partial(start_evaluation, run, data))
        if config.train.stop_early:
            windows = world.first(lambda: read_last(run.checkpoints)["windows"])
            data.config = config = as_trained(config, windows)
        train_baselines(data, task, run, world, reporter)
        methods = methods_for(config, has_validation="validation" in data.sizes)
        evaluate_run(
            TrainedJob(data, task, run, world).context(reporter), methods, config.task.name
        )
        if listener:
            metrics = world.first(partial(_final_metrics, run))
            listener(metrics, int(metrics["step"]))


def _final_metrics(run: RunFolder) -> dict[str, float]:
    """The last epoch's, and the results under names such as `test.swag.nll`."""
    scores = flatten(run.pending.read_results().model_dump(include={"validation", "test"}))
    return read_last(run.checkpoints)["history"][-1] | {k: v for k, v in scores.items() if v != {}}
