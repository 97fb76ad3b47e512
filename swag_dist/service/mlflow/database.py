"""Creates MLflow's SQLite store whole or not at all. Its own migrations can't go on after a kill."""

import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

from filelock import FileLock

_SCHEME = "sqlite:///"


def _is_unused(file: Path) -> bool:
    """Whether it is missing, or was never finished: a new store gets its default experiment last."""
    if not file.exists():
        return True
    with closing(sqlite3.connect(file)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if tables and not tables & {"experiments", "alembic_version"}:
            return False  # it is something else of the user's
        return not any(
            database.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone()
            for table in tables & {"experiments", "runs", "registered_models"}
        )


def prepare_database(uri: str) -> Path | None:
    """If `uri` is a SQLite store, see that it is whole, and return its folder."""
    if not uri.startswith(_SCHEME):
        return None
    from mlflow import MlflowClient

    file = Path(uri.removeprefix(_SCHEME)).absolute()
    with FileLock(file.parent / ".mlflow.lock"):  # several jobs may start together
        if _is_unused(file):
            for stale in (
                *file.parent.glob(f".{file.name}.*.partial*"),
                *file.parent.glob(f"{file.name}-journal"),
            ):
                stale.unlink()
            staged = file.with_name(f".{file.name}.{uuid.uuid4().hex[:8]}.partial")
            MlflowClient(f"{_SCHEME}{staged}", f"{_SCHEME}{staged}").search_experiments()
            staged.replace(file)
    return file.parent
