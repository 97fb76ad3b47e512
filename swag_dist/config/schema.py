"""Every config key, with its default, its limits and what it does.

`make docs` generates docs/configuration.md from this file.
"""

import pkgutil
import re
import warnings
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from swag_dist.errors import suggest

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def _check_baseline(name: str) -> str:
    """A baseline is a file in methods/baselines. It isn't imported here, as that would load torch."""
    folder = Path(__file__).parents[1] / "methods" / "baselines"
    known = [file.name for file in pkgutil.iter_modules([str(folder)])]
    if name not in known:
        raise ValueError(f"it should be one of {', '.join(known)}.{suggest(name, known)}")
    return name


def _check_trained(name: str) -> str:
    known = ("sgd", "deep_ensemble", "mc_dropout", "swa_dropout", "sgld")
    if name not in known:
        raise ValueError(
            f"those with a training of their own are {', '.join(known)}.{suggest(name, known)}"
        )
    return name


Baseline = Annotated[str, AfterValidator(_check_baseline)]
TrainedBaseline = Annotated[str, AfterValidator(_check_trained)]


class Section(BaseModel):
    """A part of the config. The text under each key becomes its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def _check_rank(rank: int | None) -> int | None:
    if rank == 1:
        raise ValueError("use 0 (SWAG-Diagonal) or at least 2, as the covariance divides by K − 1")
    return rank


class RunConfig(Section):
    """Where a run is kept, and what makes it repeatable."""

    name: str = "run"
    """The run's folder, inside `run.storage`. By default it is the config file's name. Give each
    experiment its own, because the same name resumes the same run."""
    storage: Annotated[str, Field(min_length=1)] = "runs"
    """The folder or `s3://` URI that holds runs. On a cluster, every node must be able to reach
    it."""
    seed: Natural = 0
    """Seeds the initial weights, the data order and dropout. Change it to see how much results vary
    by chance."""
    code: str | None = None
    """The folder with your model's or task's module. Set it if that is neither in the working
    directory nor beside the config."""

    @field_validator("name", mode="before")
    @classmethod
    def _folder_name(cls, name: Any) -> str:
        if isinstance(name, bool | None) or not re.fullmatch(r"[^\W_][\w.+ -]{0,127}", str(name)):
            raise ValueError(
                "it names a folder: start with a letter or digit, and go on with those or . _ - +"
            )
        return str(name)


class AugmentConfig(Section):
    """Random changes to training images. Evaluation uses none."""

    crop: Natural = 0
    """Shifts each image by up to this many pixels. 4 is usual for CIFAR."""
    fill: Literal["mean", "black"] = "mean"
    """The colour of the border that a shift uncovers. The paper's recipes use `black`."""
    flip: bool = False
    """Mirrors half of the images. Leave it off where left and right differ, as in digits."""
    resized_crop: bool = False
    """Cuts a random part and resizes it, as ImageNet recipes do. Use it for photographs."""


class NormalizeConfig(Section):
    """The statistics that inputs are standardised with. By default they are measured on the
    training data."""

    mean: list[float]
    """Each channel's or feature's mean, or one for all features, with 8-bit images counted from 0 to 1.
    Set it to what a pretrained model expects."""
    std: list[Positive]
    """Each channel's standard deviation, on the same scale."""


class DataConfig(Section):
    """What to train and evaluate on."""

    source: Annotated[str, Field(min_length=1)]
    """`digits`, `fashion-mnist`, `cifar10`, `cifar100`, a folder made by `swag-dist pack`, or a
    pattern of WebDataset shards, with braces or `*`."""
    label: Annotated[str, Field(min_length=1)] | None = None
    """Where a WebDataset sample's label is: an extension such as `txt`, or a path into JSON such as
    `json.label`. By default it is the `.cls` file."""
    input: Annotated[str, Field(min_length=1)] | None = None
    """The extension of a WebDataset sample's input, such as `left.png`. Set it if a sample has
    several images or arrays."""
    folder: str | None = None
    """Where a built-in set's raw files are, for machines that can't download them. Fashion-MNIST is
    also found in Debian's `dataset-fashion-mnist`."""
    validation: Natural | Fraction | str | None = None
    """The examples to calibrate on: a fraction or a number to hold out (by default 0.1), or a
    pattern of shards. Packed data already has its splits."""
    test: Natural | Fraction | str | None = None
    """The examples that results are reported on, given like `data.validation`. Nothing is fitted or
    chosen on them."""
    seed: Natural = 0
    """Seeds which examples are held out. Keep it the same for runs that you compare."""
    keep_apart: bool = True
    """Scores a run only on examples that its weights never saw: no copies among WebDataset shards or
    in `evaluate --data`, and none that trained the run in `model.weights`. `false` doesn't look."""
    validation_unseen: bool = False
    """Vouches that the weights in `model.weights` never trained on the validation examples. Otherwise a
    run [calibrates on a part of the test set](holding-out.md#starting-from-trained-weights) that you gave."""
    classes: Annotated[list[Natural | str], Field(min_length=2)] | None = None
    """The names or numbers of the classes to train on; by default all. The others become
    out-of-domain examples, which tests whether uncertainty notices them."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Resizes images to this many pixels a side. Set it to what a pretrained model expects."""
    center_crop: Annotated[float, Field(gt=0, le=1)] = 1
    """Uses only this share of an image file's shorter side, wherever no resized crop is cut. 0.875
    is ImageNet's usual 224 of 256."""
    normalize: NormalizeConfig | None = None
    augment: AugmentConfig = AugmentConfig()
    memory_mb: Positive = 512
    """How much of each split a worker keeps in memory. A larger split streams from its shards.
    Raise it if there is room, as that trains faster."""
    loader_threads: Natural = 4
    """Processes that decode image files on each worker. Raise it if the GPU waits for data."""


class ModelConfig(Section):
    """The network. `model: NAME` is short for `model.name`."""

    name: str = "mlp"
    """`mlp`, `cnn`, `convnet`, `tablenet`, `tabular`, `head`, `text`, `language`, `unet`, `vgg16`, `preresnet164`,
    `wideresnet28x10`, `resnet152`, or your own as `module:factory`."""
    args: dict[str, Any] = {}
    """Keyword arguments for the factory. `mlp` takes `hidden`, `cnn` `channels` and `hidden`,
    `tablenet` and `tabular` `hidden` and `bins`, `text` and `language` `lora_rank` and `layers`, `convnet` and `unet`
    `channels`, and `wideresnet28x10` `as_paper`."""
    backbone: Annotated[str, Field(min_length=1)] | None = None
    """A [pretrained encoder](pretrained.md) whose features the model takes: a timm or Hugging Face
    name, a folder, or `auto` for the one that `fit` uses."""
    tune: Literal["head", "adapters", "all"] = "head"
    """What trains with a backbone: the `head` alone, LoRA `adapters` too, or `all` weights."""
    weights: str | None = None
    """Pretrained weights to start from, for fine-tuning: a file, a folder of safetensors, or a run,
    whose mean is then taken."""
    reinitialize: list[str] = []
    """Patterns of the layers that don't take pretrained weights, such as a head with other
    classes."""
    dropout: Fraction | None = None
    """Sets the rate of every dropout layer. By default they stay as they were built."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class TrainConfig(Section):
    """The optimisation."""

    epochs: Count = 40
    """Passes over the training data, the burn-in included. If you raise it for a finished run, the
    same command goes on from where that ended, where the schedule allows it."""
    stop_early: bool = False
    """Lets the held-out NLL choose [the iterates to keep](method.md#stopping). It ends within
    `train.epochs`, unless that is still falling fast. Setting the epochs on the command line turns it off."""
    batch_size: Count = 128
    """One chain's global batch, which its workers share. Results therefore don't change with the
    number of workers."""
    optimizer: Literal["sgd", "adamw", "sgld"] = "sgd"
    """`sgd` is the paper's. Use `adamw` for transformers and fine-tuning. `sgld` adds Langevin
    noise."""
    lr: Positive = 0.05
    """The learning rate at the start. Lower it if the loss diverges."""
    momentum: Fraction = 0.9
    """SGD's momentum. The other optimisers ignore it."""
    beta2: Fraction = 0.999
    """AdamW's decay of its second moments. Lower it for short trainings."""
    weight_decay: NonNegative = 1e-4
    """The L2 penalty, which acts as the prior. Raise it if the model overfits."""
    sgld_temperature: NonNegative = 1.0
    """Scales the variance of SGLD's noise. 1 samples the true posterior, and less is colder."""
    schedule: Literal["paper", "cosine", "cyclical", "constant", "annealed"] = "paper"
    """How the rate gets from `train.lr` to `swag.lr`: `paper`, `cosine`, `cyclical`, `constant` or
    `annealed`. See [schedules](method.md#schedules)."""
    warmup_epochs: NonNegative = 0
    """The rate rises from zero over this many epochs. Use it with large batches, or if the first
    steps diverge."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """`bf16` autocasts training and the BatchNorm refresh, which is faster on recent GPUs. Weights
    and predictions stay in float32."""
    channels_last: bool = False
    """Trains with images and convolution weights in the channels-last memory format. With `bf16`,
    that is often faster for convolutional networks on recent GPUs."""
    compile: bool = False
    """Trains through `torch.compile`. The first step takes longer, and later ones are often faster.
    Evaluation and `predict` don't use it."""
    clip_norm: Positive | None = None
    """Clips the gradient to this norm. Set it if the loss has spikes."""
    accumulate: Count = 1
    """Splits each worker's part of the batch into this many passes. Raise it if activations don't
    fit in memory."""
    activation_checkpointing: bool = False
    """Computes the activations of each of `scaling.blocks` again in the backward pass, instead of
    keeping them. Set it if they don't fit in memory. It costs a second forward pass."""
    find_unused_parameters: bool = False
    """DDP's option of that name. Set it if batches differ in the parameters that they use."""
    validate_every: Natural = 1
    """Epochs between validations during training; 0 is never. Raise it if validating takes long."""


class SwagConfig(Section):
    """Which iterates are collected into the posterior."""

    start_epoch: Natural | None = None
    """The epochs of burn-in before collecting starts; by default half of all. The loss should have
    levelled off by then."""
    lr: Positive | None = None
    """The constant rate while collecting; by default `train.lr`. A higher rate gives a wider
    posterior. It is the setting most worth a sweep."""
    every: Positive = 1
    """The time between collections, in `swag.unit`. 0.25 epochs collects four times an epoch. Lower
    it for short runs, to get at least `swag.max_rank` iterates."""
    unit: Literal["epoch", "step"] = "epoch"
    """Whether `swag.every` counts an `epoch` or a `step`."""
    max_rank: Natural = 20
    """K, the number of deviation columns kept for the low-rank covariance. Each costs one copy of
    the weights. 0 keeps only the diagonal."""
    chains: Count = 1
    """Splits the workers into this many SGD chains, which explore separately. It must divide the
    number of workers, unless a single one trains independent chains. See [chains](chains.md)."""
    mode: Literal["forked", "independent", "folds"] = "forked"
    """`forked` chains share their burn-in and are pooled into one Gaussian. `independent` chains
    start apart and are mixed (MultiSWAG).
    `folds` are independent chains, by default 5, that each [leave out a fold](chains.md#folds)."""
    parameters: Annotated[list[str], Field(min_length=1)] | None = None
    """Name patterns of the parameters that SWAG covers, such as `[head]`; by default all. The
    others are frozen after the burn-in. Use it to save memory and prediction time."""
    offload: bool = False
    """Keeps the deviation columns in pinned host memory. Set it if they don't fit on the GPU."""
    validate_mean: bool = False
    """Also validates the SWA mean during training, to show when more collecting stops helping."""

    _rank = field_validator("max_rank")(_check_rank)

    @model_validator(mode="before")
    @classmethod
    def _five_folds(cls, value: Any) -> Any:
        is_folds = isinstance(value, dict) and value.get("mode") == "folds"
        return {"chains": 5} | value if is_folds else value


class EvaluateConfig(Section):
    """How the posterior is turned into predictions. `swag-dist evaluate` changes these without
    training again."""

    prefix: ClassVar[str] = "evaluate."  # of its keys, as messages name them

    num_samples: Count = 30
    """Posterior draws to average. Prediction time grows with it, and gains level off at about
    30."""
    scale: NonNegative = 0.5
    """Multiplies the covariance of `swag`. The paper uses 0.5. `swag_calibrated` chooses its
    own."""
    diag_scale: NonNegative = 1.0
    """Multiplies the variance of `swag_diag`. The paper uses 1."""
    rank: Natural | None = None
    """How many of the newest deviation columns the draws use; by default all. Lower it to see what
    a smaller `swag.max_rank` would give."""
    seed: Natural = 0
    """Seeds the draws, and which validation examples are held out for conformal thresholds."""
    batch_size: Count = 512
    """Examples in one forward pass of evaluation and `predict`. Lower it if activations don't fit
    in memory."""
    memory_mb: Positive = 512
    """The memory on each worker for blocks of inputs and predictions. Larger splits go block by
    block, and each block makes the draws again, so raise it for large models if there is room."""
    batchnorm_examples: Annotated[int, Field(ge=2)] = 2560
    """Training examples from which each draw's BatchNorm statistics are recomputed. More is slower
    and slightly more exact."""
    batchnorm_augment: bool = False
    """Augments those examples, as the paper does. They are then kept in temporary files instead of
    in memory, so they may be the whole training set."""
    scales: list[NonNegative] = [0.1, 0.25, 0.5, 1.0]
    """The scales that calibration tries, besides 0 and `evaluate.scale`. Each costs one set of
    draws over the validation data."""
    conformal_level: Annotated[float, Field(gt=0, lt=1)] | None = 0.9
    """The share of targets that conformal sets or intervals must cover. `null` turns them off, and
    leaves all validation data to the temperature."""
    conformal: Literal["auto", "marginal", "per_class", "adaptive"] = "auto"
    """`auto` covers each class, and the rarest as a group. `marginal` gives smaller sets, which may
    miss rare classes. See [conformal sets](method.md#conformal-sets-and-intervals)."""
    familiar_level: Annotated[float, Field(gt=0, lt=1)] | None = 0.99
    """A prediction is [`unfamiliar`](predicting.md#unfamiliar-inputs) if more than this share of the
    held-out examples look more familiar. `null` leaves out both columns."""
    max_passes: Annotated[float, Field(ge=1)] | None = None
    """Adds the method `swag_cascade`, which spends draws only on unsure examples, and at most this
    many forward passes an example on average. Try 7 if all the draws are too slow to serve."""
    examples: Annotated[int, Field(ge=0, le=50)] = 0
    """Shows this many of a classifier's surest test predictions, and as many of its least sure."""
    ood: str | None = None
    """A second data set, whose test split is scored as out of domain. It shows whether uncertainty
    notices unfamiliar inputs."""
    shift: list[Positive] = []
    """Standard deviations of noise to add to the normalised test inputs, to see how the methods
    degrade."""
    ranks: list[Natural] = []
    """Ranks at which to plot the validation NLL, to see what the low-rank part adds."""
    geometry: Natural = 0
    """The number of the posterior's principal directions along which to plot the training loss.
    Each costs 25 passes over `evaluate.batchnorm_examples`."""

    _rank = field_validator("rank")(_check_rank)

    @field_validator("ranks")
    @classmethod
    def _ranks(cls, ranks: list[int]) -> list[int]:
        return [rank for rank in sorted(set(ranks)) if _check_rank(rank) is not None]


class DistillConfig(Section):
    """Teaching the averaged prediction to one network, for serving at the cost of one pass."""

    epochs: Natural = 0
    """Adds the method `swag_distilled`, trained for this many epochs; 0 is off. A quarter of
    `train.epochs` is a good start."""
    lr: Positive | None = None
    """The student's first learning rate, which falls to 0; by default `swag.lr`. Lower it if the
    student is worse than `swa_temperature`."""


class BaselinesConfig(Section):
    """Other methods to compare with. Most need trainings of their own."""

    methods: list[Baseline] = []
    """Any of `sgd`, `mc_dropout`, `swa_dropout`, `sgld`, `laplace`, `sgd_iterates` and
    `deep_ensemble`. Add `sgd` to learn whether SWAG beats ordinary training."""
    epochs: dict[TrainedBaseline, Count] = {}
    """A baseline's own epochs, as in `{sgd: 20, deep_ensemble: 20}`, the latter for each member. By
    default they are `train.epochs`. An annealed network is often better with fewer."""
    lr: dict[TrainedBaseline, Positive] = {}
    """A baseline's own first learning rate, as in `{sgd: 0.2}`; by default `train.lr`."""
    boosting: bool = False
    """Adds gradient boosting on the same examples to the results and the verdict. It suits tables."""
    ensemble_size: Annotated[int, Field(ge=2)] = 5
    """The networks of `deep_ensemble`. Each costs a whole training."""
    dropout: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The rate that the dropout baselines train and predict with."""
    sgld_lr: Positive | None = None
    """The constant rate of the `sgld` baseline; by default `train.lr`. Lower it if that baseline
    diverges."""
    laplace_priors: Annotated[list[Positive], Field(min_length=1)] = [1e1, 1e2, 1e3, 1e4, 1e5]
    """The prior precisions that `laplace` tries on validation data. Extend the list if it chooses
    an end."""


class ScalingConfig(Section):
    """The workers. These may change when a run is resumed."""

    workers: Count = 1
    """Ray Train workers, each with one GPU if there are GPUs. `--no-ray` ignores it."""
    sharding: Literal["none", "fsdp"] = "none"
    """`fsdp` shards the model, its optimiser and each draw over a chain's workers with FSDP2. Set it
    if the model doesn't fit on one. See [large models](large-models.md)."""
    blocks: Annotated[list[str], Field(min_length=1)] | None = None
    """The modules that are gathered one at a time, by class or by name, as in `[LlamaDecoderLayer]`
    or `["layers.*"]`. By default they are the entries of the model's lists of layers."""
    min_workers: Count | None = None
    """Start, or go on after a lost node, with as few workers as this, and grow when nodes arrive.
    By default the job waits for all."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu` uses gloo, and `cuda` uses NCCL. `auto` takes GPUs if there are any, or if the
    cluster's autoscaler starts one when asked."""
    cpus_per_worker: Positive = 1
    """The CPUs that each worker reserves, and so its torch threads. It may be a fraction."""
    address: str | None = None
    """A Ray cluster's `host:port`; by default `RAY_ADDRESS`. Without one, Ray is started on this
    machine."""
    max_failures: Natural = 3
    """How many restarts in a row may fail before the job gives up. Each new checkpoint starts the
    count again."""
    stall_seconds: Annotated[float, Field(ge=5)] | None = 600
    """Restarts the job if a worker gives no sign of life, or a training step or a sharded forward pass
    doesn't end, for this long. Saving may take longer. `null` turns it off, as a debugger needs."""
    wait_seconds: NonNegative = 300
    """How long to wait for a cluster to have enough nodes. Raise it if nodes start slowly."""


class CheckpointConfig(Section):
    """How a run protects itself against failures."""

    every_steps: Count | None = None
    """Writes a checkpoint this often, besides the one after each epoch. Set it if epochs are
    long."""
    keep: Annotated[int, Field(ge=2)] = 2
    """Checkpoints to keep. An older one is used if the newest is damaged."""
    background: bool | None = None
    """Writes from a host copy while training goes on. By default it does so on a GPU or an object
    store. Turn it off to save that memory."""


# What it shadows is `ABCMeta.register`, which nothing here uses.
warnings.filterwarnings("ignore", 'Field name "register"')


class TrackingConfig(Section):
    """What is sent to MLflow, and to Ray Train's callbacks."""

    enabled: bool = True
    """Set it to `false` to leave MLflow out. The run's folder holds everything either way."""
    uri: str | None = None
    """The tracking server. By default it is `MLFLOW_TRACKING_URI`, or else
    `<run.storage>/mlflow.db` (`runs/mlflow.db` with `s3://` storage). Set it on a cluster."""
    experiment: Annotated[str, Field(min_length=1)] = "swag-dist"
    """The MLflow experiment that the run appears in."""
    log_model: bool = True
    """Logs a model that MLflow can serve. It is a second copy of the posterior, so turn it off for
    large ones."""
    register: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    """Registers that model under this name in MLflow's registry, with the verdict and the metrics as
    tags. It can be added to a finished run."""
    callbacks: list[Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]] = []
    """Subclasses of `ray.train.UserCallback`, each as `module:Class`. They get the metrics and
    checkpoints that the workers report to Ray Train. `--no-ray` ignores them."""


class SweepConfig(Section):
    """What `swag-dist sweep` searches. See [sweeps](sweeps.md)."""

    space: dict[str, Any] = {}
    """Config keys, each with a list of values or a range to try. With neither this nor
    `sweep.recipes`, the sweep tries rates, starts and numbers of chains at the config's cost."""
    recipes: list[dict[str, Any]] = []
    """Settings that belong together, as in `[{train.epochs: 20, swag.start_epoch: 10}, ...]`. Each
    is combined with all of `sweep.space`."""
    search: Literal["grid", "random", "optuna"] = "grid"
    """`grid` tries every combination. Use `random` or `optuna` for ranges and large spaces."""
    trials: Count | None = None
    """The number of trainings for `random` and `optuna`."""
    asha: bool = False
    """Stops poor trainings early, by the validation NLL of their SWA mean."""
    grace_epochs: Count = 2
    """The epochs that a training gets before ASHA may stop it. Raise it if early scores mislead."""
    reduction_factor: Annotated[int, Field(ge=2)] = 3
    """At each of ASHA's rungs, one in this many trainings goes on."""
    max_concurrent: Count | None = None
    """Trainings at a time; by default as many as fit. Lower it to leave room on a shared
    cluster."""
    tolerance: NonNegative = 0.005
    """The recommendation is the cheapest setting whose validation NLL is within this of the
    best."""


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
    task: str | None = None
    """`classification`, `regression`, `multilabel`, `segmentation`, `language_model`, or your own
    as `module:Class`. By default it follows from the data."""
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
        """Of all chains together. Forked ones share their burn-in."""
        shared = 0 if self.independent else self.start_epoch
        return shared + self.swag.chains * (self.train.epochs - shared)

    @property
    def swag_lr(self) -> float:
        return self.swag.lr or self.train.lr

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
    """The same settings, as keyword arguments of `calibrate`."""

    prefix: ClassVar[str] = ""


class Calibration(Section):
    """What a folder that `calibrate` wrote has in place of a config: the arguments of that call."""

    made_by: Literal["calibrate"] = "calibrate"
    task: str | None = None
    evaluate: CalibrateSettings = CalibrateSettings()
