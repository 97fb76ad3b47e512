"""`BufferPool`: reuses the memory of large batches.

glibc gives a large block back to the system as soon as it is freed. The kernel must then find and clear every page
of the next batch again, which for images costs more than normalising them.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_SPARE_BUFFERS = 3  # a batch is still in use while the next is made


class BufferPool:
    """Hands out float32 tensors on the CPU. One's memory is used again only once it and all its views are gone."""

    def __init__(self) -> None:
        self._spare: deque[Tensor] = deque(maxlen=_SPARE_BUFFERS)

    def empty(self, shape: Sequence[int]) -> Tensor:
        """Return an uninitialised, contiguous tensor."""
        size = math.prod(shape)
        buffer = None
        with suppress(IndexError):  # not a test first, as several threads may predict
            buffer = self._spare.pop()
        # A small batch that is kept mustn't hold on to a large buffer.
        if buffer is None or not size <= len(buffer) <= 2 * size:
            buffer = torch.empty(size, dtype=torch.float32)
        lent = buffer[:size].numpy()  # the new tensor's storage keeps this array alive
        weakref.finalize(lent, self._spare.append, buffer).atexit = False
        return torch.from_numpy(lent).view(*shape)
