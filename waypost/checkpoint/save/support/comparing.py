"""Comparing what several ranks hold with the copy on the rank that writes it, which is called the reference.

The reference posts a short summary of each group of digests. Another rank fetches a group's digests only if its own
summary differs, so what a save sends through the store does not grow with the number of tensors that are equal.
"""

from collections.abc import Iterable, Mapping
from struct import pack, unpack

import msgspec
from xxhash import xxh3_128_digest

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.save.states import Planned
from waypost.checkpoint.save.tensors.write_plan import ComparedLeaf, WritePlan
from waypost.errors import PeerError, StateError, some_of

# Up to this length, a group's digests are their own summary.
_SUMMARY_BYTES = 64
# A reference's rank, and the name of one of its groups.
_Group = tuple[int, str]


def digests_to_post(coordinator: Coordinator, planned: Planned, digests: Mapping[str, int] | None) -> dict[str, bytes]:
    """By topic. `digests` is None after a failure, which every rank posts, as it may not know whose reference it is."""
    if coordinator.size == 1:
        return {}
    topic = _topic(planned, coordinator.rank)
    if digests is None:
        return {topic: msgspec.msgpack.encode(None)}
    groups = _groups(planned).items()
    own = {name: _packed(digests, keys) for (rank, name), keys in groups if rank == coordinator.rank}
    posts = {f"{topic}/{name}": packed for name, packed in own.items() if len(packed) > _SUMMARY_BYTES}
    if own:
        posts[topic] = msgspec.msgpack.encode({name: _summary(packed) for name, packed in own.items()})
    return posts


def find_own(coordinator: Coordinator, planned: Planned, digests: Mapping[str, int]) -> list[ComparedLeaf]:
    """The leaves that differ from their reference's, and so are this rank's own. A replica that differs is an error."""
    assert isinstance(planned.plan, WritePlan)
    groups = {group: keys for group, keys in _groups(planned).items() if group[0] != coordinator.rank}
    ranks, doing = sorted({rank for rank, _ in groups}), planned.request.doing
    posts = coordinator.fetch({rank: _topic(planned, rank) for rank in ranks}, doing)
    summaries = {rank: msgspec.msgpack.decode(post) for rank, post in zip(ranks, posts, strict=True)}
    if failed := [rank for rank in ranks if summaries[rank] is None]:
        raise PeerError(f"rank {failed[0]} failed to stage its tensors")
    differing: set[str] = set()
    for (rank, name), keys in groups.items():
        ours, theirs = _packed(digests, keys), summaries[rank][name]
        if _summary(ours) != theirs:
            if len(ours) > _SUMMARY_BYTES:
                (theirs,) = coordinator.fetch({rank: f"{_topic(planned, rank)}/{name}"}, doing)
            pairs = zip(keys, unpack(f"<{len(keys)}Q", theirs), strict=True)
            differing.update(key for key, digest in pairs if digest != digests[key])
    if unequal := [probe for probe in planned.probes if probe.key in differing]:
        raise StateError(
            f"{some_of(probe.key for probe in unequal)} should be a replica but differs from rank "
            f"{unequal[0].reference}'s; declare shards with waypost.sharded, give different tensors different "
            "names, or mark them as waypost.PerRank"
        )
    return [item for item in planned.plan.compared if item.name in differing]


def _groups(planned: Planned) -> dict[_Group, list[str]]:
    """The keys of each group's digests, in an order that is the same on all ranks."""
    assert isinstance(planned.plan, WritePlan)
    groups: dict[_Group, list[str]] = {}
    for item in planned.plan.compared:
        groups.setdefault((item.reference, item.group), []).append(item.name)
    for probe in planned.probes:
        groups.setdefault((probe.reference, probe.group), []).append(probe.key)
    return {group: sorted(keys) for group, keys in groups.items()}


def _packed(digests: Mapping[str, int], keys: Iterable[str]) -> bytes:
    numbers = [digests[key] for key in keys]
    return pack(f"<{len(numbers)}Q", *numbers)


def _summary(digests: bytes) -> bytes:
    return xxh3_128_digest(digests) if len(digests) > _SUMMARY_BYTES else digests


def _topic(planned: Planned, rank: int) -> str:
    return planned.request.topic(f"digests/{rank}")
