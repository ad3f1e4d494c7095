"""What the numbers of layers and experts show: a tensor that one of them lacks, and the order of the names."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, islice, product
from typing import TypeVar

from waypost.errors import MismatchError
from waypost.reshard.model.contents import Contents
from waypost.reshard.spec.matching import find_rule, side_of
from waypost.reshard.spec.model import Number, Rule, Seat, Spec
from waypost.reshard.spec.parameters import Parameters
from waypost.reshard.spec.patterns import Captures, Pattern
from waypost.reshard.spec.steps import Index

Value = TypeVar("Value")

_MAX_TAKEN_BY_OTHER_RULES = 1024


def check_count(name: str, number: Number, found: Collection[int], values: Parameters, url: str) -> int:
    """How many there are, once they are known to count from 0 without a gap."""
    count = len(found)
    if found and max(found) >= count:
        gap = next(at for at in range(count) if at not in found)
        raise MismatchError(f"{number.where}: {url} has no {name} {gap}, which leaves a gap")
    if found and number.count and number.count.is_known(values) and (wanted := number.count.count(values)) != count:
        raise MismatchError(
            f"{number.where}: {url} has {count} of {name}, and `{number.count.text}` is {wanted}; is a file missing?"
        )
    return count


class Dealing:
    """How the values of one number lie in blocks, one for each position along its axes."""

    def __init__(self, spec: Spec, number: Number, degrees: Sequence[int]) -> None:
        self._number, self._indexes = number, [spec.ranks.index(axis) for axis in number.over]
        self.blocks = list(product(*(range(degrees[index]) for index in self._indexes)))

    def block_of(self, seat: Seat) -> Seat:
        return tuple(seat[index] for index in self._indexes)

    def given_sizes(self, values: Parameters) -> list[int] | None:
        sizes = self._number.sizes
        return sizes.counts(values, 0) if sizes and sizes.is_known(values) else None

    def starts(self, sizes: Sequence[int]) -> Mapping[Seat, int]:
        return dict(zip(self.blocks, accumulate(sizes, initial=0), strict=False))

    def places(self, name: str, count: int, values: Parameters) -> list[tuple[dict[str, int], int]]:
        """For each value, its positions and the number that it has there."""
        number, blocks = self._number, len(self.blocks)
        sizes = self.given_sizes(values) or [count // blocks] * blocks
        if len(sizes) != blocks or sum(sizes) != count:
            how = f"as {sizes}" if self.given_sizes(values) else "evenly"
            hint = f"; --set {number.sizes.text}=A,B,... gives each its count" if number.sizes else ""
            raise MismatchError(
                f"{number.where}: {count} of {name} cannot be dealt {how} to {blocks} ({' x '.join(number.over)}){hint}"
            )
        starts = self.starts(sizes)
        return [
            (dict(zip(number.over, block, strict=True)), at if number.local else starts[block] + at)
            for block, size in zip(self.blocks, sizes, strict=True)
            for at in range(size)
        ]


class Numbering:
    def __init__(self, spec: Spec, *, reading: bool) -> None:
        self._spec, self._reading = spec, reading
        # By rule, its numbers' names and its other captures: the numbers that there are tensors for.
        self._found: dict[tuple[Rule, tuple[str, ...], tuple[tuple[str, str | int], ...]], set[Index]] = {}
        self._numbers_in: dict[str, list[tuple[str, int]]] = {}

    def count(self, rule: Rule, captures: Captures, indexes: Iterable[Index]) -> None:
        """`indexes` are the items of the rule's stack, if it has one."""
        keys = tuple(key for key in self._spec.numbers if key in captures or key in rule.stack)
        if not keys or rule.tie:
            return
        others = tuple(sorted((key, value) for key, value in captures.items() if key not in keys))
        for index in indexes:
            if len(index) == len(rule.stack):
                numbers = captures | dict(zip(rule.stack, index, strict=True))
                self._found.setdefault((rule, keys, others), set()).add(tuple(int(numbers[key]) for key in keys))

    def check(self, rules: Sequence[Rule], values: Parameters, contents: Contents) -> None:
        """What one layer has, every layer must have, unless the rule is optional."""
        seen: dict[str, set[int]] = {name: set() for name in self._spec.numbers}
        for (_, keys, _), found in self._found.items():
            for key, numbers in zip(keys, zip(*found, strict=True), strict=True):
                seen[key].update(numbers)
        counts = {key: check_count(key, self._spec.numbers[key], seen[key], values, contents.url) for key in seen}
        reported = set()
        for (rule, keys, others), found in self._found.items():
            pattern = side_of(rule, self._reading)[0]
            lacking = (at for at in product(*(range(counts[key]) for key in keys)) if at not in found)
            for numbers in islice(lacking, 0 if rule in reported else _MAX_TAKEN_BY_OTHER_RULES):
                captures = dict((*zip(keys, numbers, strict=True), *others))
                if (taker := find_rule(rules, pattern.fill(captures), self._reading)) and taker.rule is not rule:
                    continue
                which = ", ".join(f"{key} {value}" for key, value in captures.items())
                gap = f"{contents.url} has no {pattern.text} for {which}, as it has for others"
                if not rule.may_have_gaps:
                    raise MismatchError(
                        f"{rule.where}: {gap}, which leaves a gap; if it need not, give the rule `optional: true`"
                    )
                contents.note(gap)
                reported.add(rule)
                break

    def name(self, pattern: Pattern, captures: Captures) -> str:
        if (name := pattern.fill(captures)) not in self._numbers_in:
            self._numbers_in[name] = pattern.numbers_in(captures)
        return name

    def in_order(self, named: Mapping[str, Value]) -> dict[str, Value]:
        """Layer after layer, as modules list their parameters, since torch's optimizers load by position."""
        first: dict[str, int] = {}
        keys = {}
        for at, name in enumerate(named):
            steps = [(first.setdefault(before, at), number) for before, number in self._numbers_in.get(name, ())]
            keys[name] = [*steps, (at, 0)]
        return {name: named[name] for name in sorted(named, key=keys.__getitem__)}
