"""Huge pages for files in shared memory, which tmpfs does not give unless it is mounted to."""

import ctypes
import mmap
import os
import sys
from functools import cache

_HUGE_BYTES = 2 << 20
# Linux has these, the second since 6.1, and Python's mmap does not.
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25


class HugeMapping(mmap.mmap):
    """Marks a mapping as backed by huge pages, so that direct writes use it without a copy."""


def make_huge(file: int, start: int, stop: int) -> bool:
    """Ask for huge pages in this range of a tmpfs file, which keeps its contents and grows as needed.

    False if the kernel has none or does not allow it. `start` must be page-aligned; a partial last page is skipped.
    """
    nbytes = (stop - start) // _HUGE_BYTES * _HUGE_BYTES
    if sys.platform != "linux" or not nbytes:
        return not nbytes
    # The kernel only collapses a range that holds at least one small page, so write a byte into each.
    had = os.fstat(file).st_size
    for end in range(start + _HUGE_BYTES, stop + 1, _HUGE_BYTES):
        if end > had:
            os.pwrite(file, b"\0", end - 1)
    # The address must be as aligned as the offset, so the file is mapped over part of a larger reservation.
    with mmap.mmap(-1, nbytes + _HUGE_BYTES, mmap.MAP_PRIVATE) as reserved:
        address, libc = ctypes.addressof(ctypes.c_char.from_buffer(reserved)), _libc()
        address += -address % _HUGE_BYTES
        mapped = libc.mmap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, file, start)
        return bool(mapped == address and libc.madvise(address, nbytes, _MADV_COLLAPSE) == 0)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
