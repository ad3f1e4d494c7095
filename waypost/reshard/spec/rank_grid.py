"""A rule's placements: joining the ranks' parts of a tensor, and dealing a tensor out to the ranks."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from waypost.errors import MismatchError
from waypost.reshard.model.arithmetic import average, replicated
from waypost.reshard.model.tensors import Tensor, concat
from waypost.reshard.spec.schema import AVERAGED, FIRST, LAST, REPLICATED, UNIQUE, Coords, Rule, Split
from waypost.reshard.spec.syntax import Values
from waypost.reshard.spec.transforms import MAX_PIECES, length_of, proportions, shares_of

_Placements = Sequence[tuple[str, str | Split]]


class _Join(NamedTuple):
    """How to join tensors along one rank axis. Each part has its file, and is one rank's tensor or another join."""

    placement: str | Split
    parts: list[tuple[str, "Coords | _Join"]]


class _Deal(NamedTuple):
    """How to deal a tensor out: the cuts to make in turn, each with its count, and which piece each rank gets."""

    cuts: list[tuple[Split, int]]
    pieces: list[tuple[Coords, int]]


def _positions(placement: str | Split, degree: int, only: int) -> Sequence[int]:
    if placement in (FIRST, LAST, UNIQUE):
        return [0 if placement == FIRST else degree - 1 if placement == LAST else only]
    return range(degree)


class RankGrid:
    """The rank axes of a spec, with the number of ranks along each.

    The experts of a rule lie on the ranks in only a few ways, so each way is worked out and checked once.
    """

    def __init__(self, axes: Sequence[str], degrees: Sequence[int], values: Values) -> None:
        self.axes, self.degrees, self.values = axes, degrees, values
        self._joins: dict[object, Coords | _Join] = {}
        self._deals: dict[object, _Deal] = {}
        self._sections: dict[object, list[list[int]]] = {}
        self._pieces: dict[object, list[int]] = {}

    def join(
        self, rule: Rule, held: dict[Coords, Tensor], files: dict[Coords, str], what: str, lenient: bool
    ) -> Tensor:
        """Join what the ranks hold. With `lenient` a replica may be missing, as when one DP rank keeps a slot."""
        if (plan := self._joins.get(key := (rule, lenient, *held))) is None:
            plan = self._joins[key] = self._plan_join(list(rule.placements.items()), sorted(held), files, what, lenient)
        return self._joined(plan, held, what)

    def _joined(self, plan: Coords | _Join, held: dict[Coords, Tensor], what: str) -> Tensor:
        if not isinstance(plan, _Join):
            return held[plan]
        if isinstance(plan.placement, Split):
            return self._join_split(plan.placement, [self._joined(part, held, what) for _, part in plan.parts], what)
        copies = [(where, self._joined(part, held, what)) for where, part in plan.parts]
        return average(copies, what) if plan.placement == AVERAGED else replicated(copies, what)

    def _plan_join(
        self, placements: _Placements, ranks: list[Coords], files: dict[Coords, str], what: str, lenient: bool
    ) -> Coords | _Join:
        if not placements:
            return ranks[0]
        (axis, placement), index = placements[0], self.axes.index(placements[0][0])
        degree, some = self.degrees[index], ranks[0]
        by_position: dict[int, list[Coords]] = {}
        for coords in ranks:
            by_position.setdefault(coords[index], []).append(coords)
        wanted = _positions(placement, degree, next(iter(by_position)))
        if extra := by_position.keys() - {*wanted}:
            where, owner = files[by_position[min(extra)][0]], f"{axis} rank {wanted[0]}"
            raise MismatchError(f"{what} is in {where}, and the rule gives it to only {owner}, so that is an overlap")
        if (missing := {*wanted} - by_position.keys()) and not (lenient and placement == REPLICATED):
            where = files[(*some[:index], min(missing), *some[index + 1 :])]
            hint = f"; if only one stage has it, write `{axis}: first` or `last`" if placement == REPLICATED else ""
            raise MismatchError(f"{what} is missing from {where}, which leaves a gap{hint}")
        parts = [
            (files[group[0]], self._plan_join(placements[1:], group, files, what, lenient))
            for group in by_position.values()
        ]
        return parts[0][1] if len(parts) == 1 and placement != AVERAGED else _Join(placement, parts)

    def distribute(
        self, rule: Rule, tensor: Tensor, fixed: Mapping[str, int], what: str
    ) -> list[tuple[Coords, Tensor]]:
        """Each rank's part of `tensor`. `fixed` has the coordinates that its layer or expert number decides."""
        if (deal := self._deals.get(key := (rule, *fixed.items()))) is None:
            deal = self._deals[key] = self._plan_deal(rule, fixed)
        pieces = [tensor]
        for split, count in deal.cuts:
            pieces = [part for piece in pieces for part in self._parts(split, piece, count, what)]
        return [(coords, pieces[at]) for coords, at in deal.pieces]

    def _plan_deal(self, rule: Rule, fixed: Mapping[str, int]) -> _Deal:
        cuts = []
        shards: list[tuple[dict[str, int], int]] = [({}, 0)]
        for axis, placement in rule.placements.items():
            positions = _positions(placement, self.degrees[self.axes.index(axis)], fixed.get(axis, 0))
            if isinstance(placement, Split) and (count := len(positions)) > 1:
                cuts.append((placement, count))
                shards = [(coords | {axis: at}, piece * count + at) for coords, piece in shards for at in positions]
            else:
                shards = [(coords | {axis: at}, piece) for coords, piece in shards for at in positions]
        return _Deal(cuts, [(tuple(coords[axis] for axis in self.axes), piece) for coords, piece in shards])

    def signature(self, rule: Rule) -> str:
        """A key that two rules share only if they make the same tensors, in the same order, from the same inputs."""
        cut = {axis for axis, degree in zip(self.axes, self.degrees, strict=True) if degree > 1}
        spread = [(at, how) for at, how in rule.placements.items() if at in cut and how not in (FIRST, LAST, UNIQUE)]
        transforms = (
            rule.transpose,
            rule.flatten,
            rule.fuse,
            rule.pad,
            rule.rotary,
            rule.cast,
            rule.flat and rule.where,
        )
        stack = [*rule.stack.values()], rule.stored_is_stacked
        return repr((spread, stack, len(rule.named), len(rule.stored), transforms, rule.rotary_rows))

    def _parts(self, split: Split, tensor: Tensor, count: int, what: str) -> list[Tensor]:
        length = length_of(tensor, split.axis, what)
        if (sizes := self._pieces.get(key := (split, length, count))) is None:
            sizes = self._pieces[key] = list(chain(*self._sizes(split, length, count, what)))
        pieces = tensor.split(split.axis, sizes)
        return pieces if len(pieces) == count else [concat(pieces[at::count], split.axis) for at in range(count)]

    def _join_split(self, split: Split, parts: list[Tensor], what: str) -> Tensor:
        lengths = [length_of(part, split.axis, what) for part in parts]
        if (cuts := self._sections.get(key := (split, *lengths))) is None:
            cuts = self._sections[key] = self._sections_held(split, lengths, what)
        if len(cuts[0]) == 1:
            return concat(parts, split.axis)
        pieces = [part.split(split.axis, cut) for part, cut in zip(parts, cuts, strict=True)]
        return concat(list(chain(*zip(*pieces, strict=True))), split.axis)

    def _sections_held(self, split: Split, lengths: list[int], what: str) -> list[list[int]]:
        """For each rank, which holds that length of the split axis, how much of it is of each section."""
        is_even = split.uneven is None and split.sizes is None
        if split.uneven == "any" or (is_even and len(set(lengths)) == 1):
            if is_even and split.units and split.units.is_known(self.values):  # reveals a lost last rank
                self._sizes(split, sum(lengths), len(lengths), what)
            ratios = proportions(split.sections, self.values)
            cuts = [shares_of(length, ratios, what) for length in lengths]
        else:
            sizes = [] if is_even else self._sizes(split, sum(lengths), len(lengths), what)
            cuts = [list(cut) for cut in zip(*sizes, strict=True)]
            if list(map(sum, cuts)) != lengths:
                raise MismatchError(
                    f"the ranks hold {lengths} of axis {split.axis} of {what}, which is not how the rule cuts it; "
                    "if that is right, give `uneven: any`"
                )
        return cuts

    def _sizes(self, split: Split, length: int, count: int, what: str) -> list[list[int]]:
        """For each section of a split axis, the length that each of `count` ranks holds."""
        sizes, ratios = [], proportions(split.sections, self.values)
        if len(ratios) * count > MAX_PIECES:
            raise MismatchError(f"{what} would be cut in more than {MAX_PIECES} pieces")
        for section in shares_of(length, ratios, what):
            units = split.units.count(self.values) if split.units else section
            unit, remainder = divmod(section, units) if split.units else (1, 0)
            if remainder:
                raise MismatchError(f"{section} on axis {split.axis} of {what} are not {units} equal units")
            if split.sizes:
                shares = split.sizes.counts(self.values, 0)
            elif split.uneven == "chunk":
                most = -(-units // count)
                shares = [max(min(most, units - most * position), 0) for position in range(count)]
            else:
                least, extra = divmod(units, count)
                shares = [least + (position < extra and bool(split.uneven)) for position in range(count)]
            if len(shares) != count or sum(shares) * unit != section:
                kind = f"{units} {split.units.text}" if split.units else f"{section} on axis {split.axis}"
                how = f"as {shares}" if split.sizes else "evenly"
                raise MismatchError(f"{what} has {kind}, which {count} ranks cannot share {how}")
            sizes.append([share * unit for share in shares])
        return sizes
