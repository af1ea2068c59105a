"""Tells glibc's allocator to keep freed memory for the next step.

By default it soon returns freed tensors to the system, and the next step pays a page fault for every
4 KB of them again.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # the most that it takes
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """For other work than steps, whose memory would otherwise come on top."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
