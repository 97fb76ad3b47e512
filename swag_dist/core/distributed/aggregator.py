"""Collects each rank's share of the moments, and pools the chains with collectives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Mesh, checksum
from swag_dist.core.distributed.ownership import Ownership
from swag_dist.core.posterior.batchnorm import FrozenLayers
from swag_dist.core.posterior.gaussian import CANNOT_POOL, Gaussian, GaussianSlice
from swag_dist.core.posterior.layout import (
    FlatWeights,
    Layout,
    Segment,
    matches_pattern,
    named_tensors,
    trainable_parameters,
    unwrap,
)
from swag_dist.core.posterior.moments import ChainState, RunningMoments
from swag_dist.core.posterior.shards import Place, is_sharded, local, place_of
from swag_dist.core.posterior.state import FROZEN, model_state
from swag_dist.core.posterior.summary import Summary
from swag_dist.core.posterior.vector import Vector, share
from swag_dist.errors import DivergedError, SwagError, UsageError, listing

_CPU_EXCHANGE, _DEVICE_EXCHANGE = 1 << 18, 1 << 24  # the floats that a rank sends at a time


@dataclass
class PooledShare:
    """This rank's 1/W of the pooled moments, and the summary of the whole posterior.

    Under FSDP2, `start` and `stop` count within the rank's shards, put end to end.
    """

    start: int
    stop: int
    count: int
    _mean: Vector
    variance: Tensor  # (stop − start,)
    summary: Summary  # the same on every rank

    @property
    def mean(self) -> Tensor:
        """The pooled mean of this share, as a new tensor (stop − start,)."""
        return self._mean.read(self.start, self.stop).clone()


class ShardedMomentAggregator:
    """Collects SWAG's moments and deviation columns, sharded over a chain's replicas.

    Each of R replicas holds (K + 2) · d / R floats.
    """

    def __init__(
        self,
        model: nn.Module,
        max_rank: int = 20,
        *,
        mesh: Mesh | None = None,
        parameters: Sequence[str] | None = None,
        independent: bool = False,
        offload: bool = False,
    ) -> None:
        self._model, self._max_rank, self._offload = model, max_rank, offload
        self._patterns = [parameters] if isinstance(parameters, str) else parameters
        layout = Layout.of(model, self._patterns)
        self.mesh = mesh or Mesh.create(device=FlatWeights(model, layout).device)
        self.independent = independent and self.mesh.chains.size > 1
        self.frozen_layers = FrozenLayers()
        self._unchecked: tuple[Tensor, torch.cuda.Event | None] | None = None
        self._allocate(layout)
        if self.weights.device.type != "meta":
            model_state(model)  # state that can't be stored is refused now, before the training

    def _allocate(self, layout: Layout) -> None:
        self.layout, self.weights = layout, FlatWeights(self._model, layout)
        self.ownership = Ownership.of(self.weights, self.mesh.replicas)
        self.span = self.ownership.span
        self.moments = RunningMoments(
            *self.span,
            self._max_rank,
            dtype=self.weights.moments_dtype,
            device=self.weights.device,
            offload=self._offload,
        )
        # On a GPU the host learns only later whether an iterate was finite, so as not to wait.
        self.defers_check = not self.moments.mean.is_cpu

    def reset(self) -> None:
        """Forget all iterates."""
        self.settle()
        self._allocate(self.layout)

    def follow_model(self) -> None:
        """Take up whatever has changed in the model, or raise if that can't be done.

        Until the first collection anything may change. After it, the covered parameters may be
        replaced, moved or frozen, but must keep their names and shapes.
        """
        self.settle()
        if not self.moments.count and trainable_parameters(self._model):
            weights = FlatWeights(self._model, Layout.of(self._model, self._patterns))
            held = (
                list(self.layout.shapes.items()),
                self.moments.mean.device,
                self.moments.mean.dtype,
                self.ownership.place,
            )
            place = Ownership.of(weights, self.mesh.replicas).place
            shapes = list(weights.layout.shapes.items())
            if (shapes, weights.device, weights.moments_dtype, place) != held:
                self._allocate(weights.layout)
        tensors = named_tensors(self._model)
        for name, shape in self.layout.shapes.items():
            if name not in tensors or tensors[name].shape != shape:
                raise UsageError(
                    f"The parameter {name} was removed, renamed or reshaped after SWAG began to "
                    "collect. Finish changing the model first, or start a new SWAG."
                )
            if tensors[name].is_meta:
                raise UsageError(f"{name} is on the meta device, so it has no values to collect.")
            if is_sharded(tensors[name]) and place_of(tensors[name], name) != self.ownership.place:
                raise UsageError(f"{name} was sharded after SWAG began to collect. Shard first.")
            self.weights.parameters[name] = tensors[name]

    def _refuse_new_parameters(self) -> None:
        new = [name for name in trainable_parameters(self._model) if name not in self.layout.shapes]
        if self._patterns is not None:
            new = [name for name in new if any(matches_pattern(name, p) for p in self._patterns)]
        if new:
            raise UsageError(
                f"{listing(new)} became trainable after SWAG began to collect, so the earlier "
                "iterates lack them. Start a new SWAG, or leave them out with `parameters=`."
            )

    def rest(self) -> dict[str, Tensor]:
        """What a snapshot holds besides the moments: all of the model that SWAG doesn't cover."""
        state = model_state(self._model)
        marks = {name + FROZEN: torch.empty(0) for name in self.frozen_layers.names(self._model)}
        return {name: t for name, t in state.items() if name not in self.layout.shapes} | marks

    @property
    def segments(self) -> list[Segment]:
        """The parts of parameters that this rank owns. There may be none."""
        return self.ownership.segments

    @torch.no_grad()
    def collect(self) -> None:
        """Add the model's weights, in place and with no traffic. Call on every rank of a chain.

        Weights that aren't finite leave the state as it was and raise DivergedError: at once on
        the CPU, and at the aggregator's next use on a GPU.
        """
        self.follow_model()
        self._refuse_new_parameters()
        self.frozen_layers.observe(unwrap(self._model))
        # Each rank checks all weights that it has, so that DDP's replicas refuse together.
        # A sum of squares also catches weights so large that M2 would overflow.
        device = self.moments.mean.device
        finite = torch.stack(
            [_sum_of_squares(local(p)).to(device) for p in self.weights.parameters.values()]
        ).isfinite()
        pieces = self.weights.read_segments(self.segments)
        if not self.defers_check:
            self._refuse_unless(finite)
            self.moments.update(pieces)
            return
        self.moments.update(pieces, accept=finite.all())
        verdict = finite.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._unchecked = verdict, done

    def settle(self) -> None:
        """Finish the check of the last iterate, if it was deferred."""
        if self._unchecked is not None:
            (finite, done), self._unchecked = self._unchecked, None
            if done is not None and not done.query():
                done.synchronize()
            if not finite.all():
                self.moments.undo()
                self._refuse_unless(finite)

    def _refuse_unless(self, finite: Tensor) -> None:
        if bad := [n for n, ok in zip(self.layout.shapes, finite.tolist(), strict=True) if not ok]:
            raise DivergedError(
                f"Non-finite or overflowing weights in {listing(bad)} were not collected. "
                "Training has diverged: lower the learning rate, or clip the gradients."
            )

    def state(self) -> ChainState:
        """This rank's share of its chain."""
        self.settle()
        return self.moments.state(self.mesh.chain)

    def restore(self, stored: ChainState) -> None:
        """Go on from a state that has this rank's ranges of the flat vector."""
        self.settle()
        mean, m2, *columns = map(self.ownership.packed, stored.vectors)
        self.moments.restore(ChainState(stored.chain, stored.count, mean, m2, columns))

    def check_replicas(self) -> list[int]:
        """Raise if a chain's replicas differ; return each chain's count. Call on every rank."""
        world, size = self.mesh.world, self.mesh.replicas.size

        def describe() -> tuple[int, int, int, int]:
            self.follow_model()
            place, tensors = self.ownership.place or Place(), self.weights.parameters.values()
            whole = checksum(t for t in tensors if size > 1 and not is_sharded(t))
            shard = checksum(t for t in tensors if place.copies > 1 and is_sharded(t))
            return self.moments.count, whole, place.shard, shard

        described, shards = world.each(describe), dict[tuple[int, int], int]()
        for rank, (count, weights, shard, of_shard) in enumerate(described):
            leader = rank - rank % size
            which = f"Ranks {leader} and {rank}, replicas of chain {rank // size},"
            if count != described[leader][0]:
                raise SwagError(
                    f"{which} collected {described[leader][0]} and {count} times. "
                    "Call collect() on every rank."
                )
            if (weights, of_shard) != (
                described[leader][1],
                shards.setdefault((leader, shard), of_shard),
            ):
                raise SwagError(
                    f"{which} have drifted apart: their weights differ, so their shares would "
                    "splice different models. Replicas must start equal and average their "
                    "gradients (DDP); ranks that train on their own are separate chains."
                )
        return [described_rank[0] for described_rank in described[::size]]

    def all_reduce(self) -> PooledShare:
        """Pool the chains' moments and columns, leaving their state alone. Call on every rank."""
        counts = self._poolable_counts()
        start, stop = share(*self.span, self.mesh.chain, self.mesh.chains.size)
        variance, pools = self.moments.mean.new_empty(stop - start), self.mesh.chains.size > 1
        mean = Vector(start, [torch.empty_like(variance)]) if pools else self.state().mean

        def keep(at: int, block: GaussianSlice) -> None:
            variance[at - start : at - start + len(block.mean)] = block.variance
            if pools:
                mean.write(at, block.mean)

        return PooledShare(start, stop, sum(counts), mean, variance, self._summarise(counts, keep))

    def summary(self) -> Summary:
        """All-reduce the diagnostics alone, of independent chains too. Call on every rank."""
        return self._summarise(self.check_replicas(), lambda at, block: None)

    def _summarise(self, counts: list[int], visit: Callable[[int, GaussianSlice], None]) -> Summary:
        summary = None
        for at, gaussian, block in self._pooled_blocks(counts):
            summary = summary or Summary.zero(gaussian.columns, block.mean.device)
            summary.add(gaussian, block)
            visit(at, block)
        assert summary is not None
        return summary.summed(self.mesh.world.sum)

    def factor_blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yield (position, Lᵀ block (m, n)) over this rank's pooled share.

        Call on every rank, and read to the end.
        """
        for at, gaussian, block in self._pooled_blocks(self._poolable_counts()):
            yield at, gaussian.factor(block)

    def _poolable_counts(self) -> list[int]:
        if self.independent:
            raise UsageError(CANNOT_POOL)
        return self.check_replicas()

    def _pooled_blocks(self, counts: list[int]) -> Iterator[tuple[int, Gaussian, GaussianSlice]]:
        """The C owners of a share cut it in C parts, and each is sent every chain's state of one.

        This is the reduce-scatter half of an all-reduce; the gather is left out so that no rank
        holds the whole factor. Every rank yields at least one block, which may be empty.
        """
        across, vectors = self.mesh.chains, self.state().vectors
        device = self.moments.mean.device
        heights = [2 + min(count, self.moments.max_rank) for count in counts]
        parts = [share(*self.span, chain, across.size) for chain in range(across.size)]
        budget = _CPU_EXCHANGE if device.type == "cpu" else _DEVICE_EXCHANGE
        step = max(1, budget // sum(heights))
        for offset in range(0, max(1, *(stop - start for start, stop in parts)), step):
            spans = [(min(a + offset, b), min(a + offset + step, b)) for a, b in parts]
            start, stop = spans[across.rank]
            received = [height * (stop - start) for height in heights]
            incoming = across.all_to_all(
                torch.cat([vector.read(*span).to(device) for span in spans for vector in vectors]),
                [len(vectors) * (b - a) for a, b in spans],
                received,
            )
            gaussian = Gaussian(
                [
                    _chain_state(
                        chain, counts[chain], start, flat.view(heights[chain], stop - start)
                    )
                    for chain, flat in enumerate(torch.split(incoming, received))
                ]
            )
            yield start, gaussian, gaussian.block(start, stop)

    def gather(self, chain: int, count: int) -> ChainState:
        """Return one whole chain: (K + 2) · d floats. Call on every rank."""
        world, replicas = self.mesh.world, self.mesh.replicas.size
        if world.size == 1:
            return self.state()
        vectors = self.state().vectors
        # With `offload` the ring is on the host, and so must the far larger whole be.
        rows = self.moments.ring.new_empty(
            (2 + min(count, self.moments.max_rank), self.layout.size)
        )
        owned = world.all_gather_object(self.ownership.ranges)
        for source in range(chain * replicas, (chain + 1) * replicas):
            sizes = [stop - start for start, stop in owned[source]]
            part = rows.new_empty(sum(sizes))
            for index, row in enumerate(rows):
                if world.rank == source:
                    part.copy_(vectors[index].read(*self.span))
                world.broadcast(part, source)
                for (start, stop), piece in zip(
                    owned[source], torch.split(part, sizes or [0]), strict=False
                ):
                    row[start:stop] = piece
        return _chain_state(chain, count, 0, rows)


def _chain_state(chain: int, count: int, start: int, rows: Tensor) -> ChainState:
    mean, m2, *columns = (Vector(start, [row]) for row in rows)
    return ChainState(chain, count, mean, m2, columns)


def _sum_of_squares(parameter: Tensor) -> Tensor:
    if parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous():
        flat = parameter.view(-1)
        with torch.autocast("cpu", enabled=False):
            return flat.dot(flat)  # several times faster than a norm
    wide = torch.promote_types(parameter.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(parameter, dtype=wide)
    return norm.square().float()
