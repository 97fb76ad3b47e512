"""The members of the table network."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from swag_dist.automl.tables.tablenet import TableNet
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.target_grid import fit_grid
from swag_dist.training.loss import task_loss
from swag_dist.training.tasks.classification import Classification
from swag_dist.training.tasks.distribution import Distribution
from swag_dist.training.tasks.members import separate_members

INPUTS = {"x": Field(dtype="float32", shape=[3])}
TASKS = [
    (Classification(Arrays(inputs=INPUTS, classes=["a", "b", "c"])), slice(3)),
    (Distribution(Arrays(inputs=INPUTS, grid=fit_grid(np.linspace(-1, 3, 50)))), slice(3, None)),
]


@pytest.mark.parametrize(("task", "probabilities"), TASKS)
def test_members_train_on_their_own_losses_and_predict_as_their_mixture(task, probabilities):
    torch.manual_seed(0)
    model = TableNet(task.spec, task.base_rate, task.mix_outputs, hidden=[8], members=4)
    torch.nn.init.normal_(model.head.weight)
    batch = {"x": torch.randn(5, 3), "y": torch.tensor([0, 1, 2, 0, 1])}
    with separate_members():
        each = model(batch["x"]).unflatten(0, (5, 4)).unbind(1)
    mixture = torch.stack([task.statistics(output) for output in each]).mean(0)
    found = task.statistics(model(batch["x"]))
    torch.testing.assert_close(
        found[:, probabilities], mixture[:, probabilities], atol=1e-6, rtol=0
    )
    loss = task_loss(task, SimpleNamespace(autocast_dtype=None))(model, batch)
    torch.testing.assert_close(loss, sum(task.loss(output, batch) for output in each) / 4)
