"""Runs a job's workers with Ray Train, and starts them again after a transient fault."""

import logging
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.util.placement_group import PlacementGroup

from swag_dist.core.distributed.mesh import COLLECTIVE_TIMEOUT, GPU_BACKENDS
from swag_dist.core.store.checkpoint import is_finished, newest_first
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.errors import (
    ConnectError,
    LostWorkerError,
    SmallerPassesError,
    SwagError,
    error_named,
    is_transient,
)
from swag_dist.redaction import redact
from swag_dist.service.ray import nodes
from swag_dist.service.ray.capacity import Needs, Request, room_for
from swag_dist.service.ray.cluster import restore_home
from swag_dist.service.ray.reporting import UserCallbacks, report_to_ray
from swag_dist.service.ray.submit import HALTING_SECONDS, STOP_WAIT
from swag_dist.service.workers.job import Job, work
from swag_dist.service.workers.stalls import StallWatch, interval, repeating

_GATHERING_SECONDS = 30  # after one new node, for the others that were asked for with it


def _worker(arguments: dict[str, Any]) -> None:
    restore_home()
    logging.getLogger("ray.train").setLevel(logging.WARNING)  # it would log every report
    job, group = arguments["job"], ray.util.get_current_placement_group()
    work(job, partial(report_to_ray, job.run), group and group.id.hex())


@contextmanager
def _halting(run: RunFolder) -> Iterator[None]:
    """In a submitted job, a request to stop lets the training write a checkpoint first.

    Ray sends SIGTERM, and waits. The job then ends as it does on Ctrl-C.
    """
    if STOP_WAIT not in os.environ or threading.current_thread() is not threading.main_thread():
        yield
        return
    asked: list[float] = []

    def look() -> None:
        if not asked:
            return
        is_training = read_if_present(run.progress, {}).get("stage") == "training"
        if is_training and time.monotonic() < asked[0] + HALTING_SECONDS:
            run.halt.write_bytes(b"")
        elif not is_over.is_set():
            is_over.set()
            os.kill(os.getpid(), signal.SIGTERM)

    def on_terminate(*_: object) -> None:
        if is_over.is_set():
            raise KeyboardInterrupt
        asked.append(time.monotonic())

    is_over, before = threading.Event(), signal.signal(signal.SIGTERM, on_terminate)
    try:
        with repeating(look, 1):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if asked:
            run.halt.delete()
            raise KeyboardInterrupt


def placement(needs: Needs, workers: int, timeout: float) -> dict[str, Any]:
    """The arguments with which a `TorchTrainer` places and connects its workers. `timeout` is for a collective."""
    gpus = needs.bundle.get("GPU", 0)
    backend = GPU_BACKENDS if gpus == 1 else "gloo"  # NCCL can't share a GPU
    return {
        "torch_config": TorchConfig(backend=backend, timeout_s=int(timeout)),
        "scaling_config": ray.train.ScalingConfig(
            num_workers=workers, use_gpu=bool(gpus), resources_per_worker=needs.bundle
        ),
    }


class Attempt:
    """One start of a job's workers. `stall` says why the driver ended them, if it did."""

    def __init__(self, job: Job, needs: Needs, workers: int, say: Callable[[str], None]) -> None:
        self._job = job = replace(job, attempt=uuid.uuid4().hex)
        self._needs, self._workers = needs, workers
        self._watch = StallWatch(
            job.run, job.attempt, workers, job.config.scaling.stall_seconds, say
        )
        self._more = Request(needs)
        self._more_since: float | None = None
        self.stall: str | None = None

    def run(self) -> None:
        """Run the workers to their end. It raises what `TorchTrainer.fit` does."""
        run = self._job.run
        for leftover in (run.error, run.pause, run.halt, run.ray):  # Ray would resume from the last
            leftover.delete()
        trainer = self._trainer()
        with (
            self._more,
            repeating(self._look, interval(self._job.config.scaling.stall_seconds)),
            _halting(run),
        ):
            trainer.fit()

    def _trainer(self) -> Any:
        # Ray's own retries would repeat a user's error, and its elastic sizes needn't be whole chains.
        job, config = self._job, self._job.config
        filesystem, path = job.run.ray.filesystem()
        os.environ.setdefault(
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", str(max(60, config.scaling.wait_seconds))
        )
        names = config.tracking.callbacks
        return TorchTrainer(
            _worker,
            train_loop_config={"job": job},
            **placement(self._needs, self._workers, COLLECTIVE_TIMEOUT.total_seconds()),
            run_config=ray.train.RunConfig(
                name=job.run.root.name,
                storage_path=path,
                storage_filesystem=filesystem,
                callbacks=[UserCallbacks(job.run, names)] if names else [],
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=config.checkpoint.keep),
                failure_config=ray.train.FailureConfig(
                    max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )

    def _look(self) -> None:
        if self.stall:
            return
        self.stall = self._watch.look()
        if self.stall:  # their nodes then kill the workers, even those that are stopped
            for group in {heartbeat.group for heartbeat in self._watch.heartbeats.values()}:
                ray.util.remove_placement_group(
                    PlacementGroup(ray.PlacementGroupID.from_hex(group))
                )
        elif self._watch.heartbeats and self._job.trains and self._workers < self._needs.most:
            self._grow()

    def _grow(self) -> None:
        """Ask for the missing workers and, once there is room, pause at the end of an epoch."""
        run, more = self._job.run, self._more
        if is_finished(run.checkpoints):
            more.release()
            return
        if not more.groups:
            more.ask_for_the_rest(self._workers)
        if granted := more.granted:
            self._more_since = self._more_since or time.monotonic()
            has_waited = time.monotonic() - self._more_since > _GATHERING_SECONDS
            if has_waited or self._workers + granted >= self._needs.most:
                run.pause.write_bytes(b"")


def run_on_ray(
    job: Job,
    warn: Callable[[str], None],
    say: Callable[[str], None],
    *,
    queues: bool = False,
    needs: Needs | None = None,
) -> None:
    """Run a job's workers on Ray Train, and start them again after a transient fault.

    Each start resumes from the last checkpoint. `queues` waits for other jobs without a limit. `needs` are the
    workers, by default those of the job's config.
    """
    run, scaling = job.run, job.config.scaling
    needs = needs or Needs.of(job.config, job.cuda, job.trains)
    failures, saved = 0, _saved_work(run)
    while True:
        with room_for(needs, scaling.wait_seconds, say, queues=queues) as room:
            workers = room.granted
        if workers < scaling.workers:
            warn(
                f"Going on with {workers} of {scaling.workers} workers, and the same global batch."
            )
        attempt, started_on = Attempt(job, needs, workers, say), nodes.node_ids()
        try:
            attempt.run()
        except (ray.train.TrainingFailedError, ray.exceptions.RayError, SwagError) as error:
            if queues and any(isinstance(e, WorkerGroupStartupTimeoutError) for e in _chain(error)):
                continue  # another trial took the room
            cause = _cause(error, attempt, run, started_on)
            if not is_transient(cause):
                raise cause from None
            with suppress(SwagError):  # the storage may be what failed
                if saved != (saved := _saved_work(run)):
                    failures = 0
            is_preempted = isinstance(error, ray.train.PreemptionError)
            failures += not (is_preempted or isinstance(cause, SmallerPassesError))
            if failures > scaling.max_failures:
                raise SwagError(
                    f"The job failed {failures} time{'s' * (failures > 1)} in a row, which is more "
                    f"than scaling.max_failures. The same command resumes. The last cause: {cause}"
                ) from None
            warn(f"{str(cause).splitlines()[0]} Resuming from the last checkpoint.")
            nodes.wait_for_node_status()
            continue
        paused = run.pause.exists() and not run.stop.exists() and not is_finished(run.checkpoints)
        run.pause.delete()
        if not paused:
            return
        say("The cluster has room for more workers. Restarting with them from the checkpoint.")


def _saved_work(run: RunFolder) -> list[object]:
    """Changes with each new checkpoint, a baseline's too, and with each method that is evaluated."""
    trainings = [run, *(run.baseline(name) for name in (run.root / "baselines").children())]
    newest = [newest_first(training.checkpoints)[:1] for training in trainings]
    return [newest, (run.pending.root / "methods").children()]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, and those that Ray has wrapped in it."""
    while error is not None:
        yield error
        error = (
            getattr(error, "controller_failure", None)
            or getattr(error, "cause", None)
            or error.__cause__
        )


def raised_in(error: Exception) -> list[BaseException]:
    """The exceptions behind a failed `TorchTrainer.fit`, its workers' among them."""
    return [*_chain(error), *getattr(error, "worker_failures", {}).values()]


def _cause(error: Exception, attempt: Attempt, run: RunFolder, started_on: set[str]) -> SwagError:
    """What ended an attempt. The ranks that only lost touch with a failed one record nothing."""
    if attempt.stall:
        return LostWorkerError(f"The job has stalled. {attempt.stall}")
    last_line = redact(str(error)).strip().rpartition("\n")[2].strip()
    raised = raised_in(error)
    cause = next((cause for cause in raised if isinstance(cause, SwagError)), None)
    with suppress(SwagError):
        if recorded := read_if_present(run.error):
            cause = error_named(recorded["kind"], recorded["message"])
    if cause is None and any(isinstance(cause, ray.exceptions.RayTaskError) for cause in raised):
        cause = ConnectError.because(last_line)  # the only task before ours is torch's rendezvous
    if isinstance(cause, ConnectError):
        nodes.wait_for_node_status()
        cause = cause if started_on <= nodes.node_ids() else None
    if cause is None or isinstance(cause, LostWorkerError):
        return LostWorkerError(
            f"A worker or its node was lost.\nRay reported: {cause or last_line}"
        )
    return cause
