"""Times a few short epochs of a job's own training, for the pace of its steps and checkpoints."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.store.run import RunFolder
from swag_dist.service.workers.trainings import train_chains
from swag_dist.training.config.load import change
from swag_dist.training.config.schema import Config
from swag_dist.training.data.module import DataModule
from swag_dist.training.reporter import Reporter
from swag_dist.training.tasks.base import Task
from swag_dist.training.trainer import Hook, Trainer


@dataclass(frozen=True)
class Pace:
    """The seconds of a step, of which some wait for data, and those between two epochs, for a checkpoint above all."""

    step: float
    waiting: float
    between_epochs: float

    def epoch(self, steps: int) -> float:
        return steps * self.step + self.between_epochs


class StepClock(Hook):
    """Notes when each epoch's first and last steps end, and the GPU's peak memory.

    At the last step it fills the deviation columns, so that the draws of a short training cost what the job's will.
    """

    def __init__(self, aggregator: ShardedMomentAggregator) -> None:
        self._aggregator = aggregator
        self.marks: list[
            tuple[float, float]
        ] = []  # the time, and the epoch's wait for data until then
        self.gpu_bytes, self.epoch_steps = 0, 0

    def after_step(self, trainer: Trainer) -> None:
        self.epoch_steps, device = trainer.schedule.epoch_steps, trainer.loss_sum.device
        for is_due in (
            (trainer.step - 1) % self.epoch_steps == 0,
            trainer.step % self.epoch_steps == 0,
        ):
            if is_due and device.type == "cuda":
                torch.cuda.synchronize(device)
                self.gpu_bytes = max(self.gpu_bytes, torch.cuda.max_memory_reserved(device))
            if is_due:
                self.marks.append((time.perf_counter(), trainer.timing.data_seconds))
        while (
            trainer.step == trainer.steps
            and self._aggregator.moments.count < self._aggregator.moments.max_rank
        ):
            self._aggregator.collect()

    def pace(self, epochs: Sequence[int]) -> Pace:
        """Return the typical pace of these epochs, counted from 0. There must be two."""
        spans = [self.marks[2 * epoch : 2 * epoch + 2] for epoch in epochs]
        pause = statistics.median_low(
            after[0][0] - before[1][0] for before, after in pairwise(spans)
        )
        if self.epoch_steps == 1:  # a step can't be told from a checkpoint
            return Pace(pause, 0, 0)
        seconds, waited = (
            sum(last[kind] - first[kind] for first, last in spans) for kind in (0, 1)
        )
        steps = (self.epoch_steps - 1) * len(spans)
        return Pace(seconds / steps, waited / steps, max(0, pause - seconds / steps))


def shortened(config: Config, epochs: int, epoch_steps: int, real_steps: int) -> Config:
    """Return the config for so few epochs, of which half are the burn-in if it has one.

    An epoch has the collections of a real one, unless these are counted in steps. Validation is timed apart, so
    it comes only at the end, for its memory.
    """
    interval = config.swag.every * (1 if config.swag.unit == "step" else real_steps)
    # The learning rate must rise no faster than in the job, or the rehearsal alone could diverge.
    train = config.train
    warmup = config.start_epoch if train.has_own_schedule else train.warmup_epochs
    return change(
        config,
        {
            "train.schedule": "constant" if train.has_own_schedule else train.schedule,
            "train.warmup_epochs": warmup * real_steps / epoch_steps,
            "train.epochs": epochs,
            "train.stop_early": False,
            "train.validate_every": epochs if train.validate_every else 0,
            "swag.start_epoch": epochs // 2 if config.start_epoch else 0,
            "swag.unit": "step",
            "swag.every": max(1, min(epoch_steps, math.floor(interval))),
            "baselines.epochs": {},
            "tracking.profile_steps": 0,
        },
    )


def timed_training(data: DataModule, task: Task, run: RunFolder) -> StepClock | None:
    """Train, and return the clock of this rank's first chain, if it had any. Call on every rank."""
    clocks: list[StepClock] = []

    def clock(aggregator: ShardedMomentAggregator) -> Hook:
        clocks.append(StepClock(aggregator))
        return clocks[-1]

    train_chains(data, task, run, Reporter(), extra_hook=clock)
    return clocks[0] if clocks else None
