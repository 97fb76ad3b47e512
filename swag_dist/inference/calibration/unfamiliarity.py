"""How unlike the training examples an input looks, as a share of held-out examples.

Three scores are combined, as none wins everywhere:

    Mahalanobis   the distance to the nearest class's mean, under one covariance (Lee et al. 2018)
    neighbours    the mean distance to the nearest training examples (Sun et al. 2022)
    uncertainty   the total uncertainty of the posterior's mean

Learned features are first scaled to length 1 (Müller and Hein 2025). Each score becomes a normal
score z by its rank among held-out examples, and

    combined = max(w · z / spread, 2 z_Mahalanobis − 2.5, 2 z_neighbours − 2.5)

so that an input which is very far away counts as that, however sure the network is.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtri

from swag_dist.core.distributed.mesh import Axis
from swag_dist.training.tasks.metrics import auroc

SCORES = ("mahalanobis", "neighbours", "uncertainty")
EQUAL_WEIGHTS, DISTANCES_ALONE = (1 / 3, 1 / 3, 1 / 3), (0.5, 0.5, 0.0)
_NEIGHBOURS, _ROWS_AT_A_TIME = 3, 512
_LEAST_SHRINKAGE, _LEARNED_SHRINKAGE = 1e-4, 0.5
_LEAST_GROUP = 4
_FAR = 2.5  # the normal score from which one distance is enough
_WEIGHT_STEPS = 10


def _on_sphere(features: Tensor) -> Tensor:
    """The direction, and the logarithm of the length, which gives an extreme input away."""
    length = features.double().norm(dim=1, keepdim=True).clamp_min(1e-12)
    return torch.cat([features / length, length.log()], 1).float()


def _averaged(rows: Tensor, scale: Tensor) -> Tensor:
    """The means of small groups of like rows, so that a stored run holds no row of the user's table."""
    groups, means = [rows.double()], []
    while groups:
        if len(group := groups.pop()) < 2 * _LEAST_GROUP:
            means.append(group.mean(0))
        else:
            widest = (group.var(0) / scale.square()).argmax()
            groups += group[group[:, widest].argsort(stable=True)].tensor_split(2)
    return torch.stack(means).float()


@dataclass(frozen=True)
class Reference:
    """What is kept of the training examples' features, which have the width d."""

    is_learned: Tensor  # (): they are a network's, and not a table's inputs
    scale: Tensor  # (d,): what each is divided by
    whitening: Tensor  # (d, d)
    means: Tensor  # (classes, d), or one row if there are none
    bank: Tensor  # (m, d): a sample of them, or for a table the means of small groups
    labels: Tensor  # (m,): its classes
    classes: Tensor  # (classes,): those of the means, as some may have no examples

    @classmethod
    def fit(
        cls,
        blocks: Iterable[tuple[Tensor, Tensor]],
        classes: int,
        stride: int,
        world: Axis,
        *,
        is_learned: bool,
    ) -> "Reference":
        """Fit it to this rank's features (n, d) and labels (n,), keeping every `stride`th row of each block.

        Call on every rank. One that has no examples passes an empty block.
        """
        counts, kept = torch.zeros(classes, dtype=torch.float64), []
        sums = squares = torch.zeros(())
        for features, labels in blocks:
            features = _on_sphere(features) if is_learned else features.float()
            kept.append((features[::stride].clone(), labels[::stride]))
            x = features.double()
            counts += labels.bincount(minlength=classes)
            sums = sums + x.new_zeros(classes, x.shape[1]).index_add_(0, labels, x)
            squares = squares + x.T @ x
        counts, sums, squares = map(world.sum, (counts, sums, squares))
        bank, labels = (joined(torch.cat(parts), world) for parts in zip(*kept, strict=True))
        present, total = counts.nonzero()[:, 0], counts.sum()
        means = sums[present] / counts[present, None]
        first, second = sums.sum(0) / total, squares.diag() / total
        # A mark of 0 or 1 stays as it is, or a rare category would outweigh all else.
        is_number = (
            (first != second) & (second - first.square() > 1e-12 * second) & (not is_learned)
        )
        scale = (second - first.square()).sqrt().where(is_number, 1)
        within = (squares - sums[present].T @ means) / total / scale.outer(scale)
        if not is_learned:
            bank = _averaged(bank, scale)
            labels = labels.new_full((len(bank),), -1)
        least = _LEARNED_SHRINKAGE if is_learned else _LEAST_SHRINKAGE
        return cls(
            torch.tensor(is_learned),
            scale,
            _whitening(within, float(total), least),
            means,
            bank,
            labels,
            present,
        )

    @property
    def width(self) -> int:
        """The width of the features that it is given, to which the logarithm of a learned one's length is added."""
        return len(self.scale) - int(self.is_learned)

    @cached_property
    def _prepared(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The centre, and about it the whitened means, the bank in float32 and its squared lengths."""
        centre = self.means.mean(0)
        bank = ((self.bank - centre) / self.scale).float()
        return (
            centre,
            (self.means - centre) / self.scale @ self.whitening,
            bank,
            bank.square().sum(1),
        )

    def distances(self, features: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Return the Mahalanobis and the nearest-neighbour distances: (n, 2).

        With `hidden` (n,), each is measured as if that class had never been seen.
        """
        centre, means, bank, squares = self._prepared
        x = ((_on_sphere(features) if self.is_learned else features.float()) - centre) / self.scale
        parts = []
        for rows in torch.arange(len(x)).split(_ROWS_AT_A_TIME):
            to_means = torch.cdist(x[rows] @ self.whitening, means)
            order = torch.addmm(
                squares, x[rows].float(), bank.T, alpha=-2
            )  # enough to find the nearest
            if hidden is not None:
                to_means.masked_fill_(hidden[rows, None] == self.classes, torch.inf)
                order.masked_fill_(hidden[rows, None] == self.labels, torch.inf)
            nearest = bank[order.topk(min(_NEIGHBOURS, len(bank)), largest=False).indices]
            to_bank = (x[rows, None] - nearest).norm(dim=2)
            parts.append(torch.stack([to_means.amin(1), to_bank.mean(1)], 1))
        return torch.cat(parts)

    def oddest(self, features: Tensor, groups: Sequence[list[int]]) -> Tensor:
        """For a table: which group of features, if it were free, would shorten the Mahalanobis distance most: (n,)."""
        centre, means, _, _ = self._prepared
        whitened = (features.float() - centre) / self.scale @ self.whitening
        residuals = whitened - means[torch.cdist(whitened, means).argmin(1)]
        directions = (torch.linalg.qr(self.whitening[group].T).Q for group in groups)
        return torch.stack(
            [(residuals @ direction).norm(dim=1) for direction in directions], 1
        ).argmax(1)


def joined(local_rows: Tensor, world: Axis) -> Tensor:
    """All ranks' rows, in rank order. Call on every rank."""
    return world.concatenate(local_rows, world.all_gather_object(len(local_rows)))


def _whitening(covariance: Tensor, examples: float, least: float) -> Tensor:
    """Of the covariance after oracle approximating shrinkage (Chen et al. 2010), by at `least` that share."""
    values, vectors = torch.linalg.eigh(covariance)
    values, width = values.clamp_min(0) + 1e-12, len(values)
    mean, square = values.mean(), values.square().mean()
    share = (square + width * mean**2) / ((examples + 1) * (square - mean**2).clamp_min(1e-300))
    whitening: Tensor = vectors / values.lerp(mean, share.clamp(least, 1)).sqrt()
    return whitening


class Ranking:
    """Combines scores, and ranks the result among that of the `held_out` examples (n, 3)."""

    def __init__(self, held_out: Tensor, weights: Sequence[float]) -> None:
        self._weights, self._knots = torch.tensor(weights, dtype=torch.float64), []
        for column in _rounded(held_out).T:
            values, counts = column.unique(return_counts=True)
            self._knots.append(
                (values, ndtri((counts.cumsum(0) - counts.double() / 2) / len(column)))
            )
        self._spread = (
            float((self.normal_scores(held_out) @ self._weights).std(correction=0)) or 1.0
        )
        self._ordered = self.combined(held_out).sort().values

    def normal_scores(self, scores: Tensor) -> Tensor:
        """Turn scores into normal scores by their rank. Beyond the held-out examples, they go on with the slope of
        the upper half.
        """
        columns = []
        for column, (values, normal) in zip(_rounded(scores).T, self._knots, strict=True):
            middle = (len(values) - 1) // 2
            slope = ((normal[-1] - normal[middle]) / (values[-1] - values[middle])).nan_to_num(1e5)
            inside = torch.from_numpy(np.interp(column, values, normal))
            columns.append(inside + slope * (column - values[-1]).clamp_min(0))
        return torch.stack(columns, 1)

    def combined(self, scores: Tensor) -> Tensor:
        normal = self.normal_scores(scores)
        together = (normal * self._weights).sum(1) / self._spread
        return together.maximum(2 * normal[:, :2].amax(1) - _FAR)

    def unfamiliarity(self, scores: Tensor) -> Tensor:
        return torch.searchsorted(self._ordered, self.combined(scores)).double() / len(
            self._ordered
        )


def _rounded(scores: Tensor) -> Tensor:
    """So that equal rows tie, whatever batch they came in. An overflow is as far as can be."""
    distances = scores[:, :2].round(decimals=5)
    return torch.cat([distances, scores[:, 2:]], 1).nan_to_num(1e30, 1e30)


def choose_weights(known: Tensor, hidden: Tensor) -> Sequence[float]:
    """Choose the scores' weights that best tell examples whose own class was `hidden` from the same with another
    one hidden.

    The head has learned the hidden class, which flatters its uncertainty. So they go only half way from equal.
    """
    ranking, steps = Ranking(known, EQUAL_WEIGHTS), range(1, _WEIGHT_STEPS)
    normal = [ranking.normal_scores(scores).numpy() for scores in (known, hidden)]
    grid = [
        np.array(counts) / _WEIGHT_STEPS
        for counts in itertools.product(steps, repeat=3)
        if sum(counts) == _WEIGHT_STEPS
    ]
    best = max(grid, key=lambda weights: auroc(normal[0] @ weights, normal[1] @ weights))
    return [float(weight) for weight in (best + EQUAL_WEIGHTS) / 2]
