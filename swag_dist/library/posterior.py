"""`Posterior`: a fitted SWAG distribution over a model's weights."""

import math
import os
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from swag_dist.core.posterior.density import log_density
from swag_dist.core.posterior.derived import replacing_weights
from swag_dist.core.posterior.draws import draw_into
from swag_dist.core.posterior.gaussian import Gaussian, GaussianSlice, choose_chains
from swag_dist.core.posterior.layout import FlatWeights, Layout
from swag_dist.core.posterior.moments import ChainState
from swag_dist.core.posterior.shards import Stored
from swag_dist.core.posterior.state import check_fit, load_changed
from swag_dist.core.posterior.vector import Range, Vector, allocate, chunks
from swag_dist.core.store.location import Location
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.errors import UsageError


class Posterior:
    """A fitted SWAG posterior: N(mean, scale · (diag variance + Dᵀ D / (rank − 1))), where D is `deviations`.

    It has `size` weights, and `rank` columns from `count` iterates. Its source has `chains` chains.
    Flat vectors hold the covered parameters in the order of `named_parameters()`, each in
    row-major order, and a tied one once. Make one with `SWAG.posterior()` or `Posterior.load()`.
    """

    def __init__(
        self, layout: Layout, states: Sequence[ChainState], rest: Mapping[str, Stored], chains: int
    ) -> None:
        self._layout, self._states, self._rest = layout, states, rest
        self._gaussian = Gaussian(states)
        self.size = layout.size  # d
        self.count = self._gaussian.count  # the iterates behind it
        self.rank = len(self._gaussian.columns)  # the columns held; Σ K_c + C for pooled chains
        self.chains = chains  # how many chains its source has, pooled here or not
        self.snapshot: Snapshot | None = None  # that it was loaded from, unless a chain was chosen

    @classmethod
    def load(
        cls, uri: str | os.PathLike[str], *, chain: int | None = None, pool: bool = False
    ) -> "Posterior":
        """Verify and memory-map a snapshot, in any process and with no collective.

        Forked chains are pooled, and of independent chains the first is taken. `chain=c` takes
        that one alone. `pool=True` insists on pooling, which independent chains refuse.
        """
        snapshot = Snapshot.open(Location.of(uri))
        return cls._of(snapshot, chain, pool)

    @classmethod
    def _of(cls, snapshot: Snapshot, chain: int | None, pool: bool = False) -> "Posterior":
        chains = len(snapshot.counts)
        chosen = choose_chains(chains, snapshot.independent, chain, pool)
        states = [snapshot.chain(index) for index in chosen]
        posterior = cls(snapshot.layout, states, snapshot.rest(chosen[0]), chains)
        posterior.snapshot = snapshot if chain is None else None
        return posterior

    def parts(self) -> tuple[Layout, Sequence[ChainState], Mapping[str, Stored]]:
        # What `calibrate` stores. It isn't a part of the interface.
        return self._layout, self._states, self._rest

    def __repr__(self) -> str:
        return f"Posterior(size={self.size}, count={self.count}, rank={self.rank})"

    @property
    def mean(self) -> Tensor:
        """The SWA weights: a new (d,) tensor."""
        return self._assemble(lambda block: block.mean)

    @property
    def variance(self) -> Tensor:
        """The variance of the iterates: a new (d,) tensor."""
        return self._assemble(lambda block: block.variance)

    @property
    def deviations(self) -> Tensor:
        """The columns, oldest first: a new (rank, d) tensor.

        For pooled chains: each chain's columns, then each chain's offset from the mean, weighted
        so that the covariance keeps its formula.
        """
        root = math.sqrt(max(0, self.rank - 1))
        return self._assemble(lambda block: self._gaussian.factor(block) * root, self.rank)

    def sample(
        self, index: int, seed: int = 0, scale: float = 0.5, rank: int | None = None
    ) -> Tensor:
        """Return draw `index` of the sequence `seed`: (d,).

        `scale` multiplies the covariance, so 0 gives SWA. `rank=k` uses the last k columns of
        each chain, and `rank=0` gives SWAG-Diagonal. The global generator is left alone.
        """
        return self.sample_many([index], seed, scale, rank)[0]

    def sample_many(
        self,
        indices: Sequence[int],
        seed: int = 0,
        scale: float = 0.5,
        rank: int | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return several draws from one pass over the columns: (len(indices), d).

        With `out`, they are written there, and made on its device.
        """
        draws = self._empty(len(indices)) if out is None else out.detach()
        if draws.shape != (shape := (len(indices), self.size)) or not draws.is_floating_point():
            raise UsageError(
                f"out must hold floats in shape {shape}, not {draws.dtype} in {tuple(draws.shape)}."
            )
        self._draw(
            [Vector(0, [row]) for row in draws], [(0, self.size)], indices, seed, scale, rank
        )
        return draws if out is None else out

    def sample_into(
        self,
        model: nn.Module,
        index: int,
        seed: int = 0,
        scale: float = 0.5,
        rank: int | None = None,
    ) -> None:
        """Write a draw into the model, made on its device, with the stored buffers and the rest.

        Of a model under FSDP2, only this rank's shards are made and written, with no traffic.
        Spectral norms follow the new weights. A model with BatchNorm then needs `refresh_batchnorm`.
        """
        rest = {name: tensor.shape for name, tensor in self._rest.items()}
        check_fit(model, self._layout.shapes | rest, "the posterior")
        with replacing_weights(model):
            weights = FlatWeights(model, self._layout)
            with weights.writable() as target:
                self._draw([target], weights.held, [index], seed, scale, rank)
            load_changed(model, self._rest)

    def log_prob(self, flat: Tensor, scale: float = 0.5) -> Tensor:
        """Return the exact log-density, in float64, of `flat` (d,) or of each row of (m, d).

        Variances below 1e-30 count as 1e-30.
        """
        if flat.ndim not in (1, 2) or flat.shape[-1] != self.size:
            raise UsageError(f"Expected {self.size} flat weights, not shape {tuple(flat.shape)}.")
        return log_density(self._gaussian, flat.reshape(-1, self.size), scale).view(flat.shape[:-1])

    def _draw(
        self,
        targets: Sequence[Vector],
        ranges: Sequence[Range],
        indices: Sequence[int],
        seed: int,
        scale: float,
        rank: int | None,
    ) -> None:
        gaussian = self._gaussian if rank in (None, self.rank) else Gaussian(self._states, rank)
        draw_into(targets, gaussian, indices, ranges, seed=seed, scale=scale)

    def _empty(self, *rows: int) -> Tensor:
        gaussian = self._gaussian
        return allocate((*rows, self.size), gaussian.dtype, gaussian.device)

    def _assemble(self, pick: Callable[[GaussianSlice], Tensor], *rows: int) -> Tensor:
        whole = self._empty(*rows)
        for start, stop in chunks(0, self.size, 1 << 16):
            whole[..., start:stop] = pick(self._gaussian.block(start, stop))
        return whole
