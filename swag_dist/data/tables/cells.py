"""What a table's cells mean: gaps, numbers in either decimal style, and categories."""

import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from swag_dist.data.statistics import LARGEST_VALUE, too_large
from swag_dist.data.tables.rows import Cells, TableRows, fold
from swag_dist.errors import UsageError

GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "nat"}
NUMBER_GAPS = GAPS | {"none", "-", "–", "—", "."}  # among words these may be categories
CURRENCIES = tuple("$€£¥")
TRUTHS = {"true": "1", "false": "0"}

_SPACES = " \u00a0\u202f\u2009'’"  # group digits in either style
DIGITS = {
    mark: rf"(?:(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    for mark, group in (".,", ",.")
}
# Such as -5, 1.5e3, $5, (5), 5-, 5 %, 5 kg and 5 EUR.
_QUANTITY = {
    mark: re.compile(
        r"(?P<open>\()?(?P<sign>[-+−]?)(?:(?P<before>[$€£¥])[ \u00a0]?(?P<inner>[-−]?))?"
        rf"(?P<digits>{digits}(?:[eE][-+]?\d+)?)"
        r"(?P<after>[ \u00a0\u202f]?[%$€£¥]|[ \u00a0](?:[A-Z]{3}|[a-zµ°²/]{1,4}))?"
        r"(?(open)\)|(?P<behind>-?))",
        re.ASCII,
    )
    for mark, digits in DIGITS.items()
}
_TO_PYTHON = {
    mark: str.maketrans({mark: "."} | dict.fromkeys(group + _SPACES))
    for mark, group in (".,", ",.")
}
_GAP_SPELLINGS = pa.array(
    sorted({f(gap) for gap in NUMBER_GAPS for f in (str, str.upper, str.title)})
)


def number_text(value: Any) -> str:
    if value != value:
        return ""
    is_whole = (isinstance(value, Decimal) or abs(value) < 1e16) and value == int(value)
    return str(int(value) if is_whole else value)


def texts(cells: Cells) -> list[str]:
    if isinstance(cells, np.ndarray):
        return list(map(number_text, cells.tolist()))
    own: list[str] = cells if isinstance(cells, list) else cells.to_pylist()
    return own


def distinct(cells: Cells) -> tuple[list[str], NDArray[Any]]:
    """The different cells, and which of them each row has."""
    if isinstance(cells, np.ndarray) and cells.dtype == object:
        cells = texts(cells)
    if isinstance(cells, list):
        places: dict[str, int] = {}
        rows = np.array([places.setdefault(cell, len(places)) for cell in cells], np.intp)
        return list(places), rows
    if isinstance(cells, np.ndarray):
        values, rows = np.unique(cells, return_inverse=True)
        return texts(values), rows
    encoded = cells.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def category_key(text: str) -> str:
    """3, 3.0 and 3,0 are one category."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", fold(text))


def loose_key(key: str) -> str:
    """What is left of a category's key once a spreadsheet or JSON has made a number of it."""
    if key.isdecimal():
        return key.lstrip("0") or "0"
    return TRUTHS.get(key, key)


def quantity(cell: str, mark: str) -> tuple[float, str] | None:
    """The cell's number and its unit, which is mostly empty, or None if it holds no number."""
    if not (found := _QUANTITY[mark].fullmatch(cell)):
        return None
    value = float(found["digits"].translate(_TO_PYTHON[mark]))
    is_negative = found["sign"] in ("-", "−") or found["open"] or found["inner"] or found["behind"]
    return -value if is_negative else value, (found["before"] or "") + (
        found["after"] or ""
    ).strip()


def plain_numbers(cells: Cells, mark: str) -> NDArray[np.float64] | None:
    """The quick way, for a column that holds nothing but bare numbers and the usual gaps."""
    if isinstance(cells, np.ndarray):
        return cells.astype(np.float64)
    if isinstance(cells, list):
        return None
    if mark == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    with suppress(pa.ArrowInvalid):
        pc.cast(pc.if_else(pc.is_in(cells[:20], _GAP_SPELLINGS), None, cells[:20]), pa.float64())
        is_gap = pc.is_in(cells, _GAP_SPELLINGS)
        cells = pc.if_else(is_gap, None, cells) if is_gap.true_count else cells
        parsed: NDArray[np.float64] = pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
        return parsed
    return None


def missing(block: TableRows, row: int, name: str) -> UsageError:
    return UsageError(
        f"{block.where(row)}: the value of column {name!r} is missing. Fill it in or remove the row."
    )


def numbers(block: TableRows, name: str, mark: str, unit: str = "") -> NDArray[np.float64]:
    """With NaN for gaps. Cells may leave out the column's `unit`, unless it is a percentage."""
    cells = block[name]
    parsed = (
        None if unit == "%" and not isinstance(cells, np.ndarray) else plain_numbers(cells, mark)
    )
    if parsed is None:
        values, rows = distinct(cells)
        units = {unit} if unit == "%" else {"", unit} if unit else {"", *CURRENCIES}
        each = []
        for index, cell in enumerate(values):
            found = (math.nan, unit) if cell.casefold() in NUMBER_GAPS else quantity(cell, mark)
            if found is None or found[1] not in units:
                what = f"a number in {unit}" if unit else "a number"
                raise UsageError(
                    f"{block.where(int((rows == index).argmax()))}: {cell!r} in column {name!r} isn't "
                    f"{what} with the decimal mark {mark!r}. Mend it, or pack with "
                    f"--categorical {name!r} or --drop {name!r}."
                )
            each.append(found[0])
        parsed = np.array(each, np.float64)[rows]
    for row in np.flatnonzero(np.abs(parsed) > LARGEST_VALUE)[:1].tolist():
        if np.isinf(parsed[row]):
            raise UsageError(f"{block.where(row)}: the value of column {name!r} is infinite.")
        raise UsageError(f"{block.where(row)}, column {name!r}: {too_large(parsed[row])}")
    return parsed
