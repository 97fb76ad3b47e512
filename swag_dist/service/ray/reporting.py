"""Tells Ray Train of a run's metrics and checkpoints, for its dashboard, `Result` and callbacks.

Ray deletes old checkpoints by the folder, while ours share their deviation columns. So what it gets
is a folder with one small file, which points to the real checkpoint in the run's folder.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray.train

from swag_dist.core.store.checkpoint import file_name
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError
from swag_dist.service.ray.cluster import restore_home
from swag_dist.user_code import import_object, use_code, wrap_user_errors


def report_to_ray(run: RunFolder, metrics: dict[str, float], step: int) -> None:
    """Report a run's metrics and checkpoints to Ray Train. Call on every rank."""
    if ray.train.get_context().get_world_rank():
        ray.train.report(metrics)
        return
    with tempfile.TemporaryDirectory() as folder:
        pointer = {"run": str(run.root), "checkpoint": str(run.checkpoints / file_name(step))}
        Path(folder, "swag-dist.json").write_text(json.dumps(pointer))
        ray.train.report(metrics, ray.train.Checkpoint.from_directory(folder))


def make_callback(name: str) -> Any:
    """Import and create one of the user's Ray Train callbacks."""
    kind = import_object(name)
    if not (isinstance(kind, type) and issubclass(kind, ray.train.UserCallback)):
        raise UsageError(f"tracking.callbacks names {name}, which isn't a ray.train.UserCallback.")
    with wrap_user_errors(f"The callback {name}"):
        return kind()


class UserCallbacks(ray.train.UserCallback):  # type: ignore[misc]
    """Makes the user's callbacks in Ray Train's controller, which can't import them by itself."""

    def __init__(self, run: RunFolder, names: Sequence[str]) -> None:
        self._run, self._names = run, names
        self._callbacks: dict[str, Any] = {}

    def _call(self, method: str, **arguments: Any) -> None:
        if not self._callbacks:
            restore_home()
            use_code(self._run.code, [name.split(":")[0].split(".")[0] for name in self._names])
            self._callbacks = {name: make_callback(name) for name in self._names}
        for name, callback in self._callbacks.items():
            with wrap_user_errors(f"The callback {name}"):
                getattr(callback, method)(**arguments)

    def after_report(self, run_context: Any, metrics: Any, checkpoint: Any) -> None:
        self._call("after_report", run_context=run_context, metrics=metrics, checkpoint=checkpoint)

    def after_exception(self, run_context: Any, worker_exceptions: Any) -> None:
        self._call("after_exception", run_context=run_context, worker_exceptions=worker_exceptions)
