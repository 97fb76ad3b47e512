"""Decides from training rows what each column is, and how it becomes the model's inputs."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Column
from swag_dist.data.tables import cells, dates
from swag_dist.data.tables.encoding import GAP, OTHER
from swag_dist.data.tables.rows import TableRows
from swag_dist.errors import UsageError, listing

Kind = Literal["number", "date", "text"]

MAX_CATEGORIES = 1000
_RARE_ROWS, _RARE_SHARE = 10, 0.01  # a category with fewer rows than both is pooled
_LEAST_ROWS = 30  # for saying that a column is an id
_KINDS_FROM, _KNOTS = 2000, 24
_ID_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:[a-z]?id|key|index|idx|order|row|no|nr|number)$|^(?:id_|unnamed|1$))|[a-z]I[Dd]$"
)


def kind_of(block: TableRows, name: str) -> Kind:
    """By the majority, so that a slip among numbers is named later, and not made a category."""
    if cells.plain_numbers(block[name], ".") is not None:
        return "number"
    values, rows = cells.distinct(block[name][: _KINDS_FROM * 10])
    votes = Counter[Kind]({"number": 0})
    for cell, count in zip(values[:_KINDS_FROM], np.bincount(rows).tolist(), strict=False):
        if cells.quantity(cell, ".") or cells.quantity(cell, ","):
            votes["number"] += count
        elif cell.casefold() not in cells.NUMBER_GAPS:
            votes["date" if dates.is_date(cell) else "text"] += count
    return votes.most_common(1)[0][0]


def unit_of(block: TableRows, name: str, mark: str) -> str:
    """The commonest unit of a column of numbers."""
    if cells.plain_numbers(block[name], mark) is not None:
        return ""
    found = (cells.quantity(cell, mark) for cell in cells.texts(block[name][:_KINDS_FROM]))
    units = Counter(own[1] for own in found if own and own[1])
    return units.most_common(1)[0][0] if units else ""


@dataclass
class Spellings:
    """A column's categories: the rows that each key has, and the ways in which it is written."""

    counts: Counter[str] = field(default_factory=Counter)
    written: dict[str, list[str]] = field(default_factory=dict)

    def add(self, cell: str, rows: int) -> None:
        key = cells.category_key(cell)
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
            " = ".join(own)
            for key, own in self.written.items()
            if own[1:] and not key[-1:].isdigit()
        ]
        return [f"In column {name!r} these count as one: {listing(groups, 5)}"] if groups else []


@dataclass(frozen=True)
class Feature:
    """What became of a column. One that is left out has no `columns`."""

    columns: list[Column]
    description: str
    warnings: list[str] = field(default_factory=list)


def _gaps_in_words(block: TableRows, name: str, gaps: NDArray[np.bool_]) -> str:
    spelled = cells.distinct(block.select(gaps)[name])[0]
    return f"{gaps.mean():.1%} gaps ({listing(sorted(cell or 'empty' for cell in spelled))})"


def categorical(block: TableRows, name: str, *, forced: bool) -> Feature:
    """If the user has `forced` this, `NA` is a category like any other, and nothing is left out."""
    (values, rows), spellings = cells.distinct(block[name]), Spellings()
    is_gap = np.array([not v or (not forced and v.casefold() in cells.GAPS) for v in values])
    for cell, count, gap in zip(values, np.bincount(rows).tolist(), is_gap, strict=True):
        if not gap:
            spellings.add(cell, count)
    counts, gaps = spellings.counts, is_gap[rows]
    if not forced and counts.total() >= _LEAST_ROWS and len(counts) > counts.total() / 2:
        is_prose = np.median([cell.count(" ") for cell in values]) >= 2
        why = "free text, which --text can use" if is_prose else "an id, as few values repeat"
        return Feature([], f"left out: {why}")
    least = min(_RARE_ROWS, _RARE_SHARE * len(block))
    kept = {key for key, count in counts.most_common(MAX_CATEGORIES) if count >= least}
    pooled = [key for key, _ in counts.most_common() if key not in kept]
    categories = spellings.names(kept) + [OTHER] * bool(pooled) + [GAP] * bool(gaps.any())
    if len(categories) < 2:
        return Feature([], "left out: " + ("every value is rare" if pooled else "constant"))
    words = [
        f"{len(kept)} categor{'y' if len(kept) == 1 else 'ies'} ({listing(spellings.names(kept), 3)})"
    ]
    words += [f"{len(pooled):,} rare pooled"] if pooled else []
    words += [_gaps_in_words(block, name, gaps)] if gaps.any() else []
    column = Column(name=name, categories=categories, pooled=sorted(pooled[:MAX_CATEGORIES]))
    return Feature([column], "; ".join(words), spellings.merged(name))


def _is_id(block: TableRows, name: str, values: NDArray[Any]) -> bool:
    """Whole numbers that count the rows or never repeat, under a name that suggests it."""
    if len(values) < _LEAST_ROWS or (values % 1).any() or not _ID_NAME.search(name):
        return False
    counts_rows = (np.diff(values) == np.diff(block.positions)).mean() > 0.9
    return bool(counts_rows or len(np.unique(values)) == len(values))


def _filled(column: Column, values: NDArray[Any]) -> Column:
    """With its median, and knots: quantiles of the rows, and of the values if a few are common."""
    known, shares = values[~np.isnan(values)], np.linspace(0, 1, _KNOTS + 1)
    knots = [np.quantile(own, shares, method="nearest") for own in (known, np.unique(known))]
    return column.model_copy(
        update={"fill": float(np.median(known)), "knots": np.unique(knots).tolist()}
    )


def _with_gaps(
    block: TableRows, column: Column, values: NDArray[Any], parts: list[str], description: str
) -> Feature:
    gaps = np.isnan(values)
    if gaps.all() or (not gaps.any() and np.ptp(values) == 0):
        return Feature([], f"left out: {'empty' if gaps.all() else 'constant'}")
    columns = [_filled(column, values)]
    columns += [
        _filled(column.model_copy(update={"part": p}), dates.turn(values, p)) for p in parts
    ]
    if gaps.any():
        columns.append(column.model_copy(update={"part": "gap"}))
        description += f"; {_gaps_in_words(block, column.name, gaps)}"
    return Feature(columns, description)


def numeric(block: TableRows, name: str, mark: str, *, forced: bool) -> Feature:
    unit = unit_of(block, name, mark)
    values = cells.numbers(block, name, mark, unit)
    if not forced and _is_id(block, name, values):
        return Feature([], "left out: an id (--numeric keeps it)")
    known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
    description = f"numbers from {known.min():g} to {known.max():g} {unit}".strip()
    return _with_gaps(block, Column(name=name, unit=unit), values, [], description)


def date_order(block: TableRows, name: str, given: str | None) -> str | None:
    shown = dates.order_shown(cells.distinct(block[name])[0], name)
    if shown == "doubt" and given is None:
        raise dates.in_doubt(name)
    if given and shown not in (None, "doubt", given):
        raise UsageError(f"--date-order is {given}, but the dates in column {name!r} are {shown}.")
    return given or shown


def dated(block: TableRows, name: str, order: str | None) -> Feature:
    values = dates.days(block, name, order)
    known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
    # A turn is of use if the dates go round it, and aren't all at one point of it.
    periods = [
        p for p, days in dates.PERIODS.items() if np.ptp(known) >= days and np.ptp(known % days)
    ]
    first, last = (np.datetime64(int(day // 1), "D") for day in (known.min(), known.max()))
    description = f"dates from {first} to {last}"
    description += f", with the time of {' and '.join(periods)}" if periods else ""
    parts = [f"{period}_{wave}" for period in periods for wave in ("sin", "cos")]
    return _with_gaps(
        block, Column(name=name, is_date=True, date_order=order), values, parts, description
    )
