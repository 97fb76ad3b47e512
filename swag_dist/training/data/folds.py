"""Folds: each chain leaves out some examples, and is scored on those."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed
from swag_dist.training.data.examples import Keys, count, distinct
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.shards import Shards, read_shard
from swag_dist.training.data.splitting import SPLITS, by_time

# With time, one chain is scored on each of these last shares of the examples, and trains on earlier ones.
_LATE_BLOCKS = (0.15, 0.15)


def _pooled(dataset: Dataset) -> Shards:
    """The training and the validation examples together."""
    train, more = dataset.splits["train"], dataset.splits.get("validation")
    if more is None:
        return train
    if (train.root, train.labels) != (more.root, more.labels):
        raise UsageError("swag.mode=folds makes its own validation data. Set data.validation=null.")
    metadata = {
        name: np.append(values, more.metadata[name])
        for name, values in train.metadata.items()
        if name in more.metadata
    }
    return replace(train, records=[*train.records, *more.records], metadata=metadata)


def _strata_and_groups(pool: Shards, dataset: Dataset) -> tuple[NDArray[Any], Keys]:
    """Duplicates count as a group, unless groups were stored. Without either, each example is its own."""
    targets, keys, spec = [], [], dataset.spec
    for record in pool.records:
        examples = read_shard(pool, record, spec)
        targets.append(examples["y"].reshape(count(examples), -1)[:, 0].copy())
        if pool.groups is None and dataset.finds_duplicates and not spec.repeats_by_chance:
            keys.append(spec.example_keys(examples))
    groups = np.concatenate(keys) if keys else np.arange(pool.examples, dtype=np.uint64)
    return np.concatenate(targets), groups if pool.groups is None else pool.groups


def assign_folds(strata: NDArray[Any], groups: Keys, folds: int, seed: int) -> NDArray[np.int8]:
    """Return each example's fold. Groups are assigned in turn, ordered by rough size and then by target."""
    _, first, group, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    if len(first) < folds:
        raise UsageError(
            f"There are {len(first)} different examples or groups, too few for {folds} folds."
        )
    shuffled = np.random.default_rng(derive_seed(seed, "folds")).permutation(len(first))
    # Groups of like size come together, so that the folds get like numbers of examples.
    order = shuffled[np.lexsort((strata[first][shuffled], np.log2(sizes[shuffled]) // 2))]
    assigned = np.empty(len(first), np.int8)
    assigned[order] = np.arange(len(first)) % folds
    return assigned[group]


def _late_blocks(times: NDArray[Any], groups: Keys, chains: int) -> NDArray[np.int8]:
    """-1 for the earlier examples. At least one chain is left to train on all."""
    sizes = [max(1, round(share * len(times))) for share in _LATE_BLOCKS[: chains - 1]]
    owners = by_time(times, groups, dict(zip(SPLITS[1:], sizes, strict=False)))
    return (owners - 1).astype(np.int8)


def with_folds(dataset: Dataset, chains: int, seed: int) -> Dataset:
    """Divide a data set into folds.

    All but the test examples train, and `validation` becomes those that some chain leaves out.
    """
    if not dataset.allows_folds:
        raise UsageError(
            "This data doesn't record its groups and times, which folds need. Pack it again."
        )
    pool = _pooled(dataset)
    strata, groups = _strata_and_groups(pool, dataset)
    folds = np.full(pool.examples, -1, np.int8)
    free = ~pool.metadata.get("train_only", np.zeros(pool.examples, bool))
    if (times := pool.metadata.get("times")) is None:
        folds[free] = assign_folds(strata[free], groups[free], chains, seed)
        trained = [folds != chain for chain in range(chains)]
    else:
        folds[free] = _late_blocks(times[free], groups[free], chains)
        # Rows that only train may be of any time, and a chain that is scored mustn't see the later ones.
        starts = [times[folds == chain].min(initial=np.inf) for chain in range(chains)]
        trained = [(folds < chain) & (free | (times < starts[chain])) for chain in range(chains)]
    related = {"groups": groups} if len(distinct(groups)) < len(groups) else {}
    scored = replace(pool, metadata={**pool.metadata, **related, "folds": folds}).only(folds >= 0)
    splits = {"train": pool, "validation": scored}
    splits |= {name: split for name, split in dataset.splits.items() if name not in splits}
    return replace(dataset, splits=splits, chains=[pool.only(mask) for mask in trained])
