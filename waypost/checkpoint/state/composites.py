"""Tensor subclasses that are made of inner tensors, such as quantised weights and low-bit optimizer slots.

One is stored as a dict of its inner tensors and a description. If it is sharded, each inner tensor is a box of a whole
one where its blocks allow that. Otherwise all are kept per rank.
"""

from math import prod
from typing import Any, NamedTuple

import torch

from waypost.checkpoint.state.placement import DTYPE_NAMES, Placement, Placer
from waypost.checkpoint.torch_compat import quantised
from waypost.checkpoint.torch_compat.tensors import is_dtensor
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.manifest import Path

# torchao's tables and statistics, which are the same for all shards.
_SHARED = frozenset({"qmap", "nf4", "scaler_mean", "act_quant_scale", "act_quant_zero_point", "act_pre_scale"})


class Composite(NamedTuple):
    description: dict[str, Any]
    # By name: each inner tensor, with its placement if it is a box of a larger one.
    parts: dict[str, tuple[torch.Tensor, Placement | None]]

    @property
    def is_per_rank(self) -> bool:
        return bool(self.description["per_rank"])


def take_apart(
    placer: Placer, tensor: torch.Tensor, local: torch.Tensor, held: Placement | None, path: Path, per_rank: bool
) -> Composite:
    """`local` is the part of `tensor` that `held` places. It may be plain, if it is `per_rank`."""
    shape = held.shape if held else tuple(local.shape)
    inner, settings = (
        quantised.flatten(local, held and shape) if quantised.is_composite(local) else ({"data": local}, {})
    )
    parts = {name: placer.locate(part, (*path, name)) for name, part in inner.items()}
    if held is not None and not per_rank:
        placed = _placements(tensor, local, held, inner)
        per_rank = placed is None
        parts = {name: (part, placed.get(name) if placed else None) for name, (part, _) in parts.items()}
    description = {
        "kind": type(local).__name__,
        "shape": list(shape),
        "dtype": DTYPE_NAMES[tensor.dtype],
        "settings": settings,
        "per_rank": per_rank and held is not None,
    }
    if held is not None and per_rank:
        description["boxes"] = [[list(box.offset), list(box.shape)] for box in held.boxes]
    return Composite(description, parts)


def needs_own_slots(optimizer: Any, parameter: torch.Tensor, held: Placement | None) -> bool:
    """Whether a low-bit optimizer may have quantised a parameter's slots on some ranks and not on others."""
    if held is None or not is_dtensor(parameter):
        return held is not None
    return len({quantised.quantises(optimizer, prod(shape)) for shape in _shard_shapes(parameter)}) > 1


def _shard_shapes(tensor: Any) -> set[Shape]:
    """The shapes that the ranks' shards of a DTensor have."""
    shapes = {tuple(tensor.shape)}
    for position, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            axis, count = placement.dim % tensor.ndim, tensor.device_mesh.size(position)
            shapes = {(*it[:axis], size, *it[axis + 1 :]) for it in shapes for size in _chunk_sizes(it[axis], count)}
    return shapes


def _chunk_sizes(size: int, count: int) -> set[int]:
    full = -(-size // count)
    last = size - full * (count - 1)
    return {full, last} if last >= 0 else {full, 0, size % full}


def _placements(
    tensor: torch.Tensor, local: torch.Tensor, held: Placement, inner: dict[str, torch.Tensor]
) -> dict[str, Placement] | None:
    """The boxes of the inner tensors that are sharded. None, on every rank alike, if one of them is no box."""
    if not is_dtensor(tensor):
        return None
    shapes = _shard_shapes(tensor)
    # Only a tensor that declares blocks of consecutive elements is known to keep its inner tensors in their order.
    in_order = type(getattr(local, "block_size", None)) is int
    axes = [axis for axis, size in enumerate(held.shape) if any(shape[axis] != size for shape in shapes)]
    # In a shard of one row, a scale for each row looks like one for the whole tensor.
    if min(shape[axis] for shape in shapes for axis in axes) < (1 if in_order else 2):
        return None
    (box,), placed = held.boxes, {}
    for name, part in inner.items():
        if name.rpartition(".")[2] in _SHARED or not part.ndim or (part.numel() == 1 and not in_order):
            continue
        found = None
        if part.ndim == local.ndim:
            is_known = in_order or len(shapes) == 1 or all(part.shape[axis] == box.shape[axis] for axis in axes)
            found = _scaled(held.shape, box, tuple(part.shape), axes) if is_known else None
        elif part.ndim == 1 and axes == [0] and (in_order or len(part) == box.shape[0]):
            width = prod(held.shape[1:])
            found = _scaled((prod(held.shape),), Box((box.offset[0] * width,), (box.volume,)), (len(part),), axes)
        if found is None:
            return None
        placed[name] = found
    return placed


def _scaled(whole: Shape, box: Box, inner: Shape, axes: list[int]) -> Placement | None:
    """The placement of an inner tensor that has one element for each so many of `box`, along each of `axes`."""
    shape, offset = list(inner), [0] * len(inner)
    for axis in axes:
        if not inner[axis] or box.shape[axis] % inner[axis]:
            return None
        block = box.shape[axis] // inner[axis]
        if whole[axis] % block or box.offset[axis] % block:
            return None
        shape[axis], offset[axis] = whole[axis] // block, box.offset[axis] // block
    return Placement(tuple(shape), (Box(tuple(offset), inner),))
