"""Sends what a run's folder holds to MLflow."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from swag_dist import __version__
from swag_dist.config.load import flatten
from swag_dist.config.schema import Config
from swag_dist.config.stored import settings_of
from swag_dist.keys import tag
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.tracking.client import Store, TrackedRun
from swag_dist.tracking.settings import uploading


def versions() -> dict[str, str]:
    found = {"version.swag_dist": __version__, "version.python": platform.python_version()}
    for package in ("torch", "ray", "mlflow", "pyarrow", "numpy"):
        with suppress(PackageNotFoundError):
            found[f"version.{package}"] = version(package)
    return found


def history_points(run: RunFolder) -> Iterator[tuple[str, float, int]]:
    """Only epochs that a checkpoint holds are in the history, so none is ever taken back."""
    for row in read_if_present(run.history, []):
        for name in row.keys() - {"epoch", "step"}:
            yield f"epoch/{name}", row[name], row["epoch"]
    for row in read_if_present(run.speed, []):
        for name in row.keys() - {"epoch"}:
            yield f"speed/{name}", row[name], row["epoch"]


def _result_points(results: dict[str, Any]) -> Iterator[tuple[str, float, int]]:
    sections = ("test", "validation", "fitted", "cost", "conformal", "ood", "shift", "diagnostics")
    for key, value in flatten({name: results[name] for name in sections}).items():
        if isinstance(value, int | float):
            yield key, value, 0
    for index, value in enumerate(results["diagnostics"]["spectrum"], 1):
        yield "diagnostics.spectrum", value, index


class RunMirror:
    """A later evaluation is mirrored as a child of the run."""

    def __init__(
        self,
        run: RunFolder,
        config: Config,
        evaluation: RunFolder | None = None,
        parent: TrackedRun | None = None,
    ) -> None:
        self._run, self._out, self._config = run, evaluation or run, config
        store = parent.store if parent else Store(config)
        self._tracked = store.run_of(run.root, run.root.name, parent)
        self._trains = evaluation is None
        if evaluation is not None:
            name = "replaced" if evaluation == run else evaluation.root.name
            key = tag(self._tracked.id, evaluation.read_results())
            self._tracked = store.run(key, f"{run.root.name} evaluation {name}", self._tracked)
        pointers = {"swag_dist.run": str(run.root), "swag_dist.posterior": str(run.posterior)}
        self._tracked.describe(settings_of(config, ("sweep",)), versions() | pointers)
        self._tracked.set_status("RUNNING")

    def update(self) -> None:
        if self._trains:
            self._tracked.log(history_points(self._run))

    def finish(self, status: str) -> None:
        self.update()
        if status == "FINISHED" and "swag_dist.verdict" not in self._tracked.tags:
            self._send_results(self._tracked, self._out)
        self._tracked.set_status(status)

    def _send_results(self, tracked: TrackedRun, out: RunFolder) -> None:
        results = out.read_results()
        tracked.log(_result_points(results))
        with uploading():
            tracked.attach([out.config, out.results, out.report, out.figures])
            if self._config.tracking.log_model and out == self._run:
                from swag_dist.tracking.model import log_model

                log_model(tracked, out)
        note = "\n\n".join([results["verdict"]["sentence"], *results["warnings"]])
        tracked.describe(
            {}, {"mlflow.note.content": note, "swag_dist.verdict": results["verdict"]["sentence"]}
        )
