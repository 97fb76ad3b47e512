"""Cuts a model into blocks, which FSDP2 gathers, or the backward pass computes again, one at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.checkpoint import checkpoint

from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.posterior.shards import is_sharded
from swag_dist.errors import UsageError, listing
from swag_dist.training.config.schema import Config

# Under autocast these take float32 weights beside inputs of either precision, but not the reverse.
_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def _entries(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The entries of the outermost ModuleLists, and of the innermost Sequentials around a module."""
    for leaf, child in module.named_children():
        path = f"{name}.{leaf}" if name else leaf
        is_entry = isinstance(module, nn.ModuleList | nn.Sequential)
        holds_entries = isinstance(child, nn.ModuleList | nn.ModuleDict) or (
            isinstance(child, nn.Sequential) and isinstance(module, nn.Sequential)
        )
        if is_entry and not holds_entries and type(child).forward is not nn.Module.forward:
            yield path, child
        else:
            yield from _entries(child, path)


def self_contained(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Select the modules that have parameters, none of which is tied to one outside them."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(
            id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False)
        )

    in_all = uses(model)
    return {
        name: module
        for name, module in modules.items()
        if (used := uses(module)) and all(in_all[key] == count for key, count in used.items())
    }


def find_blocks(model: nn.Module, patterns: Sequence[str] | None) -> dict[str, nn.Module]:
    """Find the modules whose name or class matches a pattern; by default the entries of the model's lists of
    layers.
    """
    if patterns is None:
        return self_contained(model, dict(_entries(model, "")))
    modules, chosen = dict(list(model.named_modules())[1:]), set[str]()
    for pattern in patterns:
        matches = {
            name
            for name, module in modules.items()
            if type(module).__name__ == pattern
            or (fnmatchcase(name, pattern) and name.count(".") == pattern.count("."))
        }
        if not matches:
            raise UsageError(
                f"scaling.blocks names {pattern!r}, which is no module's name or class. The default "
                f"blocks are: {listing(find_blocks(model, None)) or 'none'}."
            )
        chosen |= matches
    named = {name: module for name, module in modules.items() if name in chosen}
    for name, module in named.items():
        if type(module).forward is nn.Module.forward:
            raise UsageError(f"scaling.blocks names {name}, which is never called. Try {name}.*")
    blocks = self_contained(model, named)
    if unfit := [name for name in named if name not in blocks]:
        raise UsageError(
            f"scaling.blocks names {listing(unfit)}, but a block needs parameters, and none may be "
            "tied to one outside it."
        )
    return blocks


def checkpoint_activations(model: nn.Module, patterns: Sequence[str] | None) -> None:
    """Keep only each block's inputs, and compute the rest again in the backward pass."""
    for block in find_blocks(model, patterns).values():
        if any(block.children()):  # a single layer keeps no more than its input anyway
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


@dataclass(frozen=True)
class Sharding:
    """How a model is sharded over each chain's replicas. With `bf16`, blocks are gathered in that precision."""

    mesh: Mesh
    blocks: Sequence[str] | None = None
    bf16: bool = False

    @classmethod
    def of(cls, config: Config, mesh: Mesh, *, trains: bool) -> "Sharding | None":
        """Return the config's sharding, or None if it is off or a chain has only one worker."""
        if config.scaling.sharding == "none" or mesh.replicas.size == 1:
            return None
        return cls(mesh, config.scaling.blocks, trains and config.train.precision == "bf16")


def check_shardable(model: nn.Module) -> None:
    """Raise if the model has a parameter that FSDP2 can't shard."""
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
    sizes = [sum(parameter.numel() for parameter in block) for block in blocks]
    return max(sizes, default=0) + sum(parameter.numel() for parameter in outside)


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
    """Shard a model with FSDP2. Call on every rank. `prepare` is called for each parameter just before it is cut."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    check_shardable(model)
    units = {*find_blocks(model, sharding.blocks).values(), model}
    if sharding.bf16:
        norms: dict[str, nn.Module] = {
            name: module for name, module in model.named_modules() if isinstance(module, _NORMS)
        }
        units |= set(self_contained(model, norms).values())
    mesh = sharding.mesh.device_mesh(device.type)["replica"]
    halved = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for unit in [
        module for module in reversed(list(model.modules())) if module in units
    ]:  # inner first
        for parameter in unit.parameters():
            if not is_sharded(parameter):
                prepare(parameter)
                parameter.data = parameter.data.contiguous()
        if unit is not model:
            unit.register_forward_hook(_copy_view)
        is_halved = sharding.bf16 and not isinstance(unit, _NORMS)
        fully_shard(unit, mesh=mesh, mp_policy=halved if is_halved else MixedPrecisionPolicy())
