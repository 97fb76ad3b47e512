"""A table of numbers, categories and dates."""

import math
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables import histograms, interface
from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.tables.encoding import Column, category_codes, encode, row_keys
from swag_dist.automl.tables.feature_reader import FeatureReader
from swag_dist.automl.tables.reading import FromTable
from swag_dist.automl.tables.targets import is_row_of_units
from swag_dist.errors import listing
from swag_dist.training.config.sections.data import AugmentConfig
from swag_dist.training.data.examples import NEW, Examples, Keys
from swag_dist.training.data.labels import normalize_label
from swag_dist.training.data.options import ProgressCallback, SourceOptions
from swag_dist.training.data.schema.drift import Histogram
from swag_dist.training.data.schema.graph import GraphInput
from swag_dist.training.data.schema.inputs import Category, Field
from swag_dist.training.data.spec import Source, Spec

if TYPE_CHECKING:
    import torch

    from swag_dist.training.data.batch import Batch, Transform

_LATER_SPANS, _LATER_DAYS = 20, 36_525  # up to which a time is merely later, and not `unseen`


class Table(FromTable):
    """The kind of data that a table is.

    `x` has one number for each of `columns`. The model gets each category one-hot.
    """

    title, suits_folds = "a table", True

    kind: str = "table"
    columns: list[Column]

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        return _TableReader(path, options).source()

    def encode(self, block: TableRows, decimal: str) -> Examples:
        x, new = encode(block, self.columns, decimal)
        return {"x": x, NEW: new}

    def for_packing(self, block: TableRows, decimal: str) -> Iterator[Examples]:
        yield {"x": encode(block, self.columns, decimal)[0]}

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
        values = [column for column in self.columns if column.part == "value"]
        return [column.name for column in values if not (column.categories or column.is_date)]

    @property
    def date_names(self) -> list[str]:
        return list(dict.fromkeys(column.name for column in self.columns if column.is_date))

    @property
    def percent_names(self) -> list[str]:
        return super().percent_names + [
            column.name for column in self.columns if column.unit == "%"
        ]

    def begins_with_units(self, block: TableRows) -> bool:
        numeric = self.numeric_names + self.date_names
        categorical = {
            column.name: column
            for column in self.columns
            if column.categories and column.name not in numeric
        }

        def is_usual(name: str, cell: str) -> bool:
            return not category_codes(block.with_only(name, [cell]), categorical[name])[1][0]

        return is_row_of_units(block, numeric, list(categorical), is_usual)

    @property
    def meaning(self) -> list[Any]:
        return [*super().meaning, [(column.name, column.categories) for column in self.columns]]

    def example_keys(self, examples: Examples) -> Keys:
        return row_keys(examples["x"], self.columns)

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
            (column, range(end - column.width, end))
            for column, end in zip(self.columns, ends, strict=True)
        ]

    def quantiles(self) -> dict[int, list[float]]:
        found = {}
        for (column, span), mean, std in zip(self._spans(), self.mean, self.std, strict=True):
            if std and column.knots:
                found[span.start] = [(knot - mean) / std for knot in column.knots]
        return found

    def categories(self) -> list[Category]:
        return [
            Category(column.name, column.categories, span)
            for column, span in self._spans()
            if column.categories
        ]

    def time_inputs(self) -> list[int]:
        return [
            span[-1]
            for column, span in self._spans()
            if column.part == "value" and (column.is_date or column.is_time)
        ]

    def date_order(self, column: str) -> str | None:
        return next(
            (
                entry.date_order
                for entry in self.columns
                if normalize_label(entry.name) == normalize_label(column)
            ),
            None,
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
        """Describe a row for the report. The values furthest from their means come first."""
        cells = []
        for column, value, mean, std in zip(
            self.columns, example["x"][0], self.mean, self.std, strict=True
        ):
            if column.categories and column.part == "value":
                cells.append((1.0, f"{column.name} {[*column.categories, '(new)'][int(value)]}"))
            elif column.part == "value" and not column.is_date:
                cells.append((abs(value - mean) / (std or 1), f"{column.name} {value:g}"))
        return listing([text for _, text in sorted(cells, reverse=True)], 6)

    def transform(self, device: "torch.device", augmentation: AugmentConfig) -> "Transform":
        import torch

        from swag_dist.training.data.batch import standardiser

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
            stored = {"name", "part", "categories", "word", "position", "unit", "is_date", "zone"}
            return [column.model_dump(include=stored) for column in spec.columns]

        return isinstance(other, Table) and described(other) == described(self)

    def from_packed(self, examples: Examples) -> Examples:
        """Mark the new categories among packed rows, which were stored without a code."""
        is_category = [
            bool(column.categories) and column.part == "value" for column in self.columns
        ]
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
            elif column.unseen_after is not None:
                most[index] = column.unseen_after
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


class _TableReader(FeatureReader):
    def fit(self, fields: dict[str, Any], is_training: NDArray[np.bool_]) -> Table:
        columns = self.fit_columns(fields, is_training)
        inputs = {"x": Field(dtype="float64", shape=[len(columns)])}
        return Table(inputs=inputs, columns=columns, **fields)
