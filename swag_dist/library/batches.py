"""Reads a user's loaders once, as batches of named tensors that are the same on every rank."""

import hashlib
import inspect
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils import data

from swag_dist.core.distributed.mesh import Axis
from swag_dist.errors import UsageError, listing
from swag_dist.training.data.batch import Batch, batch_length, chosen_rows, select_rows
from swag_dist.training.data.datasets.layout import TARGET_KEYS, is_array
from swag_dist.user_code import wrap_user_errors

_LEAST_OVERLAP = 0.5  # of a rank's examples that the first rank has too, from which it is refused


def check_reusable(name: str, batches: object) -> None:
    """Raise for an iterator, which could be read only once."""
    # Ray Train's DataLoader is its own iterator, but starts again each time.
    if isinstance(batches, Iterator) and not isinstance(batches, torch.utils.data.DataLoader):
        raise UsageError(
            f"`{name}` is an iterator, which can be used only once, and may be partly used already. "
            "Pass the DataLoader itself, or a list of batches."
        )
    is_one_batch = isinstance(batches, Tensor | np.ndarray | Mapping | str)
    if (
        is_one_batch
        or isinstance(batches, torch.utils.data.TensorDataset)
        or not isinstance(batches, Iterable)
    ):
        raise UsageError(
            f"`{name}` should be a DataLoader or a list of batches, not {type(batches).__name__}."
        )


class BatchReader:
    """Names a batch's inputs as the model's `forward` does. A single one is called `x`."""

    def __init__(self, model: nn.Module, prepare: Callable[[Any], Any] | None = None) -> None:
        self._prepare = prepare
        self._arguments = inspect.signature(model.forward).parameters

    def __call__(self, name: str, given: Any, *, labelled: bool = True) -> Batch:
        """`name` is the argument that it came from. Without `labelled`, any target is left out."""
        given = self._prepare(given) if self._prepare else given
        if isinstance(given, Mapping):
            target = next((key for key in TARGET_KEYS if key in given), None)
            y = given[target] if target else None
            inputs: Any = {key: value for key, value in given.items() if key not in TARGET_KEYS}
        elif isinstance(given, tuple | list) and len(given) > 1:
            *inputs, y = given
            inputs = inputs[0] if len(inputs) == 1 else inputs
        else:
            inputs, y = given, None
        if labelled and not is_array(y):
            raise UsageError(
                f"A batch of `{name}` has no tensor of targets. It should be (x, y), or a dict with "
                f"one of the keys {listing(TARGET_KEYS)}."
            )
        arrays = self._inputs(name, inputs) | ({"y": y} if labelled else {})
        batch = {key: torch.as_tensor(array).detach().cpu() for key, array in arrays.items()}
        lengths = {len(tensor) if tensor.ndim else None for tensor in batch.values()}
        if len(lengths) > 1 or None in lengths:
            shapes = listing(f"{key} {tuple(tensor.shape)}" for key, tensor in batch.items())
            raise UsageError(
                f"A batch of `{name}` should have its examples along the first dimension of each "
                f"tensor, but has {shapes}. Is it a Dataset, and not its DataLoader?"
            )
        return batch

    def _inputs(self, name: str, inputs: Any) -> dict[str, Any]:
        if isinstance(inputs, tuple | list):
            names = [
                key
                for key, argument in self._arguments.items()
                if argument.kind is argument.POSITIONAL_OR_KEYWORD
            ]
            if len(inputs) > max(1, len(names)) or "y" in names[1 : len(inputs)]:
                raise UsageError(
                    f"A batch of `{name}` has {len(inputs)} items before its last, the target, but the "
                    f"model's forward takes {listing(self._arguments)}. Each needs an argument of its own, "
                    "not named y. Leave out weights, ids and the like."
                )
            inputs = inputs[0] if len(inputs) == 1 else dict(zip(names, inputs, strict=False))
        if is_array(inputs):
            return {"x": inputs}
        arrays = (
            {key: value for key, value in inputs.items() if is_array(value)}
            if isinstance(inputs, Mapping)
            else {}
        )
        takes_any = any(
            argument.kind is argument.VAR_KEYWORD for argument in self._arguments.values()
        )
        if taken := {
            key: array for key, array in arrays.items() if takes_any or key in self._arguments
        }:
            return taken
        if len(arrays) == 1:
            return {"x": next(iter(arrays.values()))}
        raise UsageError(
            f"A batch of `{name}` has the input tensors {listing(arrays) or 'none'}, but the model's "
            f"forward takes {listing(self._arguments)}."
        )


class StoredBatches:
    """Batches in a temporary file, each with the shapes that it came in. It is a `Split`."""

    def __init__(self, place: Callable[[Batch], Batch]) -> None:
        self._file, self._place = tempfile.TemporaryFile(), place  # noqa: SIM115  (`close` does)
        self._entries: list[tuple[int, int, int]] = []  # each batch's offset, bytes and examples
        self.examples = 0
        self.hashes: list[bytes] = []  # of each example
        self.metadata: dict[str, Any] = {}

    @property
    def identity(self) -> list[Any]:
        return [[(zlib.crc32(b"".join(self.hashes)), None)], None]  # as that of a single shard

    def close(self) -> None:
        self._file.close()

    def append(self, batch: Batch) -> None:
        batch = {
            name: batch[name].clone(memory_format=torch.contiguous_format) for name in sorted(batch)
        }
        if not (size := batch_length(batch)):
            return
        content = safetensors.torch.save(batch)
        self._entries.append((self._file.seek(0, 2), self._file.write(content), size))
        self.examples += size
        rows = torch.cat(
            [tensor.view(-1).view(torch.uint8).view(size, -1) for tensor in batch.values()], 1
        )
        self.hashes += [hashlib.blake2b(row, digest_size=8).digest() for row in rows.numpy()]

    @property
    def sizes(self) -> list[int]:
        return [size for _, _, size in self._entries]

    def stored(self, index: int) -> Batch:
        offset, length, _ = self._entries[index]
        self._file.seek(offset)
        return safetensors.torch.load(self._file.read(length))

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        first = 0
        for index, size in enumerate(self.sizes):
            if first < stop and start < first + size:
                yield self._place(
                    select_rows(self.stored(index), slice(max(0, start - first), stop - first))
                )
            first += size

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        return lambda: chosen_rows(self.batches(0, self.examples), chosen)


def _sampling(batches: Any) -> tuple[Any, Any]:
    """The DataLoader and its BatchSampler, inside what Ray Train and accelerate wrap them in."""
    loader = getattr(batches, "_dataloader", getattr(batches, "base_dataloader", batches))
    batching = getattr(loader, "batch_sampler", None)
    return loader, getattr(batching, "batch_sampler", batching)


def _reordered(batches: Any, order: Callable[[int], Sequence[int]]) -> Iterable[Any] | None:
    """A plain DataLoader over all of its rows, in this order. None for any other loader."""
    loader, batching = _sampling(batches)
    if type(loader) is not data.DataLoader or type(batching) is not data.BatchSampler:
        return None
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    sampler: Any = batching.sampler
    source: Any = getattr(sampler, "dataset", getattr(sampler, "data_source", None))
    kinds = (data.DistributedSampler, data.SequentialSampler, data.RandomSampler)
    is_whole = isinstance(sampler, kinds) and not getattr(sampler, "_num_samples", None)
    rows: Any = sampler.indices if isinstance(sampler, data.SubsetRandomSampler) else None
    if is_whole and source is loader.dataset:
        rows = range(len(cast(Sized, source)))
    if rows is None:
        return None
    return data.DataLoader(
        loader.dataset,
        batching.batch_size,
        sampler=[int(rows[index]) for index in order(len(rows))],
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _distributed_sampler(batches: Any) -> Any:
    sampler = getattr(_sampling(batches)[1], "sampler", None)
    return sampler if isinstance(sampler, data.DistributedSampler) else None


class Loaders:
    """Reads a user's loaders into splits that can be scored.

    Call every method on every rank. `place` moves a batch to the model.
    """

    def __init__(self, reader: BatchReader, place: Callable[[Batch], Batch], world: Axis) -> None:
        self._reader, self._place, self._world = reader, place, world
        self._opened: list[StoredBatches] = []

    def close(self) -> None:
        for batches in self._opened:
            batches.close()

    def _new(self) -> StoredBatches:
        self._opened.append(StoredBatches(self._place))
        return self._opened[-1]

    def _read(
        self, name: str, batches: Iterable[Any], most: float, *, labelled: bool
    ) -> StoredBatches:
        stored = self._new()

        def read() -> None:
            with wrap_user_errors(f"Reading `{name}`"), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)  # for any shuffling and augmentation
                for given in batches:
                    batch = self._reader(name, given, labelled=labelled)
                    stored.append(
                        select_rows(
                            batch, slice(int(min(batch_length(batch), most - stored.examples)))
                        )
                    )
                    if stored.examples >= most:
                        break

        self._world.each(read)
        return stored

    def _shared(
        self, name: str, local_batches: StoredBatches, sources: Iterable[int]
    ) -> StoredBatches:
        """The batches of these ranks, one rank after another."""
        world, joined = self._world, local_batches
        if world.size > 1:
            joined, counts = self._new(), world.all_gather_object(len(local_batches.sizes))
            for source in sources:
                for index in range(counts[source]):
                    batch = local_batches.stored(index) if world.rank == source else {}
                    joined.append(world.broadcast_tensors(batch, source))
        if not joined.examples:
            raise UsageError(f"`{name}` has no batches.")
        return joined

    def split(self, name: str, batches: Iterable[Any]) -> StoredBatches:
        """Read a loader so that each example comes once, whether the ranks were given all of them or a part each."""
        whole, sampler, most = _reordered(batches, range), _distributed_sampler(batches), np.inf
        if whole is not None and sampler is not None:
            stored = self._read(name, () if self._world.rank else whole, most, labelled=True)
            return self._shared(name, stored, [0])
        if sampler is not None:  # it pads the last ranks' parts with repeats
            most = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        stored = self._read(name, batches if whole is None else whole, most, labelled=True)
        if not self._are_parts(name, stored):
            return self._shared(name, stored, [0])
        return self._shared(name, self._without_padding(stored), range(self._world.size))

    def _without_padding(self, stored: StoredBatches) -> StoredBatches:
        """Parts that were padded to one length end in a repeat of an earlier rank's first example."""
        sizes, firsts = zip(
            *self._world.all_gather_object((stored.examples, b"".join(stored.hashes[:1]).hex())),
            strict=True,
        )
        if len(set(sizes)) > 1 or stored.hashes[-1].hex() not in firsts[: self._world.rank]:
            return stored
        trimmed, last = self._new(), len(stored.sizes) - 1
        for index in range(last + 1):
            trimmed.append(select_rows(stored.stored(index), slice(-1 if index == last else None)))
        return trimmed

    def _are_parts(self, name: str, stored: StoredBatches) -> bool:
        """Whether the ranks have different examples. They may also all have the same."""
        if self._world.size == 1:
            return False
        hashes = torch.from_numpy(np.frombuffer(b"".join(stored.hashes), np.int64).copy())
        first = Counter(self._world.broadcast_tensors({"all": hashes}, 0)["all"].tolist())
        ours = Counter(hashes.tolist())
        if all(self._world.all_gather_object(ours == first)):
            return False
        # Among few different examples, as a table of categories has, parts overlap by chance.
        once = [key for key, count in ours.items() if count == 1]
        overlap = sum(key in first for key in once) / max(1, stored.examples)
        if max(self._world.all_gather_object(overlap)[1:]) > _LEAST_OVERLAP:
            raise UsageError(
                f"The ranks' `{name}` have many examples in common, but not all, so some would count "
                "twice. Give every rank all examples, or a part of its own."
            )
        return True

    def sample(self, name: str, batches: Iterable[Any], examples: int, seed: int) -> list[Batch]:
        """At most so many training inputs, chosen at random where the loader allows it."""

        def order(count: int) -> list[int]:
            rows: list[int] = np.random.default_rng(seed).permutation(count)[:examples].tolist()
            return rows

        if isinstance(batches, Sequence):
            batches = [batches[index] for index in order(len(batches))]
        plain = _reordered(batches, order)
        stored = self._read(name, batches if plain is None else plain, examples, labelled=False)
        shared = self._shared(name, stored, [0])
        return list(shared.batches(0, shared.examples))
