"""A range of the flat weight vector, held in pieces that are never joined."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

Range = tuple[int, int]  # [start, stop)


def chunks(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """Cut [start, stop) at the multiples of `size`."""
    while start < stop:
        end = min(stop, (start // size + 1) * size)
        yield start, end
        start = end


def share(start: int, stop: int, index: int, parts: int) -> tuple[int, int]:
    """Return part `index` of [start, stop). Parts differ by at most one entry, and may be empty."""
    size = stop - start
    return start + size * index // parts, start + size * (index + 1) // parts


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty` for large arrays. NumPy asks for huge pages, which are far quicker to touch."""
    if device.type != "cpu" or not all(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, f"f{dtype.itemsize}"))


class Vector:
    """1-D tensors, addressed by their position in the whole flat vector.

    They are adjacent, unless `starts` says where each is. The gaps between them can't be addressed.
    """

    def __init__(self, start: int, pieces: Iterable[Tensor], starts: Sequence[int] = ()) -> None:
        self.pieces = list(pieces)
        self._starts = starts or list(accumulate(map(len, self.pieces[:-1]), initial=start))

    @classmethod
    def over(cls, ranges: Sequence[Range], values: Tensor) -> "Vector":
        """View `values` as these ranges, end to end."""
        pieces = torch.split(values, [stop - start for start, stop in ranges] or [0])
        return cls(0, pieces, [start for start, _ in ranges])

    def views(self, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Yield (position, view) for the pieces that make up [start, stop)."""
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            first, piece = self._starts[index], self.pieces[index]
            end = min(stop, first + len(piece))
            if not first <= start <= end:
                raise IndexError(f"Position {start} isn't held.")
            yield start, piece[start - first : end - first]
            start, index = end, index + 1

    def read(self, start: int, stop: int) -> Tensor:
        """Return [start, stop), as a view where one piece holds it all. Don't write to it."""
        views = [view for _, view in self.views(start, stop)]
        if not views:
            return self.pieces[0][:0]
        return views[0] if len(views) == 1 else torch.cat(views)

    def write(self, start: int, values: Tensor) -> None:
        """Copy `values` (n,) to [start, start + n)."""
        for at, view in self.views(start, start + len(values)):
            view.copy_(values[at - start : at - start + len(view)])

    def write_sum(self, start: int, values: Tensor, more: Tensor) -> None:
        """Write `values + more`, both (n,), to [start, start + n). `values` may be overwritten."""
        (_, first), *others = self.views(start, start + len(values))
        if others or (first.dtype, first.device) != (values.dtype, values.device):
            self.write(start, values.add_(more))
        else:
            torch.add(values, more, out=first)

    def detach(self) -> None:
        """Stop sharing memory with whatever the pieces are views of."""
        self.pieces = [piece.clone() for piece in self.pieces]
