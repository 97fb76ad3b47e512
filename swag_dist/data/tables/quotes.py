"""Tells a cell with line breaks from one in which a stray quote has swallowed other rows."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow.compute as pc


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
            *(own for line in lines[1:] for own in enumerate(line)),
        ]
        if [len(line) for line in lines] != [width - index, *[width] * (len(lines) - 2), index + 1]:
            continue
        alike = [_form(piece) in forms_in(column) for column, piece in pieces if column != index]
        if alike and (delimiter == "\t" or 2 * sum(alike) >= len(alike)):
            return int(row)
    return None
