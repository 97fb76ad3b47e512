"""Examples as they are stored: arrays by name, with the examples along the first dimension."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

# `x` is the input and `y` the target. An input that is a file, such as a JPEG, is `bytes`.
Examples = dict[str, NDArray[Any]]
Keys = NDArray[np.uint64]  # hashes, which are equal for the same example or the same group

IGNORED = -1  # the class of a pixel without a label, or of a token that isn't scored
LARGEST_VALUE = 1e140  # beyond this, a sum of squares overflows float64

# Further fields of the examples that are read for a prediction:
COPIED = "copied:"  # a field with this prefix goes to the output as it is
ROW = "input:row"  # each example's number in the input, counted from 1
NEW = "input:new"  # (n, inputs): which are a category or a missing value that training never saw
CUT = "input:cut"  # which texts are longer than the model takes
KEY = "input:key"  # of a labelled example, if its stored form is not the one that is read here
UNCOLLATED = "input:examples"  # those of a user's Dataset, as objects
GROUP = "input:group"  # the key of a row's id, if the run was split by one


def count(examples: Examples) -> int:
    """The number of examples."""
    return len(next(iter(examples.values())))


def select(examples: Examples, rows: Any) -> Examples:
    """Return these rows of each array."""
    return {name: values[rows] for name, values in examples.items()}


def join(parts: list[Examples]) -> Examples:
    """Put blocks of examples end to end."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def rebatch(parts: Iterable[Examples], size: int) -> Iterator[Examples]:
    """Regroup examples in batches of `size`. The last may be short."""
    held: list[Examples] = []
    missing = size
    for part in parts:
        at, length = 0, count(part)
        while length - at >= missing:
            yield join([*held, select(part, slice(at, at + missing))])
            held, at, missing = [], at + missing, size
        if at < length:  # a remainder is copied, so that it doesn't keep the whole part alive
            held.append(select(part, np.arange(at, length)) if at else part)
            missing -= length - at
    if held:
        yield join(held)


def distinct(keys: Keys) -> Keys:
    """Return the distinct keys, sorted.

    `np.unique` builds a hash table, which for millions takes ten times the time and memory.
    """
    ordered = np.sort(keys)
    return ordered.compress(np.append(True, ordered[1:] != ordered[:-1])[: len(keys)])


def effective_count(groups: Keys) -> float:
    """As how many independent examples these count, if those of a group were all alike (Kish 1965)."""
    ordered = np.sort(groups)
    sizes = np.diff(np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]])))
    return len(groups) ** 2 / float(np.square(sizes, dtype=float).sum())


def too_large(value: float) -> str:
    """The message for a value that is too large to compute with."""
    return f"{value:g} is too large to compute with; the limit is {LARGEST_VALUE:g}."


def example_name(block: Examples, row: int) -> str:
    """Name an example, for a message."""
    if f"{COPIED}file" in block:
        return str(block[f"{COPIED}file"][row])
    return f"Row {block[ROW][row] if ROW in block else row + 1} of the input, counted from 1,"
