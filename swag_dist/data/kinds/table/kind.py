"""A table of numbers, categories and dates."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.config.schema import AugmentConfig
from swag_dist.data.copies import keys_of, repeat_by_chance, scrambled
from swag_dist.data.examples import NEW, Examples, Keys
from swag_dist.data.kinds.table import features, histograms, interface
from swag_dist.data.kinds.table.cells import TableRows
from swag_dist.data.kinds.table.encoding import Column, encode
from swag_dist.data.kinds.table.holding_out import may_be_time
from swag_dist.data.kinds.table.packing import Copies, TableReader, is_among
from swag_dist.data.kinds.table.reading import FromTable
from swag_dist.data.kinds.table.relations import drifts_steadily
from swag_dist.data.kinds.table.targets import encode_target
from swag_dist.data.labels import category_key, fold
from swag_dist.data.options import ProgressCallback, SourceOptions
from swag_dist.data.spec import Category, Field, GraphInput, Histogram, Source, Spec
from swag_dist.errors import UsageError, listing

if TYPE_CHECKING:
    import torch

    from swag_dist.data.batch import Batch, Transform

_LATER_SPANS, _LATER_DAYS = 20, 36_525  # up to which a time is merely later, and not `unseen`


@lru_cache(maxsize=4096)
def _name_keys(*names: str) -> Keys:
    return keys_of(category_key(name).encode() for name in names)


class Table(FromTable):
    """`x` has one number for each of `columns`. The model gets each category as an indicator."""

    title, suits_folds = "a table", True

    kind: str = "table"
    columns: list[Column]

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        return FeatureReader(path, options).source()

    def encode(self, block: TableRows, mark: str) -> Examples:
        x, new = encode(block, self.columns, mark)
        return {"x": x, NEW: new}

    def for_packing(self, block: TableRows, mark: str) -> Iterator[Examples]:
        yield {"x": encode(block, self.columns, mark)[0]}

    def measured(self, examples: Examples) -> NDArray[Any]:
        return examples["x"]

    @property
    def feature_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def constant_features(self) -> list[str]:
        """None, as constant columns are left out."""
        return []

    @property
    def input_names(self) -> list[str]:
        return list(dict.fromkeys(self.feature_names))

    @property
    def numeric_names(self) -> list[str]:
        values = [own for own in self.columns if own.part == "value"]
        return [own.name for own in values if not (own.categories or own.is_date)]

    @property
    def meaning(self) -> list[Any]:
        return [*super().meaning, [(column.name, column.categories) for column in self.columns]]

    def example_keys(self, examples: Examples) -> Keys:
        return _row_keys(examples["x"], self.columns)

    @property
    def table_inputs(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.table_inputs,)

    def _spans(self) -> list[tuple[Column, range]]:
        """Each column with its positions among the model's inputs."""
        ends = accumulate(column.width for column in self.columns)
        return [
            (own, range(end - own.width, end)) for own, end in zip(self.columns, ends, strict=True)
        ]

    def quantiles(self) -> dict[int, list[float]]:
        found = {}
        for (column, span), mean, std in zip(self._spans(), self.mean, self.std, strict=True):
            if std and column.knots:
                found[span.start] = [(knot - mean) / std for knot in column.knots]
        return found

    def categories(self) -> list[Category]:
        return [
            Category(own.name, own.categories, span)
            for own, span in self._spans()
            if own.categories
        ]

    def time_inputs(self) -> list[int]:
        return [
            span[-1]
            for own, span in self._spans()
            if own.part == "value" and (own.is_date or own.is_time)
        ]

    def date_order(self, column: str) -> str | None:
        return next(
            (own.date_order for own in self.columns if fold(own.name) == fold(column)), None
        )

    def column_inputs(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for column, span in self._spans():
            found.setdefault(column.name, []).extend(span)
        return found

    def histograms(self) -> list[Histogram]:
        return histograms.described(self.columns)

    def bins(self, examples: Examples) -> list[NDArray[np.intp]]:
        return histograms.bins(examples, self.columns)

    def shown(self, example: Examples) -> str:
        """The values furthest from their means come first."""
        cells = []
        for column, value, mean, std in zip(
            self.columns, example["x"][0], self.mean, self.std, strict=True
        ):
            if column.categories:
                cells.append((1.0, f"{column.name} {[*column.categories, '(new)'][int(value)]}"))
            elif column.part == "value" and not column.is_date:
                cells.append((abs(value - mean) / (std or 1), f"{column.name} {value:g}"))
        return listing([text for _, text in sorted(cells, reverse=True)], 6)

    def transform(self, device: "torch.device", augmentation: AugmentConfig) -> "Transform":
        import torch

        from swag_dist.data.batch import standardiser

        standardised = standardiser(self.mean, self.std, device)
        limits = [math.inf if column.latest is None else column.latest for column in self.columns]
        latest = torch.tensor(limits, dtype=torch.float64, device=device)
        # For each of the model's inputs, its column, and the category that it marks or -1.
        pairs = [
            (index, code if column.categories else -1)
            for index, column in enumerate(self.columns)
            for code in range(column.width)
        ]
        sources, codes = torch.tensor(pairs, device=device).T.contiguous()
        is_number, has_categories = codes < 0, any(column.categories for column in self.columns)

        def transform(batch: "Batch", uniforms: NDArray[Any] | None) -> "Batch":
            x = standardised(batch["x"].minimum(latest))
            if has_categories:
                marks = batch["x"].index_select(1, sources) == codes
                x = x.index_select(1, sources).where(is_number, marks)
            return batch | {"x": x}

        return transform

    def takes(self, other: Spec) -> bool:
        def described(spec: Table) -> list[Any]:
            return [column.model_dump(exclude={"fill"}) for column in spec.columns]

        return isinstance(other, Table) and described(other) == described(self)

    def from_packed(self, examples: Examples) -> Examples:
        """A new category was packed without a code."""
        is_category = [bool(column.categories) for column in self.columns]
        return examples | {NEW: (examples["x"] < 0) & is_category}

    def limits(self) -> tuple[NDArray[Any], NDArray[Any]] | None:
        if (found := super().limits()) is None:
            return None
        least, most = found
        for index, (column, low, high) in enumerate(
            zip(self.columns, self.low, self.high, strict=True)
        ):
            if column.categories or column.part != "value":
                least[index], most[index] = -np.inf, np.inf
            elif column.is_date:
                most[index] = high + _LATER_DAYS
            elif column.is_time:
                most[index] = high + max(abs(high), _LATER_SPANS * (high - low))
        return least, most

    def row_schema(self) -> dict[str, dict[str, Any]]:
        return super().row_schema() | interface.row_schema(self.columns)

    def example_row(self) -> dict[str, Any]:
        return super().example_row() | interface.example_row(self.columns)

    def graph_inputs(self) -> dict[str, GraphInput]:
        return interface.graph_inputs(self.columns)

    def from_graph(self, given: "Batch") -> tuple["Batch", "torch.Tensor"]:
        x, is_new = interface.encode_in_graph(given, self.columns)
        return {"x": x}, is_new

    def made_up(self, count: int, generator: np.random.Generator) -> tuple[Examples, Examples]:
        given, rows = interface.made_up(self.columns, count, generator)
        return given, Table.encode(self, rows, ".")


def _row_keys(x: NDArray[Any], columns: Sequence[Column]) -> Keys:
    """The same for a row in any pack, which may number its categories and fill its gaps otherwise."""
    gaps = {
        own.name: values == 1 for own, values in zip(columns, x.T, strict=True) if own.part == "gap"
    }
    total = np.zeros(len(x), np.uint64)
    for column, values in zip(columns, x.T, strict=True):
        if column.part not in ("value", "word"):
            continue
        if column.categories:
            keys = _name_keys(*column.categories, "")[values.astype(int)]  # the last is for -1
        else:
            keys = np.where(gaps.get(column.name, False), np.inf, values + 0.0).view(np.uint64)
        total += scrambled(scrambled(keys) ^ _name_keys(column.name + (column.word or "")))
    return total


class FeatureReader(TableReader):
    """Makes features of a table's columns."""

    def source(self) -> Source:
        self.types = {name: self.type_of(name) for name in self.inputs}
        return super().source()

    def _features(self, rows: TableRows) -> tuple[list[Column], dict[str, features.Feature]]:
        options, mark, found = self.options, self.marks["train"], {}
        for name in sorted(self.inputs, key=fold):  # so that the file's order changes nothing
            if is_among(name, [options.text]) and options.backbone:
                found[name] = features.Feature([], "text")
            elif is_among(name, [options.text]):
                found[name] = features.worded(rows, name)
            elif self.types[name] == "number":
                is_time = is_among(name, [options.time])
                forced = is_time or is_among(name, options.numeric)
                is_time = is_time or may_be_time(rows, name, mark)
                found[name] = features.numeric(rows, name, mark, forced=forced, is_time=is_time)
            elif self.types[name] == "date":
                order = features.date_order(self.train.sample, name, options.date_order)
                found[name] = features.dated(rows, name, order)
            else:
                forced = is_among(name, options.categorical)
                found[name] = features.categorical(rows, name, forced=forced)
        columns = [column for own in found.values() for column in own.columns]
        if not columns and not options.backbone:
            reasons = listing(f"{name} is {own.description}" for name, own in found.items())
            raise UsageError(f"No column is left to predict from: {reasons}.")
        return columns, found

    def copies(self) -> Copies:
        """The splits aren't known yet, so for this the features are fitted to all rows."""
        sample, mark = self.train.sample, self.marks["train"]
        columns = self._features(sample)[0]

        def keys(block: TableRows, mark: str) -> Keys:
            return _row_keys(encode(block, columns, mark)[0], columns)

        x, y = encode(sample, columns, mark)[0], encode_target(sample, self.target, mark)
        names = list(dict.fromkeys(column.name for column in columns))
        return Copies(names, None if repeat_by_chance(x, y) else keys)

    def fit(self, fields: dict[str, Any], is_training: NDArray[np.bool_]) -> FromTable:
        columns = self.fit_columns(fields, is_training)
        inputs = {"x": Field(dtype="float64", shape=[len(columns)])}
        return Table(inputs=inputs, columns=columns, **fields)

    def fit_columns(self, fields: dict[str, Any], is_training: NDArray[np.bool_]) -> list[Column]:
        training, mark = self.train.sample_of(is_training), self.marks["train"]
        columns, found = self._features(training)
        for name, feature in found.items():
            self.notes[name] = feature.description
            self.warnings += feature.warnings
        if not columns:
            return []
        x, y = encode(training, columns, mark)[0], encode_target(training, self.target, mark)
        if not self.target.target_shape:
            self.warnings += features.leak_warnings(x, y, columns)
        for column, values in zip(columns, x.T, strict=True):
            is_time = column.is_date or column.name == fields["table"].time
            if is_time and column.part == "value" and not drifts_steadily(values, y):
                column.latest = float(values.max())
        if not self.train.is_whole and any(column.pooled for column in columns):
            columns = features.with_all_pooled(columns, self.train.blocks(is_training))
        return columns
