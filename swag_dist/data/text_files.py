"""Reads texts exactly as a file has them, since white space and spelling matter to a language model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swag_dist.data.tables import cells
from swag_dist.data.tables.files import TypedTable, open_table

PLAIN_SUFFIXES = (".txt", ".text", ".md", ".rst")


def table_columns(path: Path, name: str, encoding: str | None) -> Iterator[dict[str, list[Any]]]:
    """A table's values by column, a block of rows at a time. It must have the column `name`."""
    table = open_table(path, [name], encoding)
    if isinstance(table, TypedTable):
        yield from (batch.to_pydict() for batch in table.batches())
    else:
        for block in table.blocks():
            yield {own: cells.texts(block[own]) for own in table.names.values()}
