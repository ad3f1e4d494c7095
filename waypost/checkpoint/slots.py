"""The staging memory: a few buffers that are reserved once, touched once, and used again and again."""

import errno
import logging
import mmap
import os
import tempfile
import threading
from contextlib import suppress
from typing import Any

import torch

from waypost.errors import StateError

DEFAULT_FOLDER = "/dev/shm"

_log = logging.getLogger("waypost")
_PAGE_BYTES = mmap.PAGESIZE


class Slot:
    def __init__(self, mapping: mmap.mmap) -> None:
        self._mapping = mapping
        self._pinned_on: int | None = None
        # Data loader workers are forked, and would keep the pages alive.
        mapping.madvise(mmap.MADV_DONTFORK)
        self.memory = memoryview(mapping)
        self.tensor = torch.frombuffer(mapping, dtype=torch.uint8)
        # The typed views that the last save copied into, and the plan that they belong to.
        self.views: tuple[object, list[Any]] = (None, [])

    def pin(self) -> None:
        """Register the memory with CUDA, so that a device can write to it at full speed beside its other work."""
        if self._pinned_on is None:
            status = torch.cuda.cudart().cudaHostRegister(self.tensor.data_ptr(), len(self.memory), 1)
            if int(status):
                raise StateError(
                    f"CUDA cannot pin {len(self.memory)} bytes of staging memory (error {int(status)}); "
                    "staging_dir= must be on tmpfs, and the host must have that much to spare"
                )
            self._pinned_on = torch.cuda.current_device()

    def discard(self) -> None:
        """Free the pages now: an error's traceback or a forked child's descriptor may hold the mapping for long."""
        if self._pinned_on is not None:
            # This thread may be on device 0, and must not make a context there.
            with suppress(RuntimeError), torch.cuda.device(self._pinned_on):
                torch.cuda.cudart().cudaHostUnregister(self.tensor.data_ptr())
            self._pinned_on = None
        for advice in (mmap.MADV_REMOVE, mmap.MADV_DONTNEED):  # for shared and for private memory
            with suppress(OSError):
                self._mapping.madvise(advice)


class SlotPool:
    """Keeps the slots that are not in use. Its user bounds how many there are, and a second is made only if needed."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._idle: list[Slot] = []
        self._lock = threading.Lock()
        self._announced = False

    def expect(self, nbytes: int) -> None:
        """Say at start-up what the first save would otherwise find out."""
        try:
            status = os.statvfs(self._folder)
        except OSError as error:
            self._announce(nbytes, error)
            return
        if status.f_blocks and status.f_bavail * status.f_frsize < nbytes:
            self._announce(nbytes, OSError(errno.ENOSPC, f"only {status.f_bavail * status.f_frsize} bytes are free"))

    def take(self, nbytes: int) -> Slot:
        with self._lock:
            slot = self._idle.pop() if self._idle else None
        if slot is not None:
            if len(slot.memory) >= nbytes:
                return slot
            slot.discard()
            del slot
        # The slack spares a state that grows a little at each save from a new slot each time.
        size = nbytes + min(nbytes // 64, 16 << 20) + 1
        return Slot(self._map(size + -size % _PAGE_BYTES))

    def give_back(self, slot: Slot) -> None:
        with self._lock:
            self._idle.append(slot)

    def clear(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for slot in idle:
            slot.discard()

    def _map(self, size: int) -> mmap.mmap:
        try:
            with tempfile.TemporaryFile(dir=self._folder, prefix="waypost-") as file:
                # Without this a full /dev/shm grants the size, and the first touch is a SIGBUS.
                os.posix_fallocate(file.fileno(), 0, size)
                return mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except OSError as error:
            self._announce(size, error)
        try:
            return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
        except OSError as error:
            raise StateError(f"staging needs {size} bytes of memory on this rank: {error.strerror}") from None

    def _announce(self, nbytes: int, error: OSError) -> None:
        if not self._announced:
            self._announced = True
            _log.warning(
                "staging needs at least %d bytes in %s (%s), so it falls back to private memory; "
                "enlarge it (docker run --shm-size) or pass staging_dir=",
                nbytes,
                self._folder,
                error.strerror,
            )
