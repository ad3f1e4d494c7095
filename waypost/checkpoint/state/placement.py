"""Which boxes of its global tensor a live tensor holds, and which parameter is behind a gathered copy."""

import ctypes
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch

from waypost.checkpoint.markers import SHARD_ATTRIBUTE, boxes_make_shape
from waypost.checkpoint.torch_compat import deepspeed, fsdp1, quantised, tensors
from waypost.checkpoint.torch_compat.flat_buffers import Span
from waypost.checkpoint.torch_compat.modules import Unsharded, unsharded_parameters
from waypost.errors import StateError
from waypost.universal_format.boxes import Box, Shape, span_in
from waypost.universal_format.manifest import DTYPES, MAX_AXES, Path, name_of

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_STRIDED = torch.strided
# A plain tensor with one of these attributes is only a part of the tensor that it stands for.
_SHARD_MARKS = frozenset({SHARD_ATTRIBUTE, deepspeed.PARTITION, fsdp1.FLATTENED})


class Placement(NamedTuple):
    """The local tensor is `boxes` of a tensor of `shape`, joined along `axis`. No box is empty."""

    shape: Shape
    boxes: tuple[Box, ...]
    axis: int = 0
    # If set, the local tensor is flat instead: the elements of `boxes`, which follow each other from this one on.
    start: int | None = None

    @staticmethod
    @lru_cache(maxsize=8192)
    def flat(shape: Shape, start: int, count: int) -> "Placement":
        return Placement(shape, tuple(_boxes_between(shape, start, start + count)), 0, start)

    @staticmethod
    @lru_cache(maxsize=1024)
    def whole(shape: Shape) -> "Placement":
        return Placement(shape, (Box.whole(shape),) if prod(shape) else ())

    def origins(self) -> Iterator[tuple[Box, Shape]]:
        """Each box, and the `origin` with which `Box.slices` indexes the local tensor for a part of it."""
        start = 0
        for box in self.boxes:
            yield box, tuple(at - start * (axis == self.axis) for axis, at in enumerate(box.offset))
            start += box.shape[self.axis] if box.shape else 0

    def index_of(self, part: Box, origin: Shape) -> tuple[slice, ...]:
        """Where the local tensor has some rows of a box, whose `origin` is from `origins`."""
        if self.start is None:
            return part.slices(origin)
        first, stop = span_in(part, Box.whole(self.shape))
        return (slice(first - self.start, stop - self.start),)


def _boxes_between(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop` in row-major order: the end of a row, whole rows, and the start of one."""
    if start < stop and not shape:
        yield Box((), ())
        return
    width = prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if rows := 0 if column else (stop - start) // width:
            yield Box.whole(shape).cut(0, row, row + rows)
        else:
            parts = _boxes_between(shape[1:], column, min(stop - row * width, width))
            yield from (Box((row, *part.offset), (1, *part.shape)) for part in parts)
        start = (row + (rows or 1)) * width


def part_of(buffer: torch.Tensor, span: Span) -> tuple[torch.Tensor, Placement]:
    """A parameter's part of a flat buffer, and its placement."""
    return buffer[span.offset : span.offset + span.count], Placement.flat(span.shape, span.start, span.count)


def is_shard(tensor: torch.Tensor) -> bool:
    """Whether `waypost.sharded`, ZeRO-3 or FSDP1 has made this plain tensor a part of a larger one."""
    return not _SHARD_MARKS.isdisjoint(tensor.__dict__)


def is_ordinary(tensor: Any) -> bool:
    """Whether this is a whole, dense tensor that can be stored as it is. Nearly all are, so callers test this first."""
    return (
        type(tensor) in tensors.PLAIN_TYPES
        and tensor.dtype in DTYPE_NAMES
        and tensor.layout is _STRIDED
        and not (tensor.is_meta or tensor.is_nested or tensor.ndim > MAX_AXES or is_shard(tensor))
    )


class Placer:
    """Finds placements. It remembers those of DTensors from one save to the next, as they are slow to work out."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Placement | None]] = {}
        self._older: dict[int, tuple[Any, Placement | None]] = {}

    def forget_unused(self) -> None:
        self._known, self._older = {}, self._known

    def locate(self, tensor: torch.Tensor, path: Path, own: bool = False) -> tuple[torch.Tensor, Placement | None]:
        """The local tensor and its placement. That is None for a whole tensor, and for one that is a rank's `own`.

        The local tensor may be a composite, which `composites` takes apart.
        """
        if is_ordinary(tensor):
            return tensor, None
        local, placement = tensor, None
        if type(tensor) in tensors.PLAIN_TYPES or _is_storable_subclass(tensor):
            local = quantised.unwrapped(tensor)
            if declared := getattr(tensor, SHARD_ATTRIBUTE, None):
                placement = declared if type(declared) is Placement else _declared(tensor, declared, path)
            elif is_shard(tensor):
                local, placement = _flattened(tensor, path)
        elif tensors.is_dtensor(tensor):
            local, placement = self._distributed(tensor, path)
        else:
            raise _refusal(path, _why_unstorable(tensor))
        if local.dtype not in DTYPE_NAMES or local.is_meta or local.layout is not torch.strided or local.is_nested:
            raise _refusal(path, _why_unstorable(local))
        if local.ndim > MAX_AXES:
            raise _refusal(path, f"a tensor of more than {MAX_AXES} axes")
        return local, None if own else placement

    def _distributed(self, tensor: Any, path: Path) -> tuple[torch.Tensor, Placement | None]:
        local: Any = tensors.local_tensor(tensor)
        spec = tensors.spec_of(tensor)
        if type(local) not in tensors.PLAIN_TYPES:
            local = quantised.unwrapped(local)
            if type(local) not in tensors.PLAIN_TYPES and not _is_storable_subclass(local):
                raise _refusal(path, f"a DTensor of {_why_unstorable(local)}")
        known = self._known.get(id(spec)) or self._older.get(id(spec)) or (spec, _placement_of(tensor, path))
        self._known[id(spec)] = known
        return local, known[1]


def memory_of(tensor: torch.Tensor, *, writable: bool) -> memoryview | None:
    """A tensor's bytes, if they lie in main memory in row-major order. `.numpy()` would pin its storage for good."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    address = tensor.data_ptr() if writable else tensors.address_of(tensor)
    window = _MemoryWindow.from_address(address)
    window.owner = tensor
    return memoryview(window).cast("B")[: tensor.nbytes]


class _MemoryWindow(ctypes.c_char * (1 << 56)):  # type: ignore[misc]
    """One type for all sizes, since ctypes makes and caches a class for each length of array."""

    __slots__ = ("owner",)


def _is_storable_subclass(tensor: Any) -> bool:
    """Whether this subclass shows where its values are, or is a Parameter whose class only serves as a label."""
    kind = type(tensor)
    if quantised.is_composite(tensor) or quantised.is_params_4bit(tensor):
        return True
    return (
        issubclass(kind, torch.nn.Parameter)
        and kind.__torch_function__ is torch.nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is torch.nn.Parameter.__torch_dispatch__
    )


def _declared(tensor: torch.Tensor, declared: Any, path: Path) -> Placement | None:
    shape, pairs, axis = declared
    placement = Placement(shape, tuple(Box(*pair) for pair in pairs), axis)
    if not boxes_make_shape(tuple(tensor.shape), placement.boxes, axis):
        raise StateError(f"{name_of(path)} has changed shape since waypost.sharded declared its boxes; call it again")
    return None if placement.boxes == (Box.whole(shape),) else placement


def _flattened(parameter: torch.Tensor, path: Path) -> tuple[torch.Tensor, Placement]:
    """What this rank holds of a parameter of ZeRO-3 or FSDP1, even while a forward pass has left it gathered."""
    if hasattr(parameter, deepspeed.PARTITION):
        return part_of(*deepspeed.partition_of(parameter, path))
    if (found := fsdp1.shard_of(parameter)) is None:
        raise _refusal(path, "flattened by FSDP1; put the outermost FullyShardedDataParallel module in the state")
    local, placement = part_of(*found)
    # Without sharding, FSDP1 leaves the parameters their shapes, and the optimizer's slots have those too.
    if parameter.shape == placement.shape and local.numel() == parameter.numel():
        return local.view(placement.shape), Placement.whole(placement.shape)
    return local, placement


def _placement_of(tensor: Any, path: Path) -> Placement | None:
    """A DTensor's box. Torch's own chunk list ignores the order of cuts, and misplaces uneven FSDP2 over TP shards."""
    shape, mesh, cuts = tuple(tensor.shape), tensor.device_mesh, _cuts_of(tensor, path)
    if (coordinate := mesh.get_coordinate()) is None:
        return Placement(shape, ())
    box = Box.whole(shape)
    for axis, positions in cuts.items():
        for position in positions:
            size, end = -(-box.shape[axis] // mesh.size(position)), box.end[axis]
            start = min(box.offset[axis] + size * coordinate[position], end)
            box = box.cut(axis, start, min(start + size, end))
    boxes = (box,) if box.volume else ()
    local_shape = tuple(tensors.local_tensor(tensor).shape)
    if not boxes_make_shape(local_shape, boxes, 0):
        raise _refusal(path, f"a DTensor whose local shape {list(local_shape)} is not its placements'")
    return None if boxes == (Box.whole(shape),) else Placement(shape, boxes)


def _cuts_of(tensor: Any, path: Path) -> dict[int, list[int]]:
    """For each axis of a DTensor, the axes of the mesh that cut it, in the order in which they do."""
    mesh = tensor.device_mesh
    cuts: dict[int, list[int]] = {}
    for position, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_partial():
            raise _refusal(path, "a DTensor with a pending reduction (Partial); redistribute it first")
        if placement.is_replicate() or mesh.size(position) == 1:
            continue
        # A stride that only undoes later cuts, as that of FSDP2 over TP does, means "cut after those".
        factor = tensors.split_factor(placement)
        order = cuts.setdefault(placement.dim % tensor.ndim, []) if factor else []
        factors = list(accumulate(map(mesh.size, order), mul, initial=1))
        if factor not in factors:
            raise _refusal(path, f"a DTensor whose shard is not one box ({placement!r}); redistribute it first")
        order.insert(factors.index(factor), position)
    for axis, positions in tensors.shard_order(tensor):
        if list(positions) != sorted(positions):
            cuts[axis] = list(positions)
    return cuts


def _why_unstorable(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "a lazy parameter with no shape yet; run one forward pass first"
    if type(tensor) not in tensors.PLAIN_TYPES and not (
        hasattr(type(tensor), "__tensor_flatten__") or _is_storable_subclass(tensor)
    ):
        return f"the tensor subclass {type(tensor).__name__}, which has no __tensor_flatten__; make it plain"
    if tensor.is_meta:
        return "a meta tensor, which has no memory; materialise it first, for example with to_empty()"
    if tensor.dtype not in DTYPE_NAMES:
        return f"a tensor of {tensor.dtype}, which cannot be stored; view it as an integer type"
    return f"a {'nested' if tensor.is_nested else tensor.layout} tensor; make it dense or sparse COO"


def _refusal(path: Path, what: str) -> StateError:
    return StateError(f"{name_of(path)} is {what}")


class ShardedOriginals:
    """Finds the parameters behind the copies that FSDP2 leaves in `named_parameters()` after a forward pass.

    A module's `state_dict()` does so by itself; this is for loose parameters. Make one for each pass over a state.
    """

    def of(self, tensor: torch.Tensor, *, reshard: bool = False) -> torch.Tensor:
        """The parameter behind `tensor`, or itself. `reshard` drops the copies, so that a forward pass sees writes."""
        if not self._copies or (found := self._copies.get(_view_of(tensor))) is None:
            return tensor
        if reshard:
            found.reshard()
        return found.original

    @cached_property
    def _copies(self) -> dict[object, Unsharded]:
        # A `state_dict()` under ZeRO-3 has detached copies of its parameters, which are mostly empty.
        partitioned = (Unsharded(it, it, lambda: None) for it in deepspeed.partitioned_parameters())
        return {
            view: found
            for found in (*unsharded_parameters(), *partitioned)
            if (view := _view_of(found.copy)) is not None
        }


def _view_of(tensor: Any) -> object:
    """Identifies a tensor by its storage, which a detached copy shares even while FSDP has freed the memory."""
    local = tensors.local_of(tensor)
    if type(local) not in tensors.PLAIN_TYPES or local.layout is not torch.strided or local.is_nested:
        return None
    return tensors.storage_id(local), local.storage_offset(), local.shape, local.stride(), local.dtype
