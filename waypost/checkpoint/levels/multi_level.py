"""Reading one checkpoint from all levels at once.

Each `ReadLevel` offers its copies of a range of bytes. `MultiLevelStorage` picks among them, and looks to the ordinary
reader like any other store.
"""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from waypost.checkpoint.levels import parts
from waypost.checkpoint.levels.parity import rebuild_chunk, xor_into
from waypost.checkpoint.levels.server import NodeReader
from waypost.checkpoint.reports import DISK, MEMORY, PEER, ROOT
from waypost.errors import CorruptError, PeerError, StorageError, reworded
from waypost.universal_format.rank_files import SHARED, origin_of, path_of_file
from waypost.universal_format.storage import Storage
from waypost.universal_format.storage.base import MissingFileError, Readable

Fill = Callable[[Sequence[memoryview]], None]
T = TypeVar("T")


class WantedRange(NamedTuple):
    """Bytes of a file of the checkpoint. If they lie in a replica: its key, and how far into it they begin."""

    extent: parts.Extent
    key: str | None = None
    skip: int = 0


class LevelCopy(NamedTuple):
    """One copy of some bytes: its level's name, its place for messages, and a function that reads it."""

    level: str
    where: str
    fill: Fill


class ReadLevel(ABC):
    @abstractmethod
    def size(self, file: str) -> int | None:
        """None if this level knows nothing of the file."""

    @abstractmethod
    def sources(self, wanted: WantedRange) -> Iterator[LevelCopy]:
        """Each way in which this level can give all of these bytes. They are not verified yet."""


class _NodePart(NamedTuple):
    """A part on some node. All parts of a node share its `failures`."""

    host: NodeReader
    held: parts.StoredPart
    failures: list[str]

    def copy_of(self, level: str, extent: parts.Extent) -> LevelCopy:
        return LevelCopy(level, self.host.describe(self.held), partial(self._read, extent))

    def _read(self, extent: parts.Extent, buffers: Sequence[memoryview]) -> None:
        # A node that has failed to answer is not asked again, since each read would cost the whole timeout.
        if self.failures:
            raise PeerError(self.failures[-1])
        try:
            self.host.read(self.held, extent, buffers)
        except PeerError as error:
            self.failures.append(str(error))
            raise


class NodeIndex:
    """What the nodes hold of one checkpoint. Each node is asked once, and only when its data is needed."""

    def __init__(self, where: parts.PartLocations, here: int, host_of: Callable[[int], NodeReader]) -> None:
        self.where, self.here, self._host_of = where, here, host_of
        self.peer_errors: list[str] = []
        self._held: dict[int, list[_NodePart]] = {}
        self._locks = {node: threading.Lock() for nodes in where.holders.values() for node in nodes}
        self._nearest: dict[int, list[int]] = {}

    def held_by(self, nodes: Iterable[int]) -> Iterator[_NodePart]:
        for node in nodes:
            with self._locks[node]:
                if node not in self._held:
                    self._held[node] = self._ask(node)
            yield from self._held[node]

    def _ask(self, node: int) -> list[_NodePart]:
        try:
            found = (host := self._host_of(node)).held(self.where.identity)
        except PeerError as error:
            self.peer_errors.append(str(error))
            return []
        failures: list[str] = []
        return [_NodePart(host, held, failures) for held in found if self.where.writer in ("", held.part.label.writer)]

    def local(self) -> list[int]:
        """This node, if it has any part of the checkpoint."""
        return [self.here] if self.here in self._locks else []

    def nearest_to(self, rank: int) -> list[int]:
        """The nodes that have parts, from those of the ranks next to `rank` outwards, where replicas tend to be."""
        if rank not in self._nearest:
            nearest = sorted(self.where.holders.items(), key=lambda item: abs(item[0] - rank))
            self._nearest[rank] = [*dict.fromkeys(node for _, nodes in nearest for node in nodes)]
        return self._nearest[rank]

    def part(self, rank: int) -> parts.Part | None:
        """The record of a rank's part, if possible one that lists the replicas: from memory, or kept with parity."""
        holders = sorted(self.where.holders.get(rank, ()), key=lambda node: node != self.here)
        copies = [found.held.part for found in self.held_by(holders) if found.held.part.label.rank == rank]
        if not any(part.replicas for part in copies):
            copies += [member.part for *_, member in self.stripes_over(rank)]
        return max(copies, key=lambda part: len(part.replicas), default=None)

    def stripes_over(self, rank: int) -> Iterator[tuple[_NodePart, parts.ParityShard, parts.StripeChunk]]:
        for found in self.held_by(self.where.parity_holders.get(rank, ())):
            for shard in found.held.shards:
                for member in shard.members:
                    if member is not None and member.part.label.rank == rank:
                        yield found, shard, member


class NodeStoreLevel(ReadLevel):
    """The node stores of one `kind`, memory or disk, either on this node or on all the others."""

    def __init__(self, name: str, nodes: NodeIndex, kind: str, *, here: bool) -> None:
        self._name, self._nodes, self._kind, self._here = name, nodes, kind, here

    def size(self, file: str) -> int | None:
        holders = self._nodes.where.holders.get(parts.rank_of(file), ())
        places = (found.held.part.files.get(file) for found in self._held(holders))
        return next((place.nbytes for place in places if place), None)

    def sources(self, wanted: WantedRange) -> Iterator[LevelCopy]:
        extent = wanted.extent
        for found in self._held(self._nodes.where.holders.get(parts.rank_of(extent.file), ())):
            if (place := found.held.part.files.get(extent.file)) is not None:
                yield found.copy_of(self._name, place.cut(extent.start, extent.nbytes))
        if wanted.key is not None:
            nodes = self._nodes.local() if self._here else self._nodes.nearest_to(parts.rank_of(extent.file))
            for found in self._held(nodes):
                if (place := found.held.part.mirrors.get(wanted.key)) is not None:
                    yield found.copy_of(self._name, place.cut(wanted.skip, extent.nbytes))

    def _held(self, nodes: Iterable[int]) -> Iterator[_NodePart]:
        ours = (node for node in nodes if (node == self._nodes.here) == self._here)
        return (found for found in self._nodes.held_by(ours) if found.held.level == self._kind)


class _Fragment(NamedTuple):
    """A chunk or a parity of a stripe. Parities are numbered from k."""

    number: int
    where: str
    fill: Fill


class _StripeRange(NamedTuple):
    """A range of one stripe, in which chunk `lost` is wanted."""

    k: int
    m: int
    xor: bool
    lost: int
    nbytes: int
    known: list[_Fragment]

    def choose(self, avoid: str | None) -> tuple[_Fragment, ...]:
        others = [fragment for fragment in self.known if fragment.where != avoid]
        return tuple((others if len(others) >= self.k else self.known)[: self.k])

    def rebuild(self, fragments: Sequence[_Fragment], buffers: Sequence[memoryview]) -> None:
        if self.k == 1 or self.xor:
            fragments[0].fill(buffers)
            for fragment in fragments[1:]:
                fragment.fill([chunk := _scratch(self.nbytes)])
                for buffer in buffers:
                    xor_into(chunk[: len(buffer)], buffer)
                    chunk = chunk[len(buffer) :]
            return
        chunks = {fragment.number: _scratch(self.nbytes) for fragment in fragments}
        for fragment in fragments:
            fragment.fill([chunks[fragment.number]])
        at = 0
        for buffer in buffers:
            views = {number: chunk[at : at + len(buffer)] for number, chunk in chunks.items()}
            rebuild_chunk(views, self.k, self.m, self.lost, buffer)
            at += len(buffer)


class ParityLevel(ReadLevel):
    """Rebuilds bytes from the other chunks of their stripe, which it gets from `others`, and from its parity."""

    def __init__(self, nodes: NodeIndex, others: Sequence[ReadLevel]) -> None:
        self._nodes, self._others = nodes, others

    def size(self, file: str) -> int | None:
        places = (member.part.files.get(file) for *_, member in self._nodes.stripes_over(parts.rank_of(file)))
        return next((place.nbytes for place in places if place), None)

    def sources(self, wanted: WantedRange) -> Iterator[LevelCopy]:
        extent, rank = wanted.extent, parts.rank_of(wanted.extent.file)
        # A rank is at each position of two stripes: one over its shared files, and one over the others.
        stripes: dict[tuple[int, str], list[tuple[_NodePart, parts.ParityShard]]] = {}
        for found, shard, member in self._nodes.stripes_over(rank):
            position = next(at for at, other in enumerate(shard.members) if other is member)
            stripes.setdefault((position, shard.extent.file), []).append((found, shard))
        spans: list[tuple[int, _StripeRange]] = []
        for (position, _), shards in stripes.items():
            at, own = 0, shards[0][1].members[position]
            for stored in own.extents if own else ():
                start = max(stored.start, extent.start)
                nbytes = min(stored.start + stored.nbytes, extent.start + extent.nbytes) - start
                if stored.file == extent.file and nbytes > 0:
                    span = self._span(shards, position, at + start - stored.start, nbytes)
                    spans.append((start - extent.start, span))
                at += stored.nbytes
        if not sum(span.nbytes for _, span in spans if len(span.known) >= span.k) == extent.nbytes > 0:
            return
        # Offer one rebuild without each place in turn, to get round a place that is damaged or does not answer.
        places = dict.fromkeys(fragment.where for _, span in spans for fragment in span.known)
        for way in dict.fromkeys(tuple(span.choose(avoid) for _, span in spans) for avoid in (None, *places)):
            chosen = zip(spans, way, strict=True)
            fills = [(skip, span.nbytes, partial(span.rebuild, fragments)) for (skip, span), fragments in chosen]
            yield LevelCopy(PEER, f"the parity over rank {rank}", partial(_fill_each, fills))

    def _span(
        self, shards: list[tuple[_NodePart, parts.ParityShard]], lost: int, start: int, nbytes: int
    ) -> _StripeRange:
        members, m = shards[0][1].members, shards[0][1].m
        known: dict[int, _Fragment] = {}
        for position, member in enumerate(members):
            if position != lost and (chunk := self._chunk(position, member, start, nbytes)) is not None:
                known[position] = chunk
        for found, shard in shards:
            number, copy = len(members) + shard.index, found.copy_of(PEER, shard.extent.cut(start, nbytes))
            known[number] = _Fragment(number, copy.where, copy.fill)
        return _StripeRange(len(members), m, shards[0][1].xor, lost, nbytes, list(known.values()))

    def _chunk(self, number: int, member: parts.StripeChunk | None, start: int, nbytes: int) -> _Fragment | None:
        fills, where, filled = [], "", 0
        for at, extent in parts.window_of(member.extents if member else (), start, start + nbytes):
            source = next((found for level in self._others for found in level.sources(WantedRange(extent))), None)
            if source is None:
                return None
            fills.append((at - start, extent.nbytes, source.fill))
            where, filled = source.where, filled + extent.nbytes
        if filled < nbytes:
            fills.append((filled, nbytes - filled, _fill_with_zeros))
        return _Fragment(number, where, partial(_fill_each, fills))


class RootLevel(ReadLevel):
    """`folder` is None for a checkpoint that is not committed. The root may still have its shared files."""

    def __init__(self, storage: Storage, folder: str | None) -> None:
        self._storage, self._folder = storage, folder
        self._path_of = cache(self._locate)

    def size(self, file: str) -> int | None:
        with suppress(MissingFileError):
            return None if (path := self._path_of(file)) is None else self._storage.size(path)
        return None

    def sources(self, wanted: WantedRange) -> Iterator[LevelCopy]:
        if (path := self._path_of(wanted.extent.file)) is not None:
            where = self._storage.describe(path.rpartition("/")[0])
            yield LevelCopy(ROOT, where, partial(self._storage.read_into, path, wanted.extent.start))

    def _locate(self, file: str) -> str | None:
        if origin_of(file) is None:
            return self._folder and f"{self._folder}/{file}"
        path = path_of_file(self._storage, self._folder, file) if self._folder else f"{SHARED}/{file}"
        return path if self._storage.exists(path) else None


def _scratch(nbytes: int) -> memoryview:
    return np.empty(nbytes, np.uint8).data


def _fill_with_zeros(buffers: Sequence[memoryview]) -> None:
    for buffer in buffers:
        buffer[:] = bytes(len(buffer))


def _fill_each(fills: Sequence[tuple[int, int, Fill]], buffers: Sequence[memoryview]) -> None:
    for skip, nbytes, fill in fills:
        fill(parts.slice_buffers(buffers, skip, nbytes))


class _ReadTry(threading.local):
    """One thread's current try at a verified read. After damage it tries again, from other copies."""

    # How many copies of each range to skip, since earlier tries have used them.
    choice = 0
    # Whether no range had an untried copy left.
    exhausted = True
    # The copy, file and length of each range that was read.
    taken: list[tuple[LevelCopy, str, int]] | None = None


def levels_of(nodes: NodeIndex, root: Storage, folder: str | None) -> list[ReadLevel]:
    """The levels, fastest first. `folder` is the checkpoint's folder in the root, if it is committed there."""
    memory = [NodeStoreLevel(MEMORY, nodes, MEMORY, here=True), NodeStoreLevel(PEER, nodes, MEMORY, here=False)]
    disks = [NodeStoreLevel(DISK, nodes, DISK, here=True), NodeStoreLevel(DISK, nodes, DISK, here=False)]
    return [*memory, ParityLevel(nodes, [*memory, *disks]), *disks, RootLevel(root, folder)]


class MultiLevelStorage(Readable):
    """Reads each range of a checkpoint's files from the fastest level that has an intact copy of it."""

    def __init__(self, url: str, nodes: NodeIndex, levels: Sequence[ReadLevel], threads: int, read_bytes: int) -> None:
        self.url, self.read_threads, self.read_bytes = url, threads, read_bytes
        # Verified bytes of tensor data by level, and by place the error of each copy that could not be used.
        self.bytes_by_level: Counter[str] = Counter()
        self.failed_copies: dict[str, str] = {}
        self._nodes, self._levels = nodes, levels
        self._replicas: dict[str, list[parts.ReplicatedExtent]] = {}
        self._sizes: dict[str, int] = {}
        self._current_try, self._lock = _ReadTry(), threading.Lock()

    def size(self, path: str) -> int:
        """Also checks that every byte is on some level, so that a gap shows before the state is changed."""
        if path not in self._sizes:
            size = next((size for level in self._levels if (size := level.size(path)) is not None), None)
            ranges = self._split(parts.Extent(path, 0, size or 0))
            if size is None or not all(any(self._sources(wanted)) for wanted in ranges):
                cause = f" ({self._nodes.peer_errors[0]})" if self._nodes.peer_errors else ""
                raise MissingFileError(f"{self.describe(path)} is on no level, and cannot be rebuilt{cause}")
            self._sizes[path] = size
        return self._sizes[path]

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        nbytes = sum(map(len, buffers))
        if start + nbytes > self.size(path):
            raise self._cut_short(path)
        for wanted in self._split(parts.Extent(path, start, nbytes)):
            self._fill(wanted, parts.slice_buffers(buffers, wanted.extent.start - start, wanted.extent.nbytes))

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

    def _split(self, extent: parts.Extent) -> Iterator[WantedRange]:
        """Split `extent` at the edges of replicated tensors, of which a nearer node may have a mirror."""
        if extent.file not in self._replicas:
            part = self._nodes.part(parts.rank_of(extent.file))
            self._replicas[extent.file] = [r for r in part.replicas if r.extent.file == extent.file] if part else []
        replicas, at, stop = self._replicas[extent.file], extent.start, extent.start + extent.nbytes
        first = bisect_right(replicas, at, key=lambda replica: replica.extent.start + replica.extent.nbytes)
        for replica in islice(replicas, first, None):
            start, until = max(replica.extent.start, at), min(replica.extent.start + replica.extent.nbytes, stop)
            if start >= stop:
                break
            if start > at:
                yield WantedRange(parts.Extent(extent.file, at, start - at))
            inside = parts.Extent(extent.file, start, until - start)
            yield WantedRange(inside, replica.key, start - replica.extent.start)
            at = until
        if at < stop:
            yield WantedRange(parts.Extent(extent.file, at, stop - at))
