"""`Spec`: what the examples of a data set are. Each kind of data is a subclass, listed in `plugins.KINDS`.

Packing, training and serving call the methods here, so a new kind is one subclass.
`pack` doesn't load torch, so neither may a kind until `transform` is called.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from swag_dist.core.store.documents import File
from swag_dist.errors import UsageError, listing
from swag_dist.training.config.sections.data import AugmentConfig, DataConfig, NormalizeConfig
from swag_dist.training.data.duplicates import are_among, array_keys, keys_of
from swag_dist.training.data.examples import Examples, Keys
from swag_dist.training.data.options import InputOptions, ProgressCallback, SourceOptions
from swag_dist.training.data.splitting import Assignment
from swag_dist.training.data.target_grid import TargetGrid

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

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


class Histogram(NamedTuple):
    """The bins in which a column's values are counted."""

    name: str
    labels: list[str]
    is_ordered: bool  # then the first bin is below the training range, and the last two above it and missing values


class Served(NamedTuple):
    """One input of a request to a served model."""

    name: str | None  # None for a lone array
    dtype: str  # NumPy's, or `binary` for a file
    shape: tuple[int, ...] = ()  # with −1 for any length


class GraphInput(NamedTuple):
    """One input of an exported graph."""

    dtype: str
    shape: tuple[int, ...] = ()  # of one example, with −1 for any length
    codes: Mapping[str, int] | None = (
        None  # if it takes strings: the number of each. Any other is −1.
    )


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


class Target(BaseModel):
    """What is predicted. The task follows from it, whatever the inputs are."""

    model_config = ConfigDict(frozen=True)

    target: str = "y"
    targets: list[str] | None = None  # a table's target columns
    target_shape: list[int] = []
    # For classes:
    classes: list[str] | None = None
    positive: int = 1  # of two classes, the one that precision and recall are about
    labels: list[str] | None = None  # for `multilabel`, whose target marks each with 0 or 1
    vocabulary: int | None = None  # for `language_model`, whose target is each next token
    shares: list[float] = []  # of each class among the training examples
    # For numbers:
    grid: TargetGrid | None = None  # if so, a whole distribution is predicted, and no Gaussian
    target_mean: float = 0
    target_std: float = 1
    target_means: list[float] = []  # of each number, where a target has several
    target_stds: list[float] = []
    target_units: list[str] = []
    log_target: bool = False  # the model predicts the logarithm, and those moments are of it
    tempered_mean: bool = False  # with `log_target`, a temperature moves the target's mean too
    noise_std: float | None = None  # of the target, for a model that predicts no variance

    @property
    def task(self) -> str:
        """The built-in task for such a target."""
        if self.vocabulary:
            return "language_model"
        if self.classes:
            return "segmentation" if len(self.target_shape) == 2 else "classification"
        return "multilabel" if self.labels else "regression"

    @property
    def target_names(self) -> list[str]:
        return self.targets or [self.target]

    @property
    def places(self) -> int:
        """For how many places of an example the model predicts: 1, except for pixels and tokens."""
        return math.prod(self.target_shape) if self.classes or self.vocabulary else 1


class Spec(Target, ABC):
    """A kind of data. An instance describes one data set, and is stored with it and with each run."""

    title: ClassVar[str]  # for messages
    flags: ClassVar[set[str]] = {"test"}  # the fields of `SourceOptions` that apply to it
    suits_folds: ClassVar[bool] = False  # its recipe uses them, so `fit` holds nothing out
    suits_backbone: ClassVar[bool] = False  # `fit` starts from its `default_backbone`
    packages: ClassVar[tuple[str, ...]] = ()  # further modules that a served model imports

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

    @classmethod
    def expect(cls, spec: "Spec", user: str) -> Self:
        """Return the spec if it is of this kind, and otherwise raise that the `user`, such as a model, needs one."""
        if not isinstance(spec, cls):
            raise UsageError(f"{user} needs {cls.title}, but the data is {spec.title}.")
        return spec

    # Packing

    @classmethod
    @abstractmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        """Whether `pack` should read this file or folder as such data."""

    @classmethod
    @abstractmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> "Source":
        """Read it for packing. A bad file must end in a UsageError that names the place."""

    def measured(self, examples: Examples) -> NDArray[Any] | None:
        """The values that `x` is normalised by: (any number, features). None leaves it as it is."""
        return None

    @property
    def has_range(self) -> bool:
        """Whether values can lie far outside those of training, as bytes of pixels can't."""
        return True

    @property
    def feature_names(self) -> list[str]:
        return [f"feature {index}" for index in range(len(self.mean))]

    def constant_features(self) -> list[str]:
        """The features that never vary, so that the user can be told that they have no effect."""
        return [name for name, std in zip(self.feature_names, self.std, strict=True) if not std]

    def description(self) -> str:
        """The task in words."""
        if self.labels:
            return (
                f"Multilabel classification, {len(self.labels)} labels: {listing(self.labels, 12)}"
            )
        if self.classes:
            what = "Segmentation" if self.target_shape else f"Classification of {self.target}"
            return f"{what}, {len(self.classes)} classes: {listing(self.classes, 12)}"
        if len(self.target_shape) > 1:
            return f"A target of shape {self.target_shape}, which needs a task of your own"
        means = listing(f"{mean:.6g}" for mean in self.target_means or [self.target_mean])
        spreads = listing(f"{std:.6g}" for std in self.target_stds or [self.target_std])
        what = f"the logarithm of {self.target}" if self.log_target else self.target
        return f"Regression of {what}, mean {means}, spread {spreads}"

    @property
    def recipe(self) -> str | None:
        """The example config that suits it, unless it needs a model of the user's own."""
        return "tabular-regression" if self.task == "regression" else "tabular-classification"

    @property
    def default_backbone(self) -> str | None:
        """The pretrained model that `fit` starts from, if this kind can have one."""
        return None

    @property
    def raw(self) -> "Spec":
        """The data as the user has it, which differs only for a backbone's `Features`."""
        return self

    # Recognising examples again

    def example_keys(self, examples: Examples) -> Keys:
        """Return a key (n,) that is equal for stored examples with the same inputs, whatever their targets."""
        if self.encoded:
            return keys_of(examples["x"])
        return array_keys([examples[name] for name in sorted(self.inputs)])

    def keys_of_inputs(self, block: Examples) -> Keys:
        """Return the `example_keys` of examples that were read for a prediction."""
        return self.example_keys(block)

    def training_keys(self, examples: Examples) -> Keys:
        """What `were_seen` needs to know of these examples."""
        return self.example_keys(examples)

    def were_seen(self, examples: Examples, seen: Keys) -> NDArray[np.bool_]:
        """Mark the examples that are duplicates of those whose sorted `training_keys` are `seen`."""
        return are_among(self.example_keys(examples), seen)

    @property
    def meaning(self) -> list[Any]:
        """What the stored numbers stand for. A run refuses data in which this has changed."""
        return [self.classes, self.labels, self.log_target]

    @property
    def time_column(self) -> str | None:
        """The column that a time split was ordered by, or None."""
        return None

    def date_order(self, column: str) -> str | None:
        """The order of day and month in which a column's dates were packed: `dmy`, `mdy` or None."""
        return None

    @property
    def has_own_row(self) -> bool:
        """Whether the packed table had a column named `row`."""
        return False

    # What the model gets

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

    def histograms(self) -> list[Histogram]:
        """The bins of each column that can drift, which dates can't."""
        return []

    def bins(self, examples: Examples) -> list[NDArray[np.intp]]:
        """For each of the `histograms`, each example's bin."""
        return []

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

    # Predicting

    @property
    def input_names(self) -> list[str]:
        """The columns that it is predicted from, if it has any."""
        return []

    @property
    def predicted_from(self) -> list[str]:
        """The fields that the task needs for a prediction."""
        return list(self.inputs)

    @abstractmethod
    def read_path(self, path: Path, options: InputOptions) -> Iterator[Examples]:
        """Read a user's file or folder, in blocks of stored examples."""

    @abstractmethod
    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        """Read whatever else `Predictor.predict` is given, in blocks of stored examples."""

    def refusal(self, path: Path) -> UsageError:
        return UsageError(
            f"This run takes {self.title}, or packed data with an index, but {path} is neither."
        )

    def takes(self, other: "Spec") -> bool:
        """Whether this data's model can be given the stored examples of the `other`."""
        return (self.kind, self.inputs) == (other.kind, other.inputs)

    def from_packed(self, examples: Examples) -> Examples:
        """Add what `read_path` would have noted of these stored examples."""
        return examples

    def predict(self, block: Examples, score: Callable[[Examples], Examples]) -> Examples:
        """The output columns of a block that was read. `score` gives those of stored examples."""
        return score(block)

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

    def pictures(self, x: NDArray[Any]) -> NDArray[np.uint8] | None:
        """Normalised inputs as images for the report, if they are any: (n, height, width, 3)."""
        return None

    def shown(self, example: Examples) -> "str | Image":
        """One stored example for the report, as text or as a picture."""
        return ""

    # Serving

    def signature(self) -> list[Served]:
        """The inputs of a request. With none, any request goes to `read_memory` unchecked."""
        return []

    def from_request(self, inputs: Any) -> Any:
        """Turn a request into what `read_memory` takes."""
        return inputs

    @property
    def takes_image_files(self) -> bool:
        return False

    def row_schema(self) -> dict[str, dict[str, Any]]:
        """The JSON schema of each field of a row that `serve` is sent."""
        if self.input_names:
            return {name: {"type": ["string"], "description": "text"} for name in self.input_names}
        return {
            name: {
                "type": ["array" if field.shape else "number"],
                "description": f"{field.dtype} of shape {field.shape}",
            }
            for name, field in self.inputs.items()
        }

    def example_row(self) -> dict[str, Any]:
        """Make up a row that `serve` would accept."""
        if self.input_names:
            return dict.fromkeys(self.input_names, "Some text.")
        return {
            name: np.ones(field.shape, field.dtype).tolist() for name, field in self.inputs.items()
        }

    def from_rows(self, rows: list[dict[str, Any]]) -> Any:
        """Turn the rows of a request into what `read_memory` takes."""
        if self.input_names:
            return rows
        arrays = {}
        for name in self.inputs:
            values: list[NDArray[Any]] = []
            for index, row in enumerate(rows):
                try:
                    values.append(np.asarray(row[name]))
                    fits = values[-1].dtype.kind in "biuf" and values[-1].shape == values[0].shape
                except (KeyError, ValueError):
                    fits = False
                if not fits:
                    raise UsageError(
                        f"Row {index}: {name!r} should hold numbers of the shape {self.inputs[name].shape}."
                    )
            arrays[name] = np.stack(values)
        return arrays

    # Exporting

    def graph_inputs(self) -> dict[str, "GraphInput"]:
        """What an exported graph takes."""
        return {
            name: GraphInput(field.dtype, tuple(field.shape)) for name, field in self.inputs.items()
        }

    def from_graph(self, given: "Batch") -> tuple["Batch", "torch.Tensor | None"]:
        """The stored fields of those inputs, and which examples have a `NEW` value, if any can."""
        return given, None

    def made_up(self, count: int, generator: np.random.Generator) -> tuple[Examples, Examples]:
        """Random inputs to check a graph with: as it takes them, and as `read_memory` would give them."""
        examples = {}
        for name, field in self.inputs.items():
            shape, dtype = (count, *field.shape), np.dtype(field.dtype)
            if dtype.kind == "f":
                values: NDArray[Any] = generator.normal(size=shape)
                if len(field.shape) == 1 and self.mean:
                    values = values * self.std + self.mean
            else:  # other whole numbers may be indices, of which 0 and 1 are safe
                values = generator.integers(
                    256 if dtype == np.uint8 and self.mean else 2, size=shape
                )
            examples[name] = values.astype(dtype)
        return examples, examples


@dataclass(frozen=True)
class Stream:
    """One split of a source, read block by block."""

    examples: int
    blocks: Iterable[Examples]


@dataclass(frozen=True)
class Source:
    """Raw data: `train`, and the other splits that came with it. The spec has no statistics yet."""

    spec: Spec
    streams: dict[str, Stream]
    duplicates: dict[str, Keys] | None = (
        None  # each stream's keys, by which duplicates stay together
    )
    assignment: Assignment | None = None  # if it has chosen the splits itself
    column_uses: Sequence[tuple[str, str]] = ()  # what became of each column
    warnings: Sequence[str] = ()
    remarks: Sequence[str] = ()  # what else was decided for the user
    files: Sequence[
        tuple[str, int]
    ] = ()  # those that the streams come from, each with its examples
    train_only: NDArray[np.bool_] | None = None  # which of `train` were chosen by `select`
    finds_duplicates: bool = True
