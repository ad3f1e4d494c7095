"""Comparing a rank with the ranks before and after it, without waiting for them."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec
from xxhash import xxh3_64_intdigest

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.errors import StateError, WaypostError


def compare_shapes(coordinator: Coordinator, shapes: Mapping[str, str]) -> None:
    """Refuse a name that a neighbour describes otherwise. Of each pair, the rank that calls this last raises."""
    names = {xxh3_64_intdigest(name.encode(errors="replace")): name for name in shapes}
    rank, own = coordinator.rank, {key: shapes[name] for key, name in names.items()}
    for other in (it for it in (rank - 1, rank + 1) if 0 <= it < coordinator.size):
        pair, posted = f"shapes/{min(rank, other)}", None
        # If the store or the group has failed, the next save says so.
        with suppress(WaypostError):
            coordinator.post(f"{pair}/{rank}", msgspec.msgpack.encode(own))
            if coordinator.count(pair, 1) == 2:
                posted = coordinator.peek(f"{pair}/{other}")
                coordinator.retract(pair, f"{pair}/{rank}", f"{pair}/{other}")
        for key, theirs in msgspec.msgpack.decode(posted, type=dict[int, str]).items() if posted else ():
            if own.get(key, theirs) != theirs:
                raise StateError(
                    f"{names[key]} is {own[key]} on rank {rank} but {theirs} on rank {other}; declare shards with "
                    "waypost.sharded, or mark it as waypost.PerRank on every rank"
                )
