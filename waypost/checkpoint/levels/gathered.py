"""One checkpoint on all levels at once, as a store that the ordinary reader can read."""

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from waypost.checkpoint.levels.parts import Extent, Replica, rank_of, slice_buffers
from waypost.checkpoint.levels.sources import Level, Nodes, NodeStoreLevel, ParityLevel, RootLevel, Source, Wanted
from waypost.checkpoint.reports import DISK, MEMORY, PEER
from waypost.errors import CorruptError, PeerError, StorageError, reworded
from waypost.universal_format.storage import Storage
from waypost.universal_format.storage.base import MissingFileError, Readable

T = TypeVar("T")


class _Reading(threading.local):
    """One thread's present try: which of its sources each read takes, and what it took."""

    choice = 0
    exhausted = True
    taken: list[tuple[Source, str, int]] | None = None


def levels_of(nodes: Nodes, root: Storage, folder: str | None) -> list[Level]:
    """From the cheapest to the dearest. `folder` is the checkpoint's in the root, if it is committed there."""
    memory = [NodeStoreLevel(MEMORY, nodes, MEMORY, here=True), NodeStoreLevel(PEER, nodes, MEMORY, here=False)]
    disks = [NodeStoreLevel(DISK, nodes, DISK, here=True), NodeStoreLevel(DISK, nodes, DISK, here=False)]
    roots = [RootLevel(root, folder)] if folder is not None else []
    return [*memory, ParityLevel(nodes, [*memory, *disks]), *disks, *roots]


class Gathered(Readable):
    def __init__(self, url: str, nodes: Nodes, levels: Sequence[Level], threads: int, read_bytes: int) -> None:
        self.url, self.read_threads, self.read_bytes = url, threads, read_bytes
        # Verified bytes of tensor data by level, and where damaged copies were passed over.
        self.bytes_by_level: Counter[str] = Counter()
        self.passed_over: dict[str, str] = {}
        self._nodes, self._levels = nodes, levels
        self._replicas: dict[str, list[Replica]] = {}
        self._sizes: dict[str, int] = {}
        self._reading, self._lock = _Reading(), threading.Lock()

    def size(self, path: str) -> int:
        """Also proves that every byte is somewhere, so that a gap shows before the state is touched."""
        if path not in self._sizes:
            size = next((size for level in self._levels if (size := level.size(path)) is not None), None)
            if size is None or not all(any(self._sources(wanted)) for wanted in self._split(Extent(path, 0, size))):
                trouble = f" ({self._nodes.trouble[0]})" if self._nodes.trouble else ""
                raise MissingFileError(f"{self.describe(path)} is on no level, and cannot be rebuilt{trouble}")
            self._sizes[path] = size
        return self._sizes[path]

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        nbytes = sum(map(len, buffers))
        if start + nbytes > self.size(path):
            raise self._cut_short(path)
        for wanted in self._split(Extent(path, start, nbytes)):
            self._fill(wanted, slice_buffers(buffers, wanted.extent.start - start, wanted.extent.nbytes))

    def first_sound(self, read: Callable[[], T]) -> T:
        reading = self._reading
        damaged: dict[str, str] = {}
        reading.choice = 0
        try:
            while True:
                reading.exhausted, reading.taken = True, []
                try:
                    result = read()
                except CorruptError as error:
                    damaged |= {source.where: str(error) for source, *_ in reading.taken}
                    if reading.exhausted:
                        tried = f" (tried {', '.join(damaged)})" if damaged else ""
                        raise reworded(error, f"{error}{tried}") from None
                    reading.choice += 1
                    continue
                with self._lock:
                    for source, file, nbytes in reading.taken:
                        damaged.pop(source.where, None)
                        self.bytes_by_level[source.level] += nbytes if file.endswith(".safetensors") else 0
                    self.passed_over |= damaged
                return result
        finally:
            reading.choice, reading.taken = 0, None

    def _fill(self, wanted: Wanted, buffers: Sequence[memoryview]) -> None:
        reading, sources = self._reading, self._sources(wanted)
        passed = list(islice(sources, reading.choice))
        failure: Exception | None = None
        for source in sources:
            reading.exhausted = False
            if (failure := self._try(source, wanted, buffers)) is None:
                return
        # Other bytes of this try may be what is damaged, so these come from their first source again.
        for source in passed:
            if (failure := self._try(source, wanted, buffers)) is None:
                return
        if isinstance(failure, StorageError):
            raise failure
        raise CorruptError(f"{self.describe(wanted.extent.file)} can be read from no level: {failure}")

    def _try(self, source: Source, wanted: Wanted, buffers: Sequence[memoryview]) -> Exception | None:
        try:
            source.fill(buffers)
        except (CorruptError, StorageError, PeerError) as error:
            with self._lock:
                self.passed_over[source.where] = str(error)
            return error
        if self._reading.taken is not None:
            self._reading.taken.append((source, wanted.extent.file, wanted.extent.nbytes))
        return None

    def _sources(self, wanted: Wanted) -> Iterator[Source]:
        return (source for level in self._levels for source in level.sources(wanted))

    def _split(self, extent: Extent) -> Iterator[Wanted]:
        """Cut at the edges of replicas, which may be nearer than the file that they belong to."""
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
                yield Wanted(Extent(extent.file, at, start - at))
            yield Wanted(Extent(extent.file, start, until - start), replica.key, start - replica.extent.start)
            at = until
        if at < stop:
            yield Wanted(Extent(extent.file, at, stop - at))
