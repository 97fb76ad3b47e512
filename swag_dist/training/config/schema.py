"""`Config`: the sections of `sections/` together, and the checks that span several of them."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, model_validator

from swag_dist.training.config.sections.base import Natural, Section
from swag_dist.training.config.sections.baselines import BaselinesConfig
from swag_dist.training.config.sections.checkpoint import CheckpointConfig
from swag_dist.training.config.sections.data import DataConfig
from swag_dist.training.config.sections.distill import DistillConfig
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.config.sections.model import ModelConfig
from swag_dist.training.config.sections.run import RunConfig
from swag_dist.training.config.sections.scaling import ScalingConfig
from swag_dist.training.config.sections.swag import SwagConfig
from swag_dist.training.config.sections.sweep import SweepConfig
from swag_dist.training.config.sections.task import TaskConfig
from swag_dist.training.config.sections.tracking import TrackingConfig
from swag_dist.training.config.sections.train import TrainConfig


class ByData(BaseModel):
    """Settings for packed data of a `kind` and a `task`, or of any, from so many `examples` on."""

    model_config = Section.model_config

    kind: str | None = None
    task: str | None = None
    examples: Natural = 0
    set: dict[str, Any]


class Config(Section):
    """A whole config file."""

    run: RunConfig = RunConfig()
    data: DataConfig
    model: ModelConfig = ModelConfig()
    task: TaskConfig = TaskConfig()
    train: TrainConfig = TrainConfig()
    swag: SwagConfig = SwagConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    distill: DistillConfig = DistillConfig()
    baselines: BaselinesConfig = BaselinesConfig()
    scaling: ScalingConfig = ScalingConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    sweep: SweepConfig | None = None
    by_data: list[ByData] = []
    """Settings that depend on packed data, as in `[{examples: 5000, set: {train.epochs: 30}}]`. An
    entry applies from that many training examples on, and only to its `kind` and `task` if it names
    them. Later entries win over earlier ones, and the command line over all."""

    @property
    def start_epoch(self) -> int:
        """The epochs of burn-in: by default, half of all."""
        start = self.swag.start_epoch
        if self.train.stop_early:
            return 0
        return self.train.epochs // 2 if start is None else start

    @property
    def epochs_in_all(self) -> int:
        """The epochs of all chains together. Forked ones share their burn-in."""
        shared = 0 if self.independent else self.start_epoch
        return shared + self.swag.chains * (self.train.epochs - shared)

    @property
    def swag_lr(self) -> float:
        """The learning rate while collecting. A user's schedule would lower `train.lr`, so the default does too."""
        return self.swag.lr or self.train.lr / (4 if self.train.has_own_schedule else 1)

    @property
    def independent(self) -> bool:
        return self.swag.chains > 1 and self.swag.mode != "forked"

    @property
    def folds(self) -> bool:
        return self.swag.chains > 1 and self.swag.mode == "folds"

    @property
    def worker_multiple(self) -> int:
        """What the number of workers must be a multiple of."""
        return 1 if self.folds and self.scaling.sharding == "none" else self.swag.chains

    @model_validator(mode="after")
    def _possible(self) -> Self:
        swag, epochs, start = self.swag, self.train.epochs, self.start_epoch
        if self.train.stop_early and self.train.schedule != "constant":
            raise ValueError(
                "train.stop_early needs train.schedule=constant, as the end isn't known."
            )
        if self.train.has_own_schedule and self.train.warmup_epochs:
            raise ValueError(
                f"train.warmup_epochs is for the built-in schedules. Warm up in {self.train.schedule}."
            )
        if self.model.backbone and (self.data.is_function or self.data.transform):
            raise ValueError(
                "model.backbone needs packed data or shards, without data.transform. Otherwise build the "
                "backbone into your own model."
            )
        if self.evaluate.ood and self.data.is_function:
            raise ValueError(
                f'evaluate.ood needs packed data or shards. Have {self.data.source} return such examples under "ood".'
            )
        if self.tracking.register and self.tracking.enabled and not self.tracking.log_model:
            raise ValueError("tracking.register needs tracking.log_model=true.")
        if self.model.tune != "head" and not self.model.backbone:
            raise ValueError(f"model.tune={self.model.tune} needs a model.backbone.")
        if swag.unit == "step" and swag.every % 1:
            raise ValueError(f"swag.every counts whole steps here, so it can't be {swag.every}.")
        if start >= epochs or (swag.unit == "epoch" and (epochs - start) / swag.every < 2):
            raise ValueError(
                f"A posterior needs at least 2 collections, but train.epochs={epochs}, "
                f"swag.start_epoch={start} and swag.every={swag.every:g} give fewer. "
                "Train longer, start earlier or collect more often."
            )
        for rank in (self.evaluate.rank or 0, *self.evaluate.ranks):
            if rank > swag.max_rank:
                raise ValueError(
                    f"evaluate.rank or evaluate.ranks asks for {rank} columns, "
                    f"but swag.max_rank is {swag.max_rank}."
                )
        if (self.scaling.min_workers or 0) > self.scaling.workers:
            raise ValueError("scaling.min_workers is above scaling.workers.")
        return self


class CalibrateSettings(EvaluateConfig):
    """The settings of `evaluate`, as keyword arguments of `calibrate`."""

    prefix: ClassVar[str] = ""


class Calibration(Section):
    """What a folder that `calibrate` wrote has in place of a config: the arguments of that call."""

    made_by: Literal["calibrate"] = "calibrate"
    task: str | None = None
    evaluate: CalibrateSettings = CalibrateSettings()
    tracking: TrackingConfig = TrackingConfig(enabled=False)
