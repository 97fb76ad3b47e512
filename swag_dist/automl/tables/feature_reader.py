"""`FeatureReader`: makes the model's inputs of a table's columns, by what their values show."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables import cells, features, guesses, leaks, rare_values
from swag_dist.automl.tables.cells import TableForm, TableRows
from swag_dist.automl.tables.encoding import Column, encode, row_keys
from swag_dist.automl.tables.features import Feature
from swag_dist.automl.tables.holding_out import id_keys, time_reader
from swag_dist.automl.tables.names import is_named_as_calendar
from swag_dist.automl.tables.order import order_helps
from swag_dist.automl.tables.packing import Duplicates, TableReader
from swag_dist.automl.tables.relations import drifts_steadily, one_of_each, trend
from swag_dist.automl.tables.targets import encode_target
from swag_dist.errors import UsageError, listing
from swag_dist.training.data import evidence
from swag_dist.training.data.duplicates import scrambled
from swag_dist.training.data.evidence import Probe
from swag_dist.training.data.examples import Keys
from swag_dist.training.data.labels import normalize_label
from swag_dist.training.data.replicates import are_replicates, repeat_often, sampled_probe
from swag_dist.training.data.rounding import coarse
from swag_dist.training.data.spec import Source


def _columns_of(found: dict[str, Feature]) -> list[Column]:
    return [column for feature in found.values() for column in feature.columns]


class FeatureReader(TableReader):
    """Turns a table's columns into the model's inputs.

    The split is chosen on a plain reading of all rows, and the features are then fitted to the training rows.
    """

    def source(self) -> Source:
        self.types = {name: self.type_of(name) for name in self.inputs}
        return super().source()

    def _is_time(self, name: str) -> bool:
        return name == self.options.time or guesses.may_be_time(
            self.train.sample, name, self.decimals["train"]
        )

    def _numbers(self, rows: TableRows, name: str) -> NDArray[np.float64]:
        unit = features.unit_of(self.train.sample, name, self.decimals["train"])
        return cells.numbers_and_words(rows, name, self.decimals["train"], unit)[0]

    @cached_property
    def _counters(self) -> list[str]:
        """The columns that only count the rows. Each file may start again, and a duplicate row repeat."""
        sample, found = self.train.sample, []
        keys = np.zeros(len(sample), np.uint64)
        for column in sample.columns.values():
            keys = scrambled(keys + cells.distinct(column)[1].astype(np.uint64))
        rows = np.sort(one_of_each(keys))
        rows = rows[self.train.sampled(self.train.rows)[rows] < self.train.table.files[0][1]]
        for name in self.inputs:
            if self.types[name] == "number" and name not in self.options.numeric:
                values = self._numbers(sample, name)
                if evidence.counts_rows(values[rows]) and not self._is_time(name):
                    found.append(name)
        others = (name for name in self.inputs if name not in found)
        has_more = any(self.types[name] != "text" or self._is_usable_text(name) for name in others)
        return found if has_more else []

    def _is_usable_text(self, name: str) -> bool:
        sample = self.train.sample
        repeats = len(cells.distinct(sample[name])[0]) < len(sample)
        return repeats or name == self.options.text or rare_values.is_prose(sample, name)

    def plain_features(self, rows: TableRows, *, keeps_rare: bool = False) -> dict[str, Feature]:
        """What each input becomes without a look at the target."""
        options, decimal, found = self.options, self.decimals["train"], {}
        # Sorted, so that the file's order changes nothing.
        for name in sorted(self.inputs, key=lambda name: (normalize_label(name), name)):
            forced = name in options.categorical
            if name in self._counters:
                found[name] = Feature([], "left out: it counts the rows (--numeric keeps it)")
            elif name == options.text and options.backbone:
                found[name] = Feature([], "text")
            elif self.types[name] == "number":
                is_time = is_named_as_calendar(name) or self._is_time(name)
                found[name] = features.numeric(rows, name, decimal, is_time=is_time)
            elif self.types[name] == "date":
                order = features.date_order(self.train.sample, name, options.date_order)
                found[name] = features.dated(rows, name, order)
            elif name == options.text or (not forced and rare_values.is_prose(rows, name)):
                found[name] = rare_values.worded(rows, name)
            else:
                found[name] = features.categorical(rows, name, forced=forced, keeps_rare=keeps_rare)
        return found

    def _inputs_of(self, rows: TableRows, columns: list[Column]) -> NDArray[np.float64]:
        return encode(rows, columns, self.decimals["train"])[0]

    def _targets_of(self, rows: TableRows) -> NDArray[Any]:
        return encode_target(rows, self.target, self.decimals["train"])

    def order_helps(self, rows: TableRows, y: NDArray[Any]) -> bool:
        rows, y = rows.select(chosen := evidence.probed_rows(len(rows))), y[chosen]
        columns = _columns_of(self.plain_features(rows))
        return order_helps(Probe(self._inputs_of(rows, columns), columns, y))

    def settle_inputs(self) -> None:
        sample = self.train.sample
        columns = _columns_of(self.plain_features(sample, keeps_rare=True))
        x, y = self._inputs_of(sample, columns), self._targets_of(sample)
        for name in leaks.recoded_targets(sampled_probe(x, columns, y)[0], columns):
            if name not in (*self.options.numeric, *self.options.categorical, self.options.time):
                flag = "--numeric" if self.types[name] == "number" else "--categorical"
                self.column_uses[name] = (
                    f"left out: it is the target in another form ({flag} keeps it)"
                )
                self.inputs.remove(name)
        kept = [index for index, column in enumerate(columns) if column.name in self.inputs]
        self._columns, self._x, self._y = [columns[index] for index in kept], x[:, kept], y

    def duplicates(self) -> Duplicates:
        """Say how duplicate rows are recognised.

        Whole numbers that never repeat don't count, as a duplicate may have got a new id.
        """
        unique = {
            column.name
            for column, values in zip(self._columns, self._x.T, strict=True)
            if column.knots
            and not (column.is_date or column.is_time)
            and evidence.are_whole(values)
            and len(np.unique(values)) == len(values)
        }
        kept = [i for i, column in enumerate(self._columns) if column.name not in unique]
        if not kept or are_replicates(self._x[:, kept], [self._columns[i] for i in kept], self._y):
            kept = list(range(len(self._columns)))
            if not kept or are_replicates(self._x, self._columns, self._y):
                return Duplicates(self.used_names, None)
        columns = [self._columns[index] for index in kept]

        def keys(block: TableRows, decimal: str) -> Keys:
            return row_keys(encode(block, columns, decimal)[0], columns)

        return Duplicates(self.used_names, keys)

    @property
    def used_names(self) -> list[str]:
        return list(dict.fromkeys(column.name for column in self._columns))

    def checked_guesses(
        self, ids: list[str], times: list[str]
    ) -> tuple[list[str], dict[str, float]]:
        sample, decimal, read = (
            self.train.sample,
            self.decimals["train"],
            (self._x, self._columns, self._y),
        )
        ids, followed = [name for name in ids if name not in self._counters], {}
        for column, values in zip(self._columns, self._x.T, strict=True):
            name = column.name
            is_free = name not in (*self.options.categorical, *self.options.numeric, *times)
            may_be_id = column.part == "value" and is_free and evidence.are_whole(values)
            if may_be_id and guesses.holds_new_subjects(name, id_keys(sample, name), *read):
                ids.append(name)
        for name in times:
            with suppress(UsageError):  # a dropped column may hold anything
                moments = time_reader(sample, name, decimal, self.options.date_order)(sample)
                if not np.isnan(moments).all() and guesses.time_can_be_followed(
                    name, moments, *read
                ):
                    followed[name] = guesses.hidden_trend(name, moments, *read)
        return ids, followed

    def _with_rare_values(self, training: TableRows, rows: TableRows) -> dict[str, Feature]:
        """The plain features, and whatever else the independent `rows` among `training` show to matter."""
        found = self.plain_features(training)
        columns = _columns_of(found)
        probe = Probe(self._inputs_of(rows, columns), columns, self._targets_of(rows))
        for name, feature in found.items():
            if name == self.options.text or any(
                column.part == "word" for column in feature.columns
            ):
                continue
            if self.types[name] == "text":
                found[name] = self._rare_text(name, feature, training, rows, probe)
                continue
            is_open_question = self.types[name] == "number" and name not in self.options.numeric
            if not is_open_question or not feature.columns or feature.columns[0].is_time:
                continue
            if rare_values.are_labels(self._numbers(rows, name), name, probe):
                labels = rare_values.as_labels(training, name, self._numbers(training, name))
                remark = "; also as labels, as each has its own effect" if labels else ""
                found[name] = Feature(feature.columns + labels, feature.description + remark)
        return found

    def _rare_text(
        self, name: str, plain: Feature, training: TableRows, rows: TableRows, probe: Probe
    ) -> Feature:
        feature, forced = plain, name in self.options.categorical
        if rare_values.rare_values_matter(rows, name, training, probe):
            feature = features.categorical(training, name, forced=forced, keeps_rare=True)
        if forced or not rare_values.is_mostly_rare(training, name):
            return feature
        if not (within := rare_values.from_text(rows, name, probe)).columns:
            return feature
        described = "; ".join(part.description for part in (feature, within) if part.columns)
        return Feature(feature.columns + within.columns, described, feature.warnings)

    def _independent_rows(self, is_training: NDArray[np.bool_]) -> TableRows:
        """Some training rows, with only one of each group."""
        training = self.train.sample_of(is_training)
        if self.groups is not None:
            groups = self.train.sampled(self.groups)[self.train.sampled(is_training)]
            training = training.select(np.isin(np.arange(len(groups)), one_of_each(groups)))
        return training.select(evidence.probed_rows(len(training)))

    def fit_columns(self, fields: dict[str, Any], is_training: NDArray[np.bool_]) -> list[Column]:
        """Fit the columns to the training rows. It may set `repeats_by_chance` among the spec's `fields`."""
        training = self.train.sample_of(is_training)
        found = self._with_rare_values(training, self._independent_rows(is_training))
        for name, feature in found.items():
            self.column_uses[name] = feature.description
            self.warnings += feature.warnings
        if not (columns := _columns_of(found)):
            if self.options.backbone:
                return []
            reasons = listing(f"{name} is {feature.description}" for name, feature in found.items())
            raise UsageError(f"No column is left to predict from: {reasons}.")
        x, y = self._inputs_of(training, columns), self._targets_of(training)
        if not self.target.target_shape:
            self.warnings += leaks.leak_warnings(x, y, columns)
        may_be_pooled_alike = self.groups is None and not self.options.backbone
        fields["repeats_by_chance"] = repeat_often(x) and (
            fields["repeats_by_chance"] or (may_be_pooled_alike and are_replicates(x, columns, y))
        )
        for column, values in zip(columns, x.T, strict=True):
            if column.part == "value" and not column.categories:
                self._limit_time(column, values, x, columns, y, fields["table"])
        if not self.train.is_whole and any(column.pooled for column in columns):
            columns = features.with_all_pooled(columns, self.train.blocks(is_training))
        return columns

    def _limit_time(
        self,
        column: Column,
        values: NDArray[Any],
        x: NDArray[Any],
        columns: list[Column],
        y: NDArray[Any],
        form: TableForm,
    ) -> None:
        """Say what becomes of later values than training had, if the column grows with time."""
        last = coarse(float(values.max()), float(np.ptp(values)), math.ceil)
        is_followed = column.name == form.time
        if (column.is_date or is_followed) and not drifts_steadily(values, y):
            column.latest = last
        is_serial = evidence.are_whole(values) and (np.diff(values) > 0).all()
        is_chosen = form.time or form.groups or self.options.random_split
        if is_chosen or not (column.is_date or column.is_time or is_serial):
            return
        if trend(values, y) or guesses.hidden_trend(column.name, values, x, columns, y):
            column.unseen_after = last
