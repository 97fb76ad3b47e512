"""The loss of a training step."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from swag_dist.errors import UsageError
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.module import DataModule
from swag_dist.training.data_parallel import Loss
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.members import separate_members
from swag_dist.training.tasks.outputs import auxiliary_losses, refuse_probabilities


def _checked(loss: Any, task: Task) -> Tensor | Mapping[str, Tensor]:
    terms = list(loss.values()) if isinstance(loss, Mapping) else [loss]
    if not terms or not all(isinstance(term, Tensor) and term.ndim == 0 for term in terms):
        raise UsageError(
            f"The loss of {type(task).__name__} should be the batch's mean as a scalar tensor, or a dict of such terms."
        )
    return cast(Tensor | Mapping[str, Tensor], loss)


def task_loss(task: Task, data: DataModule) -> Loss:
    """The task's own loss, and any that the model returns. The forward pass is in the training precision."""
    takes_logits = task.takes_logits
    # A user's own `forward` expects one row for each example, so members then train as their mixture.
    separating = separate_members if type(task).forward is Task.forward else nullcontext

    def loss(model: nn.Module, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        dtype = data.autocast_dtype
        precision = torch.autocast(data.device.type, dtype) if dtype else nullcontext()
        task.training = True
        try:
            with precision, auxiliary_losses() as others, separating() as members:
                output = task.forward(model, batch)
            if members:
                batch = {
                    name: rows.repeat_interleave(members[0], 0) for name, rows in batch.items()
                }
            if takes_logits:
                refuse_probabilities(output)
            with (
                precision if task.spec.has_own_loss else nullcontext()
            ):  # as in the user's own loop
                found = _checked(task.loss(output, batch), task)
        finally:
            task.training = False
        if isinstance(found, Tensor):
            return sum(others, found)
        return {**found, "auxiliary": sum(others[1:], others[0])} if others else found

    return loss
