"""Draws from the posterior (Maddox et al. 2019, equation 1, with ½ generalised to `scale`).

θ = μ + √scale · (√v ⊙ z₁ + L z₂)
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swag_dist.core.posterior.gaussian import Gaussian
from swag_dist.core.posterior.noise import Noise, column_key, diagonal_key, normal
from swag_dist.core.posterior.vector import Range, Vector, chunks
from swag_dist.errors import UsageError

CPU_CHUNK = 1 << 16
DEVICE_CHUNK = 1 << 21
_GROUP = 8  # draws made from a block at a time, which bounds the scratch memory


def check_scale(scale: float) -> None:
    """Raise unless it can multiply a covariance."""
    if not (math.isfinite(scale) and scale >= 0):
        raise UsageError(f"scale multiplies the covariance, so it can't be {scale}.")


def column_coefficients(gaussian: Gaussian, draws: Sequence[int], seed: int) -> Tensor:
    """Return z₂ times each column's weight: (draws, columns), the same on every rank."""
    rows = []
    for draw in draws:
        z = {
            chain.chain: normal(column_key(seed, draw, chain.chain), 0, chain.count + 1)
            for chain in gaussian.chains
        }
        rows.append([float(z[c.chain][c.collection]) * c.weight for c in gaussian.columns])
    return torch.tensor(rows, dtype=torch.float64)


def _rounds_products(device: torch.device) -> bool:
    """Whether the user has let float32 matrix products use TF32 or bfloat16, as training often does.

    A draw would then depend on the device and on the draws that are made with it.
    """
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")


def draw_into(
    targets: Sequence[Vector],
    gaussian: Gaussian,
    draws: Sequence[int],
    ranges: Sequence[Range],
    *,
    seed: int,
    scale: float,
) -> None:
    """Write these ranges of each draw to its target, in one pass over the columns.

    The work is done on the targets' device.
    """
    check_scale(scale)
    longest = max((stop - start for start, stop in ranges), default=0)
    if not draws or not longest:
        return
    seed, draws = operator.index(seed), [operator.index(draw) for draw in draws]
    device, dtype = targets[0].pieces[0].device, gaussian.dtype
    size = CPU_CHUNK * min(8, torch.get_num_threads()) if device.type == "cpu" else DEVICE_CHUNK
    if (
        device.type == "cpu" and len(draws) == 1
    ):  # its many short calls cost more than the cache saves
        size = max(size, 4 * CPU_CHUNK)
    width = min(size, longest)
    root = math.sqrt(scale)
    keys = [diagonal_key(seed, draw) for draw in draws]
    coefficients = column_coefficients(gaussian, draws, seed) * root
    single = coefficients[0].tolist() if len(draws) == 1 else None
    coefficients = coefficients.to(device, dtype)

    noise = Noise(width, device)
    scratch = torch.empty(min(len(draws), _GROUP) * width, dtype=dtype, device=device)
    with torch.autocast(device.type, enabled=False):
        for start, stop in (chunk for owned in ranges for chunk in chunks(*owned, size)):
            block = gaussian.block(start, stop, device)
            if scale == 0:
                for target in targets:
                    target.write(start, block.mean)
                continue
            deviation = block.variance.sqrt()
            stacked = torch.stack(block.columns) if block.columns and single is None else None
            for first, last in chunks(0, len(draws), _GROUP):
                rows = scratch[: (last - first) * (stop - start)].view(last - first, -1)
                if stacked is not None and _rounds_products(device):
                    rows.copy_(coefficients[first:last].double() @ stacked.double())
                elif stacked is not None:
                    torch.mm(coefficients[first:last], stacked, out=rows)
                else:
                    rows.zero_()
                    for column, coefficient in zip(block.columns, single or (), strict=True):
                        rows.add_(column, alpha=coefficient)
                for index, row in enumerate(rows, first):
                    z = noise.unscaled(keys[index], start, stop)
                    row.addcmul_(deviation, z, value=root * Noise.FACTOR)
                    # The mean goes in last, so that the small terms are rounded to it only once.
                    targets[index].write_sum(start, row, block.mean)
