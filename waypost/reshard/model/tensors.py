"""Lazy tensors. Each can fill any box of itself from boxes of its inputs, and in the end from files.

Creating one reads nothing, so a whole conversion is planned and checked before a byte moves. Elements travel as raw
integers of their size, and only `arithmetic` looks at their values.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from math import prod
from operator import add, itemgetter, sub
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waypost.errors import MismatchError
from waypost.universal_format.boxes import Box, Shape, boxes_of_run, cover_fault, span_in, strides_of
from waypost.universal_format.manifest import DTYPES
from waypost.universal_format.planner import Tiling, find_overlaps, split_by_span

Array = NDArray[Any]

# Large boxes are processed in slabs. This is about the temporary memory of one `fill`, with those of its inputs.
SLAB_BYTES = 4 << 20
# A contiguous run of this many wanted bytes is worth a read of its own.
_RUN_BYTES = 64 << 10
_RAW = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}


class Tensor(ABC):
    """A node of the lazy graph: a dtype, a shape, and the tensors that it is computed from."""

    # The kinds of which there is one for each expert have slots, to save memory.
    __slots__ = ("_nested_slabs", "dtype", "inputs", "shape")
    # Whether `fill` keeps a temporary slab while the inputs fill theirs. Nested slabs share SLAB_BYTES.
    holds_slab = False

    def __init__(self, dtype: str, shape: Sequence[int], inputs: Iterable["Tensor"] = ()) -> None:
        self.dtype, self.shape, self.inputs = dtype, tuple(shape), tuple(inputs)
        below = max([inner._nested_slabs for inner in self.inputs]) if self.inputs else 0
        self._nested_slabs: int = self.holds_slab + below

    @abstractmethod
    def fill(self, box: Box, out: Array) -> None:
        """Write the elements of a non-empty box into `out`, which has the box's shape, dtype `raw` and any strides."""

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def raw(self) -> Any:
        return _RAW[DTYPES[self.dtype].itemsize]

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def whole(self) -> Box:
        return _whole(self.shape)

    @property
    def order(self) -> Sequence[int]:
        """The axes from the slowest to the fastest, as the elements lie in their file."""
        is_alike = self.inputs and len(self.inputs[0].shape) == len(self.shape)
        return self.inputs[0].order if is_alike else range(len(self.shape))

    @property
    def slab_bytes(self) -> int:
        return SLAB_BYTES // max(self._nested_slabs, 1)

    def slabs(self, box: Box, itemsize: int) -> Iterator[Box]:
        """Cut a box into slabs that follow the file's order, so that each is cheap to read."""
        order = list(self.order)
        back = [order.index(axis) for axis in range(len(order))]
        return (_permuted(slab, back) for slab in slabs(_permuted(box, order), itemsize, self.slab_bytes))

    def read(self, box: Box | None = None) -> Array:
        box = self.whole if box is None or box == self.whole else self._checked(box)
        out = np.empty(box.shape, self.raw)
        if out.size:
            self.fill(box, out)
        return out

    def part(self, box: Box) -> "Tensor":
        if self._checked(box).shape == self.shape:
            return self
        return self._part(box) if box.volume else Zeros(self.dtype, box.shape)

    def narrow(self, axis: int, start: int, stop: int) -> "Tensor":
        if (size := self._size_of(axis)) == stop and start == 0:
            return self
        box = _cut(self.whole, axis, start, stop)
        return self._part(box) if 0 <= start < stop <= size and 0 not in self.shape else self.part(box)

    def split(self, axis: int, sizes: Sequence[int]) -> list["Tensor"]:
        if sum(sizes) != self._size_of(axis):
            raise MismatchError(f"sizes {list(sizes)} do not add up to axis {axis} of {list(self.shape)}")
        return [self.narrow(axis, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def run(self, first: int, stop: int) -> list["Tensor"]:
        """Parts that hold, one after another, the row-major elements from `first` to `stop`."""
        if not isinstance(flat := self.flatten(), _Reshaped):
            return [flat.narrow(0, first, stop)]
        return [flat.inputs[0].part(box) for box in boxes_of_run(flat.inputs[0].shape, first, stop)]

    def permute(self, axes: Sequence[int]) -> "Tensor":
        if sorted(axes) != list(range(len(self.shape))):
            raise MismatchError(f"{list(axes)} is no order of the axes of {list(self.shape)}")
        return self if list(axes) == sorted(axes) else _Permuted(self, tuple(axes))

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        shape = tuple(shape)
        if prod(shape) != self.numel or min(shape, default=0) < 0:
            raise MismatchError(f"a tensor of shape {list(self.shape)} cannot be given the shape {list(shape)}")
        if shape == self.shape:
            return self
        return self._reshape(shape) if self.numel else Zeros(self.dtype, shape)

    def flatten(self) -> "Tensor":
        return self.reshape((self.numel,))

    def pad(self, axis: int, size: int) -> "Tensor":
        """Append zeros along an axis, up to `size`."""
        if size < self._size_of(axis):
            raise MismatchError(f"axis {axis} of {list(self.shape)} cannot be padded to {size}, which is less")
        return concat([self, Zeros(self.dtype, self.whole.cut(axis, self.shape[axis], size).shape)], axis)

    def unstack(self, axis: int = 0) -> list["Tensor"]:
        shape = _without(self.shape, axis)
        return [item.reshape(shape) for item in self.split(axis, [1] * self._size_of(axis))]

    def _checked(self, box: Box) -> Box:
        if not box.lies_in(self.shape):
            raise MismatchError(f"{box} does not lie in a tensor of shape {list(self.shape)}")
        return box

    def _size_of(self, axis: int) -> int:
        if not 0 <= axis < len(self.shape):
            raise MismatchError(f"a tensor of shape {list(self.shape)} has no axis {axis}")
        return self.shape[axis]

    def _part(self, box: Box) -> "Tensor":
        """A node that can should pass the box on, so that one expert's graph does not hold a whole stack's files."""
        return Part(self, box)

    def _reshape(self, shape: Shape) -> "Tensor":
        return _Reshaped(self, shape)

    def __repr__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Zeros(Tensor):
    def fill(self, box: Box, out: Array) -> None:
        out[...] = 0


class Constant(Tensor):
    """A small tensor that is already in memory."""

    def __init__(self, array: Array, dtype: str | None = None) -> None:
        super().__init__(dtype or array.dtype.name, array.shape)
        self._elements = array.view(self.raw)

    def fill(self, box: Box, out: Array) -> None:
        out[...] = self._elements[box.slices()]


def join(dtype: str, shape: Sequence[int], parts: Sequence[tuple[Shape, Tensor]], what: str = "a tensor") -> Tensor:
    """One tensor from parts, each at an offset, that cover it exactly once."""
    whole, placed = Box.whole(shape), [(Box(tuple(offset), part.shape), part) for offset, part in parts]
    for box, part in placed:
        if part.dtype != dtype or (box.volume and not box.lies_in(shape)):
            raise MismatchError(f"{what} is {dtype} {list(shape)}, and cannot hold {part} at {list(box.offset)}")
    placed = [(box, part) for box, part in placed if box.volume]
    if fault := cover_fault(whole, [box for box, _ in placed]):
        raise MismatchError(f"the parts of {what} {list(shape)} leave {fault}")
    return _joined(dtype, whole.shape, placed)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    if not parts:
        raise MismatchError("there are no tensors to join")
    first = parts[0]
    for part in parts:
        is_alike = part.shape == first.shape or _without(part.shape, axis) == _without(first.shape, axis)
        if not (0 <= axis < len(part.shape) and is_alike and part.dtype == first.dtype):
            raise MismatchError(f"{first} and {part} cannot be joined along axis {axis}")
    if not (filled := [part for part in parts if 0 not in part.shape]):
        return Zeros(first.dtype, first.whole.cut(axis, 0, sum(part.shape[axis] for part in parts)).shape)
    return filled[0] if len(filled) == 1 else _Concatenated(filled, axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    if not parts:
        raise MismatchError("there are no tensors to join")
    first = parts[0]
    for part in parts:
        if not (0 <= axis <= len(part.shape) and part.shape == first.shape and part.dtype == first.dtype):
            raise MismatchError(f"{first} and {part} cannot be joined along a new axis {axis}")
    stacked = _Stacked(parts, axis)
    return stacked if stacked.numel else Zeros(stacked.dtype, stacked.shape)


def slabs(box: Box, itemsize: int, nbytes: int = SLAB_BYTES) -> Iterator[Box]:
    """Cut a box into row-major runs of at most `nbytes`."""
    return split_by_span(box, box, max(nbytes // itemsize, 1)) if box.volume else iter(())


def view_of(out: Array, box: Box, origin: Shape | None = None) -> Array:
    """The view of `box` in `out`, which starts at `origin`. The ellipsis makes NumPy return a view for a scalar too."""
    index: Any = (*box.slices(origin), ...)
    view: Array = out[index]
    return view


# A large model has a hundred thousand tensors of a handful of shapes.
_whole: Callable[[Shape], Box] = lru_cache(1024)(Box.whole)
_cut = lru_cache(4096)(Box.cut)


@lru_cache(256)
def _laid_end_to_end(axis: int, *shapes: Shape) -> tuple[Shape, Shape]:
    """Where each shape starts along the axis, followed by the end; and the shape of them all."""
    starts = (0, *accumulate(shape[axis] for shape in shapes))
    return starts, _cut(_whole(shapes[0]), axis, 0, starts[-1]).shape


def _without(numbers: Shape, axis: int) -> Shape:
    return numbers[:axis] + numbers[axis + 1 :]


def _shifted(box: Box, by: Shape, sign: int) -> Box:
    return Box(tuple(map(add if sign > 0 else sub, box.offset, by)), box.shape)


def _permuted(box: Box, axes: Sequence[int]) -> Box:
    return Box(*(tuple(numbers[axis] for axis in axes) for numbers in box))


def _joined(dtype: str, shape: Shape, placed: list[tuple[Box, Tensor]]) -> Tensor:
    if not placed:
        return Zeros(dtype, shape)
    cut_axes = {axis for box, _ in placed for axis, size in enumerate(box.shape) if size != shape[axis]}
    if len(cut_axes) > 1:
        return _Joined(dtype, shape, placed)
    return concat([part for _, part in sorted(placed, key=itemgetter(0))], *cut_axes) if cut_axes else placed[0][1]


class _Concatenated(Tensor):
    __slots__ = ("_axis", "_starts")

    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        self._axis, (self._starts, shape) = axis, _laid_end_to_end(axis, *[part.shape for part in parts])
        super().__init__(parts[0].dtype, shape, parts)

    def _overlaps(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        """Each input that the box touches, in order, with its own box that is wanted."""
        axis, starts = self._axis, self._starts
        first, stop = box.offset[axis], box.offset[axis] + box.shape[axis]
        for at in range(bisect_right(starts, first) - 1, bisect_left(starts, stop)):
            start, end = max(first - starts[at], 0), min(stop, starts[at + 1]) - starts[at]
            yield self.inputs[at], _cut(box, axis, start, end)

    def fill(self, box: Box, out: Array) -> None:
        at, before = 0, (slice(None),) * self._axis
        for part, inner in [(one, one.whole) for one in self.inputs] if box == self.whole else self._overlaps(box):
            index: Any = (*before, slice(at, at := at + inner.shape[self._axis]))
            part.fill(inner, out[index])

    def _part(self, box: Box) -> Tensor:
        parts = [one if inner.shape == one.shape else one._part(inner) for one, inner in self._overlaps(box)]
        return parts[0] if len(parts) == 1 else _Concatenated(parts, self._axis)

    def folded(self, shape: Shape) -> Tensor:
        """Reshape this 1-D tensor by reshaping each input into the rows that it covers."""
        placed = []
        for (first, stop), part in zip(pairwise(self._starts), self.inputs, strict=True):
            boxes = list(boxes_of_run(shape, first, stop))
            pieces = part.split(0, [box.volume for box in boxes])
            placed += [(box, piece.reshape(box.shape)) for box, piece in zip(boxes, pieces, strict=True)]
        return _joined(self.dtype, shape, placed)


class _Stacked(Tensor):
    def __init__(self, items: Sequence[Tensor], axis: int) -> None:
        self._axis, shape = axis, items[0].shape
        super().__init__(items[0].dtype, (*shape[:axis], len(items), *shape[axis:]), items)

    def _items_in(self, box: Box) -> tuple[Sequence[Tensor], Box]:
        axis = self._axis
        return self.inputs[box.offset[axis] : box.end[axis]], Box(_without(box.offset, axis), _without(box.shape, axis))

    def fill(self, box: Box, out: Array) -> None:
        (items, inner), rows = self._items_in(box), np.moveaxis(out, self._axis, 0)
        for at, item in enumerate(items):
            item.fill(inner, rows[at, ...])

    def unstack(self, axis: int = 0) -> list[Tensor]:
        return list(self.inputs) if axis == self._axis else super().unstack(axis)

    def _part(self, box: Box) -> Tensor:
        items, inner = self._items_in(box)
        return _Stacked([item if inner.shape == item.shape else item._part(inner) for item in items], self._axis)

    def _reshape(self, shape: Shape) -> Tensor:
        return self.inputs[0].reshape(shape) if len(self.inputs) == 1 else super()._reshape(shape)


class _Joined(Tensor):
    """Parts that are cut along several axes."""

    def __init__(self, dtype: str, shape: Shape, placed: list[tuple[Box, Tensor]]) -> None:
        super().__init__(dtype, shape, (part for _, part in placed))
        self._boxes = [box for box, _ in placed]

    @cached_property
    def _tiling(self) -> Tiling:
        return Tiling.of(list(enumerate(self._boxes)), len(self.shape))

    def fill(self, box: Box, out: Array) -> None:
        for found in find_overlaps(box, self._tiling):
            inner = _shifted(found.part, found.source.offset, -1)
            self.inputs[found.holder].fill(inner, view_of(out, found.part, box.offset))

    def _part(self, box: Box) -> Tensor:
        placed = [
            (_shifted(at.part, box.offset, -1), self.inputs[at.holder].part(_shifted(at.part, at.source.offset, -1)))
            for at in find_overlaps(box, self._tiling)
        ]
        return _joined(self.dtype, box.shape, placed)


class Part(Tensor):
    """The elements in `box` of its one input."""

    __slots__ = ("box",)

    def __init__(self, inner: Tensor, box: Box) -> None:
        super().__init__(inner.dtype, box.shape, [inner])
        self.box = box

    def fill(self, box: Box, out: Array) -> None:
        self.inputs[0].fill(_shifted(box, self.box.offset, 1), out)

    def _part(self, box: Box) -> Tensor:
        return Part(self.inputs[0], _shifted(box, self.box.offset, 1))


class _Permuted(Tensor):
    def __init__(self, inner: Tensor, axes: tuple[int, ...]) -> None:
        super().__init__(inner.dtype, [inner.shape[axis] for axis in axes], [inner])
        self._axes, self._back = axes, [axes.index(axis) for axis in range(len(axes))]

    @property
    def order(self) -> Sequence[int]:
        return [self._back[axis] for axis in self.inputs[0].order]

    def fill(self, box: Box, out: Array) -> None:
        self.inputs[0].fill(_permuted(box, self._back), out.transpose(self._back))

    def _part(self, box: Box) -> Tensor:
        return _Permuted(self.inputs[0]._part(_permuted(box, self._back)), self._axes)


class _Reshaped(Tensor):
    """Axes that both shapes share at either end pass through. The middle axes are read as one flat run."""

    holds_slab = True

    def __init__(self, inner: Tensor, shape: Shape) -> None:
        super().__init__(inner.dtype, shape, [inner])
        shorter = min(len(shape), len(inner.shape))
        self._head = next((at for at in range(shorter) if shape[at] != inner.shape[at]), shorter)
        rest = shorter - self._head
        self._tail = next((at for at in range(rest) if shape[-1 - at] != inner.shape[-1 - at]), rest)

    @property
    def order(self) -> Sequence[int]:
        return range(len(self.shape))

    @cached_property
    def _folded(self) -> Tensor | None:
        """A reshaped join of flat partitions, as in ZeRO, that can be read by columns. Planning never builds it."""
        inner = self.inputs[0]
        return inner.folded(self.shape) if isinstance(inner, _Concatenated) and len(inner.shape) == 1 else None

    def _reshape(self, shape: Shape) -> Tensor:
        return self.inputs[0].reshape(shape)

    def _part(self, box: Box) -> Tensor:
        if self._middle(box.shape) != self._middle(self.shape):
            return super()._part(box)
        inner = self.inputs[0]
        return inner._part(self._box_with(box, _whole(self._middle(inner.shape)))).reshape(box.shape)

    def _middle(self, numbers: Shape) -> Shape:
        return numbers[self._head : len(numbers) - self._tail]

    def _with_middle(self, numbers: Shape, middle: Shape) -> Shape:
        return (*numbers[: self._head], *middle, *numbers[len(numbers) - self._tail :])

    def _box_with(self, box: Box, middle: Box) -> Box:
        return Box(*map(self._with_middle, box, middle))

    def fill(self, box: Box, out: Array) -> None:
        if box.shape == self.shape and out.flags.c_contiguous:
            self.inputs[0].fill(self.inputs[0].whole, out.reshape(self.inputs[0].shape))
            return
        middle, outer = Box(*map(self._middle, box)), Box.whole(self._middle(self.shape))
        first, stop = span_in(middle, outer)
        steps = [(size, step) for size, step in zip(middle.shape, self._middle(out.strides), strict=True) if size > 1]
        is_one_axis = all(steps[at][1] == prod(steps[at + 1]) for at in range(len(steps) - 1))
        if stop - first == middle.volume and is_one_axis:
            self._fill_run(box, first, stop, out.reshape(self._with_middle(box.shape, (middle.volume,))))
            return
        if self._folded:
            self._folded.fill(box, out)
            return
        element_bytes = box.volume // middle.volume * self.itemsize
        most = max(self.slab_bytes // element_bytes, 1)
        cut_axes = [axis for axis in range(1, len(outer.shape)) if middle.shape[axis] != outer.shape[axis]]
        if cut_axes and (run := prod(middle.shape[cut_axes[-1] :])) * element_bytes >= _RUN_BYTES:
            most = min(most, run)
        for cut in split_by_span(middle, outer, most):
            part = self._box_with(box, cut)
            (self.fill if cut.volume == 1 else self._fill_from_span)(part, view_of(out, part, box.offset))

    def _fill_from_span(self, box: Box, out: Array) -> None:
        outer = Box.whole(self._middle(self.shape))
        first, stop = span_in(Box(*map(self._middle, box)), outer)
        scratch = np.empty(self._with_middle(box.shape, (stop - first,)), self.raw)
        self._fill_run(box, first, stop, scratch)
        head, step, tail = scratch.strides[: self._head], scratch.strides[self._head], scratch.strides[self._head + 1 :]
        strides = (*head, *(step * stride for stride in strides_of(outer.shape)), *tail)
        out[...] = np.ndarray(box.shape, self.raw, scratch, 0, strides)

    def _fill_run(self, box: Box, first: int, stop: int, out: Array) -> None:
        at = 0
        for middle in boxes_of_run(self._middle(self.inputs[0].shape), first, stop):
            inner = self._box_with(box, middle)
            index: Any = (*[slice(None)] * self._head, slice(at, at + middle.volume))
            self.inputs[0].fill(inner, out[index].reshape(inner.shape))  # splitting an axis never copies
            at += middle.volume
