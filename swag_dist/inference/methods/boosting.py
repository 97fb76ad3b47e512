"""Gradient boosting, which is what most people would otherwise use on a table."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.errors import UsageError
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Block, Scorer, SelfAveraging
from swag_dist.inference.methods.base import JobMethod
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.training.data.module import DataModule
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.classification import Classification
from swag_dist.training.tasks.distribution import Distribution
from swag_dist.training.tasks.regression import Regression
from swag_dist.user_code import wrap_user_errors

_MOST_CLASSES = 30  # each has trees of its own
_MOST_VALUES = 255  # of a category that scikit-learn takes. A larger one goes in as a number.
# Of the logistics that make up its errors, in their standard deviations.
_SPREADS = (0.25, 0.5, 0.8)

# From coded inputs (n, features) to what a network would return.
Outputs = Callable[[NDArray[Any]], NDArray[Any]]


class _Trees(SelfAveraging):
    """One model for each fold."""

    def __init__(self, network: nn.Module, models: Sequence[Outputs]) -> None:
        super().__init__(network, len(models), Axis())
        self._models = models

    def of_fold(self, fold: int) -> Ensemble:
        return _Trees(self.model, [self._models[fold]])

    def average(self, scorer: Scorer, block: Block) -> Tensor:
        x = np.concatenate(
            [_coded(scorer.task.spec, batch["x"].flatten(1).cpu().numpy()) for batch in block]
        )
        each = (scorer.task.statistics(torch.from_numpy(model(x))) for model in self._models)
        return reduce(torch.add, each) / self.size


def _coded(spec: Spec, x: NDArray[Any]) -> NDArray[Any]:
    """The numbers, and then a code for each category, as a mark for each value would make trees slow."""
    spans = [category.span for category in spec.categories()]
    marks = [x[:, span.start : span.stop] for span in spans]
    codes = [np.where(one_hot.any(1), one_hot.argmax(1), np.nan) for one_hot in marks]
    return np.column_stack([np.delete(x, [i for span in spans for i in span], 1), *codes])


def _arrays(
    data: DataModule, spec: Spec, split: str
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
    ordered = data.ordered(split)
    parts = [
        (_coded(spec, batch["x"].flatten(1).cpu().numpy()), batch["y"].cpu().numpy())
        for batch in ordered.batches(0, ordered.examples)
    ]
    x, y = map(np.concatenate, zip(*parts, strict=True))
    return x, y, ordered.metadata.get("weights")


def _fit(task: Task, data: DataModule) -> Outputs:
    """It stops early on the validation examples or, if this chain has none, on some of its own."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    spec, (x, y, weights) = task.spec, _arrays(data, task.spec, "train")
    has_own = "validation" in data.sizes
    new, truth, _ = _arrays(data, task.spec, "validation") if has_own else (x[::10], y[::10], None)
    if not has_own:
        others = np.arange(len(y)) % 10 > 0
        x, y, weights = x[others], y[others], None if weights is None else weights[others]
    kind = HistGradientBoostingClassifier if spec.classes else HistGradientBoostingRegressor
    # Few rows need small trees and small steps, and can afford them.
    is_small, categories = len(y) < 3000, spec.categories()
    numbers = [False] * (x.shape[1] - len(categories))
    model = kind(
        learning_rate=0.06 if is_small else 0.12,
        max_leaf_nodes=10 if is_small else 31,
        min_samples_leaf=max(1, min(20, len(y) // 30)),
        max_iter=500,
        max_features=0.5,
        early_stopping=True,
        categorical_features=numbers
        + [len(category.span) <= _MOST_VALUES for category in categories],
        random_state=0,
    )
    if spec.classes:
        known = np.isin(truth, y)
        model.fit(x, y, weights, X_val=new[known], y_val=truth[known])

        def logits(inputs: NDArray[Any]) -> Any:
            probabilities = np.full((len(inputs), task.outputs), 0.5 / len(y))
            probabilities[:, model.classes_] = model.predict_proba(inputs).clip(1e-9)
            return np.log(probabilities)

        return logits

    def scaled(targets: NDArray[Any]) -> Any:
        if spec.grid:
            return np.interp(targets, spec.grid.edges, spec.grid.positions)
        return (
            (np.log(targets) if spec.log_target else targets) - spec.target_mean
        ) / spec.target_std

    model.fit(x, scaled(y), weights, X_val=new, y_val=scaled(truth))
    std = max(1e-3, float(np.sqrt(np.mean((model.predict(new) - scaled(truth)) ** 2))))
    spreads = np.log(np.expm1([std * spread for spread in _SPREADS] if spec.grid else [std**2]))

    def outputs(inputs: NDArray[Any]) -> NDArray[Any]:
        centres = model.predict(inputs)[:, None].repeat(len(spreads), 1)
        equal = [np.zeros_like(centres)] if spec.grid else []
        return np.hstack([*equal, centres, np.broadcast_to(spreads, centres.shape)])

    return outputs


class GradientBoosting(JobMethod):
    """scikit-learn's histogram trees on the network's own inputs and folds, with a temperature."""

    name, position = "gradient_boosting", 200
    needs_validation, predicts, rival = True, False, True

    def applies(self) -> bool:
        return self.config.baselines.boosting

    def suits(self, task: Task) -> bool:
        is_plain = type(task) in (Classification, Regression, Distribution)
        return is_plain and bool(task.spec.input_shape) and task.outputs <= _MOST_CLASSES

    def fit(self, context: FitContext) -> Fitted:
        data = self.job(context).data
        size = 4 * data.sizes["train"] * math.prod(context.task.spec.input_shape)
        if size > self.config.data.memory_mb * 2**20:
            raise UsageError(
                "It needs all training examples in memory, and they exceed data.memory_mb."
            )
        with wrap_user_errors("Gradient boosting"):
            models = [_fit(context.task, data.of_chain(c)) for c in range(data.folds or 1)]
        return context.tempered(_Trees(context.model, models))
