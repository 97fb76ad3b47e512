"""Named tensors of a model that may be sharded: one Arrow file for each shard (docs/formats.md)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import NotRequired

import torch
from torch import Tensor

from swag_dist.errors import FormatError
from swag_dist.posterior.shards import Place, Stored, StoredRows, is_sharded, local
from swag_dist.store.arrow import read_tensors
from swag_dist.store.documents import FileRecord
from swag_dist.store.location import Location

_ROWS = "#rows="  # ends the name of a shard, before the rows of the whole tensor


class TensorsRecord(FileRecord):
    """The first shard's file, which also has all that isn't sharded, and the other shards' files."""

    more: NotRequired[list["TensorsRecord"]]
    values: NotRequired[int]  # a checksum, by which a writer sees that they haven't changed


def own_part(tensors: Mapping[str, Tensor], place: Place) -> dict[str, Tensor]:
    """What goes into the file of this shard."""
    part = {}
    for name, tensor in tensors.items():
        if is_sharded(tensor):
            rows = local(tensor)
            part[f"{name}{_ROWS}{len(tensor)}"] = rows.reshape(len(rows), *tensor.shape[1:])
        elif place.shard == 0:
            part[name] = tensor
    return part


def join_records(shards: Iterable[tuple[int, TensorsRecord]]) -> list[TensorsRecord]:
    """From (shard, file) in the order of the shards, to one record for each model."""
    records: list[TensorsRecord] = []
    for shard, record in shards:
        if shard == 0:
            records.append(record.copy())
        else:
            records[-1].setdefault("more", []).append(record)
    return records


def files_in(*records: TensorsRecord | None) -> list[TensorsRecord]:
    return [file for own in records if own for file in (own, *own.get("more", ()))]


def read_parts(folder: Location, *records: TensorsRecord | None) -> dict[str, Stored]:
    """Read-only views. The file of a later shard is opened and verified when its rows are read."""
    tensors: dict[str, Stored] = {}
    for record in filter(None, records):
        files = [cache(partial(read_tensors, folder, file)) for file in files_in(record)]
        for key, first in files[0]().items():
            name, marked, rows = key.partition(_ROWS)
            if marked:
                shape = torch.Size([int(rows), *first.shape[1:]])
                readers = [partial(_shard, folder, files, i, key) for i in range(len(files))]
                tensors[name] = StoredRows(shape, first.dtype, readers)
            else:
                tensors[name] = first
    return tensors


def _shard(
    folder: Location, files: Sequence[Callable[[], dict[str, Tensor]]], shard: int, key: str
) -> Tensor:
    name, _, total = key.partition(_ROWS)
    start, stop = Place(shard, len(files)).rows(int(total))
    rows = files[shard]().get(key)
    if rows is None or len(rows) != stop - start:
        raise FormatError(f"{folder} lacks the rows {start} to {stop} of {name}.")
    return rows
