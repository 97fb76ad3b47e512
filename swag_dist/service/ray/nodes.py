"""Ray tasks on the cluster's nodes: checks of their memory, GPUs and files."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from swag_dist.core.store.location import Location
from swag_dist.errors import SwagError, UsageError
from swag_dist.redaction import redact
from swag_dist.service.machines import Reach
from swag_dist.service.ray.capacity import Needs, Request, alive_nodes
from swag_dist.service.ray.cluster import restore_home

T = TypeVar("T")

SHARED_STORAGE = (
    "A path on one node's own disk can't serve a cluster: put run.storage and the data on s3:// or on a "
    "filesystem that all nodes mount, and give every node the credentials."
)
_ANSWER_SECONDS = 180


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


def nccl_reach(needs: Needs) -> Reach:
    """Say how far NCCL must reach for these workers, if they take as few nodes as they can."""
    if needs.bundle.get("GPU") != 1 or needs.most == 1:
        return Reach.NONE
    fits_one = any(needs.places_on(node) >= needs.most for node in alive_nodes())
    return Reach.ONE_NODE if fits_one else Reach.SEVERAL_NODES


def _gpu_memory() -> int | str:
    import torch

    try:
        return int(torch.cuda.get_device_properties(0).total_memory)
    except (AssertionError, RuntimeError) as error:  # torch asserts that it was built with CUDA
        return f"On {socket.gethostname()}, torch can't use the GPU that Ray offers: {error}"


def gpu_memory(room: Request) -> float:
    """Return the memory of one of the GPUs that the request holds. Raises if torch can't use it."""
    inside = PlacementGroupSchedulingStrategy(room.groups[0], 0)
    task = ray.remote(num_cpus=0, num_gpus=room.bundle["GPU"], scheduling_strategy=inside)(
        _gpu_memory
    )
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


def unreachable(files: Sequence[Location]) -> str | None:
    """Say why this node can't see one of these files, if it can't."""
    for file in files:
        try:
            if not file.exists():
                return f"{file} isn't there"
        except SwagError as error:
            return str(error)
    return None


def node_name(node: Mapping[str, Any]) -> str:
    """Name one of `ray.nodes()` for a message. Its id tells apart the nodes of one host."""
    return (
        f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, node {node['NodeID'][:8]})"
    )


def _at_home(function: Callable[[], T]) -> T:
    restore_home()
    return function()


def _ask_nodes(
    function: Callable[[], object], resource: str = "CPU"
) -> list[tuple[dict[str, Any], Any]]:
    """Each node that has the resource, with its pending answer."""
    ask: Callable[..., Any] = ray.remote(num_cpus=0, max_retries=0)(_at_home).options
    return [
        (
            node,
            ask(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(function),
        )
        for node in alive_nodes()
        if node["Resources"].get(resource)
    ]


def on_each_node(
    function: Callable[[], T], cuda: bool = False
) -> tuple[dict[str, T], dict[str, str]]:
    """Call a function on every node that can run a worker. Return the results and the errors, by the nodes' names."""
    results, errors, deadline = {}, {}, time.monotonic() + _ANSWER_SECONDS
    for node, answer in _ask_nodes(function, "GPU" if cuda else "CPU"):
        try:
            results[node_name(node)] = ray.get(answer, timeout=max(1, deadline - time.monotonic()))
        except ray.exceptions.GetTimeoutError:
            errors[node_name(node)] = f"No answer came within {_ANSWER_SECONDS} s"
        except ray.exceptions.RayError as error:
            errors[node_name(node)] = redact(str(error).strip().splitlines()[-1])
    return results, errors


def wait_for_node_status() -> None:
    """Wait until each node has answered or is known to be dead, which takes Ray a while."""
    deadline = time.monotonic() + 120
    for node, answer in _ask_nodes(socket.gethostname):
        while node["NodeID"] in node_ids() and time.monotonic() < deadline:
            with suppress(ray.exceptions.RayError):
                ray.get(answer, timeout=1)
                break
            time.sleep(0.5)


def check_reach(files: Sequence[Location]) -> None:
    """Raise unless every node that can run a worker sees these files, as the driver does."""
    problems, errors = on_each_node(partial(unreachable, files))
    if errors:
        node, error = next(iter(errors.items()))
        raise UsageError(f"On the node {node} swag-dist can't run: {error}")
    for node, problem in problems.items():
        if problem:
            raise UsageError(f"On the node {node}, {problem}. {SHARED_STORAGE}")
