"""The learning rate and the collections as functions of the step, and whether a plan can be made longer."""

import bisect
import math
from dataclasses import dataclass
from functools import cached_property

from swag_dist.errors import UsageError
from swag_dist.training.config.schema import Config

_ANNEALED_TO = 0.01  # of the first rate, as in the paper's SGD baseline
LENGTH = ("train.epochs", "swag.start_epoch")
# Any number would do, as a rate depends on the share of the training that is done.
_EPOCH_STEPS = 20
# With `train.stop_early`, a window ends this many times as late as the one before it.
_OVERTIME = (1.4, 2, 2.8, 4)  # and these multiples of `train.epochs` end those of a quick improver
_WINDOW_GROWTH, _LEAST_WINDOW_STEPS, _WINDOW_COLLECTIONS = 1.4, 10, 20


@dataclass(frozen=True)
class Schedule:
    """A config's plan in steps, given how many an epoch has."""

    config: Config
    epoch_steps: int

    @classmethod
    def of(cls, config: Config, examples: int) -> "Schedule":
        """Plan a training on so many examples. An epoch leaves out its last, short batch, which would add noise of
        its own.
        """
        if examples < config.train.batch_size:
            raise UsageError(
                f"train.batch_size is {config.train.batch_size}, "
                f"but there are only {examples} training examples."
            )
        schedule = cls(config, examples // config.train.batch_size)
        if schedule.collections < 2:
            raise UsageError(
                f"A posterior needs at least 2 collections, but the {schedule.steps - schedule.burn_in} "
                f"steps after swag.start_epoch give {schedule.collections} at this swag.every."
            )
        return schedule

    @cached_property
    def steps(self) -> int:
        return self.config.train.epochs * self.epoch_steps

    @cached_property
    def burn_in(self) -> int:
        return self.config.start_epoch * self.epoch_steps

    @cached_property
    def interval(self) -> int:
        """The steps between collections."""
        swag = self.config.swag
        return max(1, int(swag.every * (self.epoch_steps if swag.unit == "epoch" else 1)))

    @property
    def collections(self) -> int:
        """The number of iterates that the posterior gets. With `stop_early` that is the most that it can get."""
        if self.config.train.stop_early:
            return min(self.steps, 2 * max(_WINDOW_COLLECTIONS, self.config.swag.max_rank))
        return (self.steps - self.burn_in) // self.interval

    @cached_property
    def windows(self) -> list[int]:
        """With `stop_early`, the steps at which one window of iterates ends and the next begins."""
        least, epochs, ends = (
            math.ceil(_LEAST_WINDOW_STEPS / self.epoch_steps),
            self.config.train.epochs,
            [0],
        )
        while (
            end := max(ends[-1] + least, math.ceil(_WINDOW_GROWTH * ends[-1]))
        ) + least <= epochs:
            ends.append(end)
        later = sorted({max(epochs + least, math.ceil(share * epochs)) for share in _OVERTIME})
        return [end * self.epoch_steps for end in (*ends, epochs, *later)]

    def _collected_with(self, done: int) -> range:
        """The steps that are collected in the same window, from the last."""
        index = bisect.bisect_left(self.windows, done)
        start, end = self.windows[index - 1 : index + 1]
        wanted = max(_WINDOW_COLLECTIONS, self.config.swag.max_rank)
        return range(end, start, -max(1, (end - start) // wanted))

    def starts_anew(self, done: int) -> bool:
        """Whether the collection after `done` steps is the first of a window."""
        return self.config.train.stop_early and done == self._collected_with(done)[-1]

    def collects(self, done: int) -> bool:
        """Whether the weights after `done` steps are collected."""
        if self.config.train.stop_early:
            return done in self._collected_with(done)
        return done > self.burn_in and (done - self.burn_in) % self.interval == 0

    def learning_rate(self, step: int) -> float:
        """The learning rate of the step with this index, counted from 0. It is NaN where a user's scheduler decides."""
        train = self.config.train
        if train.has_own_schedule and step < self.burn_in:
            return math.nan
        first, last = train.lr, self.config.swag_lr
        if train.schedule == "annealed":
            last, progress_to_last = first * _ANNEALED_TO, _ramp(step / self.steps)
        elif step >= self.burn_in:
            within = (step - self.burn_in) % self.interval + 1
            progress_to_last = within / self.interval if train.schedule == "cyclical" else 1
        elif train.schedule == "cosine":
            progress_to_last = (1 - math.cos(math.pi * step / self.burn_in)) / 2
        else:
            progress_to_last = 0 if train.schedule == "constant" else _ramp(step / self.burn_in)
        warmup_factor = min(1, (step + 1) / max(1, train.warmup_epochs * self.epoch_steps))
        return warmup_factor * (
            last if progress_to_last == 1 else first + (last - first) * progress_to_last
        )


def _ramp(progress: float) -> float:
    """The paper's shape: flat until half way, then linear until 90%."""
    return min(1, max(0, (progress - 0.5) / 0.4))


def shared_epochs(first: Config, second: Config, epoch_steps: int = _EPOCH_STEPS) -> int:
    """For how many whole epochs from the start the two have the same learning rates."""
    ours, theirs = Schedule(first, epoch_steps), Schedule(second, epoch_steps)
    steps = min(ours.steps, theirs.steps)
    differing = (
        step for step in range(steps) if ours.learning_rate(step) != theirs.learning_rate(step)
    )
    return next(differing, steps) // epoch_steps


def why_not_longer(stored: Config, done: int, longer: Config) -> str | None:
    """Why `longer` can't go on from `done` epochs of `stored`. None if it can."""
    start, new_start = stored.start_epoch, longer.start_epoch
    if (stored.train.epochs, start) == (longer.train.epochs, new_start):
        return None
    if stored.train.stop_early:
        return "It has chosen when to stop, so it can't be made longer."
    if longer.train.epochs < done:
        return f"It has trained for longer already: train.epochs must be at least {done}."
    possible = start if start < longer.train.epochs else done
    keep = f"With swag.start_epoch={possible} it can go on."
    if stored.train.schedule == "annealed":
        return "An annealed schedule depends on the number of epochs, so it can't be continued."
    if new_start == start:
        return None
    if new_start < done:
        return f"Collecting would start after epoch {new_start}, which is past, instead of {start}. {keep}"
    if stored.swag.parameters or (stored.swag.chains > 1 and not stored.independent):
        return f"Its burn-in has ended by freezing weights or forking chains, which can't be undone. {keep}"
    if shared_epochs(stored, longer) < done:
        return f"A later start would have changed the learning rates so far. {keep}"
    return None
