"""Lets held-out examples choose the window of iterates that the posterior keeps, and ends the training."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.store.checkpoint import Window, best_window
from swag_dist.inference.ensembles.splits import Scores
from swag_dist.inference.hooks.validation import HeldOut
from swag_dist.training.config.load import change
from swag_dist.training.config.schema import Config
from swag_dist.training.tasks.metrics import mean_of
from swag_dist.training.trainer import Hook, Trainer

# A window is judged at the best of these, since calibration will mend its overconfidence.
_TEMPERATURES = (0.8, 1.0, 1.3, 1.7, 2.5)
_PATIENCE = 2  # windows after the best one
_STILL_FALLING = 0.05  # of NLL from one window to the next, for which it trains past `train.epochs`
_LEAST_STEPS = 400  # for a network that is slow to start
_LEAST_STEPS_IF_WORSE = 150  # or so many, once the folds agree that it overfits
# The least time between other checkpoints than the best windows'. A small table's epoch takes less than one.
SAVING_SECONDS = 30


class EarlyStopping(Hook):
    """Marks the best window of iterates, and stops the training once later ones are worse.

    The initial weights compete as a window of their own. It goes between `Resume` and `SaveCheckpoints`.
    """

    def __init__(self, aggregator: ShardedMomentAggregator, held_out: HeldOut) -> None:
        self._aggregator, self._held_out = aggregator, held_out

    def before_training(self, trainer: Trainer) -> None:
        if trainer.windows:  # it has resumed
            return
        trainer.parallel.regroup(trainer.mesh.replicas)
        for _ in range(2):  # as a posterior needs two iterates
            self._aggregator.collect()
        self._end_window(trainer)

    def after_epoch(self, trainer: Trainer) -> None:
        if trainer.step in trainer.schedule.windows:
            self._end_window(trainer)

    def _end_window(self, trainer: Trainer) -> None:
        windows = trainer.windows
        windows.append(self._score(trainer))
        if trainer.history:
            trainer.history[-1]["window_nll"] = windows[-1]["nll"]
        since_best = len(windows) - 1 - best_window(windows)
        trainer.is_best = since_best == 0
        is_stuck = since_best >= _PATIENCE and trainer.step >= _LEAST_STEPS
        if is_stuck or (trainer.step >= _LEAST_STEPS_IF_WORSE and _is_worse(windows)):
            trainer.steps = trainer.step  # which ends the training
        elif trainer.step == trainer.steps and trainer.is_best and _is_falling(windows):
            later = [end for end in trainer.schedule.windows if end > trainer.step]
            trainer.steps = min(later, default=trainer.step)

    def _score(self, trainer: Trainer) -> Window:
        task = self._held_out.task

        def add(scores: Scores, averaged: Tensor, targets: Tensor) -> None:
            losses = [
                task.nll(task.temper(averaged, temperature), targets)
                for temperature in _TEMPERATURES
            ]
            scores.add(averaged, None, nll=torch.stack(losses, 1))

        trainer.parallel.share_buffers()
        with self._held_out.at_mean(trainer, self._aggregator):
            scores = self._held_out.scores(trainer, add)
        by_temperature = scores and [
            mean_of(column, scores.weights) for column in scores.columns["nll"].T
        ]
        ranks = trainer.mesh.world.all_gather_object(by_temperature)[:: trainer.mesh.replicas.size]
        scored = [chain for chain in ranks if chain]  # (chains, temperatures)
        losses = np.nan_to_num(scored, nan=1e30, posinf=1e30)
        by_chain = losses[:, losses.mean(0).argmin()]
        return {
            "epoch": len(trainer.history),
            "nll": float(by_chain.mean()),
            "by_chain": by_chain.tolist(),
        }


def _is_worse(windows: Sequence[Window]) -> bool:
    """Whether the last window is worse than the best by more than a standard error over the folds."""
    rises = np.subtract(windows[-1]["by_chain"], windows[best_window(windows)]["by_chain"])
    return len(rises) > 2 and bool(rises.mean() > rises.std(ddof=1) / np.sqrt(len(rises)))


def _is_falling(windows: Sequence[Window]) -> bool:
    return windows[-2]["nll"] - windows[-1]["nll"] >= _STILL_FALLING


def as_trained(config: Config, windows: Sequence[Window]) -> Config:
    """Return the config with the epochs that early stopping has chosen, for the baselines."""
    if not windows:
        return config
    index = max(1, best_window(windows))
    epochs, start = windows[index]["epoch"], windows[index - 1]["epoch"]
    every = {"swag.every": (epochs - start) / 20, "swag.unit": "epoch"}
    return change(
        config,
        {"train.stop_early": False, "train.epochs": epochs, "swag.start_epoch": start} | every,
    )


def optimism(windows: Sequence[Window]) -> float:
    """By how much choosing the best window flatters its NLL: what it costs to let the other folds choose."""
    losses = np.array([window["by_chain"] for window in windows])  # (windows, folds)
    if len(windows) < 2 or losses.shape[1] < 2:
        return 0.0
    chosen = (losses.sum(1, keepdims=True) - losses).argmin(0)
    return max(0.0, float(losses[chosen, range(len(chosen))].mean() - losses.mean(1).min()))


def kept_epochs(windows: Sequence[Window]) -> tuple[int, int] | None:
    """Return the first and the last epoch of the best window. Both are 0 for the initial weights."""
    if not windows:
        return None
    index = best_window(windows)
    return windows[index - 1]["epoch"] + 1 if index else 0, windows[index]["epoch"]
