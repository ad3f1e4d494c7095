"""Computing one rank's parity. The rank pulls the chunks of its stripes from other nodes, a few megabytes at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from waypost.checkpoint.levels import erasure
from waypost.checkpoint.levels.parts import Extent, ParityShard, StripeChunk, window_of
from waypost.checkpoint.levels.server import ParityInput, RemoteNode
from waypost.checkpoint.levels.stripes import ParityTask, chunk_span
from waypost.errors import PeerError
from waypost.universal_format.manifest import Identity

PARITY_BUFFER = "parity"
_PULL_BYTES = 2 << 20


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


def make_parity(
    identity: Identity,
    tasks: Sequence[ParityTask],
    m: int,
    host_of: Callable[[int], RemoteNode],
    reserve: Callable[[int], memoryview],
) -> list[ParityShard]:
    """Compute the parity of `tasks` in the buffer that `reserve` returns for a number of bytes, and describe it."""
    stripes = [_chunks_of(task, identity, host_of) for task in tasks]
    sizes = [max(sum(part.nbytes for part in chunk.extents) for chunk in chunks if chunk) for chunks in stripes]
    memory, start, shards = reserve(sum(sizes)), 0, []
    for task, chunks, size in zip(tasks, stripes, sizes, strict=True):
        _fill(chunks, m, task.index, memory[start : start + size])
        members = [chunk and StripeChunk(replace(chunk.offer.held.part, mirrors={}), chunk.extents) for chunk in chunks]
        shards.append(ParityShard(Extent(PARITY_BUFFER, start, size), task.index, m, members, erasure.is_xor(m)))
        start += size
    return shards


def _chunks_of(task: ParityTask, identity: Identity, host_of: Callable[[int], RemoteNode]) -> list[_Chunk | None]:
    def chunk(number: int, rank: int) -> _Chunk:
        if (offer := (host := host_of(rank)).offer(identity)) is None:
            raise PeerError(f"rank {rank} has no part that outlives its process")
        span = chunk_span(sum(extent.nbytes for extent in offer.extents), number, len(task.ranks))
        return _Chunk(host, offer, [extent for _, extent in window_of(offer.extents, *span)])

    return [None if rank is None else chunk(number, rank) for number, rank in enumerate(task.ranks)]


def _fill(chunks: Sequence[_Chunk | None], m: int, index: int, parity: memoryview) -> None:
    if erasure.is_xor(m) or len(chunks) == 1:
        _fill_by_xor([chunk for chunk in chunks if chunk is not None], parity)
        return
    scratch = [memoryview(bytearray(min(_PULL_BYTES, len(parity)))) for _ in chunks]
    for at in range(0, len(parity), _PULL_BYTES):
        block = parity[at : at + _PULL_BYTES]
        views = [buffer[: len(block)] for buffer in scratch]
        for chunk, view in zip(chunks, views, strict=True):
            if chunk is not None:
                chunk.pull(at, view)
        erasure.encode(views, m, index, block)


def _fill_by_xor(chunks: Sequence[_Chunk], parity: memoryview) -> None:
    first, *others = chunks
    step = _PULL_BYTES if others else 8 * _PULL_BYTES
    scratch = memoryview(bytearray(min(step, len(parity)) if others else 0))
    for at in range(0, len(parity), step):
        block = parity[at : at + step]
        first.pull(at, block)
        for chunk in others:
            chunk.pull(at, scratch[: len(block)])
            erasure.add(scratch[: len(block)], block)
