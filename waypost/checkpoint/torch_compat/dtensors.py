"""How a DTensor is sharded, as far as its public `placements` do not say."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

# A DTensor's mesh, placements and global shape, as one object that is the same for as long as they are.
spec_of: Callable[[Any], object] = attrgetter("_spec")


def split_factor(placement: Any) -> int | None:
    """Into how many parts a strided shard first cuts its axis: 1 for a plain shard, None for other placements."""
    return getattr(placement, "split_factor", 1 if placement.is_shard() else None)


def shard_order(tensor: Any) -> Iterable[tuple[int, Sequence[int]]]:
    """Axes of the tensor, each with the axes of the mesh in the order in which they cut it.

    The result is empty where strided shards give that order, and in releases that have no other way to give it.
    """
    return getattr(tensor._spec, "shard_order", None) or ()
