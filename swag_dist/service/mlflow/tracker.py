"""Keeps MLflow up to date from a thread, so that a slow or absent server never holds up a training."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from swag_dist.core.store.run import RunFolder
from swag_dist.errors import StorageError
from swag_dist.mlflow_settings import calling
from swag_dist.redaction import redact
from swag_dist.terminal import Terminal
from swag_dist.training.config.schema import Calibration, Config

_INTERVAL_SECONDS = 3
_LAST_WAIT_SECONDS = {"FINISHED": 900, "FAILED": 45, "KILLED": 45}  # a model may be large


class Mirror(Protocol):
    """Copies what is new in a folder to MLflow."""

    def update(self) -> None: ...

    def finish(self, status: str) -> None: ...


class Tracker:
    """Updates a mirror from a thread, so that MLflow can't hold up the job."""

    def __init__(self, connect: Callable[[], Mirror], warn: Callable[[str], None]) -> None:
        self._connect, self._warn = connect, warn
        self._status: str | None = None
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._problem: str | None = None
        self._sent = False

    def start(self) -> None:
        """Start the thread. Importing MLflow takes seconds, so a job calls this only once its workers are running."""
        if self._thread.ident is None:
            self._thread.start()

    def finish(self, status: str) -> str | None:
        """Make one last attempt. Return what kept it from getting through, if anything."""
        self._status = status
        self._ending.set()
        self.start()
        self._thread.join(_LAST_WAIT_SECONDS[status])
        return None if self._sent else self._problem or "it doesn't answer"

    @calling(retries=0)  # it tries again by itself
    def _keep_sending(self) -> None:
        mirror = None
        while True:
            status = self._status
            try:
                mirror = mirror or self._connect()
                if status:
                    mirror.finish(status)
                    self._sent = True
                else:
                    mirror.update()
            except Exception as error:  # whatever MLflow raises, the job goes on
                problem = redact(f"{type(error).__name__}: {error}".splitlines()[0])[:200]
                if not self._problem and not status:
                    self._warn(
                        f"MLflow can't be updated ({problem}). The job goes on; it will catch up."
                    )
                mirror, self._problem = None, problem  # connect anew, to learn what has arrived
            if status:
                return
            self._ending.wait(_INTERVAL_SECONDS)


class _Nothing:
    def update(self) -> None:
        """Tracking is off."""

    def finish(self, status: str) -> None:
        """Tracking is off."""


def connect_run(
    run: RunFolder, config: Config | Calibration, evaluation: RunFolder | None = None
) -> Mirror:
    """Open the mirror of a run or a sweep. This is where MLflow is first imported."""
    from swag_dist.service.mlflow.mirror import RunMirror, SweepMirror

    if isinstance(config, Config) and config.sweep:
        return SweepMirror(run, config)
    return RunMirror(run, config, evaluation)


@contextmanager
def tracked(
    run: RunFolder,
    config: Config | Calibration,
    terminal: Terminal,
    evaluation: RunFolder | None = None,
) -> Iterator[Tracker]:
    """Give MLflow the true status, however the context ends."""
    enabled = config.tracking.enabled
    connect = partial(connect_run, run, config, evaluation) if enabled else _Nothing
    tracker, status = Tracker(connect, terminal.warn), "KILLED"
    try:
        yield tracker
        if enabled:
            terminal.progress("sending to MLflow")
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        problem = tracker.finish(status)
        later = f"To send the rest later: swag-dist sync {run.root}"
        is_due = config.tracking.register and status == "FINISHED" and evaluation in (None, run)
        if problem and is_due:
            raise StorageError(
                f"{run.root} is finished, but isn't registered as {config.tracking.register} ({problem}). {later}"
            )
        if problem:
            terminal.warn(f"MLflow is behind ({problem}). {later}")
