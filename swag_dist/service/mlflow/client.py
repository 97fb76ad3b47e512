"""One MLflow run, written so that sending anything twice does no harm."""

import json
import math
import os
import re
import tempfile
import time
import warnings
from collections.abc import Iterable, Mapping
from itertools import starmap
from typing import Any, NamedTuple

from swag_dist.core.store.documents import write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.registry import registry_store
from swag_dist.core.store.run import read_if_present
from swag_dist.errors import UsageError
from swag_dist.mlflow_settings import apply_defaults
from swag_dist.redaction import redact
from swag_dist.service.mlflow.database import prepare_database
from swag_dist.service.mlflow.settings import tracking_uri
from swag_dist.training.config.schema import Calibration, Config

apply_defaults()

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag  # noqa: E402
from mlflow.exceptions import MlflowException  # noqa: E402

# A model's signature is exact here, and an input example would copy a user's data into MLflow.
warnings.filterwarnings("ignore", ".*An input example was not provided")

_KEY = "swag_dist.key"


class Point(NamedTuple):
    """One value of a metric. Without a `time`, in seconds since 1970, it gets that of its sending."""

    name: str
    value: float | None
    step: int
    time: float | None = None


def find_experiment(uri: str, name: str) -> Any:
    """Return a store's experiment, or None if it has none of that name."""
    return MlflowClient(uri, uri).get_experiment_by_name(name)


class Store:
    """The config's experiment in its MLflow store."""

    def __init__(self, config: Config | Calibration) -> None:
        self.uri = tracking_uri(config)
        folder, registry = prepare_database(self.uri), registry_store(self.uri)
        if config.tracking.register:
            prepare_database(registry)
        self.client: Any = MlflowClient(
            self.uri, registry if config.tracking.register else self.uri
        )
        self._open(
            config.tracking.experiment, (folder / "mlartifacts").as_uri() if folder else None
        )

    def _open(self, name: str, artifacts: str | None) -> None:
        found = self.client.get_experiment_by_name(name)
        try:
            kind = {"mlflow.experimentKind": "custom_model_development"}
            experiment_id = (
                found.experiment_id
                if found
                else self.client.create_experiment(name, artifacts, kind)
            )
        except MlflowException:
            if (found := self.client.get_experiment_by_name(name)) is None:
                raise
            experiment_id = found.experiment_id  # another job was quicker
        self.experiment: str = experiment_id

    def run(self, key: str, name: str, parent: "TrackedRun | None" = None) -> "TrackedRun":
        """Find the run by its key, which also finds one whose creation went unanswered."""
        found = self.client.search_runs([self.experiment], f"tags.`{_KEY}` = '{key}'")
        tags = {_KEY: key} | ({"mlflow.parentRunId": parent.id} if parent else {})
        run = (
            found[0] if found else self.client.create_run(self.experiment, tags=tags, run_name=name)
        )
        return TrackedRun(self, run)

    def run_of(
        self, folder: Location, name: str, parent: "TrackedRun | None" = None
    ) -> "TrackedRun":
        """The run of a folder, whose `mlflow.json` remembers it."""
        note = read_if_present(folder / "mlflow.json") or {"key": os.urandom(16).hex()}
        write_json(folder / "mlflow.json", note)
        run = self.run(re.sub(r"\W", "", note["key"]), name, parent)
        write_json(
            folder / "mlflow.json",
            note | {"uri": redact(self.uri), "run_id": run.id, "experiment_id": self.experiment},
        )
        return run


def _name(key: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", key)[:250]


class TrackedRun:
    """One run in MLflow."""

    def __init__(self, store: Store, run: Any) -> None:
        self.store, self.client, self.id = store, store.client, str(run.info.run_id)
        self.tags: dict[str, str] = dict(run.data.tags)
        self._params: dict[str, str] = dict(run.data.params)
        self._steps: dict[str, set[int] | None] = dict.fromkeys(run.data.metrics)

    def describe(self, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        """Set the run's params and tags. A param can't change, so a new value, such as of the workers, becomes a
        tag.
        """
        texts = {_name(key): str(value)[:6000] for key, value in params.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in self._params]
        changed = {f"now.{k}": t for k, t in texts.items() if self._params.setdefault(k, t) != t}
        tag_texts = {key: str(value)[:5000] for key, value in {**tags, **changed}.items()}
        self.client.log_batch(
            self.id, params=new, tags=[RunTag(*pair) for pair in tag_texts.items()]
        )
        self.tags |= tag_texts

    def log(self, points: Iterable[Point | tuple[str, float | None, int]]) -> None:
        """Send each point that the run doesn't have yet."""
        now, fresh = time.time(), []
        for key, value, step, seconds in starmap(Point, points):
            key = _name(key)
            steps = self._steps.get(key, set())
            if steps is None:
                steps = {metric.step for metric in self.client.get_metric_history(self.id, key)}
            if step not in steps and value is not None and math.isfinite(value):
                steps.add(step)
                fresh.append(Metric(key, value, int(1000 * (seconds or now)), step))
            self._steps[key] = steps
        for start in range(0, len(fresh), 1000):
            self.client.log_batch(self.id, metrics=fresh[start : start + 1000])

    def log_sources(self, sources: Mapping[str, Any]) -> None:
        """Log what a run's `sources.json` holds: the git commit as tags, and the data set as an input."""
        if git := sources.get("git"):
            texts = git | {"dirty": json.dumps(git["dirty"])}
            self.describe({}, {f"mlflow.source.git.{key}": text for key, text in texts.items()})
        if data := sources.get("data"):
            source, sizes = data["source"], data["sizes"]
            scheme, has_scheme, _ = source.partition("://")
            dataset = Dataset(
                name=source.rstrip("/").rpartition("/")[2][:250],
                digest=data["digest"],
                source_type=scheme if has_scheme else "local",
                source=json.dumps({"uri": source}),
                profile=json.dumps({"num_rows": sum(sizes.values()), **sizes}),
            )
            context = InputTag("mlflow.data.context", "training")
            self.client.log_inputs(self.id, [DatasetInput(dataset, [context])])

    def attach(self, files: Iterable[Location]) -> None:
        """Log those of the files and folders that exist."""
        with tempfile.TemporaryDirectory() as staging:
            for file in files:
                copy = file.copy_tree if file.size() is None else file.copy_to
                copy(Location(staging) / file.name)
            self.client.log_artifacts(self.id, staging)

    def register(self, name: str, tags: Mapping[str, Any]) -> str:
        """Make its model a version of `name`, unless it is one already, and return that version's URI."""
        versions = self.client.search_model_versions(f"run_id = '{self.id}'")
        if (
            version := next((candidate for candidate in versions if candidate.name == name), None)
        ) is None:
            if not (models := self.client.get_run(self.id).outputs.model_outputs):
                raise UsageError(
                    "the run was made with tracking.log_model=false, so it has no model to register"
                )
            try:
                self.client.create_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            model = self.client.get_logged_model(models[-1].model_id)
            version = self.client.create_model_version(
                name,
                model.artifact_location,
                self.id,
                {_name(key): str(value)[:5000] for key, value in tags.items()},
                model_id=model.model_id,
            )
        return f"models:/{name}/{version.version}"

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self.client.update_run(self.id, status=status)
        else:
            self.client.set_terminated(self.id, status)
