"""Tables as a source: one pass to learn what each column is, and one to encode the rows."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from swag_dist.data.index import Column, Examples, Field, Spec
from swag_dist.data.packing import Source, Stream
from swag_dist.data.sources import cells
from swag_dist.data.sources.table_file import Table, fold, open_table
from swag_dist.errors import UsageError, listing

_FEW_CLASSES = 20  # a target of this many whole numbers or fewer is taken for classes


def _holds_numbers(survey: cells.Survey) -> bool:
    """A column of mostly numbers is numbers, so that a slip in it is named, not made a category."""
    if survey.numbers >= survey.words:
        return True
    if "quantity" in survey.examples:
        raise UsageError(
            f"{survey.examples['quantity']} is a date or has a unit. Make it a plain number, "
            f"or pack with --categorical {survey.name!r} or --drop {survey.name!r}."
        )
    if "marker" in survey.examples:
        raise UsageError(
            f"{survey.examples['marker']} looks like a missing value. Fill it in or remove the row. "
            f"If it is a category, pack with --categorical {survey.name!r}."
        )
    return False


def read_table(
    path: Path,
    test: Path | None,
    target: str | None,
    task: str | None,
    drop: Sequence[str],
    categorical: Sequence[str],
    decimal: str | None,
) -> Source:
    tables = {"train": open_table(path, [name for name in (target, *drop, *categorical) if name])}
    if target is None:
        raise UsageError(
            f"Name the column to predict with --target: {listing(tables['train'].names.values(), 30)}."
        )
    dropped, goal = set(map(fold, drop)), fold(target)
    names = {key: name for key, name in tables["train"].names.items() if key not in dropped}
    if goal not in names or len(names) < 2:
        raise UsageError(
            f"{path} needs the target and at least one more column that isn't dropped."
        )
    if test is not None:
        tables["test"] = open_table(test, names.values())
    surveys, rows = {}, {}
    for split, table in tables.items():
        surveys[split], rows[split] = cells.survey(table.blocks(), names)
        if not rows[split]:
            raise UsageError(f"{table.path} has a header, but no rows.")

    known = surveys["train"]
    as_text = set(map(fold, categorical))
    numeric = {key for key in names if key not in as_text and _holds_numbers(known[key])}
    labels = known[goal].distinct
    if task == "regression":
        numeric.add(goal)
    elif task == "classification" or (
        0 < len(labels) <= min(_FEW_CLASSES, rows["train"] / 2)
        and all(re.fullmatch(r"-?\d+", k) for k in labels)
    ):
        if goal in numeric and "marker" in known[goal].examples:
            raise UsageError(
                f"{known[goal].examples['marker']} is a missing value. Fill it in or remove the row."
            )
        numeric.discard(goal)
    marks = {
        split: cells.decimal_mark(
            [surveys[split][key] for key in names if key in numeric], table.delimiter, decimal
        )
        for split, table in tables.items()
    }
    for key in names.keys() - numeric if test else ():
        known[key].distinct = surveys["test"][key].distinct | known[key].distinct
    categories = {key: None if key in numeric else known[key].categories() for key in names}
    classes = categories.pop(goal)
    if classes is not None and len(classes) < 2:
        raise UsageError(f"The target {names[goal]!r} has only one class.")
    for key, values in categories.items():
        if values and len(values) == sum(rows.values()) > 50 and key not in as_text:
            raise UsageError(
                f"Column {names[key]!r} differs in every row. Leave it out with --drop {names[key]!r}."
            )
    # Sorted, so that the order of a file's columns changes nothing.
    columns = [Column(name=names[key], categories=categories[key]) for key in sorted(categories)]

    def stream(table: Table, mark: str) -> Iterator[Examples]:
        for block in table.blocks():
            y = (
                cells.codes(block, target, classes)
                if classes
                else cells.numbers(block, target, mark)
            )
            yield {"x": cells.encode(block, columns, mark), "y": y}

    inputs = {"x": Field(dtype="float64", shape=[len(columns)])}
    return Source(
        Spec(kind="features", inputs=inputs, columns=columns, target=names[goal], classes=classes),
        {
            split: Stream(rows[split], stream(table, marks[split]))
            for split, table in tables.items()
        },
    )
