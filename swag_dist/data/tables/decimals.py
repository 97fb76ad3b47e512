"""Whether a table writes its numbers with a decimal point or a decimal comma."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swag_dist.data.index import TableForm
from swag_dist.data.tables.cells import DIGITS, texts
from swag_dist.data.tables.rows import Cells, TableRows
from swag_dist.errors import UsageError

_USUAL_WITH = {";": ",", ",": "."}  # the decimal mark that goes with a delimiter


def decimal_mark(
    blocks: Iterable[TableRows],
    names: Iterable[str],
    delimiter: str,
    given: str | None,
    packed: TableForm | None = None,
) -> str | None:
    """Return the mark of these columns of numbers, or None if nothing shows one.

    A value such as 1,234 is never guessed at. It has the mark of the table that was `packed`, unless
    this one has another delimiter, which speaks for the other mark.
    """
    if given is not None:
        if given not in DIGITS:
            raise UsageError(f"--decimal is . or , and not {given!r}.")
        return given
    names, seen = list(names), dict[str, str]()
    for block in blocks if names else ():
        for name in names:
            for kind, row in _marks_in(block[name]).items():
                (cell,) = texts(block[name][row : row + 1])
                seen.setdefault(kind, f"{block.where(row)}: {cell!r} in column {name!r}")
        if "." in seen and "," in seen:
            raise UsageError(f"Decimal points and commas are mixed. {seen['.']}, but {seen[',']}.")
        if "." in seen or "," in seen:
            return "." if "." in seen else ","
    learned = packed.decimal if packed else None
    if packed and learned:
        if (
            not seen
            or delimiter == packed.delimiter
            or _USUAL_WITH.get(delimiter) in (None, learned)
        ):
            return learned
    elif "doubt," not in seen and not (seen and delimiter == ";"):
        return "." if seen else None
    raise UsageError(
        f"{next(iter(seen.values()))} could have decimals or thousands. Pass --decimal . or --decimal ,"
    )


def _marks_in(cells: Cells) -> dict[str, int]:
    """The first row that shows each mark, or that leaves it in doubt."""
    if isinstance(cells, np.ndarray):
        return {}
    cells = pa.array(cells, pa.string())
    point, comma = (
        np.asarray(pc.match_substring_regex(cells, rf"^[^\d.,]*{digits}(?:[eE][-+]?\d+)?[^\d.,]*$"))
        for digits in DIGITS.values()
    )
    kinds = {".": point & ~comma, ",": comma & ~point}
    for mark in ".,":
        kinds[f"doubt{mark}"] = point & comma & np.asarray(pc.match_substring(cells, mark))
    return {kind: int(rows.argmax()) for kind, rows in kinds.items() if rows.any()}
