"""`Spec`: what the examples of a data set are. Each kind of data is a subclass, listed in `plugins.KINDS`.

Packing, training and serving call the methods here, so a new kind is one subclass.
`pack` doesn't load torch, so neither may a kind until `transform` is called.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError, listing
from swag_dist.training.data.duplicates import are_among, array_keys, keys_of
from swag_dist.training.data.examples import Examples, Keys
from swag_dist.training.data.options import InputOptions, ProgressCallback, SourceOptions
from swag_dist.training.data.schema.drift import DriftSchema
from swag_dist.training.data.schema.graph import GraphSchema
from swag_dist.training.data.schema.requests import RequestSchema
from swag_dist.training.data.seeded import SeededDataset
from swag_dist.training.data.splitting import Assignment

if TYPE_CHECKING:
    from PIL.Image import Image

    from swag_dist.core.store.predictor import MethodRecord


class Spec(RequestSchema, GraphSchema, DriftSchema, ABC):
    """A kind of data. An instance describes one data set, and is stored with it and with each run.

    This class reads the user's files, for packing and for predicting. Its bases in `schema/` describe the result.
    """

    title: ClassVar[str]  # for messages
    flags: ClassVar[set[str]] = {"test"}  # the fields of `SourceOptions` that apply to it
    suits_folds: ClassVar[bool] = False  # its recipe uses them, so `fit` holds nothing out
    suits_backbone: ClassVar[bool] = False  # `fit` starts from its `default_backbone`
    packages: ClassVar[tuple[str, ...]] = ()  # further modules that a served model imports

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

    # Predicting

    @abstractmethod
    def read_path(self, path: Path, options: InputOptions) -> Iterator[Examples]:
        """Read a user's file or folder, in blocks of stored examples."""

    @abstractmethod
    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        """Read whatever else `Predictor.predict` is given, in blocks of stored examples."""

    def read_dataset(self, dataset: SeededDataset) -> Iterator[Examples]:
        """Read a user's torch Dataset, in blocks."""
        raise UsageError(f"This run wasn't trained on a torch Dataset, so it takes {self.title}.")

    def holds_questions(self, source: str) -> bool:
        """Whether a labelled file has multiple-choice questions for a language model."""
        return False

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

    def for_method(self, record: "MethodRecord") -> "Spec":
        """Return the spec with whatever calibration of a method its `predict` applies."""
        return self

    def predict(self, block: Examples, score: Callable[[Examples], Examples]) -> Examples:
        """The output columns of a block that was read. `score` gives those of stored examples."""
        return score(block)

    @property
    def pixel_range(self) -> tuple[float, float] | None:
        """The stored values of black and white, if the model's input is an image."""
        return None

    def pictures(self, x: NDArray[Any]) -> NDArray[np.uint8] | None:
        """Normalised inputs as images for the report, if they are any: (n, height, width, 3)."""
        return None

    def shown(self, example: Examples) -> "str | Image":
        """One stored example for the report, as text or as a picture."""
        return ""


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
