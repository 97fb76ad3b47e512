"""Gradient boosting, which is what most people would otherwise use on a table, and its blend with the network."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.errors import UsageError
from swag_dist.inference.calibration.temperature import is_clear_gain
from swag_dist.inference.ensembles.growing import Fold, Rows, grow_trees
from swag_dist.inference.ensembles.trees import Blend, Trees
from swag_dist.inference.methods.base import JobMethod
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.inference.methods.registry import best_swag_method
from swag_dist.keys import derive_seed
from swag_dist.training.data.batch import Batch
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.classification import Classification
from swag_dist.training.tasks.distribution import Distribution
from swag_dist.training.tasks.regression import Regression
from swag_dist.user_code import wrap_user_errors

_MOST_CLASSES = 30  # each has trees of its own
_WEIGHTS = torch.linspace(0.01, 0.99, 50, dtype=torch.float64)
_STANDARD_ERRORS = 2.0  # by which a part alone must beat the blend
_NO_DRAWS = (
    "gradient_boosting has no posterior, so its uncertainty doesn't grow far from the training data. "
    "Watch `unfamiliar` for that, or use the method `blend`."
)


def _rows(batches: Iterable[Batch], weights: NDArray[Any] | None) -> Rows:
    parts = [(b["x"].flatten(1).float().cpu().numpy(), b["y"].cpu().numpy()) for b in batches]
    x, y = map(np.concatenate, zip(*parts, strict=True))
    return Rows(x, y, np.ones(len(y)) if weights is None else weights / weights.mean())


def _folds(context: FitContext) -> list[Fold]:
    """Return each chain's training examples, with those of its validation examples that may be fitted on."""
    data, validation = JobMethod.job(context).data, context.splits.splits["validation"]
    owners = validation.metadata.get("folds", np.zeros(validation.examples))
    may_fit = np.isin(np.arange(validation.examples), context.splits.rows.fitting)
    weights, folds = validation.metadata.get("weights"), list[Fold]()
    for chain in range(data.folds or 1):
        train, held_out = data.of_chain(chain).ordered("train"), None
        if (chosen := may_fit & (owners == chain)).any():
            batches = validation.only(torch.from_numpy(chosen))()
            held_out = _rows(batches, None if weights is None else weights[chosen])
        folds.append(
            (_rows(train.batches(0, train.examples), train.metadata.get("weights")), held_out)
        )
    return folds


def _losses(context: FitContext, statistics: Tensor, targets: Tensor) -> Tensor:
    """Return each fitting example's NLL or, for a number, its CRPS: (n,).

    A density's NLL mostly rewards spikes at values that repeat, which say little of how close a prediction is.
    """
    task = context.task
    loss = task.crps if isinstance(task, Regression) else task.nll
    return loss(statistics, targets) * context.splits.fitting_weights


def _is_clearly_better(context: FitContext, first: Fitted, second: Fitted) -> bool:
    losses = []
    for fitted in (first, second):
        statistics, targets = context.splits.fitting_examples(fitted.ensemble)
        losses.append(_losses(context, fitted.temperature.apply(context.task, statistics), targets))
    gains = losses[1] - losses[0]
    return context.agree(is_clear_gain(gains, _STANDARD_ERRORS))


def _trees_weight(context: FitContext, network: Fitted, trees: Fitted) -> float:
    """Return the trees' weight in the blend: its posterior mean, under a Beta(2, 2) prior that favours one half.

    For a number, the likelihood is that of a Laplace distribution whose scale is the mean CRPS.
    """
    ours, targets = context.splits.fitting_examples(network.ensemble)
    theirs, _ = context.splits.fitting_examples(trees.ensemble)

    def loss(weight: float) -> float:
        return float(_losses(context, ours.lerp(theirs, weight), targets).mean())

    if isinstance(context.task, Regression):  # a mixture's CRPS is a parabola in the weight
        parabola = np.polyfit([0, 0.5, 1], np.nan_to_num([loss(0), loss(0.5), loss(1)]), 2)
        losses = torch.from_numpy(np.polyval(parabola, _WEIGHTS.numpy())).clamp_min(1e-300).log()
    else:
        losses = torch.tensor([loss(weight) for weight in _WEIGHTS.tolist()])
    posterior = ((_WEIGHTS * (1 - _WEIGHTS)).log() - len(targets) * losses).softmax(0)
    return context.agree(round(float((posterior @ _WEIGHTS).nan_to_num(0.5)), 3))


class _UsesTrees(JobMethod):
    needs_validation, uses_trees, is_fallback = True, True, True

    def applies(self) -> bool:
        return self.config.baselines.boosting

    def suits(self, task: Task) -> bool:
        is_plain = type(task) in (Classification, Regression, Distribution)
        is_vector = bool(task.spec.input_shape) and not task.spec.noise_std
        return is_plain and is_vector and task.outputs <= _MOST_CLASSES


class GradientBoosting(_UsesTrees):
    """LightGBM's trees on the network's own inputs and folds, with a temperature."""

    name, position, rival = "gradient_boosting", 200, True

    def fit(self, context: FitContext) -> Fitted:
        size = 4 * self.job(context).data.sizes["train"] * math.prod(context.task.spec.input_shape)
        if size > self.config.data.memory_mb * 2**20:
            raise UsageError(
                "The trees need all training examples in memory, and those exceed data.memory_mb."
            )
        context.announce("evaluating gradient_boosting")

        def grow() -> dict[str, Any]:
            folds, seed = _folds(context), derive_seed(self.config.run.seed, "trees") % 2**30
            with wrap_user_errors("Gradient boosting"):
                return grow_trees(context.task, folds, seed)

        trees = Trees(context.model, **context.world.first(grow), world=context.posterior.world)
        return replace(context.tempered(trees), caveats=[_NO_DRAWS])

    def replaces(self, context: FitContext, default: Fitted) -> bool:
        return _is_clearly_better(context, self.fitted(context), default)


class Blended(_UsesTrees):
    """The mixture of calibrated SWAG and the trees, with a temperature of its own."""

    name, position = "blend", 190

    def fit(self, context: FitContext) -> Fitted:
        network = best_swag_method(context).fitted(context)
        trees = GradientBoosting(self.config).fitted(context)
        weight = _trees_weight(context, network, trees)
        fitted = context.tempered(Blend(network.ensemble, trees.ensemble, weight))
        return replace(
            fitted, chosen=network.chosen | {"trees_weight": weight}, caveats=network.caveats
        )

    def replaces(self, context: FitContext, default: Fitted) -> bool:
        return not _is_clearly_better(context, default, self.fitted(context))
