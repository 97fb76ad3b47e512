"""Recognises an example again by a hash of its inputs. Stored runs depend on these hashes."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Examples, Keys, Spec, count, distinct
from swag_dist.data.tables.cells import category_key

_PHRASE_TOKENS = 13  # so many in a row hardly ever repeat by chance
_PHRASES_A_BLOCK, _SPARSEST = 32, 8  # about so many are kept, and at least one in so many
_FEW_VALUES, _FEW_SHARE = 20, 1 / 20  # a column has few values if it is within either


def keys_of(contents: Iterable[Any]) -> Keys:
    """One for each buffer, such as bytes."""
    digests = b"".join(hashlib.blake2b(own, digest_size=8).digest() for own in contents)
    return np.frombuffer(digests, "<u8")


@lru_cache(maxsize=4096)
def _name_keys(*names: str) -> Keys:
    return keys_of(category_key(name).encode() for name in names)


def _scrambled(keys: Keys) -> Keys:
    """SplitMix64's finaliser, so that sums of keys don't collide."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    scrambled: Keys = keys ^ (keys >> np.uint64(31))
    return scrambled


def _table_keys(x: NDArray[Any], spec: Spec) -> Keys:
    """The same for a row in any pack, which may number its categories and fill its gaps otherwise."""
    columns = spec.columns or []
    gaps = {
        own.name: values == 1 for own, values in zip(columns, x.T, strict=True) if own.part == "gap"
    }
    total = np.zeros(len(x), np.uint64)
    for column, values in zip(columns, x.T, strict=True):
        if column.part != "value":
            continue
        if column.categories:
            keys = _name_keys(*column.categories, "")[values.astype(int)]  # the last is for -1
        else:
            keys = np.where(gaps.get(column.name, False), np.inf, values + 0.0).view(np.uint64)
        total += _scrambled(_scrambled(keys) ^ _name_keys(column.name))
    return total


def example_keys(examples: Examples, spec: Spec) -> Keys:
    """Equal for stored examples with the same inputs, whatever their targets: (n,)."""
    if spec.columns:
        return _table_keys(examples["x"], spec)
    if spec.text and "attention_mask" in examples:
        pairs = zip(examples["input_ids"], examples["attention_mask"], strict=True)
        return keys_of(ids[mask > 0] for ids, mask in pairs)
    if spec.encoded:
        return keys_of(examples["x"])
    total = np.zeros(count(examples), np.uint64)
    for name in sorted(spec.inputs):
        values = (
            examples[name] if examples[name].dtype == np.uint8 else examples[name] + np.float64(0)
        )
        total = _scrambled(total) + keys_of(np.ascontiguousarray(values.reshape(len(values), -1)))
    return total


def phrases(tokens: NDArray[Any]) -> tuple[Keys, NDArray[np.intp]]:
    """Keys of runs of tokens in blocks (n, length), and the block of each.

    A copied text needn't start at the same place in a block, so whole blocks wouldn't match.
    """
    length = tokens.shape[1]
    starts = length - min(_PHRASE_TOKENS, length) + 1
    keys = np.ones((len(tokens), starts), np.uint64)
    for offset in range(length - starts + 1):
        keys = _scrambled(keys + tokens[:, offset : offset + starts].astype(np.uint64))
    is_kept = keys % min(_SPARSEST, max(1, length // _PHRASES_A_BLOCK)) == 0
    return keys[is_kept], is_kept.nonzero()[0]


def mostly(marked: NDArray[np.bool_], blocks: NDArray[np.intp], total: int) -> NDArray[np.bool_]:
    """Which of `total` blocks have more than half of their `phrases` marked."""
    return 2 * np.bincount(blocks[marked], minlength=total) > np.bincount(blocks, minlength=total)


def training_keys(examples: Examples, spec: Spec) -> Keys:
    """What `were_seen` needs to know of these examples."""
    return phrases(examples["input_ids"])[0] if spec.is_language else example_keys(examples, spec)


def are_among(keys: Keys, ordered: Keys) -> NDArray[np.bool_]:
    """`np.isin`, without sorting the many `ordered` keys for each block."""
    return ordered.searchsorted(keys, "left") < ordered.searchsorted(keys, "right")


def were_seen(examples: Examples, spec: Spec, seen: Keys) -> NDArray[np.bool_]:
    """Which examples are copies of those whose sorted `training_keys` are `seen`."""
    if not spec.is_language:
        return are_among(example_keys(examples, spec), seen)
    keys, blocks = phrases(examples["input_ids"])
    return mostly(are_among(keys, seen), blocks, count(examples))


def repeat_by_chance(x: NDArray[Any], y: NDArray[Any]) -> bool:
    """Whether the columns of `x` (n, columns) have so few values that equal rows are no copies.

    Then rows repeat about as often once each column is shuffled by itself. Columns that depend on one
    another repeat more than that, so a part of it is enough if equal rows often differ in target.
    """

    def repeats(*arrays: NDArray[Any]) -> int:
        return len(x) - len(distinct(keys_of(np.ascontiguousarray(np.column_stack(arrays)))))

    def has_few_values(column: NDArray[Any]) -> bool:
        return len(np.unique(column)) <= max(_FEW_VALUES, _FEW_SHARE * len(x))

    if not (real := repeats(x)):
        return False
    targets = np.unique(y, return_inverse=True, axis=0)[1]
    agreeing = repeats(x, targets) / real
    shuffled = repeats(np.random.default_rng(0).permuted(x, axis=0)) / real
    # Copies of a column with many values stay copies when it is shuffled.
    if not all(map(has_few_values, (*x.T, targets))):
        return agreeing < 0.1 and shuffled >= 0.1
    return shuffled >= (0.1 if agreeing < 0.9 else 0.7)
