"""What looks wrong with a posterior or its training, and what to try next."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from swag_dist.core.store.checkpoint import Window, best_window

COLLAPSED_SHARE = 0.5
LEAST_MODEL_SHARE = 1e-4  # of the predictive uncertainty
STRAIGHTNESS = 3.0  # 1 is a random walk
POOLING_LOSS = 0.01  # of NLL
_LEAST_POINTS, _LEAST_ITERATES = 8, 10
_LEAST_CHANGE, _LEAST_SHARE, _STANDARD_ERRORS = 0.01, 0.03, 3.0  # for a change in NLL to count


class Remedies(NamedTuple):
    """What to do about each finding, in the terms of the way that the user trains."""

    collapse: str
    drift: str
    distant_chains: str
    few_iterates: str
    no_annealing: str


IN_A_JOB = Remedies(
    "Raise swag.lr, or swag.every.",
    "Raise swag.start_epoch and train.epochs.",
    "Use multiswag, or raise swag.start_epoch, or lower swag.lr.",
    "Lower swag.every, which adds little to a training.",
    ", which baselines.methods=[sgd] adds",
)
IN_OWN_LOOP = Remedies(
    "Raise the learning rate, or collect less often.",
    "Train for longer before you collect.",
    "Use multiswag, or fork later, or lower the learning rate.",
    "Collect more often, or for longer.",
    "",
)


def warnings_from(figures: Mapping[str, Any], remedies: Remedies) -> list[str]:
    """Turn a posterior's diagnostics into warnings, each with its remedy."""
    found = []
    if figures["collapsed_share"] > COLLAPSED_SHARE:
        found.append(
            f"The posterior has collapsed: {figures['collapsed_share']:.0%} of the weights barely "
            f"moved between collections. {remedies.collapse}"
        )
    elif figures.get("model_uncertainty_share", 1) < LEAST_MODEL_SHARE:
        found.append(
            "The posterior has collapsed: its draws all predict the same, so SWAG adds nothing "
            f"to SWA. {remedies.collapse}"
        )
    if figures.get("straightness", 0) > STRAIGHTNESS:
        found.append(
            f"The weights were still drifting one way while they were collected (straightness "
            f"{figures['straightness']:.1f}, where a random walk has 1), so the posterior describes "
            f"a path, not a basin. {remedies.drift}"
        )
    if figures.get("pooled_swa_nll", 0) > figures.get("chains_swa_nll", 0) + POOLING_LOSS:
        found.append(
            f"The pooled mean is worse than its chains (validation NLL {figures['pooled_swa_nll']:.3f} "
            f"against {figures['chains_swa_nll']:.3f}): they have moved too far apart. {remedies.distant_chains}"
        )
    return found


def training_advice(history: Sequence[Mapping[str, float]]) -> list[str]:
    """Say if the network overfits or underfits.

    It compares the quarters of the training, since single epochs at a high learning rate are noisy.
    """
    rows = [row for row in history if "validation_nll" in row]
    if len(rows) < _LEAST_POINTS:
        return []
    quarters = np.array_split(
        [[row["epoch"], row["validation_nll"], row["train_loss"]] for row in rows], 4
    )
    epochs, nll, loss = np.array([quarter.mean(0) for quarter in quarters]).T
    noise = np.diff([row["validation_nll"] for row in rows[len(rows) // 2 :]]).std()
    margin = max(
        _LEAST_CHANGE,
        _LEAST_SHARE * abs(nll[-1]),
        _STANDARD_ERRORS * noise / (len(rows) / 4) ** 0.5,
    )
    best = int(nll.argmin())
    if nll[-1] > nll[best] + margin and loss[-1] < loss[best]:
        return [
            f"The network overfits: its validation NLL rose from {nll[best]:.3f} around epoch "
            f"{epochs[best]:.0f} to {nll[-1]:.3f}, while the training loss fell. Try a higher "
            "train.weight_decay, augmentation, or fewer epochs."
        ]
    if nll[-1] < nll[-2] - margin and loss[-1] < loss[-2]:
        return [
            f"The network underfits: its validation NLL was still falling, from {nll[-2]:.3f} to "
            f"{nll[-1]:.3f} between the last two quarters of the training. Try more train.epochs, or a higher train.lr."
        ]
    return []


def iterates_advice(collections: Sequence[int], remedies: Remedies) -> list[str]:
    """Say if the posterior rests on too few iterates. `collections` are each chain's."""
    if (count := min(collections)) >= _LEAST_ITERATES:
        return []
    return [
        f"The posterior rests on only {count} iterates, where about 20 are usual. {remedies.few_iterates}"
    ]


def stopping_warnings(windows: Sequence[Window]) -> list[str]:
    """Say if no training did better than the initial weights."""
    if best_window(windows):
        return []
    return [
        "No training did better on held-out examples than none, so the run keeps its initial weights. For "
        "a table that is the base rate: the columns seem to say nothing of the target."
    ]
