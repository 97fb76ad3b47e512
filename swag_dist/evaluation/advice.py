"""What to try next, from what a run has measured."""

from collections.abc import Mapping, Sequence

import numpy as np

from swag_dist.config.schema import Config

_LEAST_POINTS, _LEAST_ITERATES = 8, 10
_LEAST_CHANGE, _LEAST_SHARE, _STANDARD_ERRORS = 0.01, 0.03, 3.0  # for a change in NLL to count


def next_steps(
    config: Config, collections: Sequence[int], history: Sequence[Mapping[str, float]]
) -> list[str]:
    """`collections` are each chain's. Methods add advice on the settings that they have chosen."""
    return [*_fit(history), *_few_iterates(config, min(collections))]


def _fit(history: Sequence[Mapping[str, float]]) -> list[str]:
    """Compares the quarters of the training, since single epochs at a high rate are noisy."""
    rows = [row for row in history if "validation_nll" in row]
    if len(rows) < _LEAST_POINTS:
        return []
    quarters = np.array_split(
        [[row["epoch"], row["validation_nll"], row["train_loss"]] for row in rows], 4
    )
    epochs, nll, loss = np.array([own.mean(0) for own in quarters]).T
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


def _few_iterates(config: Config, count: int) -> list[str]:
    if count >= _LEAST_ITERATES:
        return []
    how = (
        "Collect more often, or for longer."
        if config.own_loop
        else "Lower swag.every, which adds little to a training."
    )
    return [f"The posterior rests on only {count} iterates, where about 20 are usual. {how}"]
