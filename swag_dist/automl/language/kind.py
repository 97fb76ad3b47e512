"""Blocks of tokens to train on. A prediction is each text's likelihood, or the likeliest of its choices."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax

from swag_dist.automl.language.corpus import (
    PLAIN_SUFFIXES,
    last_held_out,
    mostly,
    phrases,
    text_files,
    token_blocks,
    token_ids,
)
from swag_dist.automl.tables.cells import name_columns
from swag_dist.automl.tables.files import table_columns
from swag_dist.automl.tables.reading import named_columns, texts_as_table
from swag_dist.automl.text.tokens import TextInput, Tokenised, load_from_hub
from swag_dist.errors import UsageError, listing
from swag_dist.training.data.decoding import encoding_of, plain_lines
from swag_dist.training.data.duplicates import are_among
from swag_dist.training.data.examples import (
    COPIED,
    IGNORED,
    ROW,
    Examples,
    Keys,
    count,
    example_name,
)
from swag_dist.training.data.labels import column_key
from swag_dist.training.data.options import InputOptions, ProgressCallback, SourceOptions
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.spec import Source

if TYPE_CHECKING:
    from swag_dist.core.store.predictor import MethodRecord

DEFAULT_BLOCK = 256
TEXT, CHOICES = "input:text", "input:choices"  # a row's choices are a JSON list
ANSWER = "input:answer"  # of a labelled question: the position of its right choice
_LINE = "input:line"
_CHOICE_COLUMN = re.compile(r"choices|choice[_ ]?([a-z]|\d+)")


class Language(Tokenised):
    """Text for a language model: `input_ids` is a block of tokens, and `y` the token after each."""

    title = "a language model's text"
    flags: ClassVar[set[str]] = {"test", "task", "text", "tokenizer", "block_size", "encoding"}

    kind: str = "language"
    choice_temperature: float = 1.0  # of the method that predicts, on its choices' log-likelihoods

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return options.task == "language_model"

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        """Read the texts for packing. The last blocks are held out, as neighbouring ones would give one another
        away.
        """
        if not options.tokenizer:
            raise UsageError(
                "A language model needs --tokenizer: the Hugging Face model to fine-tune."
            )
        text_files(path)  # before the hub is asked
        text, vocabulary = _causal_text(options.text or "text", options.tokenizer)
        length = options.block_size or min(DEFAULT_BLOCK, text.max_tokens)
        if length > text.max_tokens:
            raise UsageError(
                f"--block-size is {length}, but {text.name} takes {text.max_tokens} tokens."
            )
        inputs = {"input_ids": Field(dtype="int32", shape=[length])}
        spec = cls(inputs=inputs, target_shape=[length], vocabulary=vocabulary, text=text)
        paths = {"train": path} | ({"test": options.test_path} if options.test_path else {})
        streams = {
            name: token_blocks(split_paths, text, length, options.encoding)
            for name, split_paths in paths.items()
        }
        return Source(spec, streams, assignment=last_held_out(streams, options))

    def description(self) -> str:
        return f"Language modelling for {self.text.name}, in blocks of {self.places} tokens"

    @property
    def recipe(self) -> str:
        return "language-model"

    def training_keys(self, examples: Examples) -> Keys:
        return phrases(examples["input_ids"])[0]

    def were_seen(self, examples: Examples, seen: Keys) -> NDArray[np.bool_]:
        keys, blocks = phrases(examples["input_ids"])
        return mostly(are_among(keys, seen), blocks, count(examples))

    @property
    def predicted_from(self) -> list[str]:
        return ["input_ids", "y"]

    def read_path(self, path: Path, options: InputOptions) -> Iterator[Examples]:
        """Read a text file's lines, or a table with texts and perhaps their choices."""
        name = self.text.column
        if options.labelled:
            yield from token_blocks(path, self.text, self.places, options.encoding).blocks
        elif path.suffix.lower() in PLAIN_SUFFIXES and path.is_file():
            done = 0
            for lines in plain_lines(path, encoding_of(path, options.encoding)):
                filled = {n: line for n, line in enumerate(lines, done + 1) if line.strip()}
                done += len(lines)
                texts = [line.removesuffix("\n") for line in filled.values()]
                yield self._block({name: texts, _LINE: list(filled)}, options)
        else:
            yield from (
                self._block(part, options) for part in table_columns(path, name, options.encoding)
            )

    def holds_questions(self, source: str) -> bool:
        path = Path(source)
        if not path.is_file() or path.suffix.lower() in PLAIN_SUFFIXES:
            return False
        return CHOICES in next(self.read_path(path, InputOptions()), {})

    def read_questions(self, path: Path) -> Iterator[Examples]:
        """Read a table of texts with their choices, and with the right one in the column `label` or `answer`."""
        done = 0
        for part in table_columns(path, self.text.column, None):
            block = self._block(part, InputOptions())
            block[ROW] = np.arange(done + 1, (done := done + count(block)) + 1)
            titles = [title for title in part if title.strip().casefold() in ("label", "answer")]
            if not titles:
                raise UsageError(
                    f"{path} has choices, but no column `label` or `answer` that says which is right."
                )
            yield block | {ANSWER: _texts(part[titles[0]])}

    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        columns = named_columns(texts_as_table(inputs, self.text.column))
        yield self._block({str(name): list(values) for name, values in columns}, options)

    def _block(self, part: Mapping[str, Any], options: InputOptions) -> Examples:
        names = name_columns(list(part), [self.text.column, *options.keep], "The input")
        columns = {key: part[title] for key, title in names.items()}
        block = {
            COPIED + column: _texts(columns[column_key(column, columns)]) for column in options.keep
        }
        if _LINE in part:
            block[f"{COPIED}line"] = np.array(part[_LINE], np.int64)
        block[TEXT] = _texts(columns[column_key(self.text.column, columns)])
        if listed := [column for key, column in columns.items() if _CHOICE_COLUMN.fullmatch(key)]:
            block[CHOICES] = _texts(
                [json.dumps(_choices(row)) for row in zip(*listed, strict=True)]
            )
        elif len(alike := [title for key, title in names.items() if key.startswith("choice")]) > 1:
            raise UsageError(
                f"The input has the columns {listing(alike)}. If they are choices, name them choice_a, "
                "choice_b and so on."
            )
        return block

    def for_method(self, record: "MethodRecord") -> "Language":
        return self.model_copy(update={"choice_temperature": record.choice_temperature})

    def predict(self, block: Examples, score: Callable[[Examples], Examples]) -> Examples:
        """Score texts in windows of tokens, and put each text's columns together."""
        if TEXT not in block:  # packed data
            return score(block)
        rows = _sequences(block, self.text)
        sequences = [choice for row in rows for choice in row]
        windows = [
            (i, w) for i, sequence in enumerate(sequences) for w in _windows(*sequence, self.places)
        ]
        windows.sort(
            key=lambda window: np.flatnonzero(window[1][1] != IGNORED)[-1]
        )  # so batches pad little
        owners, stacked = (
            np.array([i for i, _ in windows]),
            np.stack([scored for _, scored in windows]),
        )
        scored = score({"input_ids": stacked[:, 0], "y": stacked[:, 1]})
        tokens, total = (np.bincount(owners, scored[name]) for name in ("tokens", "log_likelihood"))
        columns: Examples = {"log_likelihood": total, "tokens": tokens.astype(np.int64)}
        columns["perplexity"] = np.exp(-total / tokens)
        for name in [name for name in scored if name.endswith("_uncertainty")]:
            columns[name] = np.bincount(owners, scored[name] * scored["tokens"]) / tokens
        if CHOICES not in block:
            return columns
        firsts = np.cumsum([0, *map(len, rows)])[:-1]
        each = np.split(total, firsts[1:])
        tempered = [likelihoods / self.choice_temperature for likelihoods in each]
        best = np.array([likelihoods.argmax() for likelihoods in each])
        return {
            "choice": _texts(
                [json.loads(listed)[i] for listed, i in zip(block[CHOICES], best, strict=True)]
            ),
            "choice_index": best,
            "confidence": np.array([softmax(likelihoods).max() for likelihoods in tempered]),
            "probabilities": _texts(
                [json.dumps(softmax(likelihoods).tolist()) for likelihoods in tempered]
            ),
        } | {name: values[firsts + best] for name, values in columns.items()}


def _causal_text(column: str, name: str) -> tuple[TextInput, int]:
    """Also returns the size of the vocabulary."""
    config, loaded, stored = load_from_hub(name)
    from transformers.models.auto import modeling_auto

    start = loaded.eos_token_id if loaded.bos_token_id is None else loaded.bos_token_id
    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if start is None or not is_causal or (is_masked and not getattr(config, "is_decoder", False)):
        raise UsageError(f"{name} isn't a causal language model, as distilbert/distilgpt2 is.")
    text_config = config.get_text_config()
    text = TextInput(
        column=column,
        name=name,
        tokenizer=stored,
        config=config.to_dict(),
        max_tokens=getattr(text_config, "max_position_embeddings", None) or loaded.model_max_length,
        start_token=start,
        end_token=loaded.eos_token_id,
    )
    return text, text_config.vocab_size


def _text(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    # In a column with missing values, whole numbers have become floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _texts(values: Sequence[Any]) -> NDArray[Any]:
    return np.array(list(map(_text, values)), dtype=object)


def _choices(row: Sequence[Any]) -> list[str]:
    """A row may have fewer than there are columns."""
    lists = [cell if isinstance(cell, list | tuple | np.ndarray) else [cell] for cell in row]
    choices = [_text(value) for listed in lists for value in listed]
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


def _sequences(block: Examples, model: TextInput) -> list[list[tuple[list[int], int]]]:
    """For each row its one text, or its text with each choice: the tokens, and the first to score."""
    start, rows = [model.start_token or 0], []
    for row, (text, ids) in enumerate(zip(block[TEXT], token_ids(block[TEXT], model), strict=True)):
        where = example_name(block, row)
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
            choice if choice[0].isspace() or not text[-1:].strip() else f" {choice}"
            for choice in choices
        ]
        wholes = token_ids([text + choice for choice in spaced], model)
        # A token may span the joint, so all choices are scored from where any of them departs.
        shared = sum(
            1
            for _ in takewhile(
                lambda tokens: len(set(tokens)) == 1, zip(ids, *wholes, strict=False)
            )
        )
        rows.append([(start + whole, 1 + min(shared, len(whole) - 1)) for whole in wholes])
    return rows
