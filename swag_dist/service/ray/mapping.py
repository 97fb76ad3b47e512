"""Maps a function over a data set's shards, on Ray actors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import ray
from ray.util import ActorPool

from swag_dist.errors import SwagError, error_named
from swag_dist.service.ray.cluster import restore_home

T = TypeVar("T")
U = TypeVar("U")

_RETRIES = 3  # after an actor's process or node is lost


class _Mapper:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        restore_home()
        self._function = function

    def call(self, item: Any) -> Any:
        try:
            return self._function(item)
        except SwagError as error:
            return error_named(type(error).__name__, str(error))  # without Ray's traceback


def on_ray(
    function: Callable[[T], U], items: Sequence[T], actors: int, cpus: float = 1, gpus: int = 0
) -> Iterator[U]:
    """Map a function over items in order, on so many actors, each with these resources.

    An actor keeps its copy of the function, and so any model that it has loaded. Ray would start a new process for
    each task that uses a GPU.
    """
    mapper: Any = ray.remote(
        num_cpus=cpus, num_gpus=gpus, max_restarts=_RETRIES, max_task_retries=_RETRIES
    )(_Mapper)
    started = [mapper.remote(function) for _ in range(min(actors, len(items)))]
    try:
        for outcome in ActorPool(started).map(lambda actor, item: actor.call.remote(item), items):
            if isinstance(outcome, SwagError):
                raise outcome
            yield outcome
    except ray.exceptions.RayError as error:
        raise SwagError(f"Reading the data failed: {str(error).splitlines()[-1]}") from None
    finally:
        for actor in started:
            ray.kill(actor)
