"""Text files, or a table's column of texts, as blocks of tokens for a language model."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables.cells import name_columns
from swag_dist.automl.tables.files import TABLE_SUFFIXES, table_columns
from swag_dist.automl.text.tokens import TextInput, stored_tokenizer
from swag_dist.errors import UsageError
from swag_dist.training.data.decoding import encoding_of, plain_lines
from swag_dist.training.data.duplicates import scrambled
from swag_dist.training.data.examples import Keys
from swag_dist.training.data.labels import column_key
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.spec import Stream
from swag_dist.training.data.splitting import LEFT_OUT, SPLITS, Assignment, held_out_sizes

PLAIN_SUFFIXES = (".txt", ".text", ".md", ".rst")
_BLOCKS_AT_A_TIME = 1024
_PHRASE_TOKENS = 13  # so many in a row hardly ever repeat by chance
_PHRASES_A_BLOCK, _SPARSEST = 32, 8  # about so many are kept, and at least one in so many


def token_ids(texts: Iterable[str], text: TextInput) -> list[list[int]]:
    """Tokenise texts whole, without special tokens."""
    valid = [
        text.encode(errors="replace").decode() for text in texts
    ]  # JSON can hold half an emoji
    encoded = stored_tokenizer(text.tokenizer, None).encode_batch(valid, add_special_tokens=False)
    return [encoding.ids for encoding in encoded]


def text_files(path: Path) -> list[Path]:
    """List the text files and tables at a path, or below it."""
    suffixes = (*PLAIN_SUFFIXES, *TABLE_SUFFIXES)
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    found = [
        file for file in found if not any(p.startswith(".") for p in file.relative_to(path).parts)
    ]
    if not (
        files := [file for file in found if file.is_file() and file.suffix.lower() in suffixes]
    ):
        raise UsageError(
            f"{path} should be a .txt or .md file, a .jsonl, .parquet or .csv file with a column of "
            "texts, or a folder of those."
        )
    return files


def _column(file: Path, name: str, encoding: str | None) -> Iterator[list[str]]:
    for columns in table_columns(file, name, encoding):
        names = name_columns(list(columns), [name], file)
        values = columns[names[column_key(name, names)]]
        if not all(isinstance(value, str | None) for value in values):
            raise UsageError(f"The column {name!r} of {file} should hold text.")
        yield values


def _tokens(path: Path, text: TextInput, encoding: str | None) -> Iterator[list[int]]:
    """A file, or a row, is a document, which the model's start and end tokens enclose."""
    start, end = [text.start_token or 0], [text.end_token] if text.end_token is not None else []
    end = [] if end == start else end
    for file in text_files(path):
        if file.suffix.lower() in PLAIN_SUFFIXES:
            yield start
            for lines in plain_lines(file, encoding_of(file, encoding)):
                yield from token_ids(["".join(lines)], text)
            yield end
            continue
        for texts in _column(file, text.column, encoding):
            yield from (start + ids + end for ids in token_ids(list(filter(None, texts)), text))


def token_blocks(path: Path, text: TextInput, length: int, encoding: str | None) -> Stream:
    """Join all documents end to end, and cut them into blocks of tokens. A last, short block is left out."""
    with tempfile.TemporaryFile() as file:
        for ids in _tokens(path, text, encoding):
            file.write(np.array(ids, np.int32).tobytes())
        file.flush()
        if (count := file.tell() // 4 - 1) < length:
            raise UsageError(f"{path} has {max(0, count):,} tokens, and a block needs {length}.")
        tokens: NDArray[Any] = np.memmap(file, np.int32, "r")

    blocks = []
    for first in range(0, count // length, _BLOCKS_AT_A_TIME):
        block_tokens = tokens[
            first * length : min(count // length, first + _BLOCKS_AT_A_TIME) * length + 1
        ]
        blocks.append(
            {
                "input_ids": block_tokens[:-1].reshape(-1, length),
                "y": block_tokens[1:].reshape(-1, length),
            }
        )
    return Stream(count // length, blocks)


def phrases(tokens: NDArray[Any]) -> tuple[Keys, NDArray[np.intp]]:
    """Keys of runs of tokens in blocks (n, length), and the block of each.

    A copied text needn't start at the same place in a block, so whole blocks wouldn't match.
    """
    length = tokens.shape[1]
    starts = length - min(_PHRASE_TOKENS, length) + 1
    keys = np.ones((len(tokens), starts), np.uint64)
    for offset in range(length - starts + 1):
        keys = scrambled(keys + tokens[:, offset : offset + starts].astype(np.uint64))
    is_kept = keys % min(_SPARSEST, max(1, length // _PHRASES_A_BLOCK)) == 0
    return keys[is_kept], is_kept.nonzero()[0]


def mostly(marked: NDArray[np.bool_], blocks: NDArray[np.intp], total: int) -> NDArray[np.bool_]:
    """Which of `total` blocks have more than half of their `phrases` marked."""
    return 2 * np.bincount(blocks[marked], minlength=total) > np.bincount(blocks, minlength=total)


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


def last_held_out(streams: Mapping[str, Stream], options: SourceOptions) -> Assignment:
    """Hold out the last blocks that don't repeat earlier ones. Repeats among those are left out."""
    total, blocks = streams["train"].examples, sum(stream.examples for stream in streams.values())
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
