"""Text as token ids. The tokenizer is stored with the data, and so with each run."""

import base64
import inspect
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from swag_dist.data.index import Examples, Field, TextInput
from swag_dist.errors import UsageError

MAX_TOKENS = 512
NEEDS_EXTRA = "Text needs transformers and peft: install the extra `text`."
QUANTISED = "has quantised weights, such as FP8 or 4-bit ones, which can't be trained. Use a version in bf16."


def _load(name: str) -> tuple[Any, Any, str]:
    """A model's config, its tokenizer, and that as it is stored."""
    try:
        import transformers
    except ImportError:
        raise UsageError(NEEDS_EXTRA) from None
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
    except Exception as error:  # the hub has a different kind for each way of failing
        raise UsageError(
            f"--tokenizer names a Hugging Face model or its folder, but {name!r} can't be loaded: "
            f"{str(error).splitlines()[0]}"
        ) from None
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{name} {QUANTISED}")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return config, loaded, base64.b64encode(zlib.compress(tokenizer.to_str().encode())).decode()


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
    limits = (
        MAX_TOKENS,
        getattr(config, "max_position_embeddings", None),
        tokenizer.model_max_length,
    )
    limit: int = min(
        own for own in limits if own and own > 0
    )  # XLNet's -1 means that there is none
    for path, module in model.named_modules():
        # RoBERTa and its kin count positions from after the index of the padding.
        if (
            path.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            limit = min(limit, len(module.weight) - module.padding_idx - 1)
    return limit


def causal_text(column: str, name: str) -> TextInput:
    """For a language model."""
    config, loaded, stored = _load(name)
    from transformers.models.auto import modeling_auto

    start = loaded.eos_token_id if loaded.bos_token_id is None else loaded.bos_token_id
    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if start is None or not is_causal or (is_masked and not getattr(config, "is_decoder", False)):
        raise UsageError(f"{name} isn't a causal language model, as distilbert/distilgpt2 is.")
    own = config.get_text_config()
    return TextInput(
        column=column,
        name=name,
        tokenizer=stored,
        config=config.to_dict(),
        max_tokens=getattr(own, "max_position_embeddings", None) or loaded.model_max_length,
        vocabulary=own.vocab_size,
        start_token=start,
        end_token=loaded.eos_token_id,
    )


def fit_text(
    column: str, name: str, texts: Sequence[str]
) -> tuple[TextInput, dict[str, Field], str]:
    """Return how the column is tokenised, the arrays that it becomes, and that in words."""
    config, loaded, stored = _load(name)
    lengths = np.array([len(own.ids) for own in loaded.backend_tokenizer.encode_batch(list(texts))])
    limit = _encoder_positions(name, config, loaded)
    text = TextInput(
        column=column, name=name, tokenizer=stored, config=config.to_dict(), max_tokens=limit
    )
    shape = [int(min(limit, 2 * lengths.max()))]  # with room for the texts outside this sample
    fields = {
        "input_ids": Field(dtype="int32", shape=shape),
        "attention_mask": Field(dtype="uint8", shape=shape),
    }
    words = f"text of {lengths.mean():.0f} tokens on average, and at most {lengths.max():,}"
    return (
        text,
        fields,
        words
        + (f"; {(lengths > limit).mean():.1%} are cut at {limit}" if lengths.max() > limit else ""),
    )


@lru_cache(maxsize=4)
def _tokenizer(stored: str, length: int | None) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UsageError(NEEDS_EXTRA) from None
    tokenizer = Tokenizer.from_str(zlib.decompress(base64.b64decode(stored)).decode())
    if length:
        tokenizer.enable_truncation(length)
    return tokenizer


def token_ids(texts: Iterable[str], text: TextInput) -> list[list[int]]:
    """Whole, and without special tokens."""
    valid = [own.encode(errors="replace").decode() for own in texts]  # JSON can hold half an emoji
    encoded = _tokenizer(text.tokenizer, None).encode_batch(valid, add_special_tokens=False)
    return [own.ids for own in encoded]


def tokenise(texts: Sequence[str], text: TextInput, length: int) -> Examples:
    """Cut or padded to `length`. The model leaves the padding out again."""
    ids, mask = np.zeros((len(texts), length), np.int32), np.zeros((len(texts), length), np.uint8)
    for row, own in enumerate(_tokenizer(text.tokenizer, length).encode_batch(list(texts))):
        ids[row, : len(own.ids)], mask[row, : max(1, len(own.ids))] = own.ids, 1
    return {"input_ids": ids, "attention_mask": mask}
