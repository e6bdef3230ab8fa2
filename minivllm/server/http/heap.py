"""Returns the memory of large requests to the operating system once they have ended.

glibc keeps a heap for each thread, and by default lets each stay up to 64 MiB larger than needed.
Allocators without mallopt and malloc_trim are left as they are.
"""

from __future__ import annotations

import ctypes
import gc

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def limit_spare_memory() -> None:
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 2**21)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**22)


def trim() -> None:
    gc.collect()  # an error's traceback forms a cycle with the frames that hold the body
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
