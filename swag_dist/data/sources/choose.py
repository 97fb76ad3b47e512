"""Tells what kind of raw data a path holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swag_dist.config.load import BUILT_IN_DATA
from swag_dist.data.packing import ProgressCallback, Source
from swag_dist.data.sources.arrays import read_arrays
from swag_dist.data.sources.built_in import built_in
from swag_dist.data.sources.image_folder import read_image_folder
from swag_dist.data.sources.table_file import PARQUET_SUFFIXES, TEXT_SUFFIXES
from swag_dist.data.sources.tables import read_table
from swag_dist.errors import UsageError, suggest


@dataclass(frozen=True)
class SourceOptions:
    """The flags of `pack` that say how to read a source."""

    test: str | None = None
    target: str | None = None
    task: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    decimal: str | None = None
    folder: str | None = None
    seed: int = 0


def kind_of(path: Path) -> str:
    """`table`, `arrays`, `shards` or `images`."""
    if not path.exists():
        raise UsageError(f"{path} doesn't exist.{suggest(path.name, BUILT_IN_DATA)}")
    suffix = path.suffix.lower()
    if path.is_dir():
        return (
            "shards"
            if any(path.glob("[!.]*.tar"))
            else "arrays"
            if any(path.glob("[!.]*.npy"))
            else "images"
        )
    if suffix in (*TEXT_SUFFIXES, *PARQUET_SUFFIXES):
        return "table"
    return "arrays" if suffix in (".npz", ".npy") else "shards" if suffix == ".tar" else "images"


def open_source(
    name: str, options: SourceOptions, progress: ProgressCallback = lambda done, total: None
) -> Source:
    path = Path(name).expanduser()
    test = Path(options.test).expanduser() if options.test else None
    if "://" in name or "{" in name:
        raise UsageError(
            "pack reads local files. WebDataset shards need no packing: name them in data.source."
        )
    kind = "a built-in set" if name in BUILT_IN_DATA else kind_of(path)
    takes = {
        "a built-in set": {"folder"},
        "table": {"test", "target", "task", "drop", "categorical", "decimal"},
        "arrays": {"test", "target", "task"},
        "images": {"test"} | ({"task"} if options.task == "classification" else set()),
    }
    if kind == "shards":
        raise UsageError(
            f"{path} is WebDataset already, and is used in place: name it in data.source."
        )
    if kind == "images" and not path.is_dir():
        raise UsageError(
            f"{path} isn't a .csv, .tsv, .parquet or .npz file, or a folder of images."
        )
    for option, value in vars(options).items():
        if value and option not in {"seed", *takes[kind]}:
            raise UsageError(f"--{option} doesn't apply to {kind}.")
    if test is not None and test.resolve() == path.resolve():
        raise UsageError(
            f"--test is {path} itself. Leave it out, and a part is held out for testing."
        )
    if kind == "table":
        return read_table(
            path,
            test,
            options.target,
            options.task,
            options.drop,
            options.categorical,
            options.decimal,
        )
    if kind == "arrays":
        return read_arrays(path, test, options.target, options.task)
    if kind == "images":
        return read_image_folder(path, test, options.seed, progress)
    return built_in(name, options.folder)
