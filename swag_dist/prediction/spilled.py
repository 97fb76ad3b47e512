"""New labelled data as splits that can be read again and again, however large it is."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from swag_dist.data.batch import Batch, chosen_rows
from swag_dist.data.index import Examples, count, rebatch, select
from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed, tag
from swag_dist.prediction.checks import refuse_overflowing_inputs
from swag_dist.prediction.inputs import read_inputs
from swag_dist.prediction.opened import OpenedRun
from swag_dist.prediction.options import ROW, InputOptions

_FILE_BYTES = 32 << 20


class SpilledSplit:
    """Decoded examples in temporary files."""

    def __init__(self, folder: Path, run: OpenedRun, batch_size: int) -> None:
        folder.mkdir()
        self._folder, self._run, self._batch_size = folder, run, batch_size
        self._spans: list[tuple[int, int]] = []
        self._checksums = dict.fromkeys([*run.spec.inputs, "y"], 0)
        self.examples = 0

    def append(self, block: Examples) -> None:
        arrays = [np.ascontiguousarray(block[name]) for name in self._checksums]
        np.savez(self._folder / f"{self.examples}.npz", *arrays)
        for name, values in zip(self._checksums, arrays, strict=True):
            self._checksums[name] = zlib.crc32(values.tobytes(), self._checksums[name])
        self._spans.append((self.examples, self.examples + count(block)))
        self.examples += count(block)

    @property
    def tag(self) -> str:
        """The same for the same examples in the same order."""
        return tag(self._checksums, self._run.spec.classes)

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        return map(self._run.preprocess, rebatch(self._parts(start, stop), self._batch_size))

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        return lambda: chosen_rows(self.batches(0, self.examples), chosen)

    def _parts(self, start: int, stop: int) -> Iterator[Examples]:
        for first, end in self._spans:
            if first < stop and start < end:
                with np.load(self._folder / f"{first}.npz") as file:
                    block = {name: file[f"arr_{i}"] for i, name in enumerate(self._checksums)}
                yield select(block, slice(max(0, start - first), stop - first))


def spill(
    run: OpenedRun,
    source: str,
    options: InputOptions,
    folder: Path,
    *,
    batch_size: int,
    halving_seed: int | None,
) -> dict[str, SpilledSplit]:
    """Read `source` once, as `test`. With a seed, a random half of it becomes `validation`."""
    names = ["test"] if halving_seed is None else ["validation", "test"]
    splits = {name: SpilledSplit(folder / name, run, batch_size) for name in names}
    generator, done = np.random.default_rng(derive_seed(halving_seed or 0, "halves")), 0
    size = 2 * max(1, _FILE_BYTES // run.spec.example_bytes // 2)
    for block in rebatch(read_inputs(source, run.spec, options), size):
        block[ROW] = np.arange(done + 1, (done := done + count(block)) + 1)
        inputs = {name: block[name] for name in run.spec.inputs}
        refuse_overflowing_inputs(block, [run.preprocess(inputs)], run.spec)
        sides = generator.permutation(count(block)) % len(names)
        for side, split in enumerate(splits.values()):
            if (sides == side).any():
                split.append(select(block, sides == side))
    if not splits["test"].examples:
        raise UsageError(f"{source} holds {'too few' if done else 'no'} examples.")
    return splits
