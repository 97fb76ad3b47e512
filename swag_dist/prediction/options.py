"""How an input is read, and the fields that its blocks have besides the model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

COPIED = "copied:"  # a field with this prefix goes to the output as it is
ROW = "input:row"  # each example's number in the input, counted from 1
UNSEEN = "input:unseen"  # whether a row has a category or a gap that training never saw


@dataclass(frozen=True)
class InputOptions:
    """The flags of `predict` that say how to read its input."""

    split: str = "test"
    keep: Sequence[str] = ()
    decimal: str | None = None
    labelled: bool = False  # the target is read too, as `y`
    encoding: str | None = None
