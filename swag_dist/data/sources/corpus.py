"""Text files, or a table's column of texts, as blocks of tokens for a language model."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.copies import mostly, phrases
from swag_dist.data.decoding import encoding_of, plain_lines
from swag_dist.data.index import Field, Spec, TextInput
from swag_dist.data.packing import Source, Stream
from swag_dist.data.source_options import SourceOptions
from swag_dist.data.splitting import LEFT_OUT, SPLITS, Assignment, held_out_sizes
from swag_dist.data.tables.files import TABLE_SUFFIXES
from swag_dist.data.tables.rows import fold, name_columns
from swag_dist.data.tables.text import causal_text, token_ids
from swag_dist.data.text_files import PLAIN_SUFFIXES, table_columns
from swag_dist.errors import UsageError

DEFAULT_BLOCK = 256
_BLOCKS_AT_A_TIME = 1024


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"{path} doesn't exist.")
    suffixes = (*PLAIN_SUFFIXES, *TABLE_SUFFIXES)
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    found = [
        own for own in found if not any(p.startswith(".") for p in own.relative_to(path).parts)
    ]
    if not (files := [own for own in found if own.is_file() and own.suffix.lower() in suffixes]):
        raise UsageError(
            f"{path} should be a .txt or .md file, a .jsonl, .parquet or .csv file with a column of "
            "texts, or a folder of those."
        )
    return files


def _column(file: Path, name: str, encoding: str | None) -> Iterator[list[str]]:
    for columns in table_columns(file, name, encoding):
        values = columns[name_columns(list(columns), [name], file)[fold(name)]]
        if not all(isinstance(value, str | None) for value in values):
            raise UsageError(f"The column {name!r} of {file} should hold text.")
        yield values


def _tokens(path: Path, text: TextInput, encoding: str | None) -> Iterator[list[int]]:
    """A file, or a row, is a document, which the model's start and end tokens enclose."""
    start, end = [text.start_token or 0], [text.end_token] if text.end_token is not None else []
    end = [] if end == start else end
    for file in _files(path):
        if file.suffix.lower() in PLAIN_SUFFIXES:
            yield start
            for lines in plain_lines(file, encoding_of(file, encoding)):
                yield from token_ids(["".join(lines)], text)
            yield end
            continue
        for texts in _column(file, text.column, encoding):
            yield from (start + ids + end for ids in token_ids(list(filter(None, texts)), text))


def token_blocks(path: Path, spec: Spec, encoding: str | None = None) -> Stream:
    """All documents end to end, in whole blocks. Fewer tokens than a block's are left over."""
    assert spec.text is not None
    (length,) = spec.target_shape
    with tempfile.TemporaryFile() as file:
        for ids in _tokens(path, spec.text, encoding):
            file.write(np.array(ids, np.int32).tobytes())
        file.flush()
        if (count := file.tell() // 4 - 1) < length:
            raise UsageError(f"{path} has {max(0, count):,} tokens, and a block needs {length}.")
        tokens: NDArray[Any] = np.memmap(file, np.int32, "r")

    blocks = []
    for first in range(0, count // length, _BLOCKS_AT_A_TIME):
        own = tokens[first * length : min(count // length, first + _BLOCKS_AT_A_TIME) * length + 1]
        blocks.append({"input_ids": own[:-1].reshape(-1, length), "y": own[1:].reshape(-1, length)})
    return Stream(count // length, blocks)


def _repeated(streams: Mapping[str, Stream]) -> NDArray[np.bool_]:
    """Of all streams' blocks in turn, those that are mostly text of earlier ones."""
    keys, blocks, done = [], [], 0
    for part in (part for stream in streams.values() for part in stream.blocks):
        own_keys, own_blocks = phrases(part["input_ids"])
        keys.append(own_keys)
        blocks.append(done + own_blocks)
        done += len(part["input_ids"])
    block = np.concatenate(blocks)
    _, first, phrase = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
    return mostly(block[first][phrase] < block, block, done)


def _last_held_out(streams: Mapping[str, Stream], options: SourceOptions) -> Assignment:
    """Hold out the last blocks that don't repeat earlier ones. Repeats among those are left out."""
    total, blocks = streams["train"].examples, sum(own.examples for own in streams.values())
    repeated = np.zeros(blocks, bool) if options.random_split else _repeated(streams)
    asked = {"validation": options.validation_size}
    asked |= {"test": options.test_size} if repeated[total:].all() else {}
    new = np.flatnonzero(~repeated[:total])
    sizes = held_out_sizes(len(new), asked)
    counts = [len(new) - sum(sizes.values()), *(sizes.get(split, 0) for split in SPLITS[1:])]
    owners = np.zeros(blocks, np.int8)
    owners[new], owners[total:] = np.repeat(np.arange(len(SPLITS)), counts), SPLITS.index("test")
    left_out = repeated & (np.maximum.accumulate(owners) > 0)
    owners[left_out] = LEFT_OUT
    warning = (
        f"{left_out.sum():,} blocks repeat earlier text, and are left out so that none is both "
        "trained on and scored. --random-split keeps them."
    )
    parts = dict(zip(streams, (owners[:total], owners[total:]), strict=False))
    return Assignment(parts, warnings=[warning] if left_out.any() else [])


def read_corpus(path: Path, test: Path | None, options: SourceOptions) -> Source:
    """The last blocks are held out, as neighbouring ones would give one another away."""
    if not options.tokenizer:
        raise UsageError("A language model needs --tokenizer: the Hugging Face model to fine-tune.")
    _files(path)  # before the hub is asked
    text = causal_text(options.text or "text", options.tokenizer)
    length = options.block_size or min(DEFAULT_BLOCK, text.max_tokens)
    if length > text.max_tokens:
        raise UsageError(
            f"--block-size is {length}, but {text.name} takes {text.max_tokens} tokens."
        )
    spec = Spec(
        kind="fields",
        inputs={"input_ids": Field(dtype="int32", shape=[length])},
        target_shape=[length],
        text=text,
    )
    paths = {"train": path} | ({"test": test} if test else {})
    streams = {split: token_blocks(own, spec, options.encoding) for split, own in paths.items()}
    return Source(spec, streams, _last_held_out(streams, options))
