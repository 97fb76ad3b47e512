"""What a model is given."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

# Tensors by name, with examples along the first dimension: the inputs, and the target `y` except
# when predicting.
Batch = dict[str, Tensor]


def batch_length(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def select_rows(batch: Batch, rows: slice | Tensor) -> Batch:
    return {name: values[rows] for name, values in batch.items()}


def as_model_takes(batch: Batch, weight: Tensor) -> Batch:
    """On the device of a model's `weight`, with inputs that are floats in its precision."""
    return {
        name: own.to(
            weight.device, weight.dtype if own.is_floating_point() and name != "y" else None
        )
        for name, own in batch.items()
    }


def chosen_rows(batches: Iterable[Batch], chosen: Tensor) -> Iterator[Batch]:
    """The examples that the mask `chosen` (n,) marks, in batches as large as the first one."""
    held: Batch = {}
    start = size = 0
    for batch in batches:
        size = size or batch_length(batch)
        part = select_rows(batch, chosen[start : (start := start + batch_length(batch))])
        if held and any(held[name].shape[1:] != part[name].shape[1:] for name in part):
            if batch_length(held):  # batches that are padded to different lengths can't be joined
                yield held
            held = {}
        held = {name: torch.cat([held[name], part[name]]) for name in part} if held else part
        if batch_length(held) >= size:
            yield select_rows(held, slice(size))
            held = select_rows(held, slice(size, None))
    if held and batch_length(held):
        yield held
