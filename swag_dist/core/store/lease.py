"""Keeps two jobs from writing one run.

The holder renews a small file. Another job may take over once the holder is known to be dead, or
has stopped renewing. Workers compare the token before each commit, so a holder that was only
stalled can't overwrite its successor.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from swag_dist.core.store.documents import write_json
from swag_dist.core.store.file_locks import lock
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import read_if_present
from swag_dist.errors import BusyError, StorageError, SwagError, UsageError

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 20.0
_FILE = "lease.json"


def _machine() -> str:
    """Two containers with one host name don't share their process ids."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _alive(holder: dict[str, Any]) -> bool | None:
    """None if it is on another machine."""
    if holder["machine"] != _machine():
        return None
    try:
        process = psutil.Process(holder["pid"])
        return process.create_time() == holder["started"] and process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def _busy(folder: Location, holder: dict[str, Any] | None) -> BusyError:
    who = f" (process {holder['pid']} on {holder['machine'].split()[0]})" if holder else ""
    return BusyError(f"Another job{who} is writing {folder}. Wait for it, or set another run.name.")


def _await_free(folder: Location) -> None:
    holder = read_if_present(folder / _FILE)
    if holder is None or (alive := _alive(holder)) is False:
        return
    deadline = time.monotonic() + EXPIRY_SECONDS  # watched, as the machines' clocks may differ
    while time.monotonic() < deadline:
        now = read_if_present(folder / _FILE)
        if now is None:
            return
        if alive or now != holder:
            raise _busy(folder, now)
        time.sleep(0.5)


def check_held(folder: Location, token: str) -> None:
    """Raise unless the lease with this token still holds the folder."""
    holder = read_if_present(folder / _FILE)
    unreadable = holder is None and (folder / _FILE).exists()  # as it is while being renewed
    if not unreadable and (holder is None or holder["token"] != token):
        raise UsageError(f"This job no longer holds {folder}: another one has taken it over.")


@contextmanager
def lease(folder: Location) -> Iterator[str]:
    """Hold the folder, and give the token that `check_held` takes."""
    token, released = uuid.uuid4().hex, threading.Event()
    our_lease = {"token": token, "machine": _machine(), "pid": os.getpid()}
    our_lease["started"] = psutil.Process().create_time()

    def write() -> None:
        # Always of one length, so that a read that meets a renewal still gets a whole file.
        write_json(folder / _FILE, our_lease | {"renewed": f"{time.time():.6f}"}, durable=False)

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(SwagError):
                check_held(folder, token)
                write()

    with ExitStack() as stack:
        if folder.is_local:  # a lock on the folder itself makes the check and the claim one step
            try:
                Path(folder.base).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise StorageError(f"Can't create {folder}: {error.strerror}.") from None
            stack.callback(os.close, handle := os.open(folder.base, os.O_RDONLY))
            lock(handle, wait=True)
        _await_free(folder)
        write()
    if not folder.is_local:  # of two jobs that claimed at once, the later write wins
        time.sleep(0.3)
        if (holder := read_if_present(folder / _FILE)) is None or holder["token"] != token:
            raise _busy(folder, holder)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield token
    finally:
        released.set()
        renewer.join()
        with suppress(SwagError):
            check_held(folder, token)
            (folder / _FILE).delete()
