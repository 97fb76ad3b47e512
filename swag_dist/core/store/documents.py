"""Versioned, checksummed JSON documents, and the records by which they name other files."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, TypedDict

import pydantic_core
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from swag_dist.core.store.location import Location
from swag_dist.core.store.migrations import migrate
from swag_dist.errors import FormatError, SwagError, UsageError

MAX_DOCUMENT_BYTES = 64 << 20
_READS = 4


def _checksum(body: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


@dataclass(frozen=True)
class Format:
    """A kind of document, with the version that this release writes. Older ones are migrated."""

    kind: str
    version: int
    sealed: bool = (
        True  # it names its kind and has a checksum. Files meant for people have neither.
    )

    def write(self, file: Location, body: Mapping[str, Any], *, durable: bool = True) -> None:
        document = {"format_version": self.version, **body}
        if self.sealed:
            document = {"format": f"swag-dist/{self.kind}", **document}
            document["crc32"] = _checksum(document)
        write_json(file, document, durable=durable)

    def read(self, file: Location) -> dict[str, Any]:
        """Return the body, in today's form."""
        document = read_json(file)
        version = document.get("format_version") if isinstance(document, dict) else None
        if not isinstance(version, int) or (
            self.sealed and document.get("format") != f"swag-dist/{self.kind}"
        ):
            raise FormatError(f"{file} doesn't describe a swag-dist {self.kind}.")
        if version > self.version:
            raise UsageError(  # not a FormatError, which would let a reader take it for damage
                f"{file} has format version {version}, which is newer than the {self.version} "
                "that this release reads. Upgrade swag-dist."
            )
        if self.sealed and document.pop("crc32", None) != _checksum(document):
            raise FormatError(f"{file} was altered or damaged: its checksum doesn't match.")
        body = {k: v for k, v in document.items() if k not in ("format", "format_version")}
        with interpreting(file):
            migrate(self.kind, body, version, self.version)
        return body


def read_json(file: Location) -> Any:
    """Read a JSON file.

    An object store's read is a HEAD and then a GET, so a file rewritten between them is cut.
    """
    retrying = Retrying(
        retry=retry_if_exception(
            lambda error: isinstance(error, FormatError) and file.size() is not None
        ),
        stop=stop_after_attempt(1 if file.is_local else _READS),
        wait=wait_fixed(0.1),
        reraise=True,
    )
    return retrying(_read_json_once, file)


def _read_json_once(file: Location) -> Any:
    size = file.size()
    if size is None:
        raise FormatError(f"{file} is missing.")
    if size > MAX_DOCUMENT_BYTES:
        raise FormatError(
            f"{file} has {size:,} bytes; the limit is {MAX_DOCUMENT_BYTES >> 20} MiB."
        )
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        raise FormatError(f"{file} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is damaged: it isn't valid JSON ({error}).") from None


def write_json(file: Location, value: Any, *, durable: bool = True) -> None:
    """Write a value as a JSON file, which appears whole or not at all."""
    file.write_bytes(json.dumps(value, indent=1).encode() + b"\n", durable=durable)


def without_nan(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by null."""
    return json.loads(pydantic_core.to_json(value, inf_nan_mode="null"))


File = Any  # a FileRecord, which pydantic can't check before Python 3.12. Reading the file does.


@contextmanager
def interpreting(file: Location) -> Iterator[None]:
    """Blame the file for content of the wrong structure."""
    try:
        yield
    except SwagError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"{file} is malformed ({type(error).__name__}: {error}).") from None


class FileRecord(TypedDict):
    """Names a file, with what is needed to verify it."""

    path: str  # relative to the document's folder
    bytes: int
    crc32: int


def locate(folder: Location, path: str) -> Location:
    """Resolve a path from a document, which may not lead out of its folder."""
    if path.startswith("/") or ".." in PurePosixPath(path).parts or ":" in path:
        raise FormatError(f"A manifest in {folder} names {path!r}, which lies outside the folder.")
    return folder / path


def check_content(file: Location, size: int, crc32: int, content: Any) -> None:
    """Raise unless `content`, any buffer, is what was written."""
    if len(content) != size:
        raise FormatError(f"{file} is cut or altered: it has {len(content):,} of {size:,} bytes.")
    if zlib.crc32(content) != crc32:
        raise FormatError(f"{file} was altered or damaged: its checksum doesn't match.")


class _ChecksummingSink:
    closed = False

    def __init__(self, sink: IO[bytes]) -> None:
        self._sink = sink
        self.size = self.crc32 = 0

    def write(self, content: Any) -> int:
        view = memoryview(content).cast("B")
        for start in range(0, len(view), 1 << 20):  # so that the write finds it in the cache
            part = view[start : start + (1 << 20)]
            self.crc32 = zlib.crc32(part, self.crc32)
            self._sink.write(part)
        self.size += len(view)
        return len(view)

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        self._sink.flush()


def write_recorded(
    folder: Location, path: str, produce: Callable[[Any], object], *, durable: bool = True
) -> FileRecord:
    """Write a file, taking its size and checksum on the way."""

    def record(file: IO[bytes]) -> FileRecord:
        sink = _ChecksummingSink(file)
        produce(sink)
        return {"path": path, "bytes": sink.size, "crc32": sink.crc32}

    return (folder / path).write(record, durable=durable)
