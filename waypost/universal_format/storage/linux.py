"""What local storage needs of Linux that Python's `os` module lacks."""

import ctypes
import errno
import os
from contextlib import suppress
from pathlib import Path

import psutil

_AT_FDCWD, _RENAME_NOREPLACE = -100, 1
_WAIT_BEFORE_WRITE_AND_WAIT_AFTER = 1 | 2 | 4
_libc = ctypes.CDLL(None, use_errno=True)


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


def _call(name: str, *arguments: object) -> None:
    if not hasattr(_libc, name):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if getattr(_libc, name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
