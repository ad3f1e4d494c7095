"""One staging slot: a buffer that is used again and again, and the folder that makes it outlive the process."""

import os
from typing import Any

from waypost.checkpoint.levels.node_store import FolderLock
from waypost.checkpoint.levels.parity import PARITY_BUFFER
from waypost.checkpoint.save.slots.buffers import SpareBuffers, StagingBuffer, fits, reserve, with_slack
from waypost.errors import StateError

BUFFER = "buffer"


class Slot:
    """A file in the folder of `folder_lock`, or with none private memory. Making one raises OSError."""

    def __init__(self, nbytes: int, folder_lock: FolderLock | None, spares: SpareBuffers | None) -> None:
        self.folder_lock, self._spares, self._path = (
            folder_lock,
            spares,
            None if folder_lock is None else folder_lock.path,
        )
        size = (
            had if folder_lock is not None and fits(had := size_of_buffer(folder_lock), nbytes) else with_slack(nbytes)
        )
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
            reserve(with_slack(nbytes), self.folder_lock, PARITY_BUFFER)

    def parity(self, nbytes: int) -> memoryview:
        self.parity_bytes = nbytes
        if self.folder_lock is None:
            raise StateError("this rank has no memory that outlives it")
        if self._parity is None or len(self._parity.memory) <= nbytes:
            try:
                self._parity = StagingBuffer(with_slack(nbytes), self.folder_lock, PARITY_BUFFER)
            except OSError as error:
                raise StateError(
                    f"parity needs {nbytes} bytes in {self.folder_lock.node_store.base}: {error.strerror}"
                ) from None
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
