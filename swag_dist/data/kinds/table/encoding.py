"""Turns a table's rows into stored inputs, by the columns that `pack` fitted. `predict` does too."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from swag_dist.data.examples import LARGEST_VALUE
from swag_dist.data.kinds.table import cells, dates
from swag_dist.data.kinds.table.cells import TableRows
from swag_dist.data.labels import TRUTHS, category_key, codes_by_key, fold, loose_key

GAP, OTHER = "(missing)", "(other)"  # the categories of gaps, and of those too rare for their own


class Column(BaseModel):
    """One stored input of a table. A column with gaps, or of dates, gives several of one name."""

    name: str
    categories: list[str] | None = None  # the stored value is a position in this list, or −1
    pooled: list[str] = []  # the keys of rare categories
    part: str = "value"  # or `gap`, which marks gaps, `word`, or a date's turn such as `week_sin`
    word: str | None = None  # the stored value says whether a text has it
    fill: float = 0  # the value of a gap
    knots: list[float] = []  # some quantiles
    unit: str = ""
    is_date: bool = False
    date_order: str | None = None
    is_time: bool = False  # a number that grows as dates do, such as a year
    latest: float | None = None  # the model gets this for any later time, as no trend goes on

    @property
    def width(self) -> int:
        """How many of the model's inputs it becomes."""
        return len(self.categories) if self.categories else 1

    @cached_property
    def pooled_keys(self) -> frozenset[str]:
        return frozenset(self.pooled)


def category_codes(block: TableRows, column: Column) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Each row's category, or −1 for none, and whether training saw nothing like it."""
    categories = column.categories or []
    known, (values, rows) = codes_by_key(tuple(categories)), cells.distinct(block[column.name])
    codes, unseen = [], []
    for key in map(category_key, values):
        is_pooled = key in column.pooled_keys
        code = known.get(key, known.get(GAP) if key in cells.GAPS else None)
        if code is None and not is_pooled:
            code = known.get(loose_key(key))
        unseen.append(code is None and not is_pooled and loose_key(key) not in column.pooled_keys)
        codes.append(known.get(OTHER, -1) if code is None else code)
    return np.array(codes)[rows], np.array(unseen)[rows] if any(unseen) else None


def words_of(block: TableRows, name: str) -> list[set[str]]:
    return [set(re.findall(r"\w+", text.casefold())) for text in cells.texts(block[name])]


def _values(block: TableRows, column: Column, mark: str) -> NDArray[Any]:
    if column.is_date:
        return dates.days(block, column.name, column.date_order)
    given = block[column.name]
    if isinstance(given, np.ndarray):  # checked later, all columns at once
        return given.astype(np.float64) if given.dtype == object else given
    if column.knots == [0, 1] and cells.plain_numbers(given, mark) is None:
        marks = [TRUTHS.get(cell.casefold(), cell) for cell in cells.texts(given)]
        block = replace(block, columns={fold(column.name): marks})
    return cells.numbers(block, column.name, mark, column.unit)


def encode(
    block: TableRows, columns: Sequence[Column], mark: str
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the inputs (rows, columns), and which of them are a category or a gap that is new."""
    parts, values, unseen = [], {}, np.zeros((len(columns), len(block)), bool)
    words = cache(partial(words_of, block))
    for index, column in enumerate(columns):
        if column.categories:
            codes, new = category_codes(block, column)
            unseen[index] = False if new is None else new
            parts.append(codes)
            continue
        if column.word:
            parts.append(np.array([column.word in own for own in words(column.name)]))
            continue
        if column.name not in values:
            values[column.name] = _values(block, column, mark)
        own = values[column.name]
        if column.part != "value":
            own = np.isnan(own) if column.part == "gap" else dates.turn(own, column.part)
        parts.append(own)
    stored = np.array(parts, dtype=np.float64)
    if not np.abs(stored).max(initial=0) <= LARGEST_VALUE:
        unseen |= _fill_gaps(block, columns, stored, mark)
    return stored.T.copy(), unseen.T


def _fill_gaps(
    block: TableRows, columns: Sequence[Column], stored: NDArray[np.float64], mark: str
) -> NDArray[np.bool_]:
    """`stored` is (columns, rows). Mark each gap in a column where training had none."""
    indicated = {column.name for column in columns if column.part == "gap"}
    unseen = np.zeros(stored.shape, bool)
    for column, values, is_new in zip(columns, stored, unseen, strict=True):
        if (np.abs(values) > LARGEST_VALUE).any():
            cells.numbers(block, column.name, mark)  # which names the value
        if (gaps := np.isnan(values)).any():
            values[gaps] = column.fill
            is_new |= gaps & (column.name not in indicated)
    return unseen
