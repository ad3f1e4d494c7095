"""Matches names to rules, and keeps count of layers and experts: which rank holds which, and whether any is missing."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate, islice, product
from typing import NamedTuple, TypeVar

from waypost.errors import MismatchError, did_you_mean, some_of
from waypost.reshard.model.contents import Contents
from waypost.reshard.spec.parameters import ParameterValues
from waypost.reshard.spec.schema import Coords, NumberSpec, Rule, Spec
from waypost.reshard.spec.syntax import Captures, Pattern
from waypost.reshard.spec.transforms import StackIndex

Value = TypeVar("Value")

_MAX_TAKEN_BY_OTHER_RULES = 1024


class Match(NamedTuple):
    rule: Rule
    # The index of the pattern that matched, in the rule's `stored` or `whole`.
    which: int
    captures: Captures


def rule_finder(rules: Iterable[Rule], stored: bool) -> Callable[[str], Match | None]:
    """A function that finds the first rule with a pattern for a name."""
    patterns = [(one.ending, one, rule, which) for rule in rules for which, one in enumerate(rule.side(stored))]

    def find(name: str) -> Match | None:
        for ending, pattern, rule, which in patterns:
            if name.endswith(ending) and (captures := pattern.match(name)) is not None:
                return Match(rule, which, captures)
        return None

    return find


def unmatched(spec: Spec, names: Sequence[str], url: str, stored: bool) -> MismatchError:
    patterns = [pattern.text for rule in spec.rules for pattern in rule.side(stored)]
    if inactive := rule_finder(spec.rules, stored)(names[0]):
        hint = f"; the rule at {inactive.rule.where} would, if `{inactive.rule.when and inactive.rule.when.text}` held"
    else:
        hint = did_you_mean(names[0], patterns).replace("did you mean", "was it meant for")
    return MismatchError(
        f"no rule of {spec.where} matches {some_of(dict.fromkeys(names), 4)} in {url}"
        + (hint or "; add a rule, or one with `drop: true`")
    )


def check_all_used(rules: Iterable[Rule], used: Collection[Rule], url: str, stored: bool) -> None:
    """Raise if a required rule matched nothing. A checkpoint with a lost stage must not pass as a smaller model."""
    # A rule may be the fallback for an earlier one with `when`, and is then rightly unused.
    taken = {pattern.text for rule in used if rule.when for pattern in rule.side(stored)}
    for rule in rules:
        if rule.flat and not stored and rule not in used and not rule.optional:
            raise MismatchError(f"{rule.where}: {url} has none of the tensors of {rule.stored[0].text}, which is a gap")
        if rule not in used and not rule.optional and (side := rule.side(stored)) and side[0].text not in taken:
            raise MismatchError(
                f"{rule.where}: {url} has nothing named like {side[0].text}, which leaves a gap; if it need not, "
                "give the rule `optional: true`"
            )


def check_count(name: str, number: NumberSpec, found: Collection[int], values: ParameterValues, url: str) -> int:
    """Check that the `found` numbers run from 0 with no gap and match the spec's `count`. Returns how many."""
    count = len(found)
    if found and max(found) >= count:
        gap = next(at for at in range(count) if at not in found)
        raise MismatchError(f"{number.where}: {url} has no {name} {gap}, which leaves a gap")
    if found and number.count and number.count.is_known(values) and (wanted := number.count.count(values)) != count:
        expected = f"`{number.count.text}` is {wanted}"
        raise MismatchError(f"{number.where}: {url} has {count} of {name}, and {expected}; is a file missing?")
    return count


class RankPlacement:
    """Assigns layers or experts to ranks in consecutive blocks, one for each coordinate along the axes of `over`."""

    def __init__(self, spec: Spec, number: NumberSpec, degrees: Sequence[int]) -> None:
        self._number, self._indexes = number, [spec.ranks.index(axis) for axis in number.over]
        self.blocks = list(product(*(range(degrees[index]) for index in self._indexes)))

    def block_of(self, coords: Coords) -> Coords:
        return tuple(coords[index] for index in self._indexes)

    def given_sizes(self, values: ParameterValues) -> list[int] | None:
        sizes = self._number.sizes
        return sizes.counts(values, 0) if sizes and sizes.is_known(values) else None

    def starts(self, sizes: Sequence[int]) -> Mapping[Coords, int]:
        return dict(zip(self.blocks, accumulate(sizes, initial=0), strict=False))

    def places(self, name: str, count: int, values: ParameterValues) -> list[tuple[dict[str, int], int]]:
        """For each of `count` layers or experts: its coordinates by axis, and its number on those ranks."""
        number, blocks = self._number, len(self.blocks)
        sizes = self.given_sizes(values) or [count // blocks] * blocks
        if len(sizes) != blocks or sum(sizes) != count:
            how = f"as {sizes}" if self.given_sizes(values) else "evenly"
            hint = f"; --set {number.sizes.text}=A,B,... gives each its count" if number.sizes else ""
            ranks = f"{blocks} ({' x '.join(number.over)})"
            raise MismatchError(f"{number.where}: {count} of {name} cannot be dealt {how} to {ranks}{hint}")
        starts = self.starts(sizes)
        return [
            (dict(zip(number.over, block, strict=True)), at if number.local else starts[block] + at)
            for block, size in zip(self.blocks, sizes, strict=True)
            for at in range(size)
        ]


class NumberTracker:
    """Records the numbers that each rule was applied to, to find missing tensors and to sort the results."""

    def __init__(self, spec: Spec, *, reading: bool) -> None:
        self._spec, self._reading = spec, reading
        # The numbers that have a tensor, by rule, names of its numbered captures, and values of its other captures.
        self._found: dict[tuple[Rule, tuple[str, ...], tuple[tuple[str, str | int], ...]], set[StackIndex]] = {}
        # Set this before any name is made, if `in_order` should sort.
        self.sorts = False
        self._numbers_in: dict[str, list[tuple[str, int]]] = {}

    def count(self, rule: Rule, captures: Captures, indexes: Iterable[StackIndex]) -> None:
        """Record one application of a rule. `indexes` are the items of the rule's stack, if it has one."""
        keys = tuple([key for key in self._spec.numbers if key in captures or key in rule.stack])
        if not keys or rule.tie:
            return
        others = tuple(sorted([item for item in captures.items() if item[0] not in keys]))
        for index in indexes:
            if len(index) == len(rule.stack):
                numbers = captures | dict(zip(rule.stack, index, strict=True)) if index else captures
                if (found := self._found.get((rule, keys, others))) is None:
                    found = self._found[rule, keys, others] = set()
                found.add(tuple([int(numbers[key]) for key in keys]))

    def check(self, rules: Sequence[Rule], values: ParameterValues, contents: Contents) -> None:
        """Check that every layer has each tensor that another layer has, unless the rule is optional."""
        seen: dict[str, set[int]] = {name: set() for name in self._spec.numbers}
        for (_, keys, _), found in self._found.items():
            for key, numbers in zip(keys, zip(*found, strict=True), strict=True):
                seen[key].update(numbers)
        counts = {key: check_count(key, self._spec.numbers[key], seen[key], values, contents.url) for key in seen}
        reported, find = set(), rule_finder(rules, self._reading)
        for (rule, keys, others), found in self._found.items():
            pattern = rule.side(self._reading)[0]
            lacking = (at for at in product(*(range(counts[key]) for key in keys)) if at not in found)
            for numbers in islice(lacking, 0 if rule in reported or rule.some_layers else _MAX_TAKEN_BY_OTHER_RULES):
                captures = dict((*zip(keys, numbers, strict=True), *others))
                if (match := find(pattern.fill(captures))) and match.rule is not rule:
                    continue
                which = ", ".join(f"{key} {value}" for key, value in captures.items())
                gap = f"{contents.url} has no {pattern.text} for {which}, as it has for others"
                if not rule.may_have_gaps:
                    advice = "if it need not, give the rule `optional: true`"
                    raise MismatchError(f"{rule.where}: {gap}, which leaves a gap; {advice}")
                contents.note(gap)
                reported.add(rule)
                break

    def name(self, pattern: Pattern, captures: Captures) -> str:
        """Fill in the pattern, and remember the name's numbers for `in_order`."""
        name = pattern.fill(captures)
        if self.sorts and name not in self._numbers_in:
            self._numbers_in[name] = pattern.numbers_in(captures)
        return name

    def in_order(self, named: dict[str, Value]) -> dict[str, Value]:
        """Sort layer by layer, as modules list their parameters, since torch's optimizers load by position."""
        if not self.sorts:
            return named
        first: dict[str, int] = {}
        keys = []
        for at, name in enumerate(named):
            key: list[int] = []
            for before, number in self._numbers_in.get(name, ()):
                key += first.setdefault(before, at), number
            keys.append((*key, at, 0))
        names = list(named)
        return {names[key[-2]]: named[names[key[-2]]] for key in sorted(keys)}
