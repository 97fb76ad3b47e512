"""Which part of the flat vector each rank holds. Whatever depends on that asks here."""

from dataclasses import dataclass

from torch import Tensor

from swag_dist.distributed.mesh import Axis
from swag_dist.posterior.layout import Layout, Segment
from swag_dist.posterior.vector import share


@dataclass(frozen=True)
class Ownership:
    """Divides the flat vector among ranks that each have the whole model, in equal spans."""

    layout: Layout
    ranks: Axis

    def span_of(self, rank: int) -> tuple[int, int]:
        """The [start, stop) that this rank of the group holds. It may be empty."""
        return share(0, self.layout.size, rank, self.ranks.size)

    @property
    def span(self) -> tuple[int, int]:
        return self.span_of(self.ranks.rank)

    @property
    def length(self) -> int:
        start, stop = self.span
        return stop - start

    @property
    def segments(self) -> list[Segment]:
        """This rank's part, by parameter."""
        return self.layout.segments(*self.span)

    def assemble(self, parts: Tensor) -> Tensor | None:
        """Give vector r whole to rank r, from each rank's `parts` (vectors, length) of them.

        Call on every rank. It returns (d,), or None on a rank beyond the last vector.
        """
        ranks, vectors = range(self.ranks.size), len(parts)
        receives = self.ranks.rank < vectors
        sent = [self.length if rank < vectors else 0 for rank in ranks]
        received = [stop - start if receives else 0 for start, stop in map(self.span_of, ranks)]
        whole = self.ranks.exchange(parts.reshape(-1), sent, received)
        return whole if receives else None
