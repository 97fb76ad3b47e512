"""Tells what kind of raw data a path holds."""

from dataclasses import replace
from pathlib import Path

from swag_dist.config.load import BUILT_IN_DATA
from swag_dist.data.packing import ProgressCallback, Source
from swag_dist.data.source_options import SourceOptions
from swag_dist.data.sources.arrays import read_arrays
from swag_dist.data.sources.built_in import built_in
from swag_dist.data.sources.corpus import read_corpus
from swag_dist.data.sources.image_folder import read_image_folder
from swag_dist.data.sources.masks import read_masks
from swag_dist.data.tables.files import TABLE_SUFFIXES
from swag_dist.data.tables.source import read_table
from swag_dist.errors import UsageError, suggest

_TABLE_FLAGS = {"target", "task", "drop", "categorical", "numeric", "decimal", "date_order"}
_TABLE_FLAGS |= {"encoding", "no_header", "log_target", "group", "time", "text", "tokenizer"}
_FLAGS_OF = {
    "a built-in set": {"folder"},
    "table": {"test", "ignore", *_TABLE_FLAGS},
    "arrays": {"test", "target", "task", "as_is", "log_target", "ignore"},
    "images": {"test"},
    "a language model's text": {"test", "task", "text", "tokenizer", "block_size", "encoding"},
    "masks": {"test", "task", "ignore", "image_size"},
}
_FOR_ALL = {"seed", "random_split", "validation_size", "test_size"}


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
    if suffix in TABLE_SUFFIXES:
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
    if options.task == "language_model":
        kind = "a language model's text"
    if kind == "images" and options.task == "segmentation":
        kind = "masks"
    if kind == "shards":
        raise UsageError(
            f"{path} is WebDataset already, and is used in place: name it in data.source."
        )
    if kind == "images" and not path.is_dir():
        raise UsageError(
            f"{path} isn't a .csv, .tsv, .parquet, .jsonl or .npz file, or a folder of images."
        )
    takes = _FLAGS_OF[kind] | _FOR_ALL | ({"task"} if options.task == "classification" else set())
    for option, value in vars(options).items():
        if value != getattr(SourceOptions, option) and value != [] and option not in takes:
            raise UsageError(f"--{option.replace('_', '-')} doesn't apply to {kind}.")
    if test is not None and test.resolve() == path.resolve():
        raise UsageError(
            f"--test is {path} itself. Leave it out, and a part is held out for testing."
        )
    source = _read(kind, name, path, test, options, progress)
    return replace(source, copies=None) if options.random_split else source


def _read(
    kind: str,
    name: str,
    path: Path,
    test: Path | None,
    options: SourceOptions,
    progress: ProgressCallback,
) -> Source:
    if kind == "a language model's text":
        return read_corpus(path, test, options)
    if kind == "table":
        return read_table(path, test, options)
    if kind == "arrays":
        return read_arrays(path, test, options)
    if kind == "masks":
        return read_masks(path, test, options, progress)
    if kind == "images":
        return read_image_folder(path, test, options.seed, progress)
    return built_in(name, options.folder)
