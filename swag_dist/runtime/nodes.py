"""What the connected cluster offers, and whether each node reaches what a job needs."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from swag_dist.config.schema import Config
from swag_dist.errors import SwagError, UsageError
from swag_dist.runtime.cluster import restore_home
from swag_dist.store.location import Location


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def node_count() -> int:
    return len(_alive())


def has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def worker_resources(config: Config, cuda: bool) -> dict[str, float]:
    return {"CPU": config.scaling.cpus_per_worker} | ({"GPU": 1} if cuda else {})


def _places(node: dict[str, Any], needs: dict[str, float]) -> int:
    return min(
        int(node["Resources"].get(name, 0) / amount + 1e-9) for name, amount in needs.items()
    )


def capacity(config: Config, cuda: bool) -> int:
    """How many workers the living nodes have room for."""
    return sum(_places(node, worker_resources(config, cuda)) for node in _alive())


def memory_per_worker(config: Config, cuda: bool) -> float:
    """The least memory that a worker may find, when as many as fit share a node."""
    needs = worker_resources(config, cuda)
    shares = [
        (node["Resources"].get("memory", 0) + node["Resources"].get("object_store_memory", 0))
        / min(_places(node, needs), config.scaling.workers)
        for node in _alive()
        if _places(node, needs)
    ]
    return float(min(shares, default=float("inf")))


def _gpu_memory() -> int:
    import torch

    return int(torch.cuda.get_device_properties(0).total_memory)


def gpu_memory() -> float:
    """That of one free GPU, or no limit if none comes free in time."""
    answer = ray.remote(num_cpus=0, num_gpus=1)(_gpu_memory).remote()
    try:
        return float(ray.get(answer, timeout=60))
    except ray.exceptions.RayError:
        ray.cancel(answer)
        return float("inf")


def choose_workers(config: Config, cuda: bool, trains: bool) -> int:
    """As many as fit, from scaling.min_workers up, in whole chains. Waits for nodes if too few do."""
    scaling, chains = config.scaling, config.swag.chains if trains else 1
    least, asked = scaling.min_workers or scaling.workers, None
    deadline = time.monotonic() + scaling.wait_seconds
    while (workers := min(capacity(config, cuda), scaling.workers) // chains * chains) < least:
        if time.monotonic() >= deadline:
            raise UsageError(
                f"The job needs {least} workers with {worker_resources(config, cuda)} each, but the "
                f"cluster has room for {capacity(config, cuda)}. Lower scaling.workers, set "
                "scaling.min_workers, or wait longer for new nodes with scaling.wait_seconds."
            )
        if not asked:  # a waiting placement group is what makes an autoscaler add nodes
            asked = ray.util.placement_group([worker_resources(config, cuda)] * scaling.workers)
        time.sleep(1)
    if asked:
        ray.util.remove_placement_group(asked)
    return workers


def _unreachable(files: Sequence[Location]) -> str | None:
    restore_home()
    for file in files:
        try:
            if not file.exists():
                return f"{file} isn't there"
        except SwagError as error:
            return str(error)
    return None


def _ask_nodes(files: Sequence[Location]) -> list[tuple[dict[str, Any], Any]]:
    """Each node that can run a worker, with its pending answer."""
    look: Callable[..., Any] = ray.remote(num_cpus=0, max_retries=0)(_unreachable).options
    return [
        (
            node,
            look(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(files),
        )
        for node in _alive()
        if node["Resources"].get("CPU")
    ]


def wait_for_node_status() -> None:
    """Wait until each node has answered or is known to be dead, which takes Ray a while."""
    deadline = time.monotonic() + 120
    for node, answer in _ask_nodes([]):
        while node["NodeID"] in {n["NodeID"] for n in _alive()} and time.monotonic() < deadline:
            with suppress(ray.exceptions.RayError):
                ray.get(answer, timeout=1)
                break
            time.sleep(0.5)


def check_reach(files: Sequence[Location]) -> None:
    """Raise unless every node that can run a worker sees these files, as the driver does."""
    for node, answer in _ask_nodes(files):
        where = f"On the node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        try:
            problem = ray.get(answer, timeout=180)
        except ray.exceptions.RayError as error:
            raise UsageError(
                f"{where} swag-dist can't run: {str(error).splitlines()[-1]}"
            ) from None
        if problem:
            raise UsageError(
                f"{where}, {problem}. A path on one node's own disk can't serve a cluster: put "
                "run.storage and the data on s3:// or on a filesystem that all nodes mount, and "
                "give every node the credentials."
            )
