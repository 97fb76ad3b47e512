"""A model's tensors under FSDP2, where each rank has some rows of each.

`fully_shard` cuts a parameter along its first dimension, as `torch.chunk` does. So what a rank has of
it is one run of its entries in row-major order, which may be shorter than the others', or empty.
Everything here also takes plain tensors, of which a rank has all rows.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swag_dist.errors import UsageError


class Place(NamedTuple):
    """A rank's place in a sharded model: it has `shard` of `shards`. Under HSDP it is holder `copy` of that
    shard's `copies`.
    """

    shard: int = 0
    shards: int = 1
    copy: int = 0
    copies: int = 1

    def rows(self, total: int) -> tuple[int, int]:
        """The [start, stop) that this shard has of so many rows."""
        size = -(-total // self.shards)
        return min(total, self.shard * size), min(total, (self.shard + 1) * size)


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, as FSDP2 makes them."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """This rank's rows, sharing their memory."""
    shard: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return shard.detach()


def place_of(tensor: Any, name: str = "A parameter") -> Place:
    """Find this rank's `Place` in a tensor. It raises UsageError for any sharding but that of FSDP2 and HSDP."""
    if hasattr(tensor, "ds_id"):
        raise UsageError(f"{name} is sharded by DeepSpeed's ZeRO-3, which isn't supported.")
    if not is_sharded(tensor):
        return Place()
    *across, last = placements = tensor.placements
    by_rows = type(last).__name__ == "Shard" and last.dim == 0
    if not by_rows or len(across) > 1 or not all(placement.is_replicate() for placement in across):
        raise UsageError(
            f"{name} is placed as {placements}, as by tensor parallelism or a shard_placement_fn, "
            "which isn't supported. SWAG takes what fully_shard makes by default: Shard(0), with "
            "one Replicate() before it for HSDP."
        )
    mesh = tensor.device_mesh
    copy = (mesh.get_local_rank(0), mesh.size(0)) if across else ()
    return Place(mesh.get_local_rank(len(across)), mesh.size(len(across)), *copy)


def first_row(tensor: Tensor) -> int:
    """Where this rank's rows start in the whole tensor."""
    return place_of(tensor).rows(len(tensor))[0] if is_sharded(tensor) else 0


def first_entry(tensor: Tensor) -> int:
    """Where this rank's rows start among the whole tensor's entries."""
    return first_row(tensor) * tensor.shape[1:].numel()


def mesh_of(tensors: Iterable[Any]) -> Any:
    """The DeviceMesh of the first sharded tensor, or None."""
    return next((tensor.device_mesh for tensor in tensors if is_sharded(tensor)), None)


def reshard(model: nn.Module) -> None:
    """Make a model's parameters its shards again.

    After a forward pass without a backward pass, FSDP2 leaves the root's parameters gathered. What
    is written to those is lost, and what is written to the shards isn't seen.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if isinstance(module, fsdp.FSDPModule):  # type: ignore[union-attr]
            module.reshard()
        elif isinstance(module, fsdp.FullyShardedDataParallel):  # type: ignore[union-attr]
            raise UsageError(
                "The model is sharded with FullyShardedDataParallel (FSDP1), which isn't "
                "supported. Use fully_shard (FSDP2)."
            )


@dataclass(frozen=True)
class StoredRows:
    """A tensor that was stored in shards. Only those are read whose rows are asked for."""

    shape: torch.Size
    dtype: torch.dtype
    readers: Sequence[Callable[[], Tensor]]  # one for each shard

    def copy_rows(self, target: Tensor, start: int) -> None:
        """Fill `target` with the rows from `start` on."""
        for shard, read in enumerate(self.readers):
            first, end = Place(shard, len(self.readers)).rows(self.shape[0])
            low, high = max(first, start), min(end, start + len(target))
            if low < high:
                target[low - start : high - start] = read()[low - first : high - first]


Stored = Tensor | StoredRows


def copy_into(target: Tensor, source: Stored) -> None:
    """Fill this rank's rows of `target`, with no traffic. A sharded `source` must be cut alike."""
    shard, start = local(target), first_row(target)
    if not shard.numel() or shard.is_meta:
        return
    if isinstance(source, StoredRows):
        source.copy_rows(shard, start)
    elif is_sharded(target) and not is_sharded(source):
        shard.copy_(source.detach()[start : start + len(shard)])
    else:
        shard.copy_(local(source))


def joined(source: Stored) -> Tensor:
    """The whole tensor. For a sharded one, call it on every rank."""
    if isinstance(source, StoredRows):
        source.copy_rows(whole := torch.empty(source.shape, dtype=source.dtype), 0)
        return whole
    return source.detach().full_tensor() if is_sharded(source) else source  # type: ignore[attr-defined]
