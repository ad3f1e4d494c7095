"""How a program tells waypost what it cannot see: a tensor sharded by hand, and values that belong to one rank."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Generic, TypeVar

import torch

from waypost.errors import UsageError
from waypost.universal_format.boxes import Box

T = TypeVar("T")
TensorT = TypeVar("TensorT", bound=torch.Tensor)

# The attribute holds plain tuples, so that a tensor which is pickled with its attributes still loads without waypost.
SHARD_ATTRIBUTE = "_waypost_shard"


@dataclass
class PerRank(Generic[T]):
    """Marks a value that is each rank's own. It is restored to the same rank, and refused at another world size.

    Attributes:
        value: The value, which a restore updates.

    Example:
        state = {"model": model, "tokens_seen": waypost.PerRank(0)}
    """

    value: T


@dataclass
class RankIndependent(Generic[T]):
    """Marks a value for which any rank's will do. Each rank gets its own back, or rank 0's at another world size.

    Attributes:
        value: The value, which a restore updates.

    Example:
        state = {"model": model, "running_loss": waypost.RankIndependent(0.0)}
    """

    value: T


class SavedOnly(RankIndependent[T]):
    """Marks a value that is for the checkpoint's readers. A restore neither reads it nor minds if it is not there."""


def sharded(
    tensor: TensorT,
    global_shape: Sequence[int],
    *,
    offset: Sequence[int] | None = None,
    boxes: Sequence[tuple[Sequence[int], Sequence[int]]] | None = None,
    axis: int = 0,
) -> TensorT:
    """Declare `tensor` to be this rank's shard of a larger tensor. Optimizer state of the same shape follows it.

    Args:
        tensor: A plain tensor or parameter, not a DTensor.
        global_shape: The shape of the whole tensor.
        offset: Where the shard starts in the whole tensor, if it is one box.
        boxes: In place of `offset`, the (offset, shape) of each box that the shard is joined from.
        axis: The axis along which `boxes` are joined.

    Returns:
        `tensor` itself.

    Raises:
        UsageError: An argument is invalid, or the boxes overlap, lie outside `global_shape` or do not make `tensor`.

    Example:
        rows = hidden // world_size
        waypost.sharded(layer.weight, (hidden, width), offset=(rank * rows, 0))
    """
    if not isinstance(tensor, torch.Tensor) or hasattr(tensor, "placements"):
        raise UsageError(f"waypost.sharded takes a plain tensor or parameter, not a {type(tensor).__name__}")
    if (offset is None) == (boxes is None):
        raise UsageError("waypost.sharded needs either offset= or boxes=")
    try:
        shape = _integers(global_shape)
        pairs = [(offset, tensor.shape)] if offset is not None else boxes or []
        held = [Box(_integers(start), _integers(size)) for start, size in pairs]
    except (TypeError, ValueError) as error:
        raise UsageError(f"waypost.sharded takes shapes and offsets as sequences of integers: {error}") from None
    if min(shape, default=0) < 0:
        raise UsageError(f"{list(shape)} is not a shape")
    # Where an empty shard starts does not matter, and rank * size often puts it past the end.
    held = [box for box in held if box.volume]
    for box in held:
        if not box.lies_in(shape):
            raise UsageError(f"a box of shape {list(box.shape)} at {list(box.offset)} does not lie in {list(shape)}")
    if not isinstance(axis, int) or not -max(len(shape), 1) <= axis < max(len(shape), 1):
        raise UsageError(f"a tensor of shape {list(shape)} has no axis {axis}")
    axis %= max(len(shape), 1)
    for first, second in combinations(held, 2):
        if all(a < d and c < b for a, b, c, d in zip(first.offset, first.end, second.offset, second.end, strict=True)):
            raise UsageError(f"the boxes {first} and {second} overlap")
    if not boxes_make_shape(tuple(tensor.shape), held, axis):
        raise UsageError(
            f"boxes of shapes {[list(box.shape) for box in held]}, joined along axis {axis}, do not make a tensor "
            f"of shape {list(tensor.shape)}"
        )
    setattr(tensor, SHARD_ATTRIBUTE, (shape, tuple(map(tuple, held)), axis))
    return tensor


def boxes_make_shape(shape: tuple[int, ...], boxes: Sequence[Box], axis: int) -> bool:
    """Whether non-empty `boxes`, joined along `axis`, make a tensor of `shape`."""
    if len(boxes) <= 1:
        return boxes[0].shape == shape if boxes else 0 in shape
    return (
        all(len(box.shape) == len(shape) and box.cut(axis, 0, shape[axis]).shape == shape for box in boxes)
        and sum(box.shape[axis] for box in boxes) == shape[axis]
    )


def _integers(numbers: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))
