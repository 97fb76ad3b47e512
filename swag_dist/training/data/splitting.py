"""Which split each example goes to. Duplicates stay together, and so do the examples of one group."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed
from swag_dist.training.data.duplicates import are_among
from swag_dist.training.data.examples import Keys, distinct

SPLITS = ("train", "validation", "test")
LEFT_OUT = -1
NO_GROUP = 0  # the key of an example whose id is missing
_NUMBER_STRATA = 10
PLENTY = 125_000  # so that 100,000 train, from which the table recipes have no folds

Owners = NDArray[np.int8]  # each example's split, as an index into SPLITS, or LEFT_OUT
Mask = NDArray[np.bool_]
Sizes = Mapping[str, int]  # of the held-out splits


@dataclass(frozen=True)
class Assignment:
    """What becomes of the examples of each part of a source: `train`, and any that came with it."""

    owners: dict[str, Owners]
    groups: dict[str, Keys] = field(default_factory=dict)  # empty if no examples are related
    remarks: Sequence[str] = ()
    warnings: Sequence[str] = ()
    metadata: dict[str, dict[str, NDArray[Any]]] = field(
        default_factory=dict
    )  # more, by name and part

    def metadata_of(self, split: str) -> dict[str, NDArray[Any]]:
        """The sample metadata of the examples that go to this split, in their order. A field is left out unless
        all have it.
        """
        chosen = {part: owned_by == SPLITS.index(split) for part, owned_by in self.owners.items()}
        parts = [part for part, mask in chosen.items() if mask.any()]
        return {
            name: np.concatenate([values[part][chosen[part]] for part in parts])
            for name, values in ({"groups": self.groups} | self.metadata).items()
            if parts and set(parts) <= values.keys()
        }


class IfPlenty(float):
    """A fraction that is held out only from `PLENTY` examples on. Folds serve fewer better."""


def held_out_sizes(total: int, held_out: Mapping[str, int | float]) -> dict[str, int]:
    """Return the number of examples of each held-out split. A float in `held_out` is a fraction, and an int a
    number.
    """
    sizes = {
        name: size if isinstance(size, int) else max(size > 0, round(size * total))
        for name, size in held_out.items()
    }
    if total < PLENTY:
        sizes |= {name: 0 for name, size in held_out.items() if isinstance(size, IfPlenty)}
    if min(sizes.values(), default=0) < 0 or sum(sizes.values()) >= total:
        asked = " and ".join(f"{size:,} for {name}" for name, size in sizes.items())
        raise UsageError(f"There are only {total:,} examples: too few to hold out {asked}.")
    return sizes


def at_random(blocks: Iterable[int], sizes: Sizes, seed: int) -> Owners:
    """Assign blocks of so many examples to splits of exact sizes. Stored runs depend on the result."""
    blocks, generator = list(blocks), np.random.default_rng(derive_seed(seed, "split"))
    splits = np.array([0, *map(SPLITS.index, sizes)], np.int8)
    left, owners = np.array([sum(blocks) - sum(sizes.values()), *sizes.values()]), []
    for size in blocks:
        shares = generator.multivariate_hypergeometric(left, size)
        left -= shares
        owners.append(splits[generator.permutation(np.repeat(np.arange(len(shares)), shares))])
    return np.concatenate(owners)


def _evenly(total: int, count: int, generator: np.random.Generator) -> NDArray[Any]:
    return ((np.arange(count) + generator.random()) * total / max(1, count)).astype(int)


def stratified(targets: NDArray[Any], sizes: Sizes, generator: np.random.Generator) -> Owners:
    """Assign examples so that each class, or each tenth of a float target's ranks, is shared out in proportion."""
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


def _too_few(count: int, what: str) -> UsageError:
    return UsageError(f"There are {count} different {what}, too few to keep the splits apart.")


def by_group(
    groups: Keys, targets: NDArray[Any] | None, sizes: Sizes, generator: np.random.Generator
) -> Owners:
    """Assign whole groups. Each has the same chance to be held out, but for one that would swamp its split."""
    _, first, group, counts = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    smallest = min(filter(None, sizes.values()), default=0)
    chosen = np.flatnonzero(counts <= max(smallest, 2 * np.median(counts)))
    wanted = {
        name: max(size > 0, round(size * len(chosen) / len(groups))) for name, size in sizes.items()
    }
    if sum(wanted.values()) >= len(counts) or sum(wanted.values()) > len(chosen):
        raise _too_few(len(counts), "groups or examples")
    strata = np.zeros(len(counts), int) if targets is None else targets[first]
    owners = np.zeros(len(counts), np.int8)
    owners[chosen] = stratified(strata[chosen], wanted, generator)
    each: Owners = owners[group]
    return each


def by_time(times: NDArray[Any], groups: Keys | None, sizes: Sizes) -> Owners:
    """Assign the latest examples to testing, and the next to validation. Equal times stay together.

    A group goes whole, by the mean time of its examples.
    """
    if groups is not None:
        _, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
        times = (np.bincount(group, times) / counts)[group]
    _, moment, counts = np.unique(times, return_inverse=True, return_counts=True)
    owners, end = np.zeros(len(counts), np.int8), len(counts)
    for split in ("test", "validation"):
        if sizes.get(split) and end:
            taken = np.cumsum(counts[:end][::-1])
            start = end - 1 - int(np.abs(taken - sizes[split]).argmin())
            owners[start:end], end = SPLITS.index(split), start
    if not end:
        raise _too_few(len(counts), "times")
    each: Owners = owners[moment]
    return each


def joined(links: Sequence[Keys]) -> Keys:
    """One key for all examples that any of these link, directly or through others.

    It is the key that the first array gives one of them, so an id has the same key in a later pack.
    The last array must give every example a key.
    """
    if len(links) == 1:
        return links[0]
    from scipy.sparse import coo_array, csgraph

    stacked = np.array(links)  # (links, n)
    which, rows = (stacked != NO_GROUP).nonzero()
    keys, total = stacked[which, rows], stacked.shape[1]
    nodes = total + np.unique(keys, return_inverse=True)[1]
    graph = coo_array((np.ones(len(rows), bool), (rows, nodes)), shape=(nodes.max() + 1,) * 2)
    component = csgraph.connected_components(graph, directed=False)[1][:total]
    labels, first = np.unique(component[rows], return_index=True)
    each: Keys = keys[first][labels.searchsorted(component)]
    return each


def assign(
    examples: Mapping[str, int],
    duplicates: Mapping[str, Keys] | None,
    asked: Mapping[str, int | float],
    split_rows: Callable[[Mask, Keys | None, Sizes], Owners],
    ids: Sequence[Mapping[str, Keys]] = (),
    train_only: Mask | None = None,
) -> Assignment:
    """Leave out the duplicates in the splits that were given, and hold out the other splits from `train`.

    Args:
        examples: how many each part of the source has, `train` first.
        duplicates: their keys, or None to take no notice of duplicates.
        asked: the size of each held-out split, should the source have none.
        split_rows: splits those of the training part that a mask marks, given their groups if any are related.
        ids: for each kind of group, its keys in the parts that have them.
        train_only: those of the training part that `select` chose. Their groups aren't held out.
    """
    owners = {name: np.full(size, SPLITS.index(name), np.int8) for name, size in examples.items()}
    remarks, warnings, earlier = [], [], np.empty(0, np.uint64)
    for name in (name for name in SPLITS if duplicates and name in duplicates):
        assert duplicates is not None
        if (repeated := are_among(duplicates[name], earlier)).any():
            owners[name][repeated] = LEFT_OUT
            instead = " Others are held out from training instead." if repeated.all() else ""
            warnings.append(
                f"{repeated.sum():,} of the {len(repeated):,} {name} examples are duplicates of those "
                f"that train or calibrate, and are left out.{instead}"
            )
        earlier = distinct(np.append(earlier, duplicates[name]))
    groups = dict(duplicates or {})
    if ids:
        for name, size in examples.items():
            group_keys = groups[name] if duplicates else np.arange(1, size + 1, dtype=np.uint64)
            groups[name] = joined([*(keys[name] for keys in ids if name in keys), group_keys])
    if duplicates and (repeats := examples["train"] - len(distinct(duplicates["train"]))):
        remarks.append(
            f"{repeats:,} examples have the same inputs as others, and stay in one split with those."
        )
    given = {name for name, owned_by in owners.items() if (owned_by != LEFT_OUT).any()}
    related = {name for name, keys in groups.items() if len(distinct(keys)) < len(keys)}
    free, metadata = np.ones(examples["train"], bool), {}
    if train_only is not None and train_only.any():
        free = ~np.isin(groups["train"], groups["train"][train_only]) if groups else ~train_only
        metadata["train_only"] = {"train": ~free}
        remarks.append(
            f"{train_only.sum():,} examples were chosen by `select`. They are a biased sample, so they only train."
        )
    sizes = held_out_sizes(int(free.sum()), {n: s for n, s in asked.items() if n not in given})
    owners["train"][free] = split_rows(
        free, groups["train"][free] if "train" in related else None, sizes
    )
    return Assignment(owners, groups if related else {}, remarks, warnings, metadata)


def assign_at_random(
    examples: Mapping[str, int],
    duplicates: Mapping[str, Keys] | None,
    asked: Mapping[str, int | float],
    blocks: Sequence[int],
    seed: int,
    train_only: Mask | None = None,
) -> Assignment:
    """`assign`, without regard to targets or time. `blocks` are the sizes in which `train` comes."""

    def split_rows(free: Mask, groups: Keys | None, sizes: Sizes) -> Owners:
        if groups is None:
            return at_random(blocks if free.all() else [int(free.sum())], sizes, seed)
        return by_group(groups, None, sizes, np.random.default_rng(derive_seed(seed, "split")))

    return assign(examples, duplicates, asked, split_rows, train_only=train_only)
