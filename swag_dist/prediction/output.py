"""Writes predictions as Parquet or CSV, block by block. The file appears whole or not at all."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from swag_dist.errors import UsageError
from swag_dist.store.location import Location

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


def inert(value: Any) -> Any:
    """A spreadsheet would run text such as `=cmd()`. An apostrophe keeps it text."""
    runs = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if runs else value


def _write_csv(frames: Iterable[pd.DataFrame], sink: IO[bytes]) -> int:
    rows = 0
    for frame in frames:
        text = {name: frame[name].map(inert) for name in frame.select_dtypes(exclude="number")}
        safe = frame.assign(**text).rename(columns=inert)
        sink.write(safe.to_csv(index=False, header=not rows, lineterminator="\r\n").encode())
        rows += len(frame)
    return rows


def _write_parquet(frames: Iterable[pd.DataFrame], sink: IO[bytes]) -> int:
    rows, writer = 0, None
    try:
        for frame in frames:
            table = pa.Table.from_pandas(frame, preserve_index=False)
            writer = writer or pq.ParquetWriter(sink, table.schema)
            writer.write_table(table)
            rows += len(frame)
    finally:
        if writer is not None:
            writer.close()
    return rows


_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet}


def check_output(out: Location, source: Location) -> None:
    if Path(out.name).suffix.lower() not in _WRITERS:
        raise UsageError(f"--out should end in .parquet or .csv, unlike {out.name}.")
    if out == source or (out.is_local and Path(out.base).resolve() == Path(source.base).resolve()):
        raise UsageError(f"--out is the input itself, {out}, which would be lost.")


def write_predictions(frames: Iterable[pd.DataFrame], out: Location) -> int:
    """Return the number of rows."""
    write = _WRITERS[Path(out.name).suffix.lower()]
    out.clear_partial_writes()
    if out.is_local:
        return out.write(lambda sink: write(frames, sink))
    with tempfile.TemporaryDirectory() as folder:  # an upload may be retried; the frames can't be
        rows = write_predictions(frames, staged := Location(folder) / out.name)
        staged.copy_to(out)
    return rows
