"""`Objective`: the validation metric by which a sweep chooses."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from swag_dist.training.config.sections.sweep import SweepConfig

WORST = 1e9  # the loss of a trial that has no value


class Objective(NamedTuple):
    """A metric, and whether its lowest or its highest value is best."""

    metric: str = "nll"
    mode: str = "min"

    @classmethod
    def of(cls, settings: SweepConfig) -> "Objective":
        return cls(settings.metric, settings.mode or "min")

    @property
    def title(self) -> str:
        return "NLL" if self.metric == "nll" else self.metric

    def value(self, row: Mapping[str, Any]) -> float | None:
        """A combination's metric, for the method that `predict` would use."""
        return row.get(f"calibrated_{self.metric}")

    def loss(self, value: float | None) -> float:
        """Turn a value of the metric into a number of which the lowest is best."""
        if value is None:
            return WORST
        return -value if self.mode == "max" else value

    def epoch_loss(self, row: Mapping[str, Any]) -> float:
        """The `loss` of the SWA weights after an epoch, from its row of the history."""
        return self.loss(row.get(f"swa_validation_{self.metric}"))
