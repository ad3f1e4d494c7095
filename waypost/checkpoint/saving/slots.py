"""One staging buffer: reserved once, touched once, and used again and again."""

import errno
import mmap
import os
from contextlib import suppress
from typing import Any

import torch

from waypost.checkpoint.levels.protect import PARITY_BUFFER
from waypost.checkpoint.levels.shelf import MEMORY, Lease
from waypost.checkpoint.saving.headroom import headroom, loader_reserve
from waypost.errors import StateError
from waypost.universal_format.descriptors import File, keep_from_children
from waypost.universal_format.storage.huge_pages import HugeMapping, make_huge

BUFFER = "buffer"

# Other ranks of the node are reserving too, so the headroom is looked at again after each of these.
_RESERVE_STEP_BYTES = 64 << 20
_SPARE_BYTES = 64 << 20


class Slot:
    """With a `lease` it is a file on a shelf, and outlives the process. Making one raises OSError."""

    def __init__(self, nbytes: int, lease: Lease | None) -> None:
        self.lease = lease
        self._mappings = {BUFFER: _map(nbytes, lease, BUFFER)}
        self._pinned_on: int | None = None
        self.memory = memoryview(self._mappings[BUFFER])
        self.tensor = torch.frombuffer(self._mappings[BUFFER], dtype=torch.uint8)
        # The typed views that the last save copied into, and the plan that they belong to.
        self.views: tuple[object, list[Any]] = (None, [])
        # How much parity it was last asked for, even if there was no room.
        self.parity_bytes: int | None = None

    @property
    def is_lost(self) -> bool:
        """Its file was removed, as systemd's RemoveIPC does, so what is staged here would not outlive the process."""
        return self.lease is not None and not os.path.exists(os.path.join(self.lease.path, BUFFER))

    def reserve_parity(self, nbytes: int) -> None:
        """Take the room for parity ahead of `parity`, which gives back what is not needed. Raises OSError."""
        if self.lease is not None and len(self._mappings.get(PARITY_BUFFER, b"")) <= nbytes:
            with _open(self.lease, PARITY_BUFFER) as file:
                _allocate(file.fileno(), _with_slack(nbytes), self.lease)

    def parity(self, nbytes: int) -> memoryview:
        self.parity_bytes = nbytes
        if self.lease is None:
            raise StateError("this rank has no memory that outlives it")
        if len(self._mappings.get(PARITY_BUFFER, b"")) <= nbytes:
            try:
                self._mappings[PARITY_BUFFER] = _map(nbytes, self.lease, PARITY_BUFFER)
            except OSError as error:
                raise StateError(f"parity needs {nbytes} bytes in {self.lease.shelf.base}: {error.strerror}") from None
        return memoryview(self._mappings[PARITY_BUFFER])

    def clear(self) -> None:
        """Take back what the folder says it holds, before that is overwritten."""
        if self.lease is not None:
            self.lease.empty(spare=list(self._mappings))

    def pin(self) -> None:
        """Register the memory with CUDA, so that a device can write to it at full speed beside its other work."""
        # CUDA cannot pin a file on a disk; copies into one still work, through the driver's own buffer.
        if self._pinned_on is None and (self.lease is None or self.lease.shelf.level == MEMORY):
            status = torch.cuda.cudart().cudaHostRegister(self.tensor.data_ptr(), len(self.memory), 1)
            if int(status):
                raise StateError(
                    f"CUDA cannot pin {len(self.memory)} bytes of staging memory (error {int(status)}); "
                    "staging_dir= must be on tmpfs, and the host must have that much to spare"
                )
            self._pinned_on = torch.cuda.current_device()

    def leave(self) -> None:
        """Give it up, with what it holds, to the next process."""
        self._unpin()
        if self.lease is not None:
            self.lease.release()

    def discard(self) -> None:
        """Free the pages now: an error's traceback or a forked child's descriptor may hold the mapping for long."""
        self._unpin()
        if self.lease is not None:
            self.lease.remove()
        for mapping in self._mappings.values():
            for advice in (mmap.MADV_REMOVE, mmap.MADV_DONTNEED):  # for shared and for private memory
                with suppress(OSError):
                    mapping.madvise(advice)

    def _unpin(self) -> None:
        if self._pinned_on is not None:
            # This thread may be on device 0, and must not make a context there.
            with suppress(RuntimeError), torch.cuda.device(self._pinned_on):
                torch.cuda.cudart().cudaHostUnregister(self.tensor.data_ptr())
            self._pinned_on = None


def check_room(nbytes: int, folder: str | None, *, in_memory: bool) -> None:
    """Raise OSError, with the figures, unless that many bytes can be had."""
    if folder is not None:
        status, reserve = os.statvfs(folder), loader_reserve(folder)
        if status.f_blocks and (free := status.f_bavail * status.f_frsize) < nbytes + reserve:
            left_for = f", and {reserve} must stay free for data loader workers" if reserve else ""
            raise OSError(errno.ENOSPC, f"only {free} bytes are free{left_for}")
    if in_memory and (left := headroom()) is not None and left[0] < nbytes + min(nbytes, _SPARE_BYTES):
        raise OSError(errno.ENOMEM, f"only {left[0]} bytes are left of {left[1]}")


def _map(nbytes: int, lease: Lease | None, name: str) -> mmap.mmap:
    size = _with_slack(nbytes)
    if lease is None:
        check_room(size, None, in_memory=True)
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
    else:
        with _open(lease, name) as file:
            kind = HugeMapping if _allocate(file.fileno(), size, lease) else mmap.mmap
            mapping = kind(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    # Data loader workers are forked, and would keep the pages alive.
    keep_from_children(mapping)
    return mapping


def _with_slack(nbytes: int) -> int:
    """The slack spares a state that grows a little at each save from a new slot each time."""
    size = nbytes + min(nbytes // 64, 16 << 20) + 1
    return size + -size % mmap.PAGESIZE


def _open(lease: Lease, name: str) -> File:
    return File(os.path.join(lease.path, name), os.O_RDWR | os.O_CREAT, 0o600)


def _allocate(file: int, size: int, lease: Lease) -> bool:
    """Give the file exactly `size` bytes of real pages, and return whether they are huge ones."""
    had = os.fstat(file).st_size
    if had > size:
        os.ftruncate(file, size)
    in_memory = lease.shelf.level == MEMORY
    huge = in_memory and size > _RESERVE_STEP_BYTES
    for start in range(0, size, _RESERVE_STEP_BYTES):
        stop = min(start + _RESERVE_STEP_BYTES, size)
        if (needed := size - max(start, had)) > 0:
            check_room(needed, lease.path, in_memory=in_memory)
        huge = huge and make_huge(file, start, stop)
        # Without this a full /dev/shm grants the size, and the first touch is a SIGBUS.
        os.posix_fallocate(file, start, stop - start)
    return huge
