"""Reads a table once, and keeps its targets and a bounded sample of its rows."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.tables.joining import JoinedTables
from swag_dist.automl.tables.targets import labelled_as_total
from swag_dist.errors import UsageError

_SAMPLE_CELLS, _LEAST_SAMPLE = 1_000_000, 10_000


class SampledTable:
    """A table that has been read once, with its targets and a sample of its rows.

    Rows can be left out, and are then in none of its parts.

    Attributes:
        sample: random rows, or all of them if the table is small.
        targets: the target columns of all rows.
        labelled_as_total: which of those have a cell such as `Total`.
    """

    def __init__(
        self, table: JoinedTables, targets: Collection[str], generator: np.random.Generator
    ) -> None:
        self.table = table
        limit, share = max(_LEAST_SAMPLE, _SAMPLE_CELLS // len(table.names)), 1.0
        sampled: list[TableRows] = []
        masks: list[NDArray[np.bool_]] = []
        wholes, labels = [], []
        for block in table.blocks():
            wholes.append(
                TableRows(block.origin, block.positions, {k: block.columns[k] for k in targets})
            )
            labels.append(labelled_as_total(block))
            masks.append(generator.random(len(block)) < share)
            sampled.append(block.select(masks[-1]))
            if sum(map(len, sampled)) > 2 * limit:
                share /= 2
                for index, mask in enumerate(masks):
                    mask[mask.copy()] = stays = generator.random(len(sampled[index])) < 0.5
                    sampled[index] = sampled[index].select(stays)
        if not wholes:
            raise UsageError(f"{table.path} has a header, but no rows.")
        self.sample, self.targets = TableRows.join(sampled), TableRows.join(wholes)
        self.labelled_as_total, self._is_sampled = np.concatenate(labels), np.concatenate(masks)
        self._is_used = np.ones(len(self.targets), bool)  # of the file's rows

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def rows(self) -> NDArray[np.intp]:
        """The positions of the rows in use, among all rows of the files."""
        return np.flatnonzero(self._is_used)

    @property
    def were_chosen(self) -> NDArray[np.bool_]:
        """Which of the rows come from a file that `select` wrote."""
        return np.repeat(self.table.are_chosen, [rows for _, rows in self.table.files])[
            self._is_used
        ]

    @property
    def is_whole(self) -> bool:
        return len(self.sample) == len(self)

    def sampled(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of one value for each row, those of the sample."""
        return np.asarray(values[self._is_sampled])

    def sample_of(self, chosen: NDArray[np.bool_]) -> TableRows:
        """The sampled rows among those that the mask marks."""
        return self.sample.select(chosen[self._is_sampled])

    def keep(self, chosen: NDArray[np.bool_]) -> None:
        self.sample, self.targets = self.sample_of(chosen), self.targets.select(chosen)
        self.labelled_as_total, self._is_sampled = (
            self.labelled_as_total[chosen],
            self._is_sampled[chosen],
        )
        self._is_used[self._is_used.copy()] = chosen

    def blocks(self, chosen: NDArray[np.bool_] | None = None) -> Iterator[TableRows]:
        """All rows in use, or those of them that the mask marks. A large table is read again."""
        if self.is_whole:
            yield self.sample if chosen is None else self.sample.select(chosen)
            return
        used, done = self._is_used.copy(), 0
        if chosen is not None:
            used[self._is_used] = chosen
        for whole in self.table.blocks():
            if len(block := whole.select(used[done : (done := done + len(whole))])):
                yield block
