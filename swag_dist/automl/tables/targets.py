"""A table's target: a class, numbers or a set of labels. Rows that only sum up others have none."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from swag_dist.automl.tables import cells, dates
from swag_dist.automl.tables.cells import Cells, TableRows
from swag_dist.automl.tables.features import MAX_CATEGORIES, Spellings, type_of, unit_of
from swag_dist.errors import UsageError, listing, suggest
from swag_dist.training.data.labels import category_key, codes_by_key, ignored_label, loose_key
from swag_dist.training.data.schema.target import Target

_FEW_CLASSES = 20  # a target of this many whole numbers or fewer is taken for classes
_STRAY_SHARE = 0.05
_YES, _NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
_BETWEEN_LABELS = re.compile(r"[|;,]")
_WORDS = (
    "(grand |sub-?)?totals?|totale|totaal|sum|summe|suma|gesamt(summe|ergebnis)?|zwischensumme|"
    "average|avg|mean|mittelwert|итого|合计|总计|合計"
)
_LABEL = rf"(?i)^({_WORDS})([ :(].{{0,30}})?$|^.{{0,30}} (total|ergebnis)$"
_ROUNDING = 2e-3  # of a sum or a mean, as a spreadsheet shows it
_LEAST_ROWS, _FOOTER_ROWS = 5, 3


def has_target(block: TableRows, names: Sequence[str], are_missing: set[str]) -> NDArray[np.bool_]:
    """Mark the rows that have a value in each target column."""
    present = np.ones(len(block), bool)
    for name in names:
        numbers = (
            cells.plain_numbers(block[name], ".") if are_missing == cells.MISSING_NUMBERS else None
        )
        if numbers is not None:
            present &= ~np.isnan(numbers)
        else:
            values, rows = cells.distinct(block[name])
            is_filled = np.array([category_key(value) not in are_missing for value in values], bool)
            present &= is_filled[rows]
    return present


def _keys(block: TableRows, name: str) -> set[str]:
    """Of its cells but the missing values: all of them, or more than classes could be."""
    values = cells.distinct(block[name])[0][: MAX_CATEGORIES + 1]
    return {category_key(cell) for cell in values} - cells.MISSING_NUMBERS


def guess_task(sample: TableRows, names: Sequence[str], *, categorical: bool) -> str:
    """Guess the task from the targets alone. A few whole numbers are classes, until their order is found to help."""
    keys = [_keys(sample, name) for name in names]
    if len(names) > 1:
        return (
            "multilabel" if all(column_keys <= _YES | _NO for column_keys in keys) else "regression"
        )
    if categorical or type_of(sample, names[0]) != "number":
        return "classification"
    are_few = 0 < len(keys[0]) <= min(_FEW_CLASSES, len(sample) / 2)
    are_whole = all(re.fullmatch(r"-?\d+", key) or cells.is_word(key) for key in keys[0])
    return "classification" if are_few and are_whole else "regression"


def words_among_numbers(block: TableRows, names: Sequence[str]) -> dict[str, int]:
    """The words in numeric targets, with their rows. They leave a row without a target, if they are rare."""
    found = Counter[str]()
    for name in names:
        if cells.plain_numbers(block[name], ".") is None:
            values, rows = cells.distinct(block[name])
            counts = zip(values, np.bincount(rows).tolist(), strict=True)
            found.update({cell: count for cell, count in counts if cells.is_word(cell)})
    return dict(found) if found.total() <= max(1, _STRAY_SHARE * len(block)) else {}


def ignored_class(sample: TableRows, name: str, given: int | None) -> set[str]:
    """The cells that stand for no label, such as -100. `given` is --ignore."""
    keys = _keys(sample, name)
    labels = [int(key) for key in keys if re.fullmatch(r"-?\d+", key)]
    label = ignored_label(labels if len(labels) == len(keys) else (), given)
    return set() if label is None else {str(label)}


def _split_labels(cell: str) -> list[str]:
    """From `a|b`, `a, b`, or a list as Python or JSON writes it."""
    parts = (part.strip(" '\"") for part in _BETWEEN_LABELS.split(cell.strip("[]")))
    return [part for part in parts if part]


def count_classes(spellings: Spellings, block: TableRows, name: str, *, sets: bool) -> None:
    """Add the labels in a block of rows to the `spellings`."""
    values, rows = cells.distinct(block[name])
    for cell, count in zip(values, np.bincount(rows).tolist(), strict=True):
        for label in _split_labels(cell) if sets else [cell]:
            key = category_key(label)
            if key not in spellings.counts and key.removesuffix(".") in spellings.counts:
                spellings.written[key.removesuffix(".")].append(label)
                spellings.written[key[:-1]] = list(dict.fromkeys(spellings.written[key[:-1]]))
            else:
                spellings.add(label, count)
    if len(spellings.counts) > MAX_CATEGORIES:
        raise UsageError(
            f"The target {name!r} has over {MAX_CATEGORIES:,} different values, too many for classes. "
            "If they are numbers to predict, pack with --task regression."
        )


def describe_target(
    task: str, names: Sequence[str], classes: list[str], sample: TableRows, decimal: str
) -> dict[str, Any]:
    """The fields of `Target` that describe it."""
    described: dict[str, Any] = {"target": ", ".join(names), "targets": list(names)}
    if task == "classification":
        if len(classes) < 2:
            raise UsageError(f"The target {names[0]!r} has only one class.")
        return described | {"classes": classes}
    if task == "multilabel":
        labels = list(names) if len(names) > 1 else classes
        if not labels:
            raise UsageError(f"The target {names[0]!r} holds no labels.")
        return described | {"labels": labels, "target_shape": [len(labels)]}
    units = [unit_of(sample, name, decimal) for name in names]
    return described | {"target_units": units, "target_shape": [len(names)] * (len(names) > 1)}


def _class_codes(block: TableRows, name: str, classes: Sequence[str]) -> NDArray[np.int64]:
    known, (values, rows) = codes_by_key(tuple(classes)), cells.distinct(block[name])
    keys = map(category_key, values)
    codes: NDArray[Any] = np.array(
        [known.get(key, known.get(loose_key(key.removesuffix(".")), -1)) for key in keys]
    )[rows]
    if codes.min(initial=0) < 0:
        raise _unknown_category(block, int(codes.argmin()), name, classes)
    return codes.astype(np.int64)


def _yes_or_no(block: TableRows, name: str) -> NDArray[Any]:
    values, rows = cells.distinct(block[name])
    keys = list(map(category_key, values))
    for index, key in enumerate(keys):
        if key not in _YES | _NO:
            raise _unknown_category(block, int((rows == index).argmax()), name, ["0", "1"])
    marks: NDArray[Any] = np.array([key in _YES for key in keys])[rows]
    return marks


def _label_sets(block: TableRows, name: str, labels: Sequence[str]) -> NDArray[Any]:
    known, (values, rows) = codes_by_key(tuple(labels)), cells.distinct(block[name])
    marks = np.zeros((len(values), len(labels)), bool)
    for index, cell in enumerate(values):
        for key in map(category_key, _split_labels(cell)):
            if (code := known.get(key, known.get(key.removesuffix(".")))) is None:
                raise _unknown_category(block, int((rows == index).argmax()), name, labels)
            marks[index, code] = True
    each: NDArray[Any] = marks[rows]
    return each


def encode_target(block: TableRows, spec: Target, decimal: str) -> NDArray[Any]:
    """Return the rows' targets as they are stored. Every row must have one."""
    names = spec.target_names
    if spec.classes:
        return _class_codes(block, names[0], spec.classes)
    if spec.labels and len(names) == 1:
        return _label_sets(block, names[0], spec.labels).astype(np.uint8)
    if spec.labels:
        return np.stack([_yes_or_no(block, name) for name in names], 1).astype(np.uint8)
    columns = []
    for name, unit in zip(names, spec.target_units or [""], strict=True):
        values = cells.numbers(block, name, decimal, unit)
        for row in np.flatnonzero(np.isnan(values))[:1].tolist():
            raise cells.missing(block, row, name)
        for row in np.flatnonzero(spec.log_target & (values <= 0))[:1].tolist():
            raise UsageError(
                f"{block.where(row)}: the target {name!r} is {values[row]:g}, which has no logarithm. "
                "--log-target needs targets above 0."
            )
        columns.append(values)
    return np.stack(columns, 1) if spec.target_shape else columns[0]


def missing_targets(task: str, columns: int) -> set[str]:
    """The cells that leave a row without a target. An empty list of labels is a target."""
    if task == "multilabel" and columns == 1:
        return cells.MISSING_VALUES - {""}
    return cells.MISSING_NUMBERS if task == "regression" else cells.MISSING_VALUES


def labelled_as_total(block: TableRows) -> NDArray[np.bool_]:
    """The rows that have a cell such as `Total` or `North total`."""
    found = np.zeros(len(block), bool)
    for column in block.columns.values():
        if isinstance(column, np.ndarray) or not len(column):
            continue
        has_letters = np.frombuffer(column.buffers()[2], np.uint8).max(initial=0) >= ord("A")
        if has_letters:
            values = column.unique()
            found |= np.asarray(
                pc.is_in(column, values.filter(pc.match_substring_regex(values, _LABEL)))
            )
    return found


def is_row_of_units(
    block: TableRows,
    numeric: Sequence[str],
    others: Sequence[str],
    is_usual: Callable[[str, str], bool],
) -> bool:
    """Whether the first row names the units: it has words, but no number, in the `numeric` columns.

    `is_usual` says whether a cell of one of the `others` is a value that real rows have.
    """
    first = {name: cells.texts(block[name][:1])[0] for name in (*numeric, *others)}
    filled = {
        name: cell for name, cell in first.items() if cell.casefold() not in cells.MISSING_NUMBERS
    }
    if len(block) < 2:
        return False
    if not filled:  # a dash is the unit of a number that has none
        return len(first) > 1 and "-" in first.values()
    words = [name for name in numeric if name in filled]
    if not words or any(is_usual(name, filled[name]) for name in filled.keys() - numeric):
        return False
    if not all(cells.is_word(filled[name]) and not dates.is_date(filled[name]) for name in words):
        return False
    return len(words) > 1 or len(filled) < len(first)


def _numbers(column: Cells, decimal: str) -> NDArray[np.float64]:
    """With NaN for whatever is no number."""
    if (plain := cells.plain_numbers(column, decimal)) is not None:
        return plain
    values, rows = cells.distinct(column)
    found = [cells.quantity(cell, decimal) for cell in values]
    each: NDArray[np.float64] = np.array(
        [quantity[0] if quantity else np.nan for quantity in found]
    )[rows]
    return each


def _sums_up(value: float, others: NDArray[Any]) -> bool:
    others = others[np.isfinite(others)]
    if len(others) < 2 or value == 0:
        return False
    return bool(np.isclose(value, [others.sum(), others.mean()], _ROUNDING).any())


def totals(targets: Cells, labelled: NDArray[np.bool_], decimal: str) -> NDArray[np.bool_]:
    """Mark the totals among all rows of a table, from a target's column and `labelled_as_total`.

    `Total` can be a category like any other. So the label counts only if it is in the last rows
    alone, or if most rows that have it hold the sum or mean of the rows before or after them.
    """
    y, rows = _numbers(targets, decimal), np.flatnonzero(labelled)
    ordinary = np.where(labelled, np.nan, y)
    found = labelled.copy()
    last = labelled[len(y) - min(len(rows), _FOOTER_ROWS) :]
    is_footer = len(y) >= _LEAST_ROWS and last.sum() == len(rows)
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


def _unknown_category(block: TableRows, row: int, name: str, known: Sequence[str]) -> UsageError:
    cell = cells.texts(block[name][row : row + 1])[0]
    if not cell:
        return cells.missing(block, row, name)
    return UsageError(
        f"{block.where(row)}: {cell!r} isn't a category of column {name!r}, "
        f"which has {listing(known)}.{suggest(cell, known)}"
    )


def ends_in_a_total(blocks: Iterable[TableRows], numeric: Sequence[str], decimal: str) -> bool:
    """Whether the last row has, in one of the `numeric` columns, the sum or the mean of all the others."""
    sums, counts, last = np.zeros((3, len(numeric)))
    for block in blocks:
        values = np.array([_numbers(block[name], decimal) for name in numeric])
        sums, counts = sums + np.nansum(values, 1), counts + np.isfinite(values).sum(1)
        last = values[:, -1]
    others = np.array([sums - last, (sums - last) / (counts - 1).clip(1)])
    return bool((np.isclose(others, last, rtol=1e-3) & (counts > 3) & (last != 0)).any())
