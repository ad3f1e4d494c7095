"""Filling many lazy tensors, a batch at a time, with the small reads of each batch made together beforehand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from waypost.reshard.files.file_tensors import FileTensor
from waypost.reshard.model.tensors import Array, Part, Tensor, view_of

# The most that one thread holds of what it has read ahead.
AHEAD_BYTES = 8 << 20
# About what the objects for one small read take, which bounds a batch of scalars too.
_BYTES_PER_READ = 2 << 10
# A tensor that needs too much is cut in halves, but not below this size: each half may need as much as the whole.
_MIN_CUT_BYTES = 1 << 20
_Item = TypeVar("_Item")


def fill_all(wanted: Iterable[tuple[Tensor, Array]]) -> None:
    """Write each tensor's elements into its array, which is as `Tensor.fill` takes it."""
    batch = _Batch()
    for tensor, out in wanted:
        if out.size:
            batch.add(tensor, out)
    batch.fill()


def read_all(tensors: Sequence[Tensor]) -> list[Array]:
    """`Tensor.read` of each."""
    arrays = [np.empty(tensor.shape, tensor.raw) for tensor in tensors]
    fill_all(zip(tensors, arrays, strict=True))
    return arrays


def batches(
    items: Iterable[_Item], bytes_of: Callable[[_Item], int], enough_bytes: int, max_items: int = 0
) -> Iterator[list[_Item]]:
    """Group the items in order. A batch ends once it has `enough_bytes`, or `max_items` if that is given."""
    batch, nbytes = [], 0
    for item in items:
        batch.append(item)
        if (nbytes := nbytes + bytes_of(item)) >= enough_bytes or len(batch) == max_items:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


class _Batch:
    def __init__(self) -> None:
        self._fills: list[tuple[Tensor, Array]] = []
        self._reads: dict[type[FileTensor], list[Any]] = {}
        self._nbytes = 0
        # Inputs that several tensors share are walked, and read, once.
        self._seen: set[Tensor] = set()

    def add(self, tensor: Tensor, out: Array) -> None:
        reads, nbytes = _small_reads(tensor, self._seen)
        if self._nbytes + nbytes > AHEAD_BYTES:
            self.fill()
            reads, nbytes = _small_reads(tensor, self._seen)
        if nbytes > AHEAD_BYTES and tensor.nbytes > _MIN_CUT_BYTES:
            self._seen.clear()
            axis, size = next((axis, size) for axis, size in enumerate(tensor.shape) if size > 1)
            for half in (tensor.whole.cut(axis, 0, size // 2), tensor.whole.cut(axis, size // 2, size)):
                self.add(tensor.part(half), view_of(out, half))
            return
        self._fills.append((tensor, out))
        self._nbytes += _BYTES_PER_READ
        if nbytes <= AHEAD_BYTES:
            self._nbytes += nbytes
            for kind, read in reads:
                self._reads.setdefault(kind, []).append(read)

    def fill(self) -> None:
        with ExitStack() as stack:
            for kind, reads in self._reads.items():
                stack.enter_context(kind.read_ahead(reads))
            for tensor, out in self._fills:
                tensor.fill(tensor.whole, out)
        self._fills, self._reads, self._nbytes, self._seen = [], {}, 0, set()


def _small_reads(tensor: Tensor, seen: set[Tensor]) -> tuple[list[tuple[type[FileTensor], Any]], int]:
    """What to read ahead for a tensor, and how many bytes that takes. The search ends once they are too many."""
    left, reads, nbytes = [tensor], [], 0
    while left and nbytes <= AHEAD_BYTES:
        if (node := left.pop()) in seen:
            continue
        seen.add(node)
        leaf, box = (node.inputs[0], node.box) if type(node) is Part else (node, node.whole)
        if leaf.inputs:
            # Of a large tensor that could not pass the box on, most inputs may not be needed.
            left += node.inputs if leaf is node or leaf.nbytes <= _MIN_CUT_BYTES else ()
        elif isinstance(leaf, FileTensor) and 0 not in box.shape and (found := leaf.to_read_ahead(box)):
            reads.append((type(leaf), found[1]))
            nbytes += max(found[0], _BYTES_PER_READ)
    return reads, nbytes
