"""Distributed SWA-Gaussian: fit a Gaussian to the SGD iterates and average over draws from it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from swag_dist.version import __version__

if TYPE_CHECKING:
    from swag_dist.distributed.aggregator import ShardedMomentAggregator
    from swag_dist.errors import SwagError
    from swag_dist.library.calibration import calibrate
    from swag_dist.library.posterior import Posterior
    from swag_dist.library.swag import SWAG
    from swag_dist.posterior.batchnorm import refresh_batchnorm
    from swag_dist.prediction.predictor import Predictor
    from swag_dist.tasks.base import Task
    from swag_dist.tasks.classification import Classification
    from swag_dist.tasks.regression import Regression
    from swag_dist.triage.auditing import audit
    from swag_dist.triage.monitoring import monitor
    from swag_dist.triage.selection import select

__all__ = [
    "SWAG",
    "Classification",
    "Posterior",
    "Predictor",
    "Regression",
    "ShardedMomentAggregator",
    "SwagError",
    "Task",
    "__version__",
    "audit",
    "calibrate",
    "monitor",
    "refresh_batchnorm",
    "select",
]

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "SWAG": "library.swag",
    "Posterior": "library.posterior",
    "ShardedMomentAggregator": "distributed.aggregator",
    "SwagError": "errors",
    "refresh_batchnorm": "posterior.batchnorm",
    "calibrate": "library.calibration",
    "Predictor": "prediction.predictor",
    "select": "triage.selection",
    "audit": "triage.auditing",
    "monitor": "triage.monitoring",
    "Task": "tasks.base",
    "Classification": "tasks.classification",
    "Regression": "tasks.regression",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
