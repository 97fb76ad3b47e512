"""A table as a source: its target, then its splits, and then its features.

All that is learned about the features comes from the training rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from swag_dist.data.copies import example_keys, keys_of, repeat_by_chance
from swag_dist.data.decoding import is_unicode
from swag_dist.data.index import Examples, Field, Keys, Spec, TableForm
from swag_dist.data.packing import Source, Stream
from swag_dist.data.source_options import SourceOptions
from swag_dist.data.splitting import Assignment
from swag_dist.data.tables import cells, features, holding_out, targets
from swag_dist.data.tables.decimals import decimal_mark
from swag_dist.data.tables.encoding import encode
from swag_dist.data.tables.files import TypedTable, open_table
from swag_dist.data.tables.leaks import leak_warnings
from swag_dist.data.tables.relations import drifts_steadily
from swag_dist.data.tables.rows import TableRows, fold
from swag_dist.data.tables.sampling import SampledTable
from swag_dist.data.tables.text import fit_text, tokenise
from swag_dist.data.tables.totals import totals
from swag_dist.errors import UsageError, listing
from swag_dist.keys import derive_seed

_TEXTS_AT_A_TIME = 4096


def _is_among(name: str, names: Sequence[str | None]) -> bool:
    return fold(name) in map(fold, filter(None, names))


class _TableReader:
    """Works out a table's Source step by step. `notes` are what `pack` prints of it."""

    def __init__(self, path: Path, test: Path | None, options: SourceOptions) -> None:
        self.options, self.notes, self.warnings = options, dict[str, str](), list[str]()
        self._generator = np.random.default_rng(derive_seed(options.seed, "split"))
        named = [*options.target, *options.drop, *options.categorical, *options.numeric]
        named += filter(None, (options.text, options.group, options.time))
        opened = partial(open_table, encoding=options.encoding, header=not options.no_header)
        tables = {"train": (train := opened(path, named))}
        self.names = list(train.names.values())
        if not options.target:
            raise UsageError(
                f"Name the column to predict with --target: {listing(self.names, 30)}."
            )
        self.targets = list(dict.fromkeys(train.names[fold(name)] for name in options.target))
        unused = [*options.drop, *self.targets, options.group]
        self.inputs = [name for name in self.names if not _is_among(name, unused)]
        if options.text:
            self.inputs = [name for name in self.inputs if fold(name) == fold(options.text)]
        if not self.inputs or any(_is_among(name, options.drop) for name in self.targets):
            raise UsageError(
                f"{path} needs the target and at least one more column that isn't dropped."
            )
        if test is not None:
            tables["test"] = opened(test, self.targets, learned_encoding=train.encoding)
        for table in tables.values():
            if not options.encoding and not is_unicode(table.encoding):
                self.warnings.append(
                    f"{table.path.name} isn't UTF-8, and was read as {table.encoding}. If its words "
                    "look wrong above, name its --encoding."
                )
        keys = set(map(fold, self.targets))
        self.parts = {
            name: SampledTable(own, keys, self._generator) for name, own in tables.items()
        }
        self.train = self.parts["train"]

    def source(self) -> Source:
        self.kinds = {} if self.options.text else {name: self._kind(name) for name in self.inputs}
        form = self._form()
        for split, part in self.parts.items():
            is_total = totals(
                part.targets[self.targets[0]], part.labelled_as_total, self.marks[split]
            )
            self._leave_out(part, is_total, "are totals of others")
        self._choose_task()
        spec, chosen = self._hold_out(self._target_spec(form))
        is_training = chosen.owners["train"] == 0
        spec = (
            self._text_spec(spec, is_training)
            if self.options.text
            else self._feature_spec(spec, is_training)
        )
        for name in spec.table.groups if spec.table else ():
            self.notes[name] = "the groups that stay together"
        streams = {
            split: Stream(len(part), self._stream(split, spec))
            for split, part in self.parts.items()
        }
        notes = [(name, self.notes.get(name, "left out")) for name in self.names]
        return Source(spec, streams, chosen, notes, self.warnings)

    def _kind(self, name: str) -> features.Kind:
        options, sample, table = self.options, self.train.sample, self.train.table
        if _is_among(name, options.categorical):
            return "text"
        if _is_among(name, options.numeric):
            return "number"
        kind = features.kind_of(sample, name)
        if kind != "number" or _is_among(name, [options.time]):
            return kind
        is_typed = isinstance(table, TypedTable)
        if isinstance(table, TypedTable) and pa.types.is_dictionary(table.schema.field(name).type):
            return "text"
        are_names = features.are_codes(sample, name, typed=is_typed) or features.are_ids(
            sample, name
        )
        return "text" if are_names else "number"

    def _form(self) -> TableForm:
        """Also finds each file's decimal mark."""
        numeric = [name for name, kind in self.kinds.items() if kind == "number"]
        if self.options.task in (None, "regression"):
            numeric += [name for name in self.targets if self._kind(name) == "number"]
        form, self.marks = None, {}
        for split, part in self.parts.items():
            table = part.table
            own = [name for name in numeric if fold(name) in table.names]
            mark = decimal_mark([part.sample], own, table.delimiter, self.options.decimal, form)
            self.marks[split] = mark or "."
            form = form or TableForm(
                encoding=table.encoding,
                delimiter=table.delimiter,
                decimal=mark,
                headerless_columns=len(self.names) if self.options.no_header else None,
            )
        assert form is not None
        return form

    def _leave_out(self, part: SampledTable, rows: NDArray[np.bool_], why: str) -> None:
        if rows.any():
            self.warnings.append(
                f"{rows.sum():,} of the {len(rows):,} rows of {part.table.path.name} {why}, and are left "
                f"out. The first is {part.targets.where(int(rows.argmax())).rpartition(', ')[2]}."
            )
            part.keep(~rows)

    def _choose_task(self) -> None:
        """Also leaves out the rows that have no target for it."""
        options, first = self.options, self.targets[0]
        self.task = options.task or targets.guess_task(
            self.train.sample, self.targets, categorical=self._kind(first) == "text"
        )
        if self.task == "segmentation":
            raise UsageError("--task segmentation takes folders of images and masks, not a table.")
        if self.task == "classification" and len(self.targets) > 1:
            raise UsageError(
                "Several targets make a regression or, if each is 0 or 1, --task multilabel."
            )
        if options.log_target and self.task != "regression":
            raise UsageError(
                f"--log-target needs --task regression, but this is taken for {self.task}."
            )
        gaps, ignored = targets.target_gaps(self.task, len(self.targets)), set[str]()
        if _is_among(first, options.categorical):
            gaps = {""}
        elif self.task == "classification":
            ignored = targets.ignored_class(self.train.sample, first, None)
        ignored = ignored if options.ignore is None else {str(options.ignore)}
        for part in self.parts.values():
            present = targets.has_target(part.targets, self.targets, gaps | ignored)
            if not present.any():
                raise UsageError(
                    f"No row of {part.table.path} has a value for {listing(self.targets)}."
                )
            self._leave_out(part, ~present, " or ".join(["have no target", *ignored]))

    def _target_spec(self, form: TableForm) -> Spec:
        spellings = features.Spellings()
        if self.task != "regression" and len(self.targets) == 1:
            for part in self.parts.values():
                targets.count_classes(
                    spellings, part.targets, self.targets[0], sets=self.task == "multilabel"
                )
            self.warnings += spellings.merged(self.targets[0])
        classes = spellings.names(spellings.counts)
        described = targets.describe_target(
            self.task, self.targets, classes, self.train.sample, self.marks["train"]
        )
        self.notes |= dict.fromkeys(self.targets, "the target")
        return Spec(
            kind="features", inputs={}, table=form, log_target=self.options.log_target, **described
        )

    def _hold_out(self, spec: Spec) -> tuple[Spec, Assignment]:
        """Copies are rows that the model can't tell apart, so the features are fitted to all rows first."""
        options, sample, mark = self.options, self.train.sample, self.marks["train"]
        draft, by_chance = spec, False
        if not options.text:
            draft = self._with_features(spec, sample)[0]
            x = encode(sample, draft.columns or [], mark)[0]
            by_chance = repeat_by_chance(x, targets.encode_target(sample, spec, mark))
        ids = [name for name in self.names if _is_among(name, [options.group])]
        times = [name for name in self.names if _is_among(name, [options.time])]
        if not (ids or times or options.random_split):
            others = [name for name in self.names if name not in self.targets]
            times = [name for name in others if holding_out.may_be_time(sample, name, mark)]
            unused = [
                name for name in others if not _is_among(name, [*draft.input_names, options.text])
            ]
            ids = [
                n
                for n in unused
                if holding_out.may_be_id(sample, n, was_dropped=n not in self.inputs)
            ]
        parts = {}
        for split, part in self.parts.items():
            keys = None if by_chance or options.random_split else partial(self._keys, split, draft)
            parts[split] = holding_out.Part(len(part), part.blocks, keys)
        readers = {
            name: holding_out.time_reader(sample, name, mark, options.date_order) for name in times
        }
        y = targets.encode_target(self.train.targets, spec, mark)
        chosen, found = holding_out.HoldingOut(parts, ids, readers, options).assign(
            y, self._generator
        )
        if by_chance:
            remark = "The columns have so few values that rows repeat by chance, so equal ones count as different."
            chosen = replace(chosen, remarks=[*chosen.remarks, remark])
        assert spec.table is not None
        form = spec.table.model_copy(update={"groups": found.groups, "time": found.time})
        return spec.model_copy(update={"table": form, "repeats_by_chance": by_chance}), chosen

    def _keys(self, split: str, spec: Spec, block: TableRows) -> Keys:
        self._check_has(split, self.inputs if self.options.text else spec.input_names)
        if self.options.text:
            return keys_of(fold(text).encode() for text in cells.texts(block[self.options.text]))
        return example_keys({"x": encode(block, spec.columns or [], self.marks[split])[0]}, spec)

    def _check_has(self, split: str, names: Sequence[str]) -> None:
        table = self.parts[split].table
        if lacking := [name for name in names if fold(name) not in table.names]:
            raise UsageError(f"{table.path} has no column {listing(map(repr, lacking))}.")

    def _text_spec(self, spec: Spec, is_training: NDArray[np.bool_]) -> Spec:
        (name,) = self.inputs
        texts = cells.texts(self.train.sample_of(is_training)[name])
        text, inputs, self.notes[name] = fit_text(name, self.options.tokenizer or "", texts)
        return spec.model_copy(update={"kind": "fields", "inputs": inputs, "text": text})

    def _with_features(
        self, spec: Spec, rows: TableRows
    ) -> tuple[Spec, dict[str, features.Feature]]:
        options, found = self.options, {}
        for name in sorted(self.inputs, key=fold):  # so that the file's order changes nothing
            if self.kinds[name] == "number":
                is_time = _is_among(name, [options.time])
                forced = is_time or _is_among(name, options.numeric)
                is_time = is_time or holding_out.may_be_time(rows, name, self.marks["train"])
                found[name] = features.numeric(
                    rows, name, self.marks["train"], forced=forced, is_time=is_time
                )
            elif self.kinds[name] == "date":
                order = features.date_order(self.train.sample, name, options.date_order)
                found[name] = features.dated(rows, name, order)
            else:
                found[name] = features.categorical(
                    rows, name, forced=_is_among(name, options.categorical)
                )
        if not (columns := [column for own in found.values() for column in own.columns]):
            reasons = listing(f"{name} is {own.description}" for name, own in found.items())
            raise UsageError(f"No column is left to predict from: {reasons}.")
        inputs = {"x": Field(dtype="float64", shape=[len(columns)])}
        return spec.model_copy(update={"inputs": inputs, "columns": columns}), found

    def _feature_spec(self, spec: Spec, is_training: NDArray[np.bool_]) -> Spec:
        training, mark = self.train.sample_of(is_training), self.marks["train"]
        form = spec.table
        assert form is not None
        self.inputs = [name for name in self.inputs if name not in form.groups]
        spec, found = self._with_features(spec, training)
        for name, feature in found.items():
            self.notes[name] = feature.description
            self.warnings += feature.warnings
        columns = spec.columns or []
        x, y = encode(training, columns, mark)[0], targets.encode_target(training, spec, mark)
        if not spec.target_shape:
            self.warnings += leak_warnings(x, y, columns)
        for column, values in zip(columns, x.T, strict=True):
            is_time = column.part == "value" and (column.is_date or column.name == form.time)
            if is_time and not drifts_steadily(values, y):
                column.latest = float(values.max())
        if not self.train.is_whole and any(column.pooled for column in columns):
            columns = features.with_all_pooled(columns, self.train.blocks(is_training))
        return spec.model_copy(update={"columns": columns})

    def _stream(self, split: str, spec: Spec) -> Iterator[Examples]:
        self._check_has(split, spec.input_names)
        for block in self.parts[split].blocks():
            y = targets.encode_target(block, spec, self.marks[split])
            if not spec.text:
                yield {"x": encode(block, spec.columns or [], self.marks[split])[0], "y": y}
                continue
            texts, (length,) = cells.texts(block[spec.text.column]), spec.inputs["input_ids"].shape
            for start in range(0, len(texts), _TEXTS_AT_A_TIME):
                rows = slice(start, start + _TEXTS_AT_A_TIME)
                yield tokenise(texts[rows], spec.text, length) | {"y": y[rows]}


def read_table(path: Path, test: Path | None, options: SourceOptions) -> Source:
    if bool(options.text) != bool(options.tokenizer):
        raise UsageError(
            "--text and --tokenizer go together: a column, and a Hugging Face model. To model the "
            "text itself, add --task language_model."
        )
    if options.random_split and (options.group or options.time):
        raise UsageError(
            "--random-split holds out single rows, so it can't go with --group or --time."
        )
    return _TableReader(path, test, options).source()
