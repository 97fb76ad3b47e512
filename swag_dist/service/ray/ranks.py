"""Calls a function on the workers that a job would get, without the job's storage."""

import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

import ray.train
from ray.train.torch import TorchTrainer

from swag_dist.errors import ConnectError, SwagError
from swag_dist.redaction import redact
from swag_dist.service.ray.capacity import Needs, alive_nodes
from swag_dist.service.ray.cluster import restore_home
from swag_dist.service.ray.nodes import node_name
from swag_dist.service.ray.train import placement, raised_in

T = TypeVar("T")


class _Mailbox:
    """Takes each rank's result. They don't travel by collectives, which may be what is broken."""

    def __init__(self) -> None:
        self._results: dict[int, tuple[str, Any]] = {}

    def put(self, rank: int, node: str, result: Any) -> None:
        self._results[rank] = node, result

    def in_order(self) -> list[tuple[str, Any]]:
        return [self._results[rank] for rank in sorted(self._results)]


def _rank(arguments: dict[str, Any]) -> None:
    restore_home()
    result, rank = arguments["function"](), ray.train.get_context().get_world_rank()
    ray.get(arguments["mailbox"].put.remote(rank, ray.get_runtime_context().get_node_id(), result))


def on_ranks(function: Callable[[], T], needs: Needs, timeout: float) -> list[tuple[str, T]]:
    """Return each rank's node and result. `timeout` is in seconds, for a collective."""
    mailbox = ray.remote(num_cpus=0)(_Mailbox).remote()
    with (
        tempfile.TemporaryDirectory() as folder
    ):  # only Ray's controller, on this node, writes there
        trainer = TorchTrainer(
            _rank,
            train_loop_config={"function": function, "mailbox": mailbox},
            run_config=ray.train.RunConfig(storage_path=folder),
            **placement(needs, needs.most, timeout),
        )
        try:
            trainer.fit()
        except (ray.train.TrainingFailedError, ray.exceptions.RayError) as error:
            ours = (cause for cause in raised_in(error) if isinstance(cause, SwagError))
            raise next(
                ours, ConnectError.because(redact(str(error)).strip().splitlines()[-1])
            ) from None
    names = {node["NodeID"]: node_name(node) for node in alive_nodes()}
    return [(names.get(node, node), result) for node, result in ray.get(mailbox.in_order.remote())]
