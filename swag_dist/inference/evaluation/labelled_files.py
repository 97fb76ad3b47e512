"""New labelled data as splits that can be read again and again, however large it is."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.errors import UsageError
from swag_dist.gc_pause import gc_paused
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.keys import derive_seed
from swag_dist.training.data.batch import Batch, chosen_rows
from swag_dist.training.data.datasets.checks import check_targets
from swag_dist.training.data.datasets.kind import TorchData
from swag_dist.training.data.datasets.reading import BatchMaker, DatasetSplit
from swag_dist.training.data.datasets.source import dataset_named
from swag_dist.training.data.datasets.survey import survey
from swag_dist.training.data.duplicates import are_among
from swag_dist.training.data.examples import (
    GROUP,
    KEY,
    ROW,
    Examples,
    Keys,
    count,
    distinct,
    rebatch,
    select,
)
from swag_dist.training.data.inputs import read_inputs, refuse_overflowing_inputs
from swag_dist.training.data.options import InputOptions
from swag_dist.training.data.splitting import NO_GROUP

_FILE_BYTES = 32 << 20


class TemporarySplit:
    """Decoded examples in temporary files."""

    def __init__(self, folder: Path, run: StoredModel, batch_size: int) -> None:
        folder.mkdir()
        self._folder, self._run, self._batch_size = folder, run, batch_size
        self._spans: list[tuple[int, int]] = []
        self._checksums = dict.fromkeys([*run.task.spec.inputs, "y"], 0)
        self._groups: list[Keys] = []
        self.examples = 0

    def append(self, block: Examples) -> None:
        self._groups.append(block[GROUP])
        block = block | self._run.taken(block, list(self._run.spec.inputs))
        inputs = {name: block[name] for name in self._run.task.spec.inputs}
        refuse_overflowing_inputs(block, [self._run.preprocess(inputs)], self._run.task.spec)
        arrays = [np.ascontiguousarray(block[name]) for name in self._checksums]
        np.savez(self._folder / f"{self.examples}.npz", *arrays)
        for name, values in zip(self._checksums, arrays, strict=True):
            self._checksums[name] = zlib.crc32(values.tobytes(), self._checksums[name])
        self._spans.append((self.examples, self.examples + count(block)))
        self.examples += count(block)

    @property
    def metadata(self) -> dict[str, NDArray[Any]]:
        keys = np.concatenate(self._groups)
        return {"groups": keys} if len(distinct(keys)) < len(keys) else {}

    @property
    def identity(self) -> list[Any]:
        return [self._checksums]

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        return map(self._run.batch, rebatch(self._parts(start, stop), self._batch_size))

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        return lambda: chosen_rows(self.batches(0, self.examples), chosen)

    def _parts(self, start: int, stop: int) -> Iterator[Examples]:
        for first, end in self._spans:
            if first < stop and start < end:
                with gc_paused(), np.load(self._folder / f"{first}.npz") as file:
                    block = {name: file[f"arr_{i}"] for i, name in enumerate(self._checksums)}
                yield select(block, slice(max(0, start - first), stop - first))


class _Halves:
    """Assigns groups evenly and at random to so many sides, as they come."""

    def __init__(self, sides: int, seed: int) -> None:
        self._sides, self._generator = sides, np.random.default_rng(derive_seed(seed, "halves"))
        self._assigned: dict[int, int] = {}

    def of(self, groups: Keys) -> NDArray[np.intp]:
        if self._sides == 1:
            return np.zeros(len(groups), np.intp)
        new = [key for key in dict.fromkeys(groups.tolist()) if key not in self._assigned]
        sides = self._generator.permutation(len(new)) % self._sides
        self._assigned.update(zip(new, sides.tolist(), strict=True))
        return np.array([self._assigned[key] for key in groups.tolist()], np.intp)


def read_labelled(
    run: StoredModel,
    source: str,
    options: InputOptions,
    folder: Path,
    *,
    batch_size: int,
    halving_seed: int | None,
    seen: Keys | None,
) -> tuple[dict[str, TemporarySplit], int]:
    """Read `source` once, as `test`. With a seed, a random half of it becomes `validation`.

    Duplicates of the examples that the run has `seen` are left out. Their number is returned too.
    """
    names = ["test"] if halving_seed is None else ["validation", "test"]
    splits = {name: TemporarySplit(folder / name, run, batch_size) for name in names}
    halves, done = _Halves(len(names), halving_seed or 0), 0
    size = 2 * max(1, _FILE_BYTES // run.spec.example_bytes // 2)
    for block in read_inputs(source, run.spec, options, size):
        done += count(block)
        keys = block[KEY] if KEY in block else run.spec.example_keys(block)
        if run.spec.repeats_by_chance:
            keys = block[ROW].astype(np.uint64)
        ids = block.get(GROUP, keys)
        block[GROUP] = np.where(ids == NO_GROUP, keys, ids)
        if seen is not None and not run.spec.repeats_by_chance:
            known = are_among(keys, seen) if KEY in block else run.spec.were_seen(block, seen)
            block = select(block, ~known)
        sides = halves.of(block[GROUP])
        for side, split in enumerate(splits.values()):
            if (sides == side).any():
                split.append(select(block, sides == side))
    left_out = done - sum(split.examples for split in splits.values())
    if left_out and left_out == done:
        raise UsageError(
            f"Every example of {source} has trained this run, so its scores would be too good. To see "
            "them all the same, set data.keep_apart=false."
        )
    if not splits["test"].examples:
        raise UsageError(f"{source} holds too few examples.")
    return splits, left_out


def random_halves(examples: int, seed: int) -> dict[str, NDArray[Any]]:
    """Divide the rows of unrelated examples into `validation` and `test`, each in a random order."""
    order = np.random.default_rng(derive_seed(seed, "halves")).permutation(examples)
    return {"validation": order[1::2], "test": order[::2]}


def labelled_dataset(
    run: StoredModel,
    source: str,
    options: InputOptions,
    *,
    batch_size: int,
    halving_seed: int | None,
) -> dict[str, DatasetSplit]:
    """Open the Dataset that a `module:function` gives, as `test`. With a seed, a random half becomes `validation`."""
    if not isinstance(run.spec, TorchData):
        raise UsageError(
            f"This run wasn't trained on a torch Dataset, so it takes {run.spec.title}."
        )
    _ = run.model  # built before the working directory's modules can replace the run's own
    dataset = dataset_named(source, options.split, options.run_data)
    check_targets(dataset, run.spec, run.collate)
    maker, rows = (
        BatchMaker(dataset, run.spec, run.collate, run.preprocess.device),
        np.arange(len(dataset)),
    )
    halves = {"test": rows}
    if halving_seed is not None:
        if len(rows) < 2:
            raise UsageError(f"{source} holds too few examples.")
        halves = {
            name: np.sort(half) for name, half in random_halves(len(rows), halving_seed).items()
        }
    fingerprint = survey(dataset).fingerprint
    return {
        name: DatasetSplit(maker, half, batch_size, fingerprint) for name, half in halves.items()
    }
