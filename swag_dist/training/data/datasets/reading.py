"""Batches of a user's Dataset: read and collated in loader processes, and moved to the device."""

import copy
import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from swag_dist.core.posterior.vector import chunks, share
from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed, tag
from swag_dist.training.data.batch import Batch, Collated, in_float32, to_device
from swag_dist.training.data.datasets.kind import Collate, TorchData
from swag_dist.training.data.prefetch import in_processes
from swag_dist.training.data.seeded import SeededDataset

Entries = dict[str, Any]


def moved(entries: Entries, device: torch.device) -> Entries:
    """Move the tensors in nested entries, and any objects that have a `.to()`, to a device."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return to_device(value, device)
        result = value.to(device) if hasattr(value, "to") else None
        return value if result is None else result  # some move in place

    if device.type == "cpu":
        return entries
    result: Entries = tree_map(move, entries, is_leaf=lambda value: hasattr(value, "to"))
    return result


def check_picklable(value: Any, what: str) -> None:
    """Raise if a value can't travel to or from a loader process."""
    try:
        pickle.dumps(value)
    except Exception as error:  # pickle lets through whatever an object raises
        raise UsageError(
            f"{what} can't be pickled, which loader processes need: {error}. Mend that, or set data.loader_threads=0."
        ) from None


@dataclass(frozen=True)
class BatchMaker:
    """Makes a Dataset's batches.

    Attributes:
        seed: decides the augmentation, together with each example's row.
        training: whether the batches are trained on. Only then do they have what the loss alone needs.
        passes: into how many parts gradient accumulation will cut each batch.
        any_size: whether masks may differ in size from those that are scored, as training crops do.
        ignores_targets: for out-of-domain examples, whose classes aren't the model's.
    """

    dataset: SeededDataset
    spec: TorchData
    collate: Collate
    device: torch.device
    seed: int = 0
    training: bool = False
    passes: int = 1
    any_size: bool = False
    ignores_targets: bool = False

    def _entries(self, examples: Sequence[Any], first_row: int) -> Entries:
        spec = self.spec
        batch = self.collate(
            examples, derive_seed(self.seed, "collate", first_row), training=self.training
        )
        if self.ignores_targets:
            return {"y": torch.zeros(len(examples))} | spec.entries(
                batch, len(examples), labelled=False
            )
        if not self.training:
            return spec.entries(batch, len(examples), any_size=self.any_size)
        y = spec.layout.targets(batch)
        entries = in_float32(spec.layout.model_inputs(batch))
        if not spec.has_own_loss or spec.vocabulary:
            y = spec.scored_targets(y, training=True)
        return entries | {"y": y} | (spec.layout.others(batch) if spec.has_own_loss else {})

    def _is_collated(self) -> bool:
        return self.spec.is_ragged or (self.training and self.spec.has_own_loss)

    def on_host(self, rows: Sequence[int]) -> tuple[Sequence[int], Entries, dict[Any, Entries]]:
        """Read a batch, and the parts that accumulation will ask of it. It may run in a loader process."""
        examples, parts = self.dataset.fetch(rows, self.seed), {}
        passes = min(self.passes, len(rows))
        for index in range(passes) if passes > 1 and self._is_collated() else ():
            start, stop = share(0, len(rows), index, passes)
            parts[tuple(range(start, stop))] = self._entries(
                copy.deepcopy(examples[start:stop]), rows[start]
            )
        return rows, self._entries(examples, rows[0]), parts

    def _on_device(
        self, rows: Sequence[int], entries: Entries, parts: Mapping[Any, Entries]
    ) -> Batch:
        if not self._is_collated():
            return moved(entries, self.device)
        batch = Collated(moved(entries, self.device), len(rows), partial(self._some_of, rows))
        for positions, part in parts.items():
            batch.parts[positions] = Collated(moved(part, self.device), len(positions))
        return batch

    def _some_of(self, rows: Sequence[int], positions: Sequence[int]) -> Batch:
        return self._on_device(
            *replace(self, passes=1).on_host([rows[index] for index in positions])
        )

    def batches(self, each_batch: Iterable[Sequence[int]], processes: int) -> Iterator[Batch]:
        """Yield the batches of these rows, in order. They don't depend on the number of processes."""
        if processes and multiprocessing.get_start_method() != "fork":
            check_picklable(self.dataset, self.dataset.name)
            check_picklable(self.collate, "The collate function")
        made = in_processes(self.on_host, each_batch, processes, pinned=self.device.type == "cuda")
        return (self._on_device(*batch) for batch in made)


@dataclass(frozen=True)
class DatasetSplit:
    """Some examples of a Dataset in a fixed order. It is a `Split`.

    `processes_for` says how many loader processes are worth starting for so many examples.
    """

    maker: BatchMaker
    rows: NDArray[Any]
    batch_size: int
    fingerprint: str
    processes_for: Callable[[int], int] = lambda examples: 0
    metadata: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def examples(self) -> int:
        return len(self.rows)

    @property
    def identity(self) -> list[Any]:
        return [self.fingerprint, tag(self.rows.tolist())]

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        stop = min(stop, self.examples)
        each_batch = (
            self.rows[slice(*span)].tolist() for span in chunks(start, stop, self.batch_size)
        )
        return self.maker.batches(each_batch, self.processes_for(stop - start))

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        some = replace(self, rows=self.rows[chosen.numpy()], metadata={})
        return partial(some.batches, 0, some.examples)
