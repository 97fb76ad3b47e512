"""Lets held-out examples choose the window of iterates that the posterior keeps, and ends the training."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swag_dist.core.store.checkpoint import Window, best_window
from swag_dist.inference.ensembles.splits import Scores
from swag_dist.inference.hooks.validation import HeldOut
from swag_dist.training.checkpoints import Checkpointer
from swag_dist.training.config.load import change
from swag_dist.training.config.schema import Config
from swag_dist.training.resuming import ResumeAndSave
from swag_dist.training.tasks.metrics import mean_of
from swag_dist.training.trainer import Trainer

# A window is judged at the best of these, since calibration will mend its overconfidence.
_TEMPERATURES = (0.8, 1.0, 1.3, 1.7, 2.5)
_PATIENCE = 2  # windows after the best one
_STILL_FALLING = 0.05  # of NLL from one window to the next, for which it trains past `train.epochs`
_LEAST_STEPS = 400  # for a network that is slow to start
# It also saves at each best window. A small table's epoch takes less time than a checkpoint.
_SAVING_SECONDS = 30


class CheckpointAndStop(ResumeAndSave):
    """Keeps the best window of iterates, and stops the training once later ones are worse.

    It takes the place of `ResumeAndSave`. The initial weights compete as a window of their own.
    """

    def __init__(
        self, files: Checkpointer, data_fingerprint: str, every_steps: int | None, held_out: HeldOut
    ) -> None:
        super().__init__(files, data_fingerprint, every_steps)
        assert files.aggregator is not None
        self._aggregator, self._held_out = files.aggregator, held_out

    def before_training(self, trainer: Trainer) -> None:
        super().before_training(trainer)
        if self._windows:
            trainer.steps = self.files.last["steps"]
            return
        trainer.parallel.regroup(trainer.mesh.replicas)
        for _ in range(2):  # as a posterior needs two iterates
            self._aggregator.collect()
        self._end_window(trainer)

    def after_epoch(self, trainer: Trainer) -> None:
        if trainer.step in trainer.schedule.windows:
            self._end_window(trainer)
        is_late = trainer.mesh.world.first(
            lambda: time.perf_counter() > self._clock + _SAVING_SECONDS
        )
        if is_late or (trainer.stop_requested and trainer.step < trainer.steps):
            self._save(trainer)
        trainer.stop_requested |= self.files.stop_requested

    def _end_window(self, trainer: Trainer) -> None:
        self._windows.append(window := self._score(trainer))
        if trainer.history:
            trainer.history[-1]["window_nll"] = window["nll"]
        since_best = len(self._windows) - 1 - best_window(self._windows)
        if since_best >= _PATIENCE and trainer.step >= _LEAST_STEPS:
            trainer.steps = trainer.step  # which ends the training
        elif trainer.step == trainer.steps and not since_best and self._is_falling():
            later = [end for end in trainer.schedule.windows if end > trainer.step]
            trainer.steps = min(later, default=trainer.step)
        if not since_best or trainer.step == trainer.steps:
            self._save(trainer, is_best=not since_best)

    def _is_falling(self) -> bool:
        return self._windows[-2]["nll"] - self._windows[-1]["nll"] >= _STILL_FALLING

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
