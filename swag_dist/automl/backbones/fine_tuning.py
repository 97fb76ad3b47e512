"""Gives a model that will be fine-tuned its pretrained backbone, and a head that has been trained."""

from collections.abc import Mapping

import torch
from torch import Tensor

from swag_dist.automl.backbones.heads import FineTuned
from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.posterior.state import load_tensors, model_state
from swag_dist.training.config.schedule import Schedule
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.train import TrainConfig
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.shard_module import ShardDataModule
from swag_dist.training.loss import task_loss
from swag_dist.training.models.build import initial_seed, place_model
from swag_dist.training.optimizers import build_optimizer
from swag_dist.training.tasks.registry import build_task
from swag_dist.training.trainer import Trainer

_HEAD_BATCH, _HEAD_EPOCHS, _HEAD_LR = 64, 15, 1e-3
_LEAST_HEAD_STEPS, _MOST_HEAD_STEPS = 200, 3000


def _trained_head(
    config: Config, features: Dataset, device: torch.device, seed: int
) -> Mapping[str, Tensor]:
    """On the frozen features, since a new head's gradients would spoil them (Kumar et al. 2022).

    Each rank trains the same one alone, which takes seconds.
    """
    examples = features.splits["train"].examples
    size = min(examples, _HEAD_BATCH)
    steps = min(_MOST_HEAD_STEPS, max(_LEAST_HEAD_STEPS, _HEAD_EPOCHS * examples / size))
    epochs = max(1, round(steps / (examples // size)))
    train = TrainConfig(
        epochs=epochs, batch_size=size, optimizer="adamw", lr=_HEAD_LR, schedule="annealed"
    )
    data = ShardDataModule(config := config.model_copy(update={"train": train}), features, device)
    task = build_task(config.task, features.spec)
    head = place_model(config.model, task, seed, device)
    optimizer, schedule = build_optimizer(head, train, examples), Schedule(config, examples // size)
    Trainer(
        head,
        optimizer,
        data.epoch,
        task_loss(task, data),
        schedule,
        Mesh.single(Axis()),
        train,
        config.run.seed,
    ).run()
    return model_state(head)


def start_fine_tuning(
    model: FineTuned, config: Config, dataset: Dataset, chain: int, device: torch.device
) -> None:
    """Load the backbone's weights into `model`, and train its head on that chain's frozen features."""
    assert dataset.features and dataset.backbone_folder
    model.encoder.load(dataset.backbone_folder)
    features, seed = dataset.features.of_chain(chain), initial_seed(config, chain)
    load_tensors(model.head, _trained_head(config, features, device, seed))
