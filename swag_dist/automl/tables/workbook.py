"""Reads an Excel workbook as Excel shows it, by the sheet states and number formats that it stores."""

import csv
import datetime
import re
import shutil
import tempfile
import warnings
import weakref
import zipfile
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa

from swag_dist.automl.tables import cells
from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.tables.csv_file import DelimitedTable
from swag_dist.errors import UsageError
from swag_dist.training.data.labels import column_key

_MOST_BYTES, _MOST_CELLS = 512 << 20, 50_000_000
_LITERALS = re.compile(r'"[^"]*"|\\.')  # in a number format, where a % doesn't multiply by 100


def _shown(cell: Any, decimal: str) -> str:
    """The cell as text, with all its digits."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).strip()
    form = cell.number_format or ""
    if "%" in _LITERALS.sub("", form):
        return cells.typed_text(float(Decimal(repr(value)) * 100), decimal) + "%"
    if set(form) == {"0"} and value == int(value) >= 0:  # as postal codes are padded
        return str(int(value)).zfill(len(form))
    return cells.typed_text(value, decimal)


def _rows(path: Path, decimal: str) -> dict[int, list[str]]:
    """The first visible sheet's rows that aren't empty, by their number from 0."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
            raise UsageError(f"{path} unpacks to over {_MOST_BYTES >> 20} MiB. Save it as CSV.")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet = next(sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        sheet.reset_dimensions()  # or each row is padded as far as the furthest cell
        rows = {}
        for number, row in enumerate(sheet.iter_rows()):
            shown = [_shown(cell, decimal) for cell in row]
            while shown and not shown[-1]:
                shown.pop()
            if shown:
                rows[number] = shown
    return rows


class Workbook(DelimitedTable):
    """An Excel workbook's first visible sheet. It is read as CSV, so that titles and totals are found alike.

    Its numbers are written with the `decimal` separator with which they will be read.

    Attributes:
        fractions: the columns in which a cell such as 7.5% is taken as it is stored, as 0.075.
    """

    fractions: Collection[str] = ()

    def __init__(self, path: Path, wanted: Collection[str], decimal: str, *, header: bool) -> None:
        try:
            rows = _rows(path, decimal)
        except UsageError:
            raise
        except Exception as error:  # openpyxl passes on those of zipfile and of its XML parser
            raise UsageError(f"{path} is damaged, or isn't an Excel workbook: {error}") from None
        width = max(map(len, rows.values()), default=0)
        if width * len(rows) > _MOST_CELLS:
            raise UsageError(f"{path} spans over {_MOST_CELLS:,} cells. Save its table as CSV.")
        folder = tempfile.mkdtemp(prefix="swag-dist-sheet-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        with open(copy := Path(folder, path.name), "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            for number in range(max(rows, default=-1) + 1):
                row = rows.get(number)
                writer.writerow(row + [""] * (width - len(row)) if row else [])
        super().__init__(path, wanted, "utf-8", header=header, content=copy)
        self.typed_decimal: str = decimal

    def blocks(self) -> Iterator[TableRows]:
        for block in super().blocks():
            for name in filter(block.__contains__, self.fractions):
                stored = [self._as_stored(cell) for cell in cells.texts(block[name])]
                block.columns[column_key(name, block.columns)] = pa.array(stored, pa.string())
            yield block

    def _as_stored(self, cell: str) -> str:
        found = cells.quantity(cell, self.typed_decimal) if cell.endswith("%") else None
        if found is None:
            return cell
        return cells.typed_text(float(Decimal(repr(found[0])) / 100), self.typed_decimal)
