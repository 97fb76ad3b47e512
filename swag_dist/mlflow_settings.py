"""The settings that keep MLflow quiet and off the network. It reads them from the environment."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

# MLflow reads these as it is imported, so they stay set.
DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
_QUIET = {
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",
}
_RETRIES, _TIMEOUT = "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "MLFLOW_HTTP_REQUEST_TIMEOUT"
_ANSWER_SECONDS, _UPLOAD_SECONDS = 15, 900

_lock = threading.Lock()
_in_force: list[Mapping[str, str]] = []  # in any thread, the latest last
_ours: set[str] = set()  # the variables that they have set


def apply_defaults() -> None:
    """Turn MLflow's telemetry off. Call it before importing MLflow. The user's own settings stay."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)


def _update_environment() -> None:
    wanted = {name: value for settings in _in_force for name, value in settings.items()}
    for name in _ours - wanted.keys():
        os.environ.pop(name, None)
        _ours.remove(name)
    for name, value in wanted.items():
        if name in _ours or name not in os.environ:
            os.environ[name] = value
            _ours.add(name)


@contextmanager
def _setting(settings: Mapping[str, str]) -> Iterator[None]:
    """Set those that the user hasn't, and only for this context, as the process may be the user's own."""
    apply_defaults()
    with _lock:
        _in_force.append(settings)
        _update_environment()
    try:
        yield
    finally:
        with _lock:
            _in_force.remove(settings)
            _update_environment()


@contextmanager
def calling(retries: int) -> Iterator[None]:
    """Make MLflow quiet, and limit its retries, which would otherwise block for minutes."""
    with _setting(_QUIET | {_RETRIES: str(retries), _TIMEOUT: str(_ANSWER_SECONDS)}):
        yield


def uploading() -> AbstractContextManager[None]:
    """Give MLflow a long timeout, as a server answers an upload only once it has stored the file."""
    return _setting({_TIMEOUT: str(_UPLOAD_SECONDS)})
