"""Boosted trees as an ensemble: one LightGBM model for each fold, whose predictions are averaged.

For classes, the trees give logits. For a number, one set of trees gives its centre μ(x), and another the
logarithm of its spread s(x). The target is then μ + s · ε, where ε has the shape of the held-out residuals.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.packed import pack, unpack
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Block, Scorer, SelfAveraging
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.distribution import Distribution

_LOGISTIC_SCALE = 0.57  # of the logistic that is closest to a standard normal


def _before_softplus(values: Tensor) -> Tensor:
    values = values.clamp_min(1e-8)
    return values + (1 - (-values).exp()).log()


class Trees(SelfAveraging):
    """Boosted trees on the inputs of a `network`.

    Attributes:
        texts: each fold's models, in LightGBM's text format: one for classes, and two for a number.
        residuals: for a number, ε as a mixture of Gaussians: their weights, means and standard deviations.
        floor: for classes, what is added to each probability, as a fold may have lacked a class.
    """

    def __init__(
        self,
        network: nn.Module,
        texts: Sequence[Sequence[str]],
        residuals: Sequence[Sequence[float]] = (),
        floor: float = 0,
        world: Axis | None = None,
    ) -> None:
        super().__init__(network, len(texts), world or Axis())
        self.texts, self.residuals, self.floor = texts, residuals, floor
        self.chains, self.is_mixture = len(texts), len(texts) > 1
        self._of_fold: dict[int, Trees] = {}

    def tensors(self) -> dict[str, Tensor]:
        """Return what is stored of it."""
        state = {"texts": self.texts, "residuals": self.residuals, "floor": self.floor}
        return {"trees": pack(state)}

    @classmethod
    def from_tensors(cls, network: nn.Module, tensors: Mapping[str, Tensor]) -> Self:
        """Open what `tensors` gave."""
        return cls(network, **unpack(tensors["trees"]))

    @cached_property
    def boosters(self) -> list[Any]:
        """LightGBM's models of all folds, in the order of the `scores`."""
        from lightgbm import Booster

        return [Booster(model_str=text) for fold in self.texts for text in fold]

    def of_fold(self, fold: int) -> Ensemble:
        if fold not in self._of_fold:
            self._of_fold[fold] = Trees(self.model, [self.texts[fold]], self.residuals, self.floor)
        return self._of_fold[fold]

    def scores(self, x: NDArray[Any]) -> Tensor:
        """Return the sums of the trees' leaves for inputs (n, features): (n, folds · scores)."""
        threads = torch.get_num_threads() if len(x) > 100 else 1
        sums = [model.predict(x, raw_score=True, num_threads=threads) for model in self.boosters]
        return torch.from_numpy(np.column_stack(sums))

    def statistics(self, task: Task, scores: Tensor) -> Tensor:
        """Turn `scores` into the task's statistics, averaged over the folds: (n, m)."""
        outputs = self._outputs(task, scores.unflatten(1, (self.size, -1)).flatten(0, 1))
        statistics: Tensor = task.statistics(outputs).unflatten(0, (-1, self.size)).mean(1)
        return statistics

    def _outputs(self, task: Task, scores: Tensor) -> Tensor:
        """Return what a network would, for the same prediction."""
        if task.spec.classes:
            logits = scores if scores.shape[1] > 1 else functional.pad(scores, (1, 0))
            return (logits.softmax(1) + self.floor).log()
        weights, means, stds = scores.new_tensor(self.residuals)
        centre, spread = scores[:, :1], scores[:, 1:].exp()
        centres = centre + spread * means
        if not isinstance(task, Distribution):
            return torch.cat([centres, _before_softplus((spread * stds).square())], 1)
        scales = _before_softplus(_LOGISTIC_SCALE * spread * stds)
        return torch.cat([weights.log().expand_as(centres), centres, scales], 1)

    def average(self, scorer: Scorer, block: Block) -> Tensor:
        parts = []
        for batch in block:
            Scorer.passes += 1
            scores = self.scores(batch["x"].flatten(1).float().cpu().numpy())
            parts.append(self.statistics(scorer.task, scores))
        return torch.cat(parts)


class Blend(SelfAveraging):
    """The mixture of a network's and the trees' predictive distributions. `network` may be replaced by a faster
    equal.
    """

    def __init__(self, network: Ensemble, trees: Ensemble, trees_weight: float) -> None:
        super().__init__(network.model, network.size, network.world)
        self.network, self.trees, self.trees_weight = network, trees, trees_weight
        self.chains, self.is_mixture = network.chains, network.is_mixture

    def of_fold(self, fold: int) -> Ensemble:
        return Blend(self.network.of_fold(fold), self.trees.of_fold(fold), self.trees_weight)

    def average(self, scorer: Scorer, block: Block) -> Tensor:
        network, trees = (scorer.average(part, [block])[0] for part in (self.network, self.trees))
        return network.lerp(trees, self.trees_weight)
