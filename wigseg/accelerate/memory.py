"""Tuning of glibc's allocator. With another C library these functions do nothing."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def retain_freed_memory() -> None:
    """Keep freed blocks in the heap, so that the next layer's allocations cause no page faults."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 2**26)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def release_freed_memory() -> None:
    """Return free heap blocks to the operating system. Images of many sizes fragment the heap."""
    if _glibc:
        _glibc.malloc_trim(0)
