"""Parity between nodes: which rank keeps it for which others, how a rank makes its share, and the arithmetic.

Nodes stand in a ring, and a stripe starts at each: m nodes keep its parity, and the next k each give one of the k
chunks of a rank's part. So any m nodes can be lost, every node keeps m/k of what it holds, and the number of nodes
need not be a multiple of anything. With k = 1 the parity is a plain copy.

XOR survives one loss, and Reed-Solomon (ISA-L, through PyECLib) two. A byte of parity depends only on the bytes at the
same offset in each chunk, so any range can be computed by itself.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from waypost.checkpoint.levels.parts import Extent, ParityShard, StripeChunk, window_of
from waypost.checkpoint.levels.server import ParityInput, RemoteNode
from waypost.errors import PeerError, UsageError
from waypost.universal_format.manifest import Identity

MAX_K = 32
PARITY_BUFFER, SHARED_PARITY_BUFFER = "parity", "parity-of-shared"
_PULL_BYTES = 2 << 20
# PyECLib holds the GIL while it works, so it gets blocks that take well under a millisecond.
_BLOCK_BYTES = 128 << 10


class Redundancy(NamedTuple):
    k: int
    m: int

    @classmethod
    def checked(cls, given: object) -> "Redundancy | None":
        if given is None:
            return None
        if isinstance(given, tuple | list) and [type(number) for number in given] == [int, int]:
            k, m = given
            if 1 <= k <= MAX_K and m in (1, 2):
                return cls(k, m)
        raise UsageError(f"redundancy must be None or (k, m), with k from 1 to {MAX_K} and m 1 or 2, not {given!r}")

    def fitted(self, nodes: int) -> "Redundancy | None":
        """The most redundancy that this many nodes allow. Surviving m losses comes before saving memory."""
        m = min(self.m, nodes - 1)
        return Redundancy(min(self.k, nodes - m), m) if m else None


class ParityTask(NamedTuple):
    """Keep parity number `index` over chunk 0 of the first of `ranks`, chunk 1 of the second, and so on."""

    index: int  # type: ignore[assignment]
    ranks: tuple[int | None, ...]


def parity_tasks_of(rank: int, nodes: Sequence[int], redundancy: Redundancy) -> list[ParityTask]:
    """`nodes[r]` is the number of rank r's node. A node's i-th rank shares stripes with the i-th of the others."""
    ranks_on: list[list[int]] = [[] for _ in range(max(nodes) + 1)]
    for other, node in enumerate(nodes):
        ranks_on[node].append(other)
    here = ranks_on[nodes[rank]]
    tasks = []
    for index in range(redundancy.m):
        first = nodes[rank] - index + redundancy.m
        data_nodes = [ranks_on[(first + chunk) % len(ranks_on)] for chunk in range(redundancy.k)]
        # A node with fewer ranks than the data nodes gives each of its ranks several stripes.
        for local_rank in range(here.index(rank), max(map(len, data_nodes)), len(here)):
            members = tuple(ranks[local_rank] if local_rank < len(ranks) else None for ranks in data_nodes)
            tasks.append(ParityTask(index, members))
    return tasks


def chunk_span(nbytes: int, chunk: int, k: int) -> tuple[int, int]:
    """Where chunk number `chunk` starts and stops, if `nbytes` are cut into `k`."""
    return nbytes * chunk // k, nbytes * (chunk + 1) // k


class _Chunk(NamedTuple):
    host: RemoteNode
    offer: ParityInput
    extents: list[Extent]

    def pull(self, start: int, into: memoryview) -> None:
        """Past the chunk's end, `into` is filled with zeros."""
        filled, files = 0, self.offer.held.part.files
        for at, extent in window_of(self.extents, start, start + len(into)):
            filled = at - start + extent.nbytes
            place = files[extent.file].cut(extent.start, extent.nbytes)
            self.host.read(self.offer.held, place, [into[at - start : filled]])
        into[filled:] = bytes(len(into) - filled)


class Stripes:
    """The stripes that one rank keeps parity for: over the parts' shared files, or over all their other files."""

    def __init__(
        self,
        tasks: Sequence[ParityTask],
        m: int,
        offers: Mapping[int, tuple[RemoteNode, ParityInput]],
        *,
        shared: bool,
    ) -> None:
        def chunk(number: int, k: int, host: RemoteNode, offer: ParityInput) -> _Chunk:
            extents = offer.shared if shared else offer.extents
            span = chunk_span(sum(extent.nbytes for extent in extents), number, k)
            return _Chunk(host, offer, [extent for _, extent in window_of(extents, *span)])

        self._m, self.nbytes = m, 0
        # Each with its parity's number, and where that starts and stops in the buffer.
        self._stripes: list[tuple[list[_Chunk | None], int, int, int]] = []
        for index, ranks in tasks:
            chunks = [None if rank is None else chunk(at, len(ranks), *offers[rank]) for at, rank in enumerate(ranks)]
            if size := max(sum(extent.nbytes for extent in one.extents) for one in chunks if one):
                self._stripes.append((chunks, index, self.nbytes, self.nbytes + size))
                self.nbytes += size

    @property
    def inputs(self) -> list[object]:
        """For shared files: equal inputs give equal parity."""
        return [one and (one.offer.shared_version, one.extents) for chunks, *_ in self._stripes for one in chunks]

    def compute(self, memory: memoryview) -> None:
        for chunks, index, start, stop in self._stripes:
            _fill(chunks, self._m, index, memory[start:stop])

    def shards(self, file: str) -> list[ParityShard]:
        """Describe the parity, which is in `file`."""
        shards = []
        for chunks, index, start, stop in self._stripes:
            members = [one and StripeChunk(replace(one.offer.held.part, mirrors={}), one.extents) for one in chunks]
            shards.append(ParityShard(Extent(file, start, stop - start), index, self._m, members, is_xor(self._m)))
        return shards


def fetch_offers(
    identity: Identity, tasks: Sequence[ParityTask], host_of: Callable[[int], RemoteNode]
) -> dict[int, tuple[RemoteNode, ParityInput]]:
    """By rank, what the members of the stripes have that needs parity, and where to read it."""
    offers = {}
    for rank in dict.fromkeys(rank for task in tasks for rank in task.ranks if rank is not None):
        if (offer := (host := host_of(rank)).offer(identity)) is None:
            raise PeerError(f"rank {rank} has no part that outlives its process")
        offers[rank] = host, offer
    return offers


def _fill(chunks: Sequence[_Chunk | None], m: int, index: int, parity: memoryview) -> None:
    if is_xor(m) or len(chunks) == 1:
        _fill_by_xor([chunk for chunk in chunks if chunk is not None], parity)
        return
    scratch = [memoryview(bytearray(min(_PULL_BYTES, len(parity)))) for _ in chunks]
    for at in range(0, len(parity), _PULL_BYTES):
        block = parity[at : at + _PULL_BYTES]
        views = [buffer[: len(block)] for buffer in scratch]
        for chunk, view in zip(chunks, views, strict=True):
            if chunk is not None:
                chunk.pull(at, view)
        encode_parity(views, m, index, block)


def _fill_by_xor(chunks: Sequence[_Chunk], parity: memoryview) -> None:
    first, *others = chunks
    step = _PULL_BYTES if others else 8 * _PULL_BYTES
    scratch = memoryview(bytearray(min(step, len(parity)) if others else 0))
    for at in range(0, len(parity), step):
        block = parity[at : at + step]
        first.pull(at, block)
        for chunk in others:
            chunk.pull(at, scratch[: len(block)])
            xor_into(scratch[: len(block)], block)


def is_xor(m: int) -> bool:
    """Whether new parity is XOR. To read parity, ask its record, since earlier releases always used Reed-Solomon."""
    return m == 1


def encode_parity(chunks: Sequence[memoryview], m: int, index: int, parity: memoryview) -> None:
    """Fill `parity` with parity number `index` of `m` over `chunks`. All have the same length."""
    driver = _driver(len(chunks), m)
    for at in range(0, len(parity), _BLOCK_BYTES):
        block = parity[at : at + _BLOCK_BYTES]
        fragments = driver.encode(b"".join(chunk[at : at + _BLOCK_BYTES] for chunk in chunks))
        block[:] = memoryview(fragments[len(chunks) + index])[-len(block) :]


def rebuild_chunk(known: Mapping[int, memoryview], k: int, m: int, lost: int, into: memoryview) -> None:
    """Fill `into` with chunk `lost`, from any k others. Parities are numbered from k."""
    for at in range(0, len(into), _BLOCK_BYTES):
        block = into[at : at + _BLOCK_BYTES]
        headers = _headers(k, m, len(block))
        fragments = [headers[number] + data[at : at + _BLOCK_BYTES] for number, data in known.items()]
        (fragment,) = _driver(k, m).reconstruct(fragments, [lost])
        block[:] = memoryview(fragment)[-len(block) :]


def xor_into(chunk: memoryview, total: memoryview) -> None:
    """XOR in place. Unlike PyECLib it copies nothing, and lets other threads run."""
    elements = np.frombuffer(total, np.uint8)
    elements ^= np.frombuffer(chunk, np.uint8)


@cache
def _driver(k: int, m: int) -> Any:
    from pyeclib.ec_iface import ECDriver

    return ECDriver(k=k, m=m, ec_type="isa_l_rs_cauchy")


@lru_cache(maxsize=64)
def _headers(k: int, m: int, nbytes: int) -> list[bytes]:
    """PyECLib's fragments begin with a header that depends on their size alone, so none is stored."""
    return [fragment[:-nbytes] for fragment in _driver(k, m).encode(bytes(k * nbytes))]
