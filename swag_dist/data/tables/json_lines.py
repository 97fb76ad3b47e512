"""Reads JSON Lines as Arrow batches. Each key's type follows from all of its values.

pyarrow's own reader takes the types from its first block, and makes dates of some texts.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from swag_dist.data.decoding import plain_lines
from swag_dist.errors import UsageError

_EXACT_IN_A_FLOAT, _INT64 = 2**53, 2**63


def _rows(path: Path, encoding: str) -> Iterator[list[dict[str, Any]]]:
    done = 0
    for lines in plain_lines(path, encoding):
        rows = []
        for number, line in enumerate(lines, done + 1):
            if not line.strip():
                continue
            try:
                rows.append(json.loads(line))
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{path}, line {number} isn't JSON: {error}.") from None
            if not isinstance(rows[-1], dict):
                raise UsageError(f'{path}, line {number} should be an object: {{"name": …}}.')
        done += len(lines)
        if rows:
            yield rows


def _text(value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # JSON can hold half an emoji


def _arrow_type(kinds: set[type], largest_integer: int) -> Any:
    """Whatever no other type holds exactly is kept as text, as a CSV file would have it."""
    if kinds == {int} and largest_integer < _INT64:
        return pa.int64()
    if kinds and kinds <= {int, float} and largest_integer <= _EXACT_IN_A_FLOAT:
        return pa.float64()
    if kinds == {list}:
        return pa.list_(pa.string())
    return pa.bool_() if kinds == {bool} else pa.string()


def schema_of(path: Path, encoding: str) -> Any:
    """It reads the whole file."""
    kinds: dict[str, set[type]] = {}
    largest: dict[str, int] = {}
    for rows in _rows(path, encoding):
        for row in rows:
            for key, value in row.items():
                kinds.setdefault(key, set()).add(type(value))
                if type(value) is int and abs(value) > largest.get(key, 0):
                    largest[key] = abs(value)
    if not kinds:
        raise UsageError(f"{path} is empty.")
    return pa.schema(
        {key: _arrow_type(own - {type(None)}, largest.get(key, 0)) for key, own in kinds.items()}
    )


def batches(path: Path, encoding: str, schema: Any) -> Iterator[Any]:
    for rows in _rows(path, encoding):
        columns = []
        for field in schema:
            values = [row.get(field.name) for row in rows]
            if pa.types.is_string(field.type):
                values = list(map(_text, values))
            elif pa.types.is_list(field.type):
                values = [own and list(map(_text, own)) for own in values]
            columns.append(pa.array(values, field.type))
        yield pa.record_batch(columns, schema=schema)
