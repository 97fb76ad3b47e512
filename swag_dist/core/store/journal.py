"""`Journal`: rows of figures that a job adds to while it runs, such as those of its steps.

An object store can't append, and a long job has too many rows to write them all each time. So a journal is a
folder of pages, of which only the newest is written again.
"""

import time
from collections.abc import Iterator, Mapping, Sequence

from swag_dist.core.store.documents import without_nan, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import read_if_present

_PAGE_ROWS = 200


class Journal:
    """Writes one job's pages. Each is named by the time of its first row, in nanoseconds."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._name = folder, ""
        self._page: list[Mapping[str, float]] = []

    def add(self, rows: Sequence[Mapping[str, float]]) -> None:
        if not self._page or len(self._page) >= _PAGE_ROWS:
            self._name, self._page = f"{time.time_ns()}.json", []
        self._page += without_nan(rows)
        write_json(self._folder / self._name, self._page, durable=False)


class JournalReader:
    """Follows a journal, without reading its finished pages again."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._finished: set[str] = set()

    def recent_rows(self) -> Iterator[dict[str, float]]:
        """Yield the rows that are new since the last call, and any others of their pages. A figure may be None."""
        pages = [name for name in self._folder.children() if name.endswith(".json")]
        for name in pages:
            if name not in self._finished:
                yield from read_if_present(self._folder / name, [])
        self._finished.update(pages[:-1])
