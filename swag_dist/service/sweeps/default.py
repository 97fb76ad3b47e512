"""The sweep for a config that names none. Nothing here imports torch.

It varies what decides whether SWAG helps: the rate while collecting, when collecting starts, and
one long chain against several short ones. All its recipes cost the epochs that the config does.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from swag_dist.training.config.load import change
from swag_dist.training.config.schema import Config

_LR_FACTORS = (0.5, 1, 2)  # of train.lr
_DECAY_FACTORS = (0.25, 1, 4)
_BURN_IN_SHARES = (0.3, 0.6)
_CHAINS, _LEAST_CHAIN_EPOCHS = (2, 3, 4), 4
_LEAST_COLLECTIONS = 20


def with_default_sweep(config: Config, chain_counts: Sequence[int] = ()) -> Config:
    """Return the config with a default search, unless it says what to try.

    By default its workers decide the `chain_counts`.
    """
    if config.sweep and (config.sweep.space or config.sweep.recipes):
        return config
    if config.train.stop_early or config.folds:  # which settle the start and the chains
        rates, decays = (
            [factor * value for factor in factors]
            for value, factors in (
                (config.train.lr, _LR_FACTORS),
                (config.train.weight_decay, _DECAY_FACTORS),
            )
        )
        space = {"train.lr": rates}
        if not config.train.has_own_optimizer:
            space["train.weight_decay"] = sorted(set(decays))
        return change(config, {"sweep.space": space})
    recipes = [
        _recipe(config, chains, share, factor)
        for chains, share, factor in itertools.product(
            chain_counts or _chain_counts(config), _BURN_IN_SHARES, _LR_FACTORS
        )
    ]
    # The config's own is among them, so that the winner is never worse on validation data.
    defaults = {
        "swag.chains": config.swag.chains,
        "train.epochs": config.train.epochs,
        "swag.start_epoch": config.start_epoch,
        "swag.lr": config.swag_lr,
        "swag.every": config.swag.every,
        "swag.unit": config.swag.unit,
        "train.schedule": config.train.schedule,
        "swag.mode": config.swag.mode if config.swag.chains > 1 else "independent",
    }
    return change(config, {"sweep.recipes": [defaults, *recipes]})


def _chain_counts(config: Config) -> list[int]:
    """One, and the fewest and the most that the workers and the epochs allow."""
    if config.scaling.sharding == "fsdp":  # a chain needs the memory of all workers
        return [1]
    workers, epochs = config.scaling.workers, config.epochs_in_all
    possible = [
        chains
        for chains in _CHAINS
        if (workers == 1 or workers % chains == 0) and epochs // chains >= _LEAST_CHAIN_EPOCHS
    ]
    return sorted({1, *possible[:1], *possible[-1:]})


def _recipe(config: Config, chains: int, burn_in_share: float, factor: float) -> dict[str, Any]:
    epochs = config.epochs_in_all // chains
    start = int(burn_in_share * epochs)
    every = (epochs - start) / max(_LEAST_COLLECTIONS, config.swag.max_rank)
    if config.swag.unit == "epoch":
        every = min(every, config.swag.every)
    return {
        "swag.chains": chains,
        "train.epochs": epochs,
        "swag.start_epoch": start,
        "swag.lr": factor * config.train.lr,
        "swag.every": math.floor(every * 1e4) / 1e4,
        "swag.unit": "epoch",
        "train.schedule": "constant",  # so that all rates go on from the same burn-in
        "swag.mode": "independent",
    }
