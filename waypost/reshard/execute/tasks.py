"""Cutting an output into tasks of bounded memory, which any process may run in any order that `depends_on` allows."""

import mmap
import threading
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from zlib_ng.zlib_ng import crc32, crc32_combine

from waypost.reshard.files.file_tensors import FileTensor, file_leaves
from waypost.reshard.files.output import Band, CrcSegment, Digests, Output, OutputFile, TensorSegment
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import block_checksums
from waypost.universal_format.storage.base import PartStorage, part_bytes

# The memory that one task may need: a part or a band, a copy of it, and the tensor slabs that fill it.
TASK_BYTES = 48 << 20
BATCH_BYTES = 64 << 20
_SMALL_SEGMENT_BYTES = 32 << 10
_Item = TypeVar("_Item")


class TaskResult(Struct, omit_defaults=True):
    """A task's result, which the journal keeps."""

    # The whole files that the task wrote, with their sizes.
    files: dict[str, int] = {}
    # What the store returned for an uploaded part.
    receipt: Any = None
    # A segment's number, and the CRC-32 and size of what this part holds of it.
    crcs: list[tuple[int, int, int]] = []
    # The block checksums of a part, and the digest of a band, for the closing files.
    blocks: bytes = b""
    digest: str = ""


class TaskContext(NamedTuple):
    """Where tasks write."""

    storage: PartStorage
    # The upload token of each file that is written in parts.
    tokens: Mapping[str, str]
    # Entered while a part that consists of small tensors is filled.
    small_reads: Callable[[], AbstractContextManager[None]] = nullcontext


class Task(ABC):
    nbytes: int
    # The numbers of the tasks whose results this one needs.
    depends_on: Sequence[int] = ()
    # Tasks run wave after wave, and depend only on tasks of earlier waves.
    wave = 0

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

    def __init__(self, file: OutputFile, number: int, step: int, defer_completion: bool) -> None:
        self.file, self.number = file, number
        self.start, self.stop = number * step, min((number + 1) * step, file.nbytes)
        self.nbytes, self.is_whole = self.stop - self.start, file.nbytes <= step and not defer_completion
        self.segments = range(bisect_right(file.starts, self.start) - 1, bisect_left(file.starts, self.stop))

    def run(self, context: TaskContext, earlier: Sequence[TaskResult]) -> TaskResult:
        memory, has_small_tensors = _buffer.of(self.nbytes), self.nbytes < len(self.segments) * _SMALL_SEGMENT_BYTES
        with context.small_reads() if has_small_tensors else nullcontext():
            done = self._fill(memory, earlier)
        if self.is_whole:
            context.storage.write(self.file.path, memory)
            done.files = {self.file.path: self.nbytes}
        else:
            token = context.tokens[self.file.path]
            done.receipt = context.storage.write_part(self.file.path, token, self.number, self.start, memory)
        return done

    def _fill(self, memory: memoryview, earlier: Sequence[TaskResult]) -> TaskResult:
        done = TaskResult()
        for at in self.segments:
            segment, base = self.file.segments[at], self.file.starts[at]
            first, stop = max(self.start - base, 0), min(self.stop, self.file.starts[at + 1]) - base
            into = memory[base + first - self.start : base + stop - self.start]
            if isinstance(segment, CrcSegment):
                into[:] = segment.make(_whole_crcs(self.file, at, [*earlier, done]))[first:stop]
            elif isinstance(segment, bytes):
                into[:] = memoryview(segment)[first:stop]
            elif len(into):
                _read_bytes(segment.tensor, first, into)
                if segment.crc:
                    done.crcs.append((at, crc32(into), len(into)))
                if segment.block_bytes:
                    done.blocks += _block_checksums_from(segment, first, into)
        return done


class _BandTask(Task):
    """Reads one band of a tensor, and writes the chunk files that it encodes to."""

    def __init__(self, band: Band) -> None:
        self.band, self.nbytes = band, band.box.volume * band.tensor.itemsize

    def run(self, context: TaskContext, earlier: Sequence[TaskResult]) -> TaskResult:
        _, tensor, box, encode = self.band
        elements = np.frombuffer(_buffer.of(self.nbytes), tensor.raw).reshape(box.shape)
        tensor.fill(box, elements)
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
    tensors = [one.tensor for file in output.files for one in file.segments if isinstance(one, TensorSegment)]
    sources = file_leaves([*tensors, *(band.tensor for band in output.bands)])
    last_wave = 1 + max((task.wave for task in tasks), default=0)
    return [*tasks, *(_VerifyTask(batch, last_wave) for batch in batches(sources, lambda source: source.nbytes))]


def digests_of(tasks: Sequence[Task], done: Mapping[int, TaskResult]) -> Digests:
    blocks: dict[str, list[bytes]] = {}
    bands: dict[str, list[str]] = {}
    for number, task in enumerate(tasks):
        if isinstance(task, PartTask):
            blocks.setdefault(task.file.path, []).append(done[number].blocks)
        elif isinstance(task, _BandTask):
            bands.setdefault(task.band.key, []).append(done[number].digest)
    return Digests({path: b"".join(parts) for path, parts in blocks.items()}, bands)


def _add_parts(tasks: list[Task], file: OutputFile, defer_completion: bool) -> None:
    base, step = len(tasks), part_bytes(file.nbytes)
    for number in range(max(-(-file.nbytes // step), 1)):
        part = PartTask(file, number, step, defer_completion)
        if (
            crc_at := next((at for at in part.segments if isinstance(file.segments[at], CrcSegment)), None)
        ) is not None:
            needed = _checksummed_before(file, crc_at)
            part.depends_on = range(base + file.starts[needed[0]] // step, base + number) if needed else ()
            part.wave = 1 + max((tasks[other].wave for other in part.depends_on), default=-1)
        tasks.append(part)


def _checksummed_before(file: OutputFile, crc_at: int) -> list[int]:
    """The numbers of the segments whose CRCs the segment number `crc_at` is made from."""
    found = []
    for at in range(crc_at - 1, -1, -1):
        if isinstance(segment := file.segments[at], CrcSegment):
            break
        if isinstance(segment, TensorSegment) and segment.crc:
            found.append(at)
    return found[::-1]


def _whole_crcs(file: OutputFile, crc_at: int, parts: Sequence[TaskResult]) -> list[int]:
    """The CRCs that the segment number `crc_at` needs, combined from those of the parts."""
    crcs = dict.fromkeys(_checksummed_before(file, crc_at), 0)
    for at, crc, nbytes in (piece for done in parts for piece in done.crcs):
        if at in crcs:
            crcs[at] = crc32_combine(crcs[at], crc, nbytes)
    return list(crcs.values())


def _read_bytes(tensor: Tensor, first: int, into: memoryview) -> None:
    elements = np.frombuffer(into, tensor.raw)
    if len(into) == tensor.nbytes:
        tensor.fill(tensor.whole, elements.reshape(tensor.shape))
    else:
        tensor.flatten().fill(Box((first // tensor.itemsize,), elements.shape), elements)


def _block_checksums_from(data: TensorSegment, first: int, held: memoryview) -> bytes:
    """The checksums of the blocks that begin in `held`. The last may end in the next part, and is read to its end."""
    size, stop = data.block_bytes, first + len(held)
    begin = min(first + -first % size, stop)
    ragged = stop if stop == data.tensor.nbytes else max(stop - stop % size, begin)
    checksums = block_checksums(held[begin - first : ragged - first], size)
    if ragged < stop:
        last = memoryview(bytearray(min(size, data.tensor.nbytes - ragged)))
        last[: stop - ragged] = held[ragged - first :]
        _read_bytes(data.tensor, stop, last[stop - ragged :])
        checksums += block_checksums(last, size)
    return checksums.tobytes()


def batches(items: Iterable[_Item], bytes_of: Callable[[_Item], int], max_items: int = 0) -> Iterator[list[_Item]]:
    """Group the items in order. A batch ends once it has `BATCH_BYTES`, or `max_items` if that is given."""
    batch, nbytes = [], 0
    for item in items:
        batch.append(item)
        if (nbytes := nbytes + bytes_of(item)) >= BATCH_BYTES or len(batch) == max_items:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch
