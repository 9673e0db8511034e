"""Keeping a CPU step's working memory from one step to the next."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# mallopt's parameter: its value for a run, and the most that glibc would have raised it to by itself.
_SETTINGS = {
    -1: (-1, 2**26),  # M_TRIM_THRESHOLD
    -2: (2**27, 2**17),  # M_TOP_PAD
    -3: (2**25, 2**25),  # M_MMAP_THRESHOLD
    -4: (0, 2**16),  # M_MMAP_MAX
}


@contextmanager
def reusing_memory() -> Iterator[None]:
    """XLA frees it after each step, glibc hands it back to the kernel, and the next step faults on every page."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, (during, _) in _SETTINGS.items():
        libc.mallopt(parameter, during)
    try:
        yield
    finally:
        for parameter, (_, after) in _SETTINGS.items():
            libc.mallopt(parameter, after)
        libc.malloc_trim(0)
