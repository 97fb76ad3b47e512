"""Keeps credentials out of messages, stored configs and MLflow."""

import re
from typing import Any

HIDDEN = "***"

_USERINFO = re.compile(r"(?<=://)[^/\s@]*:[^\s?]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_OPTION = re.compile(r"(?<=[?&;])([\w.-]+)=([^&;\s\"']+)")  # of a URI, or of a connection string
_SIGNING = re.compile(
    r"(?i)(x-(amz|goog|oss)-)?(sig|signature|policy)|awsaccesskeyid|key-pair-id|key|code"
)
_KNOWN_FORMS = re.compile(
    r"(?<![\w/-])(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-[\w-]{32,}"
    r"|xox[abps]-[\w-]{20,}|AIza[\w-]{35}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*-----END [A-Z ]*-----"
)
# These are matched against a name's words, joined by underscores.
_SECRET_NAME = re.compile(
    r"(.*_)?(\w*secrets?|\w*passw(or)?d|pwd|passphrase|credentials?|creds|auth|authorization|cookies?|sas|jwt"
    r"|(api|access|secret|private|account|license|signing|encryption|ssh|subscription|client|auth|app)_?key"
    r"(_id)?|(access|api|auth|bearer|hf|hub|session|security|refresh|sas|github)_?token|connection_string)"
    r"|token"
)
_MAY_BE_SECRET = re.compile(
    r".*(tokens?|key|_pat|_pass|signature)"
)  # so are `pad_token` and `input_key`
_WORD = re.compile(r"([A-Z]?[a-z]++)*\d{0,2}")  # such as `layer4`
_LEAST_LENGTH = 8

_in_use: set[str] = set()


def _is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    if _SECRET_NAME.fullmatch(words):
        return isinstance(value, str) or words != "token"
    if not isinstance(value, str) or not _MAY_BE_SECRET.fullmatch(words):
        return False
    is_word = value[:1] in "<[" or all(map(_WORD.fullmatch, re.split(r"[ _./-]", value)))
    is_a_tokenizers = re.search(
        r"(^|_)(pad|bos|eos|unk|sep|cls|mask|start|end|stop|special)_", words
    )
    if words.endswith("token") and not is_a_tokenizers:
        return len(value) >= _LEAST_LENGTH and value[0] not in "<["
    return len(value) >= _LEAST_LENGTH and not is_word and not is_a_tokenizers


def _without_known_forms(text: str) -> str:
    def option(found: re.Match[str]) -> str:
        is_secret = _SIGNING.fullmatch(found[1]) or _is_secret(found[1], found[2])
        return f"{found[1]}={HIDDEN}" if is_secret else found[0]

    return _KNOWN_FORMS.sub(HIDDEN, _OPTION.sub(option, _USERINFO.sub("", text)))


def redact(text: str) -> str:
    """Remove the user and secret options from every URI, and whatever else is known to be secret."""
    for secret in sorted(_in_use, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _without_known_forms(text)


def redact_tree(value: Any, key: str = "") -> Any:
    """Copy nested settings with URIs redacted, and values hidden under keys such as `api_key`."""
    if isinstance(value, list) and not _is_secret(key, value):
        return [redact_tree(item, key) for item in value]
    if _is_secret(key, value):
        return HIDDEN
    if isinstance(value, dict):
        return {name: redact_tree(item, str(name)) for name, item in value.items()}
    return _without_known_forms(value) if isinstance(value, str) else value


def watch_for(value: Any, key: str = "", *, inside_secret: bool = False) -> None:
    """From now on `redact` hides these settings' secrets too, which a user's code may print or raise."""
    inside_secret = inside_secret or _is_secret(key, value)
    if isinstance(value, dict | list):
        for name, item in (
            value.items() if isinstance(value, dict) else ((key, item) for item in value)
        ):
            watch_for(item, str(name), inside_secret=inside_secret)
    elif inside_secret and value != HIDDEN and len(str(value)) >= _LEAST_LENGTH:
        _in_use.add(str(value))
