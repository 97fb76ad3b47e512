"""`Inputs`: what an example holds, and how it is prepared for the model."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from swag_dist.core.store.documents import File
from swag_dist.errors import UsageError
from swag_dist.training.config.sections.data import AugmentConfig, DataConfig, NormalizeConfig
from swag_dist.training.data.schema.target import Target

if TYPE_CHECKING:
    import torch

    from swag_dist.training.data.batch import Batch, Transform

_TOO_SMALL = 10  # a number that was always well above 0 is far if it is this many times smaller


class Field(BaseModel):
    """One input array, as it is stored."""

    dtype: str
    shape: list[int]  # of one example


class Category(NamedTuple):
    """A column of categories."""

    name: str
    values: list[str]
    span: range  # the positions of the model's inputs that mark each value


class Picture(BaseModel):
    """How a pretrained model wants its images, as the keys of `data` would say it."""

    size: int
    center_crop: float | None  # None if the whole image is stretched to the size
    mean: list[float]
    std: list[float]


class Backbone(BaseModel):
    """A pretrained encoder, whose features the model takes in place of the inputs."""

    name: str
    config: dict[str, Any]  # from which transformers builds it
    weights: File
    width: int
    pools: bool  # it has a trained pooling layer
    pooling: Literal["first", "mean"]  # of its tokens, if it has none
    picture: Picture | None  # None for text
    mean: list[float] = []  # of its features over the training split, and what they are divided by
    std: list[float] = []

    @property
    def extra(self) -> str:
        return "vision" if self.picture else "text"


class Inputs(Target):
    """The stored inputs, with the preprocessing that was fitted to the training split."""

    kind: str  # its name in `KINDS`, by which a stored spec is read again
    inputs: dict[str, Field]
    encoded: bool = False  # `x` is stored as a file, which `decode` turns into its field's array
    repeats_by_chance: bool = False  # inputs have so few values that equal ones aren't duplicates
    # For each column of `measured`, over the training split. Empty if `x` isn't normalised.
    mean: list[float] = []
    std: list[float] = []  # 0 where it is constant there; the model then always gets 0
    low: list[float] = []  # the least value there, and the greatest
    high: list[float] = []
    backbone: Backbone | None = None  # in a run that has one

    sample_transform: str | None = None  # the user's `data.transform`

    @property
    def user_code(self) -> list[str]:
        """The user's functions that prepare its examples, each as `module:name`."""
        return [self.sample_transform] if self.sample_transform else []

    def model_inputs(self, batch: "Batch") -> "Batch":
        """Return the entries of a batch that the model is called with."""
        return {name: values for name, values in batch.items() if name != "y"}

    def for_transform(self, x: NDArray[Any]) -> Any:
        """One example's `x` as a user's transform gets it."""
        return x

    def from_transform(self, x: Any) -> NDArray[Any]:
        """Turn what that returns into the stored form again."""
        return np.asarray(x)

    @property
    def input_names(self) -> list[str]:
        """The columns that it is predicted from, if it has any."""
        return []

    @property
    def predicted_from(self) -> list[str]:
        """The fields that the task needs for a prediction."""
        return list(self.inputs)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example as the model gets it. Empty for named inputs."""
        return tuple(self.inputs["x"].shape) if list(self.inputs) == ["x"] else ()

    @property
    def table_inputs(self) -> int:
        """How many of the model's inputs come from a table's columns."""
        return 0

    @property
    def example_bytes(self) -> int:
        """The memory of one stored example, once decoded."""
        target = self.places * {"segmentation": 2, "language_model": 4}.get(self.task, 8)
        fields = self.inputs.values()
        return target + sum(
            np.dtype(field.dtype).itemsize * math.prod(field.shape) for field in fields
        )

    def quantiles(self) -> Mapping[int, Sequence[float]]:
        """Some quantiles of the model's normalised inputs, by position, where they are known."""
        return {}

    def categories(self) -> list[Category]:
        return []

    def time_inputs(self) -> list[int]:
        """The positions of the model's inputs that only grow with time, and so can't look unfamiliar."""
        return []

    def column_inputs(self) -> dict[str, list[int]]:
        """The positions of the model's inputs that come from each of a table's columns."""
        return {}

    def with_settings(self, settings: DataConfig) -> Self:
        """Apply the config's keys for sizes, crops and augmentation, or refuse them."""
        if settings.center_crop < 1:
            raise UsageError(
                "data.center_crop applies to image files of several sizes, without masks."
            )
        if settings.image_size or settings.normalize or settings.augment != AugmentConfig():
            raise UsageError(
                "data.image_size and data.augment apply to images only, and data.normalize to images and vectors."
            )
        return self

    def usual_normalisations(self) -> list[NormalizeConfig]:
        """The values of `data.normalize` with which a model from elsewhere may have been trained."""
        return []

    def decode(self, content: bytes, uniforms: NDArray[Any] | None) -> NDArray[Any]:
        """Decode one `encoded` input. With an example's `uniforms`, a random part of it is cut out."""
        raise NotImplementedError

    def transform(self, device: "torch.device", augmentation: AugmentConfig) -> "Transform":
        """Make the function that normalises a batch on the device, and augments it."""
        from swag_dist.training.data.batch import in_float32, standardiser

        if not self.mean:
            return lambda batch, uniforms: in_float32(batch)
        standardised = standardiser(self.mean, self.std, device)
        return lambda batch, uniforms: batch | {"x": standardised(batch["x"])}

    def limits(self) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """The bounds beyond which a feature is `unseen`: its training range, and as much again on both sides."""
        if not self.low:
            return None
        low, high, mean, std = np.array([self.low, self.high, self.mean, self.std])
        least, most = low - np.maximum(mean - low, std), high + np.maximum(high - mean, std)
        is_positive = (low > 0) & (low > mean / _TOO_SMALL)
        least = np.where(is_positive, np.maximum(least, low / _TOO_SMALL), least)
        # The model never gets a constant feature, so any value will do for that.
        return np.where(std > 0, least, -np.inf), np.where(std > 0, most, np.inf)
