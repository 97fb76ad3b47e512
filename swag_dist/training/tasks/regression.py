"""Regression with a predicted mean and variance. The draws are merged into one Gaussian."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.special import ndtr, ndtri

from swag_dist.errors import UsageError
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.base import Task, wrong_output
from swag_dist.training.tasks.metrics import aurc, mean_of

Z_95 = 1.959963984540054
_MIN_VARIANCE = 1e-6  # of the standardised target


def interval_reliability(standardised_errors: Tensor) -> tuple[Tensor, Tensor]:
    """Levels from 5% to 95%, and the share of targets within each one's central interval."""
    levels = torch.linspace(0.05, 0.95, 19, dtype=torch.float64)
    reached = torch.erf(standardised_errors / math.sqrt(2))
    return levels, torch.stack([(reached <= level).double().mean() for level in levels])


def _along(values: Any, start: Sequence[float], end: Sequence[float]) -> Any:
    """Map linearly between knots, and with a slope of 1 beyond them."""
    return np.interp(values, start, end) + values - np.clip(values, start[0], start[-1])


class Regression(Task):
    """The task of predicting one number, as a Gaussian.

    The model returns (batch, 2): the standardised mean, and its variance before a softplus. A model on a user's
    Dataset may return only the mean. It is then trained on squared errors, and every example gets the same noise.

    The statistics are that mean, its square and the variance. Results are in the target's units,
    also where the model predicts its logarithm. The target's mean then depends on that variance, and
    a temperature mustn't move it. So a fourth statistic holds the temperature that has been applied.
    """

    packed_for = "regression"
    reliability_axes = ("level of the central interval", "share of targets inside")
    _asked: Sequence[float] = (0.0,)  # the knots of `with_knots`
    _given: Sequence[float] = (0.0,)
    _usual_scores: Sequence[float] = (-Z_95, 0.0, Z_95)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        if spec.target_shape:
            raise UsageError(
                f"Each target has the shape {spec.target_shape}, which needs a task of your own."
            )

    @property
    def outputs(self) -> int:
        return 1 if self.spec.noise_std else 2

    def with_knots(self, knots: Sequence[tuple[float, float]]) -> Self:
        """A copy whose quantiles are recalibrated, as `calibration/quantiles.py` describes."""
        task = copy.copy(self)
        task._asked, task._given = zip(*knots, strict=True)
        task._usual_scores = task._recalibrated(Regression._usual_scores)
        return task

    def _recalibrated(self, scores: Sequence[float]) -> list[float]:
        return list(map(float, _along(np.array(scores), self._asked, self._given)))

    def scores_to_fit(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """The targets' normal scores (n,), which are standard normal if every quantile is right."""
        return self._normal_score(averaged, targets)

    def _gaussian(self, output: Any) -> tuple[Tensor, Tensor]:
        if self.spec.noise_std:
            mean = output.reshape(len(output)).double()
            return mean, torch.full_like(mean, self.spec.noise_std**2)
        if not isinstance(output, Tensor) or output.shape[1:] != (2,):
            expected = "A regression model should return a mean and a raw variance as (batch, 2)"
            raise wrong_output(expected, output)
        return output[:, 0].float(), functional.softplus(output[:, 1].float()) + _MIN_VARIANCE

    def loss(self, output: Any, batch: Batch) -> Tensor:
        mean, variance = self._gaussian(output)
        if self.spec.noise_std:
            return functional.mse_loss(mean.float(), batch["y"].reshape(len(mean)).float())
        target = (
            (self._modelled(batch["y"]) - self.spec.target_mean) / self.spec.target_std
        ).float()
        return 0.5 * (variance.log() + (target - mean).square() / variance).mean()

    def statistics(self, output: Any) -> Tensor:
        mean, variance = (values.double() for values in self._gaussian(output))
        applied = [torch.ones_like(mean)] if self.spec.log_target else []
        return torch.stack([mean, mean.square(), variance, *applied], 1)

    def constant_statistics(self, targets: Tensor, weights: Tensor) -> Tensor:
        values = (self._modelled(targets.double()) - self.spec.target_mean) / self.spec.target_std
        mean = mean_of(values, weights)
        variance = mean_of((values - mean).square(), weights) + _MIN_VARIANCE
        return values.new_tensor([[mean, mean**2, variance, *[1.0] * self.spec.log_target]])

    def _modelled(self, targets: Tensor) -> Tensor:
        return targets.log() if self.spec.log_target else targets

    def _in_units(self, modelled: Tensor) -> Tensor:
        return modelled.exp() if self.spec.log_target else modelled

    def _variances(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        mean, square, variance, *_ = averaged.unbind(1)
        unit = self.spec.target_std**2
        return variance * unit, (square - mean.square()).clamp_min(0) * unit

    def _predictive(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of the target or, with `log_target`, of its logarithm."""
        data, model = self._variances(averaged)
        return averaged[:, 0] * self.spec.target_std + self.spec.target_mean, (data + model).sqrt()

    def _moments(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """The same two in the target's own units."""
        mean, std = self._predictive(averaged)
        if not self.spec.log_target:
            return mean, std
        temperature = 1 if self.spec.tempered_mean else averaged[:, 3]
        variance = std.square() / temperature
        expected = (mean + variance / 2).exp()
        return expected, expected * (temperature * variance.expm1()).sqrt()

    def mean(self, averaged: Tensor) -> Tensor:
        """Each prediction's mean, in the target's units: (n,)."""
        return self._moments(averaged)[0]

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """The draws' mean variance, and the variance of their means."""
        data, model = self._variances(averaged)
        if not self.spec.log_target:
            return data, model
        factor = self.doubt(averaged).square() / (data + model)  # the shares are the logarithm's
        return data * factor, model * factor

    def doubt(self, averaged: Tensor) -> Tensor:
        return self._moments(averaged)[1]

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        """The student's expected NLL of a target from the teacher's Gaussian."""
        mean, variance = self._gaussian(output)
        centre, square, noise, *_ = taught.unbind(1)
        spread = (square - centre.square() + noise).float()
        return (
            0.5 * (variance.log() + ((centre.float() - mean).square() + spread) / variance).mean()
        )

    def nonconformity(self, averaged: Tensor, targets: Tensor) -> Tensor:
        return self._normal_score(averaged, targets).abs()

    def _normal_score(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """Where each target lies in its prediction, on the scale of a standard normal."""
        mean, std = self._predictive(averaged)
        return (self._modelled(targets) - mean) / std

    def _at_scores(self, averaged: Tensor, scores: Sequence[float]) -> Tensor:
        """The targets that would have these normal scores: (n, scores)."""
        mean, std = self._predictive(averaged)
        return self._in_units(mean[:, None] + std[:, None] * std.new_tensor(scores))

    def crps(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """Return each example's CRPS, in closed form for a Gaussian or a log-normal (Baran and Lerch, 2015)."""
        (mean, std), z = self._predictive(averaged), self._normal_score(averaged, targets)
        if self.spec.log_target:
            rest = ndtr(z - std) + ndtr(std / math.sqrt(2)) - 1
            crps: Tensor = targets * (2 * ndtr(z) - 1) - 2 * (mean + std.square() / 2).exp() * rest
            return crps
        density = (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
        return std * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        mean, std = self._predictive(averaged)
        targets = self._modelled(targets)
        nll = 0.5 * (((targets - mean) / std).square() + math.log(2 * math.pi)) + std.log()
        return nll + targets if self.spec.log_target else nll  # the density of y, not of log y

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        (mean, _), score = self._moments(averaged), self._normal_score(averaged, targets)
        score = torch.from_numpy(_along(score.numpy(), self._given, self._asked))
        return super().example_scores(averaged, targets) | {
            "error": (targets - mean).abs(),
            "doubt": self.doubt(averaged),
            "standardised_error": score.abs(),
            "pit": ndtr(score),
            "crps": self.crps(averaged, targets),
        }

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        weights = scores.get("weight")
        return super().metrics_from_scores(scores) | {
            "rmse": mean_of(scores["error"].square(), weights) ** 0.5,
            "crps": mean_of(scores["crps"], weights),
            "coverage_95": mean_of(scores["standardised_error"] <= Z_95, weights),
            "aurc": aurc(scores["doubt"], scores["error"]),
        }

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        """Multiply the predictive variance."""
        mean, square, *scaled = averaged.unbind(1)
        spread = temperature * (square - mean.square())
        return torch.stack(
            [mean, mean.square() + spread, *(temperature * variance for variance in scaled)], 1
        )

    def region_size(self, averaged: Tensor, threshold: float) -> Tensor:
        return self._at_scores(averaged, [-threshold, threshold]).diff()[:, 0]

    def quantiles(self, averaged: Tensor, levels: Sequence[float]) -> dict[str, Any]:
        scores = self._recalibrated(ndtri(averaged.new_tensor(levels)).tolist())
        values = self._at_scores(averaged, scores)
        return {
            f"quantile_{level}": column
            for level, column in zip(levels, values.numpy().T, strict=True)
        }

    def reliability_from_scores(self, scores: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return interval_reliability(scores["standardised_error"])

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        return {name: column.numpy() for name, column in self.exported(averaged, threshold).items()}

    def exported(self, averaged: Tensor, threshold: float | None) -> dict[str, Tensor]:
        mean, std = self._moments(averaged)
        low, middle, high = self._usual_scores
        steps = {"lower_95": low, "upper_95": high}
        if threshold is not None:
            steps |= {"conformal_lower": -threshold, "conformal_upper": threshold}
        if self.spec.log_target or self.spec.grid:
            steps["median"] = middle
        bounds = self._at_scores(averaged, list(steps.values())).unbind(1)
        return {"mean": mean, "std": std} | dict(zip(steps, bounds, strict=True))


class MultiTargetRegression(Task):
    """Several numbers at once. The model returns (batch, 2k):
    the k standardised means, then their variances before a softplus.

    The targets count as independent, given the input. They share one temperature, and one conformal
    threshold, so that all k intervals hold at once.
    """

    packed_for, reliability_axes = "regression", Regression.reliability_axes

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
            raise wrong_output(
                f"For {len(self._each)} targets the model should return their means and then their "
                f"raw variances, as (batch, {self.outputs})",
                output,
            )
        return zip(self._each, output.unflatten(1, (2, -1)).unbind(2), strict=True)

    def _parts(self, averaged: Tensor) -> Iterator[tuple[Regression, Tensor]]:
        return zip(self._each, averaged.chunk(len(self._each), 1), strict=True)

    def loss(self, output: Any, batch: Batch) -> Tensor:
        pairs = zip(self._outputs(output), batch["y"].unbind(1), strict=True)
        return torch.stack([task.loss(part, {"y": y}) for (task, part), y in pairs]).sum()

    def statistics(self, output: Any) -> Tensor:
        return torch.cat([task.statistics(part) for task, part in self._outputs(output)], 1)

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        pairs = zip(self._outputs(output), self._parts(taught), strict=True)
        return torch.stack(
            [
                task.distillation_loss(target_output, part)
                for (task, target_output), (_, part) in pairs
            ]
        ).sum()

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        pairs = zip(self._parts(averaged), targets.unbind(1), strict=True)
        return torch.stack([task.nll(part, y) for (task, part), y in pairs]).sum(0)

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        pairs = zip(self._parts(averaged), targets.unbind(1), strict=True)
        scores = [task.example_scores(part, y) for (task, part), y in pairs]
        return super().example_scores(averaged, targets) | {
            "errors": torch.stack([target_scores["error"] for target_scores in scores], 1),
            "standardised_error": torch.stack(
                [target_scores["standardised_error"] for target_scores in scores], 1
            ),
        }

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        rmse = [
            mean_of(errors.square(), scores.get("weight")) ** 0.5 for errors in scores["errors"].T
        ]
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
        """Return the data and the model uncertainty, summed over the targets, each in units of its variance in
        training.
        """
        mean, square, variance, *_ = averaged.unflatten(1, (len(self._each), -1)).unbind(2)
        return variance.sum(1), (square - mean.square()).clamp_min(0).sum(1)

    def nonconformity(self, averaged: Tensor, targets: Tensor) -> Tensor:
        return self.example_scores(averaged, targets)["standardised_error"].amax(1)

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        return {name: column.numpy() for name, column in self.exported(averaged, threshold).items()}

    def exported(self, averaged: Tensor, threshold: float | None) -> dict[str, Tensor]:
        return {
            f"{column}_{name}": values
            for name, (task, part) in zip(self.names, self._parts(averaged), strict=True)
            for column, values in task.exported(part, threshold).items()
        }

    def quantiles(self, averaged: Tensor, levels: Sequence[float]) -> dict[str, Any]:
        return {
            f"{column}_{name}": values
            for name, (task, part) in zip(self.names, self._parts(averaged), strict=True)
            for column, values in task.quantiles(part, levels).items()
        }
