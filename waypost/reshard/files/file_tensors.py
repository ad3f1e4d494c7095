"""Lazy tensors that are read from files, each as a strided view of a range of bytes."""

import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from itertools import chain, islice
from operator import mul
from typing import Any, TypeVar

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from waypost.errors import CorruptError
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.read_ahead import Span, spans_read_ahead
from waypost.reshard.model.tensors import SLAB_BYTES, Array, Tensor, view_of
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.boxes import Box, Shape, strides_of
from waypost.universal_format.manifest import DTYPES, MAX_AXES
from waypost.universal_format.storage import LocalStorage

# The CRC of a smaller read is not kept, so `verify` reads those bytes again.
_MIN_KEPT_CRC_BYTES = 64 << 10
# Reading past fewer unwanted bytes than this costs less than another call.
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 4 << 10, 2 << 20
# Room for the header before a range whose start is not known yet. A longer one only costs another read.
_HEADER_BYTES = 256
# How many of a range's latest reads are searched for one that a new read continues.
_RECENT_READS = 32
_seen_lock = threading.Lock()
_Locate = Callable[[int, int], int]
_Value = TypeVar("_Value", bound=Hashable)


class FileRange:
    """A range of bytes in a file, with its CRC-32 if known.

    With `locate`, `start` is that of a header before the range, or 0 if that is not known either. When the range is
    first needed, `locate(start, nbytes)` reads where it begins.
    """

    # A job's ranks have half a million ranges, so each holds little of its own.
    __slots__ = ("_crc", "_locate", "_seen", "_start", "file", "folder", "nbytes", "source")

    def __init__(
        self, folder: Folder, file: str, start: int, nbytes: int, crc: int = 0, locate: _Locate | None = None
    ) -> None:
        self.folder, self.file, self.nbytes, self.source = folder, file, shared(nbytes), folder.file(file)
        if start < 0:
            folder.check_holds(file, start, nbytes)
        # Inverted until it has been located and checked. As one attribute, it is never seen half updated by a thread.
        self._start, self._locate = ~start, locate
        # The expected CRC; 0 if there is none, or once it has been verified.
        self._crc = crc if folder.checks_crc else 0
        # The size and CRC of each large read so far, by its start.
        self._seen: dict[int, tuple[int, int]] | None = None

    @property
    def start(self) -> int:
        if (start := self._start) < 0:
            start = self._locate(~start, self.nbytes) if self._locate else ~start
            self.folder.check_holds(self.file, start, self.nbytes)
            self._start = start
        return start

    def span(self, at: int, nbytes: int) -> Span:
        """What to read ahead for these bytes. That is all of a small range whose header or CRC is still to be read."""
        if self.nbytes <= self.source.small_bytes:
            if self._locate and (header := ~self._start) > 0:
                return self.source, header, min(header + _HEADER_BYTES + self.nbytes, self.folder.size(self.file))
            if self._crc:
                at, nbytes = 0, self.nbytes
        return self.source, (start := self.start + at), start + nbytes

    def read_into(self, at: int, buffer: memoryview) -> None:
        start = self.start
        self.source.read_into(start + at, buffer)
        if not self._crc:
            return
        if (whole := buffer if len(buffer) == self.nbytes else self.source.in_memory(start, self.nbytes)) is not None:
            self._compare(crc32(whole))
        elif len(buffer) >= max(_MIN_KEPT_CRC_BYTES, (self._seen or {}).get(at, (0, 0))[0]):
            self._keep_crc(at, len(buffer), crc32(buffer))

    def _keep_crc(self, at: int, nbytes: int, crc: int) -> None:
        """Join a read's CRC with its neighbours', so that memory does not grow with the bytes that were read."""
        with _seen_lock:
            seen = self._seen = self._seen or {}
            if after := seen.pop(at + nbytes, None):
                nbytes, crc = nbytes + after[0], crc32_combine(crc, after[1], after[0])
            for start, (size, before) in islice(reversed(seen.items()), _RECENT_READS):
                if start + size == at:
                    at, nbytes, crc = start, size + nbytes, crc32_combine(before, crc, nbytes)
                    break
            seen[at] = nbytes, crc
        if nbytes == self.nbytes:
            self._compare(crc)

    def read_rows(self, at: int, step: int, rows: Array) -> None:
        """Fill `rows` from ranges that start `step` apart. A local file is opened once, as that is most of the cost."""
        first, done, where = self.start + at, 0, self.source.where
        if isinstance(self.source.storage, LocalStorage) and self.source.in_memory(first, 1) is None:
            with suppress(OSError), blocking_call(f"reading {where}"), open(where, "rb", buffering=0) as file:
                number, (count, nbytes) = file.fileno(), rows.shape
                while done < count and os.preadv(number, [rows[done]], first + done * step) == nbytes:
                    done += 1
        for row in range(done, len(rows)):  # after a failure, the storage raises the proper error
            self.read_into(at + row * step, rows[row].data)

    def verify(self, *, if_mostly_read: bool = False) -> None:
        """Verify the CRC of the whole range, by combining those of earlier reads and reading what they left out."""
        seen = (self._seen or {}).copy()
        if not self._crc or (if_mostly_read and 2 * sum(nbytes for nbytes, _ in seen.values()) <= self.nbytes):
            return
        at = total = 0
        for start, (nbytes, crc) in [*sorted(seen.items()), (self.nbytes, (0, 0))]:
            if start < at:
                continue
            while at < start:
                gap = np.empty(min(start - at, SLAB_BYTES), np.uint8).data
                self.source.read_into(self.start + at, gap)
                at, total = at + len(gap), crc32(gap, total)
            at, total = at + nbytes, crc32_combine(total, crc, nbytes)
        self._compare(total)

    def _compare(self, found: int) -> None:
        if self._crc not in (0, found):
            raise CorruptError(
                f"{self.source.where} is damaged: the tensor at byte {self.start} does not match its "
                "CRC; copy the file again"
            )
        self._crc, self._seen = 0, None


class FileTensor(Tensor):
    """A leaf of the lazy graph that is read from the file at `where`."""

    __slots__ = ("where",)
    where: str

    def verify(self, *, if_mostly_read: bool = False) -> None:
        """Verify checksums that partial reads could not. `if_mostly_read` skips ranges that are at most half read."""

    def to_read_ahead(self, box: Box) -> tuple[int, Any] | None:
        """If a non-empty box is small enough to be read along with others: the bytes that takes, and what to read."""
        return None

    @staticmethod
    def read_ahead(wanted: list[Any]) -> AbstractContextManager[None]:
        """Read what `to_read_ahead` returned for several tensors of this class, and keep it for this thread."""
        return spans_read_ahead(wanted)


def file_leaves(tensors: Iterable[Tensor]) -> list[FileTensor]:
    """The tensors in files that `tensors` are computed from, each once."""
    seen: set[Tensor] = set()
    left, found = list(tensors)[::-1], []
    while left:
        if (tensor := left.pop()) not in seen:
            seen.add(tensor)
            if tensor.inputs:
                left += tensor.inputs[::-1]
            elif isinstance(tensor, FileTensor):
                found.append(tensor)
    return found


def files_of(tensors: Iterable[Tensor]) -> Iterator[Collection[str]]:
    """For each tensor, the URLs of the files that it is computed from."""
    known: dict[Tensor, Collection[str]] = {}

    def files(tensor: Tensor) -> Collection[str]:
        if not tensor.inputs:
            return (tensor.where,) if isinstance(tensor, FileTensor) else ()
        if tensor not in known:
            known[tensor] = tuple(dict.fromkeys(chain.from_iterable(map(files, tensor.inputs))))
        return known[tensor]

    return map(files, tensors)


@lru_cache(1024)
def _layout(shape: Shape, strides: Shape) -> tuple[int, bool]:
    """How many elements a view spans, and whether it is row-major. A checkpoint has few distinct shapes."""
    axes = list(zip(shape, strides, strides_of(shape), strict=True))
    span = 1 + sum((size - 1) * stride for size, stride, _ in axes)
    return span, all(size == 1 or stride == dense for size, stride, dense in axes)


_dense_strides = lru_cache(1024)(strides_of)


_first_equal: Callable[[Any], Any] = lru_cache(4096, typed=True)(lambda value: value)


def shared(value: _Value) -> _Value:
    """One object for equal shapes or sizes."""
    first: _Value = _first_equal(value)
    return first


class StridedTensor(FileTensor):
    """A strided view of a `FileRange`. `offset` and `strides` count elements, and are checked against the range."""

    __slots__ = ("_extent", "_offset", "_strides")

    def __init__(
        self, extent: FileRange, dtype: str, shape: Sequence[int], offset: int = 0, strides: Sequence[int] | None = None
    ) -> None:
        where = extent.source.where
        shape = checked_shape(shape, where)
        strides = _dense_strides(shape) if strides is None else checked_shape(strides, where, False)
        self._view(extent, dtype, shape, offset, strides)
        fits = dtype in DTYPES and type(offset) is int and offset >= 0 and len(strides) == len(shape)
        if not fits or (0 not in shape and (offset + _layout(shape, strides)[0]) * self.itemsize > extent.nbytes):
            raise CorruptError(f"{where} is malformed: a tensor {self} does not lie within its storage")

    def _view(self, extent: FileRange, dtype: str, shape: Shape, offset: int, strides: Shape) -> "StridedTensor":
        Tensor.__init__(self, dtype, shape)
        self.where, self._extent, self._offset, self._strides = extent.source.where, extent, offset, strides
        return self

    def _within(self, shape: Shape, offset: int, strides: Shape) -> Tensor:
        """Another view of some of this one's elements, which therefore needs no checks."""
        return StridedTensor.__new__(StridedTensor)._view(self._extent, self.dtype, shape, offset, strides)

    def to_read_ahead(self, box: Box) -> tuple[int, Span] | None:
        size = self.itemsize
        if (nbytes := _layout(box.shape, self._strides)[0] * size) > self._extent.source.small_bytes:
            return None
        span = self._extent.span(self._first(box) * size, nbytes)
        return span[2] - span[1], span

    def verify(self, *, if_mostly_read: bool = False) -> None:
        self._extent.verify(if_mostly_read=if_mostly_read)

    @property
    def order(self) -> Sequence[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self._strides[axis])

    def fill(self, box: Box, out: Array) -> None:
        size, (span, is_row_major) = out.itemsize, _layout(box.shape, self._strides)
        if is_row_major and out.flags.c_contiguous:
            self._extent.read_into(self._first(box) * size, out.data.cast("B"))
            return
        if span * size <= _LOCAL_GAP_BYTES:
            self._extent.read_into(self._first(box) * size, memoryview(data := bytearray(span * size)))
            out[...] = np.ndarray(box.shape, out.dtype, data, 0, [one * size for one in self._strides])
            return
        axis = max(range(len(box.shape)), key=lambda axis: self._strides[axis] * (box.shape[axis] > 1))
        stride, rows = self._strides[axis], box.shape[axis]
        row = span - (rows - 1) * stride
        most_unwanted = (_REMOTE_GAP_BYTES if "://" in self.where else _LOCAL_GAP_BYTES) // size
        apart = rows > 1 and stride - row > most_unwanted
        if apart and (row * size >= _MIN_KEPT_CRC_BYTES or row - box.volume // rows > most_unwanted):
            step = 1
        elif (rows * row if apart else span) * size > SLAB_BYTES:
            step = min(max(SLAB_BYTES // ((row if apart else stride) * size), 1), (rows + 1) // 2)
        else:
            strides = [one * size for one in self._strides]
            scratch: Array
            if apart:
                scratch, strides[axis] = np.empty((rows, row * size), np.uint8), row * size
                self._extent.read_rows(self._first(box) * size, stride * size, scratch)
            else:
                scratch = np.empty(span * size, np.uint8)
                self._extent.read_into(self._first(box) * size, scratch.data)
            out[...] = np.ndarray(box.shape, self.raw, scratch, 0, strides)
            return
        for start in range(box.offset[axis], box.end[axis], step):
            part = box.cut(axis, start, min(start + step, box.end[axis]))
            self.fill(part, view_of(out, part, box.offset))

    def unstack(self, axis: int = 0) -> list[Tensor]:
        if not self._size_of(axis) or not self.numel:
            return super().unstack(axis)
        shape, strides = ((*numbers[:axis], *numbers[axis + 1 :]) for numbers in (self.shape, self._strides))
        return [self._within(shape, self._offset + at * self._strides[axis], strides) for at in range(self.shape[axis])]

    def _part(self, box: Box) -> Tensor:
        return self._within(box.shape, self._first(box), self._strides)

    def _reshape(self, shape: Shape) -> Tensor:
        if _layout(self.shape, self._strides)[1]:
            return self._within(checked_shape(shape, self.where), self._offset, _dense_strides(shape))
        return super()._reshape(shape)

    def _first(self, box: Box) -> int:
        first: int = self._offset + sum(map(mul, box.offset, self._strides)) if any(box.offset) else self._offset
        return first


class DeferredTensor(FileTensor):
    """A tensor whose dtype and shape come from an index, so that its file is not parsed until it is read.

    `place` is the folder, the file, the start and the size of the bytes that `find` parses.
    """

    def __init__(
        self, dtype: str, shape: Sequence[int], place: tuple[Folder, str, int, int], find: Callable[[], object]
    ) -> None:
        self.where, self._place, self._find = place[0].describe(place[1]), place, find
        super().__init__(dtype, checked_shape(shape, self.where))
        self._parsed: FileTensor | None = None

    def _found(self) -> FileTensor:
        if self._parsed is None:
            found = self._find()
            if not isinstance(found, FileTensor) or (found.dtype, found.shape) != (self.dtype, self.shape):
                what = f"{found if isinstance(found, Tensor) else 'no tensor'} where {self} should be"
                raise CorruptError(f"{self.where} does not belong to this checkpoint: it has {what}")
            self._parsed = self._parsed or found  # another thread may have been faster
        return self._parsed

    def to_read_ahead(self, box: Box) -> tuple[int, Any] | None:
        folder, file, start, nbytes = self._place
        if nbytes <= (source := folder.file(file)).small_bytes and 0 <= start <= start + nbytes <= folder.size(file):
            return nbytes, (source, start, start + nbytes)
        return self._found().to_read_ahead(box) if box.volume * self.itemsize <= source.small_bytes else None

    def fill(self, box: Box, out: Array) -> None:
        self._found().fill(box, out)

    def verify(self, *, if_mostly_read: bool = False) -> None:
        if self._parsed or not if_mostly_read:
            self._found().verify(if_mostly_read=if_mostly_read)


def checked_shape(numbers: object, where: str, multiplied: bool = True) -> Shape:
    """Validate sizes, offsets or strides from a file. With `multiplied`, their product is bounded too."""
    if isinstance(numbers, list | tuple) and len(numbers) <= MAX_AXES:
        volume = 1
        for number in numbers:
            if type(number) is not int or not 0 <= number < 1 << 56:
                break
            volume *= number or 1
        else:
            if not multiplied or volume < 1 << 56:
                return shared(tuple(numbers))
    raise CorruptError(f"{where} is malformed: it has a shape, offset or stride that no tensor can have")
