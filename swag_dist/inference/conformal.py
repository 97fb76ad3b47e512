"""Split conformal prediction: sets or intervals that hold the target with a stated probability.

Held-out examples are scored by how unexpected their target was. A prediction's region is every
target whose score would be at most the ⌈(n + 1) · level⌉-th smallest of those n scores.

    marginal    The task's own score. Coverage holds on average over all examples.
    per_class   The same score, with a threshold for each class. Coverage holds within each class.
    adaptive    APS (Romano, Sesia and Candès 2020): the likeliest classes, until their
                probabilities add up to the threshold. Hard examples get larger sets, and no set is
                empty. Sets include the class that crosses the threshold, so they cover more than
                the level.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from swag_dist.keys import derive_seed
from swag_dist.tasks.base import Task

Kind = Literal["marginal", "per_class", "adaptive"]


def least_examples(level: float) -> int:
    """The fewest held-out examples that give a threshold at this level."""
    return max(1, math.ceil(level / (1 - level) - 1e-9))


def conformal_threshold(scores: Tensor, level: float) -> float:
    """A new score is at most this with probability `level` or more. `scores` is (n,)."""
    return float(scores.sort().values[math.ceil((len(scores) + 1) * level - 1e-9) - 1])


def tie_breakers(examples: int, seed: int) -> Tensor:
    """The uniform numbers of the adaptive score, one for each validation example: (n,)."""
    return torch.from_numpy(np.random.default_rng(derive_seed(seed, "aps")).random(examples))


def conformal_scores(
    kind: Kind, task: Task, averaged: Tensor, targets: Tensor, uniform: Tensor
) -> Tensor | None:
    """Each example's score: (n,), or None for a task without conformal prediction."""
    if kind != "adaptive":
        return task.nonconformity(averaged, targets)
    probabilities = averaged[:, :-1]
    of_target = probabilities.gather(1, targets[:, None])
    likelier = (probabilities * (probabilities > of_target)).sum(1)
    return likelier + (1 - uniform) * of_target[:, 0]


@dataclass(frozen=True)
class Conformal:
    """Fitted thresholds, and the regions that they give."""

    kind: Kind
    thresholds: list[float]  # one, or for `per_class` one for each class

    @classmethod
    def fit(
        cls, kind: Kind, level: float, task: Task, scores: Tensor, targets: Tensor
    ) -> "Conformal":
        if kind != "per_class":
            return cls(kind, [conformal_threshold(scores, level)])
        thresholds = []
        for label in range(len(task.spec.classes or ())):
            own = scores[targets == label]
            # No score is above 1, so a class with too few examples is in every set.
            enough = len(own) >= least_examples(level)
            thresholds.append(conformal_threshold(own, level) if enough else 1.0)
        return cls(kind, thresholds)

    @property
    def threshold(self) -> float | None:
        """The one threshold, unless each class has its own."""
        return None if self.kind == "per_class" else self.thresholds[0]

    def class_sets(self, averaged: Tensor) -> Tensor:
        """Which classes are in each set, for `per_class` and `adaptive`: boolean (n, classes)."""
        probabilities = averaged[:, :-1]
        if self.kind == "per_class":
            return 1 - probabilities <= probabilities.new_tensor(self.thresholds)
        ordered = probabilities.sort(1, descending=True).values
        last = (ordered.cumsum(1) < self.thresholds[0]).sum(1, keepdim=True)
        return probabilities >= ordered.gather(1, last.clamp_max(ordered.shape[1] - 1))

    def assess(self, task: Task, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Whether each region holds its target (`covered`), and its `region_size`: (n,) each."""
        if self.kind != "marginal":
            sets = self.class_sets(averaged)
            covered = sets.gather(1, targets[:, None])[:, 0]
            return {"covered": covered, "region_size": sets.sum(1).double()}
        scores = task.nonconformity(averaged, targets)
        assert scores is not None
        sizes = task.region_size(averaged, self.thresholds[0])
        assessed = {"covered": scores <= self.thresholds[0]}
        return assessed if sizes is None else assessed | {"region_size": sizes}
