"""One staging slot: a buffer that is used again and again, and the folder that makes it outlive the process.

A buffer is reserved, touched and pinned only once, because each of those takes seconds for a large state.
"""

import errno
import logging
import mmap
import os
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from waypost.checkpoint.device import streams
from waypost.checkpoint.levels.node_store import FolderLock
from waypost.checkpoint.levels.parity import PARITY_BUFFER
from waypost.checkpoint.reports import MEMORY
from waypost.errors import StateError
from waypost.runtime.deadlines import raise_if_abandoned, start_daemon
from waypost.runtime.descriptors import File, keep_from_children
from waypost.runtime.memory import headroom, loader_reserve
from waypost.universal_format.storage.linux import HugeMapping, make_huge

_log = logging.getLogger("waypost")
# The driver runs no kernel while it pins, so that is done in ranges of this size. A host may also refuse the last ones.
PINNED_BYTES = 512 << 20
# Other ranks of the node are reserving too, so the headroom is looked at again after each step of this size.
_RESERVE_STEP_BYTES = 64 << 20
_SPARE_BYTES = 64 << 20
BUFFER = "buffer"


class StagingBuffer:
    """The file `name` in a locked folder, or with no folder private memory. Making one raises OSError."""

    def __init__(self, size: int, folder_lock: FolderLock | None, name: str) -> None:
        self._mapping = _map(size, folder_lock, name)
        self._path = None if folder_lock is None else os.path.join(folder_lock.path, name)
        self._inode = None if self._path is None else os.stat(self._path).st_ino
        self.memory = memoryview(self._mapping)
        self.tensor = torch.frombuffer(self._mapping, dtype=torch.uint8)
        # Whether `pin` has anything left to try. CUDA cannot pin a file on a disk.
        self.may_pin = folder_lock is None or folder_lock.node_store.level == MEMORY
        self._pinned: list[tuple[torch.Tensor, torch.device]] = []

    @property
    def is_lost(self) -> bool:
        """Whether its file has been removed or resized."""
        if self._path is None:
            return False
        with suppress(OSError):
            return (status := os.stat(self._path)).st_ino != self._inode or status.st_size != len(self.memory)
        return True

    def pin(self, device: torch.device) -> None:
        """Let a device write to it at full speed. Copies into what is not pinned go through the driver's own buffer."""
        if not self.may_pin or device.type != "cuda":
            return
        # An earlier call may have been cancelled halfway.
        for part in self.tensor.split(PINNED_BYTES)[len(self._pinned) :]:
            raise_if_abandoned()
            self._pinned.append((part, device))
            if not streams.pin(part, device):
                left = len(self.memory) - PINNED_BYTES * (len(self._pinned) - 1)
                fix = "staging_dir= should be on a tmpfs, and the host must have that much to spare"
                _log.warning("CUDA cannot pin %d bytes of staging memory, so saves copy more slowly; %s", left, fix)
                break
        self.may_pin = False

    def unpin(self) -> None:
        pinned, self._pinned = self._pinned, []
        if pinned:
            streams.unpin([part for part, _ in pinned], pinned[0][1])

    def free(self) -> None:
        """Give up the pages now: an error's traceback or a forked child's descriptor may hold the mapping for long."""
        self.unpin()
        for advice in (mmap.MADV_REMOVE, mmap.MADV_DONTNEED):  # for shared and for private memory
            with suppress(OSError):
                self._mapping.madvise(advice)


class SpareBuffers:
    """Buffers that outlive their Checkpointer, for a process that makes a new one in each generation of a job."""

    def __init__(self) -> None:
        # By their folder's path. The one private buffer is under None.
        self._buffers: dict[str | None, StagingBuffer] = {}
        self._lock = threading.Lock()

    def has(self, path: str) -> bool:
        return path in self._buffers

    def put(self, path: str | None, buffer: StagingBuffer) -> None:
        with self._lock:
            self._buffers[path], earlier = buffer, self._buffers.get(path)
        if earlier is not None:
            earlier.unpin()

    def take(self, path: str | None, nbytes: int) -> StagingBuffer | None:
        with self._lock:
            buffer = self._buffers.pop(path, None)
        if buffer is not None and (buffer.is_lost or not fits(len(buffer.memory), nbytes)):
            buffer.unpin()
            return None
        return buffer

    def forget_lost(self) -> None:
        """Drop the buffers whose files another process has removed, since a mapping would keep their pages."""
        with self._lock:
            lost = [self._buffers.pop(path) for path, buffer in list(self._buffers.items()) if buffer.is_lost]
        if lost:
            start_daemon("waypost-unpin", lambda: [*map(StagingBuffer.unpin, lost)])


def fits(size: int, nbytes: int) -> bool:
    """Whether a buffer of that size holds that many bytes without much waste."""
    return nbytes <= size <= nbytes + nbytes // 2 + _SPARE_BYTES


def with_slack(nbytes: int) -> int:
    """A buffer size with some slack, so that a slowly growing state does not need a new slot at each save."""
    size = nbytes + min(nbytes // 64, 16 << 20) + 1
    return size + -size % mmap.PAGESIZE


def check_room(nbytes: int, folder: str | None, *, in_memory: bool) -> None:
    """Raise OSError, with the figures, unless that many bytes can be had."""
    if folder is not None:
        status, reserve = os.statvfs(folder), loader_reserve(folder)
        if status.f_blocks and (free := status.f_bavail * status.f_frsize) < nbytes + reserve:
            left_for = f", and {reserve} must stay free for data loader workers" if reserve else ""
            raise OSError(errno.ENOSPC, f"only {free} bytes are free{left_for}")
    if in_memory and (left := headroom()) is not None and left[0] < nbytes + min(nbytes, _SPARE_BYTES):
        raise OSError(errno.ENOMEM, f"only {left[0]} bytes are left of {left[1]}")


def _map(size: int, folder_lock: FolderLock | None, name: str) -> mmap.mmap:
    if folder_lock is None:
        check_room(size, None, in_memory=True)
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    else:
        with _open(folder_lock, name) as file:
            kind = HugeMapping if _allocate(file.fileno(), size, folder_lock) else mmap.mmap
            mapping = kind(file.fileno(), size, mmap.MAP_SHARED)
    # Data loader workers are forked, and would keep the pages alive.
    keep_from_children(mapping)
    # MAP_POPULATE would hold up every allocation of the trainer's until the last page is there.
    pages = np.frombuffer(mapping, np.uint8)
    for start in range(0, size, _RESERVE_STEP_BYTES):
        raise_if_abandoned()
        step = pages[start : start + _RESERVE_STEP_BYTES : mmap.PAGESIZE]
        # A file may still hold a snapshot, and reading is enough to map its pages.
        step.fill(0) if folder_lock is None else step.sum()
    return mapping


def _open(folder_lock: FolderLock, name: str) -> File:
    return File(os.path.join(folder_lock.path, name), os.O_RDWR | os.O_CREAT, 0o600)


def _allocate(file: int, size: int, folder_lock: FolderLock) -> bool:
    """Give the file exactly `size` bytes of real pages, and return whether they are huge ones."""
    had = os.fstat(file).st_size
    if had > size:
        os.ftruncate(file, size)
    in_memory = folder_lock.node_store.level == MEMORY
    huge = in_memory and size > _RESERVE_STEP_BYTES
    for start in range(0, size, _RESERVE_STEP_BYTES):
        raise_if_abandoned()
        stop = min(start + _RESERVE_STEP_BYTES, size)
        if (needed := size - max(start, had)) > 0:
            check_room(needed, folder_lock.path, in_memory=in_memory)
        huge = huge and make_huge(file, start, stop)
        # Without this a full /dev/shm grants the size, and the first touch is a SIGBUS.
        os.posix_fallocate(file, start, stop - start)
    return huge


class Slot:
    """A file in the folder of `folder_lock`, or with none private memory. Making one raises OSError."""

    def __init__(self, nbytes: int, folder_lock: FolderLock | None, spares: SpareBuffers | None) -> None:
        self.folder_lock, self._spares = folder_lock, spares
        self._path = None if folder_lock is None else folder_lock.path
        had = -1 if folder_lock is None else size_of_buffer(folder_lock)
        size = had if fits(had, nbytes) else with_slack(nbytes)
        spare = None if spares is None else spares.take(self._path, nbytes)
        self.buffer = spare or StagingBuffer(size, folder_lock, BUFFER)
        self.memory, self.tensor = self.buffer.memory, self.buffer.tensor
        self._parity: StagingBuffer | None = None
        # A cache for `staging`: what the last copy into this slot depended on, and its batches.
        self.batches: tuple[object, list[Any]] = (None, [])
        # How much parity the slot was last asked for, even if there was no room.
        self.parity_bytes: int | None = None

    def reserve_parity(self, nbytes: int) -> None:
        """Take the room for parity ahead of `parity`, which gives back what is not needed. Raises OSError."""
        if self.folder_lock is not None and (self._parity is None or len(self._parity.memory) <= nbytes):
            with _open(self.folder_lock, PARITY_BUFFER) as file:
                _allocate(file.fileno(), with_slack(nbytes), self.folder_lock)

    def parity(self, nbytes: int) -> memoryview:
        self.parity_bytes = nbytes
        if self.folder_lock is None:
            raise StateError("this rank has no memory that outlives it")
        if self._parity is None or len(self._parity.memory) <= nbytes:
            try:
                self._parity = StagingBuffer(with_slack(nbytes), self.folder_lock, PARITY_BUFFER)
            except OSError as error:
                where = self.folder_lock.node_store.base
                raise StateError(f"parity needs {nbytes} bytes in {where}: {error.strerror}") from None
        return self._parity.memory

    @property
    def holds_part(self) -> bool:
        return self.folder_lock is not None and self.folder_lock.node_store.part_in(self.folder_lock.folder) is not None

    def clear(self) -> None:
        """Delete the folder's records of the snapshot in this slot, before that is overwritten."""
        if self.folder_lock is not None:
            self.folder_lock.empty(spare=[BUFFER, PARITY_BUFFER] if self._parity else [BUFFER])

    def leave(self) -> None:
        """Hand the slot over, with what it holds, to the next Checkpointer or process."""
        self.batches = (None, [])
        if self._spares is None:
            self.buffer.unpin()
        else:
            self._spares.put(self._path, self.buffer)
        if self.folder_lock is not None:
            self.folder_lock.release()

    def discard(self) -> None:
        self.batches = (None, [])
        if self.folder_lock is not None:
            self.folder_lock.remove()
        for buffer in filter(None, (self.buffer, self._parity)):
            buffer.free()


def size_of_buffer(folder_lock: FolderLock) -> int:
    """-1 if the folder has no buffer."""
    try:
        return os.path.getsize(os.path.join(folder_lock.path, BUFFER))
    except OSError:
        return -1
