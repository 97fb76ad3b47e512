"""Opens a table, to be read a block of rows at a time."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from swag_dist.data.tables.csv_file import ENCODINGS, TextTable
from swag_dist.data.tables.rows import Cells, TableRows, name_columns
from swag_dist.errors import UsageError

_PARQUET, JSONL_SUFFIXES = (".parquet", ".pq"), (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".data", *_PARQUET, *JSONL_SUFFIXES)
_BLOCK_CELLS, _JSON_BYTES = 400_000, 16 << 20


def _cells(values: Any) -> Cells:
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _cells(values.dictionary_decode())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if pa.types.is_boolean(kind):
        values = pc.if_else(values, "True", "False")
    elif pa.types.is_list(kind):  # of labels
        values = pc.binary_join(values.cast(pa.list_(pa.string())), "|")
    elif pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_duration(kind):
        values = pa.array([None if value is None else str(value) for value in values.to_pylist()])
    return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))


class TypedTable:
    """A Parquet or JSON Lines file, whose columns have names and types of their own."""

    delimiter, encoding = "", "utf-8"

    def __init__(self, path: Path, wanted: Collection[str]) -> None:
        self.path, self._is_parquet = path, path.suffix.lower() in _PARQUET
        try:
            header = (pq.read_schema(path) if self._is_parquet else self._json().schema).names
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None
        own = [name for name in header if not name.startswith("__index_level_")]
        self.names = name_columns(own, wanted, path)

    def _damaged(self, error: Exception) -> UsageError:
        kind = "Parquet" if self._is_parquet else "JSON Lines with one type for each key"
        return UsageError(f"{self.path} is damaged, or isn't {kind}: {error}")

    def _json(self) -> Any:
        return pyarrow.json.open_json(self.path, pyarrow.json.ReadOptions(block_size=_JSON_BYTES))

    def batches(self) -> Iterator[Any]:
        """Arrow record batches, with the values as the file has them."""
        try:
            yield from self._batches()
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _batches(self) -> Iterator[Any]:
        if not self._is_parquet:
            yield from self._json()
            return
        with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            size = max(1, _BLOCK_CELLS // len(self.names))
            yield from file.iter_batches(size, columns=list(self.names.values()))

    def blocks(self) -> Iterator[TableRows]:
        first = 1
        try:
            for batch in self._batches():
                columns = {key: _cells(batch.column(name)) for key, name in self.names.items()}
                rows = range(first, first := first + len(batch))
                yield TableRows(f"{self.path}, row", rows, columns)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None


Table = TextTable | TypedTable


def open_table(
    path: Path,
    wanted: Collection[str],
    encodings: Sequence[str] = ENCODINGS,
    *,
    header: bool = True,
) -> Table:
    if not path.is_file():
        raise UsageError(f"{path} should be a table, but isn't a file.")
    if path.suffix.lower() in (*_PARQUET, *JSONL_SUFFIXES):
        return TypedTable(path, wanted)
    return TextTable(path, wanted, encodings, header=header)
