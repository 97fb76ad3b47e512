"""Tensors as uncompressed Arrow IPC files, which are verified and then memory-mapped.

A model that is sharded has one file for each shard (docs/reference/formats.md).
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NotRequired

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from swag_dist.core.posterior.shards import Place, Stored, StoredRows, is_sharded, local
from swag_dist.core.store.documents import (
    FileRecord,
    check_content,
    interpreting,
    locate,
    write_recorded,
)
from swag_dist.core.store.location import Location
from swag_dist.errors import FormatError

_BATCH = 1 << 22  # values a record batch, which bounds the host copy of a tensor on a GPU
_GROUP_BYTES = 1 << 20  # of the named tensors that share a record batch
_VALUE_TYPES = {torch.float32: pa.float32(), torch.float64: pa.float64()}
_TENSORS = pa.schema(
    [
        ("name", pa.string()),
        ("dtype", pa.string()),
        ("shape", pa.list_(pa.int64())),
        ("data", pa.large_binary()),
    ]
)
_ROWS = "#rows="  # ends the name of a shard, before the rows of the whole tensor


def dtype_name(dtype: torch.dtype) -> str:
    """The name under which a dtype is stored."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """The dtype that was stored under this name."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


def map_file(folder: Location, record: FileRecord) -> Any:
    """Return the file's verified content as a memory-mapped buffer."""
    file = locate(folder, record["path"])
    try:
        with file.local_copy() as path, pa.memory_map(str(path)) as mapped:
            content = mapped.read_buffer()
    except FileNotFoundError:
        raise FormatError(f"{file} is missing.") from None
    except OSError as error:
        raise FormatError(f"{file} can't be read: {error}") from None
    check_content(file, record["bytes"], record["crc32"], content)
    return content


def _view(buffer: Any, dtype: torch.dtype, size: int = -1) -> Tensor:
    if not size or not len(buffer):
        return torch.empty(0, dtype=dtype)
    with warnings.catch_warnings():  # torch has no read-only tensors; these are never written
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        flat = torch.from_numpy(np.frombuffer(buffer, np.uint8, size))
    return flat.view(dtype)


def _buffer(tensor: Tensor) -> Any:
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return pa.py_buffer(flat.view(torch.uint8).numpy() if len(flat) else b"")


def write_vector(folder: Location, path: str, values: Tensor, *, durable: bool) -> FileRecord:
    """Write `values` (n,) as a table with the one column `value`."""
    kind = _VALUE_TYPES[values.dtype]
    schema = pa.schema([pa.field("value", kind, nullable=False)])

    def produce(sink: Any) -> None:
        with pa.ipc.new_file(sink, schema) as writer:
            for part in values.split(_BATCH):
                array = pa.Array.from_buffers(kind, len(part), [None, _buffer(part)])
                writer.write_batch(pa.record_batch([array], schema=schema))

    return write_recorded(folder, path, produce, durable=durable)


def view_vector(file: Location, content: Any, dtype: torch.dtype, length: int) -> list[Tensor]:
    """Return read-only views of the values in a mapped file, one for each record batch."""
    with interpreting(file):
        column = pa.ipc.open_file(content).read_all().column("value")
        column.validate()
        if column.type != _VALUE_TYPES[dtype] or len(column) != length:
            raise ValueError(f"it should hold {length} values of {dtype}")
        return [_view(a.buffers()[1], dtype, len(a) * dtype.itemsize) for a in column.chunks]


def write_tensors(
    folder: Location, path: str, tensors: Mapping[str, Tensor], *, durable: bool = True
) -> FileRecord:
    """Write named tensors of any dtype, one to a row, as little-endian row-major bytes."""

    def produce(sink: Any) -> None:
        with pa.ipc.new_file(sink, _TENSORS) as writer:
            for group in _groups(tensors):
                writer.write_batch(_record_batch(group))

    return write_recorded(folder, path, produce, durable=durable)


def _groups(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Join runs of small tensors, as a record batch for each would take longer than writing them.

    Each tensor starts at a multiple of its item's size, so that it can be mapped.
    """
    group, size = dict[str, Tensor](), 0
    for name, tensor in tensors.items():
        if group and (size + tensor.nbytes > _GROUP_BYTES or size % tensor.itemsize):
            yield group
            group, size = {}, 0
        group[name], size = tensor, size + tensor.nbytes
    if group:
        yield group


def _record_batch(tensors: Mapping[str, Tensor]) -> Any:
    """Make a row for each tensor. It is built from buffers, as `pa.array` would copy them, and import pandas."""

    def offsets(lengths: Iterable[int], dtype: Any) -> Any:
        return pa.py_buffer(np.cumsum([0, *lengths], dtype=dtype))

    def column(kind: Any, cells: Sequence[Any]) -> Any:
        ends = offsets(map(len, cells), np.int32 if kind == pa.string() else np.int64)
        values = cells[0] if len(cells) == 1 else b"".join(cells)
        return pa.Array.from_buffers(kind, len(cells), [None, ends, pa.py_buffer(values)])

    shapes = [tensor.shape for tensor in tensors.values()]
    sizes = np.array([size for shape in shapes for size in shape], np.int64)
    columns = [
        column(pa.string(), [name.encode() for name in tensors]),
        column(pa.string(), [dtype_name(tensor.dtype).encode() for tensor in tensors.values()]),
        pa.Array.from_buffers(
            _TENSORS.field("shape").type,
            len(shapes),
            [None, offsets(map(len, shapes), np.int32)],
            children=[pa.Array.from_buffers(pa.int64(), len(sizes), [None, pa.py_buffer(sizes)])],
        ),
        column(pa.large_binary(), [_buffer(tensor) for tensor in tensors.values()]),
    ]
    return pa.record_batch(columns, schema=_TENSORS)


def read_tensors(folder: Location, record: FileRecord) -> dict[str, Tensor]:
    """Return read-only views of the named tensors in a file."""
    content = map_file(folder, record)
    tensors = {}
    with interpreting(folder / record["path"]):
        for batch in pa.ipc.open_file(content).read_all().to_batches():
            batch.validate(full=True)
            *described, data = batch.columns
            if data.type != pa.large_binary():
                raise ValueError("its data should be large_binary")
            _, ends, values = data.buffers()  # as taking a value from the column would copy it
            spans = pairwise(np.frombuffer(ends, np.int64, len(data) + 1).tolist())
            for name, dtype, shape, (start, stop) in zip(*described, spans, strict=True):
                flat = _view(values[start:stop] if values else b"", dtype_named(dtype.as_py()))
                if flat.numel() != torch.Size(shape.as_py()).numel():
                    raise ValueError(f"{name} doesn't have the size of its shape")
                tensors[name.as_py()] = flat.view(shape.as_py())
    return tensors


class TensorsRecord(FileRecord):
    """The first shard's file, which also has all that isn't sharded, and the other shards' files."""

    more: NotRequired[list["TensorsRecord"]]
    values: NotRequired[int]  # a checksum, by which a writer sees that they haven't changed


def local_part(tensors: Mapping[str, Tensor], place: Place) -> dict[str, Tensor]:
    """Return the part of these tensors that goes into this shard's file."""
    part = {}
    for name, tensor in tensors.items():
        if is_sharded(tensor):
            rows = local(tensor)
            part[f"{name}{_ROWS}{len(tensor)}"] = rows.reshape(len(rows), *tensor.shape[1:])
        elif place.shard == 0:
            part[name] = tensor
    return part


def join_records(shards: Iterable[tuple[int, TensorsRecord]]) -> list[TensorsRecord]:
    """Join (shard, file) pairs, in the order of the shards, into one record for each model."""
    records: list[TensorsRecord] = []
    for shard, record in shards:
        if shard == 0:
            records.append(record.copy())
        else:
            records[-1].setdefault("more", []).append(record)
    return records


def files_in(*records: TensorsRecord | None) -> list[TensorsRecord]:
    """List the files that these records name, with those of further shards."""
    return [file for record in records if record for file in (record, *record.get("more", ()))]


def read_parts(folder: Location, *records: TensorsRecord | None) -> dict[str, Stored]:
    """Return read-only views of stored tensors. The file of a later shard is opened and verified when its rows are
    read.
    """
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
