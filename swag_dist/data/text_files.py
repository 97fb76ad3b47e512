"""Reads texts exactly as a file has them, since white space and spelling matter to a language model."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swag_dist.data.tables import cells
from swag_dist.data.tables.csv_file import ENCODINGS, guess_encoding
from swag_dist.data.tables.files import JSONL_SUFFIXES, TypedTable, open_table
from swag_dist.errors import UsageError

PLAIN_SUFFIXES = (".txt", ".text", ".md", ".rst")
_PIECE_CHARACTERS = 1 << 20


def plain_lines(path: Path, encoding: str | None) -> Iterator[list[str]]:
    """A text file's lines, about a megabyte at a time, with any kind of line end as a newline."""
    encoding = encoding or guess_encoding(path, ENCODINGS)
    try:
        with path.open(encoding=encoding) as file:
            while lines := file.readlines(_PIECE_CHARACTERS):
                if any("\0" in line for line in lines):
                    raise UnicodeError
                yield [line.removeprefix("\ufeff") for line in lines]
    except LookupError:
        raise UsageError(f"--encoding is a name such as cp1250, not {encoding!r}.") from None
    except UnicodeError:
        raise UsageError(
            f"{path} isn't text in {encoding}. Save it in UTF-8, or name its --encoding."
        ) from None


def _json_rows(path: Path) -> Iterator[list[dict[str, Any]]]:
    """pyarrow would make dates of some texts, and refuse a field whose type varies."""
    number = 0
    for lines in plain_lines(path, "utf-8"):
        rows = []
        for line in lines:
            number += 1
            try:
                rows += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                raise UsageError(f"{path}, line {number} isn't JSON: {error}.") from None
            if rows and not isinstance(rows[-1], dict):
                raise UsageError(
                    f'{path}, line {number} should be an object, such as {{"text": "…"}}.'
                )
        if rows:
            yield rows


def table_columns(path: Path, name: str, encoding: str | None) -> Iterator[dict[str, list[Any]]]:
    """A table's values by column, a block of rows at a time. A CSV file's header must have `name`."""
    if path.suffix.lower() in JSONL_SUFFIXES and path.is_file():
        keys: dict[str, None] = {}  # those of the first block
        for rows in _json_rows(path):
            keys = keys or dict.fromkeys(key for row in rows for key in row)
            yield {key: [row.get(key) for row in rows] for key in keys}
        return
    table = open_table(path, [name], [encoding] if encoding else ENCODINGS)
    if isinstance(table, TypedTable):
        yield from (batch.to_pydict() for batch in table.batches())
    else:
        for block in table.blocks():
            yield {own: cells.texts(block[own]) for own in table.names.values()}
