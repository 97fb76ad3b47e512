"""Augmentation. Each example's random numbers come from outside, so that they replay."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from swag_dist.training.config.sections.data import AugmentConfig
from swag_dist.training.data.batch import to_device
from swag_dist.training.data.examples import IGNORED
from swag_dist.training.data.kinds.images.files import resized_crop_box


def cut(image: Image.Image, box: Sequence[float], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Resample a `box` of an RGB image, given as fractions, to (3, *size).

    torch has vector instructions for four bytes a pixel, and so takes a third of Pillow's time.
    """
    left, top, right, bottom = (
        round(edge * side) for edge, side in zip(box, 2 * image.size, strict=True)
    )
    left, top = min(left, image.width - 1), min(top, image.height - 1)
    part = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    pixels = torch.frombuffer(bytearray(part.tobytes("raw", "RGBX")), dtype=torch.uint8)
    pixels = pixels.view(1, part.height, part.width, 4).permute(0, 3, 1, 2)
    return functional.interpolate(pixels, size, mode="bilinear", antialias=True)[0, :3].numpy()


def resized_crop(images: Tensor, uniforms: NDArray[Any], mode: str = "bilinear") -> Tensor:
    """Resample a random box of each of `images` (n, channels, height, width) to full size."""
    aspect = images.shape[3] / images.shape[2]
    boxes = [resized_crop_box(row, aspect) for row in uniforms]
    maps = [[[r - x, 0, x + r - 1], [0, b - y, y + b - 1]] for x, y, r, b in boxes]
    grid = functional.affine_grid(
        to_device(np.array(maps, np.float32), images.device),
        list(images.shape),
        align_corners=False,
    )
    return functional.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)


def crop_and_flip(images: Tensor, uniforms: NDArray[Any], settings: AugmentConfig) -> Tensor:
    """Shift each image by up to `crop` pixels, filling with zero, and mirror half of them."""
    if not settings.crop and not settings.flip:
        return images
    if not settings.crop:
        rows = np.arange(len(images)) + len(images) * (uniforms[:, 6] < 0.5)
        return torch.cat([images, images.flip(3)]).index_select(0, to_device(rows, images.device))
    n, _, height, width = images.shape
    shifts = (uniforms[:, 4:6] * (2 * settings.crop + 1)).astype(np.int64)
    rows, columns = shifts[:, :1] + np.arange(height), shifts[:, 1:] + np.arange(width)
    if settings.flip:
        columns = np.where(uniforms[:, 6:] < 0.5, columns[:, ::-1], columns)
    indices = (np.arange(n)[:, None, None], rows[:, :, None], columns[:, None, :])
    padded = functional.pad(images, [settings.crop] * 4).permute(0, 2, 3, 1)
    return padded[tuple(to_device(i, images.device) for i in indices)].permute(0, 3, 1, 2)


def move_masks(masks: Tensor, uniforms: NDArray[Any], settings: AugmentConfig) -> Tensor:
    """Do to `masks` (n, height, width) what is done to their images. Pixels from outside are ignored."""
    planes = (masks[:, None] - IGNORED).float()  # so that padding with 0 means ignored
    if settings.resized_crop:
        planes = resized_crop(planes, uniforms, "nearest")
    return (crop_and_flip(planes, uniforms, settings)[:, 0] + IGNORED).to(masks.dtype)
