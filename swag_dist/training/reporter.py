"""What the loop and the evaluation tell the outside, and ask of it."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from swag_dist.store.documents import write_json
from swag_dist.store.lease import check_held
from swag_dist.store.run import RunFolder


class Reporter:
    """The interface, which by itself reports nothing."""

    def progress(self, stage: str, done: int, total: int) -> None:
        """Called at every step, so it must be quick."""

    def warn(self, message: str) -> None:
        """Something that the user should hear at once."""

    def check_ownership(self) -> None:
        """Raise if this job may no longer write the run."""

    def close(self) -> None:
        """Finish reporting."""


class FolderReporter(Reporter):
    """Reports through the run's folder, where the job's driver reads it.

    So a slow terminal or tracking server can't hold up training.
    """

    def __init__(self, run: RunFolder, token: str, *, leads: bool) -> None:
        self._run, self._token, self._leads = run, token, leads
        self._state: dict[str, object] = {}
        self._warnings: list[str] = []
        self._due = 0.0
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def progress(self, stage: str, done: int, total: int) -> None:
        self._state = {"stage": stage, "done": done, "total": total}
        if time.monotonic() >= self._due and (self._writing is None or self._writing.done()):
            self._write()

    def warn(self, message: str) -> None:
        self._warnings.append(message)
        self._write()

    def check_ownership(self) -> None:
        check_held(self._run.root, self._token)

    def close(self) -> None:
        self._write()
        self._writer.shutdown()

    def _write(self) -> None:
        self._due = time.monotonic() + (0.5 if self._run.root.is_local else 2)
        if self._leads:
            state = self._state | {"warnings": list(self._warnings)}
            self._writing = self._writer.submit(
                write_json, self._run.progress, state, durable=False
            )
