"""The flags that say how `pack` and `predict` read a user's files."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from swag_dist.training.config.sections.data import DataConfig

ProgressCallback = Callable[[int, int], None]  # gets how many are done, and the total


@dataclass(frozen=True)
class SourceOptions:
    """The flags of `pack`, by name. `swag-dist pack --help` describes them."""

    more: Sequence[str] = ()  # the sources after the first
    test: str | None = None
    target: Sequence[str] = ()
    task: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    no_header: bool = False
    log_target: bool = False
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    random_split: bool = False
    text: str | None = None
    tokenizer: str | None = None
    backbone: str | None = None  # from `fit`: a tokenizer that leaves the other columns in use
    block_size: int | None = None
    as_is: bool = False
    ignore: int | None = None
    image_size: str | None = None
    folder: str | None = None
    seed: int = 0
    validation_size: int | float = 0.1
    test_size: int | float = 0.1

    @property
    def more_paths(self) -> list[Path]:
        return [Path(name).expanduser() for name in self.more]

    @property
    def test_path(self) -> Path | None:
        return Path(self.test).expanduser() if self.test else None


@dataclass(frozen=True)
class InputOptions:
    """The flags of `predict` that say how to read its input."""

    split: str = "test"
    keep: Sequence[str] = ()
    decimal: str | None = None
    labelled: bool = False  # the target is read too, as `y`
    encoding: str | None = None
    keeps_all: bool = False  # of a table's columns
    keeps_rows: bool = (
        False  # also empty ones and units, as answers are matched to rows by position
    )
    run_data: DataConfig | None = (
        None  # the run's own, whose arguments its source function gets again
    )
    warn: Callable[[str], None] = warnings.warn  # is told of rows that are left out
