"""A table as a source: its target, then its splits, and then its inputs.

All that is learned about the inputs comes from the training rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from swag_dist.automl.tables import cells, features, targets
from swag_dist.automl.tables.cells import TableForm, TableRows, decimal_separator, name_columns
from swag_dist.automl.tables.files import TypedTable, open_table
from swag_dist.automl.tables.guesses import may_be_id, may_be_time
from swag_dist.automl.tables.holding_out import HoldingOut, SourceRows, time_reader
from swag_dist.automl.tables.joining import POSITION, JoinedTables, open_joinable
from swag_dist.automl.tables.reading import FromTable
from swag_dist.automl.tables.relations import Relations
from swag_dist.automl.tables.sampling import SampledTable
from swag_dist.automl.tables.targets import totals
from swag_dist.errors import UsageError, listing
from swag_dist.keys import derive_seed
from swag_dist.training.data.decoding import is_unicode
from swag_dist.training.data.examples import Examples, Keys, count
from swag_dist.training.data.labels import category_key, column_key
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.schema.target import Target
from swag_dist.training.data.spec import Source, Stream
from swag_dist.training.data.splitting import Assignment


class Duplicates(NamedTuple):
    """How to tell the rows that the model can't tell apart."""

    columns: list[str]  # that the model uses
    keys: Callable[..., Keys] | None  # of rows and their `decimal`. None if they repeat by chance.


def _as_in_header(options: SourceOptions, table: JoinedTables) -> SourceOptions:
    """With each column that the options name spelled as the table spells it."""
    lists: dict[str, Any] = {
        flag: list(dict.fromkeys(map(table.name_of, getattr(options, flag))))
        for flag in ("target", "drop", "categorical", "numeric")
    }
    single: dict[str, Any] = {
        flag: table.name_of(getattr(options, flag) or "")
        for flag in ("text", "group", "time", "weight")
    }
    return replace(options, **lists, **single)


class TableReader(ABC):
    """Works out a table's Source step by step. A subclass says what becomes of the `inputs`.

    With `only`, that column is the one input. `column_uses` are what `pack` prints of each column.
    """

    def __init__(self, path: Path, options: SourceOptions, only: str | None = None) -> None:
        if options.random_split and (options.group or options.time):
            raise UsageError(
                "--random-split holds out single rows, so it can't go with --group or --time."
            )
        self.options, self.column_uses, self.warnings = options, dict[str, str](), list[str]()
        self._generator = np.random.default_rng(derive_seed(options.seed, "split"))
        named = [*options.target, *options.drop, *options.categorical, *options.numeric]
        named += filter(None, (options.text, options.group, options.time, options.weight))
        files = [open_joinable(path, options.target if options.more else named, options)]
        files += [open_joinable(other, options.target, options) for other in options.more_paths]
        tables = {"train": (train := JoinedTables(files))}
        name_columns(list(train.names.values()), named, train.path)
        self.names = list(train.names.values())
        if not options.target:
            raise UsageError(
                f"Name the column to predict with --target: {listing(self.names, 30)}."
            )
        self.options = options = _as_in_header(options, train)
        self.targets = list(options.target)
        unused = [*options.drop, *self.targets, options.group, options.weight]
        self.inputs = [name for name in self.names if name not in unused]
        if only:
            self.inputs = [name for name in self.inputs if name == train.name_of(only)]
        if not self.inputs or set(options.drop) & set(self.targets):
            raise UsageError(
                f"{path} needs the target and at least one more column that isn't dropped."
            )
        if test := options.test_path:
            test_table = open_table(
                test,
                self.targets,
                options.encoding,
                learned_encoding=train.encoding,
                header=not options.no_header,
                decimal=options.decimal,
            )
            tables["test"] = JoinedTables([test_table])
        for table in (*files, *[table.first for table in tables.values() if table is not train]):
            if not options.encoding and not is_unicode(table.encoding):
                self.warnings.append(
                    f"{table.path.name} isn't UTF-8, and was read as {table.encoding}. If its words "
                    "look wrong above, name its --encoding."
                )
        if extra := train.unused_columns():
            self.warnings.append(
                f"{train.path.name} has no column {listing(map(repr, extra))}, so that is left out."
            )
        self.parts = {name: self._sampled(table) for name, table in tables.items()}
        self.train = self.parts["train"]
        self.types: dict[str, features.ColumnType] = {}  # of the inputs that are features
        self.decimals: dict[str, str] = {}  # each part's decimal separator
        self.remarks: list[str] = []
        self.groups: Keys | None = None  # of the training part's rows, once it has been split

    def _sampled(self, table: JoinedTables) -> SampledTable:
        wanted = filter(None, [*self.targets, self.options.weight])
        whole = {column_key(name, table.names) for name in wanted}
        return SampledTable(table, whole & table.names.keys(), self._generator)

    def order_helps(self, rows: TableRows, y: NDArray[Any]) -> bool:
        """Whether these whole numbers are better predicted as a quantity than as classes."""
        return False

    def settle_inputs(self) -> None:  # noqa: B027
        """Take any columns out of `inputs` that mustn't be features. It is called once `target` is known."""

    def checked_guesses(
        self, ids: list[str], times: list[str]
    ) -> tuple[list[str], dict[str, float]]:
        """The columns that the split may follow, given the `ids` that are no features and the `times`.

        Each time comes with any trend that only the other inputs bring out.
        """
        return ids, dict.fromkeys(times, 0.0)

    @abstractmethod
    def duplicates(self) -> Duplicates:
        """Say how duplicate rows are recognised. It is called once `target` is known, and before the split."""

    @abstractmethod
    def fit(self, fields: dict[str, Any], is_training: NDArray[np.bool_]) -> FromTable:
        """Make the spec, with these `fields` and with what the training rows say of the inputs."""

    def source(self) -> Source:
        form = self._form()
        for split, part in self.parts.items():
            self._leave_out_units(part)
            first = part.targets[self.targets[0]]
            is_total = totals(first, part.labelled_as_total, self.decimals[split])
            self._leave_out(part, is_total, "are totals of others")
        self._choose_task()
        weights = self._weights()
        self.target = self._describe_target()
        self.settle_inputs()
        duplicates = self.duplicates()
        chosen, found = self._hold_out(duplicates)
        self.groups = chosen.groups.get("train")
        chosen = replace(
            chosen, metadata=chosen.metadata | {"weights": weights, "rows": self._positions()}
        )
        self.inputs = [name for name in self.inputs if name not in found.groups]
        form = form.model_copy(update={"groups": found.groups, "time": found.time})
        fields = dict(self.target, table=form, repeats_by_chance=duplicates.keys is None)
        spec = self.fit(fields, chosen.owners["train"] == 0)
        self.column_uses |= dict.fromkeys(found.groups, "the groups that stay together")
        streams = {
            name: Stream(len(part), self._stream(name, spec)) for name, part in self.parts.items()
        }
        notes = [(name, self.column_uses.get(name, "left out")) for name in self.names]
        files = [file for part in self.parts.values() for file in part.table.files]
        return Source(
            spec,
            streams,
            assignment=chosen,
            column_uses=notes,
            warnings=self.warnings,
            remarks=self.remarks,
            files=files,
        )

    def _positions(self) -> dict[str, NDArray[Any]]:
        positions, done = {}, 0
        for split, part in self.parts.items():
            positions[split] = done + part.rows
            done += sum(rows for _, rows in part.table.files)
        return positions

    def type_of(self, name: str) -> features.ColumnType:
        options, sample, table = self.options, self.train.sample, self.train.table.first
        if name in (*options.categorical, options.text):
            return "text"
        if name in options.numeric:
            return "number"
        kind = features.type_of(sample, name)
        if kind != "number" or name == options.time:
            return kind
        is_typed = isinstance(table, TypedTable)
        if isinstance(table, TypedTable) and pa.types.is_dictionary(table.schema.field(name).type):
            return "text"
        return "text" if features.are_codes(sample, name, typed=is_typed) else "number"

    def _form(self) -> TableForm:
        """Also finds each file's decimal separator."""
        numeric = [name for name, kind in self.types.items() if kind == "number"]
        if self.options.task in (None, "regression"):
            numeric += [name for name in self.targets if self.type_of(name) == "number"]
        numeric += filter(None, [self.options.weight])
        form = None
        for split, part in self.parts.items():
            table = part.table
            present = [name for name in numeric if table.name_of(name)]
            if table.is_one:
                typed = table.first.typed_decimal
                decimal = decimal_separator(
                    [part.sample], present, table.delimiter, self.options.decimal, form, typed
                )
            else:
                decimal = table.unify_numbers(present, self.options.decimal)
                self.train = self.parts[split] = self._sampled(table)
            self.decimals[split] = decimal or "."
            form = form or TableForm(
                encoding=table.encoding,
                delimiter=table.delimiter,
                decimal=decimal,
                headerless_columns=len(self.names) if self.options.no_header else None,
                has_own_row=POSITION in table.names,
            )
        assert form is not None
        return form

    def _leave_out(self, part: SampledTable, rows: NDArray[np.bool_], why: str) -> None:
        if rows.any():
            names, first = (
                [Path(name).name for name, _ in part.table.files],
                part.targets.where(int(rows.argmax())),
            )
            self.warnings.append(
                f"{rows.sum():,} of the {len(rows):,} rows of {listing(names)} {why}, and are left "
                f"out. The first is {first if names[1:] else first.rpartition(', ')[2]}."
            )
            part.keep(~rows)

    def _leave_out_units(self, part: SampledTable) -> None:
        def is_usual(name: str, cell: str) -> bool:
            return cells.texts(part.sample[name]).count(cell) > 1

        names = [name for name in (*self.inputs, *self.targets) if part.table.name_of(name)]
        types = {name: self.types.get(name) or self.type_of(name) for name in names}
        numeric = [name for name in names if types[name] != "text"]
        others = [name for name in names if types[name] == "text"]
        first = part.sample if part.is_whole else next(part.table.blocks())
        if targets.is_row_of_units(first, numeric, others, is_usual):
            self._leave_out(part, np.arange(len(part)) == 0, "hold units and no values")

    def _choose_task(self) -> None:
        """Also leaves out the rows that have no target for it."""
        options, first = self.options, self.targets[0]
        self.task = options.task or targets.guess_task(
            self.train.sample, self.targets, categorical=self.type_of(first) == "text"
        )
        if self.task == "segmentation":
            raise UsageError("--task segmentation takes folders of images and masks, not a table.")
        if self.task == "classification" and len(self.targets) > 1:
            raise UsageError(
                "Several targets make a regression or, if each is 0 or 1, --task multilabel."
            )
        is_numeric = self.task == "classification" and self.type_of(first) == "number"
        if is_numeric and not options.task and self._is_ordered(first):
            self.task = "regression"
            self.remarks.append(
                f"{first} has few values, but their order counts, so it gets a mean and an interval. "
                "--task classification makes classes of them."
            )
        if options.log_target and self.task != "regression":
            raise UsageError(
                f"--log-target needs --task regression, but this is taken for {self.task}."
            )
        are_missing, ignored = targets.missing_targets(self.task, len(self.targets)), set[str]()
        if first in options.categorical:
            are_missing = {""}
        elif self.task == "classification":
            ignored = targets.ignored_class(self.train.sample, first, None)
        ignored = ignored if options.ignore is None else {str(options.ignore)}
        for part in self.parts.values():
            if self.task == "regression":
                words = targets.words_among_numbers(part.targets, self.targets)
                present = (
                    targets.has_target(part.targets, self.targets, set(map(category_key, words)))
                    if words
                    else np.ones(len(part), bool)
                )
                why = f"have a word for their target ({listing(repr(word[:40]) for word in words)})"
                self._leave_out(part, ~present, why)
            present = targets.has_target(part.targets, self.targets, are_missing | ignored)
            if not present.any():
                raise UsageError(
                    f"No row of {part.table.path} has a value for {listing(self.targets)}."
                )
            self._leave_out(part, ~present, " or ".join(["have no target", *ignored]))

    def _is_ordered(self, name: str) -> bool:
        """Of a target of a few whole numbers."""
        sample = self.train.sample
        if targets.ignored_class(sample, name, self.options.ignore):
            return False
        y, are_words = cells.numbers_and_words(sample, name, self.decimals["train"])
        known = ~np.isnan(y)
        if are_words.sum() > 1 or len(np.unique(y[known])) < 3:
            return False
        return self.order_helps(sample.select(known), y[known])

    def _weights(self) -> dict[str, NDArray[Any]]:
        """Of each part that has the column. Rows whose weight is 0 are left out."""
        found = {}
        if name := self.options.weight:
            self.column_uses[name] = "the weight of each row"
            for split, part in self.parts.items():
                if name in part.targets:
                    values = cells.numbers(part.targets, name, self.decimals[split])
                    if (are_lacking := part.were_chosen & np.isnan(values)).any():
                        values = np.where(are_lacking, np.median(values[~part.were_chosen]), values)
                    for row in np.flatnonzero(~(values >= 0))[:1].tolist():
                        raise UsageError(
                            f"{part.targets.where(row)} needs a weight of 0 or more in {name!r}."
                        )
                    if not values.any():
                        raise UsageError(f"Every weight in {part.table.path} is 0.")
                    self._leave_out(part, values == 0, "have the weight 0")
                    found[split] = values[values > 0]
        return found

    def _describe_target(self) -> Target:
        spellings = features.Spellings()
        if self.task != "regression" and len(self.targets) == 1:
            for part in self.parts.values():
                targets.count_classes(
                    spellings, part.targets, self.targets[0], sets=self.task == "multilabel"
                )
            self.warnings += spellings.merged(self.targets[0])
            self.warnings += self._only_chosen_classes()
        classes = spellings.names(spellings.counts)
        described = targets.describe_target(
            self.task, self.targets, classes, self.train.sample, self.decimals["train"]
        )
        self.column_uses |= dict.fromkeys(self.targets, "the target")
        return Target(log_target=self.options.log_target, **described)

    def _only_chosen_classes(self) -> list[str]:
        """A warning of labels that may be slips of the hand."""
        rows, chosen = self.train.targets, self.train.were_chosen
        if self.task != "classification" or not chosen.any():
            return []
        known = set(map(category_key, cells.distinct(rows.select(~chosen)[self.targets[0]])[0]))
        new = [
            cell
            for cell in cells.distinct(rows.select(chosen)[self.targets[0]])[0]
            if category_key(cell) not in known
        ]
        return (
            [f"Only chosen rows have these labels, which become new classes: {listing(new)}."]
            if new
            else []
        )

    def _hold_out(self, duplicates: Duplicates) -> tuple[Assignment, Relations]:
        options, sample, decimal = self.options, self.train.sample, self.decimals["train"]
        ids, times = ([name] if name else [] for name in (options.group, options.time))
        hidden: dict[str, float] = {}
        if not (ids or times or options.random_split):
            others = [name for name in self.names if name not in (*self.targets, options.weight)]
            times = [name for name in others if may_be_time(sample, name, decimal)]
            unused = [name for name in others if name not in duplicates.columns]
            ids = [n for n in unused if may_be_id(sample, n, was_dropped=n not in self.inputs)]
            ids, hidden = self.checked_guesses(ids, times)
            times = list(hidden)
        parts = {}
        for split, part in self.parts.items():
            keys = None
            if duplicates.keys and not options.random_split:
                part.table.check_has(duplicates.columns)
                keys = partial(duplicates.keys, decimal=self.decimals[split])
            parts[split] = SourceRows(len(part), part.blocks, keys, part.were_chosen)
        readers = {name: time_reader(sample, name, decimal, options.date_order) for name in times}
        y = targets.encode_target(self.train.targets, self.target, decimal)
        chosen, found = HoldingOut(parts, ids, readers, options).assign(y, hidden, self._generator)
        if duplicates.keys is None:
            remark = (
                "Rows with equal inputs are replicates, so each counts as an example of its own."
            )
            chosen = replace(chosen, remarks=[*chosen.remarks, remark])
        return chosen, found

    def _stream(self, split: str, spec: FromTable) -> Iterator[Examples]:
        self.parts[split].table.check_has(spec.input_names)
        for block in self.parts[split].blocks():
            y = targets.encode_target(block, spec, self.decimals[split])
            for inputs in spec.for_packing(block, self.decimals[split]):
                yield inputs | {"y": y[: count(inputs)]}
                y = y[count(inputs) :]
