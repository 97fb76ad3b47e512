"""Jobs without Ray. Under torchrun, rank 0 is the driver as well as a worker."""

import atexit
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from swag_dist.core.distributed.mesh import COLLECTIVE_TIMEOUT, GPU_BACKENDS, Mesh
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.errors import (
    ConnectError,
    LostWorkerError,
    SmallerPassesError,
    SwagError,
    error_named,
)
from swag_dist.service.workers.job import Job, work
from swag_dist.service.workers.stalls import StallWatch, interval, repeating
from swag_dist.terminal import Terminal
from swag_dist.training.config.load import validate
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import use_code_of
from swag_dist.training.sources import open_data
from swag_dist.user_code import describe

_RESUMING = "The same command resumes, and torchrun's --max-restarts repeats it by itself."


@contextmanager
def process_group(config: Config) -> Iterator[int]:
    """Join torchrun's other processes, if there are any, and give this one's rank."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Mesh.create().world.rank
        return
    gpus = 0 if config.scaling.device == "cpu" else torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    has_one_each = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # NCCL can't share a GPU
    try:
        dist.init_process_group(
            GPU_BACKENDS if has_one_each else "gloo", timeout=COLLECTIVE_TIMEOUT
        )
    except RuntimeError as error:
        raise ConnectError.because(describe(error)) from error
    try:
        yield dist.get_rank()
    except BaseException as error:
        # Destroying the group, now or as Python ends, deadlocks while a peer is in a collective.
        atexit.register(_end_process, 130 if isinstance(error, KeyboardInterrupt) else 1)
        raise
    dist.destroy_process_group()


def _end_process(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _work(job: Job, terminal: Terminal) -> None:
    """There is no driver to watch for stalls, so the first two ranks do. One may be the stalled one."""
    world, seconds = Mesh.create().world, job.config.scaling.stall_seconds
    world.all_gather_object(
        None
    )  # each has prepared its data, which takes a while with many shards
    say = terminal.say if world.rank == 0 else lambda message: None
    watch = StallWatch(job.run, job.attempt, world.size, seconds, say)

    def look() -> None:
        if stall := watch.look():
            terminal.fail(f"Error: The job has stalled. {stall} {_RESUMING}")
            _end_process(1)

    watches = world.size > 1 and world.rank < 2
    try:
        with repeating(look, interval(seconds)) if watches else nullcontext():
            work(job)
    except SmallerPassesError as error:
        raise SwagError(f"{error} {_RESUMING}") from None
    except LostWorkerError:
        if cause := read_if_present(job.run.error):
            raise error_named(cause["kind"], cause["message"]) from None
        raise


def lead(job: Job, terminal: Terminal) -> None:
    """Tell the other ranks what the job is, and work with them."""
    job = replace(job, attempt=uuid.uuid4().hex)
    fields = ("token", "cuda", "trains", "evaluates", "attempt")
    orders = {
        "config": job.config.model_dump(),
        "run": job.run.root.uri,
        "fields": {name: getattr(job, name) for name in fields},
    }
    job.run.error.delete()
    job.run.pause.delete()
    job.run.halt.delete()
    Mesh.create().world.all_gather_object(orders)
    _work(job, terminal)


def follow(terminal: Terminal) -> None:
    """Wait for rank 0 to check the plan and prepare the data. Rank 0 reports what goes wrong there."""
    try:
        orders: dict[str, Any] = Mesh.create().world.all_gather_object({})[0]
    except RuntimeError:
        raise SwagError("Rank 0 ended before the job started.") from None
    if orders:
        config, run = validate(orders["config"]), RunFolder(Location.of(orders["run"]))
        use_code_of(run, config)
        _work(Job(config, open_data(config, run=run), run, **orders["fields"]), terminal)


def dismiss() -> None:
    """Tell the other ranks that there is nothing to do."""
    Mesh.create().world.all_gather_object({})
