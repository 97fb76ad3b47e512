"""Chooses a table's splits, from its duplicates, its groups and its dates."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables import cells, dates, features
from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.tables.relations import Relations, find_relations
from swag_dist.errors import UsageError
from swag_dist.training.data import splitting
from swag_dist.training.data.duplicates import keys_of
from swag_dist.training.data.evidence import are_classes
from swag_dist.training.data.examples import Keys, distinct
from swag_dist.training.data.labels import category_key, loose_key
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.splitting import LEFT_OUT, NO_GROUP, Assignment, Mask, Owners, Sizes


def id_keys(block: TableRows, name: str) -> Keys:
    """Return a key of each row's id, which is the same however that is spelled."""
    values, rows = cells.distinct(block[name])
    names = list(map(category_key, values))
    keys = keys_of(f"id:{loose_key(value)}".encode() for value in names)
    each: Keys = np.where(
        [value in cells.MISSING_VALUES for value in names], np.uint64(NO_GROUP), keys
    )[rows]
    return each


def time_reader(
    sample: TableRows, name: str, decimal: str, order: str | None
) -> Callable[[TableRows], NDArray[Any]]:
    """Make a function that reads a column's times, as numbers, from a block of rows."""
    if features.type_of(sample, name) == "number":
        return lambda block: cells.numbers_and_words(block, name, decimal)[0]
    found = cache(lambda: features.date_order(sample, name, order))  # which may raise
    return lambda block: dates.days_and_words(block, name, found())[0]


@dataclass(frozen=True)
class SourceRows:
    """The rows of one file that have a target."""

    examples: int
    blocks: Callable[[], Iterable[TableRows]]
    keys: (
        Callable[[TableRows], Keys] | None
    )  # equal for duplicates. None to take no notice of them.
    train_only: Mask


class HoldingOut:
    """Reads what the split depends on from all rows, and then assigns them to the splits.

    Args:
        parts: `train`, and any `test`.
        ids: the columns that may hold groups.
        times: the columns that may hold times, each with its reader.
    """

    def __init__(
        self,
        parts: Mapping[str, SourceRows],
        ids: Sequence[str],
        times: Mapping[str, Callable[[TableRows], NDArray[Any]]],
        options: SourceOptions,
    ) -> None:
        self._examples, self._options = (
            {name: part.examples for name, part in parts.items()},
            options,
        )
        self._train_only = parts["train"].train_only
        read: dict[tuple[str, str], dict[str, list[NDArray[Any]]]] = {}
        for split, part in parts.items():
            for block in part.blocks() if part.keys or ids or times else ():
                for column, values in self._read(
                    block, part, ids, times if split == "train" else {}
                ):
                    read.setdefault(column, {}).setdefault(split, []).append(values)
        whole = {
            column: {split: np.concatenate(blocks) for split, blocks in by_split.items()}
            for column, by_split in read.items()
        }
        self._duplicates = whole.get(("duplicates", ""))
        self._ids = {name: whole["id", name] for name in ids}
        self._times = {name: whole["time", name]["train"] for name in times}

    def _read(
        self,
        block: TableRows,
        part: SourceRows,
        ids: Sequence[str],
        times: Mapping[str, Callable[[TableRows], NDArray[Any]]],
    ) -> Iterator[tuple[tuple[str, str], NDArray[Any]]]:
        if part.keys:
            yield ("duplicates", ""), part.keys(block)
        for name in ids:
            if name in block:
                yield ("id", name), id_keys(block, name)
        for name, reader in times.items():
            if self._options.time:
                values = reader(block)
                for row in np.flatnonzero(np.isnan(values))[:1].tolist():
                    raise cells.missing(block, row, name)
            else:
                values = np.full(len(block), np.nan)
                with suppress(UsageError):  # a dropped column may hold anything
                    values = reader(block)
            yield ("time", name), values

    def assign(
        self, y: NDArray[Any], hidden: Mapping[str, float], generator: np.random.Generator
    ) -> tuple[Assignment, Relations]:
        """Assign each row to a split.

        `y` holds the targets of the training part, and `hidden` the trends of their residuals.
        """
        if self._options.group or self._options.time:
            found = Relations(list(self._ids), next(iter(self._times), None))
            return self._assigned(found, y, generator), found
        duplicates = (
            self._duplicates["train"]
            if self._duplicates
            else np.arange(1, len(y) + 1, dtype=np.uint64)
        )
        ids = {name: id_values["train"] for name, id_values in self._ids.items()}
        found = (
            find_relations(ids, self._times, duplicates, y)
            if ids or self._times
            else Relations([], None)
        )
        if not (found.groups or found.time) and any(hidden.values()):
            found = Relations([], max(hidden, key=hidden.__getitem__))
        chosen = self._assigned(found, y, generator)
        times = chosen.metadata["times"].get("train")
        if (
            times is not None
            and are_classes(y)
            and np.isin(y, y[times <= np.quantile(times, 0.8)]).mean() < 0.95
        ):
            found = replace(found, time=None)  # the classes were collected one after another
            chosen = self._assigned(found, y, generator)
        return chosen, found

    def _assigned(
        self, found: Relations, y: NDArray[Any], generator: np.random.Generator
    ) -> Assignment:
        options, strata = self._options, y[:, 0] if y.ndim > 1 else y
        times = {}
        if found.time:
            times["train"] = np.nan_to_num(
                moments := self._times[found.time], nan=np.nanmin(moments)
            )

        def split_rows(free: Mask, groups: Keys | None, sizes: Sizes) -> Owners:
            if times:
                return splitting.by_time(times["train"][free], groups, sizes)
            if groups is None:
                return splitting.stratified(strata[free], sizes, generator)
            return splitting.by_group(groups, strata[free], sizes, generator)

        asked = {"validation": options.validation_size, "test": options.test_size}
        ids = [self._ids[name] for name in found.groups]
        chosen = splitting.assign(
            self._examples, self._duplicates, asked, split_rows, ids, self._train_only
        )
        remarks, warnings = list(chosen.remarks), list(chosen.warnings)
        for name in found.groups:
            why = "" if options.group else ", as they share their target"
            count = (distinct(self._ids[name]["train"]) != NO_GROUP).sum()
            remarks.append(
                f"Grouped by {name}: the rows of each of its {count:,} values stay in one split{why}."
            )
            warnings += self._leave_out_known(name, chosen)
        if found.time:
            warnings += _leave_out_later(chosen, times["train"])
            why = "" if options.time else ", as the target moves with it"
            remarks.append(f"The latest rows by {found.time} are held out{why}.")
            warnings.append(
                f"The results are those of the latest rows by {found.time}. Later ones may drift further, "
                "so neither the test error's interval, the conformal regions nor --max-error are promises. "
                "Check new data with `evaluate --data`."
            )
        return replace(
            chosen, remarks=remarks, warnings=warnings, metadata=chosen.metadata | {"times": times}
        )

    def _leave_out_known(self, name: str, chosen: Assignment) -> list[str]:
        """Of a given test file, the rows of groups that the training file has too."""
        keys, owners = self._ids[name], chosen.owners.get("test")
        if owners is None or "test" not in keys or not (scored := owners != LEFT_OUT).any():
            return []
        known = scored & (keys["test"] != NO_GROUP) & np.isin(keys["test"], keys["train"])
        counted = (
            f"{known.sum():,} of the {scored.sum():,} test rows have a {name} that training has too"
        )
        if 2 * known.sum() > scored.sum():
            return [
                f"{counted}, so the results describe those, and not new ones. To learn how it does on "
                "new ones, pack without --test."
            ]
        owners[known] = LEFT_OUT
        return [f"{counted}, and are left out."] if known.any() else []


def _leave_out_later(chosen: Assignment, times: NDArray[Any]) -> list[str]:
    """The rows that only train, if they would show the model the time that it is tested on."""
    owners, train_only = (
        chosen.owners["train"],
        chosen.metadata.get("train_only", {}).get("train", False),
    )
    later = train_only & (times >= times[owners > 0].min(initial=np.inf))
    owners[later] = LEFT_OUT
    return (
        [
            f"{later.sum():,} chosen rows are as late as the held-out ones, and are left out. To learn from "
            "them, use folds with --validation-size 0 --test-size 0."
        ]
        if later.any()
        else []
    )
