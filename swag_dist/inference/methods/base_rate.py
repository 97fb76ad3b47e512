"""The prediction that ignores the inputs, which shows how much a model has learned."""

import inspect

import torch
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.store.results import BASE_RATE
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Block, Scorer, SelfAveraging
from swag_dist.inference.methods.base import Method
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.training.tasks.base import Task


class _Constant(SelfAveraging):
    def __init__(self, network: nn.Module, statistics: Tensor) -> None:
        super().__init__(network, 1, Axis())
        self._statistics = statistics

    def of_fold(self, fold: int) -> Ensemble:
        return self

    def passes_on(self, split: str) -> float:
        return 0

    def average(self, scorer: Scorer, block: Block) -> Tensor:
        return self._statistics.repeat(len(block.targets), 1)


class BaseRate(Method):
    """The classes' shares, or the target's mean and spread, for every example."""

    name, position = BASE_RATE, 300
    needs_validation, predicts = True, False

    def suits(self, task: Task) -> bool:
        """Whether the task defines `constant_statistics` for its present `statistics`."""
        for kind in inspect.getmro(type(task)):
            if "constant_statistics" in vars(kind):
                return kind is not Task
            if "statistics" in vars(kind):
                break
        return False

    def fit(self, context: FitContext) -> Fitted:
        splits = context.splits
        _, targets = splits.fitting_examples(_Constant(context.model, splits.one_example))
        weights = torch.ones(len(targets), dtype=torch.float64) * splits.fitting_weights
        statistics = context.task.constant_statistics(targets, weights)
        return Fitted(_Constant(context.model, statistics), was_trained=False)
