"""Runs the work on each shard of a data set as Ray tasks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import ray

from swag_dist.errors import SwagError, error_named
from swag_dist.runtime.cluster import restore_home

T = TypeVar("T")
U = TypeVar("U")


def _outcome(function: Callable[[T], U], item: T) -> U | SwagError:
    restore_home()
    try:
        return function(item)
    except SwagError as error:
        return error_named(type(error).__name__, str(error))  # without Ray's traceback


def on_ray(function: Callable[[T], U], items: Sequence[T], at_once: int) -> Iterator[U]:
    """Like `map`. An autoscaler would start nodes for every waiting task, so few wait."""
    task = ray.remote(num_cpus=1)(_outcome)
    running: deque[Any] = deque()

    def oldest() -> U:
        try:
            outcome: U | SwagError = ray.get(running.popleft())
        except ray.exceptions.RayError as error:
            raise SwagError(f"Reading the data failed: {str(error).splitlines()[-1]}") from None
        if isinstance(outcome, SwagError):
            raise outcome
        return outcome

    for item in items:
        running.append(task.remote(function, item))
        if len(running) >= at_once:
            yield oldest()
    while running:
        yield oldest()
