"""Keeps the C allocator from holding on to the buffers that FSDP2 frees on a CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_freed_buffers(least_bytes: int = 1 << 20) -> None:
    """From now on, freed allocations of this size go back to the system.

    glibc would keep those of up to 32 MB in its heap. FSDP2 allocates and frees each block's weights
    and gradients in every step, and the holes that this leaves double a worker's memory.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, least_bytes)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2 * least_bytes)
