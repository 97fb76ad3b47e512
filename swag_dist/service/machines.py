"""Describes a node's software, shared memory and RDMA, and judges a cluster's nodes by that. It loads no torch."""

import platform
import re
import resource
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from swag_dist.errors import listing
from swag_dist.service.findings import Finding, size_in_words
from swag_dist.version import __version__

_LEAST_SHARED_BYTES = 1e9  # Docker gives 64 MB. NCCL's documentation asks for 1 GB.
_LEAST_LOCKED_BYTES = 1e9  # Linux gives 8 MB or less
_CAP_IPC_LOCK = 1 << 14


class Reach(Enum):
    """Among which workers a job uses NCCL."""

    NONE, ONE_NODE, SEVERAL_NODES = range(3)


@dataclass(frozen=True)
class Machine:
    """What a node has.

    Attributes:
        versions: of Ray, Python, torch and this package.
        driver: the version of NVIDIA's, if it has one.
        shared_bytes: the size of /dev/shm, where there is one.
        locked_bytes: how much memory a process may lock, or None for any amount.
        rdma: its InfiniBand, RoCE and EFA cards whose link is up.
        may_use_rdma: whether it has their device files too, which a container must be given.
    """

    versions: Mapping[str, str]
    driver: str | None = None
    shared_bytes: int | None = None
    locked_bytes: int | None = None
    rdma: tuple[str, ...] = ()
    may_use_rdma: bool = False


def _text_of(file: Path) -> str:
    with suppress(OSError):
        return file.read_text()
    return ""


def _version_of(package: str) -> str:
    with suppress(PackageNotFoundError):
        return version(package).partition("+")[0]  # a head may well have the CPU build
    return "missing"


def _locked_bytes() -> int | None:
    capabilities = re.search(r"CapEff:\s*(\w+)", _text_of(Path("/proc/self/status")))
    is_exempt = capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if is_exempt or limit == resource.RLIM_INFINITY else limit


def this_machine() -> Machine:
    """Describe the node that this process runs on."""
    versions = {
        "Ray": _version_of("ray"),
        "Python": platform.python_version(),
        "torch": _version_of("torch"),
        "swag-dist": __version__,
    }
    driver = re.search(r"NVRM.*\s(\d+\.[\d.]+)\s", _text_of(Path("/proc/driver/nvidia/version")))
    ports = Path("/sys/class/infiniband").glob("*/ports/*/state")
    cards = {port.parents[2].name for port in ports if "ACTIVE" in _text_of(port)}
    shared = shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else None
    return Machine(
        versions,
        driver[1] if driver else None,
        shared,
        _locked_bytes(),
        tuple(sorted(cards)),
        bool(cards) and Path("/dev/infiniband").is_dir(),
    )


def check_versions(head: Machine, nodes: Mapping[str, Machine]) -> Iterator[Finding]:
    """Name the nodes whose versions differ from those of most. In a tie, those of the job's `head` count."""
    everywhere, is_alike = {"the node that leads the job": head, **nodes}, True
    for package in head.versions:
        found = {name: machine.versions[package] for name, machine in everywhere.items()}
        ((usual, _),) = Counter(found.values()).most_common(1)
        for other in sorted(set(found.values()) - {usual}):
            is_alike, named = False, listing(name for name in found if found[name] == other)
            text = f"{package} is {other} on {named}, but {usual} elsewhere."
            yield Finding(
                "versions",
                text,
                "FAILED",
                f"Install {package} {usual} there, or give all nodes one image.",
            )
    if is_alike:
        drivers = sorted({machine.driver for machine in nodes.values() if machine.driver})
        packages = ", ".join(map(" ".join, head.versions.items()))
        driver = f"NVIDIA driver {listing(drivers)}" if drivers else "no NVIDIA driver"
        yield Finding("versions", f"{packages}; {driver}")


def check_shared_memory(nodes: Mapping[str, Machine], reach: Reach) -> Finding:
    """NCCL can't do without it. Loader processes need it only for some data, so otherwise too little is a warning."""
    sizes = {
        name: node.shared_bytes for name, node in nodes.items() if node.shared_bytes is not None
    }
    if not sizes:
        return Finding("shared memory", "this system has no /dev/shm, and needs none")
    least = size_in_words(min(sizes.values()))
    if small := [name for name, size in sizes.items() if size < _LEAST_SHARED_BYTES]:
        return Finding(
            "shared memory",
            f"/dev/shm has only {least} on {listing(small)}. Loader processes and NCCL pass their data through it.",
            "warning" if reach is Reach.NONE else "FAILED",
            "Start Docker with --shm-size=8g, or on Kubernetes mount an emptyDir with `medium: Memory` there.",
        )
    return Finding("shared memory", f"{least} or more in /dev/shm")


def check_locked_memory(nodes: Mapping[str, Machine], reach: Reach) -> Finding:
    """The limit matters only to RDMA, which NCCL uses between nodes."""
    limits = {
        name: node.locked_bytes for name, node in nodes.items() if node.locked_bytes is not None
    }
    if not limits:
        return Finding("locked memory", "unlimited")
    least = size_in_words(min(limits.values()))
    low = [
        name
        for name, limit in limits.items()
        if limit < _LEAST_LOCKED_BYTES and nodes[name].may_use_rdma
    ]
    if reach is Reach.SEVERAL_NODES and low:
        return Finding(
            "locked memory",
            f"A process may lock only {least} on {listing(low)}, which is too little for RDMA.",
            "FAILED",
            "Start Docker with --ulimit memlock=-1, apply cluster/rdma-patch.yaml on Kubernetes, or run "
            "`ulimit -l unlimited` before `ray start`.",
        )
    return Finding("locked memory", f"{least} or more, which is enough for this job's network")


def check_machines(nodes: Mapping[str, Machine], reach: Reach) -> list[Finding]:
    """Check the nodes of a job that this process leads."""
    if not nodes:
        return []
    memory = check_shared_memory(nodes, reach), check_locked_memory(nodes, reach)
    return [*check_versions(this_machine(), nodes), *memory]
