"""POSIX file systems, local or mounted: direct writes, vectored reads, fsync, and link as the exclusive create."""

import ctypes
import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from waypost.errors import CorruptError
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES, Ready, Storage, always_ready
from waypost.universal_format.storage.relay import relay

_DIRECT = getattr(os, "O_DIRECT", 0)
_DIRECT_ALIGNMENT = 4096
_DIRECT_FROM_BYTES = 1 << 20
# Bounds what one fsync has to flush, so that a slow disk is not taken for a dead one.
_MAX_UNSYNCED_BYTES = 1 << 30
_MAX_BUFFERS_PER_READ = 1024
_UNSUPPORTED = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL}


class LocalStorage(Storage):
    read_bytes = 4 << 20

    def __init__(self, root: str, *, single_writer: bool = False) -> None:
        super().__init__(root, single_writer=single_writer)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.read_threads = min(max(cores, 2), 8)

    def list(self, folder: str) -> list[str]:
        with self._call("listing", folder):
            try:
                return os.listdir(self.describe(folder))
            except FileNotFoundError:
                if os.path.islink(self.url) and not os.path.exists(self.url):
                    raise OSError(errno.ENOENT, "the root is a link to nowhere") from None
                return []

    def size(self, path: str) -> int:
        with self._call("reading", path):
            full = self.describe(path)
            try:
                status = os.stat(full)
            except FileNotFoundError:
                os.listdir(os.path.dirname(full))  # makes NFS drop a cached "not found"
                status = os.stat(full)
        if not stat.S_ISREG(status.st_mode):
            raise CorruptError(f"{full} is not a regular file")
        return status.st_size

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        left = [buffer for buffer in reversed(buffers) if len(buffer)]
        with self._call("reading", path), _opened(self.describe(path), os.O_RDONLY) as file:
            while left:
                count = os.preadv(file, left[: -_MAX_BUFFERS_PER_READ - 1 : -1], start)
                if count == 0:
                    raise self._cut_short(path)
                start += count
                while left and count >= len(left[-1]):
                    count -= len(left.pop())
                if count:
                    left[-1] = left[-1][count:]

    def write(self, path: str, contents: memoryview, ready: Ready = always_ready) -> None:
        self._write_file(path, contents, ready)
        with self._call("writing", path):
            _sync_folder(os.path.dirname(self.describe(path)))

    def publish(self, path: str, contents: bytes) -> None:
        with self._draft(path, contents) as draft:
            try:
                os.replace(draft, self.describe(path))
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                # Mounted object stores have no rename, but show a file only once it is closed.
                self._write_file(path, memoryview(contents), always_ready)

    def _create_exclusively(self, path: str, contents: bytes) -> bool:
        with self._draft(path, contents) as draft:
            try:
                os.link(draft, self.describe(path))
            except (FileExistsError, FileNotFoundError):  # the draft is gone if the log has moved on and was swept
                return False
            except OSError as error:
                if error.errno in _UNSUPPORTED:
                    raise self._no_exclusive_create() from error
                raise
        return True

    def remove(self, path: str) -> None:
        full = self.describe(path)
        with self._call("removing", path), suppress(FileNotFoundError):
            if os.path.isdir(full) and not os.path.islink(full):
                shutil.rmtree(full)
            else:
                os.unlink(full)

    @contextmanager
    def _draft(self, path: str, contents: bytes) -> Iterator[str]:
        """A durable copy of `contents` beside `path`, for the block to move into place."""
        draft = f"{path}.{uuid.uuid4().hex}.tmp"
        try:
            self._write_file(draft, memoryview(contents), always_ready)
            with self._call("writing", path):
                yield self.describe(draft)
        finally:
            with self._call("writing", path, always=True), suppress(OSError):
                os.unlink(self.describe(draft))
        with self._call("writing", path):
            _sync_folder(os.path.dirname(self.describe(path)))

    def _write_file(self, path: str, contents: memoryview, ready: Ready) -> None:
        full = self.describe(path)
        with self._call("writing", path):
            _make_folder(os.path.dirname(full))
            file = os.open(full, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        # Direct writes leave the page cache to the data loader. The ragged end cannot be one.
        direct_until = len(contents) - len(contents) % _DIRECT_ALIGNMENT if _can_write_directly(contents) else 0
        done = synced = 0

        def write(chunk: memoryview) -> None:
            nonlocal direct_until, done, synced
            while len(chunk):
                direct = done < direct_until
                with self._call("writing", path):
                    try:
                        _set_direct(file, direct)
                        count = os.write(file, chunk)
                    except OSError as error:
                        if not direct or error.errno not in _UNSUPPORTED:
                            raise
                        direct_until = count = 0
                    chunk, done = chunk[count:], done + count
                    if done == len(contents) or done - synced >= _MAX_UNSYNCED_BYTES:
                        os.fsync(file)
                        synced = done

        try:
            if direct_until:
                relay(contents, ready, write)
            while done < len(contents):
                stop = min(done + WRITE_CHUNK_BYTES, direct_until if done < direct_until else len(contents))
                ready(stop)
                write(contents[done:stop])
        finally:
            # NFS may first report a full disk here.
            with self._call("writing", path, always=True):
                os.close(file)


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    file = os.open(path, flags)
    try:
        yield file
    finally:
        os.close(file)


def _can_write_directly(contents: memoryview) -> bool:
    if not _DIRECT or contents.readonly or len(contents) < _DIRECT_FROM_BYTES:
        return False
    return ctypes.addressof(ctypes.c_char.from_buffer(contents)) % _DIRECT_ALIGNMENT == 0


def _set_direct(file: int, direct: bool) -> None:
    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    if bool(flags & _DIRECT) != direct:
        fcntl.fcntl(file, fcntl.F_SETFL, flags ^ _DIRECT)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        with suppress(FileExistsError):
            os.mkdir(folder)
        _sync_folder(os.path.dirname(folder))


def _sync_folder(folder: str) -> None:
    with _opened(folder, os.O_RDONLY) as file:
        try:
            os.fsync(file)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
