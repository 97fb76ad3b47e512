"""Puts a `Trainer` together from a config."""

from collections.abc import Callable, Iterator, Mapping

import torch

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.inference.hooks.early_stopping import SAVING_SECONDS, EarlyStopping
from swag_dist.inference.hooks.validation import HeldOut, Validate
from swag_dist.plugins import START_FINE_TUNING, load
from swag_dist.training.accumulation import Accumulation
from swag_dist.training.checkpoints import Checkpointer
from swag_dist.training.config.load import user_modules_of
from swag_dist.training.config.schedule import Schedule
from swag_dist.training.config.schema import Config
from swag_dist.training.data.module import DataModule
from swag_dist.training.data_parallel import channels_last
from swag_dist.training.hooks import (
    Collect,
    NameUntrained,
    ReportProgress,
    SeedLangevinNoise,
)
from swag_dist.training.instruments import LogSteps, Profile, ReportSpeed
from swag_dist.training.loss import task_loss
from swag_dist.training.models.build import initial_seed, place_model
from swag_dist.training.models.sharding import Sharding, checkpoint_activations
from swag_dist.training.optimizers import SGLD, build_optimizer
from swag_dist.training.reporter import Reporter
from swag_dist.training.resuming import ExportBurnIn, ImportBurnIn, Resume, SaveCheckpoints
from swag_dist.training.seeding import seed_generators
from swag_dist.training.tasks.base import Task
from swag_dist.training.trainer import Hook, Trainer


def _instruments(
    config: Config, reporter: Reporter, device: torch.device, trace: Location | None
) -> Iterator[Hook]:
    """Yield the hooks that watch a run's own training, but not its baselines'."""
    yield ReportSpeed(reporter, device)
    if config.tracking.log_every:
        yield LogSteps(reporter, config.tracking.log_every)
    if config.tracking.profile_steps and trace:
        yield Profile(trace, config.tracking.profile_steps, device)
    if ":" in config.model.name:
        yield NameUntrained(reporter)


def build_trainer(
    config: Config,
    data: DataModule,
    task: Task,
    mesh: Mesh,
    run: RunFolder,
    reporter: Reporter,
    *,
    stage: str = "training",
    collects: bool = True,
    profiles: bool = True,
    burn_in: Location | None = None,
    branches: Mapping[int, Location] | None = None,
    extra_hook: Callable[[ShardedMomentAggregator], Hook] | None = None,
) -> Trainer:
    """Build the model, the optimizer and the hooks that a config asks for. Call on every rank of the mesh.

    Without `collects` it trains a plain network. `burn_in` is a folder through which trainings
    with the same burn-in share it. `branches` says where to leave the checkpoints of some epochs of the
    burn-in, for other trainings to start from. Of the chains in one process, only one `profiles`.
    `extra_hook` makes a hook that runs right after the collecting one.
    """
    schedule, swag = Schedule.of(config, data.epoch_examples), config.swag
    whole, data = data, data.of_chain(mesh.chain)
    held_out = HeldOut(data, task)
    seed, sharding = initial_seed(config, mesh.chain), Sharding.of(config, mesh, trains=True)
    model = place_model(config.model, task, seed, data.device, sharding, pretrained=True)
    if task.spec.backbone and not config.model.weights:
        load(START_FINE_TUNING)(model, config, whole.shards, mesh.chain, data.device)
    for parameter in model.parameters() if config.train.channels_last and not sharding else ():
        parameter.data = channels_last(parameter.data)
    if config.train.activation_checkpointing:
        checkpoint_activations(model, config.scaling.blocks)

    hooks: list[Hook] = []
    if stage == "training":
        trace = run.traces / f"rank-{mesh.world.rank}.json.gz" if profiles else None
        hooks += _instruments(config, reporter, data.device, trace)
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
        hooks += [Collect(aggregator), *([extra_hook(aggregator)] if extra_hook else [])]
    hooks.append(ReportProgress(reporter))
    if config.train.validate_every and "validation" in whole.sizes:
        mean_from = aggregator if swag.validate_mean else None
        hooks.append(Validate(held_out, config.train.validate_every, mean_from))
    files = Checkpointer(run, mesh, data.device, aggregator, config.checkpoint, reporter)
    if burn_in:
        hooks.append(ImportBurnIn(files, burn_in))
    hooks.append(Resume(files, whole.fingerprint))
    least_seconds = 0
    if config.train.stop_early and aggregator:
        hooks.append(EarlyStopping(aggregator, held_out))
        least_seconds = SAVING_SECONDS
    every_steps = config.checkpoint.every_steps
    hooks.append(SaveCheckpoints(files, whole.fingerprint, every_steps, least_seconds))
    if burn_in and collects:
        hooks.append(ExportBurnIn(files, burn_in, config.start_epoch))
    hooks += [ExportBurnIn(files, folder, epoch) for epoch, folder in (branches or {}).items()]

    optimizer = build_optimizer(model, config.train, data.sizes["train"])
    if isinstance(optimizer, SGLD):
        hooks.append(SeedLangevinNoise())
    # A training that collects nothing is ordinary training, so a user's scheduler gets all of it.
    scheduled = schedule.burn_in if collects else schedule.steps
    trainer = Trainer(
        model,
        optimizer,
        data.epoch,
        task_loss(task, data),
        schedule,
        mesh,
        config.train,
        config.run.seed,
        config.independent,
        hooks,
        stage,
        scheduler_steps=scheduled if config.train.has_own_schedule else 0,
    )
    accumulation = Accumulation(config.train, run.accumulation, reporter.warn)
    trainer.parallel.accumulation = data.accumulation = accumulation
    if user_modules_of(config):  # their code may draw from any generator
        trainer.parallel.seed_step = seed_generators
    return trainer
