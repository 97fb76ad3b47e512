"""NumPy arrays: an `.npz` file, or a folder of `.npy` files, with the target named `y`."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.copies import example_keys, repeat_by_chance
from swag_dist.data.index import Examples, Field, Keys, Spec, count, rebatch, select
from swag_dist.data.labels import ignored_label
from swag_dist.data.packing import Source, Stream
from swag_dist.data.source_options import SourceOptions
from swag_dist.data.statistics import LARGEST_VALUE, too_large
from swag_dist.errors import UsageError, listing

MAX_CLASSES = 100_000
_READ_BYTES, _SAMPLE_BYTES = 4 << 20, 8 << 20
_SPLIT_NAMES = {"train": "train", "val": "validation", "validation": "validation", "test": "test"}
_READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile)


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, read a few rows at a time."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows: Callable[[int], Iterator[NDArray[Any]]]

    @classmethod
    def of(cls, name: str, values: NDArray[Any]) -> "StoredArray":
        def rows(size: int) -> Iterator[NDArray[Any]]:
            return (values[at : at + size] for at in range(0, len(values), size))

        return cls(name, values.shape, values.dtype, rows)

    @classmethod
    def stored(cls, name: str, opener: Callable[[], IO[bytes]]) -> "StoredArray":
        def header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
            if np.lib.format.read_magic(file) == (1, 0):
                return np.lib.format.read_array_header_1_0(file)
            return np.lib.format.read_array_header_2_0(file)

        with opener() as file:
            shape, fortran, dtype = header(file)
        if dtype.hasobject:
            raise UsageError(f"{name} holds Python objects, which need pickle and are never read.")
        if fortran:  # its rows are spread over the whole file
            with opener() as file:
                return cls.of(name, np.lib.format.read_array(file, allow_pickle=False))

        def rows(size: int) -> Iterator[NDArray[Any]]:
            try:
                with opener() as file:
                    header(file)
                    for at in range(0, shape[0], size):
                        part = (min(size, shape[0] - at), *shape[1:])
                        content = file.read(math.prod(part) * dtype.itemsize)
                        yield np.frombuffer(content, dtype).reshape(part)
            except _READ_ERRORS as error:
                raise UsageError(f"{name} is cut or damaged: {error}.") from None

        return cls(name, shape, dtype, rows)


def open_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays in an `.npz`, a folder or an `.npy` (which is taken for `x`), by name."""
    try:
        if path.suffix.lower() == ".npz":
            archive = zipfile.ZipFile(path)
            return {
                entry.removesuffix(".npy"): StoredArray.stored(
                    f"{entry} in {path}",
                    lambda entry=entry: archive.open(entry),  # type: ignore[misc]
                )
                for entry in archive.namelist()
            }
        files = (
            {f.stem: f for f in sorted(path.glob("[!.]*.npy"))} if path.is_dir() else {"x": path}
        )
        return {
            name: StoredArray.stored(str(file), lambda file=file: file.open("rb"))  # type: ignore[misc]
            for name, file in files.items()
        }
    except UsageError:
        raise
    except _READ_ERRORS as error:
        raise UsageError(f"{path} can't be read as NumPy arrays: {error}.") from None


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Native byte order, and integers other than bytes as int64, which embeddings take."""
    return (
        np.dtype(np.int64) if dtype.kind in "iu" and dtype != np.uint8 else dtype.newbyteorder("=")
    )


def blocks(arrays: Mapping[str, StoredArray]) -> Iterator[Examples]:
    """Read the arrays side by side, naming the first value that is missing."""
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) > 1 or lengths & {(), (0,)}:
        shapes = listing(f"{array.name} {array.shape}" for array in arrays.values())
        raise UsageError(f"The arrays need the same number of rows, and at least one: {shapes}.")
    row_bytes = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in arrays.values())
    size = max(1, _READ_BYTES // max(1, row_bytes))
    for index, parts in enumerate(zip(*(a.rows(size) for a in arrays.values()), strict=True)):
        for array, part in zip(arrays.values(), parts, strict=True):
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                row = index * size + np.argwhere(~np.isfinite(part))[0, 0]
                raise UsageError(f"{array.name} has a missing or infinite value in row {row}.")
            if part.dtype.kind == "f" and part.itemsize > 4 and np.abs(part).max() > LARGEST_VALUE:
                place = tuple(np.argwhere(np.abs(part) > LARGEST_VALUE)[0])
                row = index * size + place[0]
                raise UsageError(f"{array.name}, row {row}: {too_large(part[place])}")
        yield {n: p.astype(stored_dtype(p.dtype)) for n, p in zip(arrays, parts, strict=True)}


def input_spec(inputs: Mapping[str, StoredArray], *, as_is: bool = False) -> dict[str, Any]:
    """The parts of a Spec that describe these inputs."""
    for name, array in inputs.items():
        if array.dtype.kind not in "biuf" or not re.fullmatch(r"\w+", name):
            raise UsageError(f"{array.name} must hold numbers, under a name of letters and digits.")
    fields = {
        name: Field(dtype=stored_dtype(array.dtype).name, shape=list(array.shape[1:]))
        for name, array in inputs.items()
    }
    if as_is or list(fields) != ["x"]:
        return {"kind": "fields", "inputs": fields}
    shape = fields["x"].shape
    if not shape:
        raise UsageError(
            f"{inputs['x'].name} has one dimension. Reshape it to (examples, features)."
        )
    last = len(shape) == 3 and shape[-1] <= 4 < shape[0]
    return {
        "kind": "features" if len(shape) == 1 else "image",
        "inputs": fields,
        "channels_last": last,
    }


def _named(arrays: Mapping[str, StoredArray], target: str, path: Path) -> dict[str, StoredArray]:
    """Call the target `y`, and an input named `X` `x`."""
    found = [name for name in arrays if name.casefold() == target.casefold()]
    if len(found) != 1 or len(arrays) < 2:
        raise UsageError(
            f"{path} needs a target array {target!r} (see --target) and at least one input, "
            f"but holds {listing(arrays) or 'no arrays'}. Use np.savez(file, x=…, y=…)."
        )
    inputs = {"x" if name == "X" else name: a for name, a in arrays.items() if name != found[0]}
    return inputs | {"y": arrays[found[0]]}


def read_arrays(path: Path, test: Path | None, options: SourceOptions) -> Source:
    """Names such as `x_train` and `y_test` give splits."""
    if len(options.target) > 1:
        raise UsageError("Arrays have one --target. For several numbers, give it the shape (n, k).")
    target = options.target[0] if options.target else "y"
    splits: dict[str, dict[str, StoredArray]] = {"train": {}}
    for name, array in open_arrays(path).items():
        field, _, suffix = name.rpartition("_")
        split = _SPLIT_NAMES.get(suffix.lower()) if field else None
        splits.setdefault(split or "train", {})[field if split else name] = array
    named = {n: _named(arrays, target, path) for n, arrays in splits.items()}
    if test is not None:
        named["test"] = _named(open_arrays(test), target, test)
    source = partial(
        array_source,
        named,
        options.task,
        as_is=options.as_is,
        log_target=options.log_target,
        ignore=options.ignore,
    )
    return _with_copies(source(), source())


def _with_copies(source: Source, again: Source) -> Source:
    """`again` is the same source, whose streams are used up here."""
    spec, copies = source.spec, dict[str, Keys]()
    for name, stream in again.streams.items():
        parts: list[Keys] = []
        for block in rebatch(stream.blocks, max(1, _SAMPLE_BYTES // spec.example_bytes)):
            is_first = not copies and not parts and spec.kind == "features"
            if is_first and repeat_by_chance(block["x"], block["y"]):
                return replace(source, spec=spec.model_copy(update={"repeats_by_chance": True}))
            parts.append(example_keys(block, spec))
        copies[name] = np.concatenate(parts)
    return replace(source, copies=copies)


def array_source(
    splits: Mapping[str, Mapping[str, StoredArray]],
    task: str | None = None,
    names: list[str] | None = None,
    *,
    as_is: bool = False,
    log_target: bool = False,
    ignore: int | None = None,
) -> Source:
    """A target of floats makes a regression; one of integers or text, classes."""
    described = {
        split: input_spec(
            {name: array for name, array in arrays.items() if name != "y"}, as_is=as_is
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
        total, unlabelled = arrays["y"].shape[0], _occurrences(arrays["y"], ignore)
        sizes[split] = total - unlabelled
        if unlabelled:
            warnings.append(
                f"{unlabelled:,} of the {total:,} {split} examples have the label {ignore}, which "
                "stands for none, and are left out."
            )

    def stream(arrays: Mapping[str, StoredArray]) -> Iterator[Examples]:
        for block in blocks(arrays):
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

    marks = list(map(str, range(shape[0]))) if task == "multilabel" else None
    if values is not None:
        names = names or values.astype(str).tolist()
    return Source(
        Spec(
            **described["train"],
            classes=names,
            labels=marks,
            target_shape=shape,
            log_target=log_target,
        ),
        {
            name: Stream(sizes[name], stream(arrays))
            for name, arrays in splits.items()
            if sizes[name] or name == "train"
        },
        warnings=warnings,
    )


def _occurrences(target: StoredArray, value: int | None) -> int:
    if value is None:
        return 0
    return sum(int((block["y"] == value).sum()) for block in blocks({"y": target}))


def _distinct(targets: list[StoredArray]) -> NDArray[Any]:
    values = None
    for target in targets:
        for block in blocks({"y": target}):
            values = np.unique(block["y"]) if values is None else np.union1d(values, block["y"])
            if len(values) > MAX_CLASSES:
                raise UsageError(
                    f"{target.name} has over {MAX_CLASSES:,} classes. Is it --task regression?"
                )
    assert values is not None
    return values
