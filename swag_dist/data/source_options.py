"""The flags of `pack` that say how to read a source."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class SourceOptions:
    """Each is the flag of the same name. `swag-dist pack --help` describes them."""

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
    random_split: bool = False
    text: str | None = None
    tokenizer: str | None = None
    block_size: int | None = None
    as_is: bool = False
    ignore: int | None = None
    image_size: str | None = None
    folder: str | None = None
    seed: int = 0
    validation_size: int | float = 0.1
    test_size: int | float = 0.1
