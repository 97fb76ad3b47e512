"""Dates as numbers: a trend, and the turns of the year, the week and the day."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from swag_dist.automl.tables.cells import MISSING_NUMBERS, TableRows, distinct, texts
from swag_dist.errors import UsageError

PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}  # in days

_TIME = r"(?:(?:,? |T)\d{1,2}:\d\d.{0,20})?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_ISO = re.compile(rf"\d{{4}}([-/.])\d\d?\1\d\d?{_TIME}|\d{{4}}-(0[1-9]|1[0-2])")
_DAY_OR_MONTH = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(?:\d\d|\d{{4}}){_TIME}")
_WRITTEN = re.compile(
    rf"(?:\d\d?\.?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -](?:\d\d|\d{{4}}){_TIME}", re.IGNORECASE
)
_ZONE = re.compile(
    r"\d:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[AP]M)? ?(?P<zone>Z|(?:UTC|GMT)?(?:[-+]\d\d?(?::?\d\d)?)?)$",
    re.IGNORECASE,
)

Zone = Literal["offset", "local", "utc"]


def is_date(cell: str) -> bool:
    """Whether the cell is a date, in any form that can be read."""
    return any(form.fullmatch(cell) for form in (_ISO, _DAY_OR_MONTH, _WRITTEN))


def order_shown(cells: Sequence[str], name: str) -> str | None:
    """Find the order of day and month in these cells.

    It is `dmy` or `mdy` if they show it, `doubt` if they need it and don't, and otherwise None.
    """
    shown: dict[str, str] = {}
    for found in filter(None, map(_DAY_OR_MONTH.fullmatch, cells)):
        first, second = int(found[1]), int(found[3])
        order = "dmy" if first > 12 or found[2] == "." else "mdy" if second > 12 else "doubt"
        if first != second:
            shown.setdefault(order, found[0])
    if "dmy" in shown and "mdy" in shown:
        raise UsageError(
            f"Column {name!r} has the day first in {shown['dmy']!r}, but the month in {shown['mdy']!r}."
        )
    return next((order for order in ("dmy", "mdy", "doubt") if order in shown), None)


def in_doubt(name: str) -> UsageError:
    """The error for dates that could have the day or the month first."""
    return UsageError(
        f"The dates in column {name!r} could have the day or the month first. Write them as "
        "YYYY-MM-DD, or pack with --date-order dmy or --date-order mdy."
    )


def zone_of(cell: str) -> Zone | None:
    """Whether a time is `local`, in `utc`, or has another `offset`. None for a date without a time."""
    if not (found := _ZONE.search(cell)):
        return None
    if not found["zone"]:
        return "local"
    return "offset" if re.search("[1-9]", found["zone"]) else "utc"


def zone_shown(cells: Sequence[str], name: str) -> Zone | None:
    """Find the `zone_of` a training column's times."""
    zones = {zone_of(cell): cell for cell in filter(is_date, cells)}
    if "local" in zones and "offset" in zones:
        raise UsageError(
            f"Column {name!r} has a time zone in {zones['offset']!r}, but none in {zones['local']!r}. "
            "Give all its times an offset, or none."
        )
    return next((zone for zone in get_args(Zone) if zone in zones), None)


def check_zones(block: TableRows, name: str, trained: Zone | None) -> None:
    """Raise for a time that would be shifted by an unknown number of hours against those of training."""
    if trained not in ("local", "offset"):
        return
    values, rows = distinct(block[name])
    for index, cell in enumerate(values):
        if {zone_of(cell), trained} == {"local", "offset"} and is_date(cell):
            problem = (
                "has a time zone, but the training times had none. Write it in their local time"
                if trained == "local"
                else "has no time zone, but the training times had one. Add its offset, as in +01:00"
            )
            row = int((rows == index).argmax())
            raise UsageError(f"{block.where(row)}: {cell!r} in column {name!r} {problem}.")


def refuse_doubtful_order(block: TableRows, name: str) -> None:
    """Raise for a date such as 03/04/2024, where its neighbours mustn't say which is the month."""
    values, rows = distinct(block[name])
    for index, cell in enumerate(values):
        if order_shown([cell], name) == "doubt":
            raise UsageError(f"{block.where(int((rows == index).argmax()))}: {in_doubt(name)}")


def days(block: TableRows, name: str, order: str | None) -> NDArray[np.float64]:
    """The days since 1970 of a column that must hold nothing but dates and missing values."""
    parsed, are_words = days_and_words(block, name, order)
    if are_words.any():
        row = int(are_words.argmax())
        (cell,) = texts(block[name][row : row + 1])
        raise UsageError(f"{block.where(row)}: {cell!r} in column {name!r} isn't a date.")
    return parsed


def days_and_words(
    block: TableRows, name: str, order: str | None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Read a column of dates: the days since 1970, or NaN, and which cells are no dates.

    A time with a zone is converted to UTC.
    """
    values, rows = distinct(block[name])
    shown = order_shown(values, name)
    if shown == "doubt" and order is None:
        first = next(index for index, cell in enumerate(values) if _DAY_OR_MONTH.fullmatch(cell))
        raise UsageError(f"{block.where(int((rows == first).argmax()))}: {in_doubt(name)}")
    if order and shown not in (None, "doubt", order):
        raise UsageError(
            f"{block.origin.rpartition(',')[0] or 'The table'} has dates in the order {shown} in column "
            f"{name!r}, which was packed as {order}. Write them as YYYY-MM-DD."
        )
    cells, parsed = np.array(values, dtype=object), np.full(len(values), np.nan)
    is_iso = np.array([bool(_ISO.fullmatch(cell)) for cell in values], bool)
    is_other = np.array(
        [not iso and is_date(c) for c, iso in zip(values, is_iso, strict=True)], bool
    )
    parsed[is_iso] = _parse(cells[is_iso], format="ISO8601")
    is_left = is_iso & np.isnan(parsed)
    parsed[is_left] = _parse(cells[is_left], format="mixed")
    parsed[is_other] = _parse(cells[is_other], format="mixed", dayfirst=(order or shown) == "dmy")
    are_words = np.isnan(parsed)
    are_words[are_words] = [cell.casefold() not in MISSING_NUMBERS for cell in cells[are_words]]
    for index in np.flatnonzero(are_words):
        if re.fullmatch(
            r"\d{5,}([.,]\d+)?", values[index]
        ):  # days or seconds, since who knows when
            raise UsageError(
                f"{block.where(int((rows == index).argmax()))}: {values[index]!r} in column {name!r} is a "
                "number, and no date. Format the column as dates, or write them as YYYY-MM-DD."
            )
    return parsed[rows], are_words[rows]


def _parse(cells: NDArray[Any], **options: Any) -> Any:
    if not len(cells):
        return np.empty(0)
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(cells, utc=True, errors="coerce", **options)
    return (times - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)


def turn(day: NDArray[np.float64], part: str) -> NDArray[np.float64]:
    """Return the days' place in a cycle. `part` names the cycle and a wave, as `week_sin` does."""
    period, _, wave = part.partition("_")
    angle = 2 * np.pi * (day / PERIODS[period] % 1)
    waved: NDArray[np.float64] = np.sin(angle) if wave == "sin" else np.cos(angle)
    return waved
