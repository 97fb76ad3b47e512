"""Every config key, with its default and its limits. docs/configuration.md describes them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Baseline = Literal[
    "sgd", "mc_dropout", "swa_dropout", "sgld", "laplace", "deep_ensemble", "sgd_iterates"
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _check_rank(rank: int | None) -> int | None:
    if rank == 1:
        raise ValueError("use 0 (SWAG-Diagonal) or at least 2, as the covariance divides by K − 1")
    return rank


class RunConfig(Section):
    name: str = "run"
    storage: Annotated[str, Field(min_length=1)] = "runs"
    seed: Natural = 0
    code: str | None = None

    @field_validator("name", mode="before")
    @classmethod
    def _folder_name(cls, name: Any) -> str:
        if isinstance(name, bool | None) or not re.fullmatch(r"[^\W_][\w.+ -]{0,127}", str(name)):
            raise ValueError(
                "it names a folder: start with a letter or digit, and go on with those or . _ - +"
            )
        return str(name)


class AugmentConfig(Section):
    crop: Natural = 0
    flip: bool = False
    resized_crop: bool = False


class NormalizeConfig(Section):
    mean: list[float]
    std: list[Positive]


class DataConfig(Section):
    source: Annotated[str, Field(min_length=1)]
    folder: str | None = None
    validation: Natural | Fraction | str | None = None
    test: Natural | Fraction | str | None = None
    seed: Natural = 0
    classes: Annotated[list[Natural | str], Field(min_length=2)] | None = None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    normalize: NormalizeConfig | None = None
    augment: AugmentConfig = AugmentConfig()
    memory_mb: Positive = 512
    loader_threads: Natural = 4


class ModelConfig(Section):
    name: str = "mlp"
    args: dict[str, Any] = {}
    weights: str | None = None
    reinitialize: list[str] = []
    dropout: Fraction | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class TrainConfig(Section):
    epochs: Count = 40
    batch_size: Count = 128
    optimizer: Literal["sgd", "adamw", "sgld"] = "sgd"
    lr: Positive = 0.05
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 1e-4
    sgld_temperature: NonNegative = 1.0
    schedule: Literal["paper", "cosine", "cyclical", "constant", "annealed"] = "paper"
    warmup_epochs: NonNegative = 0
    precision: Literal["fp32", "bf16"] = "fp32"
    clip_norm: Positive | None = None
    accumulate: Count = 1
    find_unused_parameters: bool = False
    validate_every: Natural = 1


class SwagConfig(Section):
    start_epoch: Natural | None = None
    lr: Positive | None = None
    every: Positive = 1
    unit: Literal["epoch", "step"] = "epoch"
    max_rank: Natural = 20
    chains: Count = 1
    mode: Literal["forked", "independent"] = "forked"
    parameters: Annotated[list[str], Field(min_length=1)] | None = None
    offload: bool = False
    validate_mean: bool = False

    _rank = field_validator("max_rank")(_check_rank)


class EvaluateConfig(Section):
    num_samples: Count = 30
    scale: NonNegative = 0.5
    diag_scale: NonNegative = 1.0
    rank: Natural | None = None
    seed: Natural = 0
    batch_size: Count = 512
    batchnorm_examples: Annotated[int, Field(ge=2)] = 2560
    scales: list[NonNegative] = [0.1, 0.25, 0.5, 1.0]
    conformal_level: Annotated[float, Field(gt=0, lt=1)] | None = 0.9
    conformal: Literal["marginal", "per_class", "adaptive"] = "marginal"
    ood: str | None = None
    shift: list[Positive] = []
    ranks: list[Natural] = []
    geometry: Natural = 0

    _rank = field_validator("rank")(_check_rank)

    @field_validator("ranks")
    @classmethod
    def _ranks(cls, ranks: list[int]) -> list[int]:
        return [rank for rank in sorted(set(ranks)) if _check_rank(rank) is not None]


class BaselinesConfig(Section):
    methods: list[Baseline] = []
    ensemble_size: Annotated[int, Field(ge=2)] = 5
    dropout: Annotated[float, Field(gt=0, lt=1)] = 0.05
    sgld_lr: Positive | None = None
    laplace_priors: Annotated[list[Positive], Field(min_length=1)] = [1e1, 1e2, 1e3, 1e4, 1e5]


class ScalingConfig(Section):
    workers: Count = 1
    min_workers: Count | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    cpus_per_worker: Positive = 1
    address: str | None = None
    max_failures: Natural = 3
    wait_seconds: NonNegative = 300


class CheckpointConfig(Section):
    every_steps: Count | None = None
    keep: Annotated[int, Field(ge=2)] = 2
    background: bool | None = None


class TrackingConfig(Section):
    enabled: bool = True
    uri: str | None = None
    experiment: Annotated[str, Field(min_length=1)] = "swag-dist"
    log_model: bool = True


class SweepConfig(Section):
    space: Annotated[dict[str, Any], Field(min_length=1)]
    search: Literal["grid", "random", "optuna"] = "grid"
    trials: Count | None = None
    asha: bool = False
    grace_epochs: Count = 2
    reduction_factor: Annotated[int, Field(ge=2)] = 3
    max_concurrent: Count | None = None
    tolerance: NonNegative = 0.005


class Config(Section):
    run: RunConfig = RunConfig()
    data: DataConfig
    model: ModelConfig = ModelConfig()
    task: str | None = None
    train: TrainConfig = TrainConfig()
    swag: SwagConfig = SwagConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    baselines: BaselinesConfig = BaselinesConfig()
    scaling: ScalingConfig = ScalingConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    sweep: SweepConfig | None = None

    @property
    def start_epoch(self) -> int:
        """The epochs of burn-in: by default, half of all."""
        start = self.swag.start_epoch
        return self.train.epochs // 2 if start is None else start

    @property
    def swag_lr(self) -> float:
        return self.swag.lr or self.train.lr

    @property
    def independent(self) -> bool:
        return self.swag.chains > 1 and self.swag.mode == "independent"

    @model_validator(mode="after")
    def _possible(self) -> Self:
        swag, epochs, start = self.swag, self.train.epochs, self.start_epoch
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
        if {"sgd_iterates", "sgld"} & set(self.baselines.methods) and not swag.max_rank:
            raise ValueError("The baselines sgd_iterates and sgld need swag.max_rank above 0.")
        return self
