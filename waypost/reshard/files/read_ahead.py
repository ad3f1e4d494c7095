"""Reading many small ranges of files before they are needed: close ones in one request, and the rest in parallel."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.storage import LocalStorage, Readable, Storage

# A range of at most this many bytes is small: a request of its own would cost more than its bytes do.
_LOCAL_SMALL_BYTES, _REMOTE_SMALL_BYTES = 64 << 10, 2 << 20
# One request reads past this many unwanted bytes between two ranges.
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 16 << 10, 256 << 10


def small_bytes(storage: Readable) -> int:
    """The size of the largest range that is worth reading ahead."""
    return _LOCAL_SMALL_BYTES if isinstance(storage, LocalStorage) else _REMOTE_SMALL_BYTES


def small_read_threads(storage: Readable) -> int:
    """How many small reads one task makes at a time. Local ones are mostly Python, so threads would only contend."""
    return 1 if isinstance(storage, LocalStorage) else storage.read_threads


class SourceFile:
    """One file of a source. A read is served from memory if this thread has read its range ahead."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.storage, self.path, self.where = storage, path, storage.describe(path)
        self.small_bytes = small_bytes(storage)

    def read_into(self, start: int, buffer: memoryview) -> None:
        if (found := self.in_memory(start, len(buffer))) is not None:
            buffer[:] = found
        else:
            self.storage.read_into(self.path, start, [buffer])

    def in_memory(self, start: int, nbytes: int) -> memoryview | None:
        if (held := _ahead.windows.get(self)) is None:
            return None
        starts, windows = held
        at = bisect_right(starts, start) - 1
        found = windows[at][start - starts[at] : start - starts[at] + nbytes]
        return found if at >= 0 and len(found) == nbytes else None


# A file, and the first byte of a range in it and the first after it.
Span = tuple[SourceFile, int, int]
_Request = tuple[SourceFile, int, list[memoryview]]


class _Ahead(threading.local):
    def __init__(self) -> None:
        # For each file: where its windows start, in order, and their bytes.
        self.windows: dict[SourceFile, tuple[list[int], list[memoryview]]] = {}


_ahead = _Ahead()


@contextmanager
def spans_read_ahead(spans: Iterable[Span]) -> Iterator[None]:
    """Read the spans, which must lie within their files, and keep them for this thread until the block ends."""
    by_file: dict[SourceFile, list[tuple[int, int]]] = {}
    for file, start, stop in spans:
        by_file.setdefault(file, []).append((start, stop))
    windows = {file: _empty_windows(ranges) for file, ranges in by_file.items()}
    by_storage: dict[Storage, list[_Request]] = {}
    for file, (starts, buffers) in windows.items():
        by_storage.setdefault(file.storage, []).extend(_requests(file, starts, buffers))
    for storage, requests in by_storage.items():
        with storage.streaming():
            reads = (partial(storage.read_into, file.path, start, buffers) for file, start, buffers in requests)
            in_parallel(reads, small_read_threads(storage))
    outer, _ahead.windows = _ahead.windows, windows
    try:
        yield
    finally:
        _ahead.windows = outer


def _empty_windows(ranges: list[tuple[int, int]]) -> tuple[list[int], list[memoryview]]:
    """The start of each run of ranges that touch or overlap, and a buffer for it."""
    starts: list[int] = []
    stops: list[int] = []
    for start, stop in sorted(ranges):
        if not stops or start > stops[-1]:
            starts.append(start)
            stops.append(stop)
        elif stop > stops[-1]:
            stops[-1] = stop
    memory, at = np.empty(sum(stops) - sum(starts), np.uint8).data, 0
    return starts, [memory[at : (at := at + stop - start)] for start, stop in zip(starts, stops, strict=True)]


def _requests(file: SourceFile, starts: list[int], buffers: list[memoryview]) -> list[_Request]:
    most_unwanted = _LOCAL_GAP_BYTES if isinstance(file.storage, LocalStorage) else _REMOTE_GAP_BYTES
    unwanted = np.empty(most_unwanted, np.uint8).data
    requests: list[_Request] = []
    end = 0
    for start, buffer in zip(starts, buffers, strict=True):
        if requests and start - end <= most_unwanted and end - requests[-1][1] < file.storage.read_bytes:
            requests[-1][2].extend((unwanted[: start - end], buffer))
        else:
            requests.append((file, start, [buffer]))
        end = start + len(buffer)
    return requests
