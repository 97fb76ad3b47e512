"""What indexing learns from one shard. This is the part that workers do, and it decodes no image."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np
from pydantic import BaseModel

from swag_dist.data.copies import example_keys, repeat_by_chance
from swag_dist.data.images import image_size
from swag_dist.data.index import Label, SampleFields, Spec
from swag_dist.data.samples import check_whole, parse_shard
from swag_dist.data.shards import fetch
from swag_dist.data.sources.arrays import StoredArray, input_spec
from swag_dist.data.sources.image_folder import image_spec
from swag_dist.errors import FormatError, UsageError
from swag_dist.keys import tag
from swag_dist.store.documents import Format
from swag_dist.store.location import Location

T = TypeVar("T")
U = TypeVar("U")

_FORMAT = Format("shard-survey", 2)
_THREADS = 4  # each holds a shard in memory


class Spread(Protocol):
    """Like `map`, but the calls may run side by side, and on other machines."""

    def __call__(self, function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]: ...


def in_threads(function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """The `Spread` of a job on one machine."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


class Survey(BaseModel):
    """One shard's size and checksum, the form of its inputs, and each example's label and key."""

    size: int
    checksum: int
    spec: Spec
    labels: list[Label]
    keys: list[int]  # equal for copies
    repeats_by_chance: bool


def survey_shard(file: Location, *, fields: SampleFields, kept_in: Location) -> Survey:
    """The result is kept, so neither an interruption nor another split reads the shard again."""
    note = (
        kept_in
        / f"{tag(_FORMAT.version, str(file), file.version(), fields.label, fields.input)}.json"
    )
    try:
        return Survey.model_validate(_FORMAT.read(note))
    except FormatError:
        survey = _survey(file, fields)
    _FORMAT.write(note, survey.model_dump(), durable=False)
    return survey


def _survey(file: Location, fields: SampleFields) -> Survey:
    check_whole(file, content := fetch(file))
    examples, keys = parse_shard(file, content, fields)
    if not keys:
        raise UsageError(f"{file} is packed data: name its folder, which must have its index.json.")
    x, labels, spec = examples["x"], examples["y"], _describe(file, examples["x"], keys)
    return Survey(
        size=len(content),
        checksum=zlib.crc32(content),
        spec=spec,
        labels=labels.tolist(),
        keys=example_keys(examples, spec).tolist(),
        repeats_by_chance=spec.kind == "features" and repeat_by_chance(x, labels.astype(str)),
    )


def _describe(file: Location, x: Any, keys: Sequence[str]) -> Spec:
    if x.dtype == object:
        return image_spec(set(map(image_size, x)), [])
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        key = keys[np.argwhere(~np.isfinite(x))[0, 0]]
        raise UsageError(f"{key}.npy in {file} has a missing or infinite value.")
    return Spec(**input_spec({"x": StoredArray.of(str(file), x)}), classes=[])
