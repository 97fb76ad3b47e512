"""Several tables as one. Those that `select` wrote are known by their first column, `row`."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swag_dist.data.kinds.table import cells
from swag_dist.data.kinds.table.cells import Cells, TableRows, name_columns
from swag_dist.data.kinds.table.files import TableFile, open_table
from swag_dist.data.options import SourceOptions

POSITION, OWN_POSITION = "row", "input_row"  # the second is a `row` that the input had itself


def open_joinable(path: Path, wanted: Collection[str], options: SourceOptions) -> TableFile:
    """What `select` writes has a header, also if the other tables have none."""
    table = open_table(path, wanted, options.encoding, header=not options.no_header)
    if options.no_header and options.more:
        first = next(table.blocks(), None)
        if first and cells.texts(next(iter(first.columns.values()))[:1]) == [POSITION]:
            return open_table(path, [POSITION, *wanted], options.encoding)
    return table


def _signs_of_select(table: TableFile) -> int:
    is_first = next(iter(table.names)) == POSITION
    return is_first + (is_first and OWN_POSITION in table.names)


class JoinedTables:
    """It has the columns and the form of its `first` table. A column that another lacks is empty there."""

    def __init__(self, tables: Sequence[TableFile]) -> None:
        self._tables = sorted(tables, key=_signs_of_select)
        self.first = first = self._tables[0]
        self.path, self.encoding, self.delimiter, self.names = (
            first.path,
            first.encoding,
            first.delimiter,
            first.names,
        )
        self.are_chosen = [_signs_of_select(own) > _signs_of_select(first) for own in self._tables]
        self._rows = [0] * len(tables)

    @property
    def files(self) -> list[tuple[str, int]]:
        """Each one's name and rows, once they have been read."""
        return [(str(own.path), rows) for own, rows in zip(self._tables, self._rows, strict=True)]

    def check_has(self, names: Collection[str]) -> None:
        for table in self._tables:
            name_columns(list(table.names.values()), names, table.path)

    def blocks(self) -> Iterator[TableRows]:
        for index, table in enumerate(self._tables):
            rows = 0
            for block in table.blocks():
                rows += len(block)
                yield block if len(self._tables) == 1 else self._alike(block, index)
            self._rows[index] = rows

    def _alike(self, block: TableRows, index: int) -> TableRows:
        """With the first table's columns, as text."""
        given, empty = (
            {key: _as_text(own) for key, own in block.columns.items()},
            pa.repeat("", len(block)),
        )
        if self.are_chosen[index]:
            given[POSITION] = given.get(OWN_POSITION, empty)
            # Without the apostrophe that keeps a spreadsheet from running a cell.
            given = {
                key: pc.replace_substring_regex(own, r"^'(\s*[=+\-@])", r"\1")
                for key, own in given.items()
            }
        places = (
            np.array(list(map(block.where, range(len(block)))), object)
            if index
            else block.positions
        )
        return TableRows(block.origin, places, {key: given.get(key, empty) for key in self.names})


def _as_text(column: Cells) -> Cells:
    return pa.array(cells.texts(column), pa.string()) if isinstance(column, np.ndarray) else column
