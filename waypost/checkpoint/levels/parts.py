"""The records of what a node store's folders hold, and which checkpoints they may complete. It does no I/O.

A "part" is one rank's files of one checkpoint, in the format that the root has them in. A "mirror" is a rank's own copy
of a replicated tensor that another rank writes, and makes parity for those bytes needless.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct

from waypost.checkpoint.reports import PEER
from waypost.errors import some_of
from waypost.universal_format.checksums import FORMAT_VERSION, Checksum, Count
from waypost.universal_format.manifest import Identity, order_of
from waypost.universal_format.run_listing import RunListing

PART_FILE = "part.json"
PARITY_FILE = "parity.json"

FileName = Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,63}(\.[a-z]{1,16})?\Z")]


class Extent(Struct, frozen=True, array_like=True):
    """A range of bytes in a file."""

    file: FileName
    start: Count
    nbytes: Count

    def cut(self, skip: int, nbytes: int) -> "Extent":
        return Extent(self.file, self.start + skip, nbytes)


class PartLabel(Struct, frozen=True, kw_only=True):
    """Which checkpoint a part belongs to, and whose part it is."""

    root: str
    identity: Identity
    # The writer's nonce. The identity is not enough: a root that is put back from a backup repeats its epochs.
    writer: str = ""
    step: Count | None
    world_size: Annotated[int, Meta(ge=1, le=1 << 24)]
    rank: Count
    # True for a save, which must still reach the root if its process dies. False for a snapshot.
    saved: bool
    pin: bool = False
    # It was taken only so that the run could roll back to it.
    temporary: bool = False
    # Only rank 0's part has the manifest.
    manifest: Checksum | None = None
    # False if the state holds NaN or Inf. Only rank 0's part knows.
    healthy: bool = True


class ReplicatedExtent(Struct, frozen=True, array_like=True):
    """Bytes of a checkpoint's file that ranks on other nodes hold too, and mirror under `key`."""

    extent: Extent
    key: str


class Part(Struct, frozen=True, kw_only=True):
    """The contents of PART_FILE."""

    version: int = FORMAT_VERSION
    label: PartLabel
    # Where in the folder each of the checkpoint's files lies.
    files: dict[FileName, Extent]
    # Sorted by their offset in the file.
    replicas: list[ReplicatedExtent] = []
    # By key: where in the folder each mirror lies.
    mirrors: dict[str, Extent] = {}


class StripeChunk(Struct, frozen=True):
    """One chunk of a stripe: these bytes of that part's files, then zeros."""

    part: Part
    extents: list[Extent]


class ParityShard(Struct, frozen=True):
    """Parity number `index` of `m` over the chunks of one stripe. A member that is None counts as all zeros."""

    extent: Extent
    index: Annotated[int, Meta(ge=0, le=1)]
    m: Annotated[int, Meta(ge=1, le=2)]
    members: Annotated[list[StripeChunk | None], Meta(min_length=1, max_length=32)]
    # Whether it is the members' XOR, and not Reed-Solomon.
    xor: bool = False


class ParityRecord(Struct, frozen=True, kw_only=True):
    """The contents of PARITY_FILE."""

    version: int = FORMAT_VERSION
    identity: Identity
    shards: list[ParityShard]


class StoredPart(Struct, frozen=True):
    """A part with its place on a node, and the parity that is stored with it."""

    # The store's index among those of its node.
    node_store: int
    level: str
    folder: FileName
    part: Part
    shards: list[ParityShard]
    # Whether the process that wrote it is still running.
    alive: bool


def rank_of(file: str) -> int:
    """The rank whose part has this file of a checkpoint."""
    match = re.fullmatch(r"[a-z]+-([0-9]+)[-.].+", file)
    return int(match[1]) if match else 0


def unmirrored(part: Part, safe: Collection[str]) -> list[Extent]:
    """The bytes of a part's files that need parity: all but the replicas whose keys are `safe`."""
    extents = []
    for file, place in part.files.items():
        at = 0
        for replica in part.replicas:
            if replica.extent.file == file and replica.key in safe:
                extents.append(Extent(file, at, replica.extent.start - at))
                at = replica.extent.start + replica.extent.nbytes
        extents.append(Extent(file, at, place.nbytes - at))
    return [extent for extent in extents if extent.nbytes]


def window_of(extents: Sequence[Extent], start: int, stop: int) -> Iterator[tuple[int, Extent]]:
    """The bytes from `start` to `stop` of `extents` laid end to end, each piece with its offset there."""
    at = 0
    for extent in extents:
        first, last = max(start, at), min(stop, at + extent.nbytes)
        if first < last:
            yield first, extent.cut(first - at, last - first)
        at += extent.nbytes
        if at >= stop:
            return


def slice_buffers(buffers: Sequence[memoryview], start: int, nbytes: int) -> list[memoryview]:
    """`nbytes` from `start` on of `buffers` laid end to end."""
    views = []
    for buffer in buffers:
        if start < len(buffer) and nbytes:
            views.append(buffer[start : start + nbytes])
            nbytes -= len(views[-1])
        start = max(0, start - len(buffer))
    return views


class PartSummary(Struct, frozen=True, array_like=True):
    """A description of one stored part that is small enough for every node to send to rank 0."""

    label: PartLabel
    level: str
    alive: bool
    # The parts that its parity covers.
    covers: list[PartLabel]

    @classmethod
    def of(cls, held: StoredPart) -> "PartSummary":
        covers = [member.part.label for shard in held.shards for member in shard.members if member]
        return cls(held.part.label, held.level, held.alive, covers)


class PartLocations(Struct):
    """Which nodes have each saving rank's part of one checkpoint, and which have parity over it."""

    identity: Identity
    holders: dict[int, list[int]] = {}
    parity_holders: dict[int, list[int]] = {}
    # The writer's nonce. Parts from before the root was replaced by a backup may have the same identity.
    writer: str = ""


@dataclass
class NodeCopies:
    """What all nodes together hold of one checkpoint."""

    label: PartLabel
    where: PartLocations
    alive: bool = False
    healthy: bool = True
    manifest: str | None = None
    # The saving ranks whose parts each level has, or has parity over.
    ranks: dict[str, set[int]] = field(default_factory=dict)

    @property
    def fault(self) -> str | None:
        """Why the nodes cannot complete the checkpoint. None does not prove that the parity suffices."""
        known = self.where.holders.keys() | self.where.parity_holders.keys()
        if lost := [rank for rank in range(self.label.world_size) if rank not in known]:
            return f"no node has the part of rank {some_of(lost)}; it never finished, or too many nodes were lost"
        return None if self.manifest else "it never finished"


def group_by_checkpoint(nodes: Mapping[int, Iterable[PartSummary]], run: RunListing) -> dict[Identity, NodeCopies]:
    """Group the nodes' parts by checkpoint. Parts that are not of `run`, as those of a deleted root, are left out."""
    found: dict[Identity, NodeCopies] = {}
    for node, summaries in nodes.items():
        for summary in summaries:
            label, covers = summary.label, summary.covers
            if not run.has_seen(label.identity) or run.disowns(label.identity, label.writer):
                continue
            where = PartLocations(label.identity, writer=label.writer)
            copies = found.setdefault(label.identity, NodeCopies(label, where))
            copies.alive |= summary.alive
            copies.ranks.setdefault(summary.level, set()).add(label.rank)
            for known, places in [(label, copies.where.holders), *((c, copies.where.parity_holders) for c in covers)]:
                if known is not label:
                    copies.ranks.setdefault(PEER, set()).add(known.rank)
                copies.healthy &= known.healthy
                copies.manifest = copies.manifest or known.manifest
                if node not in places.setdefault(known.rank, []):
                    places[known.rank].append(node)
    return found


def newer_than_root(
    run: RunListing, parts: Iterable[Identity], seen_commits: Iterable[tuple[Identity, Identity]]
) -> set[Identity]:
    """The parts whose writers saw a claim or a commit that the root lacks, since an older copy has replaced it."""
    if run.record is None or run.damage:
        return set()
    commits = [*(found.identity for found in run.own), *run.history.deleted]
    newest = max(map(order_of, commits), default=(0, 0))
    later = {part for part in parts if part.epoch > run.record.epoch}
    later |= {part for part, committed in seen_commits if order_of(committed) > newest}
    return {part for part in later if part.run == run.record.run}
