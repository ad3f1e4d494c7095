"""Listing the objects in a state without calling any `state_dict`, which the program may not be ready for."""

from collections.abc import Iterator
from typing import Any

from waypost.checkpoint.markers import PerRank, RankIndependent
from waypost.checkpoint.state.containers import SCALARS, items_of
from waypost.universal_format.manifest import MAX_DEPTH, Path


def members_of(value: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Each module, tensor and other object in the plain containers and markers of `value`, once."""
    seen = set() if seen is None else seen
    if id(value) in seen or len(path) > MAX_DEPTH:
        return
    seen.add(id(value))
    if isinstance(value, PerRank | RankIndependent):
        yield from members_of(value.value, path, seen)
    elif items := items_of(value):
        for key, item in items.items():
            if type(item) not in SCALARS:
                yield from members_of(item, (*path, key), seen)
    else:
        yield path, value
