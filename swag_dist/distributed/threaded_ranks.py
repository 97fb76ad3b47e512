"""Several ranks in one process, so that a single worker can train several chains.

Each rank is a thread, and only one runs at a time: it hands over to the next at every collective.
The ranks so run the same code, and write the same checkpoints, as processes do. As no two run at
once, they can share torch's global generator, as long as each seeds it after a collective.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from swag_dist.distributed.mesh import Axis

T = TypeVar("T")


class _Abandoned(BaseException):
    """Ends a rank because another has failed."""


class _Turns:
    """Says which rank runs, and carries their values to each other."""

    def __init__(self, size: int) -> None:
        self._changed, self._running = threading.Condition(), 0
        self._offered: list[Any] = [None] * size
        self._shared: list[Any] = []
        self.error: BaseException | None = None

    def wait(self, rank: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._running == rank or self.error is not None)
        if self.error is not None:
            raise _Abandoned

    def hand_over(self, rank: int) -> None:
        with self._changed:
            self._running = (rank + 1) % len(self._offered)
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()

    def share(self, rank: int, value: T) -> list[T]:
        """Return every rank's value, once all have had a turn."""
        self._offered[rank] = value
        if rank == len(self._offered) - 1:
            self._shared = list(self._offered)
        self.hand_over(rank)
        self.wait(rank)
        return self._shared


class _ThreadAxis(Axis):
    """Its `group` is the `_Turns`. Tensors are copied, as their owner runs on before others read."""

    def sum(self, tensor: Tensor) -> Tensor:
        return torch.stack(self.group.share(self.rank, tensor.clone())).sum(0)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        own = tensor.detach().clone() if self.rank == source else None
        tensor.detach().copy_(self.group.share(self.rank, own)[source])

    def exchange(self, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        parts = self.group.share(self.rank, torch.split(outgoing.clone(), list(sent)))
        return torch.cat([own[self.rank] for own in parts])


def in_turn(size: int, work: Callable[[Axis], T]) -> T:
    """Call `work` as each of `size` ranks. Return the first rank's result, or raise the first error."""
    turns, results = _Turns(size), {}

    def run(rank: int) -> None:
        try:
            turns.wait(rank)
            results[rank] = work(_ThreadAxis(turns, rank, size))
            turns.hand_over(rank)
        except BaseException as error:
            turns.fail(error)

    others = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(1, size)]
    for thread in others:
        thread.start()
    run(0)  # in the caller's thread, where Ctrl-C arrives
    for thread in others:
        thread.join()
    if turns.error is not None:
        raise turns.error
    return results[0]
