"""Decides from training rows what each column is, and how it becomes the model's inputs."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from swag_dist.data.kinds.table import cells, dates
from swag_dist.data.kinds.table.cells import TableRows
from swag_dist.data.kinds.table.encoding import GAP, OTHER, Column, words_of
from swag_dist.data.labels import category_key, loose_key
from swag_dist.errors import UsageError, listing

ColumnType = Literal["number", "date", "text"]

MAX_CATEGORIES, MAX_POOLED = 1000, 100_000
_RARE_ROWS, _RARE_SHARE = 10, 0.01  # a category with fewer rows than both is pooled
_LEAST_ROWS = 30  # for saying that a column is an id
_KINDS_FROM, _KNOTS = 2000, 48
_SLIPS = 0.1  # the share of a column of numbers that may be words by mistake
_MOST_WORDS, _PROSE_SPACES = 500, 2
_CODE_DIGITS = 5  # fewer may be years
_ID_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:[a-z]?id|key|index|idx|order|row|no|nr|number)$|^(?:id_|unnamed|1$))|[a-z]I[Dd]$"
)
_CODE_NAME = re.compile(r"(?i:(?:^|[\W_])(?:uu|gu)?id$|^id_)|[a-z]I[Dd]$")  # surely no quantity
_PEOPLE = "patient|subject|participant|customer|client|user|person"
_PERSON_NAME = re.compile(
    rf"(?i)^(?:{_PEOPLE})$|(?:{_PEOPLE}|cust|member|account|household|student|employee|speaker|author|"
    r"session|visitor)[\W_]*(?:id|no|nr|nbr|num|number|code|key|name|#)$|^mrn$"
)
_TIME_NAME = re.compile(r"(?i)(?:^|[\W_])(?:year|yr|date|timestamp|ts)(?:$|[\W_])|_at$")
_LEAST_LEAK_ROWS, _MOST_LEAK_ROWS = 60, 4000
_LEFT_OVER = 0.02  # of the error of guessing, at or below which a feature gives the target away


def is_named_as_id(name: str) -> bool:
    return bool(_ID_NAME.search(name) or _PERSON_NAME.search(name))


def _typical_cells(block: TableRows, name: str) -> list[str]:
    """An even sample of the cells that aren't gaps, which doesn't depend on the order of the rows."""
    values, rows = cells.distinct(block[name])
    filled = [i for i, cell in enumerate(values) if cell.casefold() not in cells.NUMBER_GAPS]
    filled.sort(key=values.__getitem__)
    each = np.repeat(np.array(filled, int), np.bincount(rows)[filled])
    return [values[index] for index in each[:: 1 + len(each) // _KINDS_FROM]]


def are_ids(block: TableRows, name: str) -> bool:
    """Whether it holds whole numbers under a name such as `store_id`."""
    is_named = _CODE_NAME.search(name) or _PERSON_NAME.search(name)
    numbers = cells.plain_numbers(block[name], ".") if is_named else None
    return numbers is not None and not (np.nan_to_num(numbers, posinf=0, neginf=0) % 1).any()


def are_codes(block: TableRows, name: str, *, typed: bool) -> bool:
    """Whether its digits are names: some start with 0, or a `typed` file has them as text of one length."""
    column = block[name]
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
    """By the majority, so that a slip among numbers is named later, and not made a category."""
    if cells.plain_numbers(block[name], ".") is not None:
        return "number"
    votes, words = Counter[ColumnType]({"number": 0}), 0
    for cell, count in Counter(_typical_cells(block, name)).items():
        if cells.quantity(cell, ".") or cells.quantity(cell, ","):
            votes["number"] += count
        else:
            votes["date" if dates.is_date(cell) else "text"] += count
            words += bool(re.search(r"^[^\W\d_].*\d", cell))
    # Tickets such as 17599 and `PC 17599` are names, though most of them are numbers.
    are_names = words >= _RARE_ROWS and votes["text"] > _SLIPS * votes.total()
    return "text" if are_names else votes.most_common(1)[0][0]


def unit_of(block: TableRows, name: str, mark: str) -> str:
    """The commonest unit of a column of numbers."""
    if cells.plain_numbers(block[name], mark) is not None:
        return ""
    found = (cells.quantity(cell, mark) for cell in _typical_cells(block, name))
    units = Counter(own[1] for own in found if own and own[1])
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


def _with_loose_keys(keys: Collection[str]) -> list[str]:
    return sorted({*keys, *map(loose_key, keys)})


def worded(block: TableRows, name: str) -> Feature:
    """Free text, as a mark for each of its commonest words."""
    counts = Counter(word for own in words_of(block, name) for word in own)
    common = [
        word for word, rows in counts.items() if _RARE_ROWS <= rows <= len(block) - _RARE_ROWS
    ]
    kept = sorted(common, key=lambda word: (-counts[word], word))[:_MOST_WORDS]
    if not kept:
        return Feature([], "left out: text in which no word is common")
    columns = [Column(name=name, part="word", word=word) for word in kept]
    return Feature(columns, f"text, as {len(kept)} common words ({listing(kept, 3)})")


def categorical(block: TableRows, name: str, *, forced: bool) -> Feature:
    """If the user has `forced` this, `NA` is a category like any other, and nothing is left out."""
    (values, rows), spellings = cells.distinct(block[name]), Spellings()
    is_gap = np.array([not v or (not forced and v.casefold() in cells.GAPS) for v in values])
    for cell, count, gap in zip(values, np.bincount(rows).tolist(), is_gap, strict=True):
        if not gap:
            spellings.add(cell, count)
    counts, gaps = spellings.counts, is_gap[rows]
    if not forced and counts.total() >= _LEAST_ROWS and len(counts) > counts.total() / 2:
        is_prose = np.median([cell.count(" ") for cell in values]) >= _PROSE_SPACES
        return (
            worded(block, name)
            if is_prose
            else Feature([], "left out: an id, as few values repeat")
        )
    if not forced and len(counts) >= _LEAST_ROWS:
        # New people have other ids, and a few rows of any other id would only be learned by heart.
        are_rare = _CODE_NAME.search(name) and np.median(list(counts.values())) < _RARE_ROWS
        if are_rare or _PERSON_NAME.search(name):
            return Feature([], "left out: an id (--categorical keeps it)")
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
    column = Column(name=name, categories=categories, pooled=_with_loose_keys(pooled[:MAX_POOLED]))
    return Feature([column], "; ".join(words), spellings.merged(name))


def with_all_pooled(columns: Sequence[Column], blocks: Iterable[TableRows]) -> list[Column]:
    """Add the rare categories of these rows, which a sample has missed, so that none is taken for new."""
    pooled = {own.name: set(own.pooled) for own in columns if own.categories}
    for block in blocks:
        for name, keys in pooled.items():
            if len(keys) < MAX_POOLED:
                keys.update(map(category_key, cells.distinct(block[name])[0]))
    updated = []
    for column in columns:
        if column.categories:
            rare = pooled[column.name] - set(map(category_key, column.categories))
            column = Column.model_validate(column.model_dump() | {"pooled": _with_loose_keys(rare)})
        updated.append(column)
    return updated


def _is_id(name: str, values: NDArray[Any]) -> bool:
    """Whole numbers that hardly repeat, under a name that suggests it."""
    known = values[~np.isnan(values)]
    if len(known) < _LEAST_ROWS or (known % 1).any() or not is_named_as_id(name):
        return False
    return len(np.unique(known)) > 0.9 * len(known)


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


def numeric(block: TableRows, name: str, mark: str, *, forced: bool, is_time: bool) -> Feature:
    is_time = is_time or bool(_TIME_NAME.search(name))
    unit = unit_of(block, name, mark)
    values = cells.numbers(block, name, mark, unit)
    if not forced and _is_id(name, values):
        return Feature([], "left out: an id (--numeric keeps it)")
    known = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
    description = f"numbers from {known.min():g} to {known.max():g} {unit}".strip()
    return _with_gaps(block, Column(name=name, unit=unit, is_time=is_time), values, [], description)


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


def _nearest(x: NDArray[Any], y: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """The target of the row whose `x` is nearest to each new value."""
    order = np.argsort(x, kind="stable")
    midpoints = (x[order][1:] + x[order][:-1]) / 2
    guesses: NDArray[Any] = y[order][midpoints.searchsorted(new)]
    return guesses


def leak_warnings(x: NDArray[Any], y: NDArray[Any], columns: Sequence[Column]) -> list[str]:
    """Warn of a feature that gives the target away, as one that is computed from it does.

    `y` (n,) is guessed for half of the rows from their nearest others, by each column of `x` alone.
    """
    if len(y) < _LEAST_LEAK_ROWS:
        return []
    rows = np.random.default_rng(0).permutation(len(y))[:_MOST_LEAK_ROWS]
    classes = y.dtype.kind != "f"
    # Ranks, so that a few large values don't decide.
    ranks = np.stack([np.unique(own, return_inverse=True)[1] for own in (*x[rows].T, y[rows])], 1)
    seen, new = ranks[::2], ranks[1::2]

    def error(guesses: Any) -> float:
        return float((guesses != new[:, -1] if classes else (guesses - new[:, -1]) ** 2).mean())

    blind = error(np.bincount(seen[:, -1]).argmax() if classes else seen[:, -1].mean())
    names = [
        column.name
        for index, column in enumerate(columns)
        if blind
        and error(_nearest(seen[:, index], seen[:, -1], new[:, index])) <= _LEFT_OVER * blind
    ]
    return [
        f"Column {name!r} alone all but gives the target. If it won't be known when you predict, or "
        f"was computed from the target, pack with --drop {name!r}."
        for name in dict.fromkeys(names)
    ]
