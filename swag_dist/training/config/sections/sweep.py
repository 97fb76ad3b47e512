"""The config's section `sweep`."""

from typing import Annotated, Any, Literal

from pydantic import Field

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
