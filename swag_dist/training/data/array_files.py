"""Reads NumPy arrays a few rows at a time: from an `.npz`, an `.npy`, a folder of those, or memory."""

import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError, listing
from swag_dist.gc_pause import gc_paused
from swag_dist.training.data.examples import LARGEST_VALUE, Examples, too_large

_READ_BYTES = 4 << 20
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
        @gc_paused()
        def header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
            if np.lib.format.read_magic(file) == (1, 0):
                return np.lib.format.read_array_header_1_0(file)
            return np.lib.format.read_array_header_2_0(file)

        with opener() as file:
            shape, fortran, dtype = header(file)
        if dtype.hasobject:
            raise UsageError(f"{name} holds Python objects, which need pickle and are never read.")
        if fortran:  # its rows are spread over the whole file
            with opener() as file, gc_paused():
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


def holds_arrays(path: Path) -> bool:
    """Whether a file or folder holds NumPy arrays."""
    return any(path.glob("[!.]*.npy")) if path.is_dir() else path.suffix.lower() in (".npz", ".npy")


def open_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays in an `.npz`, a folder or an `.npy` (which is taken for `x`), by name."""
    try:
        if path.suffix.lower() == ".npz":
            archive = zipfile.ZipFile(path)
            return {
                entry.removesuffix(".npy"): StoredArray.stored(
                    f"{entry} in {path}", partial(archive.open, entry)
                )
                for entry in archive.namelist()
            }
        files = (
            {f.stem: f for f in sorted(path.glob("[!.]*.npy"))} if path.is_dir() else {"x": path}
        )
        return {name: StoredArray.stored(str(f), partial(FileIO, f)) for name, f in files.items()}
    except UsageError:
        raise
    except _READ_ERRORS as error:
        raise UsageError(f"{path} can't be read as NumPy arrays: {error}.") from None


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Native byte order, and integers other than bytes as int64, which embeddings take."""
    return (
        np.dtype(np.int64) if dtype.kind in "iu" and dtype != np.uint8 else dtype.newbyteorder("=")
    )


def array_blocks(arrays: Mapping[str, StoredArray]) -> Iterator[Examples]:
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
