"""A table's target: a class, one or several numbers, or a set of labels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Spec
from swag_dist.data.labels import ignored_label
from swag_dist.data.tables import cells
from swag_dist.data.tables.encoding import codes_by_key, unknown_category
from swag_dist.data.tables.features import MAX_CATEGORIES, Spellings, kind_of, unit_of
from swag_dist.data.tables.rows import TableRows
from swag_dist.errors import UsageError

_FEW_CLASSES = 20  # a target of this many whole numbers or fewer is taken for classes
_YES, _NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
_BETWEEN_LABELS = re.compile(r"[|;,]")


def has_target(block: TableRows, names: Sequence[str], gaps: set[str]) -> NDArray[np.bool_]:
    present = np.ones(len(block), bool)
    for name in names:
        numbers = cells.plain_numbers(block[name], ".") if gaps == cells.NUMBER_GAPS else None
        if numbers is not None:
            present &= ~np.isnan(numbers)
        else:
            values, rows = cells.distinct(block[name])
            present &= np.array([cells.category_key(value) not in gaps for value in values], bool)[
                rows
            ]
    return present


def _keys(block: TableRows, name: str) -> set[str]:
    """Of its cells but the gaps: all of them, or more than classes could be."""
    values = cells.distinct(block[name])[0][: MAX_CATEGORIES + 1]
    return {cells.category_key(cell) for cell in values} - cells.NUMBER_GAPS


def guess_task(sample: TableRows, names: Sequence[str], *, categorical: bool) -> str:
    keys = [_keys(sample, name) for name in names]
    if len(names) > 1:
        return "multilabel" if all(own <= _YES | _NO for own in keys) else "regression"
    if categorical or kind_of(sample, names[0]) != "number":
        return "classification"
    are_few = 0 < len(keys[0]) <= min(_FEW_CLASSES, len(sample) / 2)
    are_whole = all(re.fullmatch(r"-?\d+", key) for key in keys[0])
    return "classification" if are_few and are_whole else "regression"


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
    values, rows = cells.distinct(block[name])
    for cell, count in zip(values, np.bincount(rows).tolist(), strict=True):
        for label in _split_labels(cell) if sets else [cell]:
            key = cells.category_key(label)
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
    task: str, names: Sequence[str], classes: list[str], sample: TableRows, mark: str
) -> dict[str, Any]:
    """The parts of a Spec that describe it."""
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
    units = [unit_of(sample, name, mark) for name in names]
    return described | {"target_units": units, "target_shape": [len(names)] * (len(names) > 1)}


def _class_codes(block: TableRows, name: str, classes: Sequence[str]) -> NDArray[np.int64]:
    known, (values, rows) = codes_by_key(tuple(classes)), cells.distinct(block[name])
    keys = map(cells.category_key, values)
    codes: NDArray[Any] = np.array(
        [known.get(key, known.get(cells.loose_key(key.removesuffix(".")), -1)) for key in keys]
    )[rows]
    if codes.min(initial=0) < 0:
        raise unknown_category(block, int(codes.argmin()), name, classes)
    return codes.astype(np.int64)


def _yes_or_no(block: TableRows, name: str) -> NDArray[Any]:
    values, rows = cells.distinct(block[name])
    keys = list(map(cells.category_key, values))
    for index, key in enumerate(keys):
        if key not in _YES | _NO:
            raise unknown_category(block, int((rows == index).argmax()), name, ["0", "1"])
    marks: NDArray[Any] = np.array([key in _YES for key in keys])[rows]
    return marks


def _label_sets(block: TableRows, name: str, labels: Sequence[str]) -> NDArray[Any]:
    known, (values, rows) = codes_by_key(tuple(labels)), cells.distinct(block[name])
    marks = np.zeros((len(values), len(labels)), bool)
    for index, cell in enumerate(values):
        for key in map(cells.category_key, _split_labels(cell)):
            if (code := known.get(key, known.get(key.removesuffix(".")))) is None:
                raise unknown_category(block, int((rows == index).argmax()), name, labels)
            marks[index, code] = True
    each: NDArray[Any] = marks[rows]
    return each


def encode_target(block: TableRows, spec: Spec, mark: str) -> NDArray[Any]:
    """Every row must have one."""
    names = spec.target_names
    if spec.classes:
        return _class_codes(block, names[0], spec.classes)
    if spec.labels and len(names) == 1:
        return _label_sets(block, names[0], spec.labels).astype(np.uint8)
    if spec.labels:
        return np.stack([_yes_or_no(block, name) for name in names], 1).astype(np.uint8)
    columns = []
    for name, unit in zip(names, spec.target_units or [""], strict=True):
        values = cells.numbers(block, name, mark, unit)
        for row in np.flatnonzero(np.isnan(values))[:1].tolist():
            raise cells.missing(block, row, name)
        for row in np.flatnonzero(spec.log_target & (values <= 0))[:1].tolist():
            raise UsageError(
                f"{block.where(row)}: the target {name!r} is {values[row]:g}, which has no logarithm. "
                "--log-target needs targets above 0."
            )
        columns.append(values)
    return np.stack(columns, 1) if spec.target_shape else columns[0]


def target_gaps(task: str, columns: int) -> set[str]:
    """The cells that leave a row without a target. An empty list of labels is a target."""
    if task == "multilabel" and columns == 1:
        return cells.GAPS - {""}
    return cells.NUMBER_GAPS if task == "regression" else cells.GAPS
