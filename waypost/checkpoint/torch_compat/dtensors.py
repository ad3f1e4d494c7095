"""How a DTensor is cut, as far as its public `placements` do not say."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

# Its mesh, placements and global shape. The object stays the same for as long as they do.
spec_of: Callable[[Any], object] = attrgetter("_spec")


def split_factor(placement: Any) -> int | None:
    """Into how many parts a strided shard first cuts its axis: 1 for a plain shard, and None for what is no shard."""
    return getattr(placement, "split_factor", 1 if placement.is_shard() else None)


def shard_order(tensor: Any) -> Iterable[tuple[int, Sequence[int]]]:
    """Axes of the tensor, each with the axes of the mesh in the order in which they cut it.

    It is empty where strided shards give that order, and in releases that have no other way to give it.
    """
    return getattr(tensor._spec, "shard_order", None) or ()
