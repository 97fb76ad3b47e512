"""Regression of a whole distribution, which may be skewed, bounded by 0, or have several peaks.

A network gives a mixture of logistics, and its probability of each of the grid's bins is what is
averaged. So the prediction is the mixture over the draws, and not one Gaussian with its moments.
"""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.special import ndtri

from swag_dist.training.data.batch import Batch
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.regression import Regression

_MIN_SCALE = 2e-3  # of a logistic, on the grid's scale
_NEGLIGIBLE = 1e-12  # a probability that may be rounding
_FAR = 1e4  # the first and the last bin take all that lies beyond them


class Distribution(Regression):
    """Regression of a whole distribution, as a mixture of logistics.

    The model returns (batch, 3 · components): their logits, centres, and scales before a softplus.

    The statistics are the standardised mean, its square and the variance, and then each bin's
    probability. Within a bin the density is flat.
    """

    def __init__(self, spec: Spec) -> None:
        moments = {"target_mean": 0.0, "target_std": 1.0} if spec.log_target else {}
        super().__init__(spec.model_copy(update=moments | {"log_target": False}))
        assert spec.grid is not None
        self._grid, self._edges = spec.grid, torch.tensor(spec.grid.edges, dtype=torch.float64)
        self._positions = torch.tensor(
            [-_FAR, *spec.grid.positions[1:-1], _FAR], dtype=torch.float64
        )
        self._widths = self._edges.diff()
        middles = (
            self._edges[:-1] + self._widths / 2 - self.spec.target_mean
        ) / self.spec.target_std
        squares = middles.square() + (self._widths / self.spec.target_std).square() / 12
        self._powers = torch.stack([middles, squares], 1)
        self._on = cache(
            lambda device: [
                tensor.to(device) for tensor in (self._edges, self._positions, self._powers)
            ]
        )

    @property
    def outputs(self) -> int:
        return 3 * len(self._grid.centres)

    @property
    def base_rate(self) -> list[float]:
        scales = [math.log(math.expm1(0.8 * spread)) for spread in self._grid.spreads]
        return [0.0] * len(scales) + self._grid.centres + scales

    def _mixture(self, output: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The log-weights, the centres and the scales: (n, components, 1) each."""
        logits, centres, scales = output.float().unflatten(1, (3, -1, 1)).unbind(1)
        return logits.log_softmax(1), centres, functional.softplus(scales) + _MIN_SCALE

    def _bins(self, targets: Tensor) -> Tensor:
        return torch.bucketize(targets.double(), self._on(targets.device)[0][1:-1])

    def _log_probabilities(self, output: Any, bins: Tensor) -> Tensor:
        """Of the `bins` (n, k), without the loss of digits that a difference has in the tails."""
        (weights, centres, scales), positions = (
            self._mixture(output),
            self._on(bins.device)[1].float(),
        )
        low, high = positions[bins][:, None], positions[bins + 1][:, None]
        tails = functional.softplus((centres - high) / scales) + functional.softplus(
            (low - centres) / scales
        )
        between = -((low - high).clamp_max(-1e-6) / scales).expm1()
        return (weights - tails + between.log()).logsumexp(1)

    def loss(self, output: Any, batch: Batch) -> Tensor:
        return -self._log_probabilities(output, self._bins(batch["y"])[:, None]).mean()

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        bins = torch.arange(len(self._widths), device=taught.device)[None]
        return -(taught[:, 3:].float() * self._log_probabilities(output, bins)).sum(1).mean()

    def statistics(self, output: Any) -> Tensor:
        weights, centres, scales = (tensor.double() for tensor in self._mixture(output))
        _, positions, powers = self._on(output.device)
        each = torch.addcmul(-centres / scales, positions[1:-1], 1 / scales).sigmoid_()
        weights = weights.softmax(1).transpose(1, 2)
        below = functional.pad(functional.pad((weights @ each)[:, 0], (1, 0)), (0, 1), value=1)
        probabilities = below.diff().clamp_min(0)
        mean, square = (probabilities @ powers).split(1, 1)
        return torch.cat(
            [mean, mean.square(), (square - mean.square()).clamp_min(0), probabilities], 1
        )

    def mix_outputs(self, outputs: Tensor) -> Tensor:
        """Return one mixture with all the members' components."""
        logits, centres, scales = outputs.unflatten(2, (3, -1)).unbind(2)
        return torch.stack([logits.log_softmax(2), centres, scales], 1).flatten(1)

    def constant_statistics(self, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the targets' moments, and the mixture that a network starts from."""
        probabilities = self.statistics(torch.tensor([self.base_rate]))[:, 3:]
        return torch.cat([super().constant_statistics(targets, weights), probabilities], 1)

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """Return the NLL of the density, or for a target of exactly 0 of its probability."""
        bins = self._bins(targets)
        probability = averaged[:, 3:].gather(1, bins[:, None])[:, 0].clamp_min(_NEGLIGIBLE)
        return (self._widths[bins].where(self._widths[bins] > 0, 1) / probability).log()

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        """Raise the density to the power 1 / T, which multiplies a Gaussian's variance by T. The mean stays."""
        widths = self._widths.where(self._widths > 0, self._widths[1])
        density = functional.threshold(averaged[:, 3:], _NEGLIGIBLE, 0) / widths
        tempered = (density.log() / temperature + widths.log()).softmax(1)
        return torch.cat([super().temper(averaged[:, :3], temperature), tempered], 1)

    def _below(self, averaged: Tensor) -> Tensor:
        """The distribution function at each edge: (n, bins + 1)."""
        return functional.pad(averaged[:, 3:].cumsum(1), (1, 0))

    def _normal_score(self, averaged: Tensor, targets: Tensor) -> Tensor:
        bins = self._bins(targets)
        low, high = self._below(averaged).gather(1, torch.stack([bins, bins + 1], 1)).unbind(1)
        way = ((targets - self._edges[bins]) / self._widths[bins]).clamp(0, 1)
        # A target of 0 in its own bin is at any level up to that bin's probability.
        share = torch.where(way.isnan(), high.clamp_max(0.5), low.lerp(high, way))
        score: Tensor = ndtri(share.clamp(_NEGLIGIBLE, 1 - _NEGLIGIBLE))
        return score

    def scores_to_fit(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """Return the targets' normal scores. A target of 0 in its own bin gets a random level within that bin's
        probability.
        """
        uniform = torch.rand(len(targets), generator=torch.Generator().manual_seed(0))
        anywhere = ndtri((uniform * averaged[:, 3]).clamp(_NEGLIGIBLE, 1 - _NEGLIGIBLE))
        is_point = self._widths[self._bins(targets)] == 0
        return torch.where(is_point, anywhere, self._normal_score(averaged, targets))

    def _at_scores(self, averaged: Tensor, scores: Sequence[float]) -> Tensor:
        below = self._below(averaged)
        shares = below.new_tensor([NormalDist().cdf(score) for score in scores])
        bins = ((below[:, None] < shares[:, None]).sum(2) - 1).clamp(0, len(self._widths) - 1)
        low, high = below.gather(1, bins), below.gather(1, bins + 1)
        way = ((shares - low) / (high - low)).nan_to_num().clamp(0, 1)
        values: Tensor = self._edges[bins] + way * self._widths[bins]
        return values

    def crps(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """∫ (F(x) − [x ≥ y])² dx, exactly: F is linear on each side of y in each bin."""
        below, left = (
            self._below(averaged),
            (targets[:, None] - self._edges[:-1]).clamp_min(0).minimum(self._widths),
        )
        start, end = below[:, :-1], below[:, 1:]
        middle = start.lerp(end, (left / self._widths).nan_to_num())

        def mean_square(first: Tensor, last: Tensor) -> Tensor:
            return (first.square() + first * last + last.square()) / 3

        areas = left * mean_square(start, middle) + (self._widths - left) * mean_square(
            1 - middle, 1 - end
        )
        return areas.sum(1) + (targets - targets.clamp(self._edges[0], self._edges[-1])).abs()
