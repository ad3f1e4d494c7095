"""Sockets, files and memory that forked children, such as data loader workers, do not keep open.

A child's copy of a descriptor keeps a connection open and a file locked after the parent has closed it or died, and the
other side then waits for nothing. Linux has no close-on-fork flag, so each child closes these as it starts.
"""

import fcntl
import mmap
import os
import select
import socket
import threading
import weakref
from contextlib import suppress
from typing import Any, Self

# A fork waits for this lock, so it never falls between opening a socket and registering it. Nothing may block under it.
_lock = threading.RLock()
_sockets: "weakref.WeakSet[Socket]" = weakref.WeakSet()
_files: set["File"] = set()
_mappings: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
# These keep the `mmap` objects alive during a fork, and for the child's whole life. The child may map other memory at
# the same address, which collecting the object would unmap.
_held_mappings: list[mmap.mmap] = []
_inherited_mappings: list[mmap.mmap] = []
_forks = 0


class Socket(socket.socket):
    """A socket that is closed in forked children, as are the connections that it accepts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with _lock:
            super().__init__(*args, **kwargs)
            _sockets.add(self)

    def accept(self) -> tuple["Socket", Any]:
        """Accept a connection, on one thread at a time. `shutdown` ends the wait with an OSError."""
        poller, seconds = select.poll(), self.gettimeout()
        with suppress(ValueError):  # The socket is closed, which `accept` reports below.
            poller.register(self, select.POLLIN)
            if not poller.poll(None if seconds is None else seconds * 1000):
                raise TimeoutError("timed out")
        with _lock:
            connection, address = super().accept()
            return Socket(fileno=connection.detach()), address

    def close(self) -> None:
        with _lock:
            super().close()


def listen(address: str) -> Socket:
    """Listen on a free port of one address."""
    listener = Socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        listener.bind((address, 0))
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def connect(address: tuple[str, int], timeout: float) -> Socket:
    """Connect to a listening socket. The timeout stays in force for later calls."""
    connection = Socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    try:
        connection.settimeout(timeout)
        connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection


class File:
    """A descriptor from `os.open` that is closed in forked children. It stays open until `close` is called.

    The path may be opened more than once, so `flags` must not include O_EXCL.
    """

    def __init__(self, path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> None:
        self._locked_by: int | None = None
        # Opening can hang on a dead mount, so forks do not wait for it. A child forked meanwhile may have a copy.
        while True:
            forks = _forks
            self._descriptor = os.open(path, flags, mode)
            with _lock:
                if forks == _forks:
                    _files.add(self)
                    return
            os.close(self._descriptor)

    def fileno(self) -> int:
        """The descriptor, or -1 once the file is closed."""
        return self._descriptor

    def try_lock(self, *, shared: bool = False) -> bool:
        """Take an `flock` until `close`, or return False if it is held. Raises OSError if locks are unsupported."""
        try:
            fcntl.flock(self._descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._locked_by = os.getpid()
        return True

    def close(self) -> None:
        with _lock:
            descriptor, self._descriptor = self._descriptor, -1
            _files.discard(self)
        if descriptor == -1:
            return
        # A child that was forked a moment ago may still have its copy, and only unlocking reaches that one too.
        # In a child, unlocking would take the lock from the parent.
        if self._locked_by == os.getpid():
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def keep_from_children(mapping: mmap.mmap) -> None:
    """Leave a mapping out of forked children."""
    with _lock:
        mapping.madvise(mmap.MADV_DONTFORK)
        _mappings.add(mapping)


def _before_fork() -> None:
    _lock.acquire()
    _held_mappings[:] = _mappings


def _in_parent() -> None:
    global _forks
    _forks += 1
    _held_mappings.clear()
    _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited_mappings.extend(_held_mappings)
    for connection in list(_sockets):
        if (descriptor := connection.detach()) != -1:
            os.close(descriptor)
    for file in list(_files):
        with suppress(OSError):
            file.close()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
