"""Checks a job against its data, its model and the machine, before any worker starts."""

import importlib.util
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from swag_dist.config.baselines import baseline_trainings
from swag_dist.config.machine import memory_bytes
from swag_dist.config.schedule import Schedule
from swag_dist.config.schema import Config, ModelConfig
from swag_dist.data.index import Dataset
from swag_dist.errors import SwagError, UsageError
from swag_dist.evaluation.coverage import validation_size_warning
from swag_dist.models.build import build_model, load_pretrained
from swag_dist.posterior.layout import Layout
from swag_dist.store.location import Location
from swag_dist.tasks.base import Task
from swag_dist.tasks.choose import build_task
from swag_dist.tasks.classification import Classification


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: Dataset
    schedule: Schedule
    weights: int  # d
    parameters: int

    @property
    def warnings(self) -> list[str]:
        """What the user should hear before the training starts."""
        validation, level = (
            self.dataset.splits.get("validation"),
            self.config.evaluate.conformal_level,
        )
        examples = validation.examples if validation else 0
        return [*self.dataset.warnings, *validation_size_warning(examples, level)]

    def state_bytes(self, workers: int) -> int:
        """SWAG's state on one worker."""
        swag = self.config.swag
        return (swag.max_rank + 2) * self.weights * 4 * swag.chains // workers

    def stored_bytes(self) -> int:
        """The columns, and the moments, weights and optimiser of each kept checkpoint."""
        config = self.config
        columns = min(config.swag.max_rank + config.checkpoint.keep - 1, self.schedule.collections)
        state = 2 * self.weights + self.parameters * (3 if config.train.optimizer == "adamw" else 2)
        return 4 * config.swag.chains * (columns * self.weights + config.checkpoint.keep * state)

    def check_memory(
        self, workers: int, available: float, where: str, *, gpu: bool = False
    ) -> None:
        """Counts weights, gradients, optimiser and SWAG. Activations come on top."""
        swag, state = self.config.swag, self.state_bytes(workers)
        if gpu and swag.offload:
            state = state * 2 // (swag.max_rank + 2)
        needed = state + self.parameters * 4 * (4 if self.config.train.optimizer == "adamw" else 3)
        if needed > available:
            raise UsageError(
                f"Each worker needs {needed / 1e9:,.1f} GB of memory, {state / 1e9:,.1f} GB of it for "
                f"SWAG's {swag.max_rank} + 2 copies of {self.weights:,} weights, but has "
                f"{available / 1e9:,.1f} GB {where}. Lower swag.max_rank, cover fewer weights with "
                f"swag.parameters, or use more workers{' or swag.offload' if gpu else ' on more nodes'}."
            )

    def check_this_machine(self, workers: int, local_workers: int) -> bool:
        """Return whether the workers use GPUs."""
        device, gpus = self.config.scaling.device, torch.cuda.device_count()
        cuda = device == "cuda" or (device == "auto" and gpus > 0)
        if not cuda:
            self.check_memory(workers, memory_bytes() / local_workers, "on this machine")
            return False
        if local_workers > gpus:
            raise UsageError(
                f"The job needs {local_workers} GPUs, one a worker, but this machine has {gpus}. "
                "Lower scaling.workers, or set scaling.device=cpu."
            )
        self.check_memory(
            workers, torch.cuda.get_device_properties(0).total_memory, "on its GPU", gpu=True
        )
        return True

    def needed_files(self) -> Sequence[Location]:
        """One file from each place that workers read."""
        files = [split.root / split.records[0]["path"] for split in self.dataset.splits.values()]
        return files + [Location.of(uri) for uri in [self.config.model.weights] if uri]


def _skeleton(settings: ModelConfig, task: Task) -> nn.Module:
    """The model without its memory, where it can be built so."""
    if settings.weights is None:
        with suppress(SwagError), torch.device("meta"):
            return build_model(settings, task, 0)
    return build_model(settings, task, 0)


def make_plan(config: Config, dataset: Dataset, *, trains: bool = True) -> Plan:
    schedule = Schedule.of(config, dataset.splits["train"].examples)
    task, settings = build_task(config.task, dataset.spec), config.evaluate
    model = _skeleton(
        config.model if trains else config.model.model_copy(update={"weights": None}), task
    )
    if trains:
        load_pretrained(model, config.model)
    held = min(config.swag.max_rank, schedule.collections)
    if max([settings.rank or 0, *settings.ranks]) > held:
        raise UsageError(
            f"evaluate.rank or evaluate.ranks asks for more than the {held} columns held."
        )
    if not dataset.splits.keys() & {"validation", "test"}:
        raise UsageError(
            "There is nothing to evaluate on: the data has no validation or test examples."
        )
    if settings.shift and (dataset.spec.kind == "fields" or "test" not in dataset.splits):
        raise UsageError(
            "evaluate.shift adds noise to the test inputs, so it needs some that are numbers."
        )
    if settings.conformal != "marginal" and not isinstance(task, Classification):
        raise UsageError(
            f"evaluate.conformal={settings.conformal} makes sets of classes, so it needs a "
            "classification. Conformal intervals already widen with each prediction's std."
        )
    for name, baseline in baseline_trainings(config).items():
        if name.endswith("dropout"):
            _skeleton(baseline.model, task)
    if "laplace" in config.baselines.methods:
        if importlib.util.find_spec("laplace") is None:
            raise UsageError(
                "The laplace baseline needs laplace-torch: install the extra `laplace`."
            )
        spec = dataset.spec
        if spec.classes is None or spec.kind == "fields" or "validation" not in dataset.splits:
            raise UsageError(
                "The laplace baseline needs classes, one input tensor and validation data."
            )
    weights = Layout.of(model, config.swag.parameters).size
    return Plan(config, dataset, schedule, weights, sum(p.numel() for p in model.parameters()))
