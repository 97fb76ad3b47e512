"""What a table's cells mean: numbers in either decimal style, categories, and missing values."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from swag_dist.data.index import Column
from swag_dist.data.sources.table_file import TableRows, fold
from swag_dist.data.statistics import LARGEST_VALUE, too_large
from swag_dist.errors import UsageError, listing, suggest

MAX_CATEGORIES = 1000
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "–", "—", "."}
_MARKERS = {"na", "n/a", "#n/a", "nan", "null", "?"}  # doubtful even among categories
_SPACES = " \u00a0\u202f\u2009'’"  # group digits in either style
_NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?:(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}
_TO_PYTHON = {
    mark: str.maketrans({mark: ".", "−": "-"} | dict.fromkeys(group + _SPACES))
    for mark, group in (".,", ",.")
}
# Amounts, percentages, dates and times, which would make useless categories.
_QUANTITY = re.compile(
    r"[-+−(]?\s?[$€£¥]\s?[-−]?[\d., ]+\)?|[-+−]?[\d.,\s]+\s?([%$€£¥]|[A-Z]{3})|\([\d., ]+\)|[\d.,]+-"
    r"|\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?|\d{1,2}:\d\d.*|[-+−]?[\d.,]+\s[a-zµ°²/]{1,4}"
)


def is_numeric(values: Any) -> bool:
    """Whether a block's column is numbers already."""
    if isinstance(values, np.ndarray):
        return True
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return isinstance(values, pa.Array) and any(is_kind(values.type) for is_kind in kinds)


def texts(values: Any) -> list[str]:
    if isinstance(values, list):
        return values
    plain = values.tolist() if isinstance(values, np.ndarray) else values.to_pylist()
    return ["" if v is None or v != v else str(v).strip() for v in plain]


def category_key(text: str) -> str:
    """3, 3.0 and 3,0 are one category."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", fold(text))


@dataclass
class Survey:
    """What one pass over a column has shown. Each example is kept as "where: value"."""

    name: str
    numbers: int = 0
    words: int = 0
    examples: dict[str, str] = field(default_factory=dict)
    distinct: dict[str, str] = field(default_factory=dict)  # one spelling for each category key

    def add(self, block: TableRows, values: Any) -> None:
        if is_numeric(values):
            self.numbers += len(values)
            if len(self.distinct) <= MAX_CATEGORIES:
                self._note_categories(texts(values.unique()))
            return
        cells = texts(values)
        self._note_categories(dict.fromkeys(cells))
        for row, cell in enumerate(cells):
            point, comma = (bool(pattern.fullmatch(cell)) for pattern in _NUMBER.values())
            if point or comma:
                self.numbers += 1
                doubtful = "doubt," if "," in cell else "doubt." if "." in cell else ""
                kind = doubtful if point and comma else "." if point else ","
            else:
                self.words += cell.casefold() not in _MISSING
                kind = "quantity" if _QUANTITY.fullmatch(cell) else ""
                kind = "marker" if cell.casefold() in _MARKERS else kind
            if kind and kind not in self.examples:
                self.examples[kind] = f"{block.where(row)}: {cell!r} in column {self.name!r}"

    def _note_categories(self, cells: Iterable[str]) -> None:
        for cell in cells:
            if cell and len(self.distinct) <= MAX_CATEGORIES:
                key = category_key(cell)
                self.distinct.setdefault(key, key if key.lstrip("-").isdigit() else cell)

    def categories(self) -> list[str]:
        if len(self.distinct) > MAX_CATEGORIES:
            raise UsageError(
                f"Column {self.name!r} has over {MAX_CATEGORIES:,} different values, too many for "
                f"categories. If it is an identifier or free text, leave it out with --drop {self.name!r}."
            )
        keys = sorted(
            self.distinct, key=lambda k: (0, int(k), "") if re.fullmatch(r"-?\d+", k) else (1, 0, k)
        )
        return [self.distinct[key] for key in keys]


def survey(blocks: Iterable[TableRows], names: Mapping[str, str]) -> tuple[dict[str, Survey], int]:
    """Survey the named columns, and count the rows."""
    surveys, rows = {key: Survey(name) for key, name in names.items()}, 0
    for block in blocks:
        rows += len(block.positions)
        for key, column in surveys.items():
            column.add(block, block.columns[key])
    return surveys, rows


def decimal_mark(numeric: Iterable[Survey], delimiter: str, given: str | None) -> str:
    """Decide one mark for a file. A value such as 1,234 alone is never guessed at."""
    if given is not None:
        if given not in _NUMBER:
            raise UsageError(f"--decimal is . or , and not {given!r}.")
        return given
    seen = {kind: example for column in numeric for kind, example in column.examples.items()}
    if "." in seen and "," in seen:
        raise UsageError(f"Decimal points and commas are mixed. {seen['.']}, but {seen[',']}.")
    if "." in seen or "," in seen:
        return "." if "." in seen else ","
    if doubt := seen.get("doubt,") or (delimiter == ";" and seen.get("doubt.")):
        raise UsageError(
            f"{doubt} could have decimals or thousands. Pass --decimal . or --decimal ,"
        )
    return "."


def _missing(block: TableRows, row: int, name: str) -> UsageError:
    return UsageError(
        f"{block.where(row)}: the value of column {name!r} is missing. Fill it in or remove the row; "
        "nothing is dropped or imputed for you."
    )


def numbers(block: TableRows, name: str, mark: str) -> NDArray[np.float64]:
    values = block.columns[fold(name)]
    if isinstance(values, np.ndarray):
        parsed = values.astype(np.float64)
    elif is_numeric(values):
        parsed = np.array(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    else:
        cells, pattern, table = texts(values), _NUMBER[mark], _TO_PYTHON[mark]
        for row, cell in enumerate(cells):
            if not pattern.fullmatch(cell):
                if cell.casefold() in _MISSING:
                    raise _missing(block, row, name)
                raise UsageError(
                    f"{block.where(row)}: {cell!r} in column {name!r} isn't a number with the decimal "
                    f"mark {mark!r}. Mend it, or pack with --categorical {name!r} or --drop {name!r}."
                )
        parsed = np.array([float(cell.translate(table)) for cell in cells])
    if np.abs(parsed).max(initial=0) <= LARGEST_VALUE:
        return parsed
    for row in np.flatnonzero(~np.isfinite(parsed))[:1].tolist():
        if np.isnan(parsed[row]):
            raise _missing(block, row, name)
        raise UsageError(f"{block.where(row)}: the value of column {name!r} is infinite.")
    for row in np.flatnonzero(np.abs(parsed) > LARGEST_VALUE)[:1].tolist():
        raise UsageError(f"{block.where(row)}, column {name!r}: {too_large(parsed[row])}")
    return parsed


@lru_cache(maxsize=1024)
def _codes_by_key(categories: tuple[str, ...]) -> dict[str, int]:
    return {category_key(category): code for code, category in enumerate(categories)}


def codes(block: TableRows, name: str, categories: Sequence[str]) -> NDArray[np.int64]:
    cells = texts(block.columns[fold(name)])
    known = _codes_by_key(tuple(categories))
    found = {cell: known.get(category_key(cell)) for cell in dict.fromkeys(cells)}
    for cell in (cell for cell, code in found.items() if code is None):
        if not cell:
            raise _missing(block, cells.index(cell), name)
        raise UsageError(
            f"{block.where(cells.index(cell))}: {cell!r} isn't a category of column {name!r}, "
            f"which has {listing(categories)}.{suggest(cell, categories)}"
        )
    return np.array([found[cell] for cell in cells], dtype=np.int64)


def encode(block: TableRows, columns: Sequence[Column], mark: str) -> NDArray[np.float64]:
    """The block's inputs as stored: (rows, columns)."""
    parts = []
    for column in columns:
        values = block.columns[fold(column.name)]
        if column.categories:
            values = codes(block, column.name, column.categories)
        elif not isinstance(values, np.ndarray):
            values = numbers(block, column.name, mark)
        parts.append(values)
    stored = np.array(parts, dtype=np.float64)
    if not np.abs(stored).max(initial=0) <= LARGEST_VALUE:  # arrays are checked all at once
        for column in columns:
            if not column.categories:
                numbers(block, column.name, mark)  # which names the first bad value
    return stored.T.copy()
