"""The config's section `swag`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from swag_dist.training.config.sections.base import Count, Natural, Positive, Section, check_rank


class SwagConfig(Section):
    """Which iterates are collected into the posterior."""

    start_epoch: Natural | None = None
    """The epochs of burn-in before collecting starts; by default half of all. The loss should have
    levelled off by then."""
    lr: Positive | None = None
    """The constant rate while collecting; by default `train.lr`, or a quarter of that after a schedule of
    your own. A higher rate gives a wider posterior. It is the setting most worth a sweep."""
    every: Positive = 1
    """The time between collections, in `swag.unit`. 0.25 epochs collects four times an epoch. Lower
    it for short runs, to get at least `swag.max_rank` iterates."""
    unit: Literal["epoch", "step"] = "epoch"
    """Whether `swag.every` counts an `epoch` or a `step`."""
    max_rank: Natural = 20
    """K, the number of deviation columns kept for the low-rank covariance. Each costs one copy of
    the weights. 0 keeps only the diagonal."""
    chains: Count = 1
    """Splits the workers into this many SGD chains, which explore separately. Each chain gets the same
    number of workers, so this must divide that number. The exceptions are folds, and independent chains on a
    single worker. See [chains](../explanation/chains.md)."""
    mode: Literal["forked", "independent", "folds"] = "forked"
    """`forked` chains share their burn-in and are pooled into one Gaussian. `independent` chains
    start apart and are mixed (MultiSWAG).
    `folds` are independent chains, by default 5, that each [leave out a fold](../explanation/chains.md#folds)."""
    parameters: Annotated[list[str], Field(min_length=1)] | None = None
    """Name patterns of the parameters that SWAG covers, such as `[head]`; by default all. The
    others are frozen after the burn-in. Use it to save memory and prediction time."""
    offload: bool = False
    """Keeps the deviation columns in pinned host memory. Set it if they don't fit on the GPU."""
    validate_mean: bool = False
    """Also validates the SWA mean during training, to show when more collecting stops helping."""

    _rank = field_validator("max_rank")(check_rank)

    @model_validator(mode="before")
    @classmethod
    def _five_folds(cls, value: Any) -> Any:
        is_folds = isinstance(value, dict) and value.get("mode") == "folds"
        return {"chains": 5} | value if is_folds else value
