"""Fits one column as numbers, dates or categories. `feature_reader.py` decides which columns are used, and as what."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from swag_dist.automl.tables import cells, dates
from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.tables.encoding import MISSING_CATEGORY, OTHER, Column
from swag_dist.errors import UsageError, listing
from swag_dist.keys import digest
from swag_dist.training.data.labels import category_key, loose_key, normalize_label
from swag_dist.training.data.rounding import coarse, without_rare_digits

ColumnType = Literal["number", "date", "text"]

MAX_CATEGORIES, MAX_POOLED = 1000, 100_000
RARE_ROWS, _RARE_SHARE = 10, 0.01  # a value with fewer rows than both is rare
OPEN_SHARE = 0.25  # of rows whose value occurs once, from which a new value is nothing unusual
_KINDS_FROM, _KNOTS = 2000, 48
_STRAY_SHARE = 0.1  # of a numeric column, that may be rare words
_CODE_DIGITS = 5  # fewer may be years
_EXACT_BELOW = 2**53  # a float holds every whole number below this


def common_from(rows: int) -> float:
    """In a table of so many rows, how many must have a value for it not to be rare."""
    return max(2, min(RARE_ROWS, _RARE_SHARE * rows))


def _typical_cells(block: TableRows, name: str) -> list[str]:
    """An even sample of the cells that aren't missing values, which doesn't depend on the order of the rows."""
    values, rows = cells.distinct(block[name])
    filled = [i for i, cell in enumerate(values) if cell.casefold() not in cells.MISSING_NUMBERS]
    filled.sort(key=values.__getitem__)
    each = np.repeat(np.array(filled, int), np.bincount(rows)[filled])
    return [values[index] for index in each[:: 1 + len(each) // _KINDS_FROM]]


def are_codes(block: TableRows, name: str, *, typed: bool) -> bool:
    """Whether a column's digits are names, such as postal codes, and no quantity.

    They are if some start with 0 or are too many for a float, or if a `typed` file has them as text of
    one length.
    """
    column, numbers = block[name], cells.plain_numbers(block[name], ".")
    if numbers is not None and (np.abs(numbers) > _EXACT_BELOW).any():
        return all(re.fullmatch(r"-?\d+", cell) for cell in _typical_cells(block, name))
    if isinstance(column, np.ndarray) or not pc.utf8_is_digit(column).true_count:
        return False
    digits = column.filter(is_digits := pc.utf8_is_digit(column))
    others = column.filter(pc.invert(is_digits))
    if pc.any(pc.match_substring_regex(others, r"^[-+]?[\d.,]*\d$")).as_py():
        return False
    shortest, longest = pc.min_max(pc.utf8_length(digits)).as_py().values()
    is_padded = pc.any(pc.match_substring_regex(digits, r"^0\d")).as_py()
    return bool(is_padded or (typed and shortest == longest >= _CODE_DIGITS))


def type_of(block: TableRows, name: str) -> ColumnType:
    """Say whether a column holds numbers, dates or text.

    The majority decides, so that a stray word among numbers doesn't make categories of them.
    """
    if cells.plain_numbers(block[name], ".") is not None:
        return "number"
    votes, rare_words = Counter[ColumnType]({"number": 0}), 0
    typical = _typical_cells(block, name)
    for cell, count in Counter(typical).items():
        kind: ColumnType = "number"
        if cells.is_word(cell):
            kind = "date" if dates.is_date(cell) else "text"
        votes[kind] += count
        rare_words += count * (kind == "text" and count < common_from(len(typical)))
    # Tickets such as 17599 and `PC 17599` are names, though most of them are numbers.
    return (
        "text" if rare_words > max(2, _STRAY_SHARE * len(typical)) else votes.most_common(1)[0][0]
    )


def unit_of(block: TableRows, name: str, decimal: str) -> str:
    """The commonest unit of a column of numbers."""
    if cells.plain_numbers(block[name], decimal) is not None:
        return ""
    found = (cells.quantity(cell, decimal) for cell in _typical_cells(block, name))
    units = Counter(quantity[1] for quantity in found if quantity and quantity[1])
    return units.most_common(1)[0][0] if units else ""


@dataclass
class Spellings:
    """A column's categories: the rows that each key has, and the ways in which it is written."""

    counts: Counter[str] = field(default_factory=Counter)
    written: dict[str, list[str]] = field(default_factory=dict)

    def add(self, cell: str, rows: int) -> None:
        key = category_key(cell)
        self.counts[key] += rows
        if cell not in self.written.setdefault(key, []):
            self.written[key].append(cell)

    def names(self, keys: Any) -> list[str]:
        """Whole numbers in order, then words, each as it was first written."""
        whole = sorted((key for key in keys if re.fullmatch(r"-?\d+", key)), key=int)
        return whole + [self.written[key][0] for key in sorted(set(keys) - set(whole))]

    def merged(self, name: str) -> list[str]:
        """A warning if spellings were taken for one."""
        groups = [
            " = ".join(spellings)
            for key, spellings in self.written.items()
            if spellings[1:] and not key[-1:].isdigit()
        ]
        return [f"In column {name!r} these count as one: {listing(groups, 5)}"] if groups else []


@dataclass(frozen=True)
class Feature:
    """What became of a column. One that is left out has no `columns`."""

    columns: list[Column]
    description: str
    warnings: list[str] = field(default_factory=list)


def _describe_missing(block: TableRows, name: str, are_missing: NDArray[np.bool_]) -> str:
    spelled = cells.distinct(block.select(are_missing)[name])[0]
    return (
        f"{are_missing.mean():.1%} missing ({listing(sorted(cell or 'empty' for cell in spelled))})"
    )


def _digests(keys: Collection[str]) -> list[str]:
    return sorted(map(digest, {*keys, *map(loose_key, keys)}))


def categorical(
    block: TableRows, name: str, *, forced: bool = False, keeps_rare: bool = False
) -> Feature:
    """A column's values as categories, with the rare ones pooled.

    With `keeps_rare`, only those of a single row are pooled. If the user has `forced` this, `NA` is a
    category like any other.
    """
    (values, rows), spellings = cells.distinct(block[name]), Spellings()
    is_missing = np.array(
        [not v or (not forced and v.casefold() in cells.MISSING_VALUES) for v in values]
    )
    for cell, count, missing_cell in zip(
        values, np.bincount(rows).tolist(), is_missing, strict=True
    ):
        if not missing_cell:
            spellings.add(cell, count)
    counts, are_missing = spellings.counts, is_missing[rows]
    least = 2 if keeps_rare else common_from(len(block))
    kept = {key for key, count in counts.most_common(MAX_CATEGORIES) if count >= least}
    pooled = [key for key, _ in counts.most_common() if key not in kept]
    categories = (
        spellings.names(kept)
        + [OTHER] * bool(pooled)
        + [MISSING_CATEGORY] * bool(are_missing.any())
    )
    singles = sum(count == 1 for count in counts.values())
    if len(categories) < 2:
        why = "its values are rare, and say nothing of the target" if pooled else "constant"
        return Feature([], f"left out: {'it never repeats' if singles == len(block) else why}")
    words = [f"{len(kept)} categor{'y' if len(kept) == 1 else 'ies'}"]
    words[0] += f" ({listing(spellings.names(kept), 3)})" if kept else ""
    words += [f"{len(pooled):,} rare pooled"] if pooled else []
    words += [_describe_missing(block, name, are_missing)] if are_missing.any() else []
    column = Column(
        name=name,
        categories=categories,
        pooled=_digests(pooled[:MAX_POOLED]),
        is_open=singles >= RARE_ROWS and singles > OPEN_SHARE * counts.total(),
    )
    return Feature([column], "; ".join(words), spellings.merged(name))


def with_all_pooled(columns: Sequence[Column], blocks: Iterable[TableRows]) -> list[Column]:
    """Add the rare categories of these rows, which a sample has missed, so that none is taken for new."""
    seen = {
        column.name: set[str]() for column in columns if column.categories and not column.is_open
    }
    for block in blocks:
        for name, keys in seen.items():
            if len(keys) < MAX_POOLED:
                keys.update(map(category_key, cells.distinct(block[name])[0]))
    updated = []
    for column in columns:
        if column.categories and column.name in seen:
            rare = seen[column.name] - set(map(category_key, column.categories))
            pooled = sorted({*column.pooled, *_digests(rare)})
            column = Column.model_validate(column.model_dump() | {"pooled": pooled})
        updated.append(column)
    return updated


def filled(column: Column, values: NDArray[Any]) -> Column:
    """Return the column with its median, for missing values, and its knots.

    The knots are quantiles of the rows, and of the distinct values in case a few are common.
    """
    known, shares = values[~np.isnan(values)], np.linspace(0, 1, _KNOTS + 1)
    knots = [np.quantile(sample, shares, method="nearest") for sample in (known, np.unique(known))]
    median = float(np.median(known))
    if (known == median).sum() == 1:
        median = coarse(median, float(np.ptp(known)))
    return column.model_copy(
        update={"fill": median, "knots": without_rare_digits(np.unique(knots), known)}
    )


def _with_missing_values(
    block: TableRows, column: Column, values: NDArray[Any], parts: list[str], description: str
) -> Feature:
    are_missing = np.isnan(values)
    if are_missing.all() or (not are_missing.any() and np.ptp(values) == 0):
        return Feature([], f"left out: {'empty' if are_missing.all() else 'constant'}")
    columns = [filled(column, values)]
    columns += [filled(column.model_copy(update={"part": p}), dates.turn(values, p)) for p in parts]
    if are_missing.any():
        columns.append(column.model_copy(update={"part": "gap"}))
        description += f"; {_describe_missing(block, column.name, are_missing)}"
    return Feature(columns, description)


def _with_words(feature: Feature, block: TableRows, are_words: NDArray[np.bool_]) -> Feature:
    """A word among numbers or dates is a missing value. One that is common also gets an indicator."""
    if not feature.columns or not are_words.any():
        return feature
    name = feature.columns[0].name
    written = cells.texts(block.select(are_words)[name])
    counts = Counter(map(normalize_label, written))
    common = sorted(word for word, rows in counts.items() if rows >= RARE_ROWS)
    indicators = [Column(name=name, part="equals", word=word) for word in common]
    named = listing(f"{word[:40]!r} ({rows:,})" for word, rows in Counter(written).most_common())
    remark = f"; words that count as missing: {named}"
    return Feature([*feature.columns, *indicators], feature.description + remark)


def numeric(block: TableRows, name: str, decimal: str, *, is_time: bool) -> Feature:
    """Make a feature of a column of numbers."""
    unit = unit_of(block, name, decimal)
    values, are_words = cells.numbers_and_words(block, name, decimal, unit)
    known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
    description = f"numbers from {known.min():g} to {known.max():g} {unit}".strip()
    column = Column(name=name, unit=unit, is_time=is_time)
    return _with_words(
        _with_missing_values(block, column, values, [], description), block, are_words
    )


def date_order(block: TableRows, name: str, given: str | None) -> str | None:
    """Return the order of day and month in a column, as its cells or --date-order say. Raise if neither does, or
    they disagree.
    """
    shown = dates.order_shown(cells.distinct(block[name])[0], name)
    if shown == "doubt" and given is None:
        raise dates.in_doubt(name)
    if given and shown not in (None, "doubt", given):
        raise UsageError(f"--date-order is {given}, but the dates in column {name!r} are {shown}.")
    return given or shown


def dated(block: TableRows, name: str, order: str | None) -> Feature:
    """Make a feature of a column of dates: a trend, and the cycles that the dates span."""
    values, are_words = dates.days_and_words(block, name, order)
    known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
    # A turn is of use if the dates go round it, and aren't all at one point of it.
    periods = [
        p for p, days in dates.PERIODS.items() if np.ptp(known) >= days and np.ptp(known % days)
    ]
    first, last = (np.datetime64(int(day // 1), "D") for day in (known.min(), known.max()))
    description = f"dates from {first} to {last}"
    description += f", with the time of {' and '.join(periods)}" if periods else ""
    parts = [f"{period}_{wave}" for period in periods for wave in ("sin", "cos")]
    zone = dates.zone_shown(cells.distinct(block[name])[0], name)
    column = Column(name=name, is_date=True, date_order=order, zone=zone)
    return _with_words(
        _with_missing_values(block, column, values, parts, description), block, are_words
    )
