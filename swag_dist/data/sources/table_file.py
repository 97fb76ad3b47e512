"""Reads a CSV, TSV or Parquet file as people save it, a block of rows at a time."""

import codecs
import csv
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from swag_dist.errors import UsageError, listing, suggest

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
PARQUET_SUFFIXES = (".parquet", ".pq")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_BLOCK_CELLS = 200_000


@lru_cache(maxsize=4096)  # a request of one row would spend much of its time here
def fold(text: str) -> str:
    """Names and categories are the same whatever their case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class TableRows:
    """Columns by folded name: each a list of stripped text, or an Arrow or NumPy array."""

    origin: str  # such as "data.csv, line"
    positions: Sequence[int]
    columns: dict[str, Any]

    def where(self, row: int) -> str:
        return f"{self.origin} {self.positions[row]}"


def name_columns(header: Sequence[str], wanted: Collection[str], origin: object) -> dict[str, str]:
    """Map folded names to those in the header, which must have the wanted ones."""
    names: dict[str, str] = {}
    for name in filter(None, header):
        if fold(name) in names:
            raise UsageError(f"{origin} has two columns named {name!r}.")
        names[fold(name)] = name
    if missing := [name for name in wanted if fold(name) not in names]:
        raise UsageError(
            f"{origin} has no column {listing(map(repr, missing))}.{suggest(missing[0], names.values())} "
            f"Its header has: {listing(names.values(), 20)}."
        )
    return names


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
        if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        if start == b"PK\x03\x04" or b"\0" in start + file.read(4096):
            raise UsageError(f"{path} isn't a text table. Save it as CSV in UTF-8.")
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while content := file.read(1 << 20):
                decoder.decode(content)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "cp1252"  # what Excel on Windows writes
    return "utf-8-sig"


class TextTable:
    """The delimiter and the header are those that best show the `wanted` column names."""

    def __init__(self, path: Path, wanted: Collection[str]) -> None:
        self.path, self._encoding = path, _encoding(path)
        keys = set(map(fold, wanted))
        candidates = [
            (len(keys & set(map(fold, cells))), sum(map(bool, cells)), -line, delimiter, cells)
            for delimiter in _DELIMITERS
            for line, cells in islice(self._rows(delimiter, strict=False), _HEADER_WITHIN)
        ]
        if not candidates:
            raise UsageError(f"{path} is empty.")
        _, _, line, self.delimiter, self._header = max(candidates, key=lambda c: c[:3])
        self._header_line = -line
        self.names = name_columns(self._header, wanted, path)

    def _rows(self, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
        with self.path.open(encoding=self._encoding, newline="") as file:
            start = 1
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            try:
                for row in reader:
                    if strict and reader.line_num > start:
                        self._check_quotes(row, start)
                    if any(cells := [cell.strip() for cell in row]):
                        yield reader.line_num, cells
                    start = reader.line_num + 1
            except UnicodeError:
                raise UsageError(
                    f"{self.path} is in an unknown encoding. Save it as UTF-8."
                ) from None
            except csv.Error as error:
                if strict:
                    raise UsageError(
                        f"{self.path}, line {start}: {error}. Is a quote left open?"
                    ) from None

    def _check_quotes(self, row: list[str], line: int) -> None:
        """A cell may hold line breaks, but one that holds whole rows comes from a stray quote."""
        inner = (text for cell in row for text in cell.splitlines()[1:])
        if any(text.count(self.delimiter) >= max(1, len(self._header) - 1) for text in inner):
            raise UsageError(
                f"{self.path}, line {line}: a quote is left open, and swallows the rows after it."
            )

    def blocks(self) -> Iterator[TableRows]:
        header = self._header
        used = [index for index, name in enumerate(header) if name]
        # A first column without a name is the row numbers that pandas and R write.
        unnamed = [index for index, name in enumerate(header) if not name and index]
        rows = (
            row for row in self._rows(self.delimiter, strict=True) if row[0] > self._header_line
        )
        rows = (row for row in rows if row[1] != header)  # as in files joined end to end
        while part := list(islice(rows, max(1, _BLOCK_CELLS // len(header)))):
            for line, cells in part:
                beyond = any(cells[len(header) :]) or any(
                    cells[i] for i in unnamed if i < len(cells)
                )
                if beyond or len(cells) <= used[-1]:
                    raise UsageError(
                        f"{self.path}, line {line} doesn't match the {len(used)} columns named in line "
                        f"{self._header_line}: {self.delimiter.join(cells)[:80]!r}."
                    )
            columns = {fold(header[index]): [cells[index] for _, cells in part] for index in used}
            yield TableRows(f"{self.path}, line", [line for line, _ in part], columns)


class ParquetTable:
    """A Parquet file, read in blocks of rows like a CSV table."""

    delimiter = ""

    def __init__(self, path: Path, wanted: Collection[str]) -> None:
        self.path = path
        try:
            header = pq.read_schema(path).names
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{path} is damaged, or isn't Parquet: {error}") from None
        self.names = name_columns(
            [n for n in header if not n.startswith("__index_level_")], wanted, path
        )

    def blocks(self) -> Iterator[TableRows]:
        first, size = 1, max(1, _BLOCK_CELLS // len(self.names))
        try:
            with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(size, columns=list(self.names.values())):
                    columns = {key: batch.column(name) for key, name in self.names.items()}
                    yield TableRows(
                        f"{self.path}, row", range(first, first := first + len(batch)), columns
                    )
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{self.path} is damaged: {error}") from None


Table = TextTable | ParquetTable


def open_table(path: Path, wanted: Collection[str]) -> Table:
    if not path.is_file():
        raise UsageError(f"{path} should be a table, but isn't a file.")
    return (ParquetTable if path.suffix.lower() in PARQUET_SUFFIXES else TextTable)(path, wanted)
