"""Stored examples to a model's batch. Training and prediction share this one path."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from swag_dist.config.schema import AugmentConfig
from swag_dist.data import augment
from swag_dist.data.batch import Batch
from swag_dist.data.images import open_image, to_array
from swag_dist.data.index import Column, Examples, Spec
from swag_dist.data.transfer import to_device


class Preprocessor:
    """Decodes, normalises and augments examples, and moves them to the device."""

    def __init__(
        self,
        spec: Spec,
        device: torch.device,
        augmentation: AugmentConfig | None = None,
        threads: int = 0,
    ) -> None:
        self.spec, self.device = spec, device
        self.augmentation = augmentation or AugmentConfig()
        self.augments = self.augmentation != AugmentConfig()
        self._pool = ThreadPoolExecutor(threads) if threads and spec.encoded else None
        # Features may be far from zero, like a timestamp, so they are centred in float64.
        self._dtype = torch.float32 if spec.kind == "image" else torch.float64
        shape = (-1,) + (1,) * (len(spec.input_shape) - 1)
        self._mean = torch.tensor(spec.mean or [0], dtype=self._dtype, device=device).view(shape)
        # The model never learned what a change in a constant input means, so it sees none.
        divisors = [std or math.inf for std in spec.std]
        self._std = torch.tensor(divisors or [1], dtype=self._dtype, device=device).view(shape)
        columns = spec.columns or []
        self._latest = None
        if any(column.latest is not None for column in columns):
            latest = [math.inf if column.latest is None else column.latest for column in columns]
            self._latest = torch.tensor(latest, dtype=self._dtype, device=device)
        has_categories = any(column.categories for column in columns)
        self._one_hot = _OneHot(columns, device) if has_categories else None

    def decode(self, examples: Examples, uniforms: NDArray[Any] | None = None) -> Examples:
        """Turn any image files into arrays. With `uniforms`, a resized crop is cut from the original."""
        if not self.spec.encoded or examples["x"].dtype != object:
            return examples

        def decode(row: int) -> NDArray[np.uint8]:
            image, box = open_image(examples["x"][row], levels=self.spec.levels), None
            if uniforms is not None and self.augmentation.resized_crop:
                box = augment.resized_crop_box(uniforms[row], image.width / image.height)
            return to_array(image, self.spec.inputs["x"].shape, box, self.spec.center_crop)

        rows = range(len(examples["x"]))
        arrays = self._pool.map(decode, rows) if self._pool else map(decode, rows)
        return examples | {"x": np.stack(list(arrays))}

    def __call__(self, examples: Examples, uniforms: NDArray[Any] | None = None) -> Batch:
        """`uniforms` (n, augment.UNIFORMS_PER_EXAMPLE) turns augmentation on."""
        batch = {
            name: to_device(values, self.device)
            for name, values in self.decode(examples, uniforms).items()
        }
        if self.spec.kind == "fields":
            return {
                name: values.float() if values.is_floating_point() and name != "y" else values
                for name, values in batch.items()
            }
        x = batch["x"]
        if self.spec.kind == "image":
            x = x[:, None] if x.ndim == 3 else x.movedim(-1, 1) if self.spec.channels_last else x
        x = x if self._latest is None else x.minimum(self._latest)
        values = x.to(self._dtype, copy=True).sub_(self._mean).div_(self._std).float()
        if self._one_hot:
            values = self._one_hot(x, values)
        if self.spec.image_size:
            size = self.spec.input_shape[1:]
            values = functional.interpolate(values, size, mode="bilinear", antialias=True)
        if uniforms is not None:
            if self.augmentation.resized_crop and not self.spec.encoded:
                values = augment.resized_crop(values, uniforms)
            if self.augmentation.fill == "black":
                black = (-self._mean / self._std).float()
                values = augment.crop_and_flip(values - black, uniforms, self.augmentation) + black
            else:
                values = augment.crop_and_flip(values, uniforms, self.augmentation)
            if self.spec.has_masks:
                batch["y"] = augment.move_masks(batch["y"], uniforms, self.augmentation)
        return batch | {"x": values}


class _OneHot:
    """Replaces each categorical column by one indicator for each of its categories."""

    def __init__(self, columns: Sequence[Column], device: torch.device) -> None:
        # For each output, the column that it comes from and the category that it marks, or -1.
        sources: list[int] = []
        codes: list[int] = []
        for index, column in enumerate(columns):
            own = range(len(column.categories)) if column.categories else [-1]
            sources += [index] * len(own)
            codes += own
        self._sources = torch.tensor(sources, device=device)
        self._codes = torch.tensor(codes, dtype=torch.float32, device=device)
        self._is_number = self._codes < 0

    def __call__(self, stored: Tensor, normalised: Tensor) -> Tensor:
        """From (n, columns) each, to (n, outputs)."""
        marks = stored.float().index_select(1, self._sources) == self._codes
        return normalised.index_select(1, self._sources).where(self._is_number, marks)
