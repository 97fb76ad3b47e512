"""Keeps credentials out of messages, stored configs and MLflow."""

import re
from typing import Any

_USERINFO = re.compile(r"(?<=://)[^/\s@]*:[^\s?]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
# Not every `*_token` is one: tokenisers have `pad_token` and the like.
_SECRET = (
    r"(?:(?:\w*[_-])?(?:secret|password|passwd|(?:access|api|secret)[_-]?key"
    r"|(?:access|api|auth|bearer|hf|hub|session)[_-]?token)|token)"
)
_QUERY = re.compile(rf"([?&](?:{_SECRET}|sig)=)[^&\s]+", re.IGNORECASE)  # `sig` is Azure's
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
    return HIDDEN if re.fullmatch(_SECRET, key, re.IGNORECASE) else redact(value)
