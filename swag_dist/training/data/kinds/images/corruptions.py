"""Corruptions of images, which show how a model fares on inputs that differ from its training data.

Each takes images (n, channels, height, width) with values from 0 to 1, and a strength from 0 to 1. It
works on the images' device, and draws from torch's global generator, which the caller seeds.
Lengths are shares of the image's size, so that a strength means the same for small and large images.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Corruption = Callable[[Tensor, float], Tensor]
MOVING = ("rotation", "translation")  # after which a mask no longer fits its image


def noise(images: Tensor, strength: float) -> Tensor:
    """Add Gaussian noise, with a standard deviation of up to 0.3."""
    return (images + 0.3 * strength * torch.randn_like(images)).clamp(0, 1)


def blur(images: Tensor, strength: float) -> Tensor:
    """Blur with a Gaussian, whose standard deviation is up to 5% of the shorter side."""
    std, channels = 0.05 * strength * min(images.shape[2:]), images.shape[1]
    radius = math.ceil(3 * std)
    kernel = (-((torch.arange(-radius, radius + 1).to(images) / std) ** 2) / 2).softmax(0)
    padded = functional.pad(images, (radius,) * 4, mode="replicate")
    across = functional.conv2d(padded, kernel.expand(channels, 1, 1, -1), groups=channels)
    return functional.conv2d(across, kernel[:, None].expand(channels, 1, -1, 1), groups=channels)


def contrast(images: Tensor, strength: float) -> Tensor:
    """Move the pixels up to 75% of the way to the image's mean."""
    return images.lerp(images.mean((1, 2, 3), keepdim=True), 0.75 * strength)


def rotation(images: Tensor, strength: float) -> Tensor:
    """Rotate by up to 30 degrees, either way."""
    angle = math.radians(30) * strength * _signs(images)
    height, width = images.shape[2:]
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    return warp(images, [cos, -sin * height / width, zero, sin * width / height, cos, zero])


def translation(images: Tensor, strength: float) -> Tensor:
    """Move by up to 12% of the size, in any direction."""
    angle = 2 * math.pi * torch.rand(len(images), device=images.device)
    distance, one, zero = 2 * 0.12 * strength, torch.ones_like(angle), torch.zeros_like(angle)
    return warp(images, [one, zero, distance * angle.cos(), zero, one, distance * angle.sin()])


def occlusion(images: Tensor, strength: float) -> Tensor:
    """Cover a rectangle with black. Its sides are up to half of the image's."""
    covered = []
    for size in images.shape[2:]:
        side = round(0.5 * strength * size)
        first = torch.randint(size - side + 1, (len(images), 1), device=images.device)
        offsets = torch.arange(size, device=images.device) - first
        covered.append((offsets >= 0) & (offsets < side))
    rows, columns = covered
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def warp(images: Tensor, entries: list[Tensor]) -> Tensor:
    """Apply an affine map to each image, from the six entries (n,) of its 2 × 3 matrix. The border is extended."""
    matrices = torch.stack(entries, 1).view(-1, 2, 3).to(images)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _signs(images: Tensor) -> Tensor:
    return 2.0 * torch.randint(2, (len(images),), device=images.device) - 1
