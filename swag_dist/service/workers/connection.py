"""A job's first collectives, which show that its workers reach one another, and how fast."""

import os
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from swag_dist.core.distributed.mesh import Axis
from swag_dist.errors import ConnectError, hardware_fault
from swag_dist.user_code import describe

_BYTES = {"cpu": 1 << 20, "cuda": 1 << 27}
_TURNS = 3


def nccl_networks(log: str) -> str:
    """What NCCL's log says that it uses between nodes, such as `IB`, `Libfabric` or `Socket`."""
    return ", ".join(sorted(set(re.findall(r"NCCL INFO Using network (.+\S)", log))))


@dataclass(frozen=True)
class Connection:
    """How a job's ranks are connected.

    Attributes:
        bandwidth: of an all-reduce in GB/s, as nccl-tests' bus bandwidth, which is comparable with that of the links.
        networks: what NCCL uses between nodes, if that is known.
    """

    ranks: int
    bandwidth: float
    transport: str
    networks: str = ""

    def __str__(self) -> str:
        return (
            f"all-reduce of {self.ranks} ranks: {self.bandwidth:.2f} GB/s through {self.transport}"
        )


def _bandwidth(world: Axis, device: torch.device) -> float:
    values, seconds = torch.zeros(_BYTES[device.type] // 4, device=device), []
    for _ in range(_TURNS):
        started = time.perf_counter()
        world.sum(values)[0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * (world.size - 1) / world.size * values.nbytes / min(seconds) / 1e9


def check_connection(world: Axis, device: torch.device) -> Connection | None:
    """Run a job's first collectives, and describe them if there are several ranks. Call on every rank."""
    if world.size == 1:
        return None
    log = Path(tempfile.gettempdir(), f"swag-dist-nccl-{os.getpid()}.log")
    if (
        device.type == "cuda" and "NCCL_DEBUG" not in os.environ
    ):  # it sets itself up in the first call
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(log))
    try:
        speed = _bandwidth(world, device)
    except RuntimeError as error:
        raise hardware_fault(error) or ConnectError.because(describe(error)) from error
    if device.type != "cuda":
        return Connection(world.size, speed, "gloo")
    networks = nccl_networks(log.read_text(errors="replace")) if log.exists() else ""
    transport = (
        f"NCCL, over {networks} between nodes (see {log})" if networks else "the GPUs' backend"
    )
    return Connection(world.size, speed, transport, networks)
