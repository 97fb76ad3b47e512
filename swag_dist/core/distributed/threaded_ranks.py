"""Several ranks in one process, so that a worker can train several chains.

Each rank is a thread, and only one runs at a time: it hands over to the next at every collective.
The ranks so run the same code, and write the same checkpoints, as processes do. As no two run at
once, they can share torch's global generator, as long as each seeds it after a collective.
"""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.vector import share

T = TypeVar("T")


class _Abandoned(BaseException):
    """Ends a rank because another has failed."""


class _Turns:
    """Says which rank runs, and carries their values to each other."""

    def __init__(self, size: int, processes: Axis) -> None:
        self._processes = processes
        # Each rank waits on a queue of its own, so that handing over wakes only the next.
        self._due: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(size)]
        self._due[0].put(None)
        self._offered: list[Any] = [None] * size
        self._shared: list[Any] = []
        self.error: BaseException | None = None

    def wait(self, rank: int) -> None:
        if self.error is None:
            self._due[rank].get()
        if self.error is not None:
            raise _Abandoned

    def hand_over(self, rank: int) -> None:
        self._due[(rank + 1) % len(self._due)].put(None)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        for due in self._due:
            due.put(None)

    def share(self, turn: int, value: T, *, here: bool = False) -> list[T]:
        """Return every rank's value, or only those `here` in this process, once all have had a turn."""
        self._offered[turn] = value
        if turn == len(self._offered) - 1:
            self._shared = list(self._offered)
            if self._processes.size > 1 and not here:
                parts: list[Any] = [None] * self._processes.size
                dist.all_gather_object(parts, self._shared, self._processes.group)
                self._shared = [tensor for part in parts for tensor in part]
        self.hand_over(turn)
        self.wait(turn)
        return self._shared


@dataclass(frozen=True)
class ThreadAxis(Axis):
    """An `Axis` whose ranks are threads of one process.

    Its `group` is the `_Turns`. Tensors travel as copies on the host, as their owner runs on.
    """

    turn: int = 0  # among the ranks of this process

    def meet(self, value: T) -> list[T]:
        """Wait for the other ranks in this process, and return the values that they bring, uncopied."""
        values: list[T] = self.group.share(self.turn, value, here=True)
        return values

    def _shared(self, tensor: Tensor | None) -> list[Tensor]:
        copied = None if tensor is None else tensor.detach().to("cpu", copy=True)
        tensors: list[Tensor] = self.group.share(self.turn, copied)
        return tensors

    def sum(self, tensor: Tensor) -> Tensor:
        return torch.stack(self._shared(tensor)).sum(0).to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        tensor.detach().copy_(self._shared(tensor if self.rank == source else None)[source])

    def all_to_all(self, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        parts = self.group.share(self.turn, torch.split(outgoing.to("cpu", copy=True), list(sent)))
        return torch.cat([sent[self.rank] for sent in parts]).to(outgoing.device)

    def all_gather_object(self, value: T) -> list[T]:
        return [json.loads(text) for text in self.group.share(self.turn, json.dumps(value))]


def in_turn(ranks: int, work: Callable[[ThreadAxis], T], processes: Axis | None = None) -> T:
    """Call `work` as each of the `ranks`, which the `processes` share out.

    Return the result of this process's first rank, or raise the first error.
    """
    processes = processes or Axis()
    first, end = share(0, ranks, processes.rank, processes.size)
    turns, results = _Turns(size := end - first, processes), {}

    def run(rank: int) -> None:
        try:
            turns.wait(rank)
            results[rank] = work(ThreadAxis(turns, first + rank, ranks, turn=rank))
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
