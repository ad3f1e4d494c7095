"""From what each node holds to the checkpoints that may be completed. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from waypost.checkpoint.levels.parts import Held, Label
from waypost.checkpoint.reports import PEER
from waypost.errors import some_of
from waypost.universal_format.manifest import Identity, order_of
from waypost.universal_format.run_listing import Run


class PartSummary(Struct, frozen=True, array_like=True):
    """As much of a `Held` as every node can tell rank 0."""

    label: Label
    level: str
    alive: bool
    # The parts that its parity covers.
    covers: list[Label]

    @classmethod
    def of(cls, held: Held) -> "PartSummary":
        covers = [member.part.label for shard in held.shards for member in shard.members if member]
        return cls(held.part.label, held.level, held.alive, covers)


class PartLocations(Struct):
    """Which nodes have each saving rank's part of one checkpoint, and which have parity over it."""

    identity: Identity
    holders: dict[int, list[int]] = {}
    keepers: dict[int, list[int]] = {}
    # A disowned writer's parts may have the same identity.
    writer: str = ""


@dataclass
class Copies:
    """One checkpoint, as the nodes' shelves have it."""

    label: Label
    where: PartLocations
    alive: bool = False
    healthy: bool = True
    manifest: str | None = None
    # The saving ranks whose parts each level has, or has parity over.
    ranks: dict[str, set[int]] = field(default_factory=dict)

    @property
    def fault(self) -> str | None:
        """Why the nodes cannot complete it. That there is no reason does not prove that the parity suffices."""
        known = self.where.holders.keys() | self.where.keepers.keys()
        if lost := [rank for rank in range(self.label.world_size) if rank not in known]:
            return f"no node has the part of rank {some_of(lost)}; it never finished, or too many nodes were lost"
        return None if self.manifest else "it never finished"


def collate(nodes: Mapping[int, Iterable[PartSummary]], run: Run) -> dict[Identity, Copies]:
    """The checkpoints of `run` alone: what belongs to a root that was deleted must never come back."""
    found: dict[Identity, Copies] = {}
    for node, sightings in nodes.items():
        for label, level, alive, covers in ((s.label, s.level, s.alive, s.covers) for s in sightings):
            if not run.has_seen(label.identity) or run.disowns(label.identity, label.writer):
                continue
            copies = found.setdefault(label.identity, Copies(label, PartLocations(label.identity, writer=label.writer)))
            copies.alive |= alive
            copies.ranks.setdefault(level, set()).add(label.rank)
            for known, places in [(label, copies.where.holders), *((c, copies.where.keepers) for c in covers)]:
                if known is not label:
                    copies.ranks.setdefault(PEER, set()).add(known.rank)
                copies.healthy &= known.healthy
                copies.manifest = copies.manifest or known.manifest
                if node not in places.setdefault(known.rank, []):
                    places[known.rank].append(node)
    return found


def outrun(run: Run, parts: Iterable[Identity], witnesses: Iterable[tuple[Identity, Identity]]) -> set[Identity]:
    """The parts whose writers saw a claim or a commit that the root lacks: it was replaced by an older copy."""
    if run.record is None or run.damage:
        return set()
    commits = [*(found.identity for found in run.own), *run.history.deleted]
    newest = max(map(order_of, commits), default=(0, 0))
    later = {part for part in parts if part.epoch > run.record.epoch}
    later |= {part for part, committed in witnesses if order_of(committed) > newest}
    return {part for part in later if part.run == run.record.run}
