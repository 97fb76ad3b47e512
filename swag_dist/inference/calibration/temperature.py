"""Fits a temperature, and chooses among posteriors, without trusting a few examples too far.

Both are maximum a posteriori estimates, which leave things as they are unless the data objects:

    minimise   Σ_i NLL_i  +  (log T)² / (2 σ_T²)  +  (log scale − log scale₀)² / (2 σ_scale²)

The sum grows with the number of examples and the priors don't, so thousands of examples give the
plain best fit, and a few dozen easy ones hardly move anything.

A classifier's temperature can also rise with the draws' disagreement, as T · (1 + slope · s), where s is the model's
share of the prediction's entropy. That hardly changes the validation NLL, and lowers it on inputs of another kind.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from torch import Tensor

from swag_dist.core.store.predictor import MethodRecord
from swag_dist.keys import derive_seed
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.classification import Classification, data_share

Key = TypeVar("Key")

TEMPERATURES = (0.02, 50.0)
TEMPERATURE_PRIOR_STD = 0.5  # of log T
SCALE_PRIOR_STD = 1.0  # of the scale's logarithm
HELD_OUT_SHARE = 1 / 3  # of the validation set
SLOPES = (1.0, 2.0, 3.0, 4.0)
SLOPE_COST = 0.005  # the share of the validation NLL that a slope may add

# To replace the draws, the mean alone must gain this much NLL, beyond this many standard errors.
_CLEAR_GAIN, _STANDARD_ERRORS, _LEAST_EXAMPLES = 0.005, 3.0, 30


@dataclass(frozen=True)
class ValidationRows:
    """What each validation example is used for. The rows are in a seeded random order."""

    fitting: Tensor  # these fit temperatures
    held_out: Tensor  # these give guarantees, so each is of another group, and none of those is in `fitting`
    spare: Tensor  # one example of each group in `fitting`, on which rare classes fall back
    overlap: bool = False  # the examples that fit also give the conformal thresholds

    def for_folds(self, examples: int) -> "ValidationRows":
        """Return the rows for predictions out of fold, all of which fit the temperature, as it is one number.

        The larger part is then the one that tests the review threshold.
        """
        spare, held_out = sorted(
            (self.held_out, self.spare), key=len, reverse=not len(self.held_out)
        )
        others = torch.arange(examples)[~torch.isin(torch.arange(examples), self.fitting)]
        return ValidationRows(torch.cat([self.fitting, others]), held_out, spare, overlap=True)


def split_validation(
    examples: int, least_held_out: int | None, seed: int, groups: NDArray[Any] | None = None
) -> ValidationRows:
    """Divide the validation examples into those that fit the calibration, and those held out for guarantees.

    None are held out if `least_held_out` is None, or more than their share.

    With `groups` (examples,), whole groups are held out, up to twice the share if they are few.
    """
    order = np.random.default_rng(derive_seed(seed, "conformal")).permutation(examples)
    units = order
    if groups is not None:
        units = order[np.unique(groups[order], return_index=True)[1]]  # a random row of each
        units = np.random.default_rng(derive_seed(seed, "groups")).permutation(units)
    count = int(len(units) * HELD_OUT_SHARE)
    if least_held_out is None or not can_hold_out(examples, len(units), least_held_out):
        count = 0
    elif count < least_held_out:
        count = least_held_out
    held_out, spare = units[:count], units[count:]
    fitting = spare if groups is None else order[~np.isin(groups[order], groups[held_out])]
    return ValidationRows(
        torch.from_numpy(fitting), torch.from_numpy(held_out), torch.from_numpy(spare)
    )


def can_hold_out(examples: int, groups: int, least: int) -> bool:
    """Whether there are enough examples and groups to hold out at least so many."""
    return int(min(examples, 2 * groups) * HELD_OUT_SHARE) >= least


@dataclass(frozen=True)
class Temperature:
    """What a method's averaged predictions are tempered by: value · (1 + slope · the model's share of the entropy)."""

    value: float = 1.0
    slope: float = 0.0

    @classmethod
    def of(cls, record: MethodRecord) -> Self:
        return cls(record.temperature, record.temperature_slope)

    @property
    def figures(self) -> dict[str, float]:
        """Its entries in the results' table `fitted`."""
        return {"temperature": self.value} | (
            {"temperature_slope": self.slope} if self.slope else {}
        )

    def apply(self, task: Task, averaged: Tensor) -> Tensor:
        """Temper `averaged` statistics (n, m)."""
        if self.slope:
            each = self.value * (1 + self.slope * (1 - data_share(averaged)))
            return cast(Classification, task).temper(averaged, each[:, None])
        return averaged if self.value == 1 else task.temper(averaged, self.value)


@dataclass(frozen=True)
class TemperatureFit:
    """A temperature, and how well it fits the examples that chose it."""

    temperature: float
    losses: Tensor  # (n,): each example's NLL at that temperature
    objective: float  # their sum plus the prior's penalty; infinite if any isn't finite
    slope: float = 0.0

    @property
    def applied(self) -> Temperature:
        return Temperature(self.temperature, self.slope)


def _total_nll(
    task: Task,
    averaged: Tensor,
    targets: Tensor,
    log_temperature: float,
    weights: Tensor | float = 1,
) -> float:
    total = float(
        (task.nll(task.temper(averaged, math.exp(log_temperature)), targets) * weights).sum()
    )
    return total if math.isfinite(total) else math.inf


def fit_temperature(
    task: Task, averaged: Tensor, targets: Tensor, weights: Tensor | float = 1
) -> TemperatureFit:
    """Fit a temperature to `averaged` statistics (n, m).

    The `weights` have a mean of 1. For regression the temperature is a factor on the variance.
    """

    def objective(log_temperature: float) -> float:
        penalty = (log_temperature / TEMPERATURE_PRIOR_STD) ** 2 / 2
        return _total_nll(task, averaged, targets, log_temperature, weights) + penalty

    unchanged = objective(0.0)
    if math.isfinite(unchanged):
        best = minimize_scalar(objective, bounds=np.log(TEMPERATURES), method="bounded")
        if best.fun < unchanged:
            temperature = math.exp(best.x)
            losses = task.nll(task.temper(averaged, temperature), targets) * weights
            return TemperatureFit(temperature, losses, float(best.fun))
    return TemperatureFit(1.0, task.nll(averaged, targets) * weights, unchanged)


def fit_with_slope(
    task: Task, averaged: Tensor, targets: Tensor, slope: float, weights: Tensor | float = 1
) -> TemperatureFit:
    """Fit a temperature that has this slope. The prior is on that of an example with the mean disagreement."""
    if not slope:
        return fit_temperature(task, averaged, targets, weights)
    neutral = Temperature(1 / (1 + slope * float(1 - data_share(averaged).mean())), slope)
    fit = fit_temperature(task, neutral.apply(task, averaged), targets, weights)
    return replace(fit, temperature=fit.temperature * neutral.value, slope=slope)


def steepest_fit(
    task: Task, averaged: Tensor, targets: Tensor, weights: Tensor | float = 1
) -> TemperatureFit:
    """Fit the temperature with the steepest slope that costs next to nothing on these examples.

    They can't show what a slope gains, as they are like the training data. Only classifiers get one.
    """
    steepest = flat = fit_temperature(task, averaged, targets, weights)
    if type(task).temper is not Classification.temper or not math.isfinite(flat.objective):
        return flat
    for slope in SLOPES:
        fit = fit_with_slope(task, averaged, targets, slope, weights)
        if not fit.objective <= (1 + SLOPE_COST) * flat.objective:
            break
        steepest = fit
    return steepest


def evidence_ratio(task: Task, averaged: Tensor, targets: Tensor, temperature: float) -> float:
    """How much these examples say about the temperature, as a multiple of what the prior says.

    It is the ratio of the two curvatures in log T, and grows in proportion to the examples.
    """
    step, centre = 0.1, math.log(temperature)
    below, at, above = (_total_nll(task, averaged, targets, centre + k * step) for k in (-1, 0, 1))
    return (below - 2 * at + above) / step**2 * TEMPERATURE_PRIOR_STD**2


def scale_penalty(scale: float, preferred: float) -> float:
    """Return the prior's penalty for a scale. Scale 0 has none, as `choose_posterior` holds it to a stricter test."""
    if not scale or not preferred:
        return 0.0
    return (math.log(scale / preferred) / SCALE_PRIOR_STD) ** 2 / 2


def is_clear_gain(gains: Tensor, standard_errors: float, least: float = 0.0) -> bool:
    """Whether the mean of the examples' `gains` (n,) exceeds `least` by so many standard errors."""
    if len(gains) < _LEAST_EXAMPLES:  # their standard error would mean little
        return False
    margin = standard_errors * float(gains.std()) / math.sqrt(len(gains))
    return float(gains.mean()) - margin > least


def choose_posterior(
    with_draws: Mapping[Key, TemperatureFit], without_draws: Mapping[Key, TemperatureFit]
) -> Key:
    """Return the key of the best fit, preferring those that average draws.

    Draws also disagree far from the data, which no validation example shows. So a mean alone wins
    only if it is clearly better, example by example.
    """
    best_drawn, best_mean = (
        min(fits, key=lambda key: fits[key].objective, default=None)
        for fits in (with_draws, without_draws)
    )
    if best_mean is None:
        assert best_drawn is not None
        return best_drawn
    if best_drawn is None or math.isinf(with_draws[best_drawn].objective):
        return best_mean
    gains = with_draws[best_drawn].losses - without_draws[best_mean].losses
    return best_mean if is_clear_gain(gains, _STANDARD_ERRORS, _CLEAR_GAIN) else best_drawn
