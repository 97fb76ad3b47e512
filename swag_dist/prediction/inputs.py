"""Whatever a user has, as blocks of stored examples with the columns that identify them."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from PIL import Image

from swag_dist.data.images import open_image, to_array
from swag_dist.data.index import INDEX, Column, Dataset, Examples, Spec
from swag_dist.data.shards import read_shard
from swag_dist.data.sources import arrays, cells
from swag_dist.data.sources.choose import kind_of
from swag_dist.data.sources.image_folder import class_folders, image_files, read_file
from swag_dist.data.sources.table_file import TableRows, fold, name_columns, open_table
from swag_dist.errors import UsageError, listing
from swag_dist.prediction.labels import target_array, targets_of
from swag_dist.store.location import Location

COPIED = "copied:"  # a field with this prefix goes to the output as it is
ROW = "input:row"  # each example's number in the input, counted from 1
_IMAGES_AT_A_TIME = 256
_FEW_ROWS = 64  # up to which a DataFrame is quicker to read whole than by column


@dataclass(frozen=True)
class InputOptions:
    """The flags of `predict` that say how to read its input."""

    split: str = "test"
    keep: Sequence[str] = ()
    decimal: str | None = None
    labelled: bool = False  # the target is read too, as `y`


def read_inputs(inputs: Any, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    if options.keep and not spec.columns:
        raise UsageError("--keep copies a table's columns, but this run wasn't trained on a table.")
    if isinstance(inputs, str | os.PathLike):
        return _from_path(Location.of(inputs), spec, options)
    if isinstance(inputs, torch.Tensor):
        inputs = inputs.detach().cpu().numpy()
    if spec.columns:
        return _from_frame(inputs, spec, options)
    if (
        isinstance(inputs, list | tuple)
        and inputs
        and isinstance(inputs[0], str | os.PathLike | bytes | Image.Image)
    ):
        return _from_images(iter(inputs), spec)
    named = inputs if isinstance(inputs, Mapping) else {"x": inputs}
    return _from_arrays(
        {n: arrays.StoredArray.of(n, np.asarray(v)) for n, v in named.items()}, spec
    )


def _from_path(location: Location, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    if location.size() is None and (location / INDEX).exists():
        return _from_packed(location, spec, options)
    if not location.is_local:
        raise UsageError(
            f"{location} isn't packed data, which is all that is read from an object store."
        )
    path = Path(location.base)
    kind = kind_of(path)
    if kind == "table" and spec.columns:
        return _from_table(path, spec, options)
    if kind == "arrays" and not spec.columns:
        given = arrays.open_arrays(path)
        return _from_arrays(
            given, spec, target_array(given, spec, path) if options.labelled else None
        )
    if kind == "images" and spec.kind == "image" and options.labelled:
        return _from_class_folders(path, spec)
    if kind == "images" and spec.kind == "image":
        return _from_images(image_files(path) if path.is_dir() else iter([path]), spec)
    takes = "a table" if spec.columns else "images or arrays" if spec.kind == "image" else "arrays"
    raise UsageError(
        f"This run takes {takes}, or packed data with an index, but {path} is neither."
    )


def _from_packed(folder: Location, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    dataset = Dataset.open(folder)
    theirs, split = dataset.spec, options.split
    if split not in dataset.splits:
        raise UsageError(f"{folder} has no split {split!r}, only {listing(dataset.splits)}.")
    if not (spec.encoded and theirs.encoded) and (theirs.inputs, theirs.columns) != (
        spec.inputs,
        spec.columns,
    ):
        raise UsageError(
            f"{folder} was packed with other inputs, columns or categories than this run's data."
        )
    for record in dataset.splits[split].records:
        examples = read_shard(dataset.splits[split], record, theirs)
        y = examples.pop("y")
        target = np.array(theirs.classes, dtype=object)[y] if theirs.classes else y
        if options.labelled:
            examples["y"] = targets_of(target, spec, str(folder))
        yield examples | ({f"{COPIED}target": target} if y.ndim == 1 else {})


def _from_table(path: Path, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    columns = spec.columns or []
    if options.labelled:
        columns = [*columns, Column(name=spec.target, categories=spec.classes)]
    table = open_table(path, [*(column.name for column in columns), *options.keep])
    surveys, _ = cells.survey(
        table.blocks(), {fold(c.name): c.name for c in columns if not c.categories}
    )
    mark = cells.decimal_mark(surveys.values(), table.delimiter, options.decimal)
    for block in table.blocks():
        yield _encoded(block, spec, options, mark)


def _encoded(block: TableRows, spec: Spec, options: InputOptions, mark: str) -> Examples:
    kept = {
        COPIED + n: np.array(cells.texts(block.columns[fold(n)]), dtype=object)
        for n in options.keep
    }
    examples: Examples = {"x": cells.encode(block, spec.columns or [], mark)} | kept
    if options.labelled and spec.classes:
        examples["y"] = cells.codes(block, spec.target, spec.classes)
    elif options.labelled:
        examples["y"] = cells.numbers(block, spec.target, mark)
    return examples


def _from_frame(inputs: Any, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    wanted = [column.name for column in spec.columns or []]
    if isinstance(inputs, np.ndarray):
        raise UsageError(f"This run takes a table with named columns: {listing(wanted, 20)}.")
    given = _named_columns(inputs)
    name_columns([str(name) for name, _ in given], wanted, "The table")
    used = set(map(fold, wanted))
    columns = {key: _cells(values) for name, values in given if (key := fold(str(name))) in used}
    if rows := len(given[0][1]):
        yield _encoded(
            TableRows("Row", range(rows), columns), spec, options, options.decimal or "."
        )


def _named_columns(table: Any) -> list[tuple[Any, Any]]:
    """Plain lists skip pandas, which would take most of the time of a one-row request."""
    if isinstance(table, list) and table and all(isinstance(row, dict) for row in table):
        names = dict.fromkeys(name for row in table for name in row)
        return [(name, [row.get(name) for row in table]) for name in names]
    if isinstance(table, dict) and all(isinstance(values, list) for values in table.values()):
        if len(set(map(len, table.values()))) > 1:
            raise UsageError("The table's columns differ in length.")
        return list(table.items())
    frame = table.to_pandas() if isinstance(table, pa.Table) else table
    if not isinstance(frame, pd.DataFrame):
        try:
            frame = pd.DataFrame(frame)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"The input isn't a table of columns or a list of rows: {error}."
            ) from None
    if len(frame) <= _FEW_ROWS:
        return list(zip(frame.columns.tolist(), frame.to_numpy(object).T.tolist(), strict=True))
    return list(frame.items())


def _cells(values: Any) -> Any:
    """A column as numbers in an array, or else as stripped text."""
    if isinstance(values, list):
        only_numbers = set(map(type, values)) <= {int, float}
        if only_numbers and (numbers := np.array(values)).dtype.kind in "if":
            return numbers
    elif isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf":
        return values.to_numpy()
    return ["" if pd.isna(value) is True else str(value).strip() for value in values]


def _from_arrays(
    given: Mapping[str, arrays.StoredArray], spec: Spec, target: arrays.StoredArray | None = None
) -> Iterator[Examples]:
    given = {"x" if name == "X" else name: array for name, array in given.items()}
    for name, field in spec.inputs.items():
        if name not in given:
            raise UsageError(
                f"This run needs an array named {name!r}, but there is only {listing(given)}."
            )
        array = given[name]
        # Named inputs, such as tokens, may have any length.
        fits = (
            len(array.shape) == len(field.shape) + 1
            if spec.kind == "fields"
            else list(array.shape[1:]) == field.shape
        )
        if not fits or array.dtype.kind not in "biuf":
            shape = ", ".join(["examples", *map(str, field.shape)])
            raise UsageError(
                f"{array.name} is {array.dtype} {array.shape}, but this run takes numbers as ({shape})."
            )
    if spec.kind == "image":  # the stored normalisation holds for one scale only
        stored, own = np.dtype(spec.inputs["x"].dtype), given["x"].dtype
        if (stored.kind == "f") != (own.kind == "f"):
            scale = " from 0 to 255" if stored == np.uint8 else ""
            raise UsageError(
                f"{given['x'].name} is {own}, but this run was trained on {stored}{scale}, unnormalised."
            )
    inputs = {name: given[name] for name in spec.inputs}
    if target is None:
        return arrays.blocks(inputs)
    blocks = arrays.blocks(inputs | {"y": target})
    return (block | {"y": targets_of(block["y"], spec, target.name)} for block in blocks)


def _from_class_folders(folder: Path, spec: Spec) -> Iterator[Examples]:
    classes = class_folders(folder)
    if not classes:
        raise UsageError(f"{folder} should hold a folder of images for each class.")
    labels = targets_of(np.array(list(classes), dtype=object), spec, str(folder))
    for label, files in zip(labels, classes.values(), strict=True):
        for block in _from_images(iter(files), spec):
            yield block | {"y": np.full(len(block["x"]), label)}


def _from_images(images: Iterator[Any], spec: Spec) -> Iterator[Examples]:
    shape = spec.model_copy(update={"image_size": None}).input_shape
    if (
        spec.kind != "image"
        or len(shape) != 3
        or shape[0] not in (1, 3)
        or spec.inputs["x"].dtype != "uint8"
    ):
        raise UsageError(
            "This run wasn't trained on 8-bit grey or colour images, so it takes no image files."
        )

    def decode(image: Any) -> Any:
        if isinstance(image, Image.Image):
            image.save(content := io.BytesIO(), "TIFF", exif=image.getexif())
            image = content.getvalue()
        opened = (
            open_image(image)
            if isinstance(image, bytes)
            else open_image(read_file(image), str(image))
        )
        array = to_array(opened, shape)
        return (array.transpose(1, 2, 0) if spec.channels_last else array).reshape(
            spec.inputs["x"].shape
        )

    while part := list(islice(images, _IMAGES_AT_A_TIME)):
        block = {"x": np.stack([decode(image) for image in part])}
        if isinstance(part[0], str | os.PathLike):
            names = [os.fsencode(path).decode(errors="replace") for path in part]
            block[f"{COPIED}file"] = np.array(names, dtype=object)
        yield block
