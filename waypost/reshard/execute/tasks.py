"""Cutting an output into tasks of bounded memory, which any process may run in any order that `depends_on` allows."""

import mmap
import struct
import threading
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from zlib_ng.zlib_ng import crc32, crc32_combine

from waypost.reshard.files.file_tensors import FileTensor, file_leaves
from waypost.reshard.files.filling import batches, fill_all
from waypost.reshard.files.output import Band, CrcSegment, Digests, Output, OutputFile, Segment, TensorSegment
from waypost.reshard.model.tensors import Array, Tensor
from waypost.universal_format.checksums import block_checksums
from waypost.universal_format.storage.base import PartStorage, part_bytes

# The memory that one task may need: a part or a band, a copy of it, and the tensor slabs that fill it.
TASK_BYTES = 48 << 20
BATCH_BYTES = 64 << 20
_CRC_PIECE = struct.Struct("<3I")


class TaskResult(Struct, omit_defaults=True):
    """A task's result, which the journal keeps."""

    # The whole files that the task wrote, with their sizes.
    files: dict[str, int] = {}
    # What the store returned for an uploaded part.
    receipt: Any = None
    # For each segment with a CRC, as `_CRC_PIECE`: its number, and the CRC-32 and size of what this part holds of it.
    crcs: bytes = b""
    # The block checksums of a part, and the digest of a band, for the closing files.
    blocks: bytes = b""
    digest: str = ""


class TaskContext(NamedTuple):
    """Where tasks write."""

    storage: PartStorage
    # The upload token of each file that is written in parts.
    tokens: Mapping[str, str]


class Task(ABC):
    __slots__ = ()
    # The numbers of the tasks whose results this one needs.
    depends_on: Sequence[int] = ()
    # Tasks run wave after wave, and depend only on tasks of earlier waves.
    wave = 0

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def run(self, context: TaskContext, earlier: Sequence[TaskResult]) -> TaskResult: ...


class _ThreadBuffer(threading.local):
    """Each thread's reusable buffer, page-aligned for direct I/O."""

    memory = memoryview(b"")

    def of(self, nbytes: int) -> memoryview:
        if nbytes > len(self.memory):
            mapping = mmap.mmap(-1, max(nbytes, part_bytes(0)), mmap.MAP_PRIVATE)
            with suppress(OSError, AttributeError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self.memory = memoryview(mapping)
        return self.memory[:nbytes]


_buffer = _ThreadBuffer()


class PartTask(Task):
    """Writes one byte range of a file, or all of a small file."""

    # A terabyte has some hundred thousand parts, so each keeps only what it cannot work out.
    __slots__ = ("_step", "depends_on", "file", "is_whole", "number", "wave")

    def __init__(self, file: OutputFile, number: int, step: int, defer_completion: bool) -> None:
        self.file, self.number, self._step, self.depends_on, self.wave = file, number, step, (), 0
        self.is_whole = file.nbytes <= step and not defer_completion

    @property
    def start(self) -> int:
        return self.number * self._step

    @property
    def nbytes(self) -> int:
        return min(self._step, self.file.nbytes - self.start)

    @property
    def segments(self) -> range:
        starts = self.file.starts
        return range(bisect_right(starts, self.start) - 1, bisect_left(starts, self.start + self.nbytes))

    def run(self, context: TaskContext, earlier: Sequence[TaskResult]) -> TaskResult:
        memory, numbers = _buffer.of(self.nbytes), self.segments
        segments = dict(zip(numbers, self.file.segments[numbers.start : numbers.stop], strict=True))
        fill_all(self._tensors_in(memory, segments))
        done = self._finish(memory, segments, earlier)
        if self.is_whole:
            context.storage.write(self.file.path, memory)
            done.files = {self.file.path: self.nbytes}
        else:
            token = context.tokens[self.file.path]
            done.receipt = context.storage.write_part(self.file.path, token, self.number, self.start, memory)
        return done

    def _places(self, memory: memoryview, numbers: Iterable[int]) -> Iterator[tuple[int, int, memoryview]]:
        """Each segment's number, the first of its bytes that this part holds, and their place in `memory`."""
        starts, start = self.file.starts, self.start
        for at in numbers:
            skip = start - starts[at]
            yield at, skip if skip > 0 else 0, memory[0 if skip > 0 else -skip : starts[at + 1] - start]

    def _tensors_in(self, memory: memoryview, segments: dict[int, Segment]) -> Iterator[tuple[Tensor, Array]]:
        """Copy the plain bytes, and yield each tensor, or the parts of it that fall in this range, with its place."""
        for at, first, into in self._places(memory, segments):
            if isinstance(segment := segments[at], bytes):
                into[:] = segment if len(into) == len(segment) else memoryview(segment)[first : first + len(into)]
            elif isinstance(segment, TensorSegment) and len(into):
                yield from _in_memory(segment.tensor, first, into)

    def _finish(self, memory: memoryview, segments: dict[int, Segment], earlier: Sequence[TaskResult]) -> TaskResult:
        """Compute the checksums of the tensors in `memory`, and fill in the segments that are made from them."""
        crcs, blocks = [], []
        pending = [piece for done in earlier for piece in _CRC_PIECE.iter_unpack(done.crcs)]
        for at, first, into in self._places(memory, (at for at, one in segments.items() if _has_checksums(one))):
            if isinstance(segment := segments[at], CrcSegment):
                into[:] = segment.make(_whole_crcs(self.file, at, pending))[first : first + len(into)]
                pending = []
            elif isinstance(segment, TensorSegment) and len(into):
                if segment.crc:
                    pending.append(piece := (at, crc32(into), len(into)))
                    crcs.append(_CRC_PIECE.pack(*piece))
                if segment.block_bytes:
                    blocks.append(_block_checksums_from(segment, first, into))
        return TaskResult(crcs=b"".join(crcs), blocks=b"".join(blocks))


class _BandTask(Task):
    """Reads one band of a tensor, and writes the chunk files that it encodes to."""

    def __init__(self, band: Band) -> None:
        self.band = band

    @property
    def nbytes(self) -> int:
        return self.band.box.volume * self.band.tensor.itemsize

    def run(self, context: TaskContext, earlier: Sequence[TaskResult]) -> TaskResult:
        _, tensor, box, encode = self.band
        elements = np.frombuffer(_buffer.of(self.nbytes), tensor.raw).reshape(box.shape)
        fill_all([(tensor.part(box), elements)])
        files, digest = encode(elements)
        for path, data in files:
            context.storage.write(path, data)
        return TaskResult({path: len(data) for path, data in files}, digest=digest)


class _VerifyTask(Task):
    """Checks source tensors against their files' checksums, after all else is written."""

    nbytes = 0

    def __init__(self, sources: list[FileTensor], wave: int) -> None:
        self._sources, self.wave = sources, wave

    def run(self, context: TaskContext, earlier: Sequence[TaskResult]) -> TaskResult:
        for source in self._sources:
            source.verify()
        return TaskResult()


def tasks_of(output: Output) -> list[Task]:
    tasks: list[Task] = []
    for file in output.files:
        # A single-file target on an object store appears when its upload completes, so that waits for verification.
        _add_parts(tasks, file, defer_completion=output.single_file)
    tasks += map(_BandTask, output.bands)
    held = (file.segments for file in output.files if file.cut_from is None)
    tensors = [one.tensor for segments in held for one in segments if isinstance(one, TensorSegment)]
    tensors += chain.from_iterable({id(file.cut_from): file.cut_from or () for file in output.files}.values())
    sources = file_leaves([*tensors, *(band.tensor for band in output.bands)])
    last_wave = 1 + max((task.wave for task in tasks), default=0)
    return [*tasks, *(_VerifyTask(batch, last_wave) for batch in batches(sources, attrgetter("nbytes"), BATCH_BYTES))]


def digests_of(tasks: Sequence[Task], results: Iterable[TaskResult]) -> Digests:
    blocks: dict[str, list[bytes]] = {}
    bands: dict[str, list[str]] = {}
    for task, done in zip(tasks, results, strict=True):
        if isinstance(task, PartTask):
            blocks.setdefault(task.file.path, []).append(done.blocks)
        elif isinstance(task, _BandTask):
            bands.setdefault(task.band.key, []).append(done.digest)
    return Digests({path: b"".join(parts) for path, parts in blocks.items()}, bands)


def _add_parts(tasks: list[Task], file: OutputFile, defer_completion: bool) -> None:
    base, step = len(tasks), part_bytes(file.nbytes)
    # A file of one part waits for no other.
    crcs = [at for at, one in enumerate(file.segments) if isinstance(one, CrcSegment)] if file.nbytes > step else []
    for number in range(max(-(-file.nbytes // step), 1)):
        part = PartTask(file, number, step, defer_completion)
        if (found := bisect_left(crcs, part.segments.start)) < len(crcs) and (crc_at := crcs[found]) in part.segments:
            needed = _checksummed_before(file, crc_at)
            part.depends_on = range(base + file.starts[needed[0]] // step, base + number) if needed else ()
            part.wave = 1 + max((tasks[other].wave for other in part.depends_on), default=-1)
        tasks.append(part)


def _checksummed_before(file: OutputFile, crc_at: int) -> list[int]:
    """The numbers of the segments whose CRCs the segment number `crc_at` is made from."""
    found, segments = [], file.segments if isinstance(file.segments, list) else file.segments[:crc_at]
    for at in range(crc_at - 1, -1, -1):
        if isinstance(segment := segments[at], CrcSegment):
            break
        if isinstance(segment, TensorSegment) and segment.crc:
            found.append(at)
    return found[::-1]


def _whole_crcs(file: OutputFile, crc_at: int, pieces: Iterable[tuple[int, int, int]]) -> list[int]:
    """The CRCs that the segment number `crc_at` needs, combined from those of the parts."""
    crcs = dict.fromkeys(_checksummed_before(file, crc_at), 0)
    for at, crc, nbytes in pieces:
        if at in crcs:
            crcs[at] = crc32_combine(crcs[at], crc, nbytes) if crcs[at] else crc
    return list(crcs.values())


def _has_checksums(segment: Segment) -> bool:
    return bool(segment.crc or segment.block_bytes) if type(segment) is TensorSegment else type(segment) is CrcSegment


def _in_memory(tensor: Tensor, first: int, into: memoryview) -> Iterator[tuple[Tensor, Array]]:
    """The parts of a tensor that hold its bytes from `first` on, each with its place in `into`."""
    if len(into) == tensor.nbytes:
        yield tensor, np.ndarray(tensor.shape, tensor.raw, into)
        return
    at = 0
    for part in tensor.run(first // tensor.itemsize, (first + len(into)) // tensor.itemsize):
        yield part, np.ndarray(part.shape, part.raw, into, at)
        at += part.nbytes


def _block_checksums_from(data: TensorSegment, first: int, held: memoryview) -> bytes:
    """The checksums of the blocks that begin in `held`. The last may end in the next part, and is read to its end."""
    size, stop = data.block_bytes, first + len(held)
    begin = min(first + -first % size, stop)
    ragged = stop if stop == data.tensor.nbytes else max(stop - stop % size, begin)
    checksums = block_checksums(held[begin - first : ragged - first], size)
    if ragged < stop:
        last = memoryview(bytearray(min(size, data.tensor.nbytes - ragged)))
        last[: stop - ragged] = held[ragged - first :]
        fill_all(_in_memory(data.tensor, stop, last[stop - ragged :]))
        checksums += block_checksums(last, size)
    return checksums.tobytes()
