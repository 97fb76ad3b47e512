"""The config's section `evaluate`."""

import math
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from swag_dist.errors import suggest
from swag_dist.training.config.sections.base import (
    Count,
    Natural,
    NonNegative,
    Positive,
    Section,
    check_rank,
    is_import_path,
)

CORRUPTION_NAMES = ("noise", "blur", "contrast", "rotation", "translation", "occlusion")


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
    """Augments those examples, as the paper does. Try it if augmentation changes the images' statistics, as a black
    border does. They are then kept in temporary files instead of in memory, so they may be the whole training set."""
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
    """A prediction is [`unfamiliar`](predictions.md#unfamiliar-inputs) if more than this share of the
    held-out examples look more familiar. `null` leaves out both columns."""
    max_passes: Annotated[float, Field(ge=1)] | None = None
    """Adds the method `swag_cascade`, which spends draws only on unsure examples, and at most this
    many forward passes an example on average. Try 7 if all the draws are too slow to serve."""
    examples: Annotated[int, Field(ge=0, le=50)] = 0
    """Shows this many of a classifier's surest test predictions, and as many of its least sure."""
    ood: str | None = None
    """A second data set, whose test split is scored as out of domain. It shows whether uncertainty
    notices unfamiliar inputs."""
    shift: list[Positive | str] | None = None
    """How to [change the test inputs](corruptions.md), to see how the methods degrade. An entry is `noise`,
    `blur`, `contrast`, `rotation`, `translation`, `occlusion` or your own `module:function`, or a number for Gaussian
    noise of that size on the normalised inputs. By default a job that classifies images tries those six. `[]` turns
    it off."""
    shift_examples: Count | None = None
    """The test examples that each corruption gets, at three strengths. By default there are at most 200, and for
    the default corruptions no more than take a fifth of the evaluation."""
    ranks: list[Natural] = []
    """Ranks at which to plot the validation NLL, to see what the low-rank part adds."""
    geometry: Natural = 0
    """The number of the posterior's principal directions along which to plot the training loss.
    Each costs 25 passes over `evaluate.batchnorm_examples`."""

    _rank = field_validator("rank")(check_rank)

    @field_validator("shift", mode="before")
    @classmethod
    def _shift(cls, entries: object) -> object:
        """Say what is wrong with an entry, where pydantic would say it for each type of the union."""
        if not isinstance(entries, list):
            return entries
        for entry in entries:
            is_size = type(entry) in (int, float) and 0 < entry < math.inf
            if not (is_size or entry in CORRUPTION_NAMES or is_import_path(entry)):
                raise ValueError(
                    f"{entry!r} should be {', '.join(CORRUPTION_NAMES)}, module:function or a number above 0."
                    f"{suggest(str(entry), CORRUPTION_NAMES)}"
                )
        return list(dict.fromkeys(entries))

    @property
    def noise_sizes(self) -> list[float]:
        """The numbers in `shift`."""
        return [entry for entry in self.shift or () if not isinstance(entry, str)]

    @property
    def corruptions(self) -> list[str]:
        """The names and functions in `shift`."""
        return [entry for entry in self.shift or () if isinstance(entry, str)]

    @field_validator("ranks")
    @classmethod
    def _ranks(cls, ranks: list[int]) -> list[int]:
        return [rank for rank in sorted(set(ranks)) if check_rank(rank) is not None]
