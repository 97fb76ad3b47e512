"""Turns a table's rows into stored inputs, by the columns that `pack` fitted. `predict` does too."""

import re
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from swag_dist.automl.tables import cells, dates
from swag_dist.automl.tables.cells import TableRows
from swag_dist.keys import digest
from swag_dist.training.data.duplicates import keys_of, scrambled
from swag_dist.training.data.examples import LARGEST_VALUE, Keys
from swag_dist.training.data.labels import (
    TRUTHS,
    category_key,
    codes_by_key,
    loose_key,
    normalize_label,
)

MISSING_CATEGORY, OTHER = (
    "(missing)",
    "(other)",
)  # the categories of missing values, and of those too rare for their own
_NUMBER_IN_TEXT = re.compile(r"(?:(?<!\w)-)?\d{1,15}(?:[.,]\d{1,15})?", re.ASCII)


class Column(BaseModel):
    """One stored input of a table. A user's column can give several, which share its `name`.

    `part` says what is taken from the cell:

        value       its number, its date or its category
        gap         whether it is missing
        week_sin…   a date's place in the year, the week or the day
        label       its number as a category
        equals      whether it is the `word`, in a column of numbers
        word        whether its text has the `word`
        substring   whether its text has the characters in `word`
        number      the number at that `position` among those in its text
    """

    name: str
    part: str = "value"
    categories: list[str] | None = None  # the stored value is a position in this list, or −1
    pooled: list[str] = []  # the `digest` of each rare category's key
    is_open: bool = False  # many values occurred only once, so a new one isn't `unseen`
    word: str | None = None
    position: int = 0
    fill: float = 0  # the value of a missing value
    knots: list[float] = []  # some quantiles
    unit: str = ""
    is_date: bool = False
    date_order: str | None = None
    zone: dates.Zone | None = None
    is_time: bool = False  # a number that grows as dates do, such as a year
    latest: float | None = None  # the model gets this for any later time, as no trend goes on
    unseen_after: float | None = None  # the target moves with it, and nothing later was tested

    @property
    def needs_text(self) -> bool:
        """Whether it takes more than a number or a lookup, which is all that an exported graph has."""
        return self.part in ("equals", "word", "substring", "number")

    @property
    def width(self) -> int:
        """How many of the model's inputs it becomes."""
        return len(self.categories) if self.categories else 1

    @cached_property
    def pooled_keys(self) -> frozenset[str]:
        return frozenset(self.pooled)


def category_codes(block: TableRows, column: Column) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Each row's category, or −1 for none, and whether training saw nothing like it."""
    categories = column.categories or []
    known, (values, rows) = codes_by_key(tuple(categories)), cells.distinct(block[column.name])
    codes, unseen = [], []
    for key in map(category_key, values):
        code, is_new = (
            known.get(key, known.get(MISSING_CATEGORY) if key in cells.MISSING_VALUES else None),
            False,
        )
        if code is None and digest(key) not in column.pooled_keys:
            code = known.get(loose_key(key))
            is_new = code is None and digest(loose_key(key)) not in column.pooled_keys
        unseen.append(is_new and not column.is_open)
        codes.append(known.get(OTHER, -1) if code is None else code)
    return np.array(codes)[rows], np.array(unseen)[rows]


def words_of(block: TableRows, name: str) -> list[set[str]]:
    """Return the set of words in each cell of a column."""
    return [set(re.findall(r"\w+", text.casefold())) for text in cells.texts(block[name])]


def numbers_in_text(block: TableRows, name: str, count: int) -> NDArray[np.float64]:
    """The first `count` numbers in each cell, such as those of 12:30 or 5.2kg: (rows, count), or NaN."""
    values, rows = cells.distinct(block[name])
    found = np.full((len(values), count), np.nan)
    for numbers, cell in zip(found, values, strict=True):
        for position, match in enumerate(islice(_NUMBER_IN_TEXT.finditer(cell), count)):
            numbers[position] = float(match[0].replace(",", "."))
    return np.asarray(found[rows])


def _values(block: TableRows, column: Column, decimal: str) -> tuple[NDArray[Any], Any]:
    """A column's numbers or days, and which of its cells can't be trusted to be such."""
    if column.is_date:
        dates.check_zones(block, column.name, column.zone)
        return dates.days_and_words(block, column.name, column.date_order)
    given = block[column.name]
    if isinstance(given, np.ndarray):  # checked later, all columns at once
        numbers = given.astype(np.float64) if given.dtype == object else given
        # A program may have read 7.5% as 0.075, which can't be told from a small percentage.
        are_fractions = (
            column.unit == "%" and abs(column.fill) > 1 and (numbers != 0) & (abs(numbers) < 1)
        )
        return numbers, are_fractions
    if column.knots == [0, 1] and cells.plain_numbers(given, decimal) is None:
        marks = [TRUTHS.get(cell.casefold(), cell) for cell in cells.texts(given)]
        block = block.with_only(column.name, marks)
    return cells.numbers_and_words(block, column.name, decimal, column.unit)


def encode(
    block: TableRows, columns: Sequence[Column], decimal: str
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the inputs (rows, columns), and which of them are new: a category, a missing value, or a word among
    numbers.

    A column's `value` comes before its other parts.
    """
    stored = np.empty((len(columns), len(block)))
    unseen = np.zeros(stored.shape, bool)
    values: dict[str, tuple[NDArray[Any], int]] = {}  # with the index of the `value` part
    words = cache(partial(words_of, block))
    folded = cache(lambda name: [normalize_label(text) for text in cells.texts(block[name])])
    for index, column in enumerate(columns):
        name, part = column.name, column.part
        if part == "label":
            numbers = values[name][0]
            stored[index], is_new = category_codes(block.with_only(name, numbers), column)
            unseen[index] = is_new & ~np.isnan(numbers)
        elif column.categories:
            stored[index], unseen[index] = category_codes(block, column)
        elif part == "word":
            stored[index] = [column.word in found for found in words(name)]
        elif part == "substring":
            stored[index] = [str(column.word) in text for text in folded(name)]
        elif part == "equals":
            stored[index] = is_known = np.array([text == column.word for text in folded(name)])
            unseen[values[name][1]] &= ~is_known
        elif part == "number":
            numbers = numbers_in_text(block, name, column.position + 1)[:, -1]
            stored[index] = np.nan_to_num(numbers, nan=column.fill)
        elif part == "value":
            numbers, unseen[index] = _values(block, column, decimal)
            stored[index], values[name] = numbers, (numbers, index)
        else:
            numbers = values[name][0]
            stored[index] = np.isnan(numbers) if part == "gap" else dates.turn(numbers, part)
    if not np.abs(stored).max(initial=0) <= LARGEST_VALUE:
        unseen |= _fill_missing(block, columns, stored, decimal)
    return stored.T.copy(), unseen.T


def _fill_missing(
    block: TableRows, columns: Sequence[Column], stored: NDArray[np.float64], decimal: str
) -> NDArray[np.bool_]:
    """`stored` is (columns, rows). Mark each missing value in a column where training had none."""
    indicated = {column.name for column in columns if column.part == "gap"}
    unseen = np.zeros(stored.shape, bool)
    for column, values, is_new in zip(columns, stored, unseen, strict=True):
        if (np.abs(values) > LARGEST_VALUE).any():
            cells.numbers(block, column.name, decimal)  # which names the value
        if (are_missing := np.isnan(values)).any():
            values[are_missing] = column.fill
            is_new |= are_missing & (column.name not in indicated)
    return unseen


@lru_cache(maxsize=4096)
def _name_keys(*names: str) -> Keys:
    return keys_of(category_key(name).encode() for name in names)


def row_keys(x: NDArray[Any], columns: Sequence[Column]) -> Keys:
    """A hash of each row's inputs. It is the same in any pack, however that numbers its categories."""
    are_missing = {
        column.name: values == 1
        for column, values in zip(columns, x.T, strict=True)
        if column.part == "gap"
    }
    total = np.zeros(len(x), np.uint64)
    for column, values in zip(columns, x.T, strict=True):
        if column.part != "value" and not column.needs_text:
            continue
        if column.categories:
            keys = _name_keys(*column.categories, "")[values.astype(int)]  # the last is for -1
        else:
            keys = np.where(are_missing.get(column.name, False), np.inf, values + 0.0).view(
                np.uint64
            )
        title = column.name + (column.word or "") + "#" * column.position
        total += scrambled(scrambled(keys) ^ _name_keys(title))
    return total
