"""`FromTable`: reads new rows for a prediction, from a file, a DataFrame, or plain dicts and lists."""

import math
from abc import abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import chain, pairwise
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa

from swag_dist.automl.tables import cells, dates
from swag_dist.automl.tables.cells import (
    Cells,
    TableForm,
    TableRows,
    decimal_separator,
    name_columns,
)
from swag_dist.automl.tables.csv_file import DelimitedTable
from swag_dist.automl.tables.files import TABLE_SUFFIXES, open_table
from swag_dist.automl.tables.holding_out import id_keys
from swag_dist.automl.tables.targets import (
    encode_target,
    ends_in_a_total,
    labelled_as_total,
    totals,
)
from swag_dist.automl.tables.workbook import Workbook
from swag_dist.errors import UsageError, listing
from swag_dist.training.data.examples import COPIED, GROUP, Examples
from swag_dist.training.data.labels import column_key
from swag_dist.training.data.options import InputOptions, SourceOptions
from swag_dist.training.data.spec import Spec

_FEW_ROWS = 64  # up to which a DataFrame is quicker to read whole than by column


class FromTable(Spec):
    """What the kinds share that are packed from a table."""

    flags: ClassVar[set[str]] = {
        "more", "test", "target", "task", "ignore", "log_target", "drop", "categorical", "numeric", "group",
        "time", "weight", "decimal", "date_order", "encoding", "no_header", "text", "tokenizer",
    }  # fmt: skip

    table: TableForm

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return path.is_file() and path.suffix.lower() in TABLE_SUFFIXES

    @property
    def time_column(self) -> str | None:
        return self.table.time

    @property
    def has_own_row(self) -> bool:
        return self.table.has_own_row

    @property
    def numeric_names(self) -> list[str]:
        """The inputs that are numbers, and so have a decimal separator."""
        return []

    @property
    def date_names(self) -> list[str]:
        return []

    @property
    def percent_names(self) -> list[str]:
        """The inputs and targets that were percentages in training."""
        units = zip(self.target_names, self.target_units, strict=False)
        return [name for name, unit in units if unit == "%"]

    def begins_with_units(self, block: TableRows) -> bool:
        """Whether the first row only gives each column's unit."""
        return False

    @abstractmethod
    def encode(self, block: TableRows, decimal: str) -> Examples:
        """The rows' inputs, for a prediction."""

    @abstractmethod
    def for_packing(self, block: TableRows, decimal: str) -> Iterator[Examples]:
        """The rows' inputs as they are stored, in one part or several."""

    def read_path(self, path: Path, options: InputOptions) -> Iterator[Examples]:
        if not FromTable.recognises(path, SourceOptions()):
            raise self.refusal(path)
        targets, form = self.target_names if options.labelled else [], self.table
        wanted, width = [*self.input_names, *options.keep, *targets], form.headerless_columns
        table = open_table(
            path,
            () if width else wanted,
            options.encoding,
            learned_encoding=form.encoding,
            header=not width,
            decimal=options.decimal or form.decimal,
        )
        numeric = self.numeric_names + (targets if self.task == "regression" else [])
        if isinstance(table, DelimitedTable):
            table.keeps_empty_rows = options.keeps_rows
        if isinstance(table, Workbook) and not width:
            table.fractions = [name for name in numeric if name not in self.percent_names]
        names = (
            self._numbered(table, width)
            if width and isinstance(table, DelimitedTable)
            else table.names
        )
        keys = name_columns(list(names.values()), wanted, path)
        _check_distinct([*self.input_names, *targets], keys, path)
        kept = {column_key(name, keys): name for name in options.keep}
        options = replace(options, keep=list((names if options.keeps_all else kept).values()))

        def blocks() -> Iterator[TableRows]:
            for block in table.blocks():
                columns = [block.columns[key] for key in names]
                yield replace(block, columns=dict(zip(keys, columns, strict=True)))

        delimiter = table.delimiter if len(names) > 1 and not table.typed_decimal else ""
        decimal = decimal_separator(
            blocks(), numeric, delimiter, options.decimal, form, table.typed_decimal
        )
        decimal = decimal or "."
        if targets:
            _refuse_totals(blocks(), targets[0], decimal)
        for index, (block, following) in enumerate(pairwise(chain(blocks(), [None]))):
            assert block is not None
            if not index and not options.keeps_rows and self.begins_with_units(block):
                options.warn(
                    f"{block.where(0)} holds units and no values, so that 1 row is left out."
                )
                block = block.select(np.arange(len(block)) > 0)
            may_end_in_total = following is None and numeric and not options.keeps_rows
            if (
                may_end_in_total
                and labelled_as_total(block)[-1:].any()
                and ends_in_a_total(blocks(), numeric, decimal)
            ):
                last = len(block) - 1
                options.warn(
                    f"{block.where(last)} is a total of the others, so that 1 row is left out."
                )
                block = block.select(np.arange(len(block)) < last)
            if len(block):
                yield self._examples(block, options, decimal)

    def _numbered(self, table: DelimitedTable, width: int) -> dict[str, str]:
        """The names of a headerless file's columns, which may lack the targets of the packed file."""
        numbers = [str(number + 1) for number in range(width)]
        if len(table.names) != width:
            numbers = [number for number in numbers if number not in self.target_names]
        if len(table.names) != len(numbers):
            raise UsageError(
                f"This run's table had no header and {width} columns, or {len(numbers)} without the target, "
                f"but {table.path} has {len(table.names)}."
            )
        return dict(zip(table.names, numbers, strict=True))

    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        wanted, learned = (
            self.input_names,
            cells.checked_decimal(options.decimal) or self.table.decimal,
        )
        if isinstance(inputs, np.ndarray):
            raise UsageError(f"This run takes a table with named columns: {listing(wanted, 20)}.")
        given = named_columns(inputs)
        if self.table.headerless_columns and given and given[0][0] == 0:
            raise UsageError("This run's columns are numbered from 1, but the table's from 0.")
        names = name_columns(
            [str(name) for name, _ in given], [*wanted, *options.keep], "The table"
        )
        if options.keeps_all:
            options = replace(options, keep=list(names.values()))
        _check_distinct(wanted, names, "The table")
        used = {column_key(name, names) for name in (*wanted, *options.keep, *self.table.groups)}
        columns = {}
        for name, values in given:
            if (key := column_key(str(name), names)) in used:
                columns[key] = _cells(values, learned or ".")
        if rows := len(given[0][1]):
            # These rows may come from anywhere, so none has a say in how another is read.
            block = TableRows("Row", range(rows), columns)
            if not learned:
                cells.refuse_doubtful_commas(block, self.numeric_names)
            for name in self.date_names:
                if not self.date_order(name):
                    dates.refuse_doubtful_order(block, name)
            yield self._examples(block, options, learned or ".")

    def _examples(self, block: TableRows, options: InputOptions, decimal: str) -> Examples:
        examples = {COPIED + n: np.array(cells.texts(block[n]), dtype=object) for n in options.keep}
        examples |= self.encode(block, decimal)
        if options.labelled:
            examples["y"] = encode_target(block, self, decimal)
        if self.table.groups and self.table.groups[0] in block:
            examples[GROUP] = id_keys(block, self.table.groups[0])
        return examples


def _check_distinct(wanted: Sequence[str], keys: Container[str], origin: object) -> None:
    """Raise if one column would stand for two whose names differ only in case."""
    found: dict[str, str] = {}
    for name in wanted:
        if (other := found.setdefault(column_key(name, keys), name)) != name:
            raise UsageError(
                f"{origin} needs both columns {other!r} and {name!r}, but has only one."
            )


def _refuse_totals(blocks: Iterator[TableRows], target: str, decimal: str) -> None:
    parts, labels = [], []
    for block in blocks:
        parts.append(block.with_only(target, block[target]))
        labels.append(labelled_as_total(block))
    if parts:
        whole = TableRows.join(parts)
        for row in np.flatnonzero(totals(whole[target], np.concatenate(labels), decimal))[
            :1
        ].tolist():
            raise UsageError(
                f"{whole.where(row)} is a total of other rows, and no example. Remove it."
            )


def texts_as_table(inputs: Any, column: str) -> Any:
    """A plain sequence of texts is that one column. Anything else is returned as it is."""
    if not isinstance(inputs, list | tuple | pd.Series | np.ndarray):
        return inputs
    rows = list(inputs)
    return rows if rows and isinstance(rows[0], dict) else {column: rows}


def named_columns(table: Any) -> Sequence[tuple[Any, Any]]:
    """Return the name and values of each column of a DataFrame, dict or list.

    Plain lists skip pandas, which would take most of the time of a one-row request.
    """
    if isinstance(table, list) and table and all(isinstance(row, dict) for row in table):
        names = dict.fromkeys(name for row in table for name in row)
        return [(name, [row.get(name) for row in table]) for name in names]
    if isinstance(table, dict) and all(isinstance(values, list) for values in table.values()):
        if len(set(map(len, table.values()))) > 1:
            raise UsageError("The table's columns differ in length.")
        return list(table.items())
    frame = table.to_pandas() if isinstance(table, pa.Table) else table
    if not isinstance(frame, pd.DataFrame):
        try:
            frame = pd.DataFrame(frame)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"The input isn't a table of columns or a list of rows: {error}."
            ) from None
    if len(frame) <= _FEW_ROWS:
        return list(zip(frame.columns.tolist(), frame.to_numpy(object).T.tolist(), strict=True))
    return list(frame.items())


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def _cells(values: Any, decimal: str) -> Cells:
    """Numbers stay numbers. Among texts they are written with the `decimal` separator, as those are."""
    if isinstance(values, list):
        if (
            set(map(type, values)) in ({int}, {float})
            and (numbers := np.array(values)).dtype.kind in "if"
        ):
            return numbers
    elif isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf":
        return values.to_numpy()
    filled = [math.nan if pd.isna(value) is True else value for value in values]
    if all(map(_is_number, filled)):
        return np.array(filled, object)
    return [
        cells.typed_text(value, decimal) if _is_number(value) else str(value).strip()
        for value in filled
    ]
