"""Recognises an example again by a hash of its inputs. Stored runs depend on these hashes."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.training.data.examples import Keys


def keys_of(contents: Iterable[Any]) -> Keys:
    """Return a 64-bit key of each buffer, such as bytes."""
    digests = b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return np.frombuffer(digests, "<u8")


def scrambled(keys: Keys) -> Keys:
    """SplitMix64's finaliser, so that sums of keys don't collide."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def array_keys(arrays: Sequence[NDArray[Any]]) -> Keys:
    """Return a 64-bit key of each row of these arrays, whichever type of number they have."""
    total = np.zeros(len(arrays[0]), np.uint64)
    for array in arrays:
        values = array if array.dtype == np.uint8 else array + np.float64(0)
        total = scrambled(total) + keys_of(np.ascontiguousarray(values.reshape(len(values), -1)))
    return total


def are_among(keys: Keys, ordered: Keys) -> NDArray[np.bool_]:
    """`np.isin`, without sorting the many `ordered` keys for each block."""
    return ordered.searchsorted(keys, "left") < ordered.searchsorted(keys, "right")
