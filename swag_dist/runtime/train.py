"""Runs a job's workers with Ray Train, and starts them again after a fault that may pass."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import ray.train
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

from swag_dist.errors import ConnectError, LostWorkerError, SwagError, error_named, may_pass
from swag_dist.redaction import redact
from swag_dist.runtime import nodes
from swag_dist.runtime.attempt import Attempt
from swag_dist.runtime.capacity import Needs, room_for
from swag_dist.store.checkpoint import is_finished, newest_first
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.worker.job import Job


def run_on_ray(
    job: Job, warn: Callable[[str], None], say: Callable[[str], None], *, queues: bool = False
) -> None:
    """Each start resumes from the last checkpoint. `queues` waits for other jobs without a limit."""
    run, scaling = job.run, job.config.scaling
    needs = Needs.of(job.config, job.cuda, job.trains)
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
            if not may_pass(cause):
                raise cause from None
            with suppress(SwagError):  # the storage may be what failed
                if saved != (saved := _saved_work(run)):
                    failures = 0
            failures += not isinstance(error, ray.train.PreemptionError)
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


def _cause(error: Exception, attempt: Attempt, run: RunFolder, started_on: set[str]) -> SwagError:
    """What ended an attempt. The ranks that only lost touch with a failed one record nothing."""
    if attempt.stall:
        return LostWorkerError(f"The job has stalled. {attempt.stall}")
    last_line = redact(str(error)).strip().rpartition("\n")[2].strip()
    raised = [*_chain(error), *getattr(error, "worker_failures", {}).values()]
    cause = next((own for own in raised if isinstance(own, SwagError)), None)
    with suppress(SwagError):
        if recorded := read_if_present(run.error):
            cause = error_named(recorded["kind"], recorded["message"])
    if cause is None and any(isinstance(own, ray.exceptions.RayTaskError) for own in raised):
        cause = ConnectError.because(last_line)  # the only task before ours is torch's rendezvous
    if isinstance(cause, ConnectError):
        nodes.wait_for_node_status()
        cause = cause if started_on <= nodes.node_ids() else None
    if cause is None or isinstance(cause, LostWorkerError):
        return LostWorkerError(
            f"A worker or its node was lost.\nRay reported: {cause or last_line}"
        )
    return cause
