"""Reports through the run's folder, where the job's driver reads it.

So a slow terminal or tracking server can't hold up training.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from swag_dist.distributed.mesh import Axis
from swag_dist.store.checkpoint import TrainingState
from swag_dist.store.documents import write_json
from swag_dist.store.lease import check_held
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.training.reporter import Reporter
from swag_dist.worker.log import RankLog

# Gets the newest metrics and the step of their checkpoint, on every rank at once.
Listener = Callable[[dict[str, float], int], None]

_LISTENER_SECONDS = 1.0  # between calls at least, since Ray Train's would slow down short epochs


class FolderReporter(Reporter):
    """Only the first rank writes the progress. `ticks` counts the reports of it on each."""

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
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def progress(self, stage: str, done: int, total: int) -> None:
        self.ticks += 1
        if stage != self._state.get("stage"):
            self._log.note(stage)
        self._state = {"stage": stage, "done": done, "total": total}
        if time.monotonic() >= self._due and (self._writing is None or self._writing.done()):
            self._write()

    def warn(self, message: str) -> None:
        self._log.note(f"Warning: {message}")
        self._warnings.append(message)
        self._write()

    def measured(self, speed: Mapping[str, float]) -> None:
        self._speeds[speed["epoch"]], self._speeds_changed = dict(speed), True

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
        state = self._state | {"warnings": list(self._warnings)}
        self._writing = self._writer.submit(write_json, self._run.progress, state, durable=False)
