"""What some examples of a user's Dataset show: its fingerprint, whether it is random, and its cost."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from swag_dist.keys import tag
from swag_dist.training.data.batch import leaves
from swag_dist.training.data.seeded import SeededDataset

_EXAMPLES = 64
Summaries = dict[tuple[int, str], str]  # by example, and by the path within it


@dataclass(frozen=True)
class Survey:
    """What reading some evenly spaced examples three times has shown."""

    fingerprint: str  # of its length, and of all in those examples that can be repeated
    is_random: bool  # as with augmentation
    is_repeatable: bool  # False if it draws from a generator of its own
    seconds: float  # to read one example


def _summary(leaf: Any) -> str:
    """Floats are summed and rounded, as another CPU may round a resized image differently."""
    if isinstance(leaf, str | bytes | None):
        return repr(leaf)
    if isinstance(leaf, Tensor):
        leaf = leaf.to_dense()
        leaf = (leaf.double() if leaf.is_floating_point() else leaf).numpy(force=True)
    is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__")
    if not is_array and not isinstance(leaf, Number | list | tuple):
        return type(leaf).__name__
    values = np.asarray(leaf)
    if values.dtype.kind == "O":
        return str(values.shape)
    if values.dtype.kind != "f":
        return f"{values.shape} {zlib.crc32(values.tobytes())}"
    flat = np.nan_to_num(values.ravel().astype(np.float64), posinf=1, neginf=-1)
    weights = 1 + np.arange(len(flat)) * 0.6180339887 % 1  # so that the order counts
    return f"{values.shape} {flat.clip(min=0) @ weights:.4e} {flat.clip(max=0) @ weights:.4e}"


def summarised(value: Any) -> dict[str, str]:
    """Return a text for each array and plain value in an example or a batch, which is equal for equal ones."""
    return {path: _summary(leaf) for path, leaf in leaves(value)}


def _summaries(dataset: SeededDataset, rows: Sequence[int], seed: int) -> tuple[Summaries, float]:
    """Also return the seconds that reading an example took."""
    found, seconds = Summaries(), 0.0
    for start in range(0, len(rows), 8):  # a few at a time, as one may be a video
        started = time.perf_counter()
        examples = dataset.fetch(rows[start : start + 8], seed)
        seconds += time.perf_counter() - started
        for index, example in enumerate(examples, start):
            found |= {(index, path): text for path, text in summarised(example).items()}
    return found, seconds / len(rows)


def survey(dataset: SeededDataset) -> Survey:
    """Read a few of a Dataset's examples twice with one seed, and once with another."""
    rows = np.unique(np.linspace(0, len(dataset) - 1, _EXAMPLES).astype(int)).tolist()
    (first, _), (again, _), (other, seconds) = (
        _summaries(dataset, rows, seed) for seed in (0, 0, 1)
    )
    unrepeatable = {path for (_, path), _ in first.items() ^ again.items()}
    steady = sorted(item for item in first.items() if item[0][1] not in unrepeatable)
    return Survey(
        tag(len(dataset), steady), first != other or bool(unrepeatable), not unrepeatable, seconds
    )
