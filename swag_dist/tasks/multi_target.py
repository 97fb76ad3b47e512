"""Regression of several numbers at once, each with its own Gaussian."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from swag_dist.data.batch import Batch
from swag_dist.data.index import Spec
from swag_dist.errors import UsageError
from swag_dist.tasks.base import Task
from swag_dist.tasks.regression import Regression, interval_reliability


class MultiTargetRegression(Task):
    """The model returns (batch, 2k): the k standardised means, then their variances before a softplus.

    The targets count as independent, given the input. They share one temperature, and one conformal
    threshold, so that all k intervals hold at once.
    """

    reliability_axes = Regression.reliability_axes

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        (count,) = spec.target_shape
        self.names = spec.targets or [str(index) for index in range(count)]
        moments = zip(
            spec.target_means or [0] * count, spec.target_stds or [1] * count, strict=True
        )
        self._each = [
            Regression(
                spec.model_copy(update={"target_shape": [], "target_mean": m, "target_std": s})
            )
            for m, s in moments
        ]

    @property
    def outputs(self) -> int:
        return 2 * len(self._each)

    def _outputs(self, output: Any) -> Iterator[tuple[Regression, Tensor]]:
        if not isinstance(output, Tensor) or output.shape[1:] != (self.outputs,):
            given = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise UsageError(
                f"For {len(self._each)} targets the model should return their means and then their "
                f"raw variances, as (batch, {self.outputs}), not {given}."
            )
        return zip(self._each, output.unflatten(1, (2, -1)).unbind(2), strict=True)

    def _parts(self, averaged: Tensor) -> Iterator[tuple[Regression, Tensor]]:
        return zip(self._each, averaged.chunk(len(self._each), 1), strict=True)

    def loss(self, output: Any, batch: Batch) -> Tensor:
        pairs = zip(self._outputs(output), batch["y"].unbind(1), strict=True)
        return torch.stack([task.loss(own, {"y": y}) for (task, own), y in pairs]).sum()

    def statistics(self, output: Any) -> Tensor:
        return torch.cat([task.statistics(own) for task, own in self._outputs(output)], 1)

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        pairs = zip(self._outputs(output), self._parts(taught), strict=True)
        return torch.stack(
            [task.distillation_loss(own, part) for (task, own), (_, part) in pairs]
        ).sum()

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        pairs = zip(self._parts(averaged), targets.unbind(1), strict=True)
        return torch.stack([task.nll(part, y) for (task, part), y in pairs]).sum(0)

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        pairs = zip(self._parts(averaged), targets.unbind(1), strict=True)
        scores = [task.example_scores(part, y) for (task, part), y in pairs]
        return super().example_scores(averaged, targets) | {
            "errors": torch.stack([own["error"] for own in scores], 1),
            "standardised_error": torch.stack([own["standardised_error"] for own in scores], 1),
        }

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        rmse = scores["errors"].square().mean(0).sqrt().tolist()
        return (
            super().metrics_from_scores(scores)
            | {f"rmse_{name}": value for name, value in zip(self.names, rmse, strict=True)}
            | {"coverage_95": float(interval_reliability(scores["standardised_error"])[1][-1])}
        )

    def reliability_from_scores(self, scores: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return interval_reliability(scores["standardised_error"])

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        return torch.cat(
            [task.temper(part, temperature) for task, part in self._parts(averaged)], 1
        )

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """Summed over the targets, each in units of its own variance in the training data."""
        mean, square, variance, *_ = averaged.unflatten(1, (len(self._each), -1)).unbind(2)
        return variance.sum(1), (square - mean.square()).clamp_min(0).sum(1)

    def nonconformity(self, averaged: Tensor, targets: Tensor) -> Tensor:
        return self.example_scores(averaged, targets)["standardised_error"].amax(1)

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        return {
            f"{column}_{name}": values
            for name, (task, part) in zip(self.names, self._parts(averaged), strict=True)
            for column, values in task.columns(part, threshold).items()
        }
