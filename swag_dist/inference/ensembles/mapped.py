"""Runs many members of one model in a single call of `torch.vmap`.

Only the tensors that differ between the members are mapped. Layers before the first of them then run
once, and a small model pays Python's overhead once.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.training.data.batch import Batch, batch_length

# Mapping pays if this share of the activations is the same for all members, or if a call is so
# small, in activations and in varying weights, that its time is Python's.
_SHARED_ENOUGH, _FEW_ACTIVATIONS, _FEW_WEIGHTS = 0.1, 1 << 16, 1 << 19


class MappedModel:
    """A model whose tensors `varying` take their values from `stacks`, which are (members, …).

    Making one runs the model on `probe`, and raises whatever keeps it from being mapped.
    """

    def __init__(
        self,
        model: nn.Module,
        varying: Sequence[Tensor],
        stacks: Sequence[Tensor],
        scorer: Scorer,
        probe: Batch,
    ) -> None:
        self._model, self._varying, self._stacks = model, varying, stacks
        self._places = _places_of(model, varying)
        self._weights = sum(tensor.numel() for tensor in varying)
        with warnings.catch_warnings(), _recording_activations(model) as (shared, per_member):
            # torch warns of an operation that it can only map by a slow loop of its own.
            warnings.filterwarnings("error", "There is a performance drop")
            self.sum(scorer, probe, range(2))
        self._shared_share = sum(shared) / (sum(shared) + sum(per_member))
        self._activations = (sum(shared) + sum(per_member)) // batch_length(probe)  # of one example
        self._headroom = max(shared + per_member) / max(per_member)

    def examples_at_once(self, examples: int, members: int, batch_size: int) -> int:
        """How many examples to give each call, or 0 if a plain loop would be as fast.

        A call holds no larger activations than a plain one with `batch_size` examples.
        """
        if examples * self._activations <= _FEW_ACTIVATIONS and self._weights <= _FEW_WEIGHTS:
            return examples
        if self._shared_share < _SHARED_ENOUGH:
            return 0
        return int(batch_size * self._headroom / members)

    def sum(self, scorer: Scorer, batch: Batch, members: range) -> Tensor:
        """The statistics of a batch, summed over these members: (n, m)."""

        def statistics(*values: Tensor) -> Tensor:
            self._put(values)
            return scorer.statistics(self._model, batch)

        stacks = self._stacks
        if len(members) < len(stacks[0]):
            stacks = [stack[members.start : members.stop] for stack in stacks]
        try:
            total: Tensor = torch.vmap(statistics)(*stacks).sum(0)
        finally:
            self._put(self._varying)
        return total

    def _put(self, values: Sequence[Tensor]) -> None:
        for table, name, index in self._places:
            table[name] = values[index]


def _places_of(
    model: nn.Module, tensors: Sequence[Tensor]
) -> list[tuple[dict[str, Any], str, int]]:
    """Each table and name under which the model holds one of the tensors, and which tensor it is.

    `torch.func.functional_call` swaps tensors in these tables too. But it searches them anew in each
    call, which takes longer than 30 draws of a small network.
    """
    indices = {id(tensor): index for index, tensor in enumerate(tensors)}
    places: list[tuple[dict[str, Any], str, int]] = []
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            places += [(table, n, indices[id(t)]) for n, t in table.items() if id(t) in indices]
    return places


@contextmanager
def _recording_activations(model: nn.Module) -> Iterator[tuple[list[int], list[int]]]:
    """Under vmap, give the sizes of the modules' outputs: those that are shared, and the others."""
    shared: list[int] = []
    varying: list[int] = []

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            is_mapped = torch.func.debug_unwrap(output).ndim > output.ndim
            (varying if is_mapped else shared).append(output.numel())

    hooks = [module.register_forward_hook(record) for module in model.modules()]
    try:
        yield shared, varying
    finally:
        for hook in hooks:
            hook.remove()
