"""Temperature and conformal thresholds. They see validation examples only, and not the same ones."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from swag_dist.keys import derive_seed
from swag_dist.tasks.base import Task

TEMPERATURES = (0.02, 50.0)
_CONFORMAL_SHARE = 1 / 3


def split_validation(examples: int, level: float | None, seed: int) -> tuple[Tensor, Tensor]:
    """Return the rows for fitting and those for conformal thresholds, of which there may be none."""
    order = torch.from_numpy(
        np.random.default_rng(derive_seed(seed, "conformal")).permutation(examples)
    )
    held = int(examples * _CONFORMAL_SHARE)
    if level is None or _order_statistic(held, level) > held:
        held = 0
    return order[held:], order[:held]


def mean_nll(task: Task, averaged: Tensor, targets: Tensor) -> float:
    """Infinite where the predictions aren't finite, so that such a setting is never chosen."""
    nll = float(task.nll(averaged, targets).mean())
    return nll if math.isfinite(nll) else math.inf


def fit_temperature(task: Task, averaged: Tensor, targets: Tensor) -> tuple[float, float]:
    """Return the temperature with the lowest NLL, and that NLL."""
    plain = mean_nll(task, averaged, targets)
    if math.isinf(plain):
        return 1.0, plain
    best = minimize_scalar(
        lambda log: mean_nll(task, task.temper(averaged, math.exp(log)), targets),
        bounds=np.log(TEMPERATURES),
        method="bounded",
    )
    return (math.exp(best.x), float(best.fun)) if best.fun < plain else (1.0, plain)


def _order_statistic(examples: int, level: float) -> int:
    return math.ceil((examples + 1) * level - 1e-9)


def conformal_threshold(scores: Tensor, level: float) -> float:
    """Split conformal prediction: a new score is at most this with probability `level` or more."""
    return float(scores.sort().values[_order_statistic(len(scores), level) - 1])
