"""Reads CSV and TSV with pyarrow. The first lines say which delimiter and which header it has."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from swag_dist.automl.tables.cells import TableRows, name_columns
from swag_dist.errors import UsageError
from swag_dist.training.data.labels import column_key

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_BLOCK_BYTES = 4 << 20
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")

_Row = tuple[int, list[str]]  # the line on which it ends, and its cells


class DelimitedTable:
    """A CSV or TSV file. Its delimiter and its header are those that best show the `wanted` column names.

    Args:
        encoding: from `encoding_of`.
        header: whether it has one. If not, its columns are named 1, 2, 3 and so on.
        content: the file to read, if `path` only names the table.

    Attributes:
        keeps_empty_rows: whether a row of empty cells counts as a row. A blank line only does in a
            table of one column.
        typed_mark: see `decimal_separator`.
    """

    keeps_empty_rows: bool = False
    typed_decimal: str | None = None

    def __init__(
        self,
        path: Path,
        wanted: Collection[str],
        encoding: str,
        *,
        header: bool,
        content: Path | None = None,
    ) -> None:
        self.path, self.encoding, self._content = path, encoding, content or path
        try:
            with self._content.open(encoding=encoding, newline="") as file:
                start = file.read(1 << 20).removeprefix("\ufeff")
        except UnicodeError:
            raise self._undecodable() from None
        if "\0" in start:
            raise UsageError(f"{path} isn't a text table. Save it as CSV in UTF-8.")
        tried = {delimiter: _first_rows(start, delimiter) for delimiter in _DELIMITERS}
        if not any(tried.values()):
            raise UsageError(f"{path} is empty.")
        if header:
            self._find_header(tried, wanted)
        else:
            self.delimiter = max(
                tried, key=lambda candidate: _usual_width(tried[candidate], filled=True)
            )
            width = _usual_width(tried[self.delimiter], filled=True)
            self._header, self._header_line = [str(n + 1) for n in range(width)], 0
        self.names = name_columns(self._header, wanted, path)
        below = [row for row in tried[self.delimiter] if row[0] > self._header_line]
        self._used = [index for index, name in enumerate(self._header) if name]
        self._width = max(_usual_width(below, filled=False), self._used[-1] + 1)

    def _undecodable(self) -> UsageError:
        return UsageError(
            f"{self.path} isn't text in {self.encoding}. Save it as CSV in UTF-8, or name its "
            "--encoding."
        )

    def _find_header(self, tried: dict[str, list[_Row]], wanted: Collection[str]) -> None:
        keys = set(map(column_key, wanted))
        candidates = [
            (
                len(keys & set(map(column_key, cells))),
                sum(map(bool, cells)),
                -line,
                delimiter,
                cells,
            )
            for delimiter, rows in tried.items()
            for line, cells in rows
        ]
        found, _, line, self.delimiter, self._header = max(candidates, key=lambda c: c[:3])
        self._header_line = -line
        if _is_data(
            self._header, self._header_line, tried[self.delimiter], keys if found else None
        ):
            raise UsageError(
                f"{self.path} seems to have no header, as line {self._header_line} looks like data: "
                f"{self.delimiter.join(self._header)[:60]!r}. With --no-header, its columns are "
                "named 1, 2, 3 and so on."
            )

    def blocks(self) -> Iterator[TableRows]:
        extra_lines = 0  # from line breaks inside cells
        try:
            for records, columns in self._records():
                breaks = self._line_breaks(records + extra_lines, columns)
                lines = records + extra_lines + np.cumsum(breaks)
                extra_lines += int(breaks.sum())
                if len(block := self._tidied(lines, list(map(_stripped, columns)))):
                    yield block
        except UnicodeError:
            raise self._undecodable() from None
        except pa.ArrowInvalid as error:
            if "UTF8" in str(error):
                raise self._undecodable() from None
            raise UsageError(
                f"{self.path} can't be read ({error}). Is a quote left open?"
            ) from None

    def _records(self) -> Iterator[tuple[Any, list[Any]]]:
        """Yield blocks of record numbers and columns. Rows of another width are padded or cut."""
        odd: dict[int, str] = {}

        def set_aside(row: Any) -> str:
            odd[row.number] = row.text
            return "skip"

        names = [str(index) for index in range(self._width)]
        with self._content.open(encoding=self.encoding, newline="") as file:
            if not any(islice(file, self._header_line, None)):
                return
        reader = pyarrow.csv.open_csv(
            self._content,
            pyarrow.csv.ReadOptions(
                use_threads=False,  # or odd rows wouldn't know their numbers
                block_size=_BLOCK_BYTES,
                skip_rows=self._header_line,
                column_names=names,
                encoding=self.encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=self.keeps_empty_rows and self._width > 1,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        first = self._header_line + 1
        for batch in reader:
            numbers = np.arange(first, first + len(batch) + len(odd))
            numbers = numbers[~np.isin(numbers, list(odd))][: len(batch)]
            first = int(numbers[-1]) + 1 if len(numbers) else first
            among = {number: odd.pop(number) for number in list(odd) if number < first}
            yield self._merged(numbers, batch.columns, among)
        if odd:
            yield self._merged(np.empty(0, int), [pa.array([], pa.string())] * self._width, odd)

    def _merged(
        self, numbers: Any, columns: list[Any], odd: dict[int, str]
    ) -> tuple[Any, list[Any]]:
        if not odd:
            return numbers, columns
        rows = []
        for number, text in odd.items():
            ((_, cells),) = _first_rows(text, self.delimiter)[:1] or [(0, [])]
            if any(holds_rows(cell, self.delimiter, len(self._header)) for cell in cells):
                raise self._open_quote(number)
            if any(cells[self._width :]) or (any(cells) and len(cells) <= self._used[-1]):
                raise self._mismatch(number, cells)
            rows.append((cells + [""] * self._width)[: self._width])
        numbers = np.append(numbers, list(odd))
        order = np.argsort(numbers)
        pairs = zip(columns, zip(*rows, strict=True), strict=True)
        merged = [pa.concat_arrays([old, pa.array(new, pa.string())]) for old, new in pairs]
        return numbers[order], [column.take(order) for column in merged]

    def _line_breaks(self, lines: Any, columns: list[Any]) -> Any:
        breaks = np.zeros(len(lines), int)
        for index, column in enumerate(columns):
            if len(column) and b"\n" in column.buffers()[2].to_pybytes():
                row = swallowing_row(columns, index, self.delimiter, len(self._header))
                if row is not None:
                    raise self._open_quote(lines[row] + breaks[:row].sum())
                breaks += pc.count_substring(column, "\n").to_numpy()
        return breaks

    def _open_quote(self, line: int) -> UsageError:
        return UsageError(
            f"{self.path}, line {line}: a quote is left open, and swallows the rows after it. If it "
            'is part of the text, write it twice, and put the whole cell in quotes: """Come in."'
        )

    def _mismatch(self, line: int, cells: Sequence[str]) -> UsageError:
        named = f"named in line {self._header_line}" if self._header_line else "of the other lines"
        return UsageError(
            f"{self.path}, line {line} doesn't match the {len(self._used)} columns {named}: "
            f"{self.delimiter.join(cells)[:80]!r}."
        )

    def _tidied(self, lines: Any, columns: list[Any]) -> TableRows:
        """Without empty rows, or headers in the middle as in files joined end to end."""
        filled = [pc.binary_length(column).to_numpy() > 0 for column in columns]
        for index in set(range(1, self._width)) - set(self._used):  # pandas leaves column 0 unnamed
            for row in np.flatnonzero(filled[index])[:1].tolist():
                raise self._mismatch(lines[row], [column[row].as_py() for column in columns])
        is_header = np.ones(len(lines), bool)
        for index in self._used:
            if is_header.any():
                is_header &= np.asarray(pc.equal(columns[index], self._header[index]))
        named = dict(zip(self.names, (columns[index] for index in self._used), strict=True))
        block = TableRows(f"{self.path}, line", lines, named)
        is_row = np.logical_or.reduce(filled) | self.keeps_empty_rows
        return block.select(is_row & ~(is_header & bool(self._header_line)))


def _first_rows(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((reader.line_num, cells))
            if len(rows) == _HEADER_WITHIN:
                break
    except csv.Error:
        pass  # perhaps only with this delimiter. Otherwise pyarrow meets it too, and it is reported.
    return rows


def _usual_width(rows: Sequence[_Row], *, filled: bool) -> int:
    """The commonest number of cells. With `filled`, up to the last that any row uses."""
    if not rows:
        return 0
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    while filled and not any(any(cells[width - 1 : width]) for _, cells in rows):
        width -= 1
    return width


def _is_data(cells: list[str], line: int, rows: Sequence[_Row], wanted: set[str] | None) -> bool:
    """Whether the row that was taken for the header is none. `wanted` is None if it has none of them.

    Numbers can be names, such as years or wavelengths, but those come first in the file, and in order.
    """
    others = [row for number, row in rows if row != cells and len(row) == len(cells)]
    numbers = [float(cell.replace(",", ".")) for cell in cells if _NUMBER.fullmatch(cell)]
    in_order = len(numbers) > 1 and all(a < b for a, b in pairwise(numbers))
    if wanted is None:
        return (
            bool(numbers and others)
            and not in_order
            and all(map(_NUMBER.search, map("".join, others)))
        )
    for index, cell in enumerate(cells):
        if column_key(cell) in wanted and _NUMBER.fullmatch(cell):
            is_first = not any(number < line and len(row) == len(cells) for number, row in rows)
            if not (in_order and is_first and all(number % 1 == 0 for number in numbers)):
                return True
        elif column_key(cell) in wanted and numbers and any(row[index] == cell for row in others):
            return True
    return False


def _stripped(column: Any) -> Any:
    """pyarrow takes a quote that follows a space for a part of the text."""
    content = column.buffers()[2].to_pybytes() if len(column) else b""
    if content.isascii() and np.frombuffer(content, np.uint8).min(initial=255) > ord(" "):
        return column  # it has no white space at all, as most columns of numbers
    if b' "' in content:
        column = pc.replace_substring_regex(column, r'^ +"([^"]*)"\s*$', r"\1")
    return pc.utf8_trim_whitespace(column)


def holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """Whether each later line of the cell has the delimiters of a whole row.

    With two columns, any comma in a text's later lines would look like that. There it takes two.
    """
    delimiters = max(1, width - 1)
    inner = [line.count(delimiter) for line in cell.splitlines()[1:]]
    return len(inner) >= (1 if delimiters > 1 else 2) and min(inner) >= delimiters


def _form(cell: str) -> str:
    """The same for all numbers, and for all dates or ids of one pattern."""
    return re.sub(r"-?\d[\d.,]*", "0", cell.strip())


def swallowing_row(columns: Sequence[Any], index: int, delimiter: str, width: int) -> int | None:
    """The first row whose cell in column `index` has swallowed rows. The columns are Arrow arrays.

    A quote that a later row closes leaves a cell with the rest of its own row, any rows between, and
    the start of that later one. Prose with commas can have the same shape, so its pieces must also
    look like the values of the columns in which they would stand.
    """

    @cache
    def forms_in(column: int) -> set[str]:
        return set(map(_form, columns[column].unique().to_pylist()))

    for row in np.flatnonzero(pc.match_substring(columns[index], "\n")).tolist():
        cell = columns[index][row].as_py()
        if holds_rows(cell, delimiter, width):
            return int(row)
        lines = [line.split(delimiter) for line in cell.splitlines() if line]
        if len(lines) < 2:
            continue
        pieces = [
            *enumerate(lines[0], index),
            *(position for line in lines[1:] for position in enumerate(line)),
        ]
        if [len(line) for line in lines] != [width - index, *[width] * (len(lines) - 2), index + 1]:
            continue
        alike = [_form(piece) in forms_in(column) for column, piece in pieces if column != index]
        if alike and (delimiter == "\t" or 2 * sum(alike) >= len(alike)):
            return int(row)
    return None
