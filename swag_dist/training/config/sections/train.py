"""The config's section `train`."""

from typing import Annotated, Any, Literal

from pydantic import field_validator

from swag_dist.training.config.sections.base import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    built_in_or_imported,
)


class TrainConfig(Section):
    """The optimisation."""

    epochs: Count = 40
    """Passes over the training data, the burn-in included. If you raise it for a finished run, the
    same command goes on from where that ended, where the schedule allows it."""
    stop_early: bool = False
    """Lets the held-out NLL choose [the iterates to keep](method.md#stopping). It ends within
    `train.epochs`, unless that is still falling fast. Setting the epochs on the command line turns it off."""
    batch_size: Count = 128
    """One chain's global batch, which its workers share. So SGD's noise doesn't depend on the
    number of workers, though rounding, dropout's masks and BatchNorm's batches do."""
    optimizer: Annotated[str, built_in_or_imported("sgd", "adamw", "muon", "sgld")] = "sgd"
    """`sgd` is the paper's. Use `adamw` for transformers and fine-tuning. `muon` is AdamW, with Muon for the linear
    layers inside an `nn.Sequential`, except at its end. `sgld` adds Langevin
    noise. [Your own](../guides/own-training.md#your-optimizer-and-schedule) is a class such as
    `torch.optim:RMSprop`, or a `module:function` that takes the model and `lr`."""
    optimizer_args: dict[str, Any] = {}
    """Keyword arguments for the optimizer, such as `{nesterov: true}` for `sgd`. Unless it is a function,
    `{decay_biases_and_norms: false}` leaves those weights out of the weight decay."""
    lr: Positive = 0.05
    """The learning rate at the start. Lower it if the loss diverges."""
    momentum: Fraction = 0.9
    """SGD's momentum. The other optimisers ignore it."""
    beta2: Fraction = 0.999
    """AdamW's decay of its second moments. Lower it for short trainings."""
    weight_decay: NonNegative = 1e-4
    """The L2 penalty, which acts as the prior. Raise it if the model overfits. An optimizer of your own takes
    its own from `train.optimizer_args`."""
    sgld_temperature: NonNegative = 1.0
    """Scales the variance of SGLD's noise. 1 samples the true posterior, and less is colder."""
    schedule: Annotated[
        str, built_in_or_imported("paper", "cosine", "cyclical", "constant", "annealed")
    ] = "paper"
    """How the rate gets from `train.lr` to `swag.lr`: `paper`, `cosine`, `cyclical`, `constant` or
    `annealed`. See [schedules](method.md#schedules). Your own is a `module:function` that takes the optimizer and the
    steps of the burn-in, and returns an `LRScheduler`."""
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
    accumulate: Count | Literal["auto"] = 1
    """Splits each worker's part of the batch into this many passes. Raise it if activations don't
    fit in memory. `auto` doubles the passes [until they fit](../guides/debugging.md#a-job-runs-out-of-memory)."""
    activation_checkpointing: bool = False
    """Computes the activations of each of `scaling.blocks` again in the backward pass, instead of
    keeping them. Set it if they don't fit in memory. It costs a second forward pass."""
    find_unused_parameters: bool = False
    """DDP's option of that name. Set it if batches differ in the parameters that they use."""
    validate_every: Natural = 1
    """Epochs between validations during training; 0 is never. Raise it if validating takes long."""

    @field_validator("accumulate", mode="before")
    @classmethod
    def _accumulate(cls, passes: object) -> object:
        """Say what is wrong once, where pydantic would say it for each type of the union."""
        if passes != "auto" and not (type(passes) is int and passes > 0):
            raise ValueError(f"it should be auto or a whole number from 1 on, not {passes!r}.")
        return passes

    @property
    def has_own_optimizer(self) -> bool:
        return ":" in self.optimizer

    @property
    def is_adaptive(self) -> bool:
        """Whether the optimizer keeps second moments. One of the user's own is taken to."""
        return self.optimizer in ("adamw", "muon") or self.has_own_optimizer

    @property
    def has_own_schedule(self) -> bool:
        return ":" in self.schedule
