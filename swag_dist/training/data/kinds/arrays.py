"""NumPy arrays: an `.npz` file, or a folder of `.npy` files, with the target named `y`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError, listing
from swag_dist.training.config.sections.data import DataConfig, NormalizeConfig
from swag_dist.training.data.array_files import (
    StoredArray,
    array_blocks,
    holds_arrays,
    open_arrays,
    stored_dtype,
)
from swag_dist.training.data.examples import Examples, Keys, count, rebatch, select
from swag_dist.training.data.labels import ignored_label, targets_of
from swag_dist.training.data.options import InputOptions, ProgressCallback, SourceOptions
from swag_dist.training.data.replicates import vectors_are_replicates
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.schema.requests import Served
from swag_dist.training.data.spec import Source, Spec, Stream

MAX_CLASSES = 100_000
_SAMPLE_BYTES = 8 << 20
_SPLIT_NAMES = {"train": "train", "val": "validation", "validation": "validation", "test": "test"}


Named = Mapping[str, StoredArray]


class Arrays(Spec):
    """A vector `x` of features, which is normalised, or any named arrays `as_is`."""

    title = "arrays"
    flags: ClassVar[set[str]] = {"test", "target", "task", "as_is", "log_target", "ignore"}
    suits_folds = True

    kind: str = "arrays"
    as_is: bool = False

    @classmethod
    def of(cls, inputs: Named, *, as_is: bool = False) -> Self:
        """Describe these input arrays, without a target."""
        fields = {}
        for name, array in inputs.items():
            if array.dtype.kind not in "biuf" or not re.fullmatch(r"\w+", name):
                raise UsageError(
                    f"{array.name} must hold numbers, under a name of letters and digits."
                )
            fields[name] = Field(dtype=stored_dtype(array.dtype).name, shape=list(array.shape[1:]))
        as_is = as_is or list(fields) != ["x"]
        if not as_is and not fields["x"].shape:
            raise UsageError(
                f"{inputs['x'].name} has one dimension. Reshape it to (examples, features)."
            )
        return cls(inputs=fields, as_is=as_is)

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return holds_arrays(path)

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        splits = array_splits(path, options)
        first, source = (array_source(cls, splits, options) for _ in range(2))
        spec, duplicates = source.spec, dict[str, Keys]()
        may_repeat = len(spec.input_shape) == 1 and not options.as_is
        for name, stream in first.streams.items():
            parts: list[Keys] = []
            for block in rebatch(stream.blocks, max(1, _SAMPLE_BYTES // spec.example_bytes)):
                if may_repeat and vectors_are_replicates(block["x"], block["y"]):
                    return replace(source, spec=spec.model_copy(update={"repeats_by_chance": True}))
                may_repeat = False  # the first block decides
                parts.append(spec.example_keys(block))
            duplicates[name] = np.concatenate(parts)
        return replace(source, duplicates=duplicates)

    def with_settings(self, settings: DataConfig) -> Self:
        """Apply `data.normalize`, which replaces the measured statistics."""
        update, size = {}, len(self.mean)
        for name, values in (settings.normalize if size else None) or ():
            if len(values) not in (1, size):
                raise UsageError(f"data.normalize.{name} needs 1 value, or {size}: one a feature.")
            update[name] = values * (size // len(values))
        others = settings.model_copy(update={"normalize": None}) if update else settings
        return super().with_settings(others).model_copy(update=update)

    def usual_normalisations(self) -> list[NormalizeConfig]:
        return [NormalizeConfig(mean=[0.0], std=[1.0])] if self.mean else []

    def measured(self, examples: Examples) -> NDArray[Any] | None:
        return None if self.as_is else examples["x"]

    def quantiles(self) -> Mapping[int, Sequence[float]]:
        """Return the quantiles of a normal distribution within each feature's range, as no others are stored."""
        if not self.low or len(self.input_shape) != 1:
            return {}
        normal = [NormalDist().inv_cdf(index / 24) for index in range(1, 24)]
        ranges = {
            position: ((low - mean) / std, (high - mean) / std)
            for position, (low, high, mean, std) in enumerate(
                zip(self.low, self.high, self.mean, self.std, strict=True)
            )
            if std
        }
        return {
            position: [low, *(axis for axis in normal if low < axis < high), high]
            for position, (low, high) in ranges.items()
        }

    @property
    def recipe(self) -> str | None:
        return None if self.as_is else super().recipe

    def read_path(self, path: Path, options: InputOptions) -> Iterator[Examples]:
        if not holds_arrays(path):
            raise self.refusal(path)
        given = open_arrays(path)
        inputs = self.checked(given)
        if not options.labelled:
            return array_blocks(inputs)
        # The target is the array named `y`, or else the only one that isn't an input.
        others = [name for name in given if name not in inputs and name != "X"]
        found = [name for name in others if name.casefold() == "y"] or others
        if len(found) != 1:
            raise UsageError(
                f"{path} needs the targets in an array named 'y'. It holds {listing(given)}."
            )
        target = given[found[0]]
        blocks = array_blocks(inputs | {"y": target})
        return (block | {"y": targets_of(block["y"], self, target.name)} for block in blocks)

    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        named = inputs if isinstance(inputs, Mapping) else {"x": inputs}
        if isinstance(inputs, list | tuple) and any(
            isinstance(item, str | bytes | os.PathLike) for item in inputs[:1]
        ):
            raise UsageError("This run wasn't trained on images, so it takes arrays and no files.")
        given = {name: StoredArray.of(name, np.asarray(values)) for name, values in named.items()}
        return array_blocks(self.checked(given))

    def checked(self, given: Named) -> dict[str, StoredArray]:
        """The model's inputs among these arrays."""
        given = {"x" if name == "X" else name: array for name, array in given.items()}
        for name, field in self.inputs.items():
            if name not in given:
                raise UsageError(
                    f"This run needs an array named {name!r}, but there is only {listing(given)}."
                )
            array = given[name]
            fits = list(array.shape[1:]) == field.shape
            if self.as_is:  # such as tokens, which may have any length
                fits = len(array.shape) == len(field.shape) + 1
            if not fits or array.dtype.kind not in "biuf":
                shape = ", ".join(["examples", *map(str, field.shape)])
                raise UsageError(
                    f"{array.name} is {array.dtype} {array.shape}, but this run takes numbers as ({shape})."
                )
        return {name: given[name] for name in self.inputs}

    def signature(self) -> list[Served]:
        if not self.as_is:
            return [Served(None, self.inputs["x"].dtype, (-1, *self.inputs["x"].shape))]
        return [
            Served(name, field.dtype, (-1,) * (1 + len(field.shape)))
            for name, field in self.inputs.items()
        ]


def _named(arrays: Named, target: str, path: Path) -> dict[str, StoredArray]:
    """Call the target `y`, and an input named `X` `x`."""
    found = [name for name in arrays if name.casefold() == target.casefold()]
    if len(found) != 1 or len(arrays) < 2:
        raise UsageError(
            f"{path} needs a target array {target!r} (see --target) and at least one input, "
            f"but holds {listing(arrays) or 'no arrays'}. Use np.savez(file, x=…, y=…)."
        )
    inputs = {"x" if name == "X" else name: a for name, a in arrays.items() if name != found[0]}
    return inputs | {"y": arrays[found[0]]}


def array_splits(path: Path, options: SourceOptions) -> dict[str, Named]:
    """Sort arrays into splits, by names such as `x_train` and `y_test`."""
    if len(options.target) > 1:
        raise UsageError("Arrays have one --target. For several numbers, give it the shape (n, k).")
    target = options.target[0] if options.target else "y"
    splits: dict[str, dict[str, StoredArray]] = {"train": {}}
    for name, array in open_arrays(path).items():
        field, _, suffix = name.rpartition("_")
        split = _SPLIT_NAMES.get(suffix.lower()) if field else None
        splits.setdefault(split or "train", {})[field if split else name] = array
    named: dict[str, Named] = {
        name: _named(arrays, target, path) for name, arrays in splits.items()
    }
    if test := options.test_path:
        named["test"] = _named(open_arrays(test), target, test)
    return named


def array_source(kind: type[Arrays], splits: Mapping[str, Named], options: SourceOptions) -> Source:
    """Make a source of arrays. A target of floats makes a regression; one of integers or text, classes."""
    task, ignore, log_target = options.task, options.ignore, options.log_target
    described = {
        split: kind.of(
            {name: array for name, array in arrays.items() if name != "y"}, as_is=options.as_is
        )
        for split, arrays in splits.items()
    }
    y = splits["train"]["y"]
    for split, arrays in splits.items():
        if described[split] != described["train"] or arrays["y"].shape[1:] != y.shape[1:]:
            raise UsageError(
                f"The {split} arrays differ from the training ones in name, shape or type."
            )
    shape = [] if y.shape[1:] in ((), (1,)) else list(y.shape[1:])
    classify = task == "classification" if task else y.dtype.kind in "biuUS" and not shape
    if (classify and shape) or (not classify and y.dtype.kind not in "biuf"):
        raise UsageError(
            f"{y.name}, of shape {y.shape} and type {y.dtype}, can't be such a target."
        )
    if task == "segmentation" or (task == "multilabel" and len(shape) != 1):
        raise UsageError(
            "--task multilabel needs a target of 0s and 1s with the shape (n, labels), and "
            "--task segmentation folders of images and masks."
        )
    if log_target and (classify or task == "multilabel"):
        raise UsageError("--log-target needs --task regression.")
    values = _distinct([arrays["y"] for arrays in splits.values()]) if classify else None
    if values is not None and values.dtype.kind in "iuf":
        ignore = ignored_label(values.tolist(), ignore)
        values = values[values != ignore]
    if values is not None and len(values) < 2:
        raise UsageError(f"{y.name} holds only one class.")
    if ignore is not None and shape:
        raise UsageError("--ignore needs one target an example.")
    sizes, warnings = {}, []
    for split, arrays in splits.items():
        labels = () if ignore is None else array_blocks({"y": arrays["y"]})
        total, unlabelled = (
            arrays["y"].shape[0],
            sum(int((block["y"] == ignore).sum()) for block in labels),
        )
        sizes[split] = total - unlabelled
        if unlabelled:
            warnings.append(
                f"{unlabelled:,} of the {total:,} {split} examples have the label {ignore}, which "
                "stands for none, and are left out."
            )

    def stream(arrays: Named) -> Iterator[Examples]:
        for block in array_blocks(arrays):
            if ignore is not None:
                block = select(block, block["y"].ravel() != ignore)
                if not count(block):
                    continue
            target = block["y"].reshape(-1, *shape)
            if task == "multilabel" and not np.isin(target, (0, 1)).all():
                raise UsageError(
                    f"For --task multilabel, {arrays['y'].name} may hold only 0 and 1."
                )
            if log_target and target.min() <= 0:
                raise UsageError(f"--log-target needs targets above 0, unlike {target.min():g}.")
            labels = (
                target.astype(np.float64) if values is None else np.searchsorted(values, target)
            )
            yield block | {"y": labels}

    target = {
        "classes": None if values is None else values.astype(str).tolist(),
        "labels": list(map(str, range(shape[0]))) if task == "multilabel" else None,
        "target_shape": shape,
        "log_target": log_target,
    }
    used = [name for name in splits if sizes[name] or name == "train"]
    streams = {name: Stream(sizes[name], stream(splits[name])) for name in used}
    return Source(described["train"].model_copy(update=target), streams, warnings=warnings)


def _distinct(targets: list[StoredArray]) -> NDArray[Any]:
    values = None
    for target in targets:
        for block in array_blocks({"y": target}):
            values = np.unique(block["y"]) if values is None else np.union1d(values, block["y"])
            if len(values) > MAX_CLASSES:
                raise UsageError(
                    f"{target.name} has over {MAX_CLASSES:,} classes. Is it --task regression?"
                )
    assert values is not None
    return values
