"""Figures that say whether a posterior is healthy, from the all-reduced state."""

from typing import Any

import torch

from swag_dist.distributed.aggregator import ShardedMomentAggregator
from swag_dist.posterior.summary import Summary


def diagnose(aggregator: ShardedMomentAggregator) -> dict[str, Any]:
    """Call on every rank."""
    return health_figures(aggregator.summary(), aggregator.mesh.chains.size, aggregator.independent)


def health_figures(summary: Summary, chains: int, independent: bool) -> dict[str, Any]:
    spectrum = summary.spectrum
    if independent:  # nothing is pooled, so describe the first chain's columns
        own = [
            i for i, column in enumerate(summary.columns) if column.chain == 0 and column.collection
        ]
        gram = summary.gram.cpu()[own][:, own] * chains
        spectrum = torch.linalg.eigvalsh(gram).flip(0).clamp_min(0)
    figures = {
        "spectrum": spectrum.tolist(),
        "variance_within": summary.variance_within,
        "variance_between": summary.variance_between,
        "collapsed_share": summary.collapsed,
    }
    drifts = [d for chain in range(chains) if (d := summary.drift(chain))]
    if drifts:
        figures["mean_drift"] = max(moved for moved, _ in drifts)
        figures["straightness"] = max(straightness for _, straightness in drifts)
    return figures
