"""Where MLflow's store is."""

import os

from swag_dist.core.store.location import Location
from swag_dist.training.config.schema import Calibration, Config


def tracking_uri(config: Config | Calibration) -> str:
    """Return the URI of MLflow's store.

    SQLite needs a disk, so with an object store, and for what `calibrate` wrote, the default is
    `runs/` in the working directory.
    """
    storage = Location.of(config.run.storage if isinstance(config, Config) else "runs")
    default = (storage if storage.is_local else Location.of("runs")) / "mlflow.db"
    return (
        config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{default.base}"
    )
