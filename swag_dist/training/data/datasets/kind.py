"""`TorchData`: the `Spec` of a user's own Datasets."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import default_collate

from swag_dist.core.posterior.vector import chunks
from swag_dist.errors import UsageError
from swag_dist.training.data.batch import Batch, Collated, in_float32
from swag_dist.training.data.datasets.layout import BatchLayout
from swag_dist.training.data.examples import IGNORED, UNCOLLATED, Examples
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.options import InputOptions, SourceOptions
from swag_dist.training.data.schema.graph import GraphInput
from swag_dist.training.data.seeded import SeededDataset, running_user_code
from swag_dist.training.data.targets import check_one_class, target_reader
from swag_dist.training.seeding import seed_generators
from swag_dist.user_code import import_object

_READ_AT_ONCE = 256
NOT_SCORED = -100  # in a language model's labels


class Collate:
    """Calls a user's collate function, or torch's, with the generators seeded."""

    def __init__(self, name: str | None, folder: str | None = None) -> None:
        self._function: Callable[..., Any] = import_object(name) if name else default_collate
        self._what, self._folder = name and f"The collate function {name}", folder
        self.is_told = "training" in inspect.signature(self._function).parameters

    def __call__(self, examples: Sequence[Any], seed: int = 0, *, training: bool = False) -> Any:
        what = (
            self._what
            or "Examples of different sizes, or other objects than tensors, need a data.collate. torch's own"
        )
        with running_user_code(what, self._folder):
            if self._what:
                seed_generators(seed)
            return self._function(
                list(examples), **({"training": training} if self.is_told else {})
            )


class TorchData(Arrays):
    """A user's Datasets. Their examples go to the model as they are, through the user's collate function.

    `inputs` describes the model's inputs if they are all tensors with a row for each example. Otherwise it is
    empty, and the batches are `Collated`.
    """

    title = "a torch Dataset or a batch"

    kind: str = "torch"
    as_is: bool = True
    collate: str | None = None
    layout: BatchLayout
    dataset_classes: list[str] | None = None  # as the training set names them
    batch_bytes: int = 0  # of one example, as far as a sample shows
    shifts_labels: bool = (
        False  # a language model's labels are its inputs, as transformers has them
    )

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return False  # it is never packed

    @property
    def is_ragged(self) -> bool:
        return not self.inputs

    @property
    def example_bytes(self) -> int:
        return max(1, self.batch_bytes)

    @property
    def user_code(self) -> list[str]:
        return [self.collate] if self.collate else []

    @property
    def predicted_from(self) -> list[str]:
        return [*self.inputs, "y"] if self.vocabulary else list(self.inputs)

    def description(self) -> str:
        if self.keeps_targets:
            return "A task of your own"
        if self.vocabulary:
            return f"Language modelling, {self.vocabulary:,} tokens"
        return "Regression" if self.task == "regression" else super().description()

    def model_inputs(self, batch: Batch) -> Batch:
        return {name: batch[name] for name in self.layout.inputs}

    def entries(
        self, batch: Any, size: int, *, labelled: bool = True, any_size: bool = False
    ) -> dict[str, Any]:
        """Name the inputs of a collated batch of `size` examples, and its targets as they are scored."""
        entries = in_float32(self.layout.model_inputs(batch))
        if not labelled and not self.vocabulary:
            return entries
        y = self.layout.targets(batch)
        if y.shape[:1] != (size,):
            raise UsageError(
                f"The targets of {size} examples have the shape {tuple(y.shape)}, but should have a row for each."
            )
        return entries | {"y": self.scored_targets(y, any_size=any_size)}

    def scored_targets(
        self, y: Tensor, *, training: bool = False, any_size: bool = False
    ) -> Tensor:
        """Bring targets into the form that the built-in tasks take. In training, mixed labels stay as they are."""
        if self.vocabulary:
            y = y[:, 1:] if self.shifts_labels else y
            padding = max(int(self.shifts_labels), self.places - y.shape[1])
            return functional.pad(
                y.masked_fill(y == NOT_SCORED, IGNORED), (0, padding), value=IGNORED
            )
        is_soft = (
            y.is_floating_point()
            and y.ndim == 2
            and y.shape[1] == len(self.classes or self.labels or ())
        )
        if is_soft and self.classes:
            check_one_class(y)
        if self.keeps_targets or (training and is_soft):
            return y
        return target_reader(self, any_size=training or any_size)(y)

    def as_batch(self, entries: dict[str, Any], size: int) -> Batch:
        return Collated(entries, size) if self.is_ragged else entries

    def read_path(self, path: Path, options: InputOptions) -> Iterator[Examples]:
        if self.is_ragged or self.vocabulary:
            raise self.refusal(path)
        return map(self._in_training_dtypes, super().read_path(path, options))

    def refusal(self, path: Path) -> UsageError:
        return UsageError(
            f"This run was trained on a torch Dataset, and can't read {path}. Name a function that returns a "
            "Dataset of the new examples, as module:function."
        )

    def read_dataset(self, dataset: SeededDataset) -> Iterator[Examples]:
        for span in chunks(0, len(dataset), _READ_AT_ONCE):
            yield {UNCOLLATED: np.fromiter(dataset.fetch(range(*span), 0), object)}

    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        """Read a batch as the collate function makes it, or the model's inputs by name."""
        self._refuse_ragged("Reading arrays")
        is_named = isinstance(inputs, Mapping) and inputs.keys() >= self.inputs.keys()
        named = (
            {name: inputs[name] for name in self.inputs}
            if is_named
            else self.layout.model_inputs(inputs)
        )
        arrays = {
            name: v.numpy(force=True) if isinstance(v, Tensor) else v
            for name, v in in_float32(named).items()
        }
        blocks = map(self._in_training_dtypes, super().read_memory(arrays, options))
        return self._with_labels(list(blocks), inputs) if self.vocabulary else blocks

    def _with_labels(self, blocks: list[Examples], inputs: Any) -> Iterator[Examples]:
        """A language model says how likely it finds the labels, so it needs those too."""
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        y = self.scored_targets(
            self.layout.targets(inputs) if labels is None else torch.as_tensor(labels)
        )
        for block, part in zip(
            blocks, y.split([len(next(iter(b.values()))) for b in blocks]), strict=True
        ):
            yield block | {"y": part.numpy(force=True)}

    def _in_training_dtypes(self, block: Examples) -> Examples:
        for name, field in self.inputs.items():
            if (
                np.dtype(field.dtype).kind != "f"
                and (block[name].astype(field.dtype) != block[name]).any()
            ):
                raise UsageError(f"{name} should hold whole numbers that fit {field.dtype}.")
        return block | {
            name: block[name].astype(field.dtype, copy=False) for name, field in self.inputs.items()
        }

    def request_fields(self) -> dict[str, Any]:
        self._refuse_ragged("Serving")
        labels = {"labels": next(iter(self.inputs.values()))} if self.vocabulary else {}
        return self.inputs | labels

    def graph_inputs(self) -> dict[str, GraphInput]:
        self._refuse_ragged("An ONNX graph")
        return super().graph_inputs()

    def _refuse_ragged(self, what: str) -> None:
        if self.is_ragged:
            raise UsageError(
                f"{what} needs a model whose inputs are tensors with a row for each example, and this one's are "
                "ragged or nested. Give Predictor a Dataset or a batch, or predict a module:function."
            )
