"""Matches the targets of new data with those that a run was trained on."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Spec
from swag_dist.data.sources.arrays import StoredArray
from swag_dist.data.tables.cells import category_key
from swag_dist.data.tables.encoding import codes_by_key
from swag_dist.errors import UsageError, listing, suggest


def target_array(given: Mapping[str, StoredArray], spec: Spec, path: Path) -> StoredArray:
    """The array named `y`, or else the only one that isn't an input."""
    inputs = {name.casefold() for name in spec.inputs}
    others = [name for name in given if name.casefold() not in inputs]
    found = [name for name in others if name.casefold() == "y"] or others
    if len(found) != 1:
        raise UsageError(
            f"{path} needs the targets in an array named 'y'. It holds {listing(given)}."
        )
    return given[found[0]]


def targets_of(values: NDArray[Any], spec: Spec, origin: str) -> NDArray[Any]:
    """Numbers stay numbers, and classes become their positions in the run's list."""
    if values.size != len(values) * math.prod(spec.target_shape):
        raise UsageError(
            f"Each target of {origin} has the shape {list(values.shape[1:])}, but this run's have "
            f"{spec.target_shape}."
        )
    values = values.reshape(len(values), *spec.target_shape)
    if spec.classes is None:
        if values.dtype.kind not in "biuf":
            raise UsageError(f"This run predicts numbers, but the targets of {origin} are classes.")
        if spec.log_target and values.min() <= 0:
            raise UsageError(
                f"This run predicts numbers above 0, but {origin} has {values.min():g}."
            )
        return values.astype(np.float64)
    known = codes_by_key(tuple(spec.classes))
    if not any(key.lstrip("-").isdigit() for key in known):  # then a number can only be a position
        known = known | {str(label): label for label in range(len(spec.classes))}
    names, positions = np.unique(values.astype(str), return_inverse=True)
    for name in names.tolist():
        if category_key(name) not in known:
            raise UsageError(
                f"{origin} has the class {name!r}, but this run knows only "
                f"{listing(spec.classes, 12)}.{suggest(name, spec.classes)}"
            )
    return np.array([known[category_key(name)] for name in names.tolist()])[positions]
