"""Turns a table's rows into stored inputs, by the columns that `pack` fitted. `predict` does too."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Column
from swag_dist.data.statistics import LARGEST_VALUE
from swag_dist.data.tables import cells, dates
from swag_dist.data.tables.rows import TableRows, fold
from swag_dist.errors import UsageError, listing, suggest

GAP, OTHER = "(missing)", "(other)"  # the categories of gaps, and of those too rare for their own


@lru_cache(maxsize=1024)
def codes_by_key(categories: tuple[str, ...]) -> dict[str, int]:
    """Also by each loose key that only one category has."""
    exact = {cells.category_key(category): code for code, category in enumerate(categories)}
    shared = Counter(map(cells.loose_key, exact))
    loose = {cells.loose_key(key): code for key, code in exact.items()}
    return {key: code for key, code in loose.items() if shared[key] == 1} | exact


def unknown_category(block: TableRows, row: int, name: str, known: Sequence[str]) -> UsageError:
    cell = cells.texts(block[name][row : row + 1])[0]
    if not cell:
        return cells.missing(block, row, name)
    return UsageError(
        f"{block.where(row)}: {cell!r} isn't a category of column {name!r}, "
        f"which has {listing(known)}.{suggest(cell, known)}"
    )


def _codes(block: TableRows, column: Column) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Each row's category, or −1 for none, and whether training saw nothing like it."""
    categories = column.categories or []
    known, (values, rows) = codes_by_key(tuple(categories)), cells.distinct(block[column.name])
    codes, unseen = [], []
    for index, key in enumerate(map(cells.category_key, values)):
        is_pooled = key in column.pooled_keys
        code = known.get(key, known.get(GAP) if key in cells.GAPS else None)
        if code is None and not is_pooled:
            code = known.get(cells.loose_key(key))
        if code is None and column.pooled is None:
            raise unknown_category(block, int((rows == index).argmax()), column.name, categories)
        unseen.append(
            code is None and not is_pooled and cells.loose_key(key) not in column.pooled_keys
        )
        codes.append(known.get(OTHER, -1) if code is None else code)
    return np.array(codes)[rows], np.array(unseen)[rows] if any(unseen) else None


def _values(block: TableRows, column: Column, mark: str) -> NDArray[Any]:
    if column.is_date:
        return dates.days(block, column.name, column.date_order)
    given = block[column.name]
    if isinstance(given, np.ndarray):  # checked later, all columns at once
        return given.astype(np.float64) if given.dtype == object else given
    if column.knots == [0, 1] and cells.plain_numbers(given, mark) is None:
        marks = [cells.TRUTHS.get(cell.casefold(), cell) for cell in cells.texts(given)]
        block = replace(block, columns={fold(column.name): marks})
    return cells.numbers(block, column.name, mark, column.unit)


def encode(
    block: TableRows, columns: Sequence[Column], mark: str
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the inputs (rows, columns), and which of them are a category or a gap that is new."""
    parts, values, unseen = [], {}, np.zeros((len(columns), len(block)), bool)
    for index, column in enumerate(columns):
        if column.categories:
            codes, new = _codes(block, column)
            unseen[index] = False if new is None else new
            parts.append(codes)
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
            if column.fill is None:
                raise cells.missing(block, int(gaps.argmax()), column.name)
            values[gaps] = column.fill
            is_new |= gaps & (column.name not in indicated)
    return unseen
