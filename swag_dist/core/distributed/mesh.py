"""The chain × replica mesh. Every method that talks to other ranks is a collective."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from swag_dist.core.posterior.layout import named_tensors
from swag_dist.core.posterior.shards import local, mesh_of
from swag_dist.errors import SwagError, UsageError, error_named

T = TypeVar("T")

# Ranks wait for one that scans data or evaluates alone. Stalls are found by `service/workers/stalls.py`.
COLLECTIVE_TIMEOUT = timedelta(hours=12)
GPU_BACKENDS = "cpu:gloo,cuda:nccl"
_HEAD_BYTES = 2048  # of a gathered value, which the first collective carries with its length


@dataclass(frozen=True)
class Axis:
    """A group of ranks, and this one's place in it. A lone rank needs no process group.

    Every public method is a collective: call it on every rank of the group.
    """

    group: Any = None
    rank: int = 0
    size: int = 1
    gpu: torch.device | None = None  # for NCCL; by default the current one

    @classmethod
    def of(cls, group: Any, device: torch.device | None = None) -> "Axis":
        """The ranks of a process group, of which this must be one."""
        if dist.get_rank(group) < 0:
            raise UsageError(f"Rank {dist.get_rank()} isn't in the process_group.")
        gpu = device if device and device.type == "cuda" else None
        return cls(group, dist.get_rank(group), dist.get_world_size(group), gpu)

    @classmethod
    def sharing(cls, model: nn.Module) -> "Axis":
        """The ranks that a model is sharded over: this one alone, unless FSDP2 has cut it."""
        tensors = named_tensors(model).values()
        if (mesh := mesh_of(tensors)) is None:
            return cls()
        return cls.of(mesh.get_group(mesh.ndim - 1), next(iter(tensors)).device)

    @property
    def members(self) -> list[int]:
        """The group's ranks in the default group. This is no collective."""
        if self.group is not None:
            return dist.get_process_group_ranks(self.group)
        return [dist.get_rank() if dist.is_available() and dist.is_initialized() else 0]

    def _carrier(self, tensor: Tensor) -> torch.device:
        """Where a tensor must be to travel.

        A job on GPUs has gloo beside NCCL. Host tensors, which carry control messages and the long
        waits, then go by gloo, and leave the GPU idle. So in each collective, all ranks must pass
        tensors on the same kind of device.
        """
        backends = dist.get_backend_config(self.group)
        if "cpu:" in backends and not (tensor.is_cuda and "cuda:nccl" in backends):
            return torch.device("cpu")
        return self.gpu or torch.device("cuda", torch.cuda.current_device())

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks as a new tensor."""
        if self.size == 1:
            return tensor.clone()
        total = tensor.to(self._carrier(tensor), copy=True).contiguous()
        dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def sum_to_host(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks, on the CPU. NCCL's calls return at once, so the wait for the others is
        here.
        """
        return self.sum(tensor).cpu()

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrite `tensor` on the other ranks with that of `source`."""
        if self.size > 1 and tensor.numel():
            moved = tensor.detach().to(self._carrier(tensor)).contiguous()
            dist.broadcast(moved.view(-1).view(torch.uint8), group=self.group, group_src=source)
            if self.rank != source and moved.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(moved)

    def broadcast_tensors(self, tensors: Mapping[str, Tensor], source: int) -> dict[str, Tensor]:
        """Return copies of the tensors of `source`, whose names and shapes the others needn't know."""
        if self.size == 1:
            return {name: tensor.detach().clone() for name, tensor in tensors.items()}
        described = [
            (name, t.shape, str(t.dtype).removeprefix("torch.")) for name, t in tensors.items()
        ]
        copies = {}
        for name, shape, dtype in self.all_gather_object(described if self.rank == source else [])[
            source
        ]:
            copies[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            if self.rank == source:
                copies[name].copy_(tensors[name].detach())
            self.broadcast(copies[name], source)
        return copies

    def all_gather_tensors(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """Return every rank's named CPU tensors, in two collectives however many they are."""
        content = safetensors.torch.save(
            {name: t.contiguous().clone() for name, t in tensors.items()}
        )
        parts = self._all_gather_bytes(content, self.all_gather_object(len(content)))
        return list(map(safetensors.torch.load, parts))

    def all_to_all(self, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send the next `sent[r]` entries of `outgoing` (n,) to each rank r; return what came."""
        if self.size == 1:
            return outgoing
        carrier = self._carrier(outgoing)
        incoming = outgoing.new_empty(sum(received), device=carrier)
        dist.all_to_all_single(
            incoming, outgoing.to(carrier), list(received), list(sent), group=self.group
        )
        return incoming.to(outgoing.device)

    def concatenate(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Return all ranks' `rows` in rank order. Rank r has `counts[r]` of them."""
        width = math.prod(rows.shape[1:])
        sent, received = [rows.numel()] * self.size, [count * width for count in counts]
        whole = self.all_to_all(rows.reshape(-1).repeat(self.size), sent, received)
        return whole.view(sum(counts), *rows.shape[1:])

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, which travels as JSON. Short ones take one collective, and others two."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        message = (len(text).to_bytes(8) + text).ljust(_HEAD_BYTES)
        parts = self._all_gather_bytes(message[:_HEAD_BYTES], [_HEAD_BYTES] * self.size)
        ends = [8 + int.from_bytes(part[:8]) for part in parts]
        if max(ends) > _HEAD_BYTES:
            tails = [max(0, end - _HEAD_BYTES) for end in ends]
            parts = list(
                map(bytes.__add__, parts, self._all_gather_bytes(message[_HEAD_BYTES:], tails))
            )
        return [json.loads(part[8:end]) for part, end in zip(parts, ends, strict=True)]

    def _all_gather_bytes(self, content: bytes, sizes: Sequence[int]) -> list[bytes]:
        outgoing = torch.from_numpy(np.frombuffer(bytearray(content * self.size), np.uint8))
        incoming = self.all_to_all(outgoing, [len(content)] * self.size, sizes)
        return [part.numpy().tobytes() for part in torch.split(incoming, list(sizes))]

    def each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank and gather the results.

        If it raises a SwagError anywhere, all ranks raise it, so none is left waiting.
        """
        if self.size == 1:
            return [action()]
        outcome: dict[str, Any]
        try:
            outcome = {"value": action()}
        except SwagError as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
        outcomes = self.all_gather_object(outcome)
        for failed in (outcome for outcome in outcomes if "error" in outcome):
            raise error_named(failed["error"], failed["message"])
        return [outcome["value"] for outcome in outcomes]

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank only, and give all ranks its result or its error."""
        result: Any = self.each(lambda: action() if self.rank == 0 else None)[0]
        return result  # type: ignore[no-any-return]


def checksum(tensors: Iterable[Tensor], start: str = "") -> int:
    """A checksum of the exact bits. Of a GPU's tensors, only sums of blocks reach the host."""
    crc = zlib.crc32(start.encode())
    for tensor in filter(Tensor.numel, map(local, tensors)):
        bits = tensor.detach().contiguous().view(-1).view(torch.uint8)
        if not bits.is_cpu:
            whole = len(bits) // 1024 * 1024
            sums = tensor.detach().contiguous().view(-1)[: whole // tensor.element_size()]
            # In pieces, since the sum makes an int64 copy of what it is given.
            pieces = sums.view(torch.int16).view(-1, 512).split(1 << 13)
            sums = torch.cat([piece.sum(1) for piece in pieces])
            bits = torch.cat([sums.view(torch.uint8), bits[whole:]]).cpu()
        crc = zlib.crc32(bits.numpy().data, crc)
    return crc


@dataclass(frozen=True)
class Mesh:
    """W ranks as C chains of R replicas. Rank r is replica r mod R of chain r div R."""

    world: Axis
    replicas: Axis  # the ranks of this chain, which run DDP or FSDP2 together
    chains: Axis  # the ranks that own the same share, one in each chain

    @classmethod
    def create(
        cls, chains: int = 1, device: torch.device | None = None, group: Any = None
    ) -> "Mesh":
        """Lay the mesh over a process group, by default the world if any. Call on all its ranks."""
        world, gpu = Axis(), device if device and device.type == "cuda" else None
        if dist.is_available() and dist.is_initialized():
            world = Axis.of(dist.group.WORLD if group is None else group, gpu)
        if chains < 1 or world.size % chains:
            raise UsageError(
                f"{world.size} workers can't form {chains} chains of equal size: "
                "the number of workers must be a multiple of the number of chains."
            )
        if chains == 1:
            return cls.single(world)
        size, members = world.size // chains, world.members
        rows = [members[c * size : (c + 1) * size] for c in range(chains)]
        columns = [members[r::size] for r in range(size)]
        chain, replica = divmod(world.rank, size)
        if world.size < dist.get_world_size():
            raise UsageError("Several chains need all ranks, so they can't have a process_group.")
        row_groups = [dist.new_group(ranks, COLLECTIVE_TIMEOUT) for ranks in rows]
        column_groups = [dist.new_group(ranks, COLLECTIVE_TIMEOUT) for ranks in columns]
        return cls(
            world,
            Axis(row_groups[chain], replica, size, gpu),
            Axis(column_groups[replica], chain, chains, gpu),
        )

    @classmethod
    def single(cls, ranks: Axis) -> "Mesh":
        """One chain over these ranks."""
        return cls(ranks, ranks, Axis())

    @property
    def chain(self) -> int:
        """The chain that this rank belongs to."""
        return self.chains.rank

    @property
    def replica_group(self) -> Any:
        """The `process_group` for this chain's DistributedDataParallel."""
        return self.replicas.group

    def device_mesh(self, device_type: str) -> DeviceMesh:
        """The same groups as torch's DeviceMesh. `fully_shard` takes its dimension `replica`."""
        groups, names = [self.replicas.group], ["replica"]
        ranks = torch.tensor(self.world.members)
        if self.chains.size > 1:
            groups, names = [self.chains.group, *groups], ["chain", *names]
            ranks = ranks.view(self.chains.size, -1)
        return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=tuple(names))
