"""Checks on a job's workers that sums come out right, how fast they travel, and that no worker lags."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.errors import listing
from swag_dist.service.findings import Finding
from swag_dist.service.machines import Machine
from swag_dist.service.workers.connection import Connection, check_connection
from swag_dist.service.workers.job import own_device

_LENGTHS = (3, 1 << 20)  # short and long messages take different algorithms
_MATRIX_SIDES = {"cpu": 256, "cuda": 4096}
_TURNS, _TURN_SECONDS = 5, 0.4
_SLOW = 0.6  # of the other workers' speed, in every turn
# Runs a function on every rank of new workers, and returns each rank's node and result.
OnRanks = Callable[[Callable[[], Any]], list[tuple[str, Any]]]


@dataclass(frozen=True)
class RankReport:
    """What one rank has measured. `speeds` are in FLOP/s, one for each turn."""

    is_right: bool
    connection: Connection | None
    speeds: Sequence[float]


def _sums_are_right(ranks: Axis, device: torch.device) -> bool:
    """All-reduce, broadcast and exchange small whole numbers, whose sums are exact. Call on every rank."""
    outcomes = []
    for length in _LENGTHS:
        pattern = torch.arange(length, device=device) % 7 + 1.0
        total, sent = pattern * (ranks.rank + 1), pattern * (ranks.rank + 1)
        dist.all_reduce(total, group=ranks.group)  # also for a lone rank, which `Axis` would skip
        ranks.broadcast(sent, 0)
        outcomes += [total.equal(pattern * sum(range(ranks.size + 1))), sent.equal(pattern)]
    others, one_each = torch.arange(ranks.size, device=device), [1] * ranks.size
    received = ranks.all_to_all(others + ranks.rank * ranks.size, one_each, one_each)
    return all(outcomes) and received.equal(others * ranks.size + ranks.rank)


def _speed(device: torch.device) -> float:
    """Multiply matrices for a fixed time, so that time which other processes take away counts too."""
    side, products = _MATRIX_SIDES[device.type], 0
    matrix, started = torch.ones(side, side, device=device), time.perf_counter()
    while (seconds := time.perf_counter() - started) < _TURN_SECONDS:
        (matrix @ matrix)[0, 0].item()
        products += 1
    return 2 * side**3 * products / seconds


def _measure(cuda: bool) -> RankReport:
    """Call on every rank."""
    os.environ.pop("NCCL_DEBUG", None)  # so that `check_connection` gets NCCL's log
    world, device, speeds = Mesh.create().world, own_device(cuda), []
    connection, is_right = check_connection(world, device), _sums_are_right(world, device)
    for _ in range(_TURNS):
        world.sum(torch.zeros(1))  # all work at the same time, as in training
        speeds.append(_speed(device))
    return RankReport(is_right, connection, speeds)


def _wrong_groups(cuda: bool) -> list[list[int]]:
    """Try each rank alone and with its neighbours. Return this rank's groups that fail. Call on every rank."""
    world, wrong = Mesh.create().world, []
    pairs = {
        tuple(sorted((rank, (rank + 1) % world.size)))
        for rank in range(world.size * (world.size > 1))
    }
    for ranks in (*([rank] for rank in range(world.size)), *map(list, sorted(pairs))):
        group = dist.new_group(ranks)
        if world.rank in ranks and not _sums_are_right(Axis.of(group), own_device(cuda)):
            wrong.append(ranks)
    return wrong


def suspects(wrong_groups: Sequence[Sequence[int]]) -> list[int]:
    """Return the ranks that fail alone, or else that are in all failing pairs, or else in any."""
    groups = list(map(set, wrong_groups))
    alone = {rank for group in groups if len(group) == 1 for rank in group}
    return sorted(alone or set.intersection(*groups) or set.union(*groups))


def _named(ranks: Sequence[int], nodes: Sequence[str]) -> str:
    return listing(f"rank {rank} on {nodes[rank]}" for rank in ranks)


def check_transport(connection: Connection | None, machines: Mapping[str, Machine]) -> Finding:
    """Fail if NCCL uses TCP between the workers' `machines` although they have RDMA cards."""
    if connection is None:
        return Finding("network", "one worker needs none")
    with_rdma = [name for name, machine in machines.items() if machine.rdma]
    if "Socket" in connection.networks and len(with_rdma) > 1:
        return Finding(
            "network",
            f"NCCL uses TCP, at {connection.bandwidth:.2f} GB/s, although {listing(with_rdma)} have RDMA cards.",
            "FAILED",
            "Give the containers /dev/infiniband, as cluster/rdma-patch.yaml does, and unset NCCL_IB_DISABLE. "
            "For EFA, build the image with --build-arg EFA=latest. NCCL_DEBUG=INFO shows why it fell back.",
        )
    return Finding("network", str(connection))


def check_speeds(speeds: Sequence[Sequence[float]], nodes: Sequence[str]) -> list[Finding]:
    """Name the ranks that lag in every turn. `speeds` has each rank's turns."""
    findings = []
    for rank, turns in enumerate(speeds if len(speeds) > 1 else ()):
        others = zip(*speeds[:rank], *speeds[rank + 1 :], strict=True)
        shares = [
            speed / statistics.median(theirs) for speed, theirs in zip(turns, others, strict=True)
        ]
        if max(shares) < _SLOW:
            findings.append(
                Finding(
                    "speed",
                    f"The worker of {_named([rank], nodes)} has {statistics.median(shares):.0%} of the others' "
                    "speed, and each step waits for the slowest.",
                    "FAILED",
                    "Look there for other processes or for throttling, with top and nvidia-smi, or replace the node.",
                )
            )
    typical = [statistics.median(turns) / 1e9 for turns in speeds]
    text = f"the workers multiply matrices at {min(typical):,.0f} to {max(typical):,.0f} GFLOP/s"
    return findings or [Finding("speed", text)]


def check_collectives(
    on_ranks: OnRanks, cuda: bool, machines: Mapping[str, Machine]
) -> list[Finding]:
    """Start the workers, and check their sums, their network and their speeds."""
    nodes, reports = zip(*on_ranks(partial(_measure, cuda)), strict=True)
    sums = Finding(
        "collectives", "all-reduce, broadcast and all-to-all give the right values on every rank"
    )
    if wrong := [rank for rank, report in enumerate(reports) if not report.is_right]:
        # Another start may number the ranks differently.
        new_nodes, each = zip(*on_ranks(partial(_wrong_groups, cuda)), strict=True)
        groups = [group for of_rank in each for group in of_rank]
        named = _named(suspects(groups), new_nodes) if groups else _named(wrong, nodes)
        sums = Finding(
            "collectives",
            f"Sums come out wrong at {named}.",
            "FAILED",
            "Don't train there. Replace the node, or have its memory, GPU and network card tested.",
        )
    used = {name: machine for name, machine in machines.items() if name in nodes}
    speeds = check_speeds([report.speeds for report in reports], nodes)
    return [sums, check_transport(reports[0].connection, used), *speeds]
