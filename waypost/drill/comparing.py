"""Where two runs differ at one checkpoint: in what was saved, on any rank, or in what was not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from waypost.drill.records import Variable
from waypost.drill.runs import Point
from waypost.reshard.diff import Difference, Tolerance, compare_tensors
from waypost.reshard.formats.native import stored_tensor
from waypost.universal_format.manifest import GROUPS_KEY, TensorEntry
from waypost.universal_format.reader import RankView, ShardedReader
from waypost.universal_format.storage import LocalStorage
from waypost.universal_format.values import TAG

_WITH_PAIRS = ("dict", "ordered_dict", "counter", "namespace", "simple_namespace")


class Saved(NamedTuple):
    name: str
    # None for what the ranks share.
    rank: int | None
    what: str


class Unsaved(NamedTuple):
    rank: int
    variable: Variable
    # Whether the restarted run lacks it.
    is_missing: bool = False

    @property
    def key(self) -> tuple[int, str, str]:
        return self.rank, self.variable.where, self.variable.name


@dataclass
class Gap:
    """At one checkpoint."""

    step: int | None
    # Plain values come first: a counter or a learning rate says more than the weights that follow from it.
    saved: list[Saved] = field(default_factory=list)
    unsaved: list[Unsaved] = field(default_factory=list)
    # Which of the global ones. Many a program leaves one unseeded that it never uses, so alone they decide nothing.
    generators: list[str] = field(default_factory=list)
    # What was compared.
    names: set[str] = field(default_factory=set)
    variables: set[tuple[int, str, str]] = field(default_factory=set)


@dataclass(frozen=True)
class Comparer:
    ignore: Sequence[str]
    tolerance: Tolerance | None

    def gap(self, first: Point, second: Point) -> Gap:
        """Both are of the same number of ranks. The second's variables are the ones that are listed."""
        gap = Gap(first[0].step)
        ours, theirs = (ShardedReader(LocalStorage(point[0].copy), "") for point in (first, second))
        per_rank = {*ours.manifest.per_rank, *theirs.manifest.per_rank}
        values: list[Saved] = []
        for rank, (one, other) in enumerate(zip(first, second, strict=True)):
            sides = (ours, ours.view(rank)), (theirs, theirs.view(rank))
            for name in sides[0][1].entries | sides[1][1].entries:
                if (not rank or name in per_rank) and not self._ignores(name):
                    gap.names.add(name)
                    found = values if name in sides[0][1].values else gap.saved
                    whose = rank if name in per_rank and len(first) > 1 else None
                    found += (Saved(part, whose, what) for part, what in self._entry(name, *sides))
            before, after = (reader.own_index(rank).generators for reader in (ours, theirs))
            gap.generators += [kind for kind in before if before[kind] != after.get(kind)]
            known = {Unsaved(rank, variable).key: variable for variable in one.variables}
            # One that only a run from the start has, such as the last evaluation's, is not state.
            for unsaved in (Unsaved(rank, variable) for variable in other.variables if variable.role != "loader"):
                if unsaved.key in known and not self._leaves_out(unsaved.variable):
                    gap.variables.add(unsaved.key)
                    gap.unsaved += [] if self.gather_decide(known[unsaved.key], unsaved.variable) else [unsaved]
        gap.saved[:0], gap.generators = values, sorted(set(gap.generators))
        return gap

    def vanished(self, at_kill: Point, straight: Point, resumed: Point) -> list[Unsaved]:
        """What the straight run made before the kill and has changed since, and the resumed one lacks.

        Such is an average that is begun at a certain step. What is merely left over stands still.
        """
        found = []
        for before, one, other in zip(at_kill, straight, resumed, strict=True):
            earlier = {(variable.where, variable.name): variable for variable in before.variables}
            places = {(variable.where, variable.name) for variable in other.variables}
            for variable in one.variables:
                place = variable.where, variable.name
                has_changed = earlier.get(place, variable).digest != variable.digest
                if not has_changed or place in places or self._leaves_out(variable):
                    continue
                # An object with two names is listed under the first, which the resumed run may lack.
                if not any(self.gather_decide(variable, twin) for twin in other.variables):
                    found.append(Unsaved(one.rank, variable, is_missing=True))
        return found

    def gather_decide(self, first: Variable, second: Variable) -> bool:
        if first.digest == second.digest:
            return True
        if not (self.tolerance and first.sums and second.sums) or first.exact_digest != second.exact_digest:
            return False
        # If all elements agree then so do these, so nothing is blamed wrongly.
        limit = self.tolerance.absolute * second.sums[0] + self.tolerance.relative * second.sums[2]
        return all(abs(one - other) <= limit for one, other in zip(first.sums, second.sums, strict=True))

    def _leaves_out(self, variable: Variable) -> bool:
        return any(map(self._ignores, filter(None, (variable.name, variable.within))))

    def _ignores(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in self.ignore)

    def _entry(self, name: str, *sides: tuple[ShardedReader, RankView]) -> Iterator[tuple[str, str]]:
        entries = [view.entries.get(name) for _, view in sides]
        if None in entries:
            yield name, f"only the {'second' if entries[0] is None else 'first'} run has it"
        elif type(entries[0]) is not type(entries[1]):
            yield name, "it is a tensor in one run only"
        elif isinstance(entries[0], TensorEntry):
            first, second = (stored_tensor(reader, view, name) for reader, view in sides)
            if isinstance(outcome := compare_tensors(name, first, second, self.tolerance), Difference):
                yield name, outcome.what
        else:
            yield from self._values(name, sides[0][1].values[name], sides[1][1].values[name])

    def _values(self, name: str, first: Any, second: Any) -> Iterator[tuple[str, str]]:
        name = re.sub(rf"/{GROUPS_KEY}/(\d+)-[0-9a-f]+/options$", rf"/{GROUPS_KEY}/\1", name)
        if first == second or self._ignores(name):
            return
        first, second = _unwrapped(first), _unwrapped(second)
        if isinstance(first, dict) and isinstance(second, dict):
            for key in first | second:
                yield from self._values(f"{name}/{key}", first.get(key, "nothing"), second.get(key, "nothing"))
        elif not self._are_close(first, second):
            yield name, f"{str(first)[:100]} and {str(second)[:100]}"

    def _are_close(self, first: Any, second: Any) -> bool:
        first, second = _unwrapped(first), _unwrapped(second)
        if self.tolerance and isinstance(first, float) and isinstance(second, float):
            return abs(first - second) <= self.tolerance.absolute + self.tolerance.relative * abs(second)
        if isinstance(first, list) and isinstance(second, list):
            return len(first) == len(second) and all(map(self._are_close, first, second))
        if isinstance(first, dict) and isinstance(second, dict):
            return first.keys() == second.keys() and all(self._are_close(first[key], second[key]) for key in first)
        return bool(first == second)


def _unwrapped(encoded: Any) -> Any:
    if not isinstance(encoded, dict) or TAG not in encoded:
        return encoded
    return {str(key): item for key, item in encoded["v"]} if encoded[TAG] in _WITH_PAIRS else encoded["v"]
