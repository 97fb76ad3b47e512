"""Tables and texts as a run's inputs: from a file, a DataFrame, or plain dicts and lists."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from swag_dist.data.index import Examples, Spec
from swag_dist.data.tables import cells, targets
from swag_dist.data.tables.csv_file import TextTable
from swag_dist.data.tables.decimals import decimal_mark
from swag_dist.data.tables.encoding import encode
from swag_dist.data.tables.files import Table, open_table
from swag_dist.data.tables.holding_out import id_keys
from swag_dist.data.tables.rows import Cells, TableRows, fold, name_columns
from swag_dist.data.tables.text import tokenise
from swag_dist.data.tables.totals import labelled_as_total, totals
from swag_dist.errors import UsageError, listing
from swag_dist.prediction.options import COPIED, GROUP, NEW, InputOptions

_FEW_ROWS = 64  # up to which a DataFrame is quicker to read whole than by column


def from_file(path: Path, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    wanted = [*spec.input_names, *options.keep, *(spec.target_names if options.labelled else ())]
    form = spec.table
    width, learned = (form.headerless_columns, form.encoding) if form else (None, None)
    table = open_table(
        path, () if width else wanted, options.encoding, learned_encoding=learned, header=not width
    )
    names = _numbered(table, spec, width) if width and isinstance(table, TextTable) else table.names
    name_columns(list(names.values()), wanted, path)

    def blocks() -> Iterator[TableRows]:
        for block in table.blocks():
            yield replace(block, columns={fold(n): block.columns[key] for key, n in names.items()})

    numeric = _numeric(spec) + (
        spec.target_names if options.labelled and not spec.predicts_classes else []
    )
    delimiter = table.delimiter if len(names) > 1 else ""
    mark = decimal_mark(blocks(), numeric, delimiter, options.decimal, form) or "."
    if options.labelled:
        _refuse_totals(blocks(), spec.target_names[0], mark)
    for block in blocks():
        yield _encoded(block, spec, options, mark)


def _numeric(spec: Spec) -> list[str]:
    columns = spec.columns or ()
    return [
        own.name for own in columns if own.part == "value" and not (own.categories or own.is_date)
    ]


def _refuse_totals(blocks: Iterator[TableRows], target: str, mark: str) -> None:
    parts, labels = [], []
    for block in blocks:
        parts.append(replace(block, columns={fold(target): block[target]}))
        labels.append(labelled_as_total(block))
    if parts:
        whole = TableRows.join(parts)
        for row in np.flatnonzero(totals(whole[target], np.concatenate(labels), mark))[:1].tolist():
            raise UsageError(
                f"{whole.where(row)} is a total of other rows, and no example. Remove it."
            )


def _numbered(table: Table, spec: Spec, width: int) -> dict[str, str]:
    """The names of a headerless file's columns, which may lack the targets of the packed file."""
    numbers = [str(number + 1) for number in range(width)]
    if len(table.names) != width:
        numbers = [number for number in numbers if number not in spec.target_names]
    if len(table.names) != len(numbers):
        raise UsageError(
            f"This run's table had no header and {width} columns, or {len(numbers)} without the target, "
            f"but {table.path} has {len(table.names)}."
        )
    return dict(zip(table.names, numbers, strict=True))


def _encoded(block: TableRows, spec: Spec, options: InputOptions, mark: str) -> Examples:
    examples = {COPIED + n: np.array(cells.texts(block[n]), dtype=object) for n in options.keep}
    if spec.text:
        examples |= tokenise(cells.texts(block[spec.text.column]), spec.text, spec.text.max_tokens)
    else:
        examples["x"], new = encode(block, spec.columns or [], mark)
        examples |= {NEW: new} if spec.table else {}
    if options.labelled:
        examples["y"] = targets.encode_target(block, spec, mark)
        for name in spec.table.groups[:1] if spec.table else ():
            examples |= {GROUP: id_keys(block, name)} if fold(name) in block.columns else {}
    return examples


def from_memory(inputs: Any, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    wanted = spec.input_names
    if spec.text and isinstance(inputs, list | tuple | pd.Series | np.ndarray):
        inputs = list(inputs)
        inputs = inputs if inputs and isinstance(inputs[0], dict) else {wanted[0]: inputs}
    if isinstance(inputs, np.ndarray):
        raise UsageError(f"This run takes a table with named columns: {listing(wanted, 20)}.")
    given = named_columns(inputs)
    if spec.table and spec.table.headerless_columns and given and given[0][0] == 0:
        raise UsageError("This run's columns are numbered from 1, but the table's from 0.")
    name_columns([str(name) for name, _ in given], wanted, "The table")
    used, learned = set(map(fold, wanted)), spec.table and spec.table.decimal
    columns = {
        key: _cells(values, learned or ".")
        for name, values in given
        if (key := fold(str(name))) in used
    }
    if rows := len(given[0][1]):
        block, mark = TableRows("Row", range(rows), columns), options.decimal
        if learned:
            mark = decimal_mark([block], _numeric(spec), "", mark, spec.table)
        yield _encoded(block, spec, options, mark or ".")


def named_columns(table: Any) -> Sequence[tuple[Any, Any]]:
    """Plain lists skip pandas, which would take most of the time of a one-row request."""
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


def _cells(values: Any, mark: str) -> Cells:
    """Numbers stay numbers. Among texts they are written with the decimal `mark`, as those are."""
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
        cells.number_text(value).replace(".", mark) if _is_number(value) else str(value).strip()
        for value in filled
    ]
