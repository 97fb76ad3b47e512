"""Shards a model with FSDP2, one block at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from swag_dist.config.schema import Config
from swag_dist.distributed.mesh import Mesh
from swag_dist.errors import UsageError
from swag_dist.models.blocks import find_blocks, self_contained
from swag_dist.posterior.shards import is_sharded

# Under autocast these take float32 weights beside inputs of either precision, but not the reverse.
_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Sharding:
    """Over each chain's replicas. With `bf16`, blocks are gathered in that precision."""

    mesh: Mesh
    blocks: Sequence[str] | None = None
    bf16: bool = False

    @classmethod
    def of(cls, config: Config, mesh: Mesh, *, trains: bool) -> "Sharding | None":
        """None if it is off, or a chain has only one worker."""
        if config.scaling.sharding == "none" or mesh.replicas.size == 1:
            return None
        return cls(mesh, config.scaling.blocks, trains and config.train.precision == "bf16")


def check_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UsageError(f"FSDP2 can't shard the scalar {name}. Give it the shape (1,).")
        if name.endswith("_orig") or ".parametrizations." in f".{name}":
            raise UsageError(
                f"{name} belongs to a spectral norm or another parametrisation, which "
                "scaling.sharding=fsdp doesn't support."
            )


def largest_gathered(model: nn.Module, patterns: Sequence[str] | None) -> int:
    """The most weights that are whole at once: the largest block, and those that are in none."""
    blocks = [set(block.parameters()) for block in find_blocks(model, patterns).values()]
    outside = set(model.parameters()).difference(*blocks)
    sizes = [sum(own.numel() for own in block) for block in blocks]
    return max(sizes, default=0) + sum(own.numel() for own in outside)


def _copy_view(module: nn.Module, inputs: Any, output: Any) -> Any:
    """If a later layer changed a view in place, FSDP2 would lose its hook for the backward pass."""
    is_view = isinstance(output, Tensor) and output.requires_grad and output._is_view()
    return output.clone() if is_view else output


def shard(
    model: nn.Module,
    sharding: Sharding,
    device: torch.device,
    prepare: Callable[[nn.Parameter], None],
) -> None:
    """Call on every rank. `prepare` is called for each parameter just before it is cut."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    check_shardable(model)
    units = {*find_blocks(model, sharding.blocks).values(), model}
    if sharding.bf16:
        norms: dict[str, nn.Module] = {
            name: own for name, own in model.named_modules() if isinstance(own, _NORMS)
        }
        units |= set(self_contained(model, norms).values())
    mesh = sharding.mesh.device_mesh(device.type)["replica"]
    halved = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for unit in [own for own in reversed(list(model.modules())) if own in units]:  # inner first
        for parameter in unit.parameters():
            if not is_sharded(parameter):
                prepare(parameter)
                parameter.data = parameter.data.contiguous()
        if unit is not model:
            unit.register_forward_hook(_copy_view)
        is_halved = sharding.bf16 and not isinstance(unit, _NORMS)
        fully_shard(unit, mesh=mesh, mp_policy=halved if is_halved else MixedPrecisionPolicy())
