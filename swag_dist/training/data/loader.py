"""Batches from one split: held decoded in memory if it fits, and streamed if not."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import accumulate, chain, islice, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from swag_dist.core.posterior.vector import chunks, share
from swag_dist.core.store.location import Location
from swag_dist.keys import derive_seed
from swag_dist.training.config.machine import cpu_count
from swag_dist.training.config.sections.data import AugmentConfig
from swag_dist.training.data.batch import UNIFORMS_PER_EXAMPLE, Batch, to_device
from swag_dist.training.data.examples import Examples, count, join, rebatch, select
from swag_dist.training.data.prefetch import ahead, in_processes
from swag_dist.training.data.sample_transform import SampleTransform
from swag_dist.training.data.shards import Shards, copy_rows, read_shard
from swag_dist.training.data.spec import Spec

Raw = tuple[Examples, NDArray[Any] | None]  # with the uniforms that augment them, if any
_FILES_AT_A_TIME = 32
_CPU_BLOCK_VALUES, _GPU_BLOCK_VALUES = 1 << 18, 1 << 20  # a CPU's block should stay in its cache
_SUBSET_SHARDS = 64  # a subset comes from at most this many shards, so that it is quick to read


def _generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))


def _drawn(generator: np.random.Generator, weights: NDArray[Any]) -> NDArray[np.intp]:
    """Resample the rows in proportion to their weights. Unlike weighting the loss, that works for any task."""
    size, order = len(weights), generator.permutation(len(weights))
    reached = weights[order].cumsum()
    drawn = reached.searchsorted((np.arange(size) + generator.random()) * reached[-1] / size)
    return np.asarray(order[drawn.clip(0, size - 1)])


def _shuffled(
    generator: np.random.Generator, size: int, weights: NDArray[Any] | None
) -> NDArray[Any]:
    return generator.permutation(size if weights is None else _drawn(generator, weights))


def _has_files(spec: Spec, examples: Examples) -> bool:
    return spec.encoded and examples["x"].dtype == object


def _decode(spec: Spec, cuts_crops: bool, block: Raw) -> Raw:
    """With uniforms, a resized crop is cut from the original."""
    examples, uniforms = block
    if not _has_files(spec, examples):
        return block
    crops: Any = uniforms if cuts_crops and uniforms is not None else [None] * count(examples)
    # `np.stack` would keep the strides of a transposed image, and so would pinning.
    images = np.empty((len(crops), *spec.inputs["x"].shape), np.uint8)
    for index, image in enumerate(map(spec.decode, examples["x"], crops)):
        images[index] = image
    return examples | {"x": images}, uniforms


def _decode_and_transform(
    decode: Callable[[Raw], Raw], transform: SampleTransform, block: Raw
) -> Raw:
    examples, uniforms = decode(block)
    return transform(examples, uniforms), uniforms


class Preprocessor:
    """Turns stored examples into a model's batch, in training and prediction alike.

    On the host they are decoded and given to any `data.transform`. On the device they are normalised and augmented.
    """

    def __init__(
        self,
        spec: Spec,
        device: torch.device,
        augmentation: AugmentConfig | None = None,
        processes: int = 0,
    ) -> None:
        self.spec, self.device = spec, device
        self.augmentation = augmentation or AugmentConfig()
        self.augments = self.augmentation != AugmentConfig() or bool(spec.sample_transform)
        self._processes = min(processes, cpu_count())
        self._decode = self._on_host = partial(_decode, spec, self.augmentation.resized_crop)
        if spec.sample_transform:
            self._on_host = partial(_decode_and_transform, self._decode, SampleTransform(spec))
        self._normalise = spec.transform(device, self.augmentation)

    def decoded(self, blocks: Iterable[Raw]) -> Iterator[Raw]:
        """Turn files into arrays, in other processes, and do nothing else."""
        return in_processes(self._decode, blocks, self._processes, pinned=False)

    def on_host(self, blocks: Iterable[Raw]) -> Iterator[Raw]:
        """Do the host's part, in other processes if there is any. For a GPU the result is in pinned memory."""
        first = list(islice(blocks := iter(blocks), 1))
        if not self.spec.sample_transform and not any(
            _has_files(self.spec, examples) for examples, _ in first
        ):
            return chain(first, blocks)
        pinned = self.device.type == "cuda"
        return in_processes(self._on_host, chain(first, blocks), self._processes, pinned=pinned)

    def on_device(self, examples: Examples, uniforms: NDArray[Any] | None) -> Batch:
        """Make a batch of what `on_host` gave. `uniforms` (n, UNIFORMS_PER_EXAMPLE) turns augmentation on."""
        uniforms = None if uniforms is None else np.asarray(uniforms)
        return self._normalise(
            {name: to_device(values, self.device) for name, values in examples.items()}, uniforms
        )

    def __call__(self, examples: Examples, uniforms: NDArray[Any] | None = None) -> Batch:
        """Do both parts, in this process."""
        return self.on_device(*self._on_host((examples, uniforms)))


class Loader:
    """Reads one split, in order or as a replica's part of a shuffled epoch."""

    def __init__(self, shards: Shards, preprocess: Preprocessor, memory_bytes: float) -> None:
        self.shards, self.preprocess = shards, preprocess
        self.examples, self._weights = shards.examples, shards.metadata.get("weights")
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

    def _decoded(self, parts: Iterable[Examples]) -> Iterator[Examples]:
        if not self.preprocess.spec.encoded:
            return iter(parts)
        blocks = ((block, None) for block in rebatch(parts, _FILES_AT_A_TIME))
        return (examples for examples, _ in self.preprocess.decoded(blocks))

    @cached_property
    def _resident(self) -> Examples:
        whole: Examples = {}
        parts, start = map(self._read, range(len(self.shards.records))), 0
        for part in self._decoded(parts) if self._holds_decoded else parts:
            for name, values in part.items():
                if name not in whole:
                    whole[name] = np.empty((self.examples, *values.shape[1:]), values.dtype)
                whole[name][start : start + len(values)] = values
            start += count(part)
        return whole

    def _part(self, shard: int) -> Examples:
        if self.streams:
            return self._read(shard)
        return select(self._resident, slice(*self._starts[shard : shard + 2]))

    def in_order(self, batch_size: int, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Yield the examples [start, stop), by default all, without augmentation."""
        stop = self.examples if stop is None else stop
        pieces: Iterator[Examples] = (
            select(self._part(shard), slice(max(0, start - first), stop - first))
            for shard, first in enumerate(self._starts[:-1])
            if first < stop and start < self._starts[shard + 1]
        )
        # Files are decoded in small blocks, as a few large batches would leave the processes idle.
        if self.streams or not self._holds_decoded:
            pieces = self._decoded(pieces)
        blocks = ((block, None) for block in rebatch(pieces, batch_size))
        return starmap(self.preprocess.on_device, self.preprocess.on_host(blocks))

    def only(self, chosen: NDArray[np.bool_]) -> "Loader":
        """A loader of the examples that the mask marks. They are copied to a temporary folder."""
        folder = tempfile.mkdtemp(prefix="swag-dist-sample-")
        duplicates = copy_rows({"sample": self.shards.only(chosen)}, Location(folder))
        loader = Loader(duplicates["sample"], self.preprocess, memory_bytes=0)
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
        parts = (
            select(self._part(shard), generator.choice(sizes[shard], n, replace=False))
            for shard, n in zip(shards, shares, strict=True)
            if n
        )
        return select(join(list(self._decoded(parts))), generator.permutation(size))

    def epoch(
        self, key: int, batch_size: int, replica: int, replicas: int, first_step: int = 0
    ) -> Iterator[Batch]:
        """Yield this replica's part of each shuffled global batch, from `first_step` on.

        Every replica takes `examples // batch_size` steps, and without weights no example comes twice.
        """
        low, high = share(0, batch_size, replica, replicas)
        skip = first_step % self._block_steps(high - low)
        blocks = self.blocks(key, batch_size, low, high, first_step - skip)
        return islice(self.batches(blocks, high - low), skip, None)

    def _block_steps(self, size: int) -> int:
        """Small batches are prepared a block at a time, because calls cost more than the work.

        A resumed epoch has the same blocks, so that even the rounding is the same.
        """
        spec, is_on_cpu = self.preprocess.spec, self.preprocess.device.type == "cpu"
        values = _CPU_BLOCK_VALUES if is_on_cpu else _GPU_BLOCK_VALUES
        return max(1, values // (size * max(spec.example_bytes, math.prod(spec.input_shape))))

    def batches(self, blocks: Iterable[Raw], size: int) -> Iterator[Batch]:
        for batch in starmap(self.preprocess.on_device, blocks):
            for parts in zip(*(tensor.split(size) for tensor in batch.values()), strict=True):
                yield dict(zip(batch, parts, strict=True))

    def blocks(
        self, key: int, batch_size: int, low: int, high: int, first_step: int
    ) -> Iterator[Raw]:
        """The rows [low, high) of each global batch, decoded but not yet on the device."""
        size, block = high - low, self._block_steps(high - low)
        steps = range(first_step, self.examples // batch_size)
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

        def uniforms_in(span: tuple[int, int]) -> NDArray[Any] | None:
            if not self.preprocess.augments:
                return None
            return np.concatenate([uniforms_of(step) for step in range(*span)])

        return self.preprocess.on_host(zip(raw, map(uniforms_in, blocks), strict=True))

    def _stream(self, key: int, steps: range, low: int, high: int) -> Iterator[Examples]:
        """Lay the shuffled shards end to end, and shuffle this replica's stretch window by window.

        So a replica reads only its own 1/R of the shards.
        """
        start, stop = low * steps.stop, high * steps.stop
        times = None  # that each row comes in this epoch, if not once
        if self._weights is not None:
            drawn = _drawn(_generator(key, "order"), self._weights)
            times = np.bincount(drawn, minlength=self.examples)

        def rows_of(shard: int) -> NDArray[np.intp]:
            rows = np.arange(self._starts[shard + 1] - self._starts[shard])
            if times is not None:
                rows = rows.repeat(times[self._starts[shard] : self._starts[shard + 1]])
            return _generator(key, "rows", shard).permutation(rows)

        sizes = (
            np.diff(self._starts) if times is None else np.add.reduceat(times, self._starts[:-1])
        )
        largest = int(max(self._window, *np.diff(self._starts)))  # of a heavy shard's pieces
        windows: list[list[tuple[int, int, int]]] = []  # of (shard, first row, end row)
        at, filled = 0, self._window
        for shard in _generator(key, "shards").permutation(len(sizes)).tolist():
            size = int(sizes[shard])
            for first, end in chunks(max(0, start - at), min(size, stop - at), largest):
                if filled + end - first > self._window:
                    windows.append([])
                    filled = 0
                windows[-1].append((shard, first, end))
                filled += end - first
            at += size

        def load(window: list[tuple[int, int, int]]) -> Examples:
            whole = join(
                [
                    select(self._read(shard), rows_of(shard)[first:end])
                    for shard, first, end in window
                ]
            )
            return select(whole, _generator(key, "window", *window[0]).permutation(count(whole)))

        done = steps.start * (high - low)
        while windows and done >= (size := sum(end - first for _, first, end in windows[0])):
            done, windows = done - size, windows[1:]
        for examples in ahead(load, windows):
            yield select(examples, slice(done, None))
            done = 0
