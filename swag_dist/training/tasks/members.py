"""Lets a network whose members share weights train each member on its own loss, and predict with their mixture.

Its output has one row for each example, as any model's has. Only within `separate_members` does it have one
for each example and member.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_counts: ContextVar[list[int] | None] = ContextVar("members", default=None)


@contextmanager
def separate_members() -> Iterator[list[int]]:
    """Ask the model for each member's output. The list gets their number, if it has members."""
    token = _counts.set(counts := list[int]())
    try:
        yield counts
    finally:
        _counts.reset(token)


def joined(outputs: Tensor, mix: Callable[[Tensor], Tensor]) -> Tensor:
    """Turn the members' `outputs` (n, members, m) into the model's: their `mix`, or if asked (n · members, m)."""
    if (counts := _counts.get()) is None:
        return mix(outputs)
    counts.append(outputs.shape[1])
    return outputs.flatten(0, 1)
