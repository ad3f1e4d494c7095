"""The account that one rank keeps of a restore: what it takes from the checkpoint, and what it does not."""

from collections.abc import Sequence
from copy import copy
from fnmatch import fnmatchcase
from typing import Any

from waypost.checkpoint.reports import Skipped
from waypost.checkpoint.state.tree import Node, tree_of
from waypost.checkpoint.state.values import decode_value
from waypost.checkpoint.state.walk import Scope
from waypost.errors import some_of
from waypost.universal_format.manifest import Entry, Path, TensorEntry, name_of
from waypost.universal_format.reader import Reader


class MatchResult:
    """Making one reads from the store; using it does not."""

    def __init__(self, reader: Reader, rank: int, world_size: int, skip: Sequence[str] = ()) -> None:
        self.reader, self._world_size, self._patterns = reader, world_size, skip
        self._same_size = reader.manifest.world_size == world_size
        self.view = reader.view(rank if self._same_size else 0)
        self.root = tree_of(self.view.entries.values())
        self.used: set[str] = set()
        self.missing: list[str] = []
        # The keys that the program has gained since the run began. They stay although the checkpoint lacks them.
        self.gained: set[str] = set()
        # The keys that the run began with. Training has deleted those of them that the checkpoint lacks.
        self.initial = frozenset(start.keys if (start := reader.manifest.lineage.start) else ())
        # Mismatches that not even a lenient restore can go on with.
        self.faults: list[str] = []
        # Whether one of the faults is about a value that belongs to one rank.
        self.has_per_rank_fault = False
        self.skipped: list[Skipped] = []
        self._notes: dict[str, list[str]] = {}
        self._matched_patterns: set[str] = set()
        self._per_rank = frozenset(reader.manifest.per_rank)
        aliases = [entry for entry in self.view.entries.values() if isinstance(entry, TensorEntry) and entry.alias_of]
        # The names whose tensor had another name too.
        self.tied = frozenset(name for entry in aliases for name in (entry.name, entry.alias_of))
        self._stranded: list[str] = []
        partial = any(entry.partial or not entry.everywhere for entry in reader.entries.values())
        self._held = frozenset(reader.own_index(rank if self._same_size else 0).held if partial else ())

    def scratch(self) -> "MatchResult":
        """A ledger of the same checkpoint, for looking at it without taking anything."""
        other = copy(self)
        other.used, other.missing, other.faults, other.skipped = set(), [], [], []
        other._notes, other._stranded, other._patterns = {}, [], ()
        return other

    def take(self, entry: Entry, scope: Scope) -> None:
        name = entry.name
        self.used.add(name)
        owner = entry.alias_of if isinstance(entry, TensorEntry) else None
        has_its_own = self._same_size and (entry.everywhere or name in self._held)
        if not has_its_own and (name in self._per_rank or owner in self._per_rank):
            if (entry.portable and not scope.own) or scope.portable:
                whose = "rank 0's" if entry.everywhere else "one rank's"
                self.note(f"differed between ranks, and took {whose} value", name)
            else:
                self._stranded.append(name)

    def value_of(self, entry: Entry) -> Any:
        return decode_value(self.view.values[entry.name], entry.name)

    @property
    def skips(self) -> bool:
        return bool(self._patterns)

    def is_skipped(self, path: Path) -> bool:
        if not self._patterns:
            return False
        names = [name_of(path[:length]) for length in range(1, len(path) + 1)]
        matched = {skip for skip in self._patterns for name in names if name == skip or fnmatchcase(name, skip)}
        self._matched_patterns |= matched
        return bool(matched)

    def skip(self, path: Path, node: Node | None, why: str = "skip= names it") -> None:
        self.skipped.append(Skipped(name_of(path), why))
        if node is not None:
            self.used.update(entry.name for entry in node.entries())

    def is_mine(self, node: Node) -> bool:
        """Whether a rank whose state says nothing about it should have what only some of the saving ranks had."""
        if node.entry is None or not node.entry.partial:
            return True
        return node.entry.name in self._held if self._same_size else self._world_size == 1

    def is_per_rank(self, node: Node) -> bool:
        """Whether it is one rank's value, and not a dict that the ranks' parts make up together."""
        return node.entry is not None and (node.entry.portable or node.entry.name in self._per_rank)

    def was_held(self, node: Node) -> bool:
        """Whether the rank whose copies this one takes had it."""
        return node.entry is None or not node.entry.partial or node.entry.name in self._held

    def pass_over(self, node: Node) -> None:
        """Another rank's part of a value of which any rank's will do. At the same size that rank takes it."""
        if not self._same_size:
            self.used.update(entry.name for entry in node.entries())

    def note(self, what: str, name: str) -> None:
        self._notes.setdefault(what, []).append(name)

    def close(self) -> list[str]:
        """Settle what can only be said at the end, and return the notes."""
        if self._patterns:
            for name, entry in self.view.entries.items():
                if name not in self.used and self.is_skipped(entry.path):
                    self.skip(entry.path, self.root.find(entry.path))
        self.has_per_rank_fault |= bool(self._stranded)
        if self._stranded and self._same_size:
            self.faults.append(
                f"{some_of(self._stranded)}: saved per rank, and not by this one; resume on the same layout, leave it "
                "out with skip=, or mark it as waypost.RankIndependent if any rank's will do"
            )
        elif self._stranded:
            self.faults.append(
                f"{some_of(self._stranded)}: saved per rank by {self.reader.manifest.world_size} rank(s), which "
                f"cannot be dealt out to {self._world_size}; resume at the same world size, leave it out with skip=, "
                "or mark it as waypost.RankIndependent if any rank's will do"
            )
        for pattern in self._patterns:
            if pattern not in self._matched_patterns:
                self.note("in skip= but matched no name on this rank", pattern)
        return [f"{some_of(names)}: {what}" for what, names in self._notes.items()]
