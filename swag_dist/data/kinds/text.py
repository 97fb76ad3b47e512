"""A table's column of text, from which a Hugging Face encoder predicts the target."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.copies import keys_of
from swag_dist.data.examples import Examples, Keys
from swag_dist.data.kinds.table import cells
from swag_dist.data.kinds.table.cells import TableRows
from swag_dist.data.kinds.table.packing import Copies, TableReader
from swag_dist.data.kinds.table.reading import FromTable, texts_as_table
from swag_dist.data.kinds.tokens import TextInput, Tokenised, load_from_hub, stored_tokenizer
from swag_dist.data.labels import fold
from swag_dist.data.options import InputOptions, ProgressCallback, SourceOptions
from swag_dist.data.spec import Field, Source
from swag_dist.errors import UsageError

MAX_TOKENS = 512
_TEXTS_AT_A_TIME = 4096


class Text(Tokenised, FromTable):
    """Each row's `input_ids` and `attention_mask`."""

    title = "a table with text"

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

    def example_keys(self, examples: Examples) -> Keys:
        pairs = zip(examples["input_ids"], examples["attention_mask"], strict=True)
        return keys_of(ids[mask > 0] for ids, mask in pairs)

    def tokenised(self, texts: Sequence[str], length: int) -> Examples:
        """Cut or padded to `length`. The model leaves the padding out again."""
        ids, mask = (
            np.zeros((len(texts), length), np.int32),
            np.zeros((len(texts), length), np.uint8),
        )
        for row, own in enumerate(
            stored_tokenizer(self.text.tokenizer, length).encode_batch(texts)
        ):
            ids[row, : len(own.ids)], mask[row, : max(1, len(own.ids))] = own.ids, 1
        return {"input_ids": ids, "attention_mask": mask}

    def encode(self, block: TableRows, mark: str) -> Examples:
        return self.tokenised(cells.texts(block[self.text.column]), self.text.max_tokens)

    def for_packing(self, block: TableRows, mark: str) -> Iterator[Examples]:
        texts, (length,) = cells.texts(block[self.text.column]), self.inputs["input_ids"].shape
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            yield self.tokenised(texts[start : start + _TEXTS_AT_A_TIME], length)

    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        return super().read_memory(texts_as_table(inputs, self.text.column), options)


class _TextReader(TableReader):
    def copies(self) -> Copies:
        (name,) = self.inputs

        def keys(block: TableRows, mark: str) -> Keys:
            return keys_of(fold(text).encode() for text in cells.texts(block[name]))

        return Copies(self.inputs, keys)

    def fit(self, fields: dict[str, Any], is_training: NDArray[np.bool_]) -> Text:
        (column,), name = self.inputs, self.options.tokenizer or ""
        config, loaded, stored = load_from_hub(name)
        texts = cells.texts(self.train.sample_of(is_training)[column])
        lengths = np.array([len(own.ids) for own in loaded.backend_tokenizer.encode_batch(texts)])
        limit = _encoder_positions(name, config, loaded)
        self.notes[column] = (
            f"text of {lengths.mean():.0f} tokens on average, and at most {lengths.max():,}"
        )
        if lengths.max() > limit:
            self.notes[column] += f"; {(lengths > limit).mean():.1%} are cut at {limit}"
        shape = [int(min(limit, 2 * lengths.max()))]  # with room for the texts outside this sample
        inputs = {
            "input_ids": Field(dtype="int32", shape=shape),
            "attention_mask": Field(dtype="uint8", shape=shape),
        }
        text = TextInput(
            column=column, name=name, tokenizer=stored, config=config.to_dict(), max_tokens=limit
        )
        return Text(inputs=inputs, text=text, **fields)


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
    if not {"input_ids", "attention_mask"} <= inspect.signature(model.forward).parameters.keys():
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
    limit: int = min(own for own in (MAX_TOKENS, positions, tokenizer.model_max_length) if own > 0)
    for path, module in model.named_modules():
        # RoBERTa and its kin count positions from after the index of the padding.
        padding = getattr(module, "padding_idx", None)
        if path.endswith("position_embeddings") and padding is not None:
            limit = min(limit, len(module.weight) - padding - 1)
    return limit
