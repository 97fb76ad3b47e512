"""Tells glibc's allocator what to do with freed tensors' memory, for the rest of the process."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _set_thresholds(mapped_from: int, trimmed_from: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, mapped_from)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, trimmed_from)


def return_freed_buffers(least_bytes: int = 1 << 20) -> None:
    """Give large freed blocks back to the system.

    glibc would keep those of up to 32 MB in its heap. FSDP2 allocates and frees each block's weights
    and gradients in every step, and the holes that this leaves double a worker's memory.
    """
    _set_thresholds(least_bytes, 2 * least_bytes)


def keep_freed_buffers() -> None:
    """Keep up to 128 MB of freed memory. A small network's step would spend a fifth of its time on getting it again."""
    _set_thresholds(32 << 20, 128 << 20)
