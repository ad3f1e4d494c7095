"""What DeepSpeed and FSDP1 have in common: parameters laid end to end in buffers that are cut anywhere."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer


class Span(NamedTuple):
    """A rank's part of a parameter of `shape`: `count` elements from `start` on, which lie at `offset` in a buffer."""

    shape: tuple[int, ...]
    start: int
    count: int  # type: ignore[assignment]
    offset: int

    @classmethod
    def of(cls, shape: Sequence[int], numel: int, first: int, size: int, base: int = 0) -> "Span":
        """The rank holds `size` elements at `base`, and the first of them is element `first` of the parameter."""
        start, stop = max(first, 0), min(first + size, numel)
        return (
            cls(tuple(shape), start, stop - start, base + start - first) if start < stop else cls(tuple(shape), 0, 0, 0)
        )


class FlatBuffer(NamedTuple):
    """A tensor that an optimizer steps in place of `members`. If it has one member's shape, it need not be flat."""

    tensor: Tensor
    # The index of its parameter group.
    group: int
    members: list[tuple[Tensor, Span]]
    # Whether it is a copy of the weights, which each step writes to the model.
    is_master: bool


class FlatOptimizer(NamedTuple):
    """The torch optimizer that holds the state and the options, and the buffers by which that state is keyed."""

    inner: Optimizer
    buffers: list[FlatBuffer]
