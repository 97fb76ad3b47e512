"""Whatever a user has, as blocks of stored examples with the columns that identify them."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swag_dist.core.store.location import Location
from swag_dist.errors import UsageError, listing
from swag_dist.training.config.sections.base import is_import_path
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.datasets.source import dataset_named
from swag_dist.training.data.examples import (
    COPIED,
    GROUP,
    KEY,
    ROW,
    Examples,
    count,
    example_name,
    rebatch,
)
from swag_dist.training.data.index import INDEX, Dataset
from swag_dist.training.data.labels import targets_of
from swag_dist.training.data.options import InputOptions
from swag_dist.training.data.seeded import SeededDataset
from swag_dist.training.data.shards import read_shard
from swag_dist.training.data.spec import Spec


def read_inputs(inputs: Any, spec: Spec, options: InputOptions, size: int) -> Iterator[Examples]:
    """Read whatever `predict` is given, in blocks of `size` examples, each with its `ROW`."""
    done = 0
    for block in rebatch(_parts(inputs, spec, options), size):
        yield block | {ROW: np.arange(done + 1, (done := done + count(block)) + 1)}
    if not done:
        raise UsageError("The input holds no examples.")


def names_function(inputs: Any) -> bool:
    """Whether an input is a `module:function` that gives a Dataset, and no file of that name."""
    return is_import_path(inputs) and not os.path.exists(inputs)


def is_dataset(inputs: Any) -> bool:
    """Whether it is torch's or Hugging Face's Dataset, or a class of the user's that is indexed like one."""
    if isinstance(inputs, torch.utils.data.Dataset):
        return True
    is_batch = (
        isinstance(inputs, Sequence | Mapping)
        or hasattr(inputs, "__array__")
        or hasattr(inputs, "to")
    )
    return not is_batch and hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__")


def _parts(inputs: Any, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    if options.keep and not spec.input_names:
        raise UsageError("--keep copies a table's columns, but this run wasn't trained on a table.")
    if isinstance(inputs, torch.utils.data.DataLoader):
        raise UsageError(
            "predict takes a batch of inputs of any size, or a Dataset, but not a DataLoader."
        )
    if names_function(inputs):
        return spec.read_dataset(dataset_named(inputs, options.split, options.run_data))
    if is_dataset(inputs) and (
        spec.kind == "torch" or isinstance(inputs, torch.utils.data.Dataset)
    ):
        return spec.read_dataset(SeededDataset(inputs, "The Dataset"))
    if isinstance(inputs, Mapping):
        return spec.read_memory(
            {name: _from_tensor(values) for name, values in inputs.items()}, options
        )
    if not isinstance(inputs, str | os.PathLike):
        return spec.read_memory(_from_tensor(inputs), options)
    location = Location.of(inputs)
    if location.size() is None and (location / INDEX).exists():
        return _from_packed(location, spec, options)
    if not location.is_local:
        raise UsageError(
            f"{location} isn't packed data, which is all that is read from an object store."
        )
    if not location.exists():
        raise UsageError(f"{location} doesn't exist.")
    return spec.read_path(Path(location.base), options)


def _from_tensor(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _from_packed(folder: Location, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    dataset = Dataset.open(folder)
    theirs, split = dataset.spec, options.split
    if split not in dataset.splits:
        raise UsageError(f"{folder} has no split {split!r}, only {listing(dataset.splits)}.")
    if not spec.takes(theirs):
        raise UsageError(
            f"{folder} was packed with other inputs, columns or categories than this run's data. "
            "Give the raw file instead."
        )
    needs_targets = options.labelled or "y" in spec.predicted_from
    forms = [
        (described.classes, described.labels, described.target_shape)
        for described in (spec, theirs)
    ]
    if needs_targets and theirs.target_shape and forms[0] != forms[1]:
        raise UsageError(f"{folder} was packed with other targets than this run's data.")
    shards, done = dataset.splits[split], 0
    for record in shards.records:
        examples = spec.from_packed(read_shard(shards, record, theirs))
        if options.labelled and spec.encoded:
            examples[KEY] = spec.example_keys(examples)
        if options.labelled and shards.groups is not None:
            examples[GROUP] = shards.groups[done : (done := done + record["examples"])]
        y = examples.pop("y")
        if y.ndim == 1:  # by name, as the run may number its classes otherwise
            y = examples[f"{COPIED}target"] = (
                np.array(theirs.classes, object)[y] if theirs.classes else y
            )
        if needs_targets:
            examples["y"] = targets_of(y, spec, str(folder)) if y.ndim == 1 else y
        yield examples


def _first_bad_row(values: Tensor) -> int | None:
    if not values.is_floating_point() or math.isfinite(values.sum()) or values.isfinite().all():
        return None  # the sum is far quicker, but can overflow by itself
    return int(values.isfinite().reshape(len(values), -1).all(1).byte().argmin())


def refuse_overflowing_inputs(block: Examples, batches: Sequence[Batch], spec: Spec) -> None:
    """Raise if an input isn't finite as the model gets it. `batches` are the block, normalised and in float32."""
    for field in spec.inputs:
        if all(_first_bad_row(batch[field]) is None for batch in batches):
            continue
        finite = [
            batch[field].isfinite().reshape(len(batch[field]), -1).all(1) for batch in batches
        ]
        row = int(torch.cat(finite).byte().argmin())
        what = f"a value in {field}"
        if spec.input_names:
            stored = block[field][row]
            distances = np.abs(stored - spec.mean) / [std or np.inf for std in spec.std]
            column = int(distances.argmax())
            what = f"{stored[column]:g} in column {spec.feature_names[column]!r}"
        raise UsageError(f"{example_name(block, row)} has {what}, which is too large for float32.")


def refuse_non_finite_predictions(block: Examples, averaged: Tensor) -> None:
    """Raise, naming the example, if the model's output for it is infinite or NaN."""
    if (row := _first_bad_row(averaged)) is not None:
        raise UsageError(
            f"{example_name(block, row)} makes the model's output infinite or NaN. "
            "Look there for a value far outside the training data."
        )
