"""Boxes: the rectangular parts of a tensor that ranks and files hold."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor: the elements from `offset` up to, but not including, `offset + shape`.

    Attributes:
        offset: The index of its first element in the whole tensor, on each axis.
        shape: Its size on each axis.

    Example:
        rows = waypost.Box(offset=(4, 0), shape=(4, 6))  # rows 4 to 7 of an 8 x 6 tensor
        shard = waypost.sharded(full[rows.slices()].clone(), (8, 6), boxes=[rows])
    """

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        """Cover a whole tensor.

        Args:
            shape: The tensor's.

        Returns:
            The box of all its elements.
        """
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def end(self) -> Shape:
        """`offset + shape`: the first index past the box, on each axis."""
        return tuple(start + size for start, size in zip(self.offset, self.shape, strict=True))

    def lies_in(self, shape: Sequence[int]) -> bool:
        """Check the box against a tensor.

        Args:
            shape: The tensor's.

        Returns:
            Whether the box fits inside it.
        """
        return len(self.offset) == len(self.shape) == len(shape) and all(
            start >= 0 and size >= 0 and start + size <= limit
            for start, size, limit in zip(self.offset, self.shape, shape, strict=True)
        )

    def slices(self, origin: Shape | None = None) -> tuple[slice, ...]:
        """Turn the box into an index.

        Args:
            origin: Where the array to be indexed begins in the whole tensor. By default, at its start.

        Returns:
            A slice for each axis.
        """
        origin = origin or (0,) * len(self.shape)
        return tuple(
            slice(start - base, start - base + size)
            for start, size, base in zip(self.offset, self.shape, origin, strict=True)
        )

    def cut(self, axis: int, start: int, stop: int) -> "Box":
        """Change the box's extent on one axis.

        Args:
            axis: The axis.
            start: The new first index.
            stop: The first index past the new box.

        Returns:
            The new box.
        """
        return Box(
            (*self.offset[:axis], start, *self.offset[axis + 1 :]),
            (*self.shape[:axis], stop - start, *self.shape[axis + 1 :]),
        )

    def __str__(self) -> str:
        return "[" + ", ".join(f"{start}:{stop}" for start, stop in zip(self.offset, self.end, strict=True)) + "]"


def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span_in(inner: Box, outer: Box) -> tuple[int, int]:
    """Where a non-empty `inner` begins and ends among the elements of a row-major `outer`."""
    if inner == outer:
        return 0, outer.volume
    first = last = 0
    for start, size, base, extent in zip(inner.offset, inner.shape, outer.offset, outer.shape, strict=True):
        first = first * extent + start - base
        last = last * extent + start - base + size - 1
    return first, last + 1


def boxes_of_run(shape: Shape, first: int, stop: int) -> Iterator[Box]:
    """The boxes, in order, that cover the elements from `first` to `stop` of a row-major array."""
    if not shape:
        yield Box((), ())
        return
    row = prod(shape[1:])
    while first < stop:
        index, skip = divmod(first, row)
        if not skip and (rows := (stop - first) // row):
            yield Box.whole(shape).cut(0, index, index + rows)
            first += rows * row
            continue
        count = min(row - skip, stop - first)
        for inner in boxes_of_run(shape[1:], skip, skip + count):
            yield Box((index, *inner.offset), (1, *inner.shape))
        first += count


def cover_fault(region: Box, boxes: Sequence[Box], axis: int = 0) -> str | None:
    """Describe the first gap or overlap that `boxes`, all inside `region`, leave; None if they tile it."""
    if region.volume == 0 or (len(boxes) == 1 and boxes[0].shape[axis:] == region.shape[axis:]):
        return None
    if not boxes:
        return f"a gap at {region}"
    if axis == len(region.shape):
        return f"an overlap at {region}"
    starting: dict[int, list[Box]] = {region.offset[axis]: [], region.end[axis]: []}
    for box in boxes:
        starting.setdefault(box.offset[axis], []).append(box)
        starting.setdefault(box.offset[axis] + box.shape[axis], [])
    crossing: list[Box] = []
    for start, stop in pairwise(sorted(starting)):
        crossing = [box for box in crossing + starting[start] if box.offset[axis] + box.shape[axis] > start]
        if fault := cover_fault(region.cut(axis, start, stop), crossing, axis + 1):
            return fault
    return None
