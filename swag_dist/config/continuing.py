"""Whether a run can go on for more epochs, and end as if it had been given them from the start."""

from swag_dist.config.schedule import Schedule
from swag_dist.config.schema import Config

LENGTH = ("train.epochs", "swag.start_epoch")
# Any number would do, as a rate depends on the share of the training that is done.
_EPOCH_STEPS = 20


def shared_epochs(first: Config, second: Config, epoch_steps: int = _EPOCH_STEPS) -> int:
    """For how many whole epochs from the start the two have the same learning rates."""
    ours, theirs = Schedule(first, epoch_steps), Schedule(second, epoch_steps)
    steps = min(ours.steps, theirs.steps)
    differing = (step for step in range(steps) if ours.rate(step) != theirs.rate(step))
    return next(differing, steps) // epoch_steps


def obstacle(stored: Config, done: int, longer: Config) -> str | None:
    """Why `longer` can't go on from `done` epochs of `stored`. None if it can."""
    start, new_start = stored.start_epoch, longer.start_epoch
    if (stored.train.epochs, start) == (longer.train.epochs, new_start):
        return None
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
