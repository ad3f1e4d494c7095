"""The interfaces that a store implements: `Readable`, `Storage` and `PartStorage`."""

import errno
import posixpath
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from waypost.errors import CorruptError, ErrorCode, StorageError, UnusableStoreError, WaypostError
from waypost.redaction import safe_cause
from waypost.runtime.deadlines import blocking_call

T = TypeVar("T")

# `ready(n)` blocks until the first n bytes of a buffer are final, so that a write can overlap with filling the buffer.
Ready = Callable[[int], None]

WRITE_CHUNK_BYTES = 16 << 20

_MAX_PARTS = 10_000

_MISCONFIGURED = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}


def always_ready(nbytes: int) -> None:
    """The `Ready` of a buffer that is already complete."""


class MissingFileError(CorruptError):
    """A file that a record points to is not there."""


class Readable(ABC):
    """Read access to the files under one root, by relative path. Its methods are called from several threads."""

    url: str
    # How many reads to run at once, and about how many bytes to ask for in each.
    read_threads: int
    read_bytes: int
    # How many consecutive reads one thread should do within one `streaming()` block.
    stream_reads = 1

    def describe(self, path: str) -> str:
        return f"{self.url.rstrip('/')}/{path}" if path else self.url

    @abstractmethod
    def size(self, path: str) -> int:
        """A file's size in bytes. Raise `MissingFileError` only if the file is absent, never for an outage."""

    @abstractmethod
    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers`, one after another, with the bytes from `start` on. Raise `_cut_short` if the file ends."""

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """A hint that this thread's reads in the block are sequential, so that a store may keep a file open."""
        yield

    def read(self, path: str, max_bytes: int) -> bytes:
        size = self.size(path)
        if size > max_bytes:
            raise self._too_large(path, size, max_bytes)
        contents = bytearray(size)
        if size:
            self.read_into(path, 0, [memoryview(contents)])
        return bytes(contents)

    def first_intact(self, read: Callable[[], T]) -> T:
        """Call `read`, which reads and verifies. A source with several copies overrides this to try each in turn."""
        return read()

    def _cut_short(self, path: str) -> CorruptError:
        return CorruptError(f"{self.describe(path)} is damaged: it is truncated")

    def _too_large(self, path: str, size: int, max_bytes: int) -> CorruptError:
        return CorruptError(f"{self.describe(path)} has {size} bytes; such a file has at most {max_bytes}")


class Storage(Readable):
    """A store that can hold a run's root.

    To add one, subclass this, set `read_threads` and `read_bytes`, implement the abstract methods, and return it from
    `open_storage` for its URL scheme. Wrap each request in `with self._call(verb, path)`, which applies the deadline
    and translates errors. Cache nothing: a commit by another process must be visible at once. A call that misses its
    deadline is abandoned but keeps running, so copy into a caller's buffers only under `unless_abandoned()`.
    """

    def __init__(self, url: str, *, single_writer: bool) -> None:
        self.url = url
        self._single_writer, self._refuses_second_create = single_writer, False

    @abstractmethod
    def list(self, folder: str) -> list[str]:
        """The names in a folder as of now; none if it does not exist."""

    @abstractmethod
    def write(self, path: str, contents: memoryview, ready: Ready = always_ready) -> None:
        """Write a file durably, making its folders. Others may see it half-written."""

    @abstractmethod
    def publish(self, path: str, contents: bytes) -> None:
        """Write a small file durably, so that it appears whole or not at all."""

    @abstractmethod
    def _create_exclusively(self, path: str, contents: bytes) -> bool:
        """Like `publish`, but return False if the file exists. Commits and fencing rely on this being atomic."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all that is in it, if it is there."""

    def remove_file(self, path: str) -> None:
        """Durably remove a path that is known to be a file, which saves an object store a listing."""
        self.remove(path)

    def abort_writes(self, folder: str, is_dead: Callable[[str], bool]) -> None:
        """Abort the unfinished uploads, which no listing shows, whose path within `folder` satisfies `is_dead`."""

    def stamp(self, path: str) -> tuple[int, str]:
        """A file's size, and its version (an ETag or a modification time) if the store has one."""
        return self.size(path), ""

    def create(self, path: str, contents: bytes) -> bool:
        """Publish a file unless it exists. True if it now holds `contents`, which must be unique to the caller."""
        if not self._single_writer:
            created = self._create_exclusively(path, contents)
        elif created := not self.exists(path):
            self.publish(path, contents)
        try:
            # A store may report a conflict with our own earlier try, whose reply it lost.
            return created or (self.size(path) == len(contents) and self.read(path, len(contents)) == contents)
        except MissingFileError:
            return False

    def exists(self, path: str) -> bool:
        try:
            self.size(path)
        except MissingFileError:
            return False
        return True

    @contextmanager
    def _call(self, verb: str, path: str, *, always: bool = False) -> Iterator[None]:
        """Run one request under the deadline, and turn its errors into waypost's. `always` is for clean-up.

        Under the verb "reading", a `FileNotFoundError` becomes a `MissingFileError`.
        """
        where = self.describe(path)
        try:
            with blocking_call(f"{verb} {where}", always=always):
                yield
        except WaypostError:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and verb == "reading":
                raise MissingFileError(f"{where} is missing") from None
            kind = UnusableStoreError if self._is_permanent(error) else StorageError
            reason, cause = self._explain(error)
            raise kind(f"{verb} {where} failed: {reason}") from cause

    def _explain(self, error: Exception) -> tuple[str, BaseException | None]:
        """The reason to give for a failed call, and the cause that a traceback may show."""
        return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}", safe_cause(error)

    def _is_permanent(self, error: Exception) -> bool:
        """Whether the failure comes from how the store is set up, as opposed to an outage or a full disk."""
        return isinstance(error, OSError) and error.errno in _MISCONFIGURED

    def _check_exclusive_create(self, beside: str, create: Callable[[str, bytes], bool]) -> None:
        """Raise unless the store refuses to `create` one file twice. Some accept the condition and ignore it."""
        # Probe twice, since another process's clean-up may remove the probe between the two creates.
        for _ in range(2):
            if not self._refuses_second_create:
                probe = f"{beside}.{uuid.uuid4().hex}.tmp"
                create(probe, b"1")  # False if a reply was lost, and the file is there all the same.
                self._refuses_second_create = not create(probe, b"2")
                with suppress(StorageError):  # A writer need not be allowed to delete.
                    self.remove_file(probe)
        if not self._refuses_second_create:
            raise self._no_exclusive_create()

    def _no_exclusive_create(self, other_way: str = "") -> UnusableStoreError:
        return UnusableStoreError(
            f"{self.url} cannot create a file exclusively, so two jobs writing to it could not be kept apart; "
            f"{other_way}pass single_writer=True if only one job will ever write there at a time",
            code=ErrorCode.NO_EXCLUSIVE_CREATE,
        )


class PartStorage(Storage):
    """A store that also takes a file in parts, in any order and from any process. The file appears once completed."""

    @abstractmethod
    def begin_parts(self, path: str, nbytes: int) -> str:
        """Start a file of `nbytes`, and return the token that names this upload in the other methods."""

    @abstractmethod
    def takes_parts(self, path: str, token: str) -> bool:
        """Whether the upload is still open. An upload with no part yet may be reported as closed."""

    @abstractmethod
    def write_part(self, path: str, token: str, number: int, start: int, contents: memoryview) -> Any:
        """Durably write part `number`, counted from 0. Returns a receipt made of JSON's types."""

    @abstractmethod
    def complete_parts(self, path: str, token: str, receipts: Sequence[Any], nbytes: int) -> None:
        """Make the file appear, given the receipts of all its parts in order."""

    @abstractmethod
    def abort_parts(self, path: str, token: str) -> None: ...


def joined(root: str, path: str) -> str:
    """`path` under `root`, for stores that give no meaning to a leading `../`. A shared file's path may have that."""
    while path.startswith("../"):
        root, path = posixpath.dirname(root.rstrip("/")), path.removeprefix("../")
    return posixpath.join(root, path)


def part_bytes(nbytes: int) -> int:
    """The size of every part of a file but the last. S3 limits their number, and some stores refuse mixed sizes."""
    return WRITE_CHUNK_BYTES * max(-(-nbytes // (_MAX_PARTS * WRITE_CHUNK_BYTES)), 1)
