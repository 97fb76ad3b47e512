"""A block of a table's rows, and what its cells mean: missing values, numbers in either decimal style, categories."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel

from swag_dist.errors import UsageError, listing, suggest
from swag_dist.training.data.examples import LARGEST_VALUE, too_large
from swag_dist.training.data.labels import EXACT, column_key

# A column: stripped text in a list or an Arrow array, or numbers in a NumPy array with NaN for missing values.
# That array holds Python's own numbers where a float would lose digits.
Cells = Any
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "nat"}
MISSING_NUMBERS = MISSING_VALUES | {
    "none",
    "-",
    "–",
    "—",
    ".",
}  # among words these may be categories
CURRENCIES = tuple("$€£¥")

_SPACES = " \u00a0\u202f\u2009'’"  # group digits in either style
DIGITS = {
    decimal: rf"(?:(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    for decimal, group in (".,", ",.")
}
# Such as -5, 1.5e3, $5, (5), 5-, 5 %, 5 kg and 5 EUR.
_QUANTITY = {
    decimal: re.compile(
        r"(?P<open>\()?(?P<sign>[-+−]?)(?:(?P<before>[$€£¥])[ \u00a0]?(?P<inner>[-−]?))?"
        rf"(?P<digits>{digits}(?:[eE][-+]?\d+)?)"
        r"(?P<after>[ \u00a0\u202f]?[%$€£¥]|[ \u00a0](?:[A-Z]{3}|[a-zµ°²/]{1,4}))?"
        r"(?(open)\)|(?P<behind>-?))",
        re.ASCII,
    )
    for decimal, digits in DIGITS.items()
}
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_TO_PYTHON = {
    decimal: str.maketrans({decimal: "."} | dict.fromkeys(group + _SPACES))
    for decimal, group in (".,", ",.")
}
_MISSING_SPELLINGS = pa.array(
    sorted(
        {f(missing_cell) for missing_cell in MISSING_NUMBERS for f in (str, str.upper, str.title)}
    )
)
_USUAL_WITH = {";": ",", ",": "."}  # the decimal separator that goes with a delimiter
_OTHER_DECIMAL = {".": ",", ",": "."}


class TableForm(BaseModel):
    """How the packed table was saved, which is the best guess for the tables to predict."""

    encoding: str
    delimiter: str = ""
    decimal: str | None = None  # its mark, if any number showed one
    headerless_columns: int | None
    has_own_row: bool = False  # a column named `row`, from which `select` must tell its own
    groups: list[str] = []  # the columns whose rows were kept together
    time: str | None = None  # the column by which the latest rows were held out


@dataclass(frozen=True)
class TableRows:
    """A block of a table's rows.

    Its columns are keyed by `column_key`. `positions` are the rows' numbers in the file, for messages.
    """

    origin: str  # such as "data.csv, line"
    positions: Any
    columns: dict[str, Cells]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, name: str) -> Cells:
        return self.columns[column_key(name, self.columns)]

    def __contains__(self, name: str) -> bool:
        return column_key(name, self.columns) in self.columns

    def with_only(self, name: str, cells: Cells) -> "TableRows":
        """The same rows, with just this column."""
        return TableRows(self.origin, self.positions, {column_key(name): cells})

    def where(self, row: int) -> str:
        position = self.positions[row]  # which is the whole text for a row of another file
        return position if isinstance(position, str) else f"{self.origin} {position}"

    def select(self, chosen: NDArray[np.bool_]) -> "TableRows":
        """The rows of a file's block that the mask marks."""
        if chosen.all():
            return self
        columns = {
            key: cells[chosen] if isinstance(cells, np.ndarray) else cells.filter(chosen)
            for key, cells in self.columns.items()
        }
        return TableRows(self.origin, np.asarray(self.positions)[chosen], columns)

    @classmethod
    def join(cls, blocks: Sequence["TableRows"]) -> "TableRows":
        def joined(parts: list[Cells]) -> Cells:
            return (np.concatenate if isinstance(parts[0], np.ndarray) else pa.concat_arrays)(parts)

        columns = {key: joined([b.columns[key] for b in blocks]) for key in blocks[0].columns}
        return cls(blocks[0].origin, np.concatenate([b.positions for b in blocks]), columns)


def name_columns(header: Sequence[str], wanted: Collection[str], origin: object) -> dict[str, str]:
    """Map each column's key to its name in the header, which must have the `wanted` ones."""
    names: dict[str, str] = {}
    uses = Counter(map(column_key, filter(None, header)))
    for name in filter(None, header):
        key = column_key(name) if uses[column_key(name)] == 1 else EXACT + name
        if key in names:
            raise UsageError(f"{origin} has two columns named {name!r}.")
        names[key] = name
    if missing := [name for name in wanted if column_key(name, names) not in names]:
        raise UsageError(
            f"{origin} has no column {listing(map(repr, missing))}.{suggest(missing[0], names.values())} "
            f"Its header has: {listing(names.values(), 20)}."
        )
    return names


def number_text(value: Any) -> str:
    """Write a number as a cell would hold it. NaN is empty."""
    if value != value:
        return ""
    is_whole = (isinstance(value, Decimal) or abs(value) < 1e16) and value == int(value)
    return str(int(value) if is_whole else value)


def typed_text(value: Any, decimal: str) -> str:
    """Write a typed number as text that reads back as the same number, given the `decimal` separator."""
    return number_text(value).replace(".", decimal)


def texts(cells: Cells) -> list[str]:
    """Return a column's cells as text."""
    if isinstance(cells, np.ndarray):
        return list(map(number_text, cells.tolist()))
    written: list[str] = cells if isinstance(cells, list) else cells.to_pylist()
    return written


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


def quantity(cell: str, decimal: str) -> tuple[float, str] | None:
    """The cell's number and its unit, which is mostly empty, or None if it holds no number."""
    if not (found := _QUANTITY[decimal].fullmatch(cell.translate(_FROM_FULL_WIDTH))):
        return None
    value = float(found["digits"].translate(_TO_PYTHON[decimal]))
    is_negative = found["sign"] in ("-", "−") or found["open"] or found["inner"] or found["behind"]
    unit = (found["before"] or "") + (found["after"] or "").strip()
    return -value if is_negative else value, unit


def plain_numbers(cells: Cells, decimal: str) -> NDArray[np.float64] | None:
    """Parse a column quickly, or return None unless it holds only bare numbers and the usual missing values."""
    if isinstance(cells, np.ndarray):
        return cells.astype(np.float64)
    if isinstance(cells, list):
        return None
    if decimal == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    with suppress(pa.ArrowInvalid):
        pc.cast(
            pc.if_else(pc.is_in(cells[:20], _MISSING_SPELLINGS), None, cells[:20]), pa.float64()
        )
        is_missing = pc.is_in(cells, _MISSING_SPELLINGS)
        cells = pc.if_else(is_missing, None, cells) if is_missing.true_count else cells
        parsed: NDArray[np.float64] = pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
        return parsed
    return None


def missing(block: TableRows, row: int, name: str) -> UsageError:
    """The error for a missing value where one is needed."""
    return UsageError(
        f"{block.where(row)}: the value of column {name!r} is missing. Fill it in or remove the row."
    )


def is_word(cell: str) -> bool:
    """Whether the cell is neither a number, with either decimal separator, nor a missing value."""
    return not (cell.casefold() in MISSING_NUMBERS or quantity(cell, ".") or quantity(cell, ","))


def numbers_and_words(
    block: TableRows, name: str, decimal: str, unit: str = ""
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Read a numeric column: its values, with NaN where there is none, and which cells are words.

    Each cell is read by itself. `decimal` only settles those that could have either, such as 1,234.
    Cells may leave out the column's `unit`, unless it is a percentage.
    """
    cells, are_words = block[name], np.zeros(len(block), bool)
    parsed = (
        None if unit == "%" and not isinstance(cells, np.ndarray) else plain_numbers(cells, decimal)
    )
    if parsed is None:
        values, rows = distinct(cells)
        units = {unit} if unit == "%" else {"", unit} if unit else {"", *CURRENCIES}
        each, words = np.full(len(values), math.nan), np.zeros(len(values), bool)
        for index, cell in enumerate(values):
            if cell.casefold() in MISSING_NUMBERS:
                continue
            if (
                found := quantity(cell, decimal) or quantity(cell, _OTHER_DECIMAL[decimal])
            ) is None:
                words[index] = True
            elif found[1] in units:
                each[index] = found[0]
            else:
                what = f"a number in {unit}" if unit else "a number without a unit"
                raise _not_a_number(block, int((rows == index).argmax()), name, what)
        parsed, are_words = each[rows], words[rows]
    for row in np.flatnonzero(np.abs(parsed) > LARGEST_VALUE)[:1].tolist():
        if np.isinf(parsed[row]):
            raise UsageError(f"{block.where(row)}: the value of column {name!r} is infinite.")
        raise UsageError(f"{block.where(row)}, column {name!r}: {too_large(parsed[row])}")
    return parsed, are_words


def _not_a_number(block: TableRows, row: int, name: str, what: str) -> UsageError:
    (cell,) = texts(block[name][row : row + 1])
    return UsageError(f"{block.where(row)}: {cell!r} in column {name!r} isn't {what}.")


def numbers(block: TableRows, name: str, decimal: str, unit: str = "") -> NDArray[np.float64]:
    """The values of a column that must hold no words, such as a target or a weight."""
    parsed, are_words = numbers_and_words(block, name, decimal, unit)
    if are_words.any():
        raise _not_a_number(block, int(are_words.argmax()), name, "a number")
    return parsed


def checked_decimal(given: str | None) -> str | None:
    """Return the value of --decimal, or raise if it is no decimal separator."""
    if given not in (None, *DIGITS):
        raise UsageError(f"--decimal is . or , and not {given!r}.")
    return given


def decimal_separator(
    blocks: Iterable[TableRows],
    names: Iterable[str],
    delimiter: str,
    given: str | None,
    packed: TableForm | None = None,
    typed: str | None = None,
) -> str | None:
    """Return the decimal separator of a file's numeric columns, or None if nothing shows one.

    A value such as 1,234 is never guessed at. It has the mark that is `given`, or that of the table that
    was `packed`, unless another delimiter speaks for the other mark. If other cells contradict that, the
    file is refused. `typed` is the mark with which a workbook's own numbers were written as text.
    """
    learned = packed.decimal if packed else None
    if packed and delimiter != packed.delimiter and _USUAL_WITH.get(delimiter, learned) != learned:
        learned, is_foreign = None, learned is not None
    else:
        is_foreign = False
    known = checked_decimal(given) or learned
    expected = typed or known or ("." if delimiter == "," else None)
    names, seen = list(names), dict[str, str]()
    for block in blocks if names else ():
        for name in names:
            for kind, row in _decimals_in(block[name]).items():
                (cell,) = texts(block[name][row : row + 1])
                seen.setdefault(kind, f"{block.where(row)}: {cell!r} in column {name!r}")
        if "." in seen and "," in seen and not given:
            raise UsageError(f"Decimal points and commas are mixed. {seen['.']}, but {seen[',']}.")
        if seen.keys() & set(expected or ".,"):
            break
    shown = next((decimal for decimal in ".," if decimal in seen), None)
    if given:
        if shown not in (None, given) and given not in seen:
            raise UsageError(f"{seen[shown]} doesn't have the decimal separator {given!r}.")
        return given
    doubt = seen.get("doubt.") or seen.get("doubt,")
    if shown:
        is_disputed = expected not in (None, shown) and (
            doubt if known else f"doubt{expected}" in seen
        )
        if not is_disputed:
            return shown
    elif not doubt:
        return packed.decimal if packed else None
    elif known:
        return typed or known
    elif "doubt," not in seen and delimiter != ";" and not is_foreign:
        return "."
    raise in_doubt(str(doubt))


def in_doubt(place: str) -> UsageError:
    """The error for a number whose separator could mark decimals or thousands."""
    return UsageError(f"{place} could have decimals or thousands. Pass --decimal . or --decimal ,")


def refuse_doubtful_commas(block: TableRows, names: Iterable[str]) -> None:
    """Raise for a text such as 1,234, where nothing says what its comma means."""
    for name in names:
        if (row := _decimals_in(block[name]).get("doubt,")) is not None:
            raise in_doubt(f"{block.where(row)}: {block[name][row]!r} in column {name!r}")


def _decimals_in(cells: Cells) -> dict[str, int]:
    """The first row that shows each mark, or that leaves it in doubt."""
    if isinstance(cells, np.ndarray):
        return {}
    cells = pa.array(cells, pa.string())
    point, comma = (
        np.asarray(pc.match_substring_regex(cells, rf"^[^\d.,]*{digits}(?:[eE][-+]?\d+)?[^\d.,]*$"))
        for digits in DIGITS.values()
    )
    kinds = {".": point & ~comma, ",": comma & ~point}
    for decimal in ".,":
        kinds[f"doubt{decimal}"] = point & comma & np.asarray(pc.match_substring(cells, decimal))
    return {kind: int(rows.argmax()) for kind, rows in kinds.items() if rows.any()}
