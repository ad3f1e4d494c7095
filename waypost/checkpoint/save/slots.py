"""One staging slot: a buffer that is used again and again, and the folder that makes it outlive the process."""

import os
from typing import Any

from waypost.checkpoint.levels.node_store import Lease
from waypost.checkpoint.levels.protect import PARITY_BUFFER
from waypost.checkpoint.save.buffers import Buffer, Spares, reserve, suits, with_slack
from waypost.errors import StateError

BUFFER = "buffer"


class Slot:
    """With a `lease` it is a file on a shelf. Its buffer may come from `spares`. Making one raises OSError."""

    def __init__(self, nbytes: int, lease: Lease | None, spares: Spares | None) -> None:
        self.lease, self._spares, self._path = lease, spares, None if lease is None else lease.path
        size = had if lease is not None and suits(had := size_of_buffer(lease), nbytes) else with_slack(nbytes)
        spare = None if spares is None else spares.take(self._path, nbytes)
        self.buffer = spare or Buffer(size, lease, BUFFER)
        self.memory, self.tensor = self.buffer.memory, self.buffer.tensor
        self._parity: Buffer | None = None
        # How the last save was copied into it, and what that depended on.
        self.batches: tuple[object, list[Any]] = (None, [])
        # How much parity it was last asked for, even if there was no room.
        self.parity_bytes: int | None = None

    def reserve_parity(self, nbytes: int) -> None:
        """Take the room for parity ahead of `parity`, which gives back what is not needed. Raises OSError."""
        if self.lease is not None and (self._parity is None or len(self._parity.memory) <= nbytes):
            reserve(with_slack(nbytes), self.lease, PARITY_BUFFER)

    def parity(self, nbytes: int) -> memoryview:
        self.parity_bytes = nbytes
        if self.lease is None:
            raise StateError("this rank has no memory that outlives it")
        if self._parity is None or len(self._parity.memory) <= nbytes:
            try:
                self._parity = Buffer(with_slack(nbytes), self.lease, PARITY_BUFFER)
            except OSError as error:
                raise StateError(
                    f"parity needs {nbytes} bytes in {self.lease.node_store.base}: {error.strerror}"
                ) from None
        return self._parity.memory

    @property
    def holds_part(self) -> bool:
        return self.lease is not None and self.lease.node_store.part_in(self.lease.folder) is not None

    def clear(self) -> None:
        """Take back what the folder says it holds, before that is overwritten."""
        if self.lease is not None:
            self.lease.empty(spare=[BUFFER, PARITY_BUFFER] if self._parity else [BUFFER])

    def leave(self) -> None:
        """Give it up, with what it holds, to the next Checkpointer or process."""
        self.batches = (None, [])
        if self._spares is None:
            self.buffer.unpin()
        else:
            self._spares.put(self._path, self.buffer)
        if self.lease is not None:
            self.lease.release()

    def discard(self) -> None:
        self.batches = (None, [])
        if self.lease is not None:
            self.lease.remove()
        for buffer in filter(None, (self.buffer, self._parity)):
            buffer.free()


def size_of_buffer(lease: Lease) -> int:
    """-1 if it has none."""
    try:
        return os.path.getsize(os.path.join(lease.path, BUFFER))
    except OSError:
        return -1
