"""Gives the columns that `predict --keep` duplicates the types that they have in the input file."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from swag_dist.automl.tables.files import TYPED_SUFFIXES, TypedTable, open_table
from swag_dist.training.data.labels import column_key
from swag_dist.training.data.options import InputOptions


def _with_types(tables: Iterable[Any], source: TypedTable, keep: Sequence[str]) -> Iterator[Any]:
    """Put the source's own values in place of the first columns, which hold their text."""
    names = list(dict.fromkeys(source.names[column_key(name, source.names)] for name in keep))
    batches, held = source.batches(), source.schema.empty_table().select(names)
    described = {
        column["name"]: column
        for column in (source.schema.pandas_metadata or {}).get("columns", ())
    }
    for table in tables:
        while len(held) < len(table):
            held = pa.concat_tables([held, pa.table(next(batches).select(names))])
        metadata = (
            table.schema.pandas_metadata
        )  # by which pandas keeps integers that have missing values
        for index, name in enumerate(names):
            table = table.set_column(
                index, title := table.column_names[index], held[name][: len(table)]
            )
            description = described.get(name, metadata["columns"][index] | {"numpy_type": "object"})
            metadata["columns"][index] = description | {"name": title, "field_name": title}
        held = held[len(table) :]
        yield table.replace_schema_metadata({"pandas": json.dumps(metadata)})


def type_restorer(
    source: str, options: InputOptions
) -> Callable[[Iterable[Any]], Iterator[Any]] | None:
    """Make a function that restores the kept columns' types in Arrow tables, or return None if the input has no
    types.
    """
    path = Path(source).expanduser()
    if path.suffix.lower() not in TYPED_SUFFIXES:
        return None
    table = open_table(path, options.keep, options.encoding)
    return (
        partial(_with_types, source=table, keep=options.keep)
        if isinstance(table, TypedTable)
        else None
    )
