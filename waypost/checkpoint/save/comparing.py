"""Comparing what several ranks hold with the copy of the one that writes it, the reference.

A reference posts a short summary of each group of digests. A rank fetches a group's own only if its summary differs, so
what a save sends through the store does not grow with the tensors that are equal.
"""

from collections.abc import Iterable
from struct import pack, unpack

import msgspec
from xxhash import xxh3_128_digest

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.save.save_job import SaveJob
from waypost.checkpoint.save.write_plan import Compared
from waypost.errors import PeerError, StateError, some_of

# Up to this length, a group's digests are their own summary.
_SUMMARY_BYTES = 64
# A reference's rank, and the name of one of its groups.
_Group = tuple[int, str]


def post_digests(coordinator: Coordinator, job: SaveJob) -> None:
    """After a failure, every rank says so, since it may not know whose reference it is."""
    if coordinator.size == 1:
        return
    topic = _topic(job, coordinator.rank)
    if job.failure is not None or job.plan is None:
        posts = {topic: msgspec.msgpack.encode(None)}
    else:
        own = {name: _packed(job, keys) for (rank, name), keys in _groups(job).items() if rank == coordinator.rank}
        posts = {f"{topic}/{name}": digests for name, digests in own.items() if len(digests) > _SUMMARY_BYTES}
        if own:
            posts[topic] = msgspec.msgpack.encode({name: _summary(digests) for name, digests in own.items()})
    if posts:
        job.posted = [*posts]
        coordinator.post_all(posts)


def find_own(coordinator: Coordinator, job: SaveJob) -> list[Compared]:
    """What differs from its reference's, and so is this rank's own. A replica that differs is an error."""
    assert job.plan is not None
    groups = {group: keys for group, keys in _groups(job).items() if group[0] != coordinator.rank}
    ranks = sorted({rank for rank, _ in groups})
    posts = coordinator.fetch({rank: _topic(job, rank) for rank in ranks}, job.doing)
    summaries = {rank: msgspec.msgpack.decode(post) for rank, post in zip(ranks, posts, strict=True)}
    if failed := [rank for rank in ranks if summaries[rank] is None]:
        raise PeerError(f"rank {failed[0]} failed to stage its tensors")
    differing: set[str] = set()
    for (rank, name), keys in groups.items():
        ours, theirs = _packed(job, keys), summaries[rank][name]
        if _summary(ours) != theirs:
            if len(ours) > _SUMMARY_BYTES:
                (theirs,) = coordinator.fetch({rank: f"{_topic(job, rank)}/{name}"}, job.doing)
            pairs = zip(keys, unpack(f"<{len(keys)}Q", theirs), strict=True)
            differing.update(key for key, digest in pairs if digest != job.digests[key])
    if unequal := [probe for probe in job.probes if probe.key in differing]:
        raise StateError(
            f"{some_of(probe.key for probe in unequal)} should be a replica but differs from rank "
            f"{unequal[0].reference}'s; declare shards with waypost.sharded, give different tensors different "
            "names, or mark them as waypost.PerRank"
        )
    return [item for item in job.plan.compared if item.name in differing]


def _groups(job: SaveJob) -> dict[_Group, list[str]]:
    """The keys of each group's digests, in an order that is the same on all ranks."""
    assert job.plan is not None
    groups: dict[_Group, list[str]] = {}
    for item in job.plan.compared:
        groups.setdefault((item.reference, item.group), []).append(item.name)
    for probe in job.probes:
        groups.setdefault((probe.reference, probe.group), []).append(probe.key)
    return {group: sorted(keys) for group, keys in groups.items()}


def _packed(job: SaveJob, keys: Iterable[str]) -> bytes:
    digests = [job.digests[key] for key in keys]
    return pack(f"<{len(digests)}Q", *digests)


def _summary(digests: bytes) -> bytes:
    return xxh3_128_digest(digests) if len(digests) > _SUMMARY_BYTES else digests


def _topic(job: SaveJob, rank: int) -> str:
    return job.topic(f"digests/{rank}")
