"""Each rank's log in the run's folder: its stages, its errors, and whatever its code prints."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from swag_dist.redaction import redact
from swag_dist.store.location import Location

_KEPT_CHARACTERS = 1 << 20  # the newest, since an object store rewrites the whole file each time


class RankLog:
    """Goes on from what earlier attempts logged. `flush` may be called from another thread."""

    def __init__(self, file: Location) -> None:
        self._file, self._lock, self._text = file, threading.Lock(), ""
        self._new: list[str] = []
        with suppress(FileNotFoundError):
            self._text = file.read_bytes().decode(errors="replace")

    def note(self, message: str) -> None:
        self.write(f"{time.strftime('%Y-%m-%d %H:%M:%SZ', time.gmtime())} {message}\n")

    def write(self, text: str) -> None:
        self._new.append(text)

    def flush(self) -> None:
        with self._lock:
            if count := len(self._new):
                text = self._text + redact("".join(self._new[:count])[-_KEPT_CHARACTERS:])
                text = text[-_KEPT_CHARACTERS:]
                self._file.write_bytes(text.encode(errors="replace"), durable=False)
                self._text, self._new[:count] = text, []

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Also log what this thread writes to `sys.stdout` and `sys.stderr`."""
        copiers = {name: _Copier(getattr(sys, name), self) for name in ("stdout", "stderr")}
        for name, copier in copiers.items():
            setattr(sys, name, copier)
        try:
            yield
        finally:
            for name, copier in copiers.items():
                copier.thread = None
                if getattr(sys, name) is copier:  # the progress bar replaces them too
                    setattr(sys, name, copier.stream)


class _Copier:
    def __init__(self, stream: Any, log: RankLog) -> None:
        self.stream, self._log = stream, log
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        written: int = self.stream.write(text)
        if threading.get_ident() == self.thread:
            self._log.write(text)
        return written

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
