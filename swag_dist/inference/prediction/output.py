"""Writes predictions as Parquet or CSV, with any masks as images beside it. The file appears whole or not at all."""

import csv
import io
import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, PngImagePlugin

from swag_dist.core.store.location import Location
from swag_dist.errors import UsageError
from swag_dist.training.data.kinds.images.files import image_size, read_file

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_LAST_COLUMNS, _HEADER_BYTES = ("model_uncertainty", "review", "unseen"), 4 << 20
_MARK = "Software", "swag-dist"  # in the header of each file


def inert(value: Any) -> Any:
    """Put an apostrophe before text such as `=cmd()`, which a spreadsheet would otherwise run."""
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


def _write_parquet(tables: Iterable[Any], sink: IO[bytes]) -> int:
    rows, writer = 0, None
    try:
        for table in tables:
            writer = writer or pq.ParquetWriter(sink, table.schema)
            writer.write_table(table)
            rows += len(table)
    finally:
        if writer is not None:
            writer.close()
    return rows


def _header_of(file: Location) -> list[str]:
    """Nothing if it isn't a table."""
    try:
        if _is_parquet(file):
            with file.local_copy() as path:
                return list(pq.read_schema(path).names)
        start = file.stream(lambda stream: stream.read(_HEADER_BYTES)).decode(errors="replace")
        return next(csv.reader(io.StringIO(start)))
    except (pa.ArrowException, csv.Error):
        return []


def _holds_predictions(file: Location, outputs: Collection[str]) -> bool:
    """Whether it ends in a column of `predict`'s. One that a person has added to doesn't."""
    header = _header_of(file)
    return any(
        set(expected) <= set(header) and header[-1] in (*expected, *_LAST_COLUMNS)
        for expected in (outputs, ["total_uncertainty"])
    )


def _is_parquet(file: Location) -> bool:
    return file.name.lower().endswith(".parquet")


def check_output(out: Location, source: Location) -> None:
    """Raise unless `out` can take predictions."""
    if not out.name.lower().endswith((".parquet", ".csv")):
        raise UsageError(f"--out should end in .parquet or .csv, unlike {out.name}.")
    if out == source or (out.is_local and Path(out.base).resolve() == Path(source.base).resolve()):
        raise UsageError(f"--out is the input itself, {out}, which would be lost.")


def check_replaceable(out: Location, outputs: Collection[str]) -> None:
    """Raise unless the output file is missing, or holds only earlier predictions. `outputs` are the columns of the
    run's task.
    """
    if out.size() and not _holds_predictions(out, outputs):
        raise UsageError(
            f"{out} exists, and holds more than earlier predictions. Name another --out, or add "
            "--overwrite."
        )


def write_predictions(
    frames: Iterable[pd.DataFrame],
    out: Location,
    restore_types: Callable[[Iterable[Any]], Iterable[Any]] | None = None,
) -> int:
    """Write the frames to one file, and return the number of rows.

    For Parquet, `restore_types` gives the columns that were copied from the input their own types.
    """

    def write(sink: IO[bytes]) -> int:
        if not _is_parquet(out):
            return _write_csv(frames, sink)
        tables: Iterable[Any] = (
            pa.Table.from_pandas(frame, preserve_index=False) for frame in frames
        )
        return _write_parquet(restore_types(tables) if restore_types else tables, sink)

    out.clear_partial_writes()
    if out.is_local:
        return out.write(write)
    with tempfile.TemporaryDirectory() as folder:  # an upload may be retried; the frames can't be
        rows = (staged := Location(folder) / out.name).write(write)
        staged.copy_to(out)
    return rows


def maps_folder(out: Location) -> Location:
    """The folder beside `out` for the masks and uncertainty maps."""
    return out.parent / f"{Path(out.name).stem}-maps"


def check_maps_replaceable(folder: Location) -> None:
    """Raise unless the folder holds only maps that `predict` wrote."""
    mark = "\0".join(_MARK).encode()
    for name in folder.children():
        is_map = name.endswith(("-mask.png", "-uncertainty.png"))
        if is_map and mark not in (folder / name).stream(lambda file: file.read(128)):
            raise UsageError(
                f"{folder / name} isn't one of predict's own maps, and could be replaced. Name "
                "another --out, or add --overwrite."
            )


def with_maps_written(
    frames: Iterable[pd.DataFrame], folder: Location, classes: int
) -> Iterator[pd.DataFrame]:
    """Replace each row's arrays by the paths of PNG files, at the size of the image that was given.

    An uncertainty map is black where the prediction is certain, and white where all classes are alike.
    """
    taken: set[str] = set()
    (mark := PngImagePlugin.PngInfo()).add_text(*_MARK)
    for frame in frames:
        paths: dict[str, list[str]] = {"mask": [], "uncertainty_map": []}
        for row in frame.itertuples():
            file = getattr(row, "file", None)
            name = Path(file).stem if file else str(len(taken) + 1)
            name += f"-{len(taken) + 1}" * (name.casefold() in taken)
            taken.add(name.casefold())
            size = image_size(read_file(file)) if file else row.mask.shape[::-1]
            mask = row.mask.astype(np.uint8) if row.mask.max() < 256 else row.mask
            shades = (255 * row.uncertainty_map / math.log(classes)).round().astype(np.uint8)
            for column, values, resampling in (
                ("mask", mask, Image.Resampling.NEAREST),
                ("uncertainty_map", shades, Image.Resampling.BILINEAR),
            ):
                image = Image.fromarray(values).resize(size, resampling)
                target = folder / f"{name}-{column.removesuffix('_map')}.png"
                target.write(partial(image.save, format="PNG", pnginfo=mark), durable=False)
                paths[column].append(str(target))
        yield frame.assign(**paths)
