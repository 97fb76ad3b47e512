"""Sorts new examples into periods, by a column of dates or numbers."""

import math
import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from swag_dist.automl.tables import cells, dates
from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.triage.watch import Tally
from swag_dist.errors import UsageError
from swag_dist.training.data.examples import COPIED, ROW, Examples
from swag_dist.training.data.labels import column_key

_MOST_PERIODS, _MOST_MOMENTS = 36, 20_000
_LEAST_TIMESTAMP = 1e8  # seconds since 1970. Larger ones are thousandths, millionths and so on.
_COMPACT_DATE = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)$"


class Periods:
    """Sorts examples into periods of time, with a tally for each day or number.

    `order` is that of day and month, if it is known.
    """

    def __init__(self, column: str, order: str | None) -> None:
        self._column, self._order, self._are_dates = column, order, True
        self._tallies: dict[float, Tally] = {}

    def moments(self, block: Examples) -> NDArray[np.float64]:
        """Return each example's time, or NaN where it is missing."""
        texts = [re.sub(_COMPACT_DATE, r"\1-\2-\3", cell) for cell in block[COPIED + self._column]]
        rows = TableRows("Row", block[ROW] - 1, {column_key(self._column): texts})
        if any(map(dates.is_date, texts)):
            self._order = self._order or dates.order_shown(texts, self._column)
            if self._order == "doubt":
                raise UsageError(
                    f"--time {self._column} could have the day or the month first. Write it as YYYY-MM-DD."
                )
            return np.floor(dates.days(rows, self._column, self._order))
        numbers: NDArray[np.float64] = np.array([self._number(text) for text in texts])
        if (largest := np.nanmax(numbers, initial=0)) > _LEAST_TIMESTAMP:
            in_a_day: float = 86_400 * 1000.0 ** int(math.log(largest / _LEAST_TIMESTAMP, 1000))
            return np.floor(numbers / in_a_day)
        self._are_dates &= bool(np.isnan(numbers).all())
        return numbers

    def _number(self, text: str) -> float:
        if text.casefold() in cells.MISSING_NUMBERS:
            return math.nan
        found = cells.quantity(text, ".") or cells.quantity(text, ",")
        if found is None or not math.isfinite(found[0]):
            raise UsageError(
                f"--time {self._column} should hold dates or numbers, but has {text!r}."
            )
        return found[0]

    def add(self, moment: float, tally: Tally) -> None:
        self._tallies.setdefault(moment, Tally()).add(tally)
        if len(self._tallies) > _MOST_MOMENTS:
            raise UsageError(
                f"--time {self._column} has over {_MOST_MOMENTS:,} different values. Name a column of dates."
            )

    def merged(self) -> dict[str, Tally]:
        """Merge the tallies into the shortest periods of which there aren't too many, by name and in order."""
        if not self._tallies:
            raise UsageError(f"--time {self._column} is empty in every row.")
        moments, merged = sorted(self._tallies), dict[str, Tally]()
        for name, moment in zip(self._names(moments), moments, strict=True):
            merged.setdefault(name, Tally()).add(self._tallies[moment])
        return merged

    def _names(self, moments: list[float]) -> Any:
        if not self._are_dates:
            step = -(-len(moments) // _MOST_PERIODS)
            return [f"{moments[index - index % step]:.10g}" for index in range(len(moments))]
        days = pd.DatetimeIndex(np.array(moments, np.int64).astype("datetime64[D]"))
        for length in "DWMQY":
            if len(set(periods := days.to_period(length))) <= _MOST_PERIODS:
                break
        return periods.start_time.strftime("%Y-%m-%d") if length == "W" else periods.astype(str)
