"""Regression with a predicted mean and variance. The draws are merged into one Gaussian."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from swag_dist.data.batch import Batch
from swag_dist.data.index import Spec
from swag_dist.errors import UsageError
from swag_dist.tasks.base import Task
from swag_dist.tasks.risk import aurc

Z_95 = 1.959963984540054
_MIN_VARIANCE = 1e-6  # of the standardised target


class Regression(Task):
    """The model returns (batch, 2): the standardised mean, and its variance before a softplus.

    The statistics are that mean, its square and the variance. Results are in the target's units.
    """

    reliability_axes = ("level of the central interval", "share of targets inside")

    def __init__(self, spec: Spec) -> None:
        if spec.classes is not None or spec.target_shape:
            raise UsageError(
                "Regression needs one number as its target: pack with --task regression."
            )
        super().__init__(spec)

    @property
    def outputs(self) -> int:
        return 2

    def _gaussian(self, output: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(output, Tensor) or output.shape[1:] != (2,):
            given = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise UsageError(
                f"A regression model should return a mean and a raw variance as (batch, 2), not {given}."
            )
        return output[:, 0].float(), functional.softplus(output[:, 1].float()) + _MIN_VARIANCE

    def loss(self, output: Any, batch: Batch) -> Tensor:
        mean, variance = self._gaussian(output)
        target = ((batch["y"] - self.spec.target_mean) / self.spec.target_std).float()
        return 0.5 * (variance.log() + (target - mean).square() / variance).mean()

    def statistics(self, output: Any) -> Tensor:
        mean, variance = (values.double() for values in self._gaussian(output))
        return torch.stack([mean, mean.square(), variance], 1)

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """The draws' mean variance, and the variance of their means."""
        mean, square, variance = averaged.unbind(1)
        unit = self.spec.target_std**2
        return variance * unit, (square - mean.square()).clamp_min(0) * unit

    def _predictive(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        data, model = self.uncertainty(averaged)
        return averaged[:, 0] * self.spec.target_std + self.spec.target_mean, (data + model).sqrt()

    def doubt(self, averaged: Tensor) -> Tensor:
        return self._predictive(averaged)[1]

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        """The student's expected NLL of a target from the teacher's Gaussian."""
        mean, variance = self._gaussian(output)
        centre, square, noise = taught.unbind(1)
        spread = (square - centre.square() + noise).float()
        return (
            0.5 * (variance.log() + ((centre.float() - mean).square() + spread) / variance).mean()
        )

    def nonconformity(self, averaged: Tensor, targets: Tensor) -> Tensor:
        mean, std = self._predictive(averaged)
        return (targets - mean).abs() / std

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        mean, std = self._predictive(averaged)
        return 0.5 * (((targets - mean) / std).square() + math.log(2 * math.pi)) + std.log()

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        mean, _ = self._predictive(averaged)
        return super().example_scores(averaged, targets) | {
            "error": (targets - mean).abs(),
            "doubt": self.doubt(averaged),
            "standardised_error": self.nonconformity(averaged, targets),
        }

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        return super().metrics_from_scores(scores) | {
            "rmse": float(scores["error"].square().mean().sqrt()),
            "coverage_95": float((scores["standardised_error"] <= Z_95).double().mean()),
            "aurc": aurc(scores["doubt"], scores["error"]),
        }

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        """Multiply the predictive variance."""
        mean, square, variance = averaged.unbind(1)
        spread = temperature * (square - mean.square())
        return torch.stack([mean, mean.square() + spread, temperature * variance], 1)

    def region_size(self, averaged: Tensor, threshold: float) -> Tensor:
        return 2 * threshold * self._predictive(averaged)[1]

    def reliability_from_scores(self, scores: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        levels = torch.linspace(0.05, 0.95, 19, dtype=torch.float64)
        reached = torch.erf(scores["standardised_error"] / math.sqrt(2))
        return levels, torch.stack([(reached <= level).double().mean() for level in levels])

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        mean, std = (values.numpy() for values in self._predictive(averaged))
        columns = {
            "mean": mean,
            "std": std,
            "lower_95": mean - Z_95 * std,
            "upper_95": mean + Z_95 * std,
        }
        if threshold is not None:
            columns["conformal_lower"] = mean - threshold * std
            columns["conformal_upper"] = mean + threshold * std
        return columns
