"""Whether the workers that a config asks for are possible. Quick, and without torch."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from swag_dist.errors import UsageError
from swag_dist.training.config.schema import Config


def cpu_count() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def memory_bytes() -> int:
    """The memory that this process may use, within a container's limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def check_workers(config: Config, workers: int) -> None:
    """Raise unless the chains and the batch can be shared among so many workers."""
    chains, batch = config.swag.chains, config.train.batch_size
    if workers % config.worker_multiple and not (workers == 1 and config.independent):
        raise UsageError(
            f"swag.chains={chains} doesn't divide the number of workers, {workers}. "
            "Every chain needs the same number of replicas, except that a single worker can "
            "train any number with swag.mode=independent."
        )
    sharing = workers // chains if config.independent or not config.start_epoch else workers
    if batch < sharing:
        raise UsageError(
            f"train.batch_size={batch} is the global batch, too small for {sharing} workers."
        )


def workers_for_gpus(workers: int, chains: int, gpus: int) -> int:
    """Return the number of workers for these GPUs: one each, in whole chains. With more chains than GPUs, the
    chains share them.
    """
    return min(workers, max(chains, min(workers, gpus) // chains * chains))


def check_cores(config: Config) -> None:
    """Raise unless this machine has the cores for the least number of workers."""
    scaling = config.scaling
    least = scaling.min_workers or scaling.workers
    if least * scaling.cpus_per_worker > cpu_count():
        raise UsageError(
            f"scaling.workers={scaling.workers} needs {least * scaling.cpus_per_worker:g} CPUs, but this "
            f"machine has {cpu_count()}. Use fewer workers, lower scaling.cpus_per_worker, or name a "
            "cluster in scaling.address."
        )
