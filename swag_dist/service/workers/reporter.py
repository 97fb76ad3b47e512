"""Reports through the run's folder: each rank's log, and the progress that the job's driver reads.

So a slow terminal or tracking server can't hold up training.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.store.checkpoint import TrainingState
from swag_dist.core.store.documents import write_json
from swag_dist.core.store.journal import Journal
from swag_dist.core.store.lease import check_held
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.redaction import redact
from swag_dist.training.reporter import Reporter

_KEPT_CHARACTERS = 1 << 20  # the newest, since an object store rewrites the whole file each time
# Gets the newest metrics and the step of their checkpoint, on every rank at once.
Listener = Callable[[dict[str, float], int], None]

_LISTENER_SECONDS = 1.0  # between calls at least, since Ray Train's would slow down short epochs


class RankLog:
    """One rank's log file. It goes on from what earlier attempts logged, and `flush` may be called from another
    thread.
    """

    def __init__(self, file: Location) -> None:
        self._file, self._lock, self._text = file, threading.Lock(), ""
        self._new: list[str] = []
        with suppress(FileNotFoundError):
            self._text = file.read_bytes().decode(errors="replace")

    def note(self, message: str) -> None:
        self.write(f"{time.strftime('%Y-%m-%d %H:%M:%SZ', time.gmtime())} {message}\n")

    def write(self, text: str) -> None:
        self._new.append(text)

    def flush(self) -> None:
        with self._lock:
            if count := len(self._new):
                text = self._text + redact("".join(self._new[:count])[-_KEPT_CHARACTERS:])
                text = text[-_KEPT_CHARACTERS:]
                self._file.write_bytes(text.encode(errors="replace"), durable=False)
                self._text, self._new[:count] = text, []

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Also log what this thread writes to `sys.stdout` and `sys.stderr`."""
        copiers = {name: _Copier(getattr(sys, name), self) for name in ("stdout", "stderr")}
        for name, copier in copiers.items():
            setattr(sys, name, copier)
        try:
            yield
        finally:
            for name, copier in copiers.items():
                copier.thread = None
                if getattr(sys, name) is copier:  # the progress bar replaces them too
                    setattr(sys, name, copier.stream)


class _Copier:
    def __init__(self, stream: Any, log: RankLog) -> None:
        self.stream, self._log = stream, log
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        written: int = self.stream.write(text)
        if threading.get_ident() == self.thread:
            self._log.write(text)
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class FolderReporter(Reporter):
    """Reports through the run's folder.

    Only the first rank writes the progress. `ticks` counts the reports of it on each.
    """

    def __init__(
        self, run: RunFolder, token: str, world: Axis, log: RankLog, listener: Listener | None
    ) -> None:
        self._run, self._token, self._world, self._log = run, token, world, log
        self._listener, self._listener_due = listener, 0.0
        self.ticks = 0
        self._state: dict[str, object] = {}
        self._warnings: list[str] = []
        self._speeds = {row["epoch"]: row for row in read_if_present(run.speed, [])}
        self._speeds_changed, self._due = False, 0.0
        self._steps, self._step_rows = Journal(run.steps), list[Mapping[str, float]]()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._stage_began, self._is_halted = (0.0, 0), False  # the time, and how much was done

    def progress(self, stage: str, done: int, total: int) -> None:
        self.ticks += 1
        if stage != self._state.get("stage"):
            self._log.note(stage)
            self._stage_began = time.monotonic(), done
        self._state = {"stage": stage, "done": done, "total": total}
        if time.monotonic() >= self._due and (self._writing is None or self._writing.done()):
            self._write()

    def warn(self, message: str) -> None:
        self._log.note(f"Warning: {message}")
        self._warnings.append(message)
        self._write()

    def measured(self, speed: Mapping[str, float]) -> None:
        self._speeds[speed["epoch"]], self._speeds_changed = dict(speed), True

    def logged(self, rows: Sequence[Mapping[str, float]]) -> None:
        if self._world.rank == 0:
            self._step_rows += rows

    def committed(self, run: RunFolder, state: TrainingState) -> None:
        self._log.note(f"checkpoint of {run.root.name} at step {state['step']} of {state['steps']}")
        if self._listener is None or run != self._run:  # a baseline's ranks may be only some
            return
        is_last = state["step"] == state["steps"]
        if self._world.first(lambda: is_last or time.monotonic() >= self._listener_due):
            row = state["history"][-1] if state["history"] else {}
            speed = self._speeds.get(row.get("epoch"), {})
            self._listener(row | speed | {"step": state["step"]}, state["step"])
            self._listener_due = time.monotonic() + _LISTENER_SECONDS

    def asks_to_stop(self) -> bool:
        return self._is_halted

    def check_ownership(self) -> None:
        check_held(self._run.root, self._token)

    def close(self) -> None:
        self._write()
        self._writer.shutdown()

    def _write(self) -> None:
        self._due = time.monotonic() + (0.5 if self._run.root.is_local else 2)
        if self._world.rank:
            return
        if self._speeds_changed:
            rows, self._speeds_changed = list(self._speeds.values()), False
            self._writer.submit(write_json, self._run.speed, rows, durable=False)
        if self._step_rows:
            self._writer.submit(self._steps.add, self._step_rows)
            self._step_rows = []
        state: dict[str, Any] = self._state | {"warnings": list(self._warnings)}
        began, first = self._stage_began
        if (done := state.get("done", 0)) > first:
            state["seconds_left"] = (
                (time.monotonic() - began) * (state["total"] - done) / (done - first)
            )
        self._writing = self._writer.submit(self._exchange, state)

    def _exchange(self, state: Mapping[str, Any]) -> None:
        write_json(self._run.progress, state, durable=False)
        self._is_halted = self._run.halt.exists()
