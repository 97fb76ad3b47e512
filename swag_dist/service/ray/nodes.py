"""Ray tasks on the cluster's nodes: checks of their memory, GPUs and files."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from swag_dist.core.store.location import Location
from swag_dist.errors import SwagError, UsageError
from swag_dist.service.ray.capacity import Needs, Request, alive_nodes
from swag_dist.service.ray.cluster import restore_home


def node_ids() -> set[str]:
    """The ids of the nodes that are alive."""
    return {node["NodeID"] for node in alive_nodes()}


def memory_per_worker(needs: Needs) -> float:
    """The least host memory that a worker may find, when as many as fit share a node."""
    shares = [
        (node["Resources"].get("memory", 0) + node["Resources"].get("object_store_memory", 0))
        / min(needs.places_on(node), needs.most)
        for node in alive_nodes()
        if needs.places_on(node)
    ]
    return float(min(shares, default=float("inf")))


def _gpu_memory() -> int | str:
    import torch

    try:
        return int(torch.cuda.get_device_properties(0).total_memory)
    except (AssertionError, RuntimeError) as error:  # torch asserts that it was built with CUDA
        return f"On {socket.gethostname()}, torch can't use the GPU that Ray offers: {error}"


def gpu_memory(room: Request) -> float:
    """Return the memory of one of the GPUs that the request holds. Raises if torch can't use it."""
    inside = PlacementGroupSchedulingStrategy(room.groups[0], 0)
    task = ray.remote(num_cpus=0, num_gpus=1, scheduling_strategy=inside)(_gpu_memory)
    try:
        answer = ray.get(task.remote())
    except ray.exceptions.RayError as error:
        raise UsageError(
            f"swag-dist can't run on a GPU node: {str(error).splitlines()[-1]}"
        ) from None
    if isinstance(answer, str):
        raise UsageError(
            f"{answer}\nThe nodes need a CUDA build of torch and a driver, and a container needs "
            "NVIDIA's runtime and NVIDIA_VISIBLE_DEVICES. To use CPUs, set scaling.device=cpu."
        )
    return float(answer)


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
        for node in alive_nodes()
        if node["Resources"].get("CPU")
    ]


def wait_for_node_status() -> None:
    """Wait until each node has answered or is known to be dead, which takes Ray a while."""
    deadline = time.monotonic() + 120
    for node, answer in _ask_nodes([]):
        while node["NodeID"] in node_ids() and time.monotonic() < deadline:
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
