"""A model's blocks: the modules that are gathered, or computed again, one at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from swag_dist.errors import UsageError, listing


def _entries(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The entries of the outermost ModuleLists, and of the innermost Sequentials around a module."""
    for leaf, child in module.named_children():
        own = f"{name}.{leaf}" if name else leaf
        is_entry = isinstance(module, nn.ModuleList | nn.Sequential)
        holds_entries = isinstance(child, nn.ModuleList | nn.ModuleDict) or (
            isinstance(child, nn.Sequential) and isinstance(module, nn.Sequential)
        )
        if is_entry and not holds_entries and type(child).forward is not nn.Module.forward:
            yield own, child
        else:
            yield from _entries(child, own)


def self_contained(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Those that have parameters, none of which is tied to one outside them."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(own) for _, own in module.named_parameters(remove_duplicate=False))

    in_all = uses(model)
    return {
        name: module
        for name, module in modules.items()
        if (own := uses(module)) and all(in_all[key] == count for key, count in own.items())
    }


def find_blocks(model: nn.Module, patterns: Sequence[str] | None) -> dict[str, nn.Module]:
    """Those whose name or class matches a pattern; by default the entries of its lists of layers."""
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
