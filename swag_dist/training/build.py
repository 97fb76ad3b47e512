"""Puts a `Trainer` together from a config."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from swag_dist.config.schedule import Schedule
from swag_dist.config.schema import Config, TrainConfig
from swag_dist.data.batch import Batch
from swag_dist.data.index import Dataset, fingerprint
from swag_dist.data.run_data import RunData
from swag_dist.distributed.aggregator import ShardedMomentAggregator
from swag_dist.distributed.mesh import Axis, Mesh
from swag_dist.models.build import initial_seed, place_model
from swag_dist.models.heads import FineTuned
from swag_dist.models.sharding import Sharding, checkpoint_activations
from swag_dist.posterior.state import load_tensors, model_state
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.tasks.base import Task
from swag_dist.tasks.outputs import auxiliary_losses, refuse_probabilities
from swag_dist.tasks.registry import build_task
from swag_dist.training.checkpoints import Checkpointer
from swag_dist.training.data_parallel import Loss, channels_last
from swag_dist.training.hooks import (
    Collect,
    HeldOut,
    NameUntrained,
    ReportProgress,
    ReportSpeed,
    Validate,
)
from swag_dist.training.optimizers import build_optimizer
from swag_dist.training.reporter import Reporter
from swag_dist.training.resuming import Checkpoint, ExportBurnIn, ImportBurnIn
from swag_dist.training.stopping import CheckpointAndStop
from swag_dist.training.trainer import Hook, Trainer

_HEAD_BATCH, _HEAD_EPOCHS, _HEAD_RATE = 64, 15, 1e-3
_LEAST_HEAD_STEPS, _MOST_HEAD_STEPS = 200, 3000


def task_loss(task: Task, data: RunData) -> Loss:
    """The task's own loss, and any that the model returns. The forward pass is in the training precision."""
    takes_logits = task.takes_logits

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        dtype = data.autocast_dtype
        precision = torch.autocast(data.device.type, dtype) if dtype else nullcontext()
        with precision, auxiliary_losses() as others:
            output = task.forward(model, batch)
        if takes_logits:
            refuse_probabilities(output)
        return sum(others, task.loss(output, batch))

    return loss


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
        epochs=epochs, batch_size=size, optimizer="adamw", lr=_HEAD_RATE, schedule="annealed"
    )
    data = RunData(config := config.model_copy(update={"train": train}), features, device)
    task = build_task(config.task, features.spec)
    head = place_model(config.model, task, seed, device)
    optimizer, schedule = build_optimizer(head, train, examples), Schedule(config, examples // size)
    Trainer(
        head,
        optimizer,
        data.loader("train").epoch,
        task_loss(task, data),
        schedule,
        Mesh.single(Axis()),
    ).run()
    return model_state(head)


def build_trainer(
    config: Config,
    data: RunData,
    task: Task,
    mesh: Mesh,
    run: RunFolder,
    reporter: Reporter,
    *,
    stage: str = "training",
    collects: bool = True,
    burn_in: Location | None = None,
    branches: Mapping[int, Location] | None = None,
) -> Trainer:
    """Call on every rank of the mesh.

    Without `collects` it trains a plain network. `burn_in` is a folder through which trainings
    with the same burn-in share it. `branches` says where to leave the checkpoints of some epochs of the
    burn-in, for other trainings to start from.
    """
    schedule, swag = Schedule.of(config, data.dataset.epoch_examples), config.swag
    whole, data = data.dataset, data.of_chain(mesh.chain)
    loader, held_out = data.loader("train"), HeldOut(data, task)
    seed, sharding = initial_seed(config, mesh.chain), Sharding.of(config, mesh, trains=True)
    model = place_model(config.model, task, seed, data.device, sharding, pretrained=True)
    if isinstance(model, FineTuned) and not config.model.weights:
        assert whole.features and whole.backbone_folder
        model.encoder.load(whole.backbone_folder)
        load_tensors(
            model.head,
            _trained_head(config, whole.features.of_chain(mesh.chain), data.device, seed),
        )
    for parameter in model.parameters() if config.train.channels_last and not sharding else ():
        parameter.data = channels_last(parameter.data)
    if config.train.activation_checkpointing:
        checkpoint_activations(model, config.scaling.blocks)

    hooks: list[Hook] = [ReportSpeed(reporter, data.device)] if stage == "training" else []
    if stage == "training" and ":" in config.model.name:
        hooks.append(NameUntrained(reporter))
    aggregator = None
    if collects:
        aggregator = ShardedMomentAggregator(
            model,
            swag.max_rank,
            mesh=mesh,
            parameters=swag.parameters,
            independent=config.independent,
            offload=swag.offload,
        )
        hooks.append(Collect(aggregator))
    hooks.append(ReportProgress(reporter))
    if config.train.validate_every and "validation" in whole.splits:
        mean_from = aggregator if swag.validate_mean else None
        hooks.append(Validate(held_out, config.train.validate_every, mean_from))
    files = Checkpointer(run, mesh, data.device, aggregator, config.checkpoint, reporter)
    saving = files, fingerprint(whole), config.checkpoint.every_steps
    checkpoint = (
        CheckpointAndStop(*saving, held_out) if config.train.stop_early else Checkpoint(*saving)
    )
    hooks += [ImportBurnIn(files, burn_in), checkpoint] if burn_in else [checkpoint]
    if burn_in and collects:
        hooks.append(ExportBurnIn(files, burn_in, config.start_epoch))
    hooks += [ExportBurnIn(files, folder, epoch) for epoch, folder in (branches or {}).items()]

    optimizer = build_optimizer(model, config.train, loader.examples)
    loss = task_loss(task, data)
    return Trainer(model, optimizer, loader.epoch, loss, schedule, mesh, hooks, stage)
