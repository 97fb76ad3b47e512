"""A table's columns as others see them: in a request to a served model, and as a graph's inputs."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from swag_dist.automl.tables import dates
from swag_dist.automl.tables.cells import MISSING_VALUES, TableRows, name_columns
from swag_dist.automl.tables.encoding import MISSING_CATEGORY, OTHER, Column, category_codes
from swag_dist.errors import UsageError, listing
from swag_dist.training.data.examples import Examples
from swag_dist.training.data.labels import column_key, normalize_label
from swag_dist.training.data.schema.graph import GraphInput

if TYPE_CHECKING:
    from torch import Tensor


def _given(columns: Sequence[Column]) -> list[Column]:
    """One for each of the user's columns, but for free text."""
    return [column for column in columns if column.part == "value"]


def _date(day: float) -> str:
    return "" if math.isnan(day) else str(np.datetime64(round(day), "D"))


def _spelled(column: Column) -> list[str]:
    return [
        category
        for category in column.categories or ()
        if category not in (MISSING_CATEGORY, OTHER)
    ]


def row_schema(columns: Sequence[Column]) -> dict[str, dict[str, Any]]:
    """Return the JSON schema of each column in a request."""
    schema = {}
    for column in _given(columns):
        kind, description = "string", "a date, as YYYY-MM-DD"
        if column.categories:
            description = f"a category: {listing(_spelled(column), 20)}"
        elif not column.is_date:
            kind = "number"
            description = (
                f"{column.knots[0]:g} to {column.knots[-1]:g} {column.unit} in training"
                if column.knots
                else ""
            )
        schema[column.name] = {"type": [kind, "null"], "description": description}
    return schema


def example_row(columns: Sequence[Column]) -> dict[str, Any]:
    """Make up a row from each number's median, and each column's first category."""
    row: dict[str, Any] = {}
    for column in _given(columns):
        if column.categories:
            row[column.name] = next(iter(_spelled(column)), None)
        else:
            row[column.name] = _date(column.fill) if column.is_date else column.fill
    return row


def _codes(column: Column) -> dict[str, int]:
    """Of the usual ways to write each category, as a graph can't fold case."""
    keys = [*(column.categories or ()), *MISSING_VALUES]
    spellings = [
        change(spelling)
        for spelling in keys
        for change in (str, normalize_label, str.upper, str.title, str.capitalize)
    ]
    codes, are_new = category_codes(
        TableRows("", spellings, {column_key(column.name): spellings}), column
    )
    return {
        spelling: int(codes[index])
        for index, spelling in enumerate(spellings)
        if not are_new[index]
    }


def graph_inputs(columns: Sequence[Column]) -> dict[str, GraphInput]:
    """Describe an exported graph's inputs.

    Categories are strings, dates are days since 1970, and a missing number is NaN.
    """
    if texts := [column.name for column in columns if column.needs_text]:
        raise UsageError(
            f"Column {texts[0]!r} is free text, or has words among its numbers, which a graph can't read. "
            "Use swag-dist serve, or fit without that column."
        )
    return {
        column.name: GraphInput("int64", codes=_codes(column))
        if column.categories
        else GraphInput("float64")
        for column in _given(columns)
    }


def encode_in_graph(
    given: dict[str, "Tensor"], columns: Sequence[Column]
) -> tuple["Tensor", "Tensor"]:
    """Do `encoding.encode` in torch. Return the inputs (n, columns), and which rows have a new category or missing
    value.
    """
    import torch

    indicated, parts, are_new = {column.name for column in columns if column.part == "gap"}, [], []
    for column in columns:
        values = given[column.name]
        if column.categories:
            pooled = column.categories.index(OTHER) if OTHER in column.categories else -1
            is_given: Any = not column.is_open
            if column.part == "label":
                matches = values[:, None] == values.new_tensor(list(map(float, _spelled(column))))
                is_given = ~values.isnan()
                values = matches.int().argmax(1).where(matches.any(1), -1)
            parts.append(values.where(values >= 0, pooled).double())
            are_new.append((values < 0) & is_given)
            continue
        are_missing = values.isnan()
        if column.part == "gap":
            parts.append(are_missing.double())
            continue
        if column.part != "value":
            period, _, wave = column.part.partition("_")
            turns = values / values.new_tensor(dates.PERIODS[period])
            turns = (
                turns - turns.floor() + (0.25 if wave == "cos" else 0)
            )  # ONNX's cosine is float32
            values = (values.new_tensor(2 * math.pi) * turns).sin()
        parts.append(values.where(~are_missing, values.new_tensor(column.fill)))
        are_new.append(are_missing & (column.name not in indicated))
    return torch.stack(parts, 1), torch.stack(are_new, 1).any(1)


def made_up(
    columns: Sequence[Column], count: int, generator: np.random.Generator
) -> tuple[Examples, TableRows]:
    """Make up rows, both as a graph takes them and as cells.

    The last two rows have only new categories, and only missing values.
    """
    given, cells = {}, dict[str, Any]()
    keys = name_columns([column.name for column in _given(columns)], (), "The table")
    labels = {column.name: _spelled(column) for column in columns if column.part == "label"}
    for given_column in _given(columns):
        if given_column.categories:
            words = [
                *generator.choice(given_column.categories, count - 2).tolist(),
                "never seen before",
                "",
            ]
            given[given_column.name], cells[column_key(given_column.name, keys)] = (
                np.array(words, object),
                words,
            )
            continue
        usual = (
            list(map(float, labels.get(given_column.name, ())))
            or given_column.knots
            or [given_column.fill]
        )
        values = np.append(generator.choice(usual, count - 1), np.nan)
        given[given_column.name] = values = values.round() if given_column.is_date else values
        cells[column_key(given_column.name, keys)] = (
            list(map(_date, values)) if given_column.is_date else values
        )
    return given, TableRows("Row", range(count), cells)
