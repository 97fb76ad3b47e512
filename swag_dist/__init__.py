"""Distributed SWA-Gaussian: fit a Gaussian to the SGD iterates and average over draws from it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swag_dist.distributed.aggregator import ShardedMomentAggregator
    from swag_dist.errors import SwagError
    from swag_dist.library.posterior import Posterior
    from swag_dist.library.swag import SWAG
    from swag_dist.posterior.batchnorm import refresh_batchnorm

__version__ = "0.1.0"
__all__ = ["SWAG", "Posterior", "ShardedMomentAggregator", "SwagError", "refresh_batchnorm"]

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "SWAG": "library.swag",
    "Posterior": "library.posterior",
    "ShardedMomentAggregator": "distributed.aggregator",
    "SwagError": "errors",
    "refresh_batchnorm": "posterior.batchnorm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
