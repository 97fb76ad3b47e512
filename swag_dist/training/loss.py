"""The loss of a training step."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from swag_dist.training.data.batch import Batch
from swag_dist.training.data.module import DataModule
from swag_dist.training.data_parallel import Loss
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.outputs import auxiliary_losses, refuse_probabilities


def task_loss(task: Task, data: DataModule) -> Loss:
    """The task's own loss, and any that the model returns. The forward pass is in the training precision."""
    takes_logits = task.takes_logits

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        dtype = data.autocast_dtype
        precision = torch.autocast(data.device.type, dtype) if dtype else nullcontext()
        with precision, auxiliary_losses() as others:  # which `call_model` fills
            output = task.forward(model, batch)
        if takes_logits:
            refuse_probabilities(output)
        return sum(others, task.loss(output, batch))

    return loss
