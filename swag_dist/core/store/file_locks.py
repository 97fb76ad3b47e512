"""POSIX file locks. All storage needs them, so this is also where Windows is turned away."""

from swag_dist.errors import UsageError

try:
    from fcntl import LOCK_EX, LOCK_NB, flock
except ImportError:
    raise UsageError(
        "swag-dist needs Linux or macOS. On Windows, install and run it in WSL: `wsl --install` sets that up."
    ) from None


def lock(handle: int, *, wait: bool) -> None:
    """Lock an open file or folder until it is closed. Without `wait`, raise BlockingIOError if it is locked."""
    try:
        flock(handle, LOCK_EX if wait else LOCK_EX | LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass  # not every network filesystem has locks
