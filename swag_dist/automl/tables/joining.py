"""Several tables as one. Those that `select` wrote are known by their column `row`."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swag_dist.automl.tables import cells
from swag_dist.automl.tables.cells import (
    Cells,
    TableForm,
    TableRows,
    decimal_separator,
    name_columns,
)
from swag_dist.automl.tables.files import TableFile, open_table
from swag_dist.errors import UsageError
from swag_dist.training.data.labels import ESCAPED, column_key
from swag_dist.training.data.options import SourceOptions

POSITION, OWN_POSITION = "row", "input_row"  # the second is a `row` of the user's own
_OTHER_DECIMAL = str.maketrans(".,", ",.")


def open_joinable(path: Path, wanted: Collection[str], options: SourceOptions) -> TableFile:
    """Open a further table. What `select` writes has a header, also if the other tables have none."""
    table = open_table(
        path, wanted, options.encoding, header=not options.no_header, decimal=options.decimal
    )
    if options.no_header and options.more:
        first = next(table.blocks(), None)
        if first and cells.texts(next(iter(first.columns.values()))[:1]) == [POSITION]:
            return open_table(path, [POSITION, *wanted], options.encoding, decimal=options.decimal)
    return table


def _signs_of_select(table: TableFile) -> int:
    return (POSITION in table.names) + ({POSITION, OWN_POSITION} <= table.names.keys())


class JoinedTables:
    """Several tables as one, with the columns and the form of the `first`. A column that another lacks is empty
    there.
    """

    def __init__(self, tables: Sequence[TableFile]) -> None:
        self._tables = sorted(tables, key=_signs_of_select)
        self.first = first = self._tables[0]
        self.path, self.encoding, self.delimiter, self.names = (
            first.path,
            first.encoding,
            first.delimiter,
            first.names,
        )
        self.are_chosen = [
            _signs_of_select(other) > _signs_of_select(first) for other in self._tables
        ]
        self._rows = [0] * len(tables)
        self._numeric: set[str] = set()
        self._marks = ["."] * len(tables)

    @property
    def is_one(self) -> bool:
        return len(self._tables) == 1

    def unify_numbers(self, names: Sequence[str], given: str | None) -> str | None:
        """Give these columns the first table's decimal separator from now on, and return that, if it has one."""

        def decimal_of(table: TableFile, given: str | None, form: TableForm | None) -> str | None:
            present = [name for name in names if column_key(name, table.names) in table.names]
            return decimal_separator(
                table.blocks(), present, table.delimiter, given, form, table.typed_decimal
            )

        first = decimal_of(self.first, given, None)
        form = TableForm(
            encoding=self.encoding, delimiter=self.delimiter, decimal=first, headerless_columns=None
        )
        self._numeric, self._marks = set(names), [first or "."]
        for table in self._tables[1:]:
            try:
                self._marks.append(decimal_of(table, None, form) or first or ".")
            except UsageError:  # --decimal is for the files that leave it in doubt
                self._marks.append(decimal_of(table, given, form) or ".")
        return first

    def unused_columns(self) -> list[str]:
        """The columns that only the later tables have."""
        names = {key: name for table in self._tables for key, name in table.names.items()}
        return [
            name for key, name in names.items() if key not in (*self.names, POSITION, OWN_POSITION)
        ]

    @property
    def files(self) -> list[tuple[str, int]]:
        """Each table's name and number of rows, once they have been read."""
        return [
            (str(table.path), rows) for table, rows in zip(self._tables, self._rows, strict=True)
        ]

    def name_of(self, name: str) -> str | None:
        """How the header spells that column, if it has it."""
        return self.names.get(column_key(name, self.names))

    def check_has(self, names: Collection[str]) -> None:
        for table in self._tables:
            name_columns(list(table.names.values()), names, table.path)

    def blocks(self) -> Iterator[TableRows]:
        for index, table in enumerate(self._tables):
            rows = 0
            for block in table.blocks():
                rows += len(block)
                yield block if self.is_one else self._alike(block, index)
            self._rows[index] = rows

    def _alike(self, block: TableRows, index: int) -> TableRows:
        """With the first table's columns, as text."""
        given, empty = (
            {key: _as_text(column) for key, column in block.columns.items()},
            pa.repeat("", len(block)),
        )
        for key in {column_key(name, given) for name in self._numeric} & given.keys():
            decimal = "." if isinstance(block.columns[key], np.ndarray) else self._marks[index]
            if decimal != self._marks[0]:
                given[key] = pa.array(
                    [cell.translate(_OTHER_DECIMAL) for cell in given[key].to_pylist()], pa.string()
                )
        if self.are_chosen[index]:
            given[POSITION] = given.get(OWN_POSITION, empty)
            given = {
                key: pc.replace_substring_regex(column, ESCAPED, r"\1")
                for key, column in given.items()
            }
        places = (
            np.array(list(map(block.where, range(len(block)))), object)
            if index
            else block.positions
        )
        columns = {
            key: given.get(column_key(name, given), empty) for key, name in self.names.items()
        }
        return TableRows(block.origin, places, columns)


def _as_text(column: Cells) -> Cells:
    return pa.array(cells.texts(column), pa.string()) if isinstance(column, np.ndarray) else column
