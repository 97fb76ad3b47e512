"""Turns a user's text file into text."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from swag_dist.errors import UsageError

_SAMPLE_BYTES, _PIECE_CHARACTERS = 1 << 16, 1 << 20


def _telling_cells(path: Path) -> bytes:
    """The first cells or lines that aren't plain ASCII. The numbers around them would mislead chardet."""
    sample = b""
    with path.open("rb") as file:
        for stretch in iter(lambda: file.read(_SAMPLE_BYTES) + file.readline(), b""):
            if not stretch.isascii():
                cells = re.split(rb"[,;\t\r\n]", stretch)
                sample += b"".join(cell + b"\n" for cell in cells if not cell.isascii())
            if len(sample) >= _SAMPLE_BYTES:
                break
    return sample


def encoding_of(path: Path, given: str | None = None, learned: str | None = None) -> str:
    """Return Python's name for the encoding.

    Args:
        given: what --encoding says.
        learned: the encoding of the file that was packed. If that was a code page, it holds for
            every later file that isn't Unicode, which may have too few words to tell by.
    """
    if given is None:
        given = chardet.detect(
            _telling_cells(path), encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True
        )["encoding"]
        if given is None:
            raise UsageError(f"{path} isn't text. Save it in UTF-8, or name its --encoding.")
        if learned and not is_unicode(learned) and not is_unicode(given):
            given = learned
    try:
        return codecs.lookup(given).name.removesuffix("-sig")
    except LookupError:
        raise UsageError(f"--encoding is a name such as cp1250, not {given!r}.") from None


def is_unicode(encoding: str) -> bool:
    """Whether an encoding is one of Unicode's."""
    return encoding.lower().startswith("utf")


def plain_lines(path: Path, encoding: str) -> Iterator[list[str]]:
    """A text file's lines, about a megabyte at a time, with any kind of line end as a newline."""
    try:
        with path.open(encoding=encoding) as file:
            while lines := file.readlines(_PIECE_CHARACTERS):
                if any("\0" in line for line in lines):
                    raise UnicodeError
                yield [line.removeprefix("\ufeff") for line in lines]
    except UnicodeError:
        raise UsageError(
            f"{path} isn't text in {encoding}. Save it in UTF-8, or name its --encoding."
        ) from None
