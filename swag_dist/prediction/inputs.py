"""Whatever a user has, as blocks of stored examples with the columns that identify them."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from swag_dist.data.copies import example_keys, keys_of
from swag_dist.data.images import WHOLE, open_image, to_array
from swag_dist.data.index import INDEX, Dataset, Examples, Spec
from swag_dist.data.shards import read_shard
from swag_dist.data.sources import arrays, masks
from swag_dist.data.sources.choose import kind_of
from swag_dist.data.sources.corpus import token_blocks
from swag_dist.data.sources.image_folder import as_stored, class_folders, image_files, read_file
from swag_dist.errors import UsageError, listing
from swag_dist.prediction import tables
from swag_dist.prediction.labels import target_array, targets_of
from swag_dist.prediction.language import read_texts
from swag_dist.prediction.options import COPIED, GROUP, KEY, NEW, InputOptions
from swag_dist.store.location import Location

_IMAGES_AT_A_TIME = 256


def read_inputs(inputs: Any, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    if options.keep and not spec.input_names:
        raise UsageError("--keep copies a table's columns, but this run wasn't trained on a table.")
    if isinstance(inputs, str | os.PathLike):
        return _from_path(Location.of(inputs), spec, options)
    if spec.is_language:
        return read_texts(inputs, spec, options)
    inputs = _from_tensor(inputs)
    if isinstance(inputs, torch.utils.data.DataLoader):
        raise UsageError("predict takes a batch of inputs of any size, not a DataLoader.")
    if spec.input_names:
        return tables.from_memory(inputs, spec, options)
    if isinstance(inputs, bytes | Image.Image):
        inputs = [inputs]
    if (
        isinstance(inputs, list | tuple)
        and inputs
        and isinstance(inputs[0], str | os.PathLike | bytes | Image.Image)
    ):
        return _from_images(iter(inputs), spec)
    named = inputs if isinstance(inputs, Mapping) else {"x": inputs}
    return _from_arrays(
        {n: arrays.StoredArray.of(n, np.asarray(_from_tensor(v))) for n, v in named.items()}, spec
    )


def _from_tensor(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _from_path(location: Location, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    if location.size() is None and (location / INDEX).exists():
        return _from_packed(location, spec, options)
    if not location.is_local:
        raise UsageError(
            f"{location} isn't packed data, which is all that is read from an object store."
        )
    path = Path(location.base)
    if spec.is_language and options.labelled:
        return iter(token_blocks(path, spec, options.encoding).blocks)
    if spec.is_language:
        return read_texts(path, spec, options)
    kind = kind_of(path)
    if kind == "table" and spec.input_names:
        return tables.from_file(path, spec, options)
    if kind == "arrays" and not spec.input_names:
        given = arrays.open_arrays(path)
        return _from_arrays(
            given, spec, target_array(given, spec, path) if options.labelled else None
        )
    if kind == "images" and spec.has_masks and options.labelled:
        pairs = masks.find_pairs(path)
        return (masks.read_pair(pair, spec) for own in pairs.values() for pair in own)
    if kind == "images" and spec.kind == "image" and options.labelled:
        return _from_class_folders(path, spec)
    if kind == "images" and spec.kind == "image":
        return _from_images(image_files(path) if path.is_dir() else iter([path]), spec)
    takes = (
        "a table" if spec.input_names else "images or arrays" if spec.kind == "image" else "arrays"
    )
    raise UsageError(
        f"This run takes {takes}, or packed data with an index, but {path} is neither."
    )


def _from_packed(folder: Location, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    dataset = Dataset.open(folder)
    theirs, split = dataset.spec, options.split
    if split not in dataset.splits:
        raise UsageError(f"{folder} has no split {split!r}, only {listing(dataset.splits)}.")
    if not (spec.encoded and theirs.encoded) and (theirs.inputs, theirs.columns, theirs.text) != (
        spec.inputs,
        spec.columns,
        spec.text,
    ):
        raise UsageError(
            f"{folder} was packed with other inputs, columns or categories than this run's data. "
            "Give the raw file instead."
        )
    shards, done = dataset.splits[split], 0
    for record in shards.records:
        examples = read_shard(shards, record, theirs)
        if spec.table and spec.columns:  # a new category was packed without a code
            examples[NEW] = (examples["x"] < 0) & [bool(own.categories) for own in spec.columns]
        if options.labelled and spec.encoded:
            examples[KEY] = example_keys(examples, spec)
        if options.labelled and shards.groups is not None:
            examples[GROUP] = shards.groups[done : (done := done + record["examples"])]
        y = examples.pop("y")
        target = np.array(theirs.classes, dtype=object)[y] if theirs.classes and y.ndim == 1 else y
        if (options.labelled or spec.is_language) and y.ndim > 1:
            if (theirs.classes, theirs.labels, theirs.target_shape) != (
                spec.classes,
                spec.labels,
                spec.target_shape,
            ):
                raise UsageError(f"{folder} was packed with other targets than this run's data.")
            examples["y"] = y
        elif options.labelled:
            examples["y"] = targets_of(target, spec, str(folder))
        yield examples | ({f"{COPIED}target": target} if y.ndim == 1 else {})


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
        paths = iter(files)
        for block in _from_images(iter(files), spec):
            if spec.encoded:
                block[KEY] = keys_of(map(as_stored, islice(paths, len(block["x"]))))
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
        if isinstance(image, bytes | Image.Image):
            opened = open_image(image, levels=spec.levels)
        else:
            opened = open_image(read_file(image), str(image), spec.levels)
        array = to_array(opened, shape, WHOLE if spec.has_masks else None, spec.center_crop)
        return (array.transpose(1, 2, 0) if spec.channels_last else array).reshape(
            spec.inputs["x"].shape
        )

    while part := list(islice(images, _IMAGES_AT_A_TIME)):
        block = {"x": np.stack([decode(image) for image in part])}
        if all(isinstance(image, str | os.PathLike) for image in part):
            names = [os.fsencode(path).decode(errors="replace") for path in part]
            block[f"{COPIED}file"] = np.array(names, dtype=object)
        yield block
