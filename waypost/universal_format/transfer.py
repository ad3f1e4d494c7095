"""Reading stored pieces into memory, with every checksum verified.

Each copy is cut into *ranges* of whole checksum blocks. Adjacent ranges form a *batch*, which is one read, and
consecutive batches form a *stream*, which one thread reads.
"""

import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from waypost.errors import CorruptError, UsageError
from waypost.runtime.deadlines import blocking_call, in_parallel, raise_if_abandoned
from waypost.universal_format.boxes import Box, span_in, strides_of
from waypost.universal_format.checksums import block_checksums, checksum_of
from waypost.universal_format.manifest import DTYPES
from waypost.universal_format.planner import split_by_span
from waypost.universal_format.rank_files import StoredFile
from waypost.universal_format.storage import Readable

# Takes one part of a wanted box, as raw elements that are valid only during the call.
Sink = Callable[[Box, NDArray[Any]], None]

_RAW_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}
_ITEMSIZES = {dtype.itemsize for dtype in DTYPES.values()}
_SCRATCH_ALIGNMENT = 64
# A GPU consumes data so fast that with smaller reads the threads would mostly wait for the GIL.
_DEVICE_READ_BYTES = 16 << 20


class StoredPiece(Struct, frozen=True, gc=False):
    """One box of a tensor, at byte `start` of the file at `path`."""

    name: str
    box: Box
    path: str
    start: int
    nbytes: int
    block_bytes: int
    checksums: "array[int]"


class FilePieces:
    """The pieces that an index lists for one data file. A reader wants few of them, so each is built on demand."""

    def __init__(self, file: StoredFile, path: str, index_url: str) -> None:
        self.file, self.path = file, path
        self._malformed = f"{index_url} is malformed: the pieces of {file.name} do not add up"
        self._starts = list(accumulate([piece.nbytes for piece in file.pieces], initial=file.header_bytes))
        self._blocks = list(accumulate([-(-piece.nbytes // piece.block_bytes) for piece in file.pieces], initial=0))
        self.nbytes = self._starts[-1]
        if 8 * self._blocks[-1] != len(file.checksums):
            raise CorruptError(self._malformed)

    def __iter__(self) -> Iterator[StoredPiece]:
        return map(self.at, self.numbers)

    @property
    def numbers(self) -> Sequence[int]:
        """Of the pieces that belong to the checkpoint."""
        numbers, unused = range(len(self.file.pieces)), set(self.file.unused)
        return [number for number in numbers if number not in unused] if unused else numbers

    def at(self, number: int) -> StoredPiece:
        piece = self.file.pieces[number]
        box, volume = Box(piece.offset, piece.shape), prod(piece.shape)
        itemsize, excess = divmod(piece.nbytes, volume) if volume else (0, 0)
        if excess or itemsize not in _ITEMSIZES or len(piece.offset) != len(piece.shape):
            raise CorruptError(self._malformed)
        checksums = array("Q", self.file.checksums[8 * self._blocks[number] : 8 * self._blocks[number + 1]])
        return StoredPiece(piece.name, box, self.path, self._starts[number], piece.nbytes, piece.block_bytes, checksums)

    def read_header(self, storage: Readable, into: memoryview) -> None:
        """Read the file's safetensors header, and verify it."""
        storage.read_into(self.path, 0, [into])
        if checksum_of(into) != self.file.header_checksum:
            raise CorruptError(f"{storage.describe(self.path)} is damaged: its header does not match its checksum")

    def verify(self, storage: Readable) -> None:
        """Read the header and the pieces, and raise unless all match their checksums."""
        self.read_header(storage, memoryview(bytearray(self.file.header_bytes)))
        run_copies(storage, [PieceCopy(piece, piece.box, ReadTarget(piece.box)) for piece in self])


class ReadTarget(Struct):
    """Where a wanted box goes: row-major memory of just its size, or a sink. `into` may be set after planning."""

    box: Box
    into: memoryview | Sink | None = None
    # Allocates the memory that its sink is fastest from, such as pinned memory for a device.
    scratch: Callable[[int], memoryview] | None = None
    # For a live tensor: gives the bytes that a box of it has at present.
    present: Callable[[Box], memoryview] | None = None


class PieceCopy(Struct, frozen=True):
    piece: StoredPiece
    part: Box
    destination: ReadTarget

    @property
    def nbytes(self) -> int:
        piece = self.piece
        return piece.nbytes if self.part == piece.box else self.part.volume * (piece.nbytes // piece.box.volume)

    def is_needless(self) -> bool:
        """Whether the destination already has the whole piece, by the same checksums that a read would be held to."""
        piece, present = self.piece, self.destination.present
        if present is None or self.part != piece.box:
            return False
        with blocking_call(f"comparing {piece.name} with the state"):
            return block_checksums(present(piece.box), piece.block_bytes) == piece.checksums

    def verified_first(self) -> "PieceCopy":
        """The same copy by way of scratch memory, so that a damaged block never reaches the destination."""
        box, into = self.destination.box, self.destination.into
        if not isinstance(into, memoryview):
            return self
        dtype = _RAW_DTYPES[self.piece.nbytes // self.piece.box.volume]
        sink = partial(_assign, np.frombuffer(into, dtype).reshape(box.shape), box)
        return PieceCopy(self.piece, self.part, ReadTarget(box, sink))


class Transferred(NamedTuple):
    bytes_read: int
    # The bytes that no destination wanted, and were read only to complete checksum blocks.
    excess_bytes: int


class _Range(Struct, frozen=True):
    """Whole blocks of one piece. They are read straight into `memory`, or else into scratch and then delivered."""

    piece: StoredPiece
    start: int
    stop: int
    memory: memoryview | None = None
    deliver: Callable[[memoryview], None] | None = None


def run_copies(storage: Readable, copies: Sequence[PieceCopy], threads: int | None = None) -> int:
    """Carry out `copies` and return the bytes read. A copy with nowhere to go is only verified."""
    allocate = next(filter(None, (copy.destination.scratch for copy in copies)), None)
    read_bytes = max(storage.read_bytes, _DEVICE_READ_BYTES if allocate else 0)
    ranges = [found for copy in copies for found in _ranges_of(copy, read_bytes)]
    ranges.sort(key=lambda found: found.piece.start + found.start)
    ranges.sort(key=attrgetter("piece.path"))
    scratch = _Scratch(allocate or (lambda nbytes: memoryview(bytearray(nbytes))))
    batches, threads = _batches(ranges, read_bytes), threads or storage.read_threads
    streams = _streams(batches, storage.stream_reads, threads)
    in_parallel((partial(_read_stream, storage, stream, scratch) for stream in streams), threads)
    return sum(found.stop - found.start for found in ranges)


def _ranges_of(copy: PieceCopy, read_bytes: int) -> Iterable[_Range]:
    piece, into = copy.piece, copy.destination.into
    is_whole = piece.box == copy.part == copy.destination.box
    if is_whole and isinstance(into, memoryview) and len(into) == into.nbytes == piece.nbytes <= read_bytes:
        return [_Range(piece, 0, piece.nbytes, into)]
    return _cut_ranges(copy, read_bytes)


def _cut_ranges(copy: PieceCopy, read_bytes: int) -> Iterator[_Range]:
    piece, part, wanted, into = copy.piece, copy.part, copy.destination.box, copy.destination.into
    itemsize = piece.nbytes // piece.box.volume
    if isinstance(into, memoryview):
        if not len(into) == into.nbytes == wanted.volume * itemsize:
            raise UsageError(f"{piece.name}{wanted} needs a flat buffer of {wanted.volume * itemsize} bytes")
        (first, stop), (at, until) = span_in(part, piece.box), span_in(part, wanted)
        if stop - first == until - at == part.volume:
            yield from _contiguous_ranges(piece, first * itemsize, into[at * itemsize : until * itemsize], read_bytes)
            return
        into = partial(_assign, np.frombuffer(into, _RAW_DTYPES[itemsize]).reshape(wanted.shape), wanted)
    for cut in split_by_span(part, piece.box, max(read_bytes, 4 * piece.block_bytes) // itemsize):
        first, stop = span_in(cut, piece.box)
        start, end = _round_out(piece, first * itemsize, stop * itemsize)
        skip = first * itemsize - start
        deliver = None if into is None else partial(_deliver_box, into, cut, piece.box, itemsize, skip)
        yield _Range(piece, start, end, deliver=deliver)


def _contiguous_ranges(piece: StoredPiece, first: int, memory: memoryview, read_bytes: int) -> Iterator[_Range]:
    block, stop = piece.block_bytes, first + len(memory)
    inner_stop = stop if stop == piece.nbytes else stop - stop % block
    at = first
    while at < stop:
        if at % block == 0 and at < inner_stop:
            until = min(at + max(read_bytes // block, 1) * block, inner_stop)
            yield _Range(piece, at, until, memory=memory[at - first : until - first])
        else:
            start, end = _round_out(piece, at, at + 1)
            until = min(end, stop)
            deliver = partial(_deliver_bytes, memory[at - first : until - first], at - start)
            yield _Range(piece, start, end, deliver=deliver)
        at = until


def _round_out(piece: StoredPiece, start: int, stop: int) -> tuple[int, int]:
    return start - start % piece.block_bytes, min(stop + -stop % piece.block_bytes, piece.nbytes)


def _deliver_bytes(memory: memoryview, skip: int, data: memoryview) -> None:
    memory[:] = data[skip : skip + len(memory)]


def _deliver_box(sink: Sink, part: Box, source: Box, itemsize: int, skip: int, data: memoryview) -> None:
    strides = [stride * itemsize for stride in strides_of(source.shape)]
    sink(part, np.ndarray(part.shape, _RAW_DTYPES[itemsize], data, skip, strides))


def _assign(target: NDArray[Any], wanted: Box, part: Box, elements: NDArray[Any]) -> None:
    target[part.slices(wanted.offset)] = elements


def _batches(ranges: Sequence[_Range], read_bytes: int) -> list[list[_Range]]:
    batches: list[list[_Range]] = []
    first = end = 0
    for found in ranges:
        start, stop = found.piece.start + found.start, found.piece.start + found.stop
        if not batches or found.piece.path != batches[-1][0].piece.path or start != end or stop - first > read_bytes:
            batches.append([])
            first = start
        batches[-1].append(found)
        end = stop
    return batches


def _streams(batches: Sequence[list[_Range]], longest: int, threads: int) -> Iterator[Sequence[list[_Range]]]:
    """Group batches into streams, which get shorter towards the end so that the threads finish together."""
    at = 0
    while at < len(batches):
        length = max(min((len(batches) - at) // (2 * threads), longest), 1)
        yield batches[at : at + length]
        at += length


class _Scratch(threading.local):
    """One buffer per thread, reused so that it stays in cache."""

    def __init__(self, allocate: Callable[[int], memoryview]) -> None:
        self._allocate, self.memory = allocate, memoryview(b"")

    def buffers_for(self, batch: Sequence[_Range]) -> list[memoryview]:
        needed = sum(found.stop - found.start + _SCRATCH_ALIGNMENT for found in batch if found.memory is None)
        if needed > len(self.memory):
            self.memory = self._allocate(needed)
        buffers, at = [], 0
        for found in batch:
            if found.memory is not None:
                buffers.append(found.memory)
                continue
            size = found.stop - found.start
            buffers.append(self.memory[at : at + size])
            at += size + -size % _SCRATCH_ALIGNMENT
        return buffers


def _read_stream(storage: Readable, batches: Sequence[list[_Range]], scratch: _Scratch) -> None:
    with storage.streaming():
        for batch in batches:
            _read_intact(storage, batch, scratch)


def _read_intact(storage: Readable, batch: Sequence[_Range], scratch: _Scratch) -> None:
    try:
        storage.first_intact(partial(_read, storage, batch, scratch))
    except CorruptError:
        if len(batch) == 1:
            raise
        # No single replica is intact for the whole batch, but each range may still have an intact one.
        for found in batch:
            _read_intact(storage, [found], scratch)


def _read(storage: Readable, batch: Sequence[_Range], scratch: _Scratch) -> None:
    buffers = scratch.buffers_for(batch)
    storage.read_into(batch[0].piece.path, batch[0].piece.start + batch[0].start, buffers)
    raise_if_abandoned()
    for found, data in zip(batch, buffers, strict=True):
        piece = found.piece
        actual, first = block_checksums(data, piece.block_bytes), found.start // piece.block_bytes
        if actual != piece.checksums[first : first + len(actual)]:
            raise CorruptError(f"{storage.describe(piece.path)} is damaged: {piece.name} does not match its checksum")
        if found.deliver:
            found.deliver(data)
