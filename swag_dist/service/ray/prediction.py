"""Predicts on a cluster: a whole model in each of Ray Data's actors, or one model sharded over actors."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import ray
import ray.data
import torch
import torch.distributed as dist
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from swag_dist.core.distributed.mesh import COLLECTIVE_TIMEOUT, GPU_BACKENDS
from swag_dist.errors import SwagError
from swag_dist.inference.prediction.predictor import Predictor, ShardedPredictor
from swag_dist.service.ray.capacity import Needs, is_embedded, room_for
from swag_dist.service.ray.cluster import restore_home
from swag_dist.training.data.examples import Examples

_WAVE_SHARE = 0.3  # of the driver's node's object store, which holds the input that is in work


class _Actor:
    """A row of the dataset is the number of a block, which the actor fetches itself."""

    def __init__(
        self, run: str, options: dict[str, Any], blocks: list[Any], max_error: float | None
    ) -> None:
        restore_home()
        self._predictor, self._blocks = Predictor(run, **options), blocks
        self._max_error = max_error

    def __call__(self, batch: dict[str, Any]) -> pd.DataFrame:
        block = ray.get(self._blocks[batch["block"][0]])
        return self._predictor.predict_block(block, max_error=self._max_error)


def _waves(blocks: Iterator[Examples]) -> Iterator[list[Any]]:
    node = ray.get_runtime_context().get_node_id()
    store = next(n["Resources"]["object_store_memory"] for n in ray.nodes() if n["NodeID"] == node)
    wave, size = [], 0
    for block in blocks:
        wave.append(ray.put(block))
        size += sum(sum(map(len, v)) if v.dtype == object else v.nbytes for v in block.values())
        if size > _WAVE_SHARE * store:
            yield wave
            wave, size = [], 0
    if wave:
        yield wave


def needs_of(device: object, workers: int) -> Needs:
    """The resources that so many prediction workers need on this device."""
    gpu: dict[str, float] = {"GPU": 1} if str(device).startswith("cuda") else {}
    advice = "Lower --workers, or wait longer with --wait-seconds."
    return Needs({"CPU": 1} | gpu, workers, workers, advice=advice)


def worker_failure(error: Exception) -> SwagError:
    """The error to report when a prediction worker has failed."""
    return SwagError(f"A prediction worker failed: {str(error).strip().splitlines()[-1]}")


def predict_on_ray(
    blocks: Iterator[Examples],
    run: str,
    options: dict[str, Any],
    workers: int,
    max_error: float | None,
    wait_seconds: float,
    say: Callable[[str], None],
) -> Iterator[pd.DataFrame]:
    """Yield predictions in the input's order. The driver reads, so only it needs the input."""
    needs = needs_of(options["device"], workers)
    with room_for(needs, 0 if is_embedded() else wait_seconds, say):
        pass  # Ray Data would wait for ever, and in silence
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    for wave in _waves(blocks):
        numbers = ray.data.from_items(
            [{"block": i} for i in range(len(wave))], override_num_blocks=len(wave)
        )
        predictions = numbers.map_batches(
            _Actor,
            fn_constructor_args=(run, options, wave, max_error),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(wave))),
            num_cpus=1,
            num_gpus=needs.bundle.get("GPU", 0),
        )
        try:
            yield from predictions.iter_batches(batch_size=None, batch_format="pandas")
        except ray.exceptions.RayError as error:
            raise worker_failure(error) from None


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
    """Predict with one model that is sharded over actors. Every actor gets every block, and computes its share of
    the rows.
    """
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
                [
                    actor.open.remote(store, i, workers, run, options)
                    for i, actor in enumerate(ranks)
                ]
            )
            for block in map(ray.put, blocks):
                yield ray.get([actor.predict.remote(block, max_error) for actor in ranks])[0]
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise (cause if isinstance(cause, SwagError) else worker_failure(error)) from None
