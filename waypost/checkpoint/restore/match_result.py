"""One rank's record of a match: which entries of the checkpoint it takes, and what is missing, skipped or wrong."""

from collections.abc import Sequence
from copy import copy
from fnmatch import fnmatchcase
from typing import Any

from waypost.checkpoint.reports import Skipped
from waypost.checkpoint.state.tree import EntryNode, tree_of
from waypost.checkpoint.state.values import decode_value
from waypost.checkpoint.state.walk import Scope
from waypost.errors import UsageError, some_of
from waypost.reshard.reader import ForeignReader
from waypost.universal_format.manifest import Entry, Path, TensorEntry, ValueEntry, name_of
from waypost.universal_format.reader import CheckpointReader
from waypost.universal_format.values import has_objects


def checked_skip(skip: str | Sequence[str]) -> list[str]:
    """The patterns of a `skip=` argument."""
    if not isinstance(skip, str | list | tuple | set | frozenset) or not all(isinstance(s, str) for s in skip):
        raise UsageError(f"skip must be a list of names or patterns, not {skip!r}")
    return [skip] if isinstance(skip, str) else list(skip)


def patterns_matching(patterns: Sequence[str], path: Path) -> set[str]:
    """The patterns of `skip=` that match `path` or one of its parents."""
    names = [name_of(path[:length]) for length in range(1, len(path) + 1)]
    return {pattern for pattern in patterns for name in names if name == pattern or fnmatchcase(name, pattern)}


class MatchResult:
    """Filled in by the `Matcher`. The constructor reads from the store, and no method does."""

    def __init__(self, reader: CheckpointReader, rank: int, world_size: int, skip: Sequence[str]) -> None:
        self.reader, self.rank, self.world_size, self.skip_patterns = reader, rank, world_size, skip
        self._same_size = reader.manifest.world_size == world_size
        self.view = reader.view(rank if self._same_size else 0)
        self.root = tree_of(self.view.entries.values())
        self.used: set[str] = set()
        # The format that is read in place or was converted, such as "Trainer, .bin". Empty if a run saved it.
        converted_from = reader.manifest.producer.get("converted from", "")
        self.origin = reader.contents.format if isinstance(reader, ForeignReader) else converted_from
        self.missing: list[str] = []
        # Keys that were added to the program after the run began. They are kept although the checkpoint lacks them.
        self.gained: set[str] = set()
        # The keys that the run began with. Training has deleted those of them that the checkpoint lacks.
        self.initial = frozenset(start.keys if (start := reader.manifest.lineage.start) else ())
        # Mismatches that fail the restore even with `strict=False`.
        self.faults: list[str] = []
        # Whether one of the faults is about a value that belongs to one rank.
        self.has_per_rank_fault = False
        self.skipped: list[Skipped] = []
        self._notes: dict[str, list[str]] = {}
        self._matched_patterns: set[str] = set()
        self._per_rank = frozenset(reader.manifest.per_rank)
        aliases = [entry for entry in self.view.entries.values() if isinstance(entry, TensorEntry) and entry.alias_of]
        # The names that shared their tensor with another name when they were saved.
        self.tied = frozenset(name for entry in aliases for name in (entry.name, entry.alias_of))
        # Entries that were saved per rank, but have no copy that belongs to this rank.
        self._unplaceable: list[str] = []
        partial = any(entry.partial or not entry.everywhere for entry in reader.entries.values())
        self._held = frozenset(reader.index_of_rank(rank if self._same_size else 0).held if partial else ())

    def scratch(self) -> "MatchResult":
        """An empty result for the same checkpoint, with which entries can be read without counting as used."""
        other = copy(self)
        other.used, other.missing, other.faults, other.skipped = set(), [], [], []
        other._notes, other._unplaceable, other.skip_patterns = {}, [], ()
        return other

    def take(self, entry: Entry, scope: Scope) -> None:
        """Count `entry` as used, and check that this rank has a right to it if it was saved per rank."""
        name = entry.name
        self.used.add(name)
        owner = entry.alias_of if isinstance(entry, TensorEntry) else None
        has_its_own = self._same_size and (entry.everywhere or name in self._held)
        if not has_its_own and (name in self._per_rank or owner in self._per_rank):
            if (entry.portable and not scope.own) or scope.portable:
                whose = "rank 0's" if entry.everywhere else "one rank's"
                self.note(f"differed between ranks, and took {whose} value", name)
            else:
                self._unplaceable.append(name)

    def value_of(self, entry: Entry) -> Any:
        return decode_value(self.view.values[entry.name], entry.name)

    def has_objects(self, entry: Entry | None) -> bool:
        return isinstance(entry, ValueEntry) and has_objects(self.view.values[entry.name])

    def is_skipped(self, path: Path) -> bool:
        if not self.skip_patterns:
            return False
        matched = patterns_matching(self.skip_patterns, path)
        self._matched_patterns |= matched
        return bool(matched)

    def skip(self, path: Path, node: EntryNode | None, why: str = "skip= names it") -> None:
        self.skipped.append(Skipped(name_of(path), why))
        if node is not None:
            self.used.update(entry.name for entry in node.entries())

    def is_mine(self, node: EntryNode) -> bool:
        """Whether this rank gets `node` even if its state lacks it: yes, unless only other ranks saved it."""
        if node.entry is None or not node.entry.partial:
            return True
        return node.entry.name in self._held if self._same_size else self.world_size == 1

    def is_per_rank(self, node: EntryNode) -> bool:
        """Whether `node` is one rank's value, and not a dict that the ranks' parts make up together."""
        return node.entry is not None and (node.entry.portable or node.entry.name in self._per_rank)

    def was_held(self, node: EntryNode) -> bool:
        """Whether `node` was saved by this rank or, at another world size, by rank 0."""
        return node.entry is None or not node.entry.partial or node.entry.name in self._held

    def leave_to_owner(self, node: EntryNode) -> None:
        """Ignore a key that only another rank's dict had. At the same world size, that rank must use it."""
        if not self._same_size:
            self.used.update(entry.name for entry in node.entries())

    def note(self, what: str, name: str) -> None:
        self._notes.setdefault(what, []).append(name)

    def finish(self) -> list[str]:
        """Record the skips and faults that show only once everything is matched, and return the notes."""
        if self.skip_patterns:
            for name, entry in self.view.entries.items():
                if name not in self.used and self.is_skipped(entry.path):
                    self.skip(entry.path, self.root.find(entry.path))
        if self._unplaceable:
            self.has_per_rank_fault = True
            why = "saved per rank, and not by this one; resume on the same layout"
            if not self._same_size:
                saved_by = f"saved per rank by {self.reader.manifest.world_size} rank(s)"
                why = f"{saved_by}, which cannot be dealt out to {self.world_size}; resume at the same world size"
            advice = "leave it out with skip=, or mark it as waypost.RankIndependent if any rank's will do"
            self.faults.append(f"{some_of(self._unplaceable)}: {why}, {advice}")
        for pattern in self.skip_patterns:
            if pattern not in self._matched_patterns:
                self.note("in skip= but matched no name on this rank", pattern)
        return [f"{some_of(names)}: {what}" for what, names in self._notes.items()]
