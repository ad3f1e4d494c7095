"""One checkpoint on all levels at once, as a store that the ordinary reader can read."""

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from waypost.checkpoint.levels.parts import Extent, ReplicatedExtent, rank_of, slice_buffers
from waypost.checkpoint.levels.sources import (
    LevelCopy,
    NodeIndex,
    NodeStoreLevel,
    ParityLevel,
    ReadLevel,
    RootLevel,
    WantedRange,
)
from waypost.checkpoint.reports import DISK, MEMORY, PEER
from waypost.errors import CorruptError, PeerError, StorageError, reworded
from waypost.universal_format.storage import Storage
from waypost.universal_format.storage.base import MissingFileError, Readable

T = TypeVar("T")


class _ReadTry(threading.local):
    """One thread's current try at a verified read. After damage it tries again, from other copies."""

    # How many of its copies each range skips.
    choice = 0
    # Whether no range had a copy left after those.
    exhausted = True
    # The copy, file and length of each range that was read.
    taken: list[tuple[LevelCopy, str, int]] | None = None


def levels_of(nodes: NodeIndex, root: Storage, folder: str | None) -> list[ReadLevel]:
    """The levels, fastest first. `folder` is the checkpoint's folder in the root, if it is committed there."""
    memory = [NodeStoreLevel(MEMORY, nodes, MEMORY, here=True), NodeStoreLevel(PEER, nodes, MEMORY, here=False)]
    disks = [NodeStoreLevel(DISK, nodes, DISK, here=True), NodeStoreLevel(DISK, nodes, DISK, here=False)]
    roots = [RootLevel(root, folder)] if folder is not None else []
    return [*memory, ParityLevel(nodes, [*memory, *disks]), *disks, *roots]


class MultiLevelStorage(Readable):
    """Reads each range of a checkpoint's files from the fastest level that has an intact copy of it."""

    def __init__(self, url: str, nodes: NodeIndex, levels: Sequence[ReadLevel], threads: int, read_bytes: int) -> None:
        self.url, self.read_threads, self.read_bytes = url, threads, read_bytes
        # Verified bytes of tensor data by level, and by place the error of each copy that could not be used.
        self.bytes_by_level: Counter[str] = Counter()
        self.failed_copies: dict[str, str] = {}
        self._nodes, self._levels = nodes, levels
        self._replicas: dict[str, list[ReplicatedExtent]] = {}
        self._sizes: dict[str, int] = {}
        self._current_try, self._lock = _ReadTry(), threading.Lock()

    def size(self, path: str) -> int:
        """Also checks that every byte is on some level, so that a gap shows before the state is changed."""
        if path not in self._sizes:
            size = next((size for level in self._levels if (size := level.size(path)) is not None), None)
            if size is None or not all(any(self._sources(wanted)) for wanted in self._split(Extent(path, 0, size))):
                cause = f" ({self._nodes.peer_errors[0]})" if self._nodes.peer_errors else ""
                raise MissingFileError(f"{self.describe(path)} is on no level, and cannot be rebuilt{cause}")
            self._sizes[path] = size
        return self._sizes[path]

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        nbytes = sum(map(len, buffers))
        if start + nbytes > self.size(path):
            raise self._cut_short(path)
        for wanted in self._split(Extent(path, start, nbytes)):
            self._fill(wanted, slice_buffers(buffers, wanted.extent.start - start, wanted.extent.nbytes))

    def first_intact(self, read: Callable[[], T]) -> T:
        current = self._current_try
        damaged: dict[str, str] = {}
        current.choice = 0
        try:
            while True:
                current.exhausted, current.taken = True, []
                try:
                    result = read()
                except CorruptError as error:
                    damaged |= {source.where: str(error) for source, *_ in current.taken}
                    if current.exhausted:
                        tried = f" (tried {', '.join(damaged)})" if damaged else ""
                        raise reworded(error, f"{error}{tried}") from None
                    current.choice += 1
                    continue
                with self._lock:
                    for source, file, nbytes in current.taken:
                        damaged.pop(source.where, None)
                        self.bytes_by_level[source.level] += nbytes if file.endswith(".safetensors") else 0
                    self.failed_copies |= damaged
                return result
        finally:
            current.choice, current.taken = 0, None

    def _fill(self, wanted: WantedRange, buffers: Sequence[memoryview]) -> None:
        current, sources = self._current_try, self._sources(wanted)
        skipped = list(islice(sources, current.choice))
        failure: Exception | None = None
        for source in sources:
            current.exhausted = False
            if (failure := self._try(source, wanted, buffers)) is None:
                return
        # No further copy could be read. The damage may be in another range, so use the skipped copies again.
        for source in skipped:
            if (failure := self._try(source, wanted, buffers)) is None:
                return
        if isinstance(failure, StorageError):
            raise failure
        raise CorruptError(f"{self.describe(wanted.extent.file)} can be read from no level: {failure}")

    def _try(self, source: LevelCopy, wanted: WantedRange, buffers: Sequence[memoryview]) -> Exception | None:
        try:
            source.fill(buffers)
        except (CorruptError, StorageError, PeerError) as error:
            with self._lock:
                self.failed_copies[source.where] = str(error)
            return error
        if self._current_try.taken is not None:
            self._current_try.taken.append((source, wanted.extent.file, wanted.extent.nbytes))
        return None

    def _sources(self, wanted: WantedRange) -> Iterator[LevelCopy]:
        return (source for level in self._levels for source in level.sources(wanted))

    def _split(self, extent: Extent) -> Iterator[WantedRange]:
        """Split `extent` at the edges of replicated tensors, of which a nearer node may have a mirror."""
        if extent.file not in self._replicas:
            part = self._nodes.part(rank_of(extent.file))
            self._replicas[extent.file] = [r for r in part.replicas if r.extent.file == extent.file] if part else []
        replicas, at, stop = self._replicas[extent.file], extent.start, extent.start + extent.nbytes
        first = bisect_right(replicas, at, key=lambda replica: replica.extent.start + replica.extent.nbytes)
        for replica in islice(replicas, first, None):
            start, until = max(replica.extent.start, at), min(replica.extent.start + replica.extent.nbytes, stop)
            if start >= stop:
                break
            if start > at:
                yield WantedRange(Extent(extent.file, at, start - at))
            yield WantedRange(Extent(extent.file, start, until - start), replica.key, start - replica.extent.start)
            at = until
        if at < stop:
            yield WantedRange(Extent(extent.file, at, stop - at))
