"""Opens a table, to be read a block of rows at a time."""

import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from swag_dist.automl.tables import cells
from swag_dist.automl.tables.cells import Cells, TableRows, name_columns
from swag_dist.automl.tables.csv_file import DelimitedTable
from swag_dist.automl.tables.workbook import Workbook
from swag_dist.errors import UsageError
from swag_dist.training.data.decoding import encoding_of, plain_lines

_PARQUET, _JSONL = (".parquet", ".pq"), (".jsonl", ".ndjson")
TYPED_SUFFIXES = (*_PARQUET, *_JSONL)
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".data", ".xlsx", *TYPED_SUFFIXES)
_BLOCK_CELLS = 400_000
_EXACT_BELOW = 1e15  # a float holds every digit of a whole number below this
_EXACT_IN_A_FLOAT, _INT64 = 2**53, 2**63


def _cells(values: Any) -> Cells:
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _cells(values.dictionary_decode())
    if pa.types.is_floating(kind):
        return values.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not (np.abs(numbers) >= _EXACT_BELOW).any():
            return numbers
        return np.array(
            [math.nan if value is None else value for value in values.to_pylist()], object
        )
    if pa.types.is_boolean(kind):
        values = pc.if_else(values, "True", "False")
    elif pa.types.is_list(kind):  # of labels
        values = pc.binary_join(values.cast(pa.list_(pa.string())), "|")
    elif pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_duration(kind):
        values = pa.array([None if value is None else str(value) for value in values.to_pylist()])
    return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))


class TypedTable:
    """A Parquet or JSON Lines file, whose columns have names and types of their own."""

    delimiter = ""

    def __init__(
        self, path: Path, wanted: Collection[str], encoding: str, decimal: str = "."
    ) -> None:
        self.path, self.encoding, self._decimal = path, encoding, decimal
        self._is_parquet = path.suffix.lower() in _PARQUET
        self.typed_decimal = None if self._is_parquet else decimal  # JSON can mix numbers and text
        try:
            self.schema = pq.read_schema(path) if self._is_parquet else schema_of(path, encoding)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None
        stored_names = [name for name in self.schema.names if not name.startswith("__index_level_")]
        self.names = name_columns(stored_names, wanted, path)

    def _damaged(self, error: Exception) -> UsageError:
        kind = "Parquet" if self._is_parquet else "JSON Lines"
        return UsageError(f"{self.path} is damaged, or isn't {kind}: {error}")

    def batches(self) -> Iterator[Any]:
        """Arrow record batches, with the values as the file has them."""
        try:
            if not self._is_parquet:
                yield from batches(self.path, self.encoding, self.schema, self._decimal)
                return
            with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                size = max(1, _BLOCK_CELLS // len(self.names))
                yield from file.iter_batches(size, columns=list(self.names.values()))
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def blocks(self) -> Iterator[TableRows]:
        first = 1
        for batch in self.batches():
            try:
                columns = {key: _cells(batch.column(name)) for key, name in self.names.items()}
            except pa.ArrowException as error:
                raise self._damaged(error) from None
            rows = range(first, first := first + len(batch))
            yield TableRows(f"{self.path}, row", rows, columns)


TableFile = DelimitedTable | TypedTable


def open_table(
    path: Path,
    wanted: Collection[str],
    encoding: str | None = None,
    *,
    learned_encoding: str | None = None,
    header: bool = True,
    decimal: str | None = None,
) -> TableFile:
    """Open a table of any format.

    `encoding_of` describes the two encodings. `decimal` is the decimal separator that it will be read with.
    """
    decimal = cells.checked_decimal(decimal) or "."
    if not path.is_file():
        raise UsageError(f"{path} should be a table, but isn't a file.")
    if path.suffix.lower() in _PARQUET:
        return TypedTable(path, wanted, "utf-8")
    if path.suffix.lower() == ".xlsx":
        return Workbook(path, wanted, decimal, header=header)
    encoding = encoding_of(path, encoding, learned_encoding)
    if path.suffix.lower() in _JSONL:
        return TypedTable(path, wanted, encoding, decimal)
    return DelimitedTable(path, wanted, encoding, header=header)


def _rows(path: Path, encoding: str) -> Iterator[list[dict[str, Any]]]:
    done = 0
    for lines in plain_lines(path, encoding):
        rows = []
        for number, line in enumerate(lines, done + 1):
            if not line.strip():
                continue
            try:
                rows.append(json.loads(line))
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{path}, line {number} isn't JSON: {error}.") from None
            if not isinstance(rows[-1], dict):
                raise UsageError(f'{path}, line {number} should be an object: {{"name": …}}.')
        done += len(lines)
        if rows:
            yield rows


def _text(value: Any, decimal: str = ".") -> str | None:
    if value is None:
        return None
    if isinstance(value, float):
        return json.dumps(value).replace(".", decimal)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # JSON can hold half an emoji


def _arrow_type(kinds: set[type], largest_integer: int) -> Any:
    """Whatever no other type holds exactly is kept as text, as a CSV file would have it."""
    if kinds == {int} and largest_integer < _INT64:
        return pa.int64()
    if kinds and kinds <= {int, float} and largest_integer <= _EXACT_IN_A_FLOAT:
        return pa.float64()
    if kinds == {list}:
        return pa.list_(pa.string())
    return pa.bool_() if kinds == {bool} else pa.string()


def schema_of(path: Path, encoding: str) -> Any:
    """Find the Arrow schema of a JSON Lines file, by reading all of it."""
    kinds: dict[str, set[type]] = {}
    largest: dict[str, int] = {}
    for rows in _rows(path, encoding):
        for row in rows:
            for key, value in row.items():
                kinds.setdefault(key, set()).add(type(value))
                if type(value) is int and abs(value) > largest.get(key, 0):
                    largest[key] = abs(value)
    if not kinds:
        raise UsageError(f"{path} is empty.")
    return pa.schema(
        {
            key: _arrow_type(types - {type(None)}, largest.get(key, 0))
            for key, types in kinds.items()
        }
    )


def batches(path: Path, encoding: str, schema: Any, decimal: str) -> Iterator[Any]:
    """Read a JSON Lines file as Arrow record batches."""
    for rows in _rows(path, encoding):
        columns = []
        for field in schema:
            values = [row.get(field.name) for row in rows]
            if pa.types.is_string(field.type):
                values = [_text(value, decimal) for value in values]
            elif pa.types.is_list(field.type):
                values = [labels and list(map(_text, labels)) for labels in values]
            columns.append(pa.array(values, field.type))
        yield pa.record_batch(columns, schema=schema)


def table_columns(path: Path, name: str, encoding: str | None) -> Iterator[dict[str, list[Any]]]:
    """A table's values by column, a block of rows at a time. It must have the column `name`."""
    table = open_table(path, [name], encoding)
    if isinstance(table, TypedTable):
        yield from (batch.to_pydict() for batch in table.batches())
    else:
        for block in table.blocks():
            yield {title: cells.texts(block[title]) for title in table.names.values()}
