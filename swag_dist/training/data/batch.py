"""What a model is given: batches of tensors, on its device and normalised."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.errors import UsageError
from swag_dist.training.data.buffers import BufferPool

# Tensors by name, with examples along the first dimension: the inputs, and the target `y` except
# when predicting. A user's Dataset may give other entries, and the batch is then `Collated`.
Batch = dict[str, Tensor]
# Makes a model's batch of stored values. With random numbers (n, UNIFORMS_PER_EXAMPLE) it augments too.
Transform = Callable[[Batch, NDArray[Any] | None], Batch]
UNIFORMS_PER_EXAMPLE = 7  # four for a resized crop, two for a shift, and one to flip
_DEEPEST = 8
_CACHED_VALUES = 1 << 18  # larger batches are standardised in pieces that stay in a CPU's cache


class Collated(dict[str, Any]):
    """A batch whose entries can't be cut into rows, such as a batch of graphs. Rows are taken by collating them anew.

    Attributes:
        size: its number of examples.
        collate_rows: makes a batch of the examples at some positions. It is None if only the whole is known.
        parts: the batches of some rows, by their positions, as far as they have been made.
    """

    def __init__(
        self,
        entries: Mapping[str, Any],
        size: int,
        collate_rows: Callable[[Sequence[int]], Batch] | None = None,
    ) -> None:
        super().__init__(entries)
        self.size, self.collate_rows = size, collate_rows
        self.parts: dict[tuple[int, ...], Batch] = {}

    def rows(self, rows: slice | Tensor) -> Batch:
        positions = tuple(torch.arange(self.size)[rows].tolist())
        if not positions:
            return Collated({}, 0)
        if positions == tuple(range(self.size)):
            return self
        if self.collate_rows is None:
            raise UsageError("This needs single examples, so pass a Dataset in place of a batch.")
        if positions not in self.parts:
            self.parts[positions] = self.collate_rows(positions)
        return self.parts[positions]


def batch_length(batch: Batch) -> int:
    """The number of examples in a batch."""
    return batch.size if isinstance(batch, Collated) else len(next(iter(batch.values())))


def select_rows(batch: Batch, rows: slice | Tensor) -> Batch:
    """Return these rows of a batch."""
    if isinstance(batch, Collated):
        return batch.rows(rows)
    return {name: values[rows] for name, values in batch.items()}


def copy_batch(batch: Batch) -> Batch:
    """Return a copy that a model may change in place."""
    if isinstance(batch, Collated):
        return Collated(copy.deepcopy(dict(batch)), batch.size, batch.collate_rows)
    return {name: values.clone() for name, values in batch.items()}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the arrays and plain values inside nested containers and objects, each with its path."""
    inner: Iterable[tuple[Any, Any]] | None = None
    if isinstance(value, Mapping):
        inner = value.items()
    elif isinstance(value, list | tuple):
        inner = (
            None if value and all(isinstance(item, Number) for item in value) else enumerate(value)
        )
    elif not (
        hasattr(value, "__array__") or hasattr(value, "__array_interface__") or callable(value)
    ):
        inner = vars(value).items() if hasattr(value, "__dict__") else None
    if inner is None:
        yield path, value
    elif path.count("/") < _DEEPEST:  # an object may refer to itself
        for key, item in inner:
            yield from leaves(item, f"{path}/{key}")


def batch_bytes(batch: Any) -> int:
    """The memory of the arrays in a batch, or in an example."""
    return sum(getattr(leaf, "nbytes", 8) for _, leaf in leaves(batch))


def joined_rows(parts: Sequence[Tensor]) -> Tensor:
    """Put tensors (n, …) end to end. Those (n, m) of a language model are padded with zeros to the widest."""
    if parts[0].ndim == 2 and len(widths := {part.shape[1] for part in parts}) > 1:
        parts = [torch.nn.functional.pad(part, (0, max(widths) - part.shape[1])) for part in parts]
    return torch.cat(list(parts))


def as_model_takes(batch: Batch, weight: Tensor) -> Batch:
    """Move a batch to the device of a model's `weight`, with its floating-point inputs in that precision."""
    return {
        name: tensor.to(
            weight.device, weight.dtype if tensor.is_floating_point() and name != "y" else None
        )
        for name, tensor in batch.items()
    }


def chosen_rows(batches: Iterable[Batch], chosen: Tensor) -> Iterator[Batch]:
    """The examples that the mask `chosen` (n,) marks, in batches as large as the first one."""
    held: Batch = {}
    start = size = 0
    for batch in batches:
        size = size or batch_length(batch)
        part = select_rows(batch, chosen[start : (start := start + batch_length(batch))])
        if isinstance(part, Collated):  # these can't be joined
            yield from [part] if part.size else []
            continue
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


def in_float32(batch: Batch) -> Batch:
    """Return a batch with its floating-point inputs in float32."""
    return {
        name: values.float()
        if isinstance(values, Tensor) and values.is_floating_point() and name != "y"
        else values
        for name, values in batch.items()
    }


def standardiser(
    mean: Sequence[float], std: Sequence[float], device: torch.device, spatial_axes: int = 0
) -> Callable[[Tensor], Tensor]:
    """Make a function that standardises inputs (n, features, *space), and gives float32."""
    # Features may be far from zero, like a timestamp, so they are centred in float64.
    dtype = torch.float32 if spatial_axes else torch.float64
    # The model never learned what a change in a constant input means, so it sees none.
    moments = torch.tensor(
        [mean, [spread or math.inf for spread in std]], dtype=dtype, device=device
    )
    centre, divisor = moments.view(2, -1, *[1] * spatial_axes)
    pool = BufferPool()

    def standardised(x: Tensor) -> Tensor:
        are_pixels = spatial_axes and x.dtype == torch.uint8 and x.is_cpu and x.is_contiguous()
        if not are_pixels or x.numel() <= _CACHED_VALUES:
            return x.to(dtype, copy=True).sub_(centre).div_(divisor).float()
        # NumPy has no threads, which would wait for the cores of the loader's processes after each piece.
        result, rows = pool.empty(x.shape), max(1, _CACHED_VALUES // x[0].numel())
        source, target = x.numpy(), result.numpy()
        for start in range(0, len(x), rows):
            piece = target[start : start + rows]
            np.subtract(source[start : start + rows], centre.numpy(), piece, dtype=np.float32)
            piece /= divisor.numpy()
        return result

    return standardised


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy an array to a device without making the host wait. On the CPU the result shares its memory if it can.

    The host runs ahead of a GPU. So a copy on a stream of its own overlaps the steps that are
    still being computed.
    """
    if isinstance(tensor := values, np.ndarray):
        tensor = torch.from_numpy(tensor if tensor.flags.carray else tensor.copy())
    if device.type != "cuda":
        return tensor.to(device)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)  # or its memory could be reused while it is still being read
    return moved
