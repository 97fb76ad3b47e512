"""What a model is given."""

from torch import Tensor

# Tensors by name, with examples along the first dimension: the inputs, and the target `y` except
# when predicting.
Batch = dict[str, Tensor]


def batch_length(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def select_rows(batch: Batch, rows: slice | Tensor) -> Batch:
    return {name: values[rows] for name, values in batch.items()}
