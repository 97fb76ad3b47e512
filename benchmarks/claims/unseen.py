"""The corruptions that are reported. No setting was chosen on them, as choices use the package's own six."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from swag_dist.training.data.kinds.images.corruptions import warp


def impulses(images: Tensor, strength: float) -> Tensor:
    """Turn up to 15% of the values black or white."""
    is_hit = torch.rand_like(images) < 0.15 * strength
    return torch.where(is_hit, torch.rand_like(images).round(), images)


def pixelation(images: Tensor, strength: float) -> Tensor:
    """Reduce the resolution to as little as a third."""
    small = functional.interpolate(images, scale_factor=1 / (1 + 2 * strength), mode="area")
    return functional.interpolate(small, images.shape[2:], mode="nearest-exact")


def brightness(images: Tensor, strength: float) -> Tensor:
    """Add up to 0.4 to every value."""
    return (images + 0.4 * strength).clamp(0, 1)


def fog(images: Tensor, strength: float) -> Tensor:
    """Blend in up to 60% of a smooth, random, grey image."""
    coarse = torch.rand(len(images), 1, 4, 4, device=images.device)
    cloud = functional.interpolate(coarse, images.shape[2:], mode="bilinear")
    return images.lerp(cloud, 0.6 * strength)


def shear(images: Tensor, strength: float) -> Tensor:
    """Slant by up to 30 degrees, either way."""
    signs = torch.randn(len(images), device=images.device).sign()
    one, zero = torch.ones_like(signs), torch.zeros_like(signs)
    return warp(images, [one, signs * math.tan(math.radians(30) * strength), zero, zero, one, zero])


def zoom(images: Tensor, strength: float) -> Tensor:
    """Enlarge or shrink by a factor of up to 1.4."""
    factor = (1 + 0.4 * strength) ** torch.randn(len(images), device=images.device).sign()
    zero = torch.zeros_like(factor)
    return warp(images, [factor, zero, zero, zero, factor, zero])


UNSEEN = [
    f"{__name__}:{function.__name__}"
    for function in (impulses, pixelation, brightness, fog, shear, zoom)
]
