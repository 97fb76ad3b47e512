"""`Scores`: the few numbers of each example that outlive a block of predictions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from swag_dist.distributed.mesh import Axis
from swag_dist.tasks.base import Task

_AVERAGED, _TARGETS = "whole:averaged", "whole:targets"


def needs_whole_predictions(task: Task) -> bool:
    """Whether the task computes metrics from all predictions at once, which must then be kept."""
    kind = type(task)
    return kind.metrics is not Task.metrics or kind.reliability is not Task.reliability


class Scores:
    """Columns of one value an example, filled block by block, and the metrics that follow."""

    def __init__(self, task: Task, examples: int) -> None:
        self.task, self.examples = task, examples
        self.columns: dict[str, Tensor] = {}
        self.finite = True  # whether every prediction was
        self._filled = 0

    def add(self, averaged: Tensor, targets: Tensor | None, **more: Tensor) -> None:
        """Reduce the next block, whose statistics are `averaged` (n, m). `more` are kept too."""
        columns = dict(more)
        if targets is not None:
            columns |= self.task.example_scores(averaged, targets)
            if needs_whole_predictions(self.task):
                columns |= {_AVERAGED: averaged, _TARGETS: targets}
        self.finite &= bool(averaged.sum().isfinite())
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = values.new_empty((self.examples, *values.shape[1:]))
            self.columns[name][self._filled : self._filled + len(averaged)] = values
        self._filled += len(averaged)

    def join(self, ranks: Axis) -> None:
        """Append the ranks' scores to one another, in rank order. Call on every rank."""
        if ranks.size == 1:
            return
        parts: list[Mapping[str, Tensor]] = [
            ranks.broadcast_tensors(self.columns, source) for source in range(ranks.size)
        ]
        parts = [part for part in parts if part]
        self.columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def metrics(self) -> dict[str, float]:
        if _AVERAGED in self.columns:
            return self.task.metrics(self.columns[_AVERAGED], self.columns[_TARGETS])
        return self.task.metrics_from_scores(self.columns)

    def reliability(self) -> tuple[Tensor, Tensor] | None:
        if _AVERAGED in self.columns:
            return self.task.reliability(self.columns[_AVERAGED], self.columns[_TARGETS])
        return self.task.reliability_from_scores(self.columns)
