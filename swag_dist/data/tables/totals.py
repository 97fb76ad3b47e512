"""Finds the rows in which a spreadsheet sums up the others, which are no examples."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from swag_dist.data.tables import cells
from swag_dist.data.tables.rows import Cells, TableRows

_WORDS = (
    "(grand |sub-?)?totals?|totale|totaal|sum|summe|suma|gesamt(summe|ergebnis)?|zwischensumme|"
    "average|avg|mean|mittelwert|итого|合计|总计|合計"
)
_LABEL = rf"(?i)^({_WORDS})([ :(].{{0,30}})?$|^.{{0,30}} (total|ergebnis)$"
_ROUNDING = 2e-3  # of a sum or a mean, as a spreadsheet shows it
_LEAST_ROWS, _FOOTER_ROWS = 5, 3


def labelled_as_total(block: TableRows) -> NDArray[np.bool_]:
    """The rows that have a cell such as `Total` or `North total`."""
    found = np.zeros(len(block), bool)
    for column in block.columns.values():
        if isinstance(column, np.ndarray) or not len(column):
            continue
        if np.frombuffer(column.buffers()[2], np.uint8).max(initial=0) >= ord(
            "A"
        ):  # it has letters
            values = column.unique()
            found |= np.asarray(
                pc.is_in(column, values.filter(pc.match_substring_regex(values, _LABEL)))
            )
    return found


def _numbers(column: Cells, mark: str) -> NDArray[np.float64]:
    """With NaN for whatever is no number."""
    if (plain := cells.plain_numbers(column, mark)) is not None:
        return plain
    values, rows = cells.distinct(column)
    found = [cells.quantity(cell, mark) for cell in values]
    each: NDArray[np.float64] = np.array([own[0] if own else np.nan for own in found])[rows]
    return each


def _sums_up(value: float, others: NDArray[Any]) -> bool:
    others = others[np.isfinite(others)]
    if len(others) < 2 or value == 0:
        return False
    return bool(np.isclose(value, [others.sum(), others.mean()], _ROUNDING).any())


def totals(targets: Cells, labelled: NDArray[np.bool_], mark: str) -> NDArray[np.bool_]:
    """Mark the totals among all rows of a table, from a target's column and `labelled_as_total`.

    `Total` can be a category like any other. So the label counts only if it is in the last rows
    alone, or if most rows that have it hold the sum or mean of the rows before or after them.
    """
    y, rows = _numbers(targets, mark), np.flatnonzero(labelled)
    ordinary = np.where(labelled, np.nan, y)
    found = labelled.copy()
    is_footer = len(y) >= _LEAST_ROWS and labelled[
        len(y) - min(len(rows), _FOOTER_ROWS) :
    ].sum() == len(rows)
    if not is_footer:
        runs = [ordinary[start + 1 : stop] for start, stop in pairwise([-1, *rows, len(y)])]
        whole = np.isclose(y[rows], np.nansum(ordinary), _ROUNDING) & (y[rows] != 0)
        fitting = [
            is_whole or _sums_up(y[row], before) or _sums_up(y[row], after)
            for row, is_whole, (before, after) in zip(rows, whole, pairwise(runs), strict=True)
        ]
        if 2 * sum(fitting) <= len(rows):
            found[:] = False
    known = np.flatnonzero(np.isfinite(y) & ~found)
    for row in known[[0, -1]] if len(known) > _LEAST_ROWS else ():  # a total without a label
        others = y[known[known != row]]
        stands_out = abs(y[row]) > 2 * np.abs(others).max()
        found[row] |= stands_out and np.isclose(y[row], others.sum(), _ROUNDING)
    return found
