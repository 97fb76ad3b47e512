"""The settings that keep MLflow quiet and off the network."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    # Its own retries would block for minutes. The tracker tries again by itself.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",
}


_UPLOAD_SECONDS = "900"


def apply_defaults() -> None:
    """Call before importing MLflow. The user's own settings stay."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextmanager
def uploading() -> Iterator[None]:
    """MLflow has one timeout, and a server answers an upload only once it has stored the file."""
    name = "MLFLOW_HTTP_REQUEST_TIMEOUT"
    before = os.environ.get(name, DEFAULTS[name])
    os.environ[name] = _UPLOAD_SECONDS if before == DEFAULTS[name] else before
    try:
        yield
    finally:
        os.environ[name] = before
