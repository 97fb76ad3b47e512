"""Turns a posterior's diagnostics into warnings in plain words."""

from typing import Any

COLLAPSED_SHARE = 0.5
LEAST_MODEL_SHARE = 1e-4  # of the predictive uncertainty
STRAIGHTNESS = 3.0  # 1 is a random walk
POOLING_LOSS = 0.01  # of NLL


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


_IN_OWN_LOOP = {
    "Raise swag.lr, or swag.every": "Raise the learning rate, or collect less often",
    "Raise swag.start_epoch and train.epochs": "Train for longer before you collect",
    "raise swag.start_epoch, or lower swag.lr": "fork later, or lower the learning rate",
    "`predict --method swag`": "The method `swag`",
    ", which baselines.methods=[sgd] adds": "",
    "evaluate.": "",
}


def without_config_keys(warning: str) -> str:
    """The same advice for someone who trains without a config."""
    for keys, words in _IN_OWN_LOOP.items():
        warning = warning.replace(keys, words)
    return warning
