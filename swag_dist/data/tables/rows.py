"""A block of a table's rows, whatever file or DataFrame it came from."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from swag_dist.errors import UsageError, listing, suggest

# A column: stripped text in a list or an Arrow array, or numbers in a NumPy array with NaN for gaps.
# That array holds Python's own numbers where a float would lose digits.
Cells = Any


@lru_cache(maxsize=4096)  # a request of one row would spend much of its time here
def fold(text: str) -> str:
    """Names and categories are the same whatever their case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class TableRows:
    """Columns by folded name. `positions` are the rows' numbers, for messages."""

    origin: str  # such as "data.csv, line"
    positions: Any
    columns: dict[str, Cells]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, name: str) -> Cells:
        return self.columns[fold(name)]

    def where(self, row: int) -> str:
        return f"{self.origin} {self.positions[row]}"

    def select(self, chosen: NDArray[np.bool_]) -> "TableRows":
        """The rows of a file's block that the mask marks."""
        if chosen.all():
            return self
        columns = {
            key: cells[chosen] if isinstance(cells, np.ndarray) else cells.filter(chosen)
            for key, cells in self.columns.items()
        }
        return TableRows(self.origin, np.asarray(self.positions)[chosen], columns)

    @classmethod
    def join(cls, blocks: Sequence["TableRows"]) -> "TableRows":
        def joined(parts: list[Cells]) -> Cells:
            return (np.concatenate if isinstance(parts[0], np.ndarray) else pa.concat_arrays)(parts)

        columns = {key: joined([b.columns[key] for b in blocks]) for key in blocks[0].columns}
        return cls(blocks[0].origin, np.concatenate([b.positions for b in blocks]), columns)


def name_columns(header: Sequence[str], wanted: Collection[str], origin: object) -> dict[str, str]:
    """Map folded names to those in the header, which must have the wanted ones."""
    names: dict[str, str] = {}
    for name in filter(None, header):
        if fold(name) in names:
            raise UsageError(f"{origin} has two columns named {name!r}.")
        names[fold(name)] = name
    if missing := [name for name in wanted if fold(name) not in names]:
        raise UsageError(
            f"{origin} has no column {listing(map(repr, missing))}.{suggest(missing[0], names.values())} "
            f"Its header has: {listing(names.values(), 20)}."
        )
    return names
