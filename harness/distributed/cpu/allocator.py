"""Tunes glibc's allocator for the steps of a small model on CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, and not return it to the system.

    Each step frees its unsharded weights and gradients. If that memory went back to the system, the next step would pay
    a page fault for each page that it allocates again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
