"""Works ahead of whoever takes the results, and keeps their order."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from swag_dist.errors import SwagError

T = TypeVar("T")
U = TypeVar("U")


def ahead(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Map in a thread that works one item ahead."""
    with ThreadPoolExecutor(1) as pool:
        pending = None
        for item in items:
            ready, pending = pending, pool.submit(function, item)
            if ready is not None:
                yield ready.result()
        if pending is not None:
            yield pending.result()


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Take the next item in a thread, while this one is in use."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(lambda: list(islice(items, 1)))
        while ready := pending.result():
            pending = pool.submit(lambda: list(islice(items, 1)))
            yield ready[0]


class _Calls(Dataset[Any]):
    """Its indices are the function's arguments. DataLoader would add a traceback to an error's message."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._function(item)
        except SwagError as error:
            return error


def _unchanged(result: T) -> T:
    return result


def in_processes(
    function: Callable[[T], U], items: Iterable[T], processes: int, *, pinned: bool
) -> Iterator[U]:
    """Map in a DataLoader's workers, unless there are too few items to pay for their start.

    With `pinned`, the arrays in a result come as tensors in pinned memory.
    """
    first = list(islice(items := iter(items), 3))
    if len(first) < 3 or not processes or multiprocessing.current_process().daemon:
        yield from map(function, chain(first, items))
        return
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=chain(first, items),
        num_workers=processes,
        collate_fn=None if pinned else _unchanged,
        pin_memory=pinned,
        generator=torch.Generator(),  # or it would draw from the one that dropout uses
    )
    for result in loader:
        if isinstance(result, SwagError):
            raise result
        yield result
