"""Asks a cluster for room for workers, and waits for it.

A placement group that can't be placed is what makes an autoscaler add nodes. It does so only if the
whole group will fit, so the workers that a job can't do without are one group, and the others many.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get

from swag_dist.errors import UsageError
from swag_dist.service.ray.cluster import EMBEDDED
from swag_dist.training.config.machine import workers_for_gpus
from swag_dist.training.config.schema import Config

_POLL_SECONDS = 0.1
_PLACING_SECONDS = 2.0  # in which Ray places a group that fits
_REACTION_SECONDS = 15.0  # in which an autoscaler, which looks every 5 s, starts a node if it will


def alive_nodes() -> list[dict[str, Any]]:
    """List the cluster's nodes that are alive."""
    return [node for node in ray.nodes() if node["Alive"]]


def gpu_count() -> int:
    """The number of GPUs in the cluster."""
    return int(ray.cluster_resources().get("GPU", 0))


def is_embedded() -> bool:
    """Whether this job started the cluster, which then can't grow."""
    return EMBEDDED in ray.cluster_resources()


@dataclass(frozen=True)
class Needs:
    """From `least` to `most` workers in multiples of `step`, each with the resources `bundle`."""

    bundle: dict[str, float]
    least: int
    most: int
    step: int = 1
    advice: str = ""  # what to change if there is no room

    @classmethod
    def of(cls, config: Config, cuda: bool, trains: bool = True) -> "Needs":
        scaling, step = config.scaling, config.worker_multiple if trains else 1
        most, bundle = scaling.workers, {"CPU": scaling.cpus_per_worker}
        if cuda:
            bundle["GPU"] = 1
            if scaling.device == "auto" and is_embedded():
                most = workers_for_gpus(most, step, gpu_count())
                bundle["GPU"] = 100 // math.ceil(most / gpu_count()) / 100
        least = min(most, math.ceil((scaling.min_workers or most) / step) * step)
        advice = "Lower scaling.workers, set scaling.min_workers, or wait longer with scaling.wait_seconds."
        return cls(bundle, least, most, step, advice)

    def places_on(self, node: dict[str, Any]) -> int:
        resources = node["Resources"]
        return min(
            int(resources.get(name, 0) / needed + 1e-9) for name, needed in self.bundle.items()
        )

    def capacity(self) -> int:
        """How many workers the living nodes have room for, whether or not others use it now."""
        return sum(map(self.places_on, alive_nodes()))

    def __str__(self) -> str:
        each = " and ".join(f"{amount:g} {name}" for name, amount in self.bundle.items())
        return (
            f"{self.least} worker{'s' * (self.least > 1)} with {each}{' each' * (self.least > 1)}"
        )


class Request:
    """Placement groups for some workers. They hold their room until the context ends."""

    def __init__(self, needs: Needs) -> None:
        self._needs, self.bundle = needs, needs.bundle
        self.groups: list[Any] = []

    def __enter__(self) -> "Request":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        while self.groups:
            ray.util.remove_placement_group(self.groups.pop())

    def ask(self, workers: int) -> None:
        self.groups.append(ray.util.placement_group([self._needs.bundle] * workers))

    def ask_for_the_rest(self, workers: int) -> None:
        """Request room for the workers that a job with this many lacks."""
        for _ in range(workers, self._needs.most, self._needs.step):
            self.ask(self._needs.step)

    @property
    def granted(self) -> int:
        tables = map(ray.util.placement_group_table, self.groups)
        return sum(len(table["bundles"]) for table in tables if table["state"] == "CREATED")


@contextmanager
def room_for(
    needs: Needs, seconds: float, say: Callable[[str], None], *, queues: bool = False
) -> Iterator[Request]:
    """Wait this long for the least workers, and take as many more as there is room for now.

    With `queues`, time in which the room exists but others use it doesn't count.
    """
    with Request(needs) as request:
        request.ask(needs.least)
        started = since = time.monotonic()
        has_said = False
        while not request.granted:
            now, capacity = time.monotonic(), needs.capacity()
            since = now if queues and capacity >= needs.least else since
            if now - since > max(seconds, _PLACING_SECONDS):
                raise _no_room(needs, capacity)
            if not has_said and (capacity < needs.least or now - started > _PLACING_SECONDS):
                say(f"Asked the cluster for {needs}. Waiting up to {seconds:.0f} s.")
                has_said = True
            time.sleep(1 if has_said else _POLL_SECONDS)
        request.ask_for_the_rest(needs.least)
        possible = min(needs.most, needs.capacity() // needs.step * needs.step)
        deadline = time.monotonic() + _PLACING_SECONDS
        while request.granted < possible and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        yield request


def _no_room(needs: Needs, capacity: int) -> UsageError:
    why = f"the cluster has room for {capacity}, and no node is on its way"
    if capacity >= needs.least:
        why = "other jobs are using the cluster"
    elif _is_starting_nodes():
        why = f"the cluster has room for {capacity}, and its new nodes aren't ready yet"
    return UsageError(f"The job needs {needs}, but {why}. {needs.advice}")


def _is_starting_nodes() -> bool:
    """Ray has no public call for this. These are the two that `ray status` makes."""
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return bool(status.pending_launches or status.pending_nodes)
    report = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report")
    return bool(report and (report["pending_launches"] or report["pending_nodes"]))


def finds_gpus(config: Config, seconds: float, say: Callable[[str], None]) -> bool:
    """Whether the cluster has a GPU, or its autoscaler starts one when asked."""
    if gpu_count() or (Needs.of(config, cuda=False).capacity() and not is_autoscaler_v2()):
        return bool(gpu_count())
    say("The cluster has no GPU now. Asking it for one; scaling.device=cpu skips this.")
    with Request(Needs.of(config, cuda=True)) as request:
        request.ask(1)
        started = active = time.monotonic()
        while not gpu_count():
            now, is_starting = time.monotonic(), _is_starting_nodes()
            active = now if is_starting else active
            if now - started > seconds or now - active > _REACTION_SECONDS:
                return is_starting
            time.sleep(1)
    return True
