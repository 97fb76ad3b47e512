"""Batches from one split: held decoded in memory if it fits, and streamed if not."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from swag_dist.config.schema import AugmentConfig
from swag_dist.data.batch import UNIFORMS_PER_EXAMPLE, Batch, to_device
from swag_dist.data.examples import Examples, count, join, rebatch, select
from swag_dist.data.shards import Shards, copy_rows, read_shard
from swag_dist.data.spec import Spec
from swag_dist.keys import derive_seed
from swag_dist.posterior.vector import chunks, share
from swag_dist.store.location import Location

T = TypeVar("T")
U = TypeVar("U")

_BLOCK_VALUES = 1 << 20
_SUBSET_SHARDS = 64  # a subset comes from at most this many shards, so that it is quick to read


def _generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))


def _shuffled(
    generator: np.random.Generator, size: int, weights: NDArray[Any] | None
) -> NDArray[Any]:
    """With `weights`, each row comes in proportion to its own, which weights any task's loss."""
    order = generator.permutation(size)
    if weights is None:
        return order
    reached = weights[order].cumsum()
    drawn = reached.searchsorted((np.arange(size) + generator.random()) * reached[-1] / size)
    return generator.permutation(order[drawn.clip(0, size - 1)])


def _ahead(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Map in a thread that works one item ahead."""
    with ThreadPoolExecutor(1) as pool:
        pending = None
        for item in items:
            ready, pending = pending, pool.submit(function, item)
            if ready is not None:
                yield ready.result()
        if pending is not None:
            yield pending.result()


class Preprocessor:
    """From stored examples to a model's batch. Training and prediction share this one path."""

    def __init__(
        self,
        spec: Spec,
        device: torch.device,
        augmentation: AugmentConfig | None = None,
        threads: int = 0,
    ) -> None:
        self.spec, self.device = spec, device
        self.augmentation = augmentation or AugmentConfig()
        self.augments = self.augmentation != AugmentConfig()
        self._pool = ThreadPoolExecutor(threads) if threads and spec.encoded else None
        self._transform = spec.transform(device, self.augmentation)

    def decode(self, examples: Examples, uniforms: NDArray[Any] | None = None) -> Examples:
        """Turn any files into arrays. With `uniforms`, a resized crop is cut from the original."""
        if not self.spec.encoded or examples["x"].dtype != object:
            return examples
        crops: Any = [None] * count(examples)
        if uniforms is not None and self.augmentation.resized_crop:
            crops = uniforms
        each = self._pool.map if self._pool else map
        return examples | {"x": np.stack(list(each(self.spec.decode, examples["x"], crops)))}

    def __call__(self, examples: Examples, uniforms: NDArray[Any] | None = None) -> Batch:
        """`uniforms` (n, UNIFORMS_PER_EXAMPLE) turns augmentation on."""
        decoded = self.decode(examples, uniforms).items()
        return self._transform(
            {name: to_device(own, self.device) for name, own in decoded}, uniforms
        )


class Loader:
    """Reads one split, in order or as a replica's part of a shuffled epoch."""

    def __init__(self, shards: Shards, preprocess: Preprocessor, memory_bytes: float) -> None:
        self.shards, self.preprocess = shards, preprocess
        self.examples, self._weights = shards.examples, shards.notes.get("weights")
        spec = preprocess.spec
        self._starts = [0, *accumulate(record["examples"] for record in shards.records)]
        file_bytes = sum(record["bytes"] for record in shards.records) / self.examples
        # A resized crop is cut from the original, so then the files are what is held.
        self._holds_decoded = not (spec.encoded and preprocess.augmentation.resized_crop)
        held = spec.example_bytes if self._holds_decoded else file_bytes
        self.streams = held * self.examples > memory_bytes
        # At a time, one window is in use, and the next is being read and shuffled.
        self._window = memory_bytes / 3 / (file_bytes if spec.encoded else spec.example_bytes)

    def _read(self, shard: int) -> Examples:
        return read_shard(self.shards, self.shards.records[shard], self.preprocess.spec)

    @cached_property
    def _resident(self) -> Examples:
        whole: Examples = {}
        for shard, start in enumerate(self._starts[:-1]):
            part = self._read(shard)
            part = self.preprocess.decode(part) if self._holds_decoded else part
            for name, values in part.items():
                if name not in whole:
                    whole[name] = np.empty((self.examples, *values.shape[1:]), values.dtype)
                whole[name][start : start + len(values)] = values
        return whole

    def _part(self, shard: int) -> Examples:
        if self.streams:
            return self._read(shard)
        return select(self._resident, slice(*self._starts[shard : shard + 2]))

    def in_order(self, batch_size: int, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Yield the examples [start, stop), by default all, without augmentation."""
        stop = self.examples if stop is None else stop
        pieces = (
            select(self._part(shard), slice(max(0, start - first), stop - first))
            for shard, first in enumerate(self._starts[:-1])
            if first < stop and start < self._starts[shard + 1]
        )
        return map(self.preprocess, rebatch(pieces, batch_size))

    def only(self, chosen: NDArray[np.bool_]) -> "Loader":
        """A loader of the examples that the mask marks. They are copied to a temporary folder."""
        folder = tempfile.mkdtemp(prefix="swag-dist-sample-")
        copies = copy_rows({"sample": self.shards.only(chosen)}, Location(folder))
        loader = Loader(copies["sample"], self.preprocess, memory_bytes=0)
        weakref.finalize(loader, shutil.rmtree, folder, ignore_errors=True)
        return loader

    def subset(self, size: int, seed: int) -> Examples:
        """A seeded sample in random order. It is the same on every rank, streamed or not."""
        generator = _generator(seed, "subset")
        sizes, order = np.diff(self._starts), generator.permutation(len(self._starts) - 1)
        enough = int(np.searchsorted(sizes[order].cumsum(), size)) + 1
        shards = order[: max(enough, _SUBSET_SHARDS)]
        size = min(size, sizes[shards].sum())
        shares = generator.multivariate_hypergeometric(sizes[shards], size)
        parts = [
            self.preprocess.decode(
                select(self._part(shard), generator.choice(sizes[shard], n, replace=False))
            )
            for shard, n in zip(shards, shares, strict=True)
            if n
        ]
        return select(join(parts), generator.permutation(size))

    def epoch(
        self, key: int, batch_size: int, replica: int, replicas: int, first_step: int = 0
    ) -> Iterator[Batch]:
        """Yield this replica's part of each shuffled global batch, from `first_step` on.

        Every replica takes `examples // batch_size` steps, and without weights no example comes twice.
        """
        low, high = share(0, batch_size, replica, replicas)
        spec, size = self.preprocess.spec, high - low
        # Small batches are prepared a block at a time, because calls cost more than the work.
        # A resumed epoch has the same blocks, so that even the rounding is the same.
        width = max(spec.example_bytes, math.prod(spec.input_shape))
        block = max(1, _BLOCK_VALUES // (size * width))
        steps = range(first_step // block * block, self.examples // batch_size)
        blocks = list(chunks(steps.start, steps.stop, block))
        if self.streams:
            raw = rebatch(self._stream(key, steps, low, high), block * size)
        else:
            order = _shuffled(_generator(key, "order"), self.examples, self._weights)
            rows = order[: steps.stop * batch_size].reshape(-1, batch_size)[:, low:high]
            raw = (select(self._resident, rows[first:end].ravel()) for first, end in blocks)

        def uniforms_of(step: int) -> NDArray[Any]:  # for the global batch, whatever the replicas
            generator = _generator(key, "augment", step)
            return generator.random((batch_size, UNIFORMS_PER_EXAMPLE))[low:high]

        def prepare(item: tuple[tuple[int, int], Examples]) -> tuple[Examples, NDArray[Any] | None]:
            uniforms = None
            if self.preprocess.augments:
                uniforms = np.concatenate([uniforms_of(step) for step in range(*item[0])])
            return self.preprocess.decode(item[1], uniforms), uniforms

        decodes = spec.encoded and (self.streams or not self._holds_decoded)
        items, skip = zip(blocks, raw, strict=True), first_step - steps.start
        for examples, uniforms in _ahead(prepare, items) if decodes else map(prepare, items):
            batch = self.preprocess(examples, uniforms)
            for parts in list(zip(*(v.split(size) for v in batch.values()), strict=True))[skip:]:
                yield dict(zip(batch, parts, strict=True))
            skip = 0

    def _stream(self, key: int, steps: range, low: int, high: int) -> Iterator[Examples]:
        """Lay the shuffled shards end to end, and shuffle this replica's stretch window by window.

        So a replica reads only its own 1/R of the shards.
        """
        start, stop = low * steps.stop, high * steps.stop
        windows: list[list[tuple[int, int, int]]] = []  # of (shard, first row, end row)
        at, filled = 0, self._window
        for shard in _generator(key, "shards").permutation(len(self._starts) - 1).tolist():
            size = self.shards.records[shard]["examples"]
            first, end = max(0, start - at), min(size, stop - at)
            at += size
            if first < end:
                if filled + end - first > self._window:
                    windows.append([])
                    filled = 0
                windows[-1].append((shard, first, end))
                filled += end - first

        def load(window: list[tuple[int, int, int]]) -> Examples:
            parts, positions = [], []
            for shard, first, end in window:
                examples = self._read(shard)
                rows = _generator(key, "rows", shard).permutation(count(examples))
                parts.append(select(examples, rows[first:end]))
                positions.append(self._starts[shard] + rows[first:end])
            whole = join(parts)
            parts.clear()
            weights = None if self._weights is None else self._weights[np.concatenate(positions)]
            return select(
                whole, _shuffled(_generator(key, "window", *window[0]), count(whole), weights)
            )

        done = steps.start * (high - low)
        while windows and done >= (size := sum(end - first for _, first, end in windows[0])):
            done, windows = done - size, windows[1:]
        for examples in _ahead(load, windows):
            yield select(examples, slice(done, None))
            done = 0
