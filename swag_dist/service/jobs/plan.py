"""Checks a job against its data, its model and the machine, before any worker starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from swag_dist.core.posterior.layout import Layout
from swag_dist.core.store.checkpoint import newest_first
from swag_dist.core.store.location import Location
from swag_dist.errors import UsageError
from swag_dist.inference.evaluation.coverage import validation_size_warning
from swag_dist.inference.methods.base import Method
from swag_dist.inference.methods.registry import methods_for
from swag_dist.service.jobs.preparation import check_preparation
from swag_dist.training.config.machine import memory_bytes, workers_for_gpus
from swag_dist.training.config.schedule import Schedule
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.base import is_import_path
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.config.sections.train import TrainConfig
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.corrupted import check_shift
from swag_dist.training.data.module import DataModule
from swag_dist.training.learning_rates import LearningRates
from swag_dist.training.models.build import build_skeleton
from swag_dist.training.models.pretrained import load_pretrained
from swag_dist.training.models.sharding import check_shardable, find_blocks, largest_gathered
from swag_dist.training.optimizers import build_optimizer
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.classification import Classification
from swag_dist.training.tasks.registry import build_task
from swag_dist.user_code import import_object

_BLOCK_COPIES = 8  # of a block's predictions, while they are tempered and reduced
_SCORE_BYTES = 128  # that evaluation keeps of an example


@dataclass(frozen=True)
class Plan:
    """A job that has passed its checks, with the sizes that its memory follows from."""

    config: Config
    data: DataModule
    task: Task
    schedule: Schedule
    weights: int  # d
    parameters: int
    outputs: int  # of the model, for one example
    trainable: int
    gathered: int  # the most weights that a worker has whole under FSDP2

    def shards(self, workers: int) -> int:
        """Into how many parts the model is cut while it trains."""
        is_sharded = self.config.scaling.sharding == "fsdp"
        return max(1, workers // self.config.swag.chains) if is_sharded else 1

    def _optimizer_values(self) -> int:
        train = self.config.train
        return self.trainable * (2 if train.is_adaptive else 1)

    def model_bytes(self, workers: int) -> int:
        """The weights, their gradients and the optimiser's state on one worker."""
        shards = self.shards(workers)
        chains = math.ceil(self.config.swag.chains / workers)
        model_bytes = (
            4 * chains * (self.parameters + self.trainable + self._optimizer_values()) // shards
        )
        return model_bytes + (2 * 4 * self.gathered if shards > 1 else 0)  # with their gradients

    @property
    def warnings(self) -> list[str]:
        """What the user should hear before the training starts."""
        validation = self.data.ordered("validation") if "validation" in self.data.sizes else None
        return [
            *self.data.warnings,
            *_ignored_settings(self.config.train),
            *validation_size_warning(self.config.evaluate, self.task, validation),
        ]

    def state_bytes(self, workers: int) -> int:
        """SWAG's state on one worker."""
        swag = self.config.swag
        return (swag.max_rank + 2) * self.weights * 4 * swag.chains // workers

    def stored_bytes(self) -> int:
        """The columns, and the moments, weights and optimiser of each kept checkpoint."""
        config = self.config
        columns = min(config.swag.max_rank + config.checkpoint.keep - 1, self.schedule.collections)
        state = 2 * self.weights + self.trainable + self._optimizer_values()
        each_chain = columns * self.weights + config.checkpoint.keep * state
        return 4 * (config.swag.chains * each_chain + self.parameters - self.trainable)

    def evaluation_bytes(self, workers: int = 1) -> int:
        """What evaluation holds on one worker: its budget, if the data fills it, and the scores."""
        settings, spec = self.config.evaluate, self.data.spec
        sizes = [size for name, size in self.data.sizes.items() if name != "train"]
        example_bytes = 8 * self.outputs + 4 * math.prod(spec.input_shape)
        blocks = min(settings.memory_mb * 2**20, _BLOCK_COPIES * sum(sizes) * example_bytes)
        # One batch is computed whole, however small the budget.
        batch = _BLOCK_COPIES * min(settings.batch_size, max(sizes)) * 8 * self.outputs
        if self.task.wide_bytes:  # its batches are cut to fit, down to one block of tokens
            batch = _BLOCK_COPIES * 4 * self.outputs
        model_and_draw = 4 * (self.parameters + 2 * self.weights)
        if self.config.scaling.sharding == "fsdp" and workers > 1:
            model_and_draw = 4 * ((self.parameters + self.weights) // workers + self.gathered)
        return int(max(blocks, batch)) + _SCORE_BYTES * sum(sizes) + model_and_draw

    def check_memory(
        self, workers: int, available: float, where: str, *, gpu: bool = False
    ) -> None:
        """Raise unless training and evaluation both fit. The model's activations come on top."""
        swag, state = self.config.swag, self.state_bytes(workers)
        if gpu and swag.offload:
            state = state * 2 // (swag.max_rank + 2)
        needed = state + self.model_bytes(workers)
        if needed > available:
            sharding = (
                ""
                if self.shards(workers) > 1
                else " scaling.sharding=fsdp shares out the model too."
            )
            raise UsageError(
                f"Each worker needs {needed / 1e9:,.1f} GB of memory, {state / 1e9:,.1f} GB of it for "
                f"SWAG's {swag.max_rank} + 2 copies of {self.weights:,} weights, but has "
                f"{available / 1e9:,.1f} GB {where}. Lower swag.max_rank, cover fewer weights with "
                f"swag.parameters, or use more workers{' or swag.offload' if gpu else ' on more nodes'}."
                + sharding
            )
        if (needed := self.evaluation_bytes(workers)) > available:
            raise UsageError(
                f"Evaluation needs {needed / 1e9:,.1f} GB of memory on each worker, "
                f"which has {available / 1e9:,.1f} GB {where}. Lower evaluate.memory_mb or "
                "evaluate.batch_size."
            )

    def check_host_memory(self, workers: int, available: float, where: str) -> None:
        """Raise unless the host has room for what a worker on a GPU keeps there."""
        config, swag = self.config, self.config.swag
        vector = self.state_bytes(workers) // (swag.max_rank + 2)
        columns = (swag.max_rank + 1) * vector if swag.offload else 0
        # A checkpoint is written from a copy: the moments, a new column, the weights, the optimiser.
        copy = 3 * vector + 4 * (self.trainable + self._optimizer_values()) // self.shards(workers)
        data = self.data.held_bytes
        needed = columns + data + (0 if config.checkpoint.background is False else copy)
        if needed > available:
            raise UsageError(
                f"Each worker needs {needed / 1e9:,.1f} GB of host memory, {columns / 1e9:,.1f} GB of "
                f"it for swag.offload and {data / 1e9:,.1f} GB for data, but has "
                f"{available / 1e9:,.1f} GB {where}. Lower swag.max_rank or data.memory_mb, or set "
                "checkpoint.background=false."
            )

    def check_this_machine(self, workers: int, local_workers: int, *, may_shrink: bool) -> bool:
        """Return whether the workers use GPUs. With `may_shrink`, fewer may be started."""
        device, gpus = self.config.scaling.device, torch.cuda.device_count()
        if device == "cpu" or (device == "auto" and not gpus):
            self.check_memory(workers, memory_bytes() / local_workers, "on this machine")
            return False
        if device == "cuda" and local_workers > gpus:
            raise UsageError(
                f"The job needs {local_workers} GPUs, one a worker, but this machine has {gpus}. "
                "Lower scaling.workers, or set scaling.device=auto."
            )
        if may_shrink:
            workers = local_workers = workers_for_gpus(workers, self.config.worker_multiple, gpus)
        share = torch.cuda.get_device_properties(0).total_memory / math.ceil(local_workers / gpus)
        self.check_memory(workers, share, "on its GPU", gpu=True)
        self.check_host_memory(workers, memory_bytes() / local_workers, "on this machine")
        return True

    def needed_files(self) -> Sequence[Location]:
        """One file from each place that workers read."""
        files = self.data.needed_files()
        return files + [Location.of(uri) for uri in [self.config.model.weights] if uri]


def check_classification_settings(settings: EvaluateConfig, task: Task) -> None:
    """Raise for settings that only a classification can have."""
    if settings.examples and not isinstance(task, Classification):
        raise UsageError(f"{settings.prefix}examples shows classes, so it needs a classification.")
    if settings.conformal not in ("auto", "marginal") and not isinstance(task, Classification):
        raise UsageError(
            f"{settings.prefix}conformal={settings.conformal} makes sets of classes, so it needs a "
            "classification. Conformal intervals already widen with each prediction's std."
        )


def _check_trainings(method: Method, config: Config, data: DataModule) -> None:
    for training in method.trainings():
        try:
            Schedule.of(training.config(config), data.epoch_examples)
        except UsageError as error:
            raise UsageError(
                f"The baseline {method.name} can't be trained, so check baselines.epochs. {error}"
            ) from None


def _ignored_settings(train: TrainConfig) -> list[str]:
    """Warn of the built-in optimizers' keys that are set beside a user's own."""
    keys = ("weight_decay", "momentum", "beta2") if train.has_own_optimizer else ()
    return [
        f"{train.optimizer} doesn't get train.{key}. Its arguments go in train.optimizer_args."
        for key in keys
        if getattr(train, key) != TrainConfig.model_fields[key].default
    ]


def _check_optimisation(config: Config, model: nn.Module, schedule: Schedule) -> None:
    """Build the optimizer and the scheduler, so that a mistake in them stops the job before its workers start."""
    train = config.train
    if train.has_own_schedule and not schedule.burn_in:
        raise UsageError(
            f"{train.schedule} sets the learning rate of the burn-in, but swag.start_epoch is 0."
        )
    named = list(filter(is_import_path, (train.optimizer, train.schedule)))
    for name in named:
        import_object(name)
    if not named and not train.optimizer_args:
        return
    try:
        optimizer = build_optimizer(model, train, examples=1)
        LearningRates(optimizer, schedule, schedule.burn_in if train.has_own_schedule else 0)
    except UsageError as error:
        # The user's code may have failed only because these parameters have no values. The workers will see.
        if error.__cause__ is None or not any(
            parameter.is_meta for parameter in model.parameters()
        ):
            raise


def make_plan(config: Config, data: DataModule, *, trains: bool = True) -> Plan:
    """Check a job against its data and its model, and return its `Plan`."""
    schedule = Schedule.of(config, data.epoch_examples)
    task, settings = build_task(config.task, data.spec), config.evaluate
    sharded = config.scaling.sharding == "fsdp"
    described = config.model if trains else config.model.model_copy(update={"weights": None})
    model = build_skeleton(described, task, sharded=sharded)
    if sharded:
        check_shardable(model)
    if config.train.activation_checkpointing and not any(
        any(block.children()) for block in find_blocks(model, config.scaling.blocks).values()
    ):
        raise UsageError(
            "train.activation_checkpointing needs blocks of several layers. Name them in scaling.blocks."
        )
    if trains:
        load_pretrained(model, config.model)
        _check_optimisation(config, model, schedule)
    if (
        trains
        and config.model.weights
        and data.shards
        and not newest_first(folder_of(config).checkpoints)
    ):
        check_preparation(config, data.shards, task, model)
    held = min(config.swag.max_rank, schedule.collections)
    if max([settings.rank or 0, *settings.ranks]) > held:
        raise UsageError(
            f"evaluate.rank or evaluate.ranks asks for more than the {held} columns held."
        )
    if not data.sizes.keys() & {"validation", "test"}:
        raise UsageError(
            "There is nothing to evaluate on: the data has no validation or test examples."
        )
    if config.train.stop_early and "validation" not in data.sizes:
        raise UsageError(
            "train.stop_early needs validation data or swag.mode=folds. Or set train.epochs."
        )
    check_shift(data)
    check_classification_settings(settings, task)
    for method in methods_for(config, has_validation="validation" in data.sizes):
        _check_trainings(method, config, data)
        method.check(task, "validation" in data.sizes)
    weights = Layout.of(model, config.swag.parameters).size
    return Plan(
        config,
        data,
        task,
        schedule,
        weights,
        sum(p.numel() for p in model.parameters()),
        task.outputs * data.spec.places,
        sum(p.numel() for p in model.parameters() if p.requires_grad),
        largest_gathered(model, config.scaling.blocks),
    )
