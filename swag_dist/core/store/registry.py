"""Finds the run behind `models:/NAME@alias`, `models:/NAME/3` or `runs:/ID`, and keeps a copy of it."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from swag_dist.core.store.location import Location
from swag_dist.errors import StorageError, SwagError, UsageError
from swag_dist.keys import tag
from swag_dist.mlflow_settings import calling, uploading
from swag_dist.redaction import redact

_MODEL = re.compile(r"models:/([^/@]+)(?:@([\w-]+)|/(\d+))")
_RUN = re.compile(r"runs:/(\w+)(?:/model)?/?")
REGISTRY = "MLFLOW_REGISTRY_URI"
_RETRIES = 3
LOCAL_STORE = Path("runs/mlflow.db")


def is_in_mlflow(run: object) -> bool:
    """Whether a run is named as `models:/…` or `runs:/…`."""
    return str(run).startswith(("models:/", "runs:/"))


def tracking_store() -> str:
    """Return the URI of the MLflow store in which runs are looked up."""
    if uri := os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get(REGISTRY):
        return uri
    if not LOCAL_STORE.is_file():
        raise UsageError(
            f"Set MLFLOW_TRACKING_URI to the MLflow server that has this model. There is no {LOCAL_STORE} here."
        )
    return f"sqlite:///{LOCAL_STORE.absolute()}"


def registry_store(tracking: str) -> str:
    """The URI of the model registry. As for MLflow's own client, it is the tracking store unless the environment
    names another.
    """
    return os.environ.get(REGISTRY) or tracking


@contextmanager
def _asking(run: str) -> Iterator[Any]:
    """Gives a client."""
    store, registry = tracking_store(), registry_store(tracking_store())
    for name, uri in (("MLFLOW_TRACKING_URI", store), (REGISTRY, registry)):
        if uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///")).is_file():
            raise UsageError(f"{name} is {uri}, which doesn't exist.")
    try:
        with calling(_RETRIES):
            from mlflow import MlflowClient

            yield MlflowClient(store, registry)
    except SwagError:
        raise
    except Exception as error:  # MLflow, its HTTP client and its database each have their own
        reason = str(error).partition("\n")[0]
        raise StorageError(
            redact(
                f"{run} can't be had from {registry if run.startswith('models') else store}: {reason}"
            )
        ) from None


def pinned(run: str) -> str:
    """Turn an alias into the version that it names now. Any other name stays as it is."""
    if not (found := _MODEL.fullmatch(run)) or not found[2]:
        return run
    with _asking(run) as client:
        return f"models:/{found[1]}/{client.get_model_version_by_alias(found[1], found[2]).version}"


def _logged_model(client: Any, run: str) -> tuple[str, str]:
    """A name for it, and where its files are."""
    if found := _MODEL.fullmatch(run):
        return found[1], client.get_model_version_download_uri(found[1], found[3])
    if not (found := _RUN.fullmatch(run)):
        raise UsageError(f"{run} should be models:/NAME@alias, models:/NAME/3 or runs:/ID.")
    tracked = client.get_run(found[1])
    if not (models := tracked.outputs.model_outputs):
        raise UsageError(f"{run} has no model. It is unfinished, or had tracking.log_model=false.")
    return tracked.info.run_name, client.get_logged_model(models[-1].model_id).artifact_location


def locate_run(run: str | os.PathLike[str]) -> Location:
    """A run's folder. One from MLflow is downloaded on first use, as a logged model never changes."""
    if not is_in_mlflow(run):
        return Location.of(run)
    with _asking(str(run)) as client:
        name, files = _logged_model(client, pinned(str(run)))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "swag-dist")
        folder = cache / tag(tracking_store(), files) / re.sub(r"\W+", "-", name)
        if not folder.exists():
            _download(files, folder)
    return Location.of(folder)


def _download(files: str, folder: Path) -> None:
    """The folder appears whole or not at all. The model's copy of this package is left behind."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging, uploading():
        repository = get_artifact_repository(
            files, tracking_uri=tracking_store(), registry_uri=registry_store(tracking_store())
        )
        if not any(artifact.path == "data/run" for artifact in repository.list_artifacts("data")):
            raise UsageError(f"The model at {redact(files)} wasn't logged by swag-dist.")
        downloaded = Path(repository.download_artifacts("data/run", staging))
        try:
            downloaded.rename(folder)
        except OSError:
            if not folder.exists():  # else another process was quicker
                raise


def refuse_copies(run: str, what: str) -> None:
    """Raise if the run is named as a model in MLflow, where `what` needs its own folder."""
    if is_in_mlflow(run):
        raise UsageError(f"{what} needs the run's own folder, and {run} is only its model.")
