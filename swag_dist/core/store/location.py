"""A file or folder on disk or in an object store. All storage goes through this class."""

import errno
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
import tenacity
from pyarrow import fs as arrow_fs

from swag_dist.core.store.file_locks import lock
from swag_dist.errors import StorageError, StorageRefusedError, UsageError
from swag_dist.redaction import redact

T = TypeVar("T")

ATTEMPTS = 4  # for remote storage, with waits of 0.5, 1 and 2 seconds

_retrying = tenacity.retry(
    retry=tenacity.retry_if_exception_type(OSError)
    & tenacity.retry_if_not_exception_type(FileNotFoundError),
    stop=tenacity.stop_after_attempt(ATTEMPTS),
    wait=tenacity.wait_exponential(0.5),
    reraise=True,
)
_LARGEST_COPY = 4 << 30  # S3 copies no more than 5 GB in one step
_REFUSALS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG)
_BUFFER = 8 << 20  # a small buffer turns one read of a shard into hundreds of requests


@cache
def _remote(root: str) -> tuple[Any, str]:
    try:
        filesystem, path = arrow_fs.FileSystem.from_uri(root)
    except (pa.ArrowException, OSError) as error:
        raise UsageError(redact(f"{root} can't be used as storage: {error}")) from None
    return filesystem, path.rstrip("/")


@dataclass(frozen=True)
class Location:
    """An absolute local path, or a URI whose query holds the filesystem's options."""

    base: str
    query: str = ""

    @classmethod
    def of(cls, uri: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(uri, Location):
            return uri
        text = os.fspath(uri)
        if text.startswith("file://"):
            text = _remote(text)[1]
        if not re.match(r"[a-z][a-z0-9+]*://", text):
            return cls(os.path.abspath(os.path.expanduser(text)))
        base, _, query = text.partition("?")
        return cls(base.rstrip("/"), query)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.base.rstrip('/')}/{name}", self.query)

    def __str__(self) -> str:
        """For people: without options or credentials."""
        return redact(self.base)

    @property
    def uri(self) -> str:
        """The location as text, which `Location.of` takes."""
        return f"{self.base}?{self.query}" if self.query else self.base

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.base)

    @property
    def name(self) -> str:
        return posixpath.basename(self.base)

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.base), self.query)

    def filesystem(self) -> tuple[Any, str]:
        """Return the pyarrow filesystem and the path on it."""
        if self.is_local:
            return arrow_fs.LocalFileSystem(), self.base
        parts = urlsplit(self.base)
        root = f"{parts.scheme}://{parts.netloc}"
        filesystem, bucket = _remote(Location(root, self.query).uri)
        return filesystem, (bucket + self.base[len(root) :]).lstrip("/")

    def _attempt(self, verb: str, action: Callable[[Any, str], T]) -> T:
        """Run `action(filesystem, path)`. A missing file raises FileNotFoundError at once."""

        def once() -> T:
            return action(*self.filesystem())

        try:
            return once() if self.is_local else _retrying(once)()
        except FileNotFoundError:
            if verb != "write":
                raise
            raise StorageRefusedError(
                f"Can't write {self}: its folder or bucket is gone."
            ) from None
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else str(error)
            kind = StorageRefusedError if error.errno in _REFUSALS else StorageError
            raise kind(redact(f"Can't {verb} {self}: {reason}")) from error

    def _info(self) -> Any:
        return self._attempt("reach", lambda fs, path: fs.get_file_info(path))

    def exists(self) -> bool:
        return bool(self._info().type != arrow_fs.FileType.NotFound)

    def size(self) -> int | None:
        """The file's size in bytes, or None if this isn't a file."""
        info = self._info()
        return int(info.size) if info.is_file else None

    def version(self) -> tuple[int | None, int | None]:
        """The file's size and time of change."""
        info = self._info()
        return info.size, info.mtime_ns

    def children(self) -> list[str]:
        """The sorted names in this folder: none if it doesn't exist."""

        def listed(fs: Any, path: str) -> Any:
            return fs.get_file_info(arrow_fs.FileSelector(path, allow_not_found=True))

        try:
            infos = self._attempt("list", listed)
        except FileNotFoundError:  # Arrow raises this if the folder is made while it looks
            infos = self._attempt("list", listed)
        return sorted(info.base_name for info in infos)

    def files(self) -> list[str]:
        """The paths of all files below this folder, relative to it. Python's caches don't count."""
        found = []
        for name in self.children():
            if (self / name).size() is not None:
                found.append(name)
            elif name != "__pycache__":
                found += [f"{name}/{path}" for path in (self / name).files()]
        return found

    def stream(self, consume: Callable[[IO[bytes]], T]) -> T:
        """Pass the open file to `consume`, again from the start if a remote read fails."""

        def read(fs: Any, path: str) -> T:
            with fs.open_input_stream(path, compression=None, buffer_size=_BUFFER) as file:
                return consume(file)

        return self._attempt("read", read)

    def read_bytes(self) -> bytes:
        return self.stream(lambda file: file.read())

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        """Give a local path with the file's content. A memory map of it outlives the context."""
        if self.is_local:
            yield Path(self.base)
            return
        with tempfile.TemporaryDirectory(prefix="swag-dist-") as folder:
            copy = Location(folder) / self.name
            self.copy_to(copy)
            yield Path(copy.base)

    def copy_to(self, target: "Location", *, durable: bool = False) -> None:
        def produce(sink: IO[bytes]) -> None:
            self.stream(lambda file: shutil.copyfileobj(file, _rewound(sink), _BUFFER))

        target.write(produce, durable=durable)

    def copy_tree(self, target: "Location") -> None:
        for name in self.children():
            child = self / name
            (child.copy_tree if child.size() is None else child.copy_to)(target / name)

    def write(self, produce: Callable[[IO[bytes]], T], *, durable: bool = True) -> T:
        """Make the file from what `produce` writes. It appears whole or not at all.

        `durable` waits until a local file is on the disk.
        """
        if self.is_local:
            return self._attempt("write", lambda _, path: write_atomically(path, produce, durable))
        # pyarrow publishes a partial object when an error interrupts its stream. So the upload
        # goes to another name, and the server copies it. Shards skip that: their names are new,
        # and they count only once a manifest names them.
        with self._attempt("write", lambda *_: tempfile.SpooledTemporaryFile(_BUFFER)) as staged:
            result = self._attempt("write", lambda *_: produce(_rewound(staged)))
            direct = staged.tell() > _LARGEST_COPY or self.name.endswith((".arrow", ".tar"))
            suffix = "" if direct else _partial_suffix()

            def upload(fs: Any, path: str) -> None:
                staged.seek(0)
                with fs.open_output_stream(path + suffix, compression=None) as sink:
                    shutil.copyfileobj(staged, sink, _BUFFER)
                if suffix:  # not `move`, which Azure's plain blob stores lack
                    fs.copy_file(path + suffix, path)
                    fs.delete_file(path + suffix)

            self._attempt("write", upload)
        return result

    def write_bytes(self, content: bytes, *, durable: bool = True) -> None:
        self.write(lambda sink: sink.write(content), durable=durable)

    def clear_partial_writes(self) -> None:
        """Delete what killed writers of this file or folder left beside it, but no live writer's."""
        pattern = rf"\.?{re.escape(self.name)}\.[0-9a-f]{{8}}\.partial"
        for name in self.parent.children():
            leftover = self.parent / name
            if not re.fullmatch(pattern, name):
                continue
            unused = locked(leftover.base) if self.is_local else nullcontext()
            with suppress(BlockingIOError, FileNotFoundError), unused:
                leftover.delete()

    def delete(self) -> None:
        """Remove this file, or this folder with all in it, if it exists."""
        info = self._info()
        with suppress(FileNotFoundError):
            if info.is_file:
                self._attempt("delete", lambda fs, path: fs.delete_file(path))
            elif info.type == arrow_fs.FileType.Directory:
                self._attempt("delete", lambda fs, path: fs.delete_dir(path))


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Mark a local file or folder as in use, until this process ends or leaves the context.

    Raises BlockingIOError if it is in use already.
    """
    handle = os.open(path, os.O_RDONLY)
    try:
        lock(handle, wait=False)
        yield
    finally:
        os.close(handle)


def _partial_suffix() -> str:
    return f".{uuid.uuid4().hex[:8]}.partial"


def _rewound(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    file.truncate()
    return file


def write_atomically(path: str, produce: Callable[[IO[bytes]], T], durable: bool) -> T:
    """Write a local file under another name, and then rename it. Every local write goes through here."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = path + _partial_suffix()
    try:
        with open(partial, "wb") as file, locked(partial):
            result = produce(file)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
    return result
