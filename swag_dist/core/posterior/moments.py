"""Running moments and deviation columns of one chain (Maddox et al. 2019, Algorithm 1).

    mean       μ = Σ θ_i / n
    variance   v = M2 / n,  M2 = Σ (θ_i − μ)²
    deviation  D_i = θ_i − mean(θ_1 … θ_i)

Welford's update is used throughout: E[θ²] − E[θ]² loses the whole variance in float32.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from swag_dist.core.posterior.vector import Vector, allocate, chunks
from swag_dist.errors import UsageError

CPU_CHUNK = 1 << 16  # four such chunks stay in a core's cache between the passes of an update
DEVICE_CHUNK = 1 << 23
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


def check_rank(rank: int, name: str = "rank") -> None:
    """Raise unless it is a valid number of deviation columns: 0, or at least 2."""
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 0 or rank == 1:
        raise UsageError(
            f"{name} must be 0 (SWAG-Diagonal) or at least 2, not {rank!r}: "
            "the covariance divides by K − 1."
        )


@dataclass(eq=False)
class ChainState:
    """The raw state of a chain over some range of the flat vector."""

    chain: int
    count: int
    mean: Vector
    m2: Vector
    columns: list[Vector]  # oldest first

    @property
    def vectors(self) -> list[Vector]:
        return [self.mean, self.m2, *self.columns]

    @property
    def collections(self) -> range:
        """The collection, counted from 1, that made each column."""
        return range(self.count - len(self.columns) + 1, self.count + 1)


def _pin(tensor: Tensor, device: torch.device, owner: object) -> None:
    """Pin it in place while the owner lives. `pin_memory` would round it up to a power of two."""
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):
        status = int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE))
    if status:
        raise UsageError(
            f"{tensor.nbytes / 1e9:,.1f} GB of host memory can't be pinned for the offloaded "
            f"columns (CUDA error {status}). Lower the rank."
        )

    def unpin() -> None:
        torch.cuda.synchronize(device)  # a column may still be on its way
        runtime.cudaHostUnregister(tensor.data_ptr())

    weakref.finalize(owner, unpin).atexit = False


class RunningMoments:
    """μ, M2 and a ring of the last K columns for [start, stop): (K + 2) · (stop − start) floats.

    With `offload`, the ring lives in pinned host memory and has one spare slot, which takes the
    column of an update that may still be undone.
    """

    def __init__(
        self,
        start: int,
        stop: int,
        max_rank: int,
        *,
        dtype: torch.dtype,
        device: torch.device,
        offload: bool = False,
    ) -> None:
        check_rank(max_rank, "max_rank")
        self.start, self.stop, self.max_rank = start, stop, max_rank
        self.count = 0
        self.offload = offload and max_rank > 0
        self.mean = allocate((stop - start,), dtype, device).zero_()
        self.m2 = allocate((stop - start,), dtype, device).zero_()
        shape = (max_rank + self.offload, stop - start)
        if self.offload:
            self.ring = torch.empty(shape, dtype=dtype)
            if device.type == "cuda" and self.ring.numel():
                _pin(self.ring, device, owner=self)
        else:
            self.ring = allocate(shape, dtype, device)
        self._lent: weakref.WeakSet[Vector] = weakref.WeakSet()

    def update(self, weights: Iterable[Tensor], accept: Tensor | None = None) -> None:
        """Add the iterate whose pieces, in order, make up this range.

        `accept` is a boolean scalar on the device. Where it is false no stored value changes, and
        the host doesn't wait to learn that: call `undo` once it does.
        """
        self._recall()
        n = self.count + 1
        column = self._column(n) if self.max_rank else None
        size = CPU_CHUNK * torch.get_num_threads() if self.mean.is_cpu else DEVICE_CHUNK
        direct = column is not None and accept is None and not self.offload
        scratch = self.mean.new_empty(min(size, len(self.mean)))
        at = 0
        for piece in weights:
            for low, high in chunks(0, len(piece), size):
                here = slice(at + low, at + high)
                mean = self.mean[here]
                delta = column[here] if column is not None and direct else scratch[: high - low]
                torch.sub(piece[low:high].to(mean.device), mean, out=delta)
                if accept is not None:
                    delta.masked_fill_(~accept, 0)
                mean.add_(delta, alpha=1 / n)
                if n > 1:
                    self.m2[here].addcmul_(delta, delta, value=(n - 1) / n)
                delta.mul_((n - 1) / n)  # θ − μ_n, without the rounding of μ_n
                if column is not None and not direct:
                    if accept is not None and not self.offload:
                        delta = torch.where(accept, delta, column[here])
                    column[here].copy_(delta, non_blocking=True)
            at += len(piece)
        self.count = n

    def undo(self) -> None:
        """Forget the last update, which wasn't accepted."""
        self.count -= 1

    def state(self, chain: int) -> ChainState:
        """Lend the state without a copy. It is copied if it's still in use at the next update."""
        held = range(max(1, self.count - self.max_rank + 1), self.count + 1)
        tensors = [self.mean, self.m2, *map(self._column, held)]
        mean, m2, *columns = vectors = [Vector(self.start, [tensor]) for tensor in tensors]
        self._lent.update(vectors)
        return ChainState(chain, self.count, mean, m2, columns)

    def restore(self, state: ChainState) -> None:
        """Continue from a stored state, which must cover this range."""
        needed = min(self.max_rank, state.count)
        if len(state.columns) < needed:
            raise UsageError(
                f"The snapshot holds {len(state.columns)} columns, but going on from it with "
                f"max_rank={self.max_rank} needs {needed}."
            )
        self._recall()
        self.count = state.count
        stored = [state.mean, state.m2, *state.columns[len(state.columns) - needed :]]
        for held, vector in zip(self.state(state.chain).vectors, stored, strict=True):
            for at, view in vector.views(self.start, self.stop):
                held.write(at, view)

    def _column(self, collection: int) -> Tensor:
        return self.ring[(collection - 1) % len(self.ring)]

    def _recall(self) -> None:
        for vector in list(self._lent):
            vector.detach()
        self._lent.clear()
