"""Working out, from summaries of what each node holds, which checkpoints the nodes may complete. It does no I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from waypost.checkpoint.levels.parts import PartLabel, StoredPart
from waypost.checkpoint.reports import PEER
from waypost.errors import some_of
from waypost.universal_format.manifest import Identity, order_of
from waypost.universal_format.run_listing import RunListing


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
        for label, level, alive, covers in ((s.label, s.level, s.alive, s.covers) for s in summaries):
            if not run.has_seen(label.identity) or run.disowns(label.identity, label.writer):
                continue
            copies = found.setdefault(
                label.identity, NodeCopies(label, PartLocations(label.identity, writer=label.writer))
            )
            copies.alive |= alive
            copies.ranks.setdefault(level, set()).add(label.rank)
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
