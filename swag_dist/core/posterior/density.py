"""The exact log-density, by the Woodbury identity and the matrix determinant lemma.

With V = diag v, r = θ − μ, b = Lᵀ V⁻¹ r and A = I + Lᵀ V⁻¹ L:

    rᵀ (V + L Lᵀ)⁻¹ r  =  rᵀ V⁻¹ r − bᵀ A⁻¹ b
    log det (V + L Lᵀ) =  Σ log v + log det A
"""

import math

import torch
from torch import Tensor

from swag_dist.core.posterior.gaussian import Gaussian
from swag_dist.core.posterior.vector import chunks
from swag_dist.errors import UsageError

# A weight that never moved has no density. Only the density uses the floor; draws don't.
VARIANCE_FLOOR = 1e-30
_CHUNK = 1 << 15


def log_density(gaussian: Gaussian, points: Tensor, scale: float) -> Tensor:
    """Return log N(θ; μ, scale · (diag v + L Lᵀ)) for `points` (m, d): (m,), in float64."""
    if not (math.isfinite(scale) and scale > 0):
        raise UsageError(f"The density needs a scale above 0, not {scale}.")
    (count, size), rank = points.shape, len(gaussian.columns)
    capacitance = torch.eye(rank, dtype=torch.float64, device=gaussian.device)
    projection = capacitance.new_zeros(rank, count)
    distance = capacitance.new_zeros(count)
    log_det = capacitance.new_zeros(())
    for start, stop in chunks(0, size, _CHUNK):
        block = gaussian.block(start, stop)
        variance = block.variance.double().clamp_min(VARIANCE_FLOOR)
        whiten = variance.rsqrt()
        factor = gaussian.factor(block) * whiten
        residual = (points[:, start:stop].to(variance) - block.mean) * whiten
        capacitance = capacitance + factor @ factor.T
        projection = projection + factor @ residual.T
        distance = distance + residual.square().sum(1)
        log_det = log_det + variance.log().sum()
    cholesky = torch.linalg.cholesky(capacitance)
    distance = distance - torch.linalg.solve_triangular(
        cholesky, projection, upper=False
    ).square().sum(0)
    log_det = log_det + 2 * cholesky.diagonal().log().sum()
    result: Tensor = -0.5 * (distance / scale + log_det + size * math.log(2 * math.pi * scale))
    return result
