"""Distributed SWA-Gaussian: fit a Gaussian to the SGD iterates and average over draws from it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from swag_dist.version import __version__

if TYPE_CHECKING:
    from swag_dist.automl.triage.auditing import audit
    from swag_dist.automl.triage.monitoring import monitor
    from swag_dist.automl.triage.selection import select
    from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
    from swag_dist.core.posterior.batchnorm import refresh_batchnorm
    from swag_dist.errors import SwagError
    from swag_dist.inference.prediction.predictor import Predictor
    from swag_dist.library.calibration import calibrate
    from swag_dist.library.jobs import sweep, train
    from swag_dist.library.posterior import Posterior
    from swag_dist.library.swag import SWAG
    from swag_dist.training.tasks.base import Task
    from swag_dist.training.tasks.classification import Classification
    from swag_dist.training.tasks.language_model import LanguageModel
    from swag_dist.training.tasks.regression import Regression

__all__ = [
    "SWAG",
    "Classification",
    "LanguageModel",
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
    "sweep",
    "train",
]

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "SWAG": "library.swag",
    "Posterior": "library.posterior",
    "ShardedMomentAggregator": "core.distributed.aggregator",
    "SwagError": "errors",
    "refresh_batchnorm": "core.posterior.batchnorm",
    "calibrate": "library.calibration",
    "Predictor": "inference.prediction.predictor",
    "select": "automl.triage.selection",
    "audit": "automl.triage.auditing",
    "monitor": "automl.triage.monitoring",
    "Task": "training.tasks.base",
    "Classification": "training.tasks.classification",
    "Regression": "training.tasks.regression",
    "LanguageModel": "training.tasks.language_model",
    "train": "library.jobs",
    "sweep": "library.jobs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
