"""`LearningRates`: sets each parameter group's learning rate, from the schedule or from a user's scheduler."""

import warnings

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from swag_dist.errors import UsageError
from swag_dist.training.config.schedule import Schedule
from swag_dist.user_code import import_object, wrap_user_errors


def _build_scheduler(name: str, optimizer: Optimizer, steps: int) -> LRScheduler:
    with wrap_user_errors(f"The schedule {name}"):
        scheduler = import_object(name)(optimizer, steps)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError(
            f"{name} returns ReduceLROnPlateau, but a schedule is stepped after each batch, with no metric. "
            "To let validation data decide when to stop, set train.stop_early=true."
        )
    if not isinstance(scheduler, LRScheduler):
        raise UsageError(
            f"{name} should return a torch LRScheduler, not {type(scheduler).__name__}."
        )
    return scheduler


class LearningRates:
    """Gives the optimizer the learning rates of a step.

    A group that starts with another rate than `train.lr` keeps that ratio to the schedule's rate. A user's scheduler
    is in charge for the first `scheduler_steps`. It needs no checkpoint, as a resumed training steps it again.
    """

    def __init__(self, optimizer: Optimizer, schedule: Schedule, scheduler_steps: int = 0) -> None:
        self._optimizer, self._schedule, train = optimizer, schedule, schedule.config.train
        self._shares = [float(group["lr"]) / train.lr for group in optimizer.param_groups]
        self._name, self._scheduler_steps, self._stepped = train.schedule, scheduler_steps, 0
        self._scheduler = (
            _build_scheduler(self._name, optimizer, scheduler_steps) if scheduler_steps else None
        )

    def set(self, step: int) -> float:
        """Set the rates for the step with this index, and return that of a group with the whole of `train.lr`."""
        groups = self._optimizer.param_groups
        while self._scheduler and self._stepped < min(step, self._scheduler_steps - 1):
            with wrap_user_errors(f"The schedule {self._name}"), warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", ".*`optimizer.step\\(\\)`"
                )  # of their order, when resuming
                self._scheduler.step()
            self._stepped += 1
        if step < self._scheduler_steps:
            share = max(self._shares)
            return float(groups[self._shares.index(share)]["lr"]) / (share or 1)
        rate = self._schedule.learning_rate(step)
        for group, share in zip(groups, self._shares, strict=True):
            group["lr"] = share * rate
        return rate
