"""Tells glibc's allocator to keep freed memory for the next step.

By default it soon returns freed tensors to the system, and the next step pays a page fault for every
4 KB of them again. With any other C library, these functions do nothing.
"""

import ctypes
import platform

# The numbers of two options of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Makes this process reuse the memory that it frees, instead of returning it to the system."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # the largest value that glibc accepts
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Returns the kept memory to the system, before other work whose memory would come on top of it."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
