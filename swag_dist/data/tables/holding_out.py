"""Which split each row of a table goes to: as an index into `SPLITS`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.packing import SPLITS
from swag_dist.errors import UsageError

_NUMBER_STRATA = 10

Owners = NDArray[np.int8]


def _evenly(total: int, count: int, generator: np.random.Generator) -> NDArray[Any]:
    return ((np.arange(count) + generator.random()) * total / max(1, count)).astype(int)


def stratified(
    targets: NDArray[Any], sizes: Mapping[str, int], generator: np.random.Generator
) -> Owners:
    """Each class, or each tenth of a float target's range of ranks, is shared out in proportion."""
    if targets.dtype.kind == "f":
        edges = np.quantile(targets, np.arange(1, _NUMBER_STRATA) / _NUMBER_STRATA)
        targets = edges.searchsorted(targets)
    shuffled = generator.permutation(len(targets))
    order = shuffled[np.argsort(targets[shuffled], kind="stable")]
    held_out = order[_evenly(len(order), sum(sizes.values()), generator)]
    owners = np.zeros(len(targets), np.int8)
    owners[held_out] = SPLITS.index("validation")
    owners[held_out[_evenly(len(held_out), sizes.get("test", 0), generator)]] = SPLITS.index("test")
    return owners


def last_first(keys: NDArray[Any], sizes: Mapping[str, int], name: str) -> Owners:
    """The highest keys are for testing, and the next for validation. Equal keys stay together."""
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    owners, end = np.zeros(len(counts), np.int8), len(counts)
    for split in ("test", "validation"):
        if sizes.get(split) and end:
            taken = np.cumsum(counts[:end][::-1])
            start = end - 1 - int(np.abs(taken - sizes[split]).argmin())
            owners[start:end], end = SPLITS.index(split), start
    if not end:
        raise UsageError(
            f"Column {name!r} has {len(counts)} different values, too few to keep the splits apart."
        )
    each: Owners = owners[group]
    return each
