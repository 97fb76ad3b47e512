"""Is the posterior healthy? Figures from the all-reduced state, and warnings in plain words."""

from typing import Any

import torch

from swag_dist.distributed.aggregator import ShardedMomentAggregator

COLLAPSED_SHARE = 0.5
LEAST_MODEL_SHARE = 1e-4  # of the predictive uncertainty
STRAIGHTNESS = 3.0  # 1 is a random walk
POOLING_LOSS = 0.01  # of NLL


def diagnose(aggregator: ShardedMomentAggregator) -> dict[str, Any]:
    """Call on every rank."""
    summary = aggregator.summary()
    spectrum = summary.spectrum
    if aggregator.independent:  # nothing is pooled, so describe the first chain's columns
        own = [
            i for i, column in enumerate(summary.columns) if column.chain == 0 and column.collection
        ]
        gram = summary.gram.cpu()[own][:, own] * aggregator.mesh.chains.size
        spectrum = torch.linalg.eigvalsh(gram).flip(0).clamp_min(0)
    figures = {
        "spectrum": spectrum.tolist(),
        "variance_within": summary.variance_within,
        "variance_between": summary.variance_between,
        "collapsed_share": summary.collapsed,
    }
    drifts = [d for chain in range(aggregator.mesh.chains.size) if (d := summary.drift(chain))]
    if drifts:
        figures["mean_drift"] = max(moved for moved, _ in drifts)
        figures["straightness"] = max(straightness for _, straightness in drifts)
    return figures


def warnings_from(figures: dict[str, Any]) -> list[str]:
    found = []
    if figures["collapsed_share"] > COLLAPSED_SHARE:
        found.append(
            f"The posterior has collapsed: {figures['collapsed_share']:.0%} of the weights barely "
            "moved between collections. Raise swag.lr, or swag.every."
        )
    elif figures.get("model_uncertainty_share", 1) < LEAST_MODEL_SHARE:
        found.append(
            "The posterior has collapsed: its draws all predict the same, so SWAG adds nothing "
            "to SWA. Raise swag.lr, or swag.every."
        )
    if figures.get("straightness", 0) > STRAIGHTNESS:
        found.append(
            f"The weights were still drifting one way while they were collected (straightness "
            f"{figures['straightness']:.1f}, where a random walk has 1), so the posterior describes "
            "a path, not a basin. Raise swag.start_epoch and train.epochs."
        )
    if figures.get("pooled_swa_nll", 0) > figures.get("chains_swa_nll", 0) + POOLING_LOSS:
        found.append(
            f"The pooled mean is worse than its chains (validation NLL {figures['pooled_swa_nll']:.3f} "
            f"against {figures['chains_swa_nll']:.3f}): they have moved too far apart. Use multiswag, "
            "or raise swag.start_epoch, or lower swag.lr."
        )
    return found
