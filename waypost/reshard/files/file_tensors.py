"""Lazy tensors that are read from files, each as a strided view of a range of bytes."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from waypost.errors import CorruptError
from waypost.reshard.files.folder import Folder
from waypost.reshard.model.tensors import SLAB_BYTES, Array, Tensor, view_of
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.boxes import Box, Shape, strides_of
from waypost.universal_format.manifest import DTYPES, MAX_AXES
from waypost.universal_format.storage import LocalStorage

# The CRC of a smaller read is not kept, so `verify` reads those bytes again.
_MIN_KEPT_CRC_BYTES = 64 << 10
# Reading past fewer unwanted bytes than this costs less than another call.
_LOCAL_GAP_BYTES, _REMOTE_GAP_BYTES = 4 << 10, 2 << 20


class FileRange:
    """A range of bytes in a file, with its CRC-32 if known. `start` may be a function, if finding it takes a read."""

    def __init__(self, folder: Folder, file: str, start: int | Callable[[], int], nbytes: int, crc: int = 0) -> None:
        self.folder, self.file, self.nbytes = folder, file, nbytes
        self._start, self._path = start, folder.path_of(file)
        # The expected CRC; 0 if there is none, or once it has been verified.
        self._crc = crc if folder.checks_crc else 0
        self._seen: dict[int, tuple[int, int]] = {}

    @cached_property
    def start(self) -> int:
        start = self._start() if callable(self._start) else self._start
        self.folder.check_holds(self.file, start, self.nbytes)
        return start

    def read_into(self, at: int, buffer: memoryview) -> None:
        self.folder.storage.read_into(self._path, self.start + at, [buffer])
        if self._crc and len(buffer) == self.nbytes:
            self._compare(crc32(buffer))
        elif self._crc and len(buffer) >= max(_MIN_KEPT_CRC_BYTES, self._seen.get(at, (0, 0))[0]):
            self._seen[at] = len(buffer), crc32(buffer)

    def read_rows(self, at: int, step: int, rows: Array) -> None:
        """Fill `rows` from ranges that start `step` apart. A local file is opened once, as that is most of the cost."""
        storage, first, done = self.folder.storage, self.start + at, 0
        if isinstance(storage, LocalStorage):
            where = storage.describe(self._path)
            with suppress(OSError), blocking_call(f"reading {where}"), open(where, "rb", buffering=0) as file:
                number, (count, nbytes) = file.fileno(), rows.shape
                while done < count and os.preadv(number, [rows[done]], first + done * step) == nbytes:
                    done += 1
        for row in range(done, len(rows)):  # after a failure, `storage` raises the proper error
            storage.read_into(self._path, first + row * step, [rows[row].data])

    def verify(self, *, if_mostly_read: bool = False) -> None:
        """Verify the CRC of the whole range, by combining those of earlier reads and reading what they left out."""
        seen = self._seen.copy()
        if not self._crc or (if_mostly_read and 2 * sum(nbytes for nbytes, _ in seen.values()) <= self.nbytes):
            return
        at = total = 0
        for start, (nbytes, crc) in [*sorted(seen.items()), (self.nbytes, (0, 0))]:
            if start < at:
                continue
            while at < start:
                gap = np.empty(min(start - at, SLAB_BYTES), np.uint8).data
                self.folder.storage.read_into(self._path, self.start + at, [gap])
                at, total = at + len(gap), crc32(gap, total)
            at, total = at + nbytes, crc32_combine(total, crc, nbytes)
        self._compare(total)

    def _compare(self, found: int) -> None:
        if self._crc not in (0, found):
            raise CorruptError(
                f"{self.folder.describe(self.file)} is damaged: the tensor at byte {self.start} does not match its "
                "CRC; copy the file again"
            )
        self._crc = 0
        self._seen.clear()


class FileTensor(Tensor):
    """A leaf of the lazy graph that is read from the file at `where`."""

    where: str

    def verify(self, *, if_mostly_read: bool = False) -> None:
        """Verify checksums that partial reads could not. `if_mostly_read` skips ranges that are at most half read."""


def file_leaves(tensors: Iterable[Tensor]) -> list[FileTensor]:
    """The tensors in files that `tensors` are computed from, each once."""
    seen: dict[int, Tensor] = {}
    left = list(tensors)[::-1]
    while left:
        if id(tensor := left.pop()) not in seen:
            seen[id(tensor)] = tensor
            left += tensor.inputs[::-1]
    return [tensor for tensor in seen.values() if isinstance(tensor, FileTensor)]


class StridedTensor(FileTensor):
    """A strided view of a `FileRange`. `offset` and `strides` count elements, and are checked against the range."""

    def __init__(
        self, extent: FileRange, dtype: str, shape: Sequence[int], offset: int = 0, strides: Sequence[int] | None = None
    ) -> None:
        self.where = extent.folder.describe(extent.file)
        super().__init__(dtype, checked_shape(shape, self.where))
        self._extent, self._offset = extent, offset
        self._strides = strides_of(self.shape) if strides is None else checked_shape(strides, self.where, False)
        fits = dtype in DTYPES and type(offset) is int and offset >= 0 and len(self._strides) == len(self.shape)
        if not fits or (self.numel and (offset + self._span(self.shape)) * self.itemsize > extent.nbytes):
            raise CorruptError(f"{self.where} is malformed: a tensor {self} does not lie within its storage")

    def verify(self, *, if_mostly_read: bool = False) -> None:
        self._extent.verify(if_mostly_read=if_mostly_read)

    @property
    def order(self) -> Sequence[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self._strides[axis])

    def fill(self, box: Box, out: Array) -> None:
        size, span = self.itemsize, self._span(box.shape)
        if out.flags.c_contiguous and self._is_row_major(box.shape):
            self._extent.read_into(self._first(box) * size, out.reshape(-1).view(np.uint8).data)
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

    def _part(self, box: Box) -> Tensor:
        return StridedTensor(self._extent, self.dtype, box.shape, self._first(box), self._strides)

    def _reshape(self, shape: Shape) -> Tensor:
        if self._is_row_major(self.shape):
            return StridedTensor(self._extent, self.dtype, shape, self._offset)
        return super()._reshape(shape)

    def _first(self, box: Box) -> int:
        return self._offset + sum(start * stride for start, stride in zip(box.offset, self._strides, strict=True))

    def _span(self, shape: Shape) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip(shape, self._strides, strict=True))

    def _is_row_major(self, shape: Shape) -> bool:
        axes = zip(shape, self._strides, strides_of(shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)


class DeferredTensor(FileTensor):
    """A tensor whose dtype and shape come from an index, so that its file is not parsed until it is read."""

    def __init__(self, dtype: str, shape: Sequence[int], where: str, find: Callable[[], object]) -> None:
        super().__init__(dtype, checked_shape(shape, where))
        self.where, self._find = where, find

    @cached_property
    def _found(self) -> FileTensor:
        found = self._find()
        if not isinstance(found, FileTensor) or (found.dtype, found.shape) != (self.dtype, self.shape):
            what = found if isinstance(found, Tensor) else "no tensor"
            raise CorruptError(f"{self.where} does not belong to this checkpoint: it has {what} where {self} should be")
        return found

    def fill(self, box: Box, out: Array) -> None:
        self._found.fill(box, out)

    def verify(self, *, if_mostly_read: bool = False) -> None:
        if not if_mostly_read or "_found" in vars(self):
            self._found.verify(if_mostly_read=if_mostly_read)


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
                return tuple(numbers)
    raise CorruptError(f"{where} is malformed: it has a shape, offset or stride that no tensor can have")
