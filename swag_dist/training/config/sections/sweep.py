"""The config's section `sweep`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from swag_dist.training.config.sections.base import Count, NonNegative, Section


class SweepConfig(Section):
    """What `swag-dist sweep` searches. See [sweeps](../guides/sweeps.md)."""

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
    """Stops poor trainings early, by the validation metric of their SWA weights."""
    grace_epochs: Count = 2
    """The epochs that a training gets before ASHA may stop it. Raise it if early scores mislead."""
    reduction_factor: Annotated[int, Field(ge=2)] = 3
    """At each of ASHA's rungs, one in this many trainings goes on."""
    max_concurrent: Count | None = None
    """Trainings at a time; by default as many as fit. Lower it to leave room on a shared
    cluster."""
    tolerance: NonNegative = 0.005
    """The recommendation is the cheapest setting whose validation metric is within this of the
    best."""
    metric: str = "nll"
    """The validation metric that chooses the winner, and that ASHA and Optuna go by. Any of the task's will do."""
    mode: Literal["min", "max"] | None = None
    """Whether the lowest or the highest value of that metric is best. Any other than `nll` needs it."""

    @model_validator(mode="after")
    def _has_a_direction(self) -> Self:
        if self.metric != "nll" and self.mode is None:
            raise ValueError(f"sweep.metric={self.metric} needs a sweep.mode, min or max.")
        return self
