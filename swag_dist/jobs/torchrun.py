"""Jobs without Ray. Under torchrun, rank 0 is the driver as well as a worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from swag_dist.config.load import validate
from swag_dist.config.schema import Config
from swag_dist.data.prepare import prepare_data
from swag_dist.distributed.mesh import COLLECTIVE_TIMEOUT, Mesh
from swag_dist.errors import SwagError
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.training.work import Job, work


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
    dist.init_process_group("nccl" if cuda else "gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


def lead(job: Job) -> None:
    """Tell the other ranks what the job is, and work with them."""
    results = job.results and job.results.root.uri
    orders = {"run": job.run.root.uri, "token": job.token, "cuda": job.cuda, "trains": job.trains}
    Mesh.create().world.gather(orders | {"results": results, "config": job.config.model_dump()})
    job.run.error.delete()
    work(job)


def follow() -> None:
    """Wait for rank 0 to check the plan and prepare the data. Rank 0 reports what goes wrong there."""
    try:
        orders: dict[str, Any] = Mesh.create().world.gather({})[0]
    except RuntimeError:
        raise SwagError("Rank 0 ended before the job started.") from None
    if orders:
        config = validate(orders["config"])
        job = Job(
            config,
            prepare_data(config),
            RunFolder(Location.of(orders["run"])),
            orders["token"],
            orders["cuda"],
        )
        results = orders["results"] and RunFolder(Location.of(orders["results"]))
        work(replace(job, trains=orders["trains"], results=results))


def dismiss() -> None:
    """Tell the other ranks that there is nothing to do."""
    Mesh.create().world.gather({})
