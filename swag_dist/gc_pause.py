"""Works around three faults of Python 3.11, where a garbage collection lets another thread run at a bad moment.

`sys._current_frames` can then deadlock (gh-106883). Reading `f_back` of another thread's frame can crash the
process, as that thread may return from its callers meanwhile. `ast.parse`, with which NumPy reads the header
of every array, can raise "AST constructor recursion depth mismatch" (gh-106905).
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()  # or one thread would end another's pause
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause Python's garbage collection. Use it for short calls only, as other threads wait for it."""
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
