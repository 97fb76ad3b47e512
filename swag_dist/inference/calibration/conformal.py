"""Split conformal prediction: sets or intervals that hold the target with a stated probability.

Held-out examples are scored by how unexpected their target was. A prediction's region is every
target whose score would be at most the ⌈(n + 1) · level⌉-th smallest of those n scores.

    marginal    The task's own score. Coverage holds on average over all examples.
    per_class   The same score, with a threshold for each class. Coverage holds within each class.
    adaptive    APS (Romano, Sesia and Candès 2020): the likeliest classes, until their
                probabilities add up to the threshold. Hard examples get larger sets, and no set is
                empty. Sets include the class that crosses the threshold, so they cover more than
                the level.
    classes     As `per_class`, but classes with too few examples share a threshold, and a set always
                has the likeliest class.
    labels      For sets of labels: `marginal`, made more lenient for each label that it would miss.

The setting `auto` takes whichever of the last two the task allows, and else `marginal`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.classification import Classification, set_column
from swag_dist.training.tasks.multilabel import Multilabel

Kind = Literal["marginal", "per_class", "adaptive", "classes", "labels"]
_REGION = ("conformal_set", "conformal_lower", "conformal_upper")


def kind_for(setting: Kind | Literal["auto"], task: Task) -> Kind:
    """Return the kind of conformal region that the setting means for this task."""
    if setting != "auto":
        return setting
    score = type(task).nonconformity  # a task's own score may mean anything
    if score is Classification.nonconformity:
        return "classes"
    return "labels" if score is Multilabel.nonconformity else "marginal"


def least_examples(level: float) -> int:
    """The fewest held-out examples that give a threshold at this level."""
    return max(1, math.ceil(level / (1 - level) - 1e-9))


def conformal_threshold(scores: Tensor, level: float) -> float:
    """Return the threshold that a new score stays within with probability `level` or more. `scores` is (n,)."""
    return float(scores.sort().values[math.ceil((len(scores) + 1) * level - 1e-9) - 1])


def with_allowance(level: float, examples: int) -> float:
    """A stricter level, for examples that have also chosen the window of iterates and the temperature.

    Each such choice flatters about one of their scores.
    """
    return max(level, min(level + 2 / (examples + 1), examples / (examples + 1)))


def resampled(rows: Tensor, weights: Tensor) -> Tensor:
    """As many of the `rows`, each in proportion to its weight, so that their quantiles are weighted."""
    marks = (torch.arange(len(rows)) + 0.5) * weights.mean()
    return rows[torch.searchsorted(weights.cumsum(0), marks).clamp_max(len(rows) - 1)]


def tie_breakers(examples: int, seed: int) -> Tensor:
    """The uniform numbers of the adaptive score, one for each validation example: (n,)."""
    return torch.from_numpy(np.random.default_rng(derive_seed(seed, "aps")).random(examples))


def conformal_scores(
    kind: Kind, task: Task, averaged: Tensor, targets: Tensor, uniform: Tensor
) -> Tensor | None:
    """Each example's score: (n,), or None for a task without conformal prediction.

    For `labels` it is (n, labels), with −1 for those that an example doesn't have.
    """
    if kind == "labels":
        return torch.where(targets.bool(), 1 - averaged[:, :-1], -1)
    if kind != "adaptive":
        return task.nonconformity(averaged, targets)
    probabilities = averaged[:, :-1]
    of_target = probabilities.gather(1, targets[:, None])
    likelier = (probabilities * (probabilities > of_target)).sum(1)
    return likelier + (1 - uniform) * of_target[:, 0]


def _threshold_or_all(scores: Tensor, level: float) -> float:
    """No class's score is above 1, so with too few examples it is in every set."""
    return conformal_threshold(scores, level) if len(scores) >= least_examples(level) else 1.0


def _each_or_pooled(
    classes: Sequence[tuple[Tensor, Tensor]], level: float, spare: int
) -> list[float]:
    """Each class comes as the scores of all examples, and a mask of those that are in it."""
    least, thresholds, rare = least_examples(level), dict[int, float](), []
    for index, (scores, has) in enumerate(classes):
        held_out, every = scores[spare:][has[spare:]], scores[has]
        if len(every) >= least:
            thresholds[index] = conformal_threshold(
                held_out if len(held_out) >= least else every, level
            )
        else:
            rare.append(every)
    pooled = _threshold_or_all(torch.cat(rare), level) if rare else 1.0
    return [thresholds.get(index, pooled) for index in range(len(classes))]


@dataclass(frozen=True)
class Conformal:
    """Fitted thresholds, and the regions that they give."""

    kind: Kind
    thresholds: list[float]  # one, or one for each class or label

    @classmethod
    def fit(
        cls, kind: Kind, level: float, task: Task, scores: Tensor, targets: Tensor, spare: int = 0
    ) -> "Conformal":
        """Fit the thresholds. The first `spare` examples have also fitted the temperature, so only rare classes
        use them.
        """
        if kind in ("marginal", "adaptive"):
            return cls(kind, [conformal_threshold(scores[spare:], level)])
        if kind == "labels":
            of_all = conformal_threshold(scores[spare:].amax(1).clamp_min(0), level)
            each = _each_or_pooled(
                [(label_scores, label_scores >= 0) for label_scores in scores.T], level, spare
            )
            return cls(kind, [max(of_all, threshold) for threshold in each])
        classes = [(scores, targets == label) for label in range(len(task.spec.classes or ()))]
        if kind == "classes":
            return cls(kind, _each_or_pooled(classes, level, spare))
        return cls(
            kind, [_threshold_or_all(scores[spare:][has[spare:]], level) for _, has in classes]
        )

    @property
    def threshold(self) -> float | None:
        """The one threshold, unless each class or label has its own."""
        return self.thresholds[0] if self.kind in ("marginal", "adaptive") else None

    def class_sets(self, averaged: Tensor) -> Tensor:
        """Which classes are in each set, for all kinds but `marginal`: boolean (n, classes)."""
        probabilities = averaged[:, :-1]
        if self.kind != "adaptive":
            sets = 1 - probabilities <= probabilities.new_tensor(self.thresholds)
            return (
                sets.scatter_(1, probabilities.argmax(1, True), True)
                if self.kind == "classes"
                else sets
            )
        ordered = probabilities.sort(1, descending=True).values
        last = (ordered.cumsum(1) < self.thresholds[0]).sum(1, keepdim=True)
        return probabilities >= ordered.gather(1, last.clamp_max(ordered.shape[1] - 1))

    def assess(self, task: Task, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Whether each region holds its target (`covered`), and its `region_size`: (n,) each."""
        if self.kind != "marginal":
            sets = self.class_sets(averaged)
            if self.kind == "labels":
                covered = (sets | ~targets.bool()).all(1)
            else:
                covered = sets.gather(1, targets[:, None])[:, 0]
            return {"covered": covered, "region_size": sets.sum(1).double()}
        scores = task.nonconformity(averaged, targets)
        assert scores is not None
        sizes = task.region_size(averaged, self.thresholds[0])
        assessed = {"covered": scores <= self.thresholds[0]}
        return assessed if sizes is None else assessed | {"region_size": sizes}


def output_columns(
    task: Task,
    averaged: Tensor,
    conformal: Conformal | None,
    *,
    splits_uncertainty: bool = True,
    quantiles: Sequence[float] = (),
) -> dict[str, NDArray[Any]]:
    """Return the columns that `predict` writes, (n,) each, from the `averaged` statistics (n, m).

    The prediction and its region come first.
    """
    if conformal is None or conformal.kind == "marginal":
        columns = task.columns(averaged, conformal.threshold if conformal else None)
    else:
        sets = set_column(
            task.spec.classes or task.spec.labels or [], conformal.class_sets(averaged).numpy()
        )
        columns = task.columns(averaged, None) | {"conformal_set": sets}
    if quantiles:
        columns = columns | task.quantiles(averaged, quantiles)
    if uncertainty := task.uncertainty(averaged):
        data, model = (part.numpy() for part in uncertainty)
        columns = columns | {"total_uncertainty": data + model}
        if splits_uncertainty:
            columns |= {"data_uncertainty": data, "model_uncertainty": model}
    leading = ("label", "labels", "median" if "median" in columns else "mean", *_REGION)
    ordered = {name: columns[name] for name in leading if name in columns} | columns
    return _flattened(ordered, len(averaged))


def _flattened(columns: dict[str, Any], examples: int) -> dict[str, NDArray[Any]]:
    """A task's column `name` of shape (n, k) becomes `name_0` to `name_{k−1}`."""
    flat = {}
    for name, given in columns.items():
        try:
            values = np.asarray(given)
        except ValueError:  # a list of lists of several lengths
            values = np.fromiter(given, object)
        if values.ndim == 0:
            values = np.full(examples, values)
        if len(values) != examples:
            raise UsageError(
                f"The task's column {name!r} has {len(values)} rows for {examples} examples."
            )
        if values.ndim == 1:
            flat[name] = values
        else:
            for index, column in enumerate(values.reshape(examples, -1).T):
                flat[f"{name}_{index}"] = column
    return flat
