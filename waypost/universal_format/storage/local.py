"""POSIX file systems, local or mounted: direct writes, vectored reads, fsync, and link as the exclusive create."""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import stat
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial

import numpy as np

from waypost.errors import CorruptError, UnusableStoreError
from waypost.runtime.deadlines import in_parallel
from waypost.runtime.descriptors import File, keep_from_children
from waypost.universal_format.storage import linux
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES, PartStorage, Ready, always_ready, joined
from waypost.universal_format.storage.linux import HugeMapping
from waypost.universal_format.storage.locations import refuse_mangled_url

_DIRECT = getattr(os, "O_DIRECT", 0)
_DIRECT_ALIGNMENT = 4096
_DIRECT_FROM_BYTES = 1 << 20
_HUGE_PAGES_FROM_BYTES = 4 * WRITE_CHUNK_BYTES
# Bounds what the fsync at a file's end has to flush, so that a slow disk is not taken for a dead one.
_MAX_UNSYNCED_BYTES = 1 << 30
_MAX_BUFFERS_PER_READ = 1024
_MAX_FOLDERS_REMEMBERED = 4096
_UNSUPPORTED = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL}


class _OpenFile(ExitStack):
    """Keeps the file that was read last open for the next read.

    The kernel reads ahead, and caches in large pages, only for a descriptor that is read in order. A later restore
    from those pages takes a third less time.
    """

    _path, _file = "", -1

    def file(self, path: str) -> int:
        if path != self._path:
            self._path = ""
            self.close()
            self._file, self._path = self.enter_context(File(path, os.O_RDONLY)).fileno(), path
        return self._file


class _ThreadFiles(threading.local):
    stream: _OpenFile | None = None


_thread = _ThreadFiles()


class LocalStorage(PartStorage):
    read_bytes = 4 << 20
    stream_reads = 64

    def __init__(self, root: str, *, single_writer: bool = False) -> None:
        refuse_mangled_url(root)
        super().__init__(root, single_writer=single_writer)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.read_threads = min(max(cores, 2), 8)
        self._durable_folders: set[str] = set()

    def list(self, folder: str) -> list[str]:
        with self._call("listing", folder):
            try:
                return os.listdir(self.describe(folder))
            except FileNotFoundError:
                if os.path.islink(self.url) and not os.path.exists(self.url):
                    raise UnusableStoreError(f"the root {self.url} is a link to nowhere") from None
                return []

    def size(self, path: str) -> int:
        return self.stamp(path)[0]

    def stamp(self, path: str) -> tuple[int, str]:
        with self._call("reading", path):
            full = self.describe(path)
            try:
                status = os.stat(full)
            except FileNotFoundError:
                os.listdir(os.path.dirname(full))  # makes NFS drop a cached "not found"
                status = os.stat(full)
        if not stat.S_ISREG(status.st_mode):
            raise CorruptError(f"{full} is not a regular file")
        return status.st_size, str(status.st_mtime_ns)

    def back_through_links(self, path: str) -> str:
        """The path that leads where `path` would if each leading `..` undid a name in this store's URL."""
        with self._call("reading", path):
            return os.path.relpath(joined(self.url, path), os.path.realpath(self.url))

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        left = [buffer for buffer in reversed(buffers) if len(buffer)]
        with self._call("reading", path), _OpenFile() as once:
            file = (_thread.stream or once).file(self.describe(path))
            while left:
                count = os.preadv(file, left[: -_MAX_BUFFERS_PER_READ - 1 : -1], start)
                if count == 0:
                    raise self._cut_short(path)
                start += count
                while left and count >= len(left[-1]):
                    count -= len(left.pop())
                if count:
                    left[-1] = left[-1][count:]

    @contextmanager
    def streaming(self) -> Iterator[None]:
        if _thread.stream is not None:
            yield
            return
        stream = _thread.stream = _OpenFile()
        try:
            yield
        finally:
            _thread.stream = None
            with self._call("closing a file in", "", always=True):
                stream.close()

    def write(self, path: str, contents: memoryview, ready: Ready = always_ready) -> None:
        self._write_file(path, contents, ready)
        with self._call("writing", path):
            _sync_folder(os.path.dirname(self.describe(path)))

    def publish(self, path: str, contents: bytes) -> None:
        with self._temporary(path, contents) as temporary:
            try:
                os.replace(temporary, self.describe(path))
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                # Mounted object stores have no rename, but show a file only once it is closed.
                self._write_file(path, memoryview(contents), always_ready)

    def begin_parts(self, path: str, nbytes: int) -> str:
        temporary = f"{path}.{uuid.uuid4().hex}.tmp"
        full = self.describe(temporary)
        with self._call("writing", path):
            self._make_folder(os.path.dirname(full))
            with open(full, "xb") as file:
                file.truncate(nbytes)
                os.fsync(file.fileno())
            _sync_folder(os.path.dirname(full))
        return temporary

    def takes_parts(self, path: str, token: str) -> bool:
        return self.exists(token)

    def write_part(self, path: str, token: str, number: int, start: int, contents: memoryview) -> None:
        self._write_file(token, contents, always_ready, start)

    def complete_parts(self, path: str, token: str, receipts: Sequence[None], nbytes: int) -> None:
        self.rename(token, path)

    def abort_parts(self, path: str, token: str) -> None:
        self.remove(token)

    def rename(self, path: str, new_path: str) -> None:
        """Rename a file durably, replacing any file at `new_path`."""
        with self._call("writing", new_path):
            folder = os.path.dirname(self.describe(new_path))
            self._make_folder(folder)
            os.replace(self.describe(path), self.describe(new_path))
            _sync_folder(folder)

    def _create_exclusively(self, path: str, contents: bytes) -> bool:
        with self._temporary(path, contents) as temporary:
            try:
                self._name_if_absent(temporary, self.describe(path))
            except (FileExistsError, FileNotFoundError):  # clean-up of old slots may have removed the temporary file
                return False
        return True

    def _name_if_absent(self, temporary: str, name: str) -> None:
        with _if_supported():
            return os.link(temporary, name)
        # SMB and FAT have no hard links, but can rename without replacing. A FUSE daemon may ignore that condition, or
        # check it against its own machine's cache only, and no test from one machine can tell.
        kind = linux.file_system_of(os.path.dirname(name))
        if kind and not kind.startswith("fuse"):
            with _if_supported():
                return linux.rename_if_absent(temporary, name)
        raise self._no_exclusive_create("if it is a mounted bucket, give the bucket's own s3:// or gs:// URL; or ")

    def remove(self, path: str) -> None:
        full = self.describe(path)
        with self._call("removing", path), suppress(FileNotFoundError):
            if os.path.isdir(full) and not os.path.islink(full):
                shutil.rmtree(full)
            else:
                os.unlink(full)

    def remove_file(self, path: str) -> None:
        self.remove(path)
        with self._call("removing", path), suppress(FileNotFoundError):
            _sync_folder(os.path.dirname(self.describe(path)))

    def _make_folder(self, folder: str) -> None:
        """Make a folder and its parents durable, even if they exist: their creator may not have synced them."""
        exists, parent = os.path.isdir(folder), os.path.dirname(folder)
        if exists and (folder in self._durable_folders or os.path.ismount(folder)):
            return
        self._make_folder(parent)
        if not exists:
            with suppress(FileExistsError):
                os.mkdir(folder)
        with suppress(PermissionError) if exists else nullcontext():  # a parent of the root may be unreadable
            _sync_folder(parent)
        if len(self._durable_folders) >= _MAX_FOLDERS_REMEMBERED:
            self._durable_folders.clear()
        self._durable_folders.add(folder)

    @contextmanager
    def _temporary(self, path: str, contents: bytes) -> Iterator[str]:
        """Write `contents` to a durable temporary file beside `path`, for the `with` block to move into place."""
        temporary = f"{path}.{uuid.uuid4().hex}.tmp"
        try:
            self._write_file(temporary, memoryview(contents), always_ready)
            with self._call("writing", path):
                yield self.describe(temporary)
        finally:
            with self._call("writing", path, always=True), suppress(OSError):
                os.unlink(self.describe(temporary))
        with self._call("writing", path):
            _sync_folder(os.path.dirname(self.describe(path)))

    def _write_file(self, path: str, contents: memoryview, ready: Ready, start: int | None = None) -> None:
        """Write and fsync a new file, or with `start` a range of an existing one."""
        full = self.describe(path)
        with self._call("writing", path):
            if start is None:
                self._make_folder(os.path.dirname(full))
                opened = File(full, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            else:
                opened = File(full, os.O_WRONLY)
                os.lseek(opened.fileno(), start, os.SEEK_SET)
        file = opened.fileno()
        # Direct writes leave the page cache to the data loader. The unaligned tail needs a buffered write.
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
                    if done == len(contents):
                        os.fsync(file)
                    elif done - synced >= _MAX_UNSYNCED_BYTES:
                        # Not fsync: Mountpoint for S3 takes no write after one, and gcsfuse uploads the file at each.
                        with _if_supported():
                            linux.write_back(file)
                        synced = done

        try:
            if direct_until:
                _write_through_huge_pages(contents, ready, write)
            while done < len(contents):
                stop = min(done + WRITE_CHUNK_BYTES, direct_until if done < direct_until else len(contents))
                ready(stop)
                write(contents[done:stop])
        finally:
            # NFS may first report a full disk here.
            with self._call("writing", path, always=True):
                opened.close()


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _write_through_huge_pages(contents: memoryview, ready: Ready, write: Callable[[memoryview], None]) -> None:
    """Pass the leading whole chunks of a large buffer to `write` via huge pages, unless it is in huge pages already.

    Other memory is made of scattered small pages. A direct write from it is cut into many small requests, which
    halved a virtual disk's speed. The copy of each chunk overlaps with the write of the previous one.
    """
    if len(contents) < _HUGE_PAGES_FROM_BYTES or isinstance(contents.obj, HugeMapping):
        return
    try:
        mapping = mmap.mmap(-1, 2 * WRITE_CHUNK_BYTES, mmap.MAP_PRIVATE)
        # A fork must not share pages that a direct write is reading.
        keep_from_children(mapping)
        mapping.madvise(mmap.MADV_HUGEPAGE)
    except (OSError, AttributeError):
        return
    halves = np.frombuffer(mapping, np.uint8).reshape(2, WRITE_CHUNK_BYTES)
    count = len(contents) // WRITE_CHUNK_BYTES

    def copy(number: int) -> None:
        if number < count:
            ready((number + 1) * WRITE_CHUNK_BYTES)
            halves[number % 2] = np.frombuffer(contents, np.uint8, WRITE_CHUNK_BYTES, number * WRITE_CHUNK_BYTES)

    copy(0)
    for number in range(count):
        in_parallel([partial(write, halves[number % 2].data), partial(copy, number + 1)], threads=2)


def _can_write_directly(contents: memoryview) -> bool:
    if not _DIRECT or contents.readonly or len(contents) < _DIRECT_FROM_BYTES:
        return False
    return ctypes.addressof(ctypes.c_char.from_buffer(contents)) % _DIRECT_ALIGNMENT == 0


def _set_direct(file: int, direct: bool) -> None:
    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    if bool(flags & _DIRECT) != direct:
        fcntl.fcntl(file, fcntl.F_SETFL, flags ^ _DIRECT)


def _sync_folder(folder: str) -> None:
    with File(folder, os.O_RDONLY) as file, _if_supported():
        os.fsync(file.fileno())
