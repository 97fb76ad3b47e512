"""Seeds derived from keys, so that no random stream depends on what was drawn before it."""

import hashlib
import json


def derive_seed(*key: int | str) -> int:
    """Hash a key such as (seed, "epoch", chain, epoch) to 63 bits. Stored runs depend on it."""
    hashed = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(hashed, "little") >> 1


def tag(*parts: object) -> str:
    """A short name for any JSON values."""
    return f"{derive_seed(json.dumps(parts, sort_keys=True)):016x}"[:12]


def digest(text: str) -> str:
    """A hash by which a rare category is recognised again, without storing it readably."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
