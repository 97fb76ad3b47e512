"""Adds the findings of `monitor` to the run in MLflow."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from swag_dist.core.store.location import Location
from swag_dist.core.store.registry import LOCAL_STORE, tracking_store
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.mlflow_settings import calling
from swag_dist.redaction import redact


@calling(retries=2)
def log_findings(run: RunFolder, found: Mapping[str, Any], files: Sequence[Location]) -> str | None:
    """Log the findings as one more step of the metrics `monitor.*`. Return why MLflow didn't get them, if so."""
    if "run_id" not in (note := read_if_present(run.mlflow, {})):
        return None
    # A stored server may be someone else's, and would be sent this user's credentials.
    is_here = (
        note["uri"].startswith("sqlite:///")
        and Path(note["uri"].removeprefix("sqlite:///")).is_file()
    )
    uri = note["uri"] if is_here else os.environ.get("MLFLOW_TRACKING_URI")
    if (
        not uri and note["uri"] == LOCAL_STORE.name and LOCAL_STORE.is_file()
    ):  # a logged model has no path
        uri = tracking_store()
    if not uri:
        return f"set MLFLOW_TRACKING_URI to its store, which was {note['uri']}"
    metrics = {name: found[name] for name in ("drift", "examples", "unfamiliar")}
    metrics |= {
        f"estimated_{name}": value
        for name, value in found["estimated"].items()
        if isinstance(value, float)
    }
    from mlflow import MlflowClient

    try:
        client, run_id = MlflowClient(uri), note["run_id"]
        step = len(client.get_metric_history(run_id, "monitor.drift"))
        for name, value in metrics.items():
            client.log_metric(run_id, f"monitor.{name}", float(value), step=step)
        client.set_tag(run_id, "swag_dist.monitor", found["sentence"][:5000])
        for file in files:
            with file.local_copy() as path:
                client.log_artifact(run_id, str(path), f"monitor/{step}")
    except Exception as error:  # whatever MLflow raises, the findings stand
        return redact(str(error).partition("\n")[0])
    return None
