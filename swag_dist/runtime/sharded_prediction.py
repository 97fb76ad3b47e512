"""Predicts with one model that is sharded over Ray actors, because no one of them has room for it."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import ray
import torch
import torch.distributed as dist
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from swag_dist.data.index import Examples
from swag_dist.distributed.mesh import COLLECTIVE_TIMEOUT, GPU_BACKENDS
from swag_dist.errors import SwagError
from swag_dist.prediction.predictor import ShardedPredictor
from swag_dist.runtime.capacity import is_embedded, room_for
from swag_dist.runtime.cluster import restore_home
from swag_dist.runtime.data import needs_of, worker_failure


class _Rank:
    def host(self) -> tuple[str, int]:
        """Open the store through which the ranks find one another."""
        address = ray.util.get_node_ip_address()
        self._store = TCPStore(address, 0, is_master=True, wait_for_workers=False)
        return address, self._store.port

    def open(
        self, store: tuple[str, int], rank: int, size: int, run: str, options: dict[str, Any]
    ) -> None:
        restore_home()
        if uses_gpu := str(options["device"]).startswith("cuda"):
            torch.cuda.set_device(0)  # Ray shows an actor only its own
        dist.init_process_group(
            GPU_BACKENDS if uses_gpu else "gloo",
            store=TCPStore(*store),
            rank=rank,
            world_size=size,
            timeout=COLLECTIVE_TIMEOUT,
        )
        self._predictor = ShardedPredictor(run, **options)

    def predict(self, block: Examples, max_error: float | None) -> pd.DataFrame | None:
        frame = self._predictor.predict_block(block, max_error=max_error)
        return None if dist.get_rank() else frame


def predict_sharded(
    blocks: Iterator[Examples],
    run: str,
    options: dict[str, Any],
    workers: int,
    max_error: float | None,
    wait_seconds: float,
    say: Callable[[str], None],
) -> Iterator[pd.DataFrame]:
    """Every actor gets every block, and computes its share of the rows."""
    needs = needs_of(options["device"], workers)
    with room_for(needs, 0 if is_embedded() else wait_seconds, say) as room:
        kind: Any = ray.remote(_Rank).options(
            num_cpus=1,
            num_gpus=needs.bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(room.groups[0]),
        )
        ranks = [kind.remote() for _ in range(workers)]
        try:
            store = ray.get(ranks[0].host.remote())
            ray.get(
                [own.open.remote(store, i, workers, run, options) for i, own in enumerate(ranks)]
            )
            for block in map(ray.put, blocks):
                yield ray.get([own.predict.remote(block, max_error) for own in ranks])[0]
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise (cause if isinstance(cause, SwagError) else worker_failure(error)) from None
