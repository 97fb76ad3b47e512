"""Jobs without Ray. Under torchrun, rank 0 is the driver as well as a worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from swag_dist.config.load import validate
from swag_dist.config.schema import Config
from swag_dist.data.prepare import prepare_data
from swag_dist.distributed.mesh import COLLECTIVE_TIMEOUT, GPU_BACKENDS, Mesh
from swag_dist.errors import SwagError
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.worker.job import Job, work


@contextmanager
def process_group(config: Config) -> Iterator[int]:
    """Join torchrun's other processes, if there are any, and give this one's rank."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Mesh.create().world.rank
        return
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cuda = config.scaling.device != "cpu" and torch.cuda.device_count() >= local
    if cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group(GPU_BACKENDS if cuda else "gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


def lead(job: Job) -> None:
    """Tell the other ranks what the job is, and work with them."""
    orders = {
        "config": job.config.model_dump(),
        "run": job.run.root.uri,
        "fields": {name: getattr(job, name) for name in ("token", "cuda", "trains", "evaluates")},
    }
    Mesh.create().world.gather(orders)
    job.run.error.delete()
    work(job)


def follow() -> None:
    """Wait for rank 0 to check the plan and prepare the data. Rank 0 reports what goes wrong there."""
    try:
        orders: dict[str, Any] = Mesh.create().world.gather({})[0]
    except RuntimeError:
        raise SwagError("Rank 0 ended before the job started.") from None
    if orders:
        config, run = validate(orders["config"]), RunFolder(Location.of(orders["run"]))
        work(Job(config, prepare_data(config), run, **orders["fields"]))


def dismiss() -> None:
    """Tell the other ranks that there is nothing to do."""
    Mesh.create().world.gather({})
