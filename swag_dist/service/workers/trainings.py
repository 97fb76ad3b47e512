"""A job's trainings: its chains, and then the extra ones that its methods need, side by side."""

import gc
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from swag_dist.core.distributed.mesh import COLLECTIVE_TIMEOUT, Axis, Mesh
from swag_dist.core.distributed.threaded_ranks import ThreadAxis, in_turn
from swag_dist.core.store.checkpoint import is_finished
from swag_dist.core.store.documents import write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import DivergedError, LostWorkerError, is_out_of_memory
from swag_dist.inference.methods.base import WITHOUT_COLLECTING, Training
from swag_dist.inference.methods.registry import trainings_for
from swag_dist.plugins import MODELS
from swag_dist.service.workers.build_trainer import build_trainer
from swag_dist.training.config.load import change
from swag_dist.training.config.schedule import shared_epochs
from swag_dist.training.config.schema import Config
from swag_dist.training.data.module import DataModule
from swag_dist.training.data_parallel import StackedChains
from swag_dist.training.reporter import Reporter
from swag_dist.training.tasks.base import Task
from swag_dist.training.trainer import Hook, Trainer

_STACKED_WEIGHTS = 2_000_000  # beyond which a step's time goes to arithmetic


class _TakeTurns(Hook):
    """Keeps a process's chains in step, so that the first one's progress is that of all."""

    def __init__(self, chains: ThreadAxis) -> None:
        self._chains = chains

    def after_step(self, trainer: Trainer) -> None:
        self._chains.meet(None)


def _can_be_stacked(config: Config, model: nn.Module) -> bool:
    """Only our own small networks and tasks are known to work under `vmap`."""
    train, weights = config.train, sum(parameter.numel() for parameter in model.parameters())
    is_ours = (
        config.model.name in MODELS
        and MODELS[config.model.name].runs_under_vmap
        and config.model.tune == "head"
        and ":" not in (config.task.name or "")
    )
    is_plain = train.accumulate == 1 and not (train.compile or train.activation_checkpointing)
    return (
        config.folds
        and is_ours
        and is_plain
        and train.precision == "fp32"
        and weights <= _STACKED_WEIGHTS
    )


def train_chains(
    data: DataModule, task: Task, run: RunFolder, reporter: Reporter, **options: Any
) -> bool:
    """Train the run's chains, and return whether they have finished.

    Call on every rank. `options` go to `build_trainer`.
    """
    config, world = data.config, Mesh.create().world

    def train_one(chains: ThreadAxis) -> bool:
        # Each thread has a current GPU of its own.
        with torch.cuda.device(data.device) if data.device.type == "cuda" else nullcontext():
            mesh, chain_reporter = (
                Mesh(chains, Axis(), chains),
                Reporter() if chains.turn else reporter,
            )
            trainer = build_trainer(
                config, data, task, mesh, run, chain_reporter, profiles=not chains.turn, **options
            )
            if _can_be_stacked(config, trainer.model):
                trainer.parallel = StackedChains(
                    trainer.model, trainer.loss, config.train, chains.meet
                )
            else:
                trainer.hooks = [*trainer.hooks, _TakeTurns(chains)]
            return trainer.run()

    if world.size % config.swag.chains == 0:
        return build_trainer(
            config, data, task, Mesh.create(config.swag.chains), run, reporter, **options
        ).run()
    used = world
    if world.size > config.swag.chains:  # the others wait
        group = dist.new_group(world.members[: config.swag.chains], COLLECTIVE_TIMEOUT)
        used = Axis(group, world.rank, config.swag.chains)
    finished = world.rank < used.size and in_turn(config.swag.chains, train_one, used)
    return world.all_gather_object(finished)[0]


def branch_epoch(config: Config, epoch_steps: int, training: Training) -> int:
    """Up to which epoch this training is the run's own burn-in, step for step."""
    schedule_keys = {"train.schedule", "train.epochs", "train.lr", *WITHOUT_COLLECTING}
    if training.collects or config.folds or training.changes.keys() - schedule_keys:
        return 0
    return min(config.start_epoch, shared_epochs(config, training.config(config), epoch_steps))


def _branch_epoch(data: DataModule, training: Training) -> int:
    return branch_epoch(data.config, data.sizes["train"] // data.config.train.batch_size, training)


def branches_for(data: DataModule, run: RunFolder) -> dict[int, Location]:
    """The epochs of the run's training from which baselines will go on, and where to keep them."""
    epochs = {_branch_epoch(data, training) for training in trainings_for(data.config)}
    return {epoch: run.branches / str(epoch) for epoch in epochs - {0}}


def train_baselines(
    data: DataModule, task: Task, run: RunFolder, world: Axis, reporter: Reporter
) -> None:
    """Run the extra trainings that the methods need. Call on every rank.

    A training that diverges or runs out of memory is recorded as failed.
    """
    trainings = {training.name: training for training in trainings_for(data.config)}
    due = world.first(lambda: [name for name in trainings if _is_due(trainings[name], run)])
    while (
        due and data.config.folds
    ):  # a baseline has the same chains, for its own held-out predictions
        training = trainings[due.pop(0)]
        baseline_data = data.with_config(training.config(data.config))
        try:
            options = {"stage": f"baseline {training.name}", "collects": training.collects}
            train_chains(baseline_data, task, training.folder(run), reporter, **options)
        except Exception as error:
            _record_failure(error, training, run, has_peers=world.size > 1)
    while due:
        groups = max(count for count in range(1, len(due) + 1) if world.size % count == 0)
        groups = (
            1 if data.config.scaling.sharding == "fsdp" else groups
        )  # it needs all their memory
        mesh = Mesh.create(groups)
        training = trainings[due[mesh.chain]]
        config = training.config(data.config)
        if data.device.type == "cuda" and config.train.accumulate != "auto":
            # Fewer GPUs share the batch, but have no more memory.
            more = max(1, groups // data.config.swag.chains)
            config = change(config, {"train.accumulate": config.train.accumulate * more})
        try:
            build_trainer(
                config,
                data,
                task,
                Mesh.single(mesh.replicas),
                run.baseline(training.name, training.changes),
                reporter,
                stage="baseline " + ", ".join(due[:groups]),
                collects=training.collects,
                burn_in=branches_for(data, run).get(_branch_epoch(data, training)),
            ).run()
        except Exception as error:
            _record_failure(error, training, run, has_peers=mesh.replicas.size > 1)
        gc.collect()  # FSDP2's hooks keep a model alive in cycles
        world.all_gather_object(None)  # every group has finished
        due = due[groups:]
    world.first(run.branches.delete)


def _record_failure(
    error: Exception, training: Training, run: RunFolder, *, has_peers: bool
) -> None:
    """Note that a baseline diverged or ran out of memory. Any other error is raised again."""
    if not isinstance(error, DivergedError) and not is_out_of_memory(error):
        raise error
    write_json(run.pending.failure(training.name), {"message": f"Its training failed: {error}"})
    if is_out_of_memory(error) and has_peers:
        # They may be waiting in a collective, so all must start again.
        raise LostWorkerError(f"The baseline {training.name} ran out of memory.") from error


def _is_due(training: Training, run: RunFolder) -> bool:
    run.claim_baseline(training.name, training.changes)
    finished = is_finished(run.baseline(training.name, training.changes).checkpoints)
    return not finished and not run.pending.failure(training.name).exists()
