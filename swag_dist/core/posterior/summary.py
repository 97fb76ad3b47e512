"""Sums over the flat vector that describe a posterior. Those of shares add up to the whole's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swag_dist.core.posterior.density import VARIANCE_FLOOR
from swag_dist.core.posterior.gaussian import FactorColumn, Gaussian, GaussianSlice

# A weight has collapsed when its standard deviation within chains is below this fraction of its
# size, which is about ten steps of float32.
COLLAPSED = 1e-6


@dataclass
class Summary:
    """Sums over the flat vector that describe a posterior, all in float64. m is the number of columns of L."""

    columns: list[FactorColumn]
    gram: Tensor  # (m, m): Lᵀ L
    whitened_gram: Tensor  # (m, m): Lᵀ diag(v)⁻¹ L
    totals: Tensor  # (4,): Σ v within and between chains, collapsed weights, all weights

    @classmethod
    def zero(cls, columns: list[FactorColumn], device: torch.device) -> "Summary":
        gram = torch.zeros(len(columns), len(columns), dtype=torch.float64, device=device)
        return cls(columns, gram, gram.clone(), gram.new_zeros(4))

    def add(self, gaussian: Gaussian, block: GaussianSlice) -> None:
        variance = block.variance.double()
        factor = gaussian.factor(block)
        self.gram += factor @ factor.T
        factor *= variance.clamp_min(VARIANCE_FLOOR).rsqrt()
        self.whitened_gram += factor @ factor.T
        self.totals[0] += block.within.double().sum()
        if block.between is not None:
            self.totals[1] += block.between.double().sum()
        self.totals[2] += (block.within.sqrt() <= COLLAPSED * block.mean.abs()).sum()
        self.totals[3] += len(variance)

    def summed(self, over_ranks: Callable[[Tensor], Tensor]) -> "Summary":
        """The summary of all weights, from each rank's of its own. Call on every rank."""
        return Summary(self.columns, *map(over_ranks, (self.gram, self.whitened_gram, self.totals)))

    @property
    def spectrum(self) -> Tensor:
        """The eigenvalues of L Lᵀ that can be above zero, largest first: (m,)."""
        values: Tensor = torch.linalg.eigvalsh(self.gram.cpu())
        return values.flip(0).clamp_min(0)

    @property
    def variance_between(self) -> float:
        """The variance between the chains' means, averaged over the weights."""
        return float(self.totals[1] / self.totals[3])

    @property
    def variance_within(self) -> float:
        """The variance within the chains, averaged over the weights."""
        return float(self.totals[0] / self.totals[3])

    @property
    def collapsed(self) -> float:
        """The share of weights whose variance has collapsed."""
        return float(self.totals[2] / self.totals[3])

    def drift(self, chain: int) -> tuple[float, float] | None:
        """Say how a chain moved over the collections that it holds columns of; None below three.

        The first number is how far its mean moved, in standard deviations of the iterates. The
        second is |θ_last − θ_first|² / Σ |θ_i − θ_{i−1}|²: near 0 in a steady state, 1 for a random
        walk, and the number of steps for a straight line. Both follow from the Gram matrix, since
        μ_i − μ_{i−1} = D_i / (i − 1) and θ_i = μ_i + D_i.
        """
        positions = [i for i, c in enumerate(self.columns) if c.chain == chain and c.collection]
        if len(positions) < 3:
            return None
        gram = self.gram.cpu()[positions][:, positions] / self.columns[positions[0]].weight ** 2
        collections = gram.new_tensor([self.columns[i].collection for i in positions[1:]])
        unit = torch.eye(len(positions), dtype=torch.float64)
        mean_steps = unit[1:] / (collections[:, None] - 1)
        steps = mean_steps + unit[1:] - unit[:-1]

        def squared(combinations: Tensor) -> float:
            return max(0.0, float((combinations @ gram * combinations).sum()))

        spread, path = float(self.totals[0]), squared(steps)
        if not spread or not path:
            return 0.0, 0.0
        return (squared(mean_steps.sum(0)) / spread) ** 0.5, squared(steps.sum(0)) / path


def health_figures(summary: Summary, chains: int, independent: bool) -> dict[str, Any]:
    """Return the diagnostics that say whether a posterior has collapsed or drifted."""
    spectrum = summary.spectrum
    if independent:  # nothing is pooled, so describe the first chain's columns
        chain_columns = [
            i for i, column in enumerate(summary.columns) if column.chain == 0 and column.collection
        ]
        gram = summary.gram.cpu()[chain_columns][:, chain_columns] * chains
        spectrum = torch.linalg.eigvalsh(gram).flip(0).clamp_min(0)
    figures = {
        "spectrum": spectrum.tolist(),
        "variance_within": summary.variance_within,
        "variance_between": summary.variance_between,
        "collapsed_share": summary.collapsed,
    }
    drifts = [d for chain in range(chains) if (d := summary.drift(chain))]
    if drifts:
        figures["mean_drift"] = max(moved for moved, _ in drifts)
        figures["straightness"] = max(straightness for _, straightness in drifts)
    return figures
