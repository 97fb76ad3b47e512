"""A table's column of text, from which a Hugging Face encoder predicts the target."""

import inspect
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.automl.tables import cells
from swag_dist.automl.tables.cells import TableRows
from swag_dist.automl.tables.feature_reader import FeatureReader
from swag_dist.automl.tables.kind import Table
from swag_dist.automl.tables.packing import Duplicates, TableReader
from swag_dist.automl.tables.reading import FromTable, texts_as_table
from swag_dist.automl.text.tokens import TextInput, Tokenised, load_from_hub, stored_tokenizer
from swag_dist.errors import UsageError
from swag_dist.training.data.duplicates import keys_of
from swag_dist.training.data.examples import CUT, Examples, Keys, count, select
from swag_dist.training.data.labels import normalize_label
from swag_dist.training.data.options import InputOptions, ProgressCallback, SourceOptions
from swag_dist.training.data.schema.graph import GraphInput
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.spec import Source, Spec

if TYPE_CHECKING:
    from torch import Tensor

    from swag_dist.training.data.batch import Batch

DEFAULT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 512
_TEXTS_AT_A_TIME = 4096


class Text(Tokenised, FromTable):
    """A table's column of text, stored as each row's `input_ids` and `attention_mask`."""

    title, suits_backbone = "a table with text", True

    kind: str = "text"

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return bool(options.tokenizer) and super().recognises(path, options)

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        if not options.text:
            raise UsageError(
                "--tokenizer needs the column of --text. To model the text itself, add --task language_model."
            )
        return _TextReader(path, options, only=options.text).source()

    @property
    def recipe(self) -> str:
        return "text-classifier"

    @property
    def default_backbone(self) -> str:
        return self.text.name

    def example_keys(self, examples: Examples) -> Keys:
        pairs = zip(examples["input_ids"], examples["attention_mask"], strict=True)
        return keys_of(ids[mask > 0] for ids, mask in pairs)

    def tokenised(self, texts: Sequence[str], length: int) -> Examples:
        """Tokenise texts, cut or padded to `length`. The model leaves the padding out again."""
        ids, mask = (np.zeros((len(texts), length), dtype) for dtype in (np.int32, np.uint8))
        encodings = stored_tokenizer(self.text.tokenizer, length).encode_batch(texts)
        for row, encoding in enumerate(encodings):
            ids[row, : len(encoding.ids)], mask[row, : max(1, len(encoding.ids))] = encoding.ids, 1
        are_cut = np.array([bool(encoded.overflowing) for encoded in encodings], bool)
        return {"input_ids": ids, "attention_mask": mask, CUT: are_cut}

    def encode(self, block: TableRows, decimal: str) -> Examples:
        return self.tokenised(cells.texts(block[self.text.column]), self.text.max_tokens)

    def for_packing(self, block: TableRows, decimal: str) -> Iterator[Examples]:
        texts, (length,) = cells.texts(block[self.text.column]), self.inputs["input_ids"].shape
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            examples = self.tokenised(texts[start : start + _TEXTS_AT_A_TIME], length)
            yield {name: values for name, values in examples.items() if name != CUT}

    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        return super().read_memory(texts_as_table(inputs, self.text.column), options)

    def shown(self, example: Examples) -> str:
        ids = example["input_ids"][example["attention_mask"] > 0].tolist()
        return textwrap.shorten(stored_tokenizer(self.text.tokenizer, None).decode(ids), 200)

    def graph_inputs(self) -> dict[str, GraphInput]:
        return dict.fromkeys(("input_ids", "attention_mask"), GraphInput("int64", (-1,)))

    def from_graph(self, given: "Batch") -> tuple["Batch", "Tensor | None"]:
        return {name: given[name] for name in Text.graph_inputs(self)}, None

    def made_up(self, count: int, generator: np.random.Generator) -> tuple[Examples, Examples]:
        length = min(self.text.max_tokens, 4 * count)
        words = list(stored_tokenizer(self.text.tokenizer, None).get_vocab())
        texts = [" ".join(generator.choice(sorted(words), size + 1)) for size in range(count)]
        examples = self.tokenised(texts, length)
        return {name: examples[name].astype(np.int64) for name in Text.graph_inputs(self)}, examples


class TextTable(Text, Table):
    """A text, and the table's other columns as `x`. Only a backbone's head takes both."""

    title = "a table with text and other columns"

    kind: str = "text_table"

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return bool(options.backbone and options.text) and Table.recognises(path, options)

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        """Read a table for packing. The result is plain `Text` if no other column is of use."""
        return _TextTableReader(path, options).source()

    @property
    def recipe(self) -> str:
        return "pretrained-head"

    @property
    def input_names(self) -> list[str]:
        return [self.text.column, *dict.fromkeys(self.feature_names)]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return ()

    def encode(self, block: TableRows, decimal: str) -> Examples:
        return Text.encode(self, block, decimal) | Table.encode(self, block, decimal)

    def for_packing(self, block: TableRows, decimal: str) -> Iterator[Examples]:
        (others,) = Table.for_packing(self, block, decimal)
        for tokens in Text.for_packing(self, block, decimal):
            yield tokens | select(others, slice(count(tokens)))
            others = select(others, slice(count(tokens), None))

    def takes(self, other: Spec) -> bool:
        return Text.takes(self, other) and Table.takes(self, other)

    def graph_inputs(self) -> dict[str, GraphInput]:
        return Text.graph_inputs(self) | Table.graph_inputs(self)

    def from_graph(self, given: "Batch") -> tuple["Batch", "Tensor"]:
        others, is_new = Table.from_graph(self, given)
        return Text.from_graph(self, given)[0] | others, is_new

    def made_up(self, count: int, generator: np.random.Generator) -> tuple[Examples, Examples]:
        text, table = Text.made_up(self, count, generator), Table.made_up(self, count, generator)
        return text[0] | table[0], text[1] | table[1]


def _duplicates(column: str) -> Duplicates:
    """Rows with the same text count as duplicates, whatever else they hold."""

    def keys(block: TableRows, decimal: str) -> Keys:
        return keys_of(normalize_label(text).encode() for text in cells.texts(block[column]))

    return Duplicates([column], keys)


def _text_fields(
    reader: TableReader, column: str, name: str, is_training: NDArray[np.bool_]
) -> dict[str, Any]:
    """The spec's `inputs` and `text`. It also tells the user of the lengths."""
    config, loaded, stored = load_from_hub(name)
    limit, measured = _encoder_positions(name, config, loaded), list[int]()
    for block in reader.train.blocks(is_training):
        texts = cells.texts(block[column])
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            measured += map(
                len, loaded.backend_tokenizer.encode_batch(texts[start : start + _TEXTS_AT_A_TIME])
            )
    lengths = np.array(measured)
    reader.column_uses[column] = (
        f"text of {lengths.mean():.0f} tokens on average, and at most {lengths.max():,}"
    )
    if cut := (lengths > limit).sum():
        reader.warnings.append(
            f"{cut:,} of the {len(lengths):,} training texts are longer than the {limit} tokens that {name} "
            "takes. Only their start is read."
        )
    shape = [int(min(limit, 2 * lengths.max()))]  # with room for the held-out texts
    inputs = {
        "input_ids": Field(dtype="int32", shape=shape),
        "attention_mask": Field(dtype="uint8", shape=shape),
    }
    text = TextInput(
        column=column, name=name, tokenizer=stored, config=config.to_dict(), max_tokens=limit
    )
    return {"inputs": inputs, "text": text}


class _TextReader(TableReader):
    def duplicates(self) -> Duplicates:
        return _duplicates(self.inputs[0])

    def fit(self, fields: dict[str, Any], is_training: NDArray[np.bool_]) -> Text:
        return Text(
            **fields,
            **_text_fields(self, self.inputs[0], self.options.tokenizer or "", is_training),
        )


class _TextTableReader(FeatureReader):
    @property
    def _column(self) -> str:
        return self.options.text or ""

    def duplicates(self) -> Duplicates:
        return _duplicates(self._column)._replace(columns=[self._column, *self.used_names])

    def order_helps(self, rows: TableRows, y: NDArray[Any]) -> bool:
        return False  # the probe doesn't see the text

    def fit(self, fields: dict[str, Any], is_training: NDArray[np.bool_]) -> Text:
        columns = self.fit_columns(fields, is_training)
        text_fields = _text_fields(self, self._column, self.options.backbone or "", is_training)
        if not columns:
            return Text(**fields, **text_fields)
        text_fields["inputs"]["x"] = Field(dtype="float64", shape=[len(columns)])
        return TextTable(columns=columns, **fields, **text_fields)


def _encoder_positions(name: str, config: Any, tokenizer: Any) -> int:
    """The most tokens that it takes. It raises unless the model turns token ids alone into vectors."""
    import torch
    import transformers

    problem = f"{name} is a {config.model_type} model, and no text encoder such as BERT"
    if config.is_encoder_decoder or config.get_text_config() is not config:
        raise UsageError(f"{problem}: it has a decoder, or other inputs than text.")
    try:
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    except Exception as error:  # a class of its own, or a package that is missing
        raise UsageError(
            f"{problem} that can be built: {str(error).strip().splitlines()[0]}"
        ) from None
    arguments = inspect.signature(model.forward).parameters.keys()
    if "decoder_input_ids" in arguments:  # as a T5 encoder's config builds
        raise UsageError(f"{problem}: transformers builds it with a decoder.")
    if not {"input_ids", "attention_mask"} <= arguments:
        raise UsageError(f"{problem}: it doesn't take input_ids and an attention_mask.")
    try:
        tokens = torch.ones(1, 16, dtype=torch.long, device="meta")
        with suppress(RuntimeError):  # which says only that it needs the tokens' values
            _ = model.base_model(
                input_ids=tokens, attention_mask=tokens, return_dict=True
            ).last_hidden_state
    except (ValueError, AttributeError) as error:
        raise UsageError(f"{problem} that runs on tokens alone: {error}") from None
    positions = getattr(config, "max_position_embeddings", None) or 0
    # XLNet's -1 means that there is no limit.
    limit: int = min(
        limit for limit in (MAX_TOKENS, positions, tokenizer.model_max_length) if limit > 0
    )
    for path, module in model.named_modules():
        # RoBERTa and its kin count positions from after the index of the padding.
        padding = getattr(module, "padding_idx", None)
        if path.endswith("position_embeddings") and padding is not None:
            limit = min(limit, len(module.weight) - padding - 1)
    return limit
