"""What local storage and shared memory need of Linux that Python's `os` and `mmap` modules lack."""

import ctypes
import errno
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_AT_FDCWD, _RENAME_NOREPLACE = -100, 1
_WAIT_BEFORE_WRITE_AND_WAIT_AFTER = 1 | 2 | 4

_HUGE_BYTES = 2 << 20
# Linux has these, the second since 6.1, and Python's mmap does not.
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def file_system_of(folder: str) -> str | None:
    """The type of the file system that holds `folder`, such as ext4 or fuse.rclone; None if that cannot be told."""
    place = Path(os.path.realpath(folder))
    kinds = {}
    with suppress(OSError):
        kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[str(above)] for above in (place, *place.parents) if str(above) in kinds), None)


def rename_if_absent(path: str, new_path: str) -> None:
    """Rename in one atomic step, or raise FileExistsError if `new_path` is taken."""
    _call("renameat2", _AT_FDCWD, os.fsencode(path), _AT_FDCWD, os.fsencode(new_path), _RENAME_NOREPLACE)


def write_back(file: int) -> None:
    """Wait until the file's cached pages are written. Unlike fsync, it does not tell a mount that the file is done."""
    _call("sync_file_range", file, ctypes.c_int64(0), ctypes.c_int64(0), _WAIT_BEFORE_WRITE_AND_WAIT_AFTER)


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
        address = ctypes.addressof(ctypes.c_char.from_buffer(reserved))
        address += -address % _HUGE_BYTES
        mapped = _libc.mmap(address, nbytes, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, file, start)
        return bool(mapped == address and _libc.madvise(address, nbytes, _MADV_COLLAPSE) == 0)


def _call(name: str, *arguments: object) -> None:
    if not hasattr(_libc, name):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if getattr(_libc, name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
