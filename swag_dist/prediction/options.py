"""How an input is read, and the fields that its blocks have besides the model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

COPIED = "copied:"  # a field with this prefix goes to the output as it is
ROW = "input:row"  # each example's number in the input, counted from 1
NEW = "input:new"  # (n, inputs): which are a category or a gap that training never saw
KEY = "input:key"  # of a labelled image, whose stored form is not the one that is read here
GROUP = "input:group"  # the key of a labelled row's id, if the run was split by one


@dataclass(frozen=True)
class InputOptions:
    """The flags of `predict` that say how to read its input."""

    split: str = "test"
    keep: Sequence[str] = ()
    decimal: str | None = None
    labelled: bool = False  # the target is read too, as `y`
    encoding: str | None = None
