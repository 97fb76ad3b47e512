"""What text and language models share: a Hugging Face tokenizer, which is stored with the data."""

import base64
import shlex
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from swag_dist.errors import QUANTISED, SwagError, UsageError
from swag_dist.training.data.spec import Spec

NEEDS_EXTRA = (
    "A pretrained text model needs the extra `text`: pip install 'swag-dist[text]'. "
    "Or give fit model.backbone=null, to train from scratch."
)


class TextInput(BaseModel):
    """A column of text, and all that turning it into a Hugging Face model's inputs needs."""

    column: str
    name: str  # of the model
    tokenizer: str  # its JSON, compressed and in base64
    config: dict[str, Any]
    max_tokens: int
    # For a language model alone:
    start_token: int | None = None  # what comes before each document
    end_token: int | None = None


class Tokenised(Spec):
    """Text as token ids."""

    title = "text that was packed with --tokenizer"
    packages = ("tokenizers",)

    text: TextInput

    @property
    def input_names(self) -> list[str]:
        return [self.text.column]

    def takes(self, other: Spec) -> bool:
        """Whether the other data has the same tokenizer. Its texts may have any length."""
        return isinstance(other, type(self)) and other.text.tokenizer == self.text.tokenizer


@contextmanager
def hub_failure(name: str) -> Iterator[None]:
    """Turn any error in fetching a model from the hub into a message that names it."""
    try:
        yield
    except (SwagError, ImportError):
        raise
    except Exception as error:  # the hub has a different kind for each way of failing
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise UsageError(
            f"The pretrained model {name!r} can't be loaded: {cause}\nIf this machine is offline, run "
            f"`hf download {shlex.quote(name)} --local-dir FOLDER` on one that isn't, bring that folder, and give "
            "it in place of the name, as in model.backbone=FOLDER. fit trains from scratch with model.backbone=null."
        ) from None


def load_from_hub(name: str) -> tuple[Any, Any, str]:
    """A model's config, its tokenizer, and that as it is stored."""
    try:
        import transformers
    except ImportError:
        raise UsageError(NEEDS_EXTRA) from None
    transformers.logging.set_verbosity_error()
    with hub_failure(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{name} {QUANTISED}")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return config, loaded, base64.b64encode(zlib.compress(tokenizer.to_str().encode())).decode()


@lru_cache(maxsize=4)
def stored_tokenizer(stored: str, length: int | None) -> Any:
    """Open a tokenizer from the form in which it is stored with the data."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UsageError(NEEDS_EXTRA) from None
    tokenizer = Tokenizer.from_str(zlib.decompress(base64.b64decode(stored)).decode())
    if length:
        tokenizer.enable_truncation(length)
    return tokenizer
