"""Places one tensor on a grid of ranks: joins the ranks' shards and replicas, or distributes a whole tensor."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from waypost.errors import MismatchError
from waypost.reshard.model.arithmetic import average, replicated
from waypost.reshard.model.tensors import Tensor, concat
from waypost.reshard.spec.expressions import Values
from waypost.reshard.spec.schema import AVERAGED, FIRST, LAST, REPLICATED, UNIQUE, Coords, Rule, Split
from waypost.reshard.spec.transforms import MAX_PIECES, length_of, proportions, shares_of

_Placements = Sequence[tuple[str, str | Split]]


def _positions(placement: str | Split, degree: int, only: int) -> Sequence[int]:
    if placement in (FIRST, LAST, UNIQUE):
        return [0 if placement == FIRST else degree - 1 if placement == LAST else only]
    return range(degree)


class RankGrid(NamedTuple):
    """The rank axes of a spec, with the number of ranks along each."""

    axes: Sequence[str]
    degrees: Sequence[int]
    values: Values

    def join(
        self,
        placements: _Placements,
        held: Mapping[Coords, Tensor],
        files: Mapping[Coords, str],
        what: str,
        lenient: bool,
    ) -> Tensor:
        """Join what the ranks hold. With `lenient` a replica may be missing, as when one DP rank keeps a slot."""
        if not placements:
            return next(iter(held.values()))
        (axis, placement), index = placements[0], self.axes.index(placements[0][0])
        degree, some = self.degrees[index], next(iter(held))
        by_position: dict[int, dict[Coords, Tensor]] = {}
        for coords in sorted(held):
            by_position.setdefault(coords[index], {})[coords] = held[coords]
        wanted = _positions(placement, degree, next(iter(by_position)))
        if extra := by_position.keys() - {*wanted}:
            where = files[next(iter(by_position[min(extra)]))]
            raise MismatchError(
                f"{what} is in {where}, and the rule gives it to only {axis} rank {wanted[0]}, so that is an overlap"
            )
        if (missing := {*wanted} - by_position.keys()) and not (lenient and placement == REPLICATED):
            where = files[(*some[:index], min(missing), *some[index + 1 :])]
            hint = f"; if only one stage has it, write `{axis}: first` or `last`" if placement == REPLICATED else ""
            raise MismatchError(f"{what} is missing from {where}, which leaves a gap{hint}")
        parts = [
            (files[next(iter(group))], self.join(placements[1:], group, files, what, lenient))
            for group in by_position.values()
        ]
        if isinstance(placement, Split):
            return self._join_split(placement, [part for _, part in parts], what)
        return average(parts, what) if placement == AVERAGED else replicated(parts, what)

    def distribute(
        self, placements: _Placements, tensor: Tensor, fixed: Mapping[str, int], what: str
    ) -> dict[Coords, Tensor]:
        """Each rank's part of `tensor`. `fixed` has the coordinates that its layer or expert number decides."""
        shards: list[tuple[dict[str, int], Tensor]] = [({}, tensor)]
        for axis, placement in placements:
            degree = self.degrees[self.axes.index(axis)]
            positions = _positions(placement, degree, fixed.get(axis, 0))
            shards = [
                (coords | {axis: position}, part)
                for coords, whole in shards
                for position, part in zip(positions, self._parts(placement, whole, len(positions), what), strict=True)
            ]
        return {tuple(coords[axis] for axis in self.axes): part for coords, part in shards}

    def signature(self, rule: Rule) -> str:
        """A key that two rules share only if they make the same tensors, in the same order, from the same inputs."""
        spread = [
            (axis, placement)
            for axis, placement in rule.placements.items()
            if placement not in (FIRST, LAST, UNIQUE) and self.degrees[self.axes.index(axis)] > 1
        ]
        transforms = (rule.transpose, rule.fuse, rule.pad, rule.rotary, rule.cast, rule.flat and rule.where)
        stack = [*rule.stack.values()], rule.stored_is_stacked
        return repr((spread, stack, len(rule.named), len(rule.stored), transforms))

    def _parts(self, placement: str | Split, tensor: Tensor, count: int, what: str) -> list[Tensor]:
        if not isinstance(placement, Split) or count == 1:
            return [tensor] * count
        sizes = self._sizes(placement, length_of(tensor, placement.axis, what), count, what)
        pieces = tensor.split(placement.axis, list(chain(*sizes)))
        return [concat(pieces[position::count], placement.axis) for position in range(count)]

    def _join_split(self, split: Split, parts: list[Tensor], what: str) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        lengths = [length_of(part, split.axis, what) for part in parts]
        is_even = split.uneven is None and split.sizes is None
        if split.uneven == "any" or (is_even and len(set(lengths)) == 1):
            if is_even and split.units and split.units.is_known(self.values):  # reveals a lost last rank
                self._sizes(split, sum(lengths), len(parts), what)
            ratios = proportions(split.sections, self.values)
            cuts = [shares_of(length, ratios, what) for length in lengths]
        else:
            sizes = [] if is_even else self._sizes(split, sum(lengths), len(parts), what)
            cuts = [list(cut) for cut in zip(*sizes, strict=True)]
            if list(map(sum, cuts)) != lengths:
                raise MismatchError(
                    f"the ranks hold {lengths} of axis {split.axis} of {what}, which is not how the rule cuts it; "
                    "if that is right, give `uneven: any`"
                )
        pieces = [part.split(split.axis, cut) for part, cut in zip(parts, cuts, strict=True)]
        return concat(list(chain(*zip(*pieces, strict=True))), split.axis)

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
