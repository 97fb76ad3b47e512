"""Predicting with a language model: each text's likelihood, or the likeliest of its choices."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax

from swag_dist.data.decoding import encoding_of, plain_lines
from swag_dist.data.index import IGNORED, Examples, Spec
from swag_dist.data.tables.rows import fold, name_columns
from swag_dist.data.tables.text import token_ids
from swag_dist.data.text_files import PLAIN_SUFFIXES, table_columns
from swag_dist.errors import UsageError, listing
from swag_dist.prediction.options import COPIED, ROW, InputOptions
from swag_dist.prediction.tables import named_columns

TEXT, CHOICES = "input:text", "input:choices"  # a row's choices are a JSON list
_LINE = "input:line"
_CHOICE_COLUMN = re.compile(r"choices|choice[_ ]?([a-z]|\d+)")
Columns = dict[str, NDArray[Any]]


def _file_columns(path: Path, name: str, options: InputOptions) -> Iterator[Mapping[str, Any]]:
    if path.suffix.lower() in PLAIN_SUFFIXES and path.is_file():
        done = 0
        for lines in plain_lines(path, encoding_of(path, options.encoding)):
            filled = {n: line for n, line in enumerate(lines, done + 1) if line.strip()}
            done += len(lines)
            yield {name: [line.removesuffix("\n") for line in filled.values()], _LINE: list(filled)}
    else:
        yield from table_columns(path, name, options.encoding)


def read_texts(inputs: Any, spec: Spec, options: InputOptions) -> Iterator[Examples]:
    """A text file's lines, a list of texts, or a table with texts and perhaps their choices."""
    (name,) = spec.input_names
    parts: Any
    if isinstance(inputs, str | os.PathLike):
        parts = _file_columns(Path(inputs), name, options)
    elif isinstance(inputs, list | tuple | pd.Series | np.ndarray) and not any(
        isinstance(own, dict) for own in inputs
    ):
        parts = [{name: list(inputs)}]
    else:
        parts = [{str(key): list(values) for key, values in named_columns(inputs)}]
    for part in parts:
        names = name_columns(list(part), [name, *options.keep], "The input")
        columns = {key: part[own] for key, own in names.items()}
        block = {COPIED + own: _texts(columns[fold(own)]) for own in options.keep}
        if _LINE in part:
            block[f"{COPIED}line"] = np.array(part[_LINE], np.int64)
        block[TEXT] = _texts(columns[fold(name)])
        if listed := [own for key, own in columns.items() if _CHOICE_COLUMN.fullmatch(key)]:
            block[CHOICES] = _texts(
                [json.dumps(_choices(row)) for row in zip(*listed, strict=True)]
            )
        elif len(alike := [own for key, own in names.items() if key.startswith("choice")]) > 1:
            raise UsageError(
                f"The input has the columns {listing(alike)}. If they are choices, name them choice_a, "
                "choice_b and so on."
            )
        if len(block[TEXT]):
            yield block


def _text(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    # In a column with gaps, whole numbers have become floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _texts(values: Sequence[Any]) -> NDArray[Any]:
    return np.array(list(map(_text, values)), dtype=object)


def _choices(row: Sequence[Any]) -> list[str]:
    """A row may have fewer than there are columns."""
    lists = [own if isinstance(own, list | tuple | np.ndarray) else [own] for own in row]
    choices = [_text(value) for own in lists for value in own]
    while choices and not choices[-1]:
        choices.pop()
    return choices


def _windows(ids: Sequence[int], first: int, length: int) -> Iterator[NDArray[np.int32]]:
    """Rows of (inputs, targets) that score `ids[first:]`, each token once.

    A long text's windows overlap, so that every token has at least half a window before it.
    """
    while first < len(ids):
        stop = min(len(ids), max(length + 1, first + (length + 1) // 2))
        start = max(0, stop - 1 - length)
        window = np.array([[0], [IGNORED]], np.int32).repeat(length, 1)
        window[0, : stop - 1 - start] = ids[start : stop - 1]
        window[1, first - 1 - start : stop - 1 - start] = ids[first:stop]
        yield window
        first = stop


def _sequences(block: Examples, spec: Spec) -> list[list[tuple[list[int], int]]]:
    """For each row its one text, or its text with each choice: the tokens, and the first to score."""
    assert spec.text is not None
    start, rows = [spec.text.start_token or 0], []
    for row, (text, ids) in enumerate(
        zip(block[TEXT], token_ids(block[TEXT], spec.text), strict=True)
    ):
        where = f"Row {block[ROW][row] if ROW in block else row + 1} of the input"
        if CHOICES not in block:
            if not ids:
                raise UsageError(f"{where} has no text.")
            rows.append([(start + ids, 1)])
            continue
        if len(choices := json.loads(block[CHOICES][row])) < 2 or not all(choices):
            raise UsageError(
                f"{where} needs at least two choices, with no gap between them: a list in the "
                "column `choices`, or one in each of the columns choice_a, choice_b and so on."
            )
        spaced = [
            own if own[0].isspace() or not text[-1:].strip() else f" {own}" for own in choices
        ]
        wholes = token_ids([text + own for own in spaced], spec.text)
        # A token may span the joint, so all choices are scored from where any of them departs.
        shared = sum(
            1 for _ in takewhile(lambda own: len(set(own)) == 1, zip(ids, *wholes, strict=False))
        )
        rows.append([(start + whole, 1 + min(shared, len(whole) - 1)) for whole in wholes])
    return rows


def score_texts(block: Examples, spec: Spec, score: Callable[[Examples], Columns]) -> Columns:
    """`score` gives the task's columns for windows of tokens, which are put together here."""
    rows, (length,) = _sequences(block, spec), spec.target_shape
    sequences = [own for row in rows for own in row]
    windows = [(i, w) for i, own in enumerate(sequences) for w in _windows(*own, length)]
    windows.sort(key=lambda own: np.flatnonzero(own[1][1] != IGNORED)[-1])  # so batches pad little
    owners, stacked = np.array([i for i, _ in windows]), np.stack([own for _, own in windows])
    scored = score({"input_ids": stacked[:, 0], "y": stacked[:, 1]})
    tokens, total = (np.bincount(owners, scored[name]) for name in ("tokens", "log_likelihood"))
    columns: Columns = {"log_likelihood": total, "tokens": tokens.astype(np.int64)}
    columns["perplexity"] = np.exp(-total / tokens)
    for name in [name for name in scored if name.endswith("_uncertainty")]:
        columns[name] = np.bincount(owners, scored[name] * scored["tokens"]) / tokens
    if CHOICES not in block:
        return columns
    firsts = np.cumsum([0, *map(len, rows)])[:-1]
    each = np.split(total, firsts[1:])
    best = np.array([own.argmax() for own in each])
    return {
        "choice": _texts([json.loads(own)[i] for own, i in zip(block[CHOICES], best, strict=True)]),
        "choice_index": best,
        "confidence": np.array([softmax(own).max() for own in each]),
        "probabilities": _texts([json.dumps(softmax(own).tolist()) for own in each]),
    } | {name: values[firsts + best] for name, values in columns.items()}
