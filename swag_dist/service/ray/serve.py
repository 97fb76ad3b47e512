"""The service on Ray Serve: replicas of the model, behind an ingress that batches and retries.

`swag-dist serve` runs the ingress in its own process. `application` puts it in the cluster too.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from swag_dist.errors import LostWorkerError, SwagError, UsageError
from swag_dist.service.ray.capacity import is_embedded, room_for
from swag_dist.service.ray.cluster import restore_home
from swag_dist.service.ray.prediction import needs_of
from swag_dist.service.serving.ingress import MOST_WAITING, TOKEN, Ingress
from swag_dist.service.serving.replica import (
    PredictRequest,
    PredictResponse,
    ServedRun,
    ServeOptions,
)
from swag_dist.training.config.machine import cpu_count

_ATTEMPTS = 4  # for a batch whose replica dies, as it may be what kills them
_ANSWER_SECONDS, _HEALTH_SECONDS, _ROOM_SECONDS = 600, 5, 300
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Model:
    """One replica."""

    def __init__(self, options: ServeOptions, stores: Mapping[str, str]) -> None:
        restore_home()
        os.environ.update(stores)
        self._run = ServedRun(options)
        threading.Thread(target=self._run.follow_alias, daemon=True).start()

    async def answer(self, predict_requests: Sequence[PredictRequest]) -> list[PredictResponse]:
        """In a thread, so that Ray's health checks are answered meanwhile."""
        return await asyncio.to_thread(self._run.version.answer, predict_requests)

    async def describe(self) -> dict[str, Any]:
        return self._run.version.description() | {"problem": self._run.problem}


def _replicas(options: ServeOptions, stores: Mapping[str, str], cpus: int) -> Any:
    return serve.deployment(
        Model,
        num_replicas=options.replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": int(options.device.startswith("cuda"))},
        max_ongoing_requests=16,
        max_constructor_retry_count=3,
        health_check_period_s=2,
        logging_config=_QUIET,
    ).bind(options, stores)


async def _called(method: Any, seconds: float, *arguments: Any) -> Any:
    """Ray Serve doesn't repeat a request that a replica had begun. A prediction can be repeated safely."""
    for _ in range(_ATTEMPTS):
        try:
            return await asyncio.wait_for(method.remote(*arguments), seconds)
        except TimeoutError:
            break
        except (ray.exceptions.RayError, serve.exceptions.RayServeException):
            await asyncio.sleep(0.2)
    raise LostWorkerError("No replica answers. Try again in a moment.")


def _ingress(model: Any, replicas: int) -> Ingress:
    return Ingress(
        partial(_called, model.answer, _ANSWER_SECONDS),
        partial(_called, model.describe, _HEALTH_SECONDS),
        replicas,
    )


@contextmanager
def deployed(
    options: ServeOptions, stores: Mapping[str, str], name: str, say: Callable[[str], None]
) -> Iterator[Ingress]:
    """Start the replicas, which last as long as the context. `stores` are MLflow's variables, for a run kept
    there.
    """
    with room_for(
        needs_of(options.device, options.replicas), 0 if is_embedded() else _ROOM_SECONDS, say
    ):
        pass  # Ray Serve would wait for ever
    cpus = max(1, (cpu_count() - 1) // options.replicas) if is_embedded() else 1
    # Not a level, which Ray Serve would set anew.
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    try:
        try:
            model = serve.run(_replicas(options, stores, cpus), name=name, route_prefix=None)
        except RuntimeError as error:
            raise SwagError(
                f"A replica failed to start: {str(error).strip().splitlines()[-1]}"
            ) from None
        yield _ingress(model, options.replicas)
    finally:
        if not is_embedded():
            serve.delete(name)
            if not serve.status().applications:
                serve.shutdown()  # or a later application would get no HTTP proxy


class IngressDeployment:
    """The ingress, as a deployment of Ray Serve."""

    def __init__(self, model: Any, replicas: int) -> None:
        if not os.environ.get(TOKEN):
            raise UsageError(f"A service in a cluster needs a token in {TOKEN}.")
        self._ingress = _ingress(model, replicas)

    async def __call__(self, request: Request) -> Response:
        return await self._ingress.respond(request)


def application(args: Mapping[str, Any]) -> Any:
    """The `import_path` of a RayService, or of `serve run`. Its `args` are the `ServeOptions`."""
    options = ServeOptions.model_validate(args)
    return serve.deployment(
        IngressDeployment,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * MOST_WAITING,  # so that it is the ingress that refuses
        logging_config=_QUIET,
    ).bind(_replicas(options, {}, 1), options.replicas)
