"""Moving a state's CPU tensors from the sources to a newcomer, with no second copy of it on either side.

The newcomer asks each source for some chunks, as often as its restore reads. A source sends them from its live memory.
The newcomer receives them into a few small buffers, and copies each to its place while the next ones arrive. gloo may
write into an abandoned receive's tensor at any later time, so it is never given the state itself.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch

from waypost.elastic.worker.group import AbortableGroup, PendingCall
from waypost.elastic.worker.serialized_state import PeerReader, Shard
from waypost.errors import MismatchError
from waypost.reshard.model.tensors import Array, Zeros, slabs
from waypost.runtime.deadlines import unless_abandoned
from waypost.universal_format.boxes import Box, span_in
from waypost.universal_format.checksums import MAX_RECORD_BYTES
from waypost.universal_format.manifest import Entry, TensorEntry
from waypost.universal_format.reader import RankView
from waypost.universal_format.transfer import ReadTarget, Transferred

T = TypeVar("T")

CHUNK_BYTES = 4 << 20
# How many chunks a worker has under way at once.
_WINDOW = 4
_MIN_CHUNK_BYTES = 4096
_ALIGNMENT = 64
_SIZE_TAG, _RECORD_TAG, _FIRST_CHUNK_TAG = 1, 2, 16


class _Piece(NamedTuple):
    """A row-major run of a tensor, and where it lies in its chunk."""

    name: str
    box: Box
    start: int
    stop: int


# The chunks that a newcomer wants from one source, by number. None says that it wants no more.
_Request = dict[int, list[_Piece]] | None


def send_records(group: AbortableGroup, by_peer: Mapping[int, object]) -> None:
    calls = []
    for peer, record in by_peer.items():
        encoded = torch.frombuffer(bytearray(msgspec.json.encode(record)), dtype=torch.uint8)
        size = torch.tensor([len(encoded)], device="cpu")
        calls += [group.send(size, peer, _SIZE_TAG), group.send(encoded, peer, _RECORD_TAG)]
    group.finish(calls)


def receive_record(group: AbortableGroup, peer: int, kind: type[T]) -> T:
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    group.finish([group.receive(size, peer, _SIZE_TAG)])
    if not 0 < int(size) <= MAX_RECORD_BYTES:
        raise MismatchError(f"the description of the tracked state takes {int(size)} bytes; keep large data in tensors")
    encoded = np.empty(int(size), np.uint8)
    group.finish([group.receive(torch.from_numpy(encoded), peer, _RECORD_TAG)])
    return msgspec.json.decode(encoded.data, type=kind)


def serve(group: AbortableGroup, newcomers: Sequence[int], shards: Mapping[str, Shard]) -> None:
    """On a source: send the newcomers what they ask for, until all have released it."""
    while newcomers:
        requests: dict[int, Any] = {peer: receive_record(group, peer, _Request) for peer in newcomers}  # type: ignore[arg-type]
        newcomers = [peer for peer in newcomers if requests[peer] is not None]
        calls: deque[PendingCall] = deque()
        # Every worker goes by the chunks' numbers, so none waits for a chunk that lies beyond another's window.
        for number, peer in sorted((at, asker) for asker in newcomers for at in requests[asker]):
            if len(calls) >= _WINDOW:
                group.finish([calls.popleft()])
            calls.append(group.send(_packed(requests[peer][number], shards), peer, _FIRST_CHUNK_TAG + number))
        group.finish(calls)


def _packed(pieces: list[_Piece], shards: Mapping[str, Shard]) -> torch.Tensor:
    if len(pieces) == 1:
        return torch.frombuffer(shards[pieces[0].name].bytes_of(pieces[0].box), dtype=torch.uint8)
    chunk = np.zeros(pieces[-1].stop, np.uint8)
    for name, box, start, stop in pieces:
        chunk[start:stop] = shards[name].bytes_of(box)
    return torch.from_numpy(chunk)


class _Chunk(NamedTuple):
    pieces: list[_Piece]
    targets: list[ReadTarget]


class SourceReader(PeerReader):
    """On a newcomer: reads the state of the `sources`, which `serve` it, as a checkpoint.

    The tensors that are named `out_of_band` are not fetched. Those on a GPU are left alone, and others get zeros.
    """

    def __init__(
        self,
        entries: list[Entry],
        values: dict[str, Any],
        boxes: Mapping[str, Sequence[Box]],
        group: AbortableGroup,
        sources: Sequence[int],
        out_of_band: Collection[str],
    ) -> None:
        self._tensors = {e.name: Zeros(e.dtype, e.shape) for e in entries if isinstance(e, TensorEntry)}
        super().__init__(entries, values, self._tensors, boxes)
        self._group, self._sources, self._out_of_band = group, sources, out_of_band
        self.bytes_received = 0

    def prepare(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> Callable[[int | None], Transferred]:
        self._check_held(wanted)
        return partial(self._read, [(self._stored[name], target) for name, target in wanted])

    def release_sources(self) -> None:
        send_records(self._group, dict.fromkeys(self._sources))

    def _read(self, wanted: list[tuple[str, ReadTarget]], threads: int | None) -> Transferred:
        zeroed = [(n, to) for n, to in wanted if n in self._out_of_band and isinstance(to.into, memoryview)]
        self._transfer([(self._tensors[name], target) for name, target in zeroed], threads)
        fetched = [(name, target) for name, target in wanted if name not in self._out_of_band]
        nbytes = sum(target.box.volume * self._tensors[name].itemsize for name, target in fetched)
        # Even a small state comes from all the sources.
        limit = min(CHUNK_BYTES, max(nbytes // len(self._sources), _MIN_CHUNK_BYTES))
        if chunks := list(self._chunks(fetched, limit)):
            self._fetch(chunks)
        self.bytes_received += nbytes
        return Transferred(nbytes, 0)

    def _chunks(self, wanted: list[tuple[str, ReadTarget]], limit: int) -> Iterator[_Chunk]:
        """Only small pieces share a chunk, since the source has to copy those."""
        shared = _Chunk([], [])
        for name, target in wanted:
            itemsize = self._tensors[name].itemsize
            for box in slabs(target.box, itemsize, limit):
                if (nbytes := box.volume * itemsize) > min(CHUNK_BYTES // 8, limit):
                    yield _Chunk([_Piece(name, box, 0, nbytes)], [target])
                    continue
                start = shared.pieces[-1].stop + -shared.pieces[-1].stop % _ALIGNMENT if shared.pieces else 0
                if start + nbytes > limit:
                    yield shared
                    shared, start = _Chunk([], []), 0
                shared.pieces.append(_Piece(name, box, start, start + nbytes))
                shared.targets.append(target)
        if shared.pieces:
            yield shared

    def _fetch(self, chunks: list[_Chunk]) -> None:
        group, loads, senders = self._group, dict.fromkeys(self._sources, 0), []
        requests: dict[int, dict[int, list[_Piece]]] = {source: {} for source in loads}
        for number, chunk in enumerate(chunks):
            senders.append(source := min(loads, key=loads.__getitem__))
            requests[source][number] = chunk.pieces
            loads[source] += chunk.pieces[-1].stop
        send_records(group, requests)
        buffers = np.empty((min(_WINDOW, len(chunks)), max(chunk.pieces[-1].stop for chunk in chunks)), np.uint8)

        def receive(number: int) -> PendingCall:
            buffer = torch.from_numpy(buffers[number % _WINDOW, : chunks[number].pieces[-1].stop])
            return group.receive(buffer, senders[number], _FIRST_CHUNK_TAG + number)

        calls = deque(map(receive, range(len(buffers))))
        for number, chunk in enumerate(chunks):
            group.finish([calls.popleft()])
            for piece, target in zip(*chunk, strict=True):
                self._put(piece, buffers[number % _WINDOW, piece.start : piece.stop], target)
            if number + _WINDOW < len(chunks):
                calls.append(receive(number + _WINDOW))

    def _put(self, piece: _Piece, data: Array, target: ReadTarget) -> None:
        tensor = self._tensors[piece.name]
        if callable(target.into):
            target.into(piece.box, data.view(tensor.raw).reshape(piece.box.shape))
        elif target.into is not None:
            first = span_in(piece.box, target.box)[0] * tensor.itemsize
            with unless_abandoned():
                np.frombuffer(target.into, np.uint8, len(data), first)[:] = data
