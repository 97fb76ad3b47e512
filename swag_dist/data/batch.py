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


def chosen_rows(batches: Iterable[Batch], chosen: Tensor) -> Iterator[Batch]:
    """The examples that the mask `chosen` (n,) marks, in batches as large as the first one."""
    held: Batch = {}
    start = size = 0
    for batch in batches:
        size = size or batch_length(batch)
        part = select_rows(batch, chosen[start : (start := start + batch_length(batch))])
        held = {name: torch.cat([held[name], part[name]]) for name in part} if held else part
        if batch_length(held) >= size:
            yield select_rows(held, slice(size))
            held = select_rows(held, slice(size, None))
    if held and batch_length(held):
        yield held
