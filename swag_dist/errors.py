"""Errors that name their cause. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class SwagError(Exception):
    """The base of every error that swag_dist raises on purpose."""


class UsageError(SwagError, ValueError):
    """An argument, a setting or an input that can't be used."""


class BusyError(UsageError):
    """Another job is writing the same folder."""


class FormatError(SwagError, ValueError):
    """A stored file is missing, damaged or of another format."""


class DivergedError(SwagError, ValueError):
    """The loss or the weights are no longer finite."""


class StorageError(SwagError):
    """The storage can't be reached or written."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first few items for a message."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
