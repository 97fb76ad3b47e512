"""Sends what a run's or a sweep's folder holds to MLflow."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.results import Results
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.keys import tag
from swag_dist.mlflow_settings import uploading
from swag_dist.service.mlflow.client import Store, TrackedRun
from swag_dist.service.mlflow.curves import Curves
from swag_dist.service.report.headline import (
    basis,
    headline,
    main_metrics,
    short_table,
    swag_in_words,
)
from swag_dist.service.sweeps.space import describe
from swag_dist.service.sweeps.trials import Trial
from swag_dist.service.sweeps.winner import SWEEP_FORMAT, objective_of, ranking
from swag_dist.training.config.load import flatten
from swag_dist.training.config.schema import Calibration, Config
from swag_dist.training.config.stored import open_run, settings_of
from swag_dist.version import __version__

_RESULTS = "swag_dist.results"  # a tag of the results that a run in MLflow holds
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "diverged": "FAILED", "failed": "FAILED"}


def versions() -> dict[str, str]:
    """The versions of Python and the main packages, as tags for MLflow."""
    found = {"version.swag_dist": __version__, "version.python": platform.python_version()}
    for package in ("torch", "ray", "mlflow", "pyarrow", "numpy"):
        with suppress(PackageNotFoundError):
            found[f"version.{package}"] = version(package)
    return found


def _description(results: Results) -> str:
    """Return the Markdown that heads a run's page."""
    header, rows = short_table(results)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    # It is indented as code, because MLflow runs the cells of a Markdown table together.
    table = "\n".join("    " + "  ".join(map(str.ljust, row, widths)) for row in (header, *rows))
    lead = f"**{headline(results)}** {basis(results)}"
    return "\n\n".join([lead, table, swag_in_words(results), *results.warnings])


def _result_points(results: Results) -> Iterator[tuple[str, float, int]]:
    region = results.conformal.get(results.default_method, {})
    summary = main_metrics(results) | {"coverage": region.get("coverage")}
    for name, value in summary.items():  # of the default method, whichever that is
        if isinstance(value, int | float):
            yield f"Summary/{name}", value, 0
    sections = {"test", "validation", "fitted", "cost", "conformal", "ood", "shift", "diagnostics"}
    for key, value in flatten(results.model_dump(include=sections)).items():
        if isinstance(value, int | float):
            yield key, value, 0
    for method, figures in results.corrupted.items():
        for name in figures["all"].keys() & summary.keys():
            if isinstance(value := figures["all"][name], int | float):
                yield f"corrupted.{method}.{name}", value, 0
    for index, value in enumerate(results.diagnostics["spectrum"], 1):
        yield "diagnostics.spectrum", value, index


class RunMirror:
    """Copies a run's folder to MLflow. A later evaluation becomes a child of the run."""

    def __init__(
        self,
        run: RunFolder,
        config: Config | Calibration,
        evaluation: RunFolder | None = None,
        parent: TrackedRun | None = None,
    ) -> None:
        self._run, self._out, self._config = run, evaluation or run, config
        store = parent.store if parent else Store(config)
        self._tracked = store.run_of(run.root, run.root.name, parent)
        self._trains, self._curves = evaluation is None, Curves(run)
        if evaluation is not None:
            self._tracked = self._child(evaluation)
        self._begin(self._tracked)

    def _child(self, evaluation: RunFolder) -> TrackedRun:
        name = "replaced" if evaluation == self._run else evaluation.root.name
        key = tag(self._tracked.id, read_json(evaluation.results))
        return self._tracked.store.run(
            key, f"{self._run.root.name} evaluation {name}", self._tracked
        )

    def _begin(self, tracked: TrackedRun) -> None:
        pointers = {
            "swag_dist.run": str(self._run.root),
            "swag_dist.posterior": str(self._run.posterior),
        }
        tracked.describe(settings_of(self._config, ("sweep",)), versions() | pointers)
        tracked.log_sources(read_if_present(self._run.sources, {}))
        tracked.set_status("RUNNING")

    def update(self) -> None:
        if self._trains:
            self._tracked.log(self._curves.points())

    def finish(self, status: str) -> None:
        self.update()
        if self._trains and self._run.traces.exists():
            with uploading():
                self._tracked.attach([self._run.traces])
        if status == "FINISHED" and "swag_dist.verdict" not in self._tracked.tags:
            self._send_results(self._tracked, self._out)
        if status == "FINISHED" and self._out == self._run and self._config.tracking.register:
            self._register(self._config.tracking.register)
        self._tracked.set_status(status)

    def _holder(self) -> TrackedRun:
        """The run in MLflow that has the folder's present results and model, which may have been replaced."""
        logged, present = self._tracked.tags.get(_RESULTS), tag(read_json(self._run.results))
        if logged == present or not (logged or (self._trains and self._run.first_config.exists())):
            return self._tracked
        if "swag_dist.verdict" not in (child := self._child(self._run)).tags:
            self._begin(child)
            self._send_results(child, self._run)
            child.set_status("FINISHED")
        return child

    def _register(self, name: str) -> None:
        results = self._run.read_results()
        method, split = results.default_method, results.split_name.replace("-", "_")
        tags = {
            "verdict": results.verdict.sentence,
            "outcome": results.verdict.outcome,
            "method": method,
        }
        tags |= {f"{split}.{key}": value for key, value in results.scores[method].items()}
        version = self._holder().register(name, tags)
        write_json(self._run.mlflow, read_json(self._run.mlflow) | {"model": version})

    def _send_results(self, tracked: TrackedRun, out: RunFolder) -> None:
        results = out.read_results()
        tracked.log(_result_points(results))
        with uploading():
            tracked.attach([out.config, out.results, out.report, out.figures])
            if self._config.tracking.log_model and out == self._run:
                from swag_dist.service.mlflow.logged_model import log_model

                log_model(tracked, out)
        tags = {
            "mlflow.note.content": _description(results),
            "swag_dist.verdict": results.verdict.sentence,
        }
        tracked.describe({}, tags | {_RESULTS: tag(read_json(out.results))})


class SweepMirror:
    """Copies a sweep's folder to MLflow, as a parent run with children."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder, self._store = folder, Store(config)
        self._parent = self._store.run_of(folder.root, folder.root.name)
        assert config.sweep is not None
        # The parent has no one value of these.
        swept = (
            "sweep.recipes",
            *(
                k
                for settings in (config.sweep.space, *config.sweep.recipes)
                for k in flatten(settings)
            ),
        )
        self._parent.describe(
            settings_of(config, swept), versions() | {"swag_dist.run": str(folder.root)}
        )
        self._parent.log_sources(read_if_present(folder.sources, {}))
        self._parent.set_status("RUNNING")
        self._trainings: dict[str, tuple[TrackedRun, Curves]] = {}
        self._ended: set[str] = set()

    def update(self, otherwise: str = "RUNNING") -> None:
        for trial in (t for t in Trial.stored(self._folder.root) if t.name not in self._ended):
            if trial.name not in self._trainings:
                name = f"training {describe(trial.settings)}"
                child = self._store.run(tag(self._parent.id, trial.name), name, self._parent)
                child.describe(trial.settings, {"swag_dist.kind": "training"})
                self._trainings[trial.name] = child, Curves(trial.run)
            status, (child, curves) = trial.outcome()["status"], self._trainings[trial.name]
            child.log(curves.points())
            child.set_status(_STATUS.get(status, otherwise))
            if status in ("finished", "diverged"):
                self._ended.add(trial.name)

    def finish(self, status: str) -> None:
        self.update("KILLED")
        if status == "FINISHED" and "swag_dist.winner" not in self._parent.tags:
            self._send_results()
        self._parent.set_status(status)

    def _send_results(self) -> None:
        root, parent = self._folder.root, self._parent
        summary = SWEEP_FORMAT.read(root / "sweep.json")
        ranked = ranking(summary["rows"], objective_of(summary))
        for _, row in ranked:
            params = {
                key: value for key, value in row.items() if "." in key or key in summary["keys"]
            }
            name = " ".join(f"{key.split('.')[-1]}={row[key]}" for key in summary["keys"])
            child = self._store.run(tag(parent.id, "row", params), name[:200], parent)
            child.describe(
                params, {"swag_dist.kind": "combination", "swag_dist.training": row["training"]}
            )
            scores = (
                key for key in row.keys() - params.keys() if isinstance(row[key], int | float)
            )
            child.log(
                (key if key.endswith("forward_passes") else f"validation.{key}", row[key], 0)
                for key in scores
            )
            child.set_status("FINISHED")
        RunMirror(*open_run((root / "best").uri), parent=parent).finish("FINISHED")
        parent.log(
            [
                ("trainings", summary["trainings"], 0),
                ("best.validation.nll", summary["best"]["nll"], 0),
                (f"best.validation.calibrated_{summary['metric']}", ranked[0][0], 0),
            ]
        )
        parent.attach(
            root / name
            for name in ("sweep.json", "best.yaml", "recommended.yaml", "report.html", "figures")
        )
        parent.describe({}, {"swag_dist.winner": str(root / "best")})
