"""Which part of the flat vector each rank holds. Whatever depends on that asks here."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.layout import FlatWeights, Layout, Segment
from swag_dist.core.posterior.shards import Place, is_sharded, place_of
from swag_dist.core.posterior.vector import Range, Vector, share
from swag_dist.errors import UsageError


@dataclass(frozen=True)
class Ownership:
    """Divides the flat vector among ranks.

    Ranks that each have the whole model get equal spans. Under FSDP2 a rank has a `place`, and owns
    its shard of each parameter.
    """

    layout: Layout
    ranks: Axis
    place: Place | None = None

    @classmethod
    def of(cls, weights: FlatWeights, ranks: Axis) -> "Ownership":
        """Find how a model's weights are divided among these ranks.

        It raises UsageError unless all that is sharded is sharded alike, over just these ranks.
        """
        place, members = None, sorted(ranks.members)
        for name, tensor in (weights.parameters | weights.rest()).items():
            if not is_sharded(tensor):
                continue
            tensor_place, over = place_of(tensor, name), tensor.device_mesh.mesh.flatten().tolist()  # type: ignore[attr-defined]
            if sorted(over) != members:
                raise UsageError(
                    f"{name} is sharded over the ranks {over}, but this rank's chain has {members}. "
                    "Shard each chain's model over that chain's ranks. Pipeline and expert "
                    "parallelism aren't supported."
                )
            if tensor_place != (place := place or tensor_place):
                raise UsageError(f"{name} is on another DeviceMesh than the parameters before it.")
        return cls(weights.layout, ranks, place)

    def span_of(self, rank: int) -> Range:
        """The [start, stop) that this rank of the group holds without sharding. It may be empty."""
        return share(0, self.layout.size, rank, self.ranks.size)

    @cached_property
    def ranges(self) -> list[Range]:
        """This rank's part of the flat vector."""
        if self.place is None:
            return [self.span_of(self.ranks.rank)]
        return self.layout.ranges_of(self.place)

    @cached_property
    def span(self) -> Range:
        """The positions of those ranges once they are put end to end: their own, if there is one."""
        if self.place is None:
            return self.ranges[0]
        return 0, sum(stop - start for start, stop in self.ranges)

    @property
    def length(self) -> int:
        start, stop = self.span
        return stop - start

    @cached_property
    def segments(self) -> list[Segment]:
        """This rank's part, by parameter."""
        if self.place is None:
            return self.layout.segments(*self.span)
        return self.layout.segments_of(self.place)

    def spread(self, part: Tensor) -> Vector:
        """View this rank's `part` (length,) at its positions in the flat vector."""
        return Vector.over(self.ranges, part)

    def packed(self, vector: Vector) -> Vector:
        """View this rank's ranges of a vector at the positions of `span`. It is the reverse of `spread`."""
        views = [view for owned in self.ranges for _, view in vector.views(*owned)]
        return Vector(self.span[0], views or [vector.read(0, 0)])

    def assemble(self, parts: Tensor) -> Tensor | None:
        """Give vector r whole to rank r, from each rank's `parts` (vectors, length) of them.

        Call on every rank, without sharding. It returns (d,), or None beyond the last vector.
        """
        ranks, vectors = range(self.ranks.size), len(parts)
        receives = self.ranks.rank < vectors
        sent = [self.length if rank < vectors else 0 for rank in ranks]
        received = [stop - start if receives else 0 for start, stop in map(self.span_of, ranks)]
        whole = self.ranks.all_to_all(parts.reshape(-1), sent, received)
        return whole if receives else None
