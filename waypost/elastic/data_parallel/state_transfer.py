"""Moving a state's CPU tensors from the sources to a newcomer, with no second copy of it on either side.

The newcomer asks each source for some chunks, as often as its restore reads. A large chunk goes straight from the
source's live memory into the newcomer's. Small tensors share a chunk, which is copied through a buffer on both sides.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, starmap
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

CHUNK_BYTES = 16 << 20
# Pieces up to an eighth of this size share a chunk of at most this size.
_SHARED_CHUNK_BYTES = 2 << 20
# How many chunks a worker has under way at once, and how many of those may be in buffers.
_MAX_CALLS, _MAX_BUFFERS = 128, 4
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


class _Call(NamedTuple):
    """The send or the receive of a chunk."""

    pending: PendingCall
    has_buffer: bool
    afterwards: Callable[[], None] = lambda: None


def _run(group: AbortableGroup, calls: Iterable[_Call]) -> None:
    """Finish the calls, which begin as they are drawn.

    Every worker goes by the chunks' numbers, so none waits for a chunk that its peer will begin only later.
    """

    def finish(begun: list[_Call]) -> None:
        group.finish([call.pending for call in begun])
        for call in begun:
            call.afterwards()

    begun: list[_Call] = []
    for call in calls:
        begun.append(call)
        if len(begun) >= _MAX_CALLS or sum(one.has_buffer for one in begun) >= _MAX_BUFFERS:
            finish(begun[: len(begun) // 2])
            del begun[: len(begun) // 2]
    finish(begun)


def serve(group: AbortableGroup, newcomers: Sequence[int], shards: Mapping[str, Shard]) -> None:
    """On a source: send the newcomers what they ask for, until all have released it."""

    def send(number: int, peer: int) -> _Call:
        first, *others = pieces = requests[peer][number]
        if others:
            data = torch.zeros(pieces[-1].stop, dtype=torch.uint8, device="cpu")
            chunk = data.numpy()
            for name, box, start, stop in pieces:
                chunk[start:stop] = shards[name].bytes_of(box)
        else:
            data = torch.frombuffer(shards[first.name].bytes_of(first.box), dtype=torch.uint8)
        is_copy = bool(others) or not shards[first.name].is_in_order
        return _Call(group.send(data, peer, _FIRST_CHUNK_TAG + number), is_copy)

    while newcomers:
        requests: dict[int, Any] = {peer: receive_record(group, peer, _Request) for peer in newcomers}  # type: ignore[arg-type]
        newcomers = [peer for peer in newcomers if requests[peer] is not None]
        _run(group, starmap(send, sorted((number, peer) for peer in newcomers for number in requests[peer])))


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
        self._is_receiving = False
        self.bytes_received = 0

    def fill(self, state: dict[str, Any], **options: Any) -> None:
        try:
            super().fill(state, **options)
        finally:
            # A source that was only frozen could otherwise write into the state long after another has filled it.
            if self._is_receiving:
                self._group.disconnect()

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
        shared, shared_limit = _Chunk([], []), min(_SHARED_CHUNK_BYTES, limit)
        for name, target in wanted:
            itemsize = self._tensors[name].itemsize
            for box in slabs(target.box, itemsize, limit):
                if (nbytes := box.volume * itemsize) > min(_SHARED_CHUNK_BYTES // 8, limit):
                    yield _Chunk([_Piece(name, box, 0, nbytes)], [target])
                    continue
                start = shared.pieces[-1].stop + -shared.pieces[-1].stop % _ALIGNMENT if shared.pieces else 0
                if start + nbytes > shared_limit:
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
        with unless_abandoned():
            self._is_receiving = True
        _run(group, map(self._receive, chunks, senders, count(_FIRST_CHUNK_TAG)))
        self._is_receiving = False

    def _receive(self, chunk: _Chunk, source: int, tag: int) -> _Call:
        if len(chunk.pieces) == 1 and isinstance(chunk.targets[0].into, memoryview):
            place = torch.from_numpy(self._place_of(chunk.pieces[0], chunk.targets[0]))
            return _Call(self._group.receive(place, source, tag), False)
        buffer = np.empty(chunk.pieces[-1].stop, np.uint8)
        pending = self._group.receive(torch.from_numpy(buffer), source, tag)
        return _Call(pending, True, partial(self._unpack, chunk, buffer))

    def _unpack(self, chunk: _Chunk, buffer: Array) -> None:
        for piece, target in zip(*chunk, strict=True):
            data = buffer[piece.start : piece.stop]
            with unless_abandoned():
                if callable(target.into):
                    target.into(piece.box, data.view(self._tensors[piece.name].raw).reshape(piece.box.shape))
                else:
                    self._place_of(piece, target)[:] = data

    def _place_of(self, piece: _Piece, target: ReadTarget) -> Array:
        assert isinstance(target.into, memoryview)
        first = span_in(piece.box, target.box)[0] * self._tensors[piece.name].itemsize
        return np.frombuffer(target.into, np.uint8, piece.stop - piece.start, first)
