"""The names of classes and categories, however they are spelled, and the label that stands for none."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Container
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError, listing, suggest
from swag_dist.training.data.examples import IGNORED
from swag_dist.training.data.schema.target import Target

NO_LABEL = (-100, 255)  # torch's `ignore_index`, and what masks of bytes use
_FEW = 40
_LONGEST_CACHED = 200  # characters, so that a server's cache stays small

TRUTHS = {"true": "1", "false": "0"}

EXACT = "\0"  # begins the key of a column whose name differs from another's only in case
# The apostrophe with which our own CSV files keep a spreadsheet from running a cell.
ESCAPED = r"^'(\s*[=+\-@])"


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


_cached_folded = lru_cache(maxsize=4096)(_folded)  # a one-row request spends much of its time here


def normalize_label(text: str) -> str:
    """Return the form in which names and categories are compared, whatever their case, spacing or Unicode form."""
    return _cached_folded(text) if len(text) <= _LONGEST_CACHED else _folded(text)


def category_key(text: str) -> str:
    """Return the key of a category. 3, 3.0 and 3,0 have the same."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", normalize_label(text))


def loose_key(key: str) -> str:
    """What is left of a category's key once a spreadsheet or JSON has made a number of it."""
    if key.isdecimal():
        return key.lstrip("0") or "0"
    return TRUTHS.get(key, key)


@lru_cache(maxsize=1024)
def codes_by_key(categories: tuple[str, ...]) -> dict[str, int]:
    """Map each category's key to its position, and also each loose key that only one category has."""
    exact = {category_key(category): code for code, category in enumerate(categories)}
    shared = Counter(map(loose_key, exact))
    loose = {loose_key(key): code for key, code in exact.items()}
    return {key: code for key, code in loose.items() if shared[key] == 1} | exact


def ignored_label(labels: Collection[int], given: int | None) -> int | None:
    """Return the label that stands for none.

    `given` is --ignore. By default it is a marker among labels that count classes from 0 or 1.

    So 255 is a class in masks of black and white, or of evenly spread greys.
    """
    if given is not None:
        return given
    for marker in NO_LABEL:
        others = set(labels) - {marker}
        are_counted = (
            len(others) > 1 and min(others) >= 0 and max(others) <= max(_FEW, 2 * len(others))
        )
        if marker in labels and are_counted and not 0 <= marker < max(others) + _FEW:
            return marker
    return None


def targets_of(values: NDArray[Any], spec: Target, origin: str) -> NDArray[Any]:
    """Turn labels into targets. Numbers stay numbers, and classes become their positions in the run's list."""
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
    if spec.target_shape:  # masks, which may have pixels without a label
        known = {str(marker): IGNORED for marker in NO_LABEL} | known
    found, positions = np.unique(values, return_inverse=True)
    names = found.astype(str).tolist()
    for name in names:
        if category_key(name) not in known:
            raise UsageError(
                f"{origin} has the class {name!r}, but this run knows only "
                f"{listing(spec.classes, 12)}.{suggest(name, spec.classes)}"
            )
    return np.array([known[category_key(name)] for name in names])[positions]


def column_key(name: str, keys: Container[str] = ()) -> str:
    """The key of the column `name`. Case doesn't count, unless it tells two of these `keys` apart."""
    if EXACT + name in keys:
        return EXACT + name
    return normalize_label(re.sub(ESCAPED, r"\1", name) if name.startswith("'") else name)
