"""`Finding`: the outcome of one check of a machine or a cluster."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. A `warning` stops no job, and a check is `skipped` if it needs one that failed."""

    check: str
    text: str
    status: Literal["ok", "warning", "FAILED", "skipped"] = "ok"
    remedy: str = ""

    @property
    def has_failed(self) -> bool:
        return self.status == "FAILED"


def size_in_words(size: float) -> str:
    """Write a number of bytes in MB or GB."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.{int(size < 1e7)}f} MB"
