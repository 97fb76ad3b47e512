"""Samples the load on a worker's node, under the names of MLflow's system metrics."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.store.journal import Journal
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import SwagError
from swag_dist.service.workers.stalls import repeating

_SECONDS = 10  # between samples, as in MLflow's own monitor
_LEAST_CPU_SECONDS = 0.2  # the kernel counts in hundredths


def _counters() -> dict[str, float]:
    cpu, network = psutil.cpu_times(), psutil.net_io_counters(pernic=True).values()
    waiting = cpu.idle + getattr(cpu, "iowait", 0)
    return {
        "time": time.time(),
        "cpu": sum(cpu),
        "busy": sum(cpu) - waiting,
        "received": sum(card.bytes_recv for card in network),
        "sent": sum(card.bytes_sent for card in network),
    }


def _gpu_load() -> dict[str, float]:
    """The load on all of the node's GPUs, as far as the driver tells it. Partitioned ones have no utilisation."""
    import pynvml

    load = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            gpu, name = pynvml.nvmlDeviceGetHandleByIndex(index), f"gpu_{index}"
            with suppress(pynvml.NVMLError):
                load[f"{name}_memory_usage_megabytes"] = (
                    pynvml.nvmlDeviceGetMemoryInfo(gpu).used / 1e6
                )
                load[f"{name}_power_usage_watts"] = pynvml.nvmlDeviceGetPowerUsage(gpu) / 1e3
                load[f"{name}_utilization_percentage"] = pynvml.nvmlDeviceGetUtilizationRates(
                    gpu
                ).gpu
    return load


def _load(used: dict[str, float]) -> dict[str, float]:
    """`used` is by how much the counters have grown."""
    memory = psutil.virtual_memory()
    return {
        "cpu_utilization_percentage": 100 * used["busy"] / used["cpu"],
        "system_memory_usage_megabytes": (memory.total - memory.available) / 1e6,
        "system_memory_usage_percentage": memory.percent,
        "network_receive_megabytes_per_second": used["received"] / used["time"] / 1e6,
        "network_transmit_megabytes_per_second": used["sent"] / used["time"] / 1e6,
    }


@contextmanager
def sampling_load(run: RunFolder, world: Axis, cuda: bool) -> Iterator[None]:
    """Have each node's first rank add the load to that node's journal, during this context. Call on every rank."""
    node = socket.gethostname()
    if world.all_gather_object(node).index(node) != world.rank:
        yield
        return
    journal, before = Journal(run.system / node), _counters()

    def sample() -> None:
        now = _counters()
        used = {name: now[name] - before[name] for name in now}
        if used["cpu"] > _LEAST_CPU_SECONDS:
            before.update(now)
            journal.add([{"time": now["time"]} | _load(used) | (_gpu_load() if cuda else {})])

    with repeating(sample, _SECONDS):
        yield
    with suppress(SwagError):
        sample()
