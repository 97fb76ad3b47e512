"""A table as a source. One pass chooses the splits and keeps a sample, and a second encodes the rows.

All that is learned about the features comes from the training rows of that sample.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from swag_dist.data.index import Examples, Field, Spec, TableForm
from swag_dist.data.packing import Source, Stream, held_out_sizes
from swag_dist.data.source_options import SourceOptions
from swag_dist.data.tables import cells, dates, features, holding_out, targets
from swag_dist.data.tables.csv_file import ENCODINGS
from swag_dist.data.tables.encoding import encode
from swag_dist.data.tables.files import Table, open_table
from swag_dist.data.tables.leaks import leak_warnings
from swag_dist.data.tables.rows import TableRows, fold
from swag_dist.data.tables.text import fit_text, tokenise
from swag_dist.errors import UsageError, listing
from swag_dist.keys import derive_seed

_SAMPLE_CELLS, _LEAST_SAMPLE = 1_000_000, 10_000
_ROW = "row\0"  # each sampled row's place among the file's, as a column that no file can have


@dataclass(frozen=True)
class _Pass:
    """One reading of a table: a random sample of its rows, and a few columns of all of them."""

    sample: TableRows
    whole: TableRows


def _read(table: Table, whole_keys: set[str], generator: np.random.Generator) -> _Pass:
    limit, share = max(_LEAST_SAMPLE, _SAMPLE_CELLS // len(table.names)), 1.0
    sampled: list[TableRows] = []
    wholes, rows = [], 0
    for block in table.blocks():
        block.columns[_ROW] = np.arange(rows, rows := rows + len(block))
        wholes.append(
            TableRows(block.origin, block.positions, {k: block.columns[k] for k in whole_keys})
        )
        sampled.append(block.select(generator.random(len(block)) < share))
        if sum(map(len, sampled)) > 2 * limit:
            sampled, share = (
                [own.select(generator.random(len(own)) < 0.5) for own in sampled],
                share / 2,
            )
    if not rows:
        raise UsageError(f"{table.path} has a header, but no rows.")
    return _Pass(TableRows.join(sampled), TableRows.join(wholes))


class _TableReader:
    """Works out a table's Source step by step. `notes` are what `pack` prints of it."""

    def __init__(self, path: Path, test: Path | None, options: SourceOptions) -> None:
        self.options, self.notes, self.warnings = options, dict[str, str](), list[str]()
        self._generator = np.random.default_rng(derive_seed(options.seed, "split"))
        named = [*options.target, *options.drop, *options.categorical, *options.numeric]
        named += filter(None, (options.text, options.group, options.time))
        encodings = [options.encoding] if options.encoding else ENCODINGS
        train = open_table(path, named, encodings, header=not options.no_header)
        if not options.target:
            raise UsageError(
                f"Name the column to predict with --target: {listing(train.names.values(), 30)}."
            )
        self.targets = list(dict.fromkeys(train.names[fold(name)] for name in options.target))
        unused = set(map(fold, [*options.drop, *self.targets, options.group or ""]))
        self.inputs = [name for key, name in train.names.items() if key not in unused]
        if options.text:
            self.inputs = [name for name in self.inputs if fold(name) == fold(options.text)]
        if not self.inputs or set(map(fold, self.targets)) & set(map(fold, options.drop)):
            raise UsageError(
                f"{path} needs the target and at least one more column that isn't dropped."
            )
        self.tables = {"train": train}
        if test is not None:
            self.tables["test"] = open_table(
                test, self.targets, encodings, header=not options.no_header
            )
        for table in self.tables.values():
            if not options.encoding and not table.encoding.startswith("utf"):
                self.warnings.append(
                    f"{table.path.name} isn't UTF-8, and was read as {table.encoding}. If its words "
                    "look wrong above, name its --encoding."
                )

    def source(self) -> Source:
        options, train = self.options, self.tables["train"]
        keys = set(map(fold, self.targets))
        apart = {fold(name) for name in (options.group, options.time) if name}
        passes = {
            split: _read(table, keys | (apart if table is train else set()), self._generator)
            for split, table in self.tables.items()
        }
        sample = passes["train"].sample
        self.task = options.task or targets.guess_task(
            sample, self.targets, categorical=bool(keys & set(map(fold, options.categorical)))
        )
        self._check_task()
        kinds = {} if options.text else {name: self._kind(sample, name) for name in self.inputs}
        numeric = [name for name, kind in kinds.items() if kind == "number"]
        numeric += self.targets if self.task == "regression" else []
        marks = {}
        for split, table in self.tables.items():
            own = [name for name in numeric if fold(name) in table.names]
            marks[split] = cells.decimal_mark(
                [passes[split].sample], own, table.delimiter, options.decimal
            )
        present = {split: self._with_target(split, own.whole) for split, own in passes.items()}
        labelled = {split: own.whole.select(present[split]) for split, own in passes.items()}

        spec = self._target_spec(labelled, sample, marks["train"])
        owners = self._owners(labelled["train"], spec, marks["train"])
        is_training = present["train"].copy()
        is_training[is_training] = owners == 0
        training = sample.select(is_training[sample.columns[_ROW]])
        if options.text:
            spec = self._text_spec(spec, training)
        else:
            spec = self._feature_spec(spec, training, sample, kinds, marks["train"])
        streams = {
            split: Stream(
                len(labelled[split]), self._stream(table, present[split], spec, marks[split])
            )
            for split, table in self.tables.items()
        }
        notes = [(name, self.notes.get(name, "left out")) for name in train.names.values()]
        return Source(spec, streams, owners, notes, self.warnings)

    def _check_task(self) -> None:
        if self.task == "segmentation":
            raise UsageError("--task segmentation takes folders of images and masks, not a table.")
        if self.task == "classification" and len(self.targets) > 1:
            raise UsageError(
                "Several targets make a regression or, if each is 0 or 1, --task multilabel."
            )
        if self.options.log_target and self.task != "regression":
            raise UsageError(
                f"--log-target needs --task regression, but this is taken for {self.task}."
            )

    def _is_forced(self, name: str, flag: Any) -> bool:
        return fold(name) in map(fold, flag)

    def _kind(self, sample: TableRows, name: str) -> features.Kind:
        if self._is_forced(name, self.options.categorical):
            return "text"
        return (
            "number"
            if self._is_forced(name, self.options.numeric)
            else features.kind_of(sample, name)
        )

    def _with_target(self, split: str, whole: TableRows) -> NDArray[np.bool_]:
        gaps = targets.target_gaps(self.task, len(self.targets))
        if self._is_forced(self.targets[0], self.options.categorical):
            gaps = {""}
        present, path = targets.has_target(whole, self.targets, gaps), self.tables[split].path
        if not present.any():
            raise UsageError(f"No row of {path} has a value for {listing(self.targets)}.")
        if not present.all():
            self.warnings.append(
                f"{(~present).sum():,} of the {len(present):,} rows of {path.name} have no target, and "
                f"are left out. The first is {whole.where(int(present.argmin())).rpartition(', ')[2]}."
            )
        return present

    def _target_spec(self, labelled: Mapping[str, TableRows], sample: TableRows, mark: str) -> Spec:
        spellings = features.Spellings()
        if self.task != "regression" and len(self.targets) == 1:
            for rows in labelled.values():
                targets.count_classes(
                    spellings, rows, self.targets[0], sets=self.task == "multilabel"
                )
            self.warnings += spellings.merged(self.targets[0])
        classes = spellings.names(spellings.counts)
        described = targets.describe_target(self.task, self.targets, classes, sample, mark)
        self.notes |= dict.fromkeys(self.targets, "the target")
        train = self.tables["train"]
        width = len(train.names) if self.options.no_header else None
        return Spec(
            kind="features",
            inputs={},
            table=TableForm(encoding=train.encoding, headerless_columns=width),
            log_target=self.options.log_target,
            **described,
        )

    def _owners(self, rows: TableRows, spec: Spec, mark: str) -> holding_out.Owners:
        options = self.options
        asked = {"validation": options.validation_size, "test": options.test_size}
        sizes = held_out_sizes(
            len(rows), {n: size for n, size in asked.items() if n not in self.tables}
        )
        if options.group:
            values, group = cells.distinct(rows[options.group])
            keys = pd.factorize(np.array(list(map(cells.category_key, values)), dtype=object))[0]
            shuffled = self._generator.permutation(len(values))[keys][group]
            self.notes[self.tables["train"].names[fold(options.group)]] = (
                "the groups that stay together"
            )
            return holding_out.last_first(shuffled, sizes, options.group)
        if options.time:
            return holding_out.last_first(
                self._times(rows, options.time, mark), sizes, options.time
            )
        y = targets.encode_target(rows, spec, mark)
        return holding_out.stratified(y[:, 0] if y.ndim > 1 else y, sizes, self._generator)

    def _times(self, rows: TableRows, name: str, mark: str) -> NDArray[Any]:
        if features.kind_of(rows, name) == "number":
            times = cells.numbers(rows, name, mark)
        else:
            times = dates.days(rows, name, features.date_order(rows, name, self.options.date_order))
        for row in np.flatnonzero(np.isnan(times))[:1].tolist():
            raise cells.missing(rows, row, name)
        return times

    def _text_spec(self, spec: Spec, training: TableRows) -> Spec:
        (name,) = self.inputs
        text, inputs, self.notes[name] = fit_text(
            name, self.options.tokenizer or "", cells.texts(training[name])
        )
        return spec.model_copy(update={"kind": "fields", "inputs": inputs, "text": text})

    def _feature_spec(
        self,
        spec: Spec,
        training: TableRows,
        sample: TableRows,
        kinds: Mapping[str, str],
        mark: str,
    ) -> Spec:
        options, columns = self.options, []
        for name in sorted(self.inputs, key=fold):  # so that the file's order changes nothing
            if kinds[name] == "number":
                forced = self._is_forced(name, [*options.numeric, options.time or ""])
                feature = features.numeric(training, name, mark, forced=forced)
            elif kinds[name] == "date":
                feature = features.dated(
                    training, name, features.date_order(sample, name, options.date_order)
                )
            else:
                feature = features.categorical(
                    training, name, forced=self._is_forced(name, options.categorical)
                )
            columns += feature.columns
            self.notes[name] = feature.description
            self.warnings += feature.warnings
        if not columns:
            reasons = listing(f"{name} is {self.notes[name]}" for name in self.inputs)
            raise UsageError(f"No column is left to predict from: {reasons}.")
        if not spec.target_shape:
            y = targets.encode_target(training, spec, mark)
            self.warnings += leak_warnings(encode(training, columns, mark)[0], y, columns)
        inputs = {"x": Field(dtype="float64", shape=[len(columns)])}
        return spec.model_copy(update={"inputs": inputs, "columns": columns})

    def _stream(
        self, table: Table, present: NDArray[np.bool_], spec: Spec, mark: str
    ) -> Iterator[Examples]:
        if lacking := [name for name in spec.input_names if fold(name) not in table.names]:
            raise UsageError(f"{table.path} has no column {listing(map(repr, lacking))}.")
        done = 0
        for whole in table.blocks():
            if not len(block := whole.select(present[done : (done := done + len(whole))])):
                continue
            if spec.text:
                length = spec.inputs["input_ids"].shape[0]
                inputs = tokenise(cells.texts(block[spec.text.column]), spec.text, length)
            else:
                inputs = {"x": encode(block, spec.columns or [], mark)[0]}
            yield inputs | {"y": targets.encode_target(block, spec, mark)}


def read_table(path: Path, test: Path | None, options: SourceOptions) -> Source:
    if bool(options.text) != bool(options.tokenizer):
        raise UsageError(
            "--text and --tokenizer go together: a column, and a Hugging Face model. To model the "
            "text itself, add --task language_model."
        )
    if options.group and options.time:
        raise UsageError("Rows are held out by --group or by --time, not by both.")
    return _TableReader(path, test, options).source()
