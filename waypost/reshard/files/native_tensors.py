"""Lazy tensors that are read from a checkpoint in one of waypost's own forms."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from waypost.reshard.files.file_tensors import FileTensor
from waypost.reshard.files.read_ahead import small_bytes, small_read_threads
from waypost.reshard.model.tensors import Array, view_of
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.reader import RankView, StoredReader
from waypost.universal_format.transfer import ReadTarget


class _Ahead(threading.local):
    def __init__(self) -> None:
        # For each tensor that this thread has read ahead: the box, and its elements.
        self.boxes: dict[NativeTensor, tuple[Box, Array]] = {}


_ahead = _Ahead()


class NativeTensor(FileTensor):
    """A lazy tensor for one entry of an open waypost checkpoint. Each block is verified as it is read."""

    __slots__ = ("_name", "_reader", "_view")

    def __init__(self, reader: StoredReader, view: RankView, name: str) -> None:
        entry = view.entries[name]
        assert isinstance(entry, TensorEntry)
        super().__init__(entry.dtype, entry.shape)
        self._reader, self._view, self._name, self.where = reader, view, name, reader.url

    def fill(self, box: Box, out: Array) -> None:
        def deliver(part: Box, elements: Array) -> None:
            view_of(out, part, box.offset)[...] = elements

        if (held := _ahead.boxes.get(self)) and (box == held[0] or _around([box, held[0]]) == held[0]):
            out[...] = held[1] if box == held[0] else view_of(held[1], box, held[0].offset)
            return
        memory = out.data.cast("B") if out.flags.c_contiguous else None
        self._reader.prepare(self._view, [(self._name, ReadTarget(box, memory or deliver))])(1)

    def to_read_ahead(self, box: Box) -> tuple[int, tuple["NativeTensor", Box]] | None:
        nbytes = box.volume * self.itemsize
        return (nbytes, (self, box)) if nbytes <= small_bytes(self._reader.storage) else None

    @staticmethod
    @contextmanager
    def read_ahead(wanted: list[tuple["NativeTensor", Box]]) -> Iterator[None]:
        by_tensor: dict[NativeTensor, list[Box]] = {}
        for tensor, box in wanted:
            by_tensor.setdefault(tensor, []).append(box)
        held: dict[NativeTensor, tuple[Box, Array]] = {}
        plans: dict[int, tuple[NativeTensor, list[tuple[str, ReadTarget]]]] = {}
        for tensor, boxes in by_tensor.items():
            # The experts of one stack are read as one box, since several of them share a checksum's block.
            if (box := _around(boxes)).volume <= 2 * sum(one.volume for one in boxes):
                held[tensor] = box, np.empty(box.shape, tensor.raw)
                target = ReadTarget(box, held[tensor][1].data.cast("B"))
                plans.setdefault(id(tensor._view), (tensor, []))[1].append((tensor._name, target))
        for first, targets in plans.values():
            first._reader.prepare(first._view, targets)(small_read_threads(first._reader.storage))
        outer, _ahead.boxes = _ahead.boxes, held
        try:
            yield
        finally:
            _ahead.boxes = outer


def _around(boxes: list[Box]) -> Box:
    """The smallest box that holds them all."""
    if len(boxes) == 1:
        return boxes[0]
    offset = tuple(map(min, *(box.offset for box in boxes)))
    end = map(max, *(box.end for box in boxes))
    return Box(offset, tuple(stop - start for start, stop in zip(offset, end, strict=True)))
