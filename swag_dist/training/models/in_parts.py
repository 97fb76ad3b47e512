"""Builds a model on several ranks, none of which ever has all of its weights.

On the meta device a factory's own initialisation would be lost, and with it the start that the same
seed gives under DDP. So every rank runs the factory as it is, but keeps only its share of each large
weight. A weight is whole just while the factory works on it, and is gathered again if the factory
comes back to it. The ranks run the same code, so they do that together.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.vector import share

LEAST_BYTES = 1 << 16  # a smaller weight stays whole
_COPIES = {torch.ops.aten.clone, torch.ops.aten._to_copy}  # as `deepcopy` and `Module.to` make
_OVERWRITE = {getattr(torch.ops.aten, name) for name in ("normal_", "uniform_", "fill_", "zero_")}


def _storages(values: Any) -> list[UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if type(leaf) in (Tensor, nn.Parameter))
    return [
        tensor.untyped_storage()
        for tensor in tensors
        if tensor.is_cpu and tensor.layout == torch.strided
    ]


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class WeightsInParts(TorchDispatchMode):
    """Builds a model whose weights are spread over the ranks. Call every method on every rank."""

    def __init__(self, ranks: Axis) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ranks = ranks
        self._whole: dict[UntypedStorage, None] = {}
        self._parts: dict[
            UntypedStorage, tuple[int, Tensor]
        ] = {}  # the size, and this rank's bytes

    @contextmanager
    def building(self) -> Iterator[None]:
        """Run the factory inside this. Its parameters are then unusable until `gather` is called."""
        thread = threading.get_ident()

        def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if threading.get_ident() == thread:
                self._track(parameter)

        with register_module_parameter_registration_hook(note), self:
            yield

    def _track(self, values: Any) -> None:
        for storage in _storages(values):
            if storage.nbytes() >= LEAST_BYTES:
                self._whole[storage] = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = [
            storage
            for storage in _storages((args, kwargs))
            if storage in self._whole or storage in self._parts
        ]
        self._cut(but=used)
        for storage in used:
            overwritten = func.overloadpacket in _OVERWRITE and len(used) == 1
            self._restore(
                storage, values=not (overwritten and args[0].nbytes == self._size(storage))
            )
        result = func(*args, **(kwargs or {}))
        if used and func.overloadpacket in _COPIES:
            self._track(result)
        return result

    def gather(self, values: Any) -> None:
        """Make these tensors whole for good."""
        for storage in _storages(values):
            self._restore(storage)
            self._whole.pop(storage, None)

    def _size(self, storage: UntypedStorage) -> int:
        return self._parts[storage][0] if storage in self._parts else storage.nbytes()

    def _cut(self, but: Iterable[UntypedStorage]) -> None:
        for storage in [storage for storage in self._whole if storage not in but]:
            del self._whole[storage]
            if storage.resizable():  # else it is a mapped file, or NumPy's memory
                start, stop = share(0, storage.nbytes(), self._ranks.rank, self._ranks.size)
                self._parts[storage] = storage.nbytes(), _bytes_of(storage)[start:stop].clone()
                storage.resize_(0)

    def _restore(self, storage: UntypedStorage, *, values: bool = True) -> None:
        if storage not in self._parts:
            return
        size, part = self._parts.pop(storage)
        self._whole[storage] = None
        storage.resize_(size)
        for rank in range(self._ranks.size) if values else ():
            piece = _bytes_of(storage)[slice(*share(0, size, rank, self._ranks.size))]
            if rank == self._ranks.rank:
                piece.copy_(part)
            self._ranks.broadcast(piece, rank)
