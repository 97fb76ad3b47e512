"""Keeps credentials out of messages, stored configs and MLflow."""

import re
from typing import Any

_USERINFO = re.compile(r"(?<=://)[^/\s@]*:[^\s@]*@")
_SECRET = r"(?:\w*[_-])?(?:secret|password|passwd|token|(?:access|api|secret)[_-]?key)"
_QUERY = re.compile(rf"([?&]{_SECRET}=)[^&\s]+", re.IGNORECASE)
# Tokenisers have `pad_token` and the like, which are settings rather than secrets.
_NOT_SECRET = re.compile(r"(pad|bos|eos|unk|cls|sep|mask|class)_token", re.IGNORECASE)
HIDDEN = "***"


def redact(text: str) -> str:
    """Remove the user, password and secret options from every URI in the text."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USERINFO.sub("", text))


def redact_tree(value: Any, key: str = "") -> Any:
    """Copy nested settings with URIs redacted, and text hidden under keys such as `api_key`."""
    if isinstance(value, dict):
        return {name: redact_tree(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [redact_tree(item, key) for item in value]
    if not isinstance(value, str):
        return value
    secret = re.fullmatch(_SECRET, key, re.IGNORECASE) and not _NOT_SECRET.fullmatch(key)
    return HIDDEN if secret else redact(value)
