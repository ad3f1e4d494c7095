"""Buffers that are filled once and serve many jobs: the shared files, and the parity over them.

Each job's folder gets a hard link to the buffer's file. So the node holds it once, and the file system frees it when
the last snapshot that needs it is deleted, whichever process does that.
"""

import os
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress

from waypost.checkpoint.levels.node_store import FolderLock, NodeStore
from waypost.checkpoint.reports import MEMORY
from waypost.checkpoint.save.cleanup.leftovers import SHARED_BUFFER_PREFIX
from waypost.checkpoint.save.slots.slot import StagingBuffer, check_room
from waypost.errors import StateError


class SharedBuffer:
    """The file `name` in a folder that only keeps such files, or private memory. Making one raises OSError."""

    def __init__(self, nbytes: int, folder: FolderLock | None, name: str) -> None:
        self.name = name
        self.path = None if folder is None else os.path.join(folder.path, name)
        # A job that is still in flight may have yet to link the file, so it goes only with the last reference.
        weakref.finalize(self, _unlink, folder, self.path).atexit = False
        self.mapped = StagingBuffer(nbytes, folder, name)
        self.memory = self.mapped.memory
        # Where it was wanted. It is private memory if there was no room in that place.
        self.wanted_in: NodeStore | None = None
        self.is_damaged = False

    def serves(self, node_store: NodeStore | None) -> bool:
        """Whether a job whose slot is in `node_store` can use it."""
        if node_store not in (None, self.wanted_in) or self.is_damaged or self.mapped.is_lost:
            return False
        if node_store is not None and self.path is None:
            # No snapshot that has private memory outlives the process, so it serves only while there is no room.
            with suppress(OSError):
                check_room(len(self.memory), node_store.base, in_memory=node_store.level == MEMORY)
                return False
        return True

    def link_into(self, folder: FolderLock, file: str) -> None:
        if self.path is None or not folder.link(file, self.path):
            folder.put(file, self.memory)


class SharedBuffers:
    """Makes the buffers. `warn` is told of one that falls back to private memory."""

    def __init__(self, warn: Callable[[int, OSError], None]) -> None:
        self._warn = warn
        self._folders: dict[NodeStore, FolderLock] = {}
        self._made = weakref.WeakSet[SharedBuffer]()

    def new(self, nbytes: int, node_store: NodeStore | None) -> SharedBuffer:
        """A buffer of zeros."""
        try:
            if node_store is not None:
                return self._note(SharedBuffer(nbytes, self._folder_in(node_store), _new_name()), node_store)
        except OSError as error:
            self._warn(nbytes, error)
        try:
            return self._note(SharedBuffer(nbytes, None, _new_name()), node_store)
        except OSError as error:
            reason = f"there is no room: {error.strerror}"
            raise StateError(f"staging needs {nbytes} bytes of memory on this rank, and {reason}") from None

    def inherited(self, file: str, nbytes: int, node_store: NodeStore) -> SharedBuffer | None:
        """The shared file that an earlier process has left in `node_store`, if any. It is not verified."""
        with suppress(OSError):
            if (theirs := node_store.folder_with(file)) is not None:
                source, ours = os.path.join(node_store.path, theirs, file), self._folder_in(node_store)
                if os.path.getsize(source) == nbytes and ours.link(name := _new_name(), source):
                    return self._note(SharedBuffer(nbytes, ours, name), node_store)
        return None

    def close(self) -> None:
        """Call it once the slots are deleted, or left for the next process."""
        for buffer in list(self._made):
            with suppress(OSError):
                # Freeing the pages empties the file under all its names.
                if buffer.path is None or os.stat(buffer.path).st_nlink == 1:
                    buffer.mapped.free()
        for folder in self._folders.values():
            folder.remove()

    def _folder_in(self, node_store: NodeStore) -> FolderLock:
        # systemd's RemoveIPC, or a user, may have removed it.
        if node_store not in self._folders or not os.path.isdir(self._folders[node_store].path):
            self._folders[node_store] = node_store.new_folder()
        return self._folders[node_store]

    def _note(self, buffer: SharedBuffer, node_store: NodeStore | None) -> SharedBuffer:
        buffer.wanted_in = node_store
        self._made.add(buffer)
        return buffer


def _new_name() -> str:
    return SHARED_BUFFER_PREFIX + uuid.uuid4().hex


def _unlink(folder: FolderLock | None, path: str | None) -> None:
    # A forked child does not hold the folder's lock.
    if folder is not None and path is not None and folder.release.alive:
        with suppress(OSError):
            os.unlink(path)
