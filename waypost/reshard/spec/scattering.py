"""From whole tensors to what each rank stores."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from waypost.errors import MismatchError, SpecError
from waypost.reshard.files.inputs import MAX_RANKS
from waypost.reshard.files.side_files import with_config
from waypost.reshard.model.arithmetic import cast, same
from waypost.reshard.model.contents import MODEL, UNMAPPED, Contents
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import steps
from waypost.reshard.spec.following import (
    Bundle,
    InputKey,
    apply_rules,
    bundles_of,
    contents_with,
    note_lost_ties,
    unnamed_optimizers,
)
from waypost.reshard.spec.matching import Match, active_rules, check_all_used, find_rule, unmatched
from waypost.reshard.spec.model import Rule, Seat, Spec
from waypost.reshard.spec.numbering import Dealing, Numbering, check_count
from waypost.reshard.spec.parameters import Parameters
from waypost.reshard.spec.patterns import Captures
from waypost.reshard.spec.placement import Grid
from waypost.reshard.spec.steps import Index

_MAX_STORED_TENSORS = 1 << 20


def to_stored(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> Contents:
    """For a spec of one rank."""
    if spec.ranks:
        raise SpecError(f"{spec.where} has ranks but no `files:`; --to megatron uses the built-in one by itself")
    return scatter(spec, contents, settings)[()]


def scatter(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> dict[Seat, Contents]:
    """Notes, and what is left behind, also go to `contents`."""
    return _Scattering(spec, contents, settings).run()


class _Scattering:
    def __init__(self, spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> None:
        self._spec, self._contents = spec, contents
        self._values = values = Parameters(spec, contents.config, settings, writing=True)
        degrees = [values[axis] if values.knows(axis) else 1 for axis in spec.ranks]
        if not all(type(degree) is int and degree > 0 for degree in degrees) or prod(degrees) > MAX_RANKS:
            raise SpecError(f"{', '.join(spec.ranks)} must be whole numbers that give 1 to {MAX_RANKS} ranks")
        for axis, degree in zip(spec.ranks, degrees, strict=True):
            values.assign(axis, degree)
        self._grid = Grid(spec.ranks, degrees, values)
        self._ranks: dict[Seat, dict[str, Bundle]] = {seat: {} for seat in product(*map(range, degrees))}
        self._places: dict[str, list[tuple[dict[str, int], int]]] = {}
        self._bundles = bundles_of(contents)
        self._rules: list[Rule] = []
        self._numbering = Numbering(spec, reading=False)
        self._readers: dict[str, Match | None] = {}
        self._held: set[tuple[Seat, Tensor]] = set()

    def run(self) -> dict[Seat, Contents]:
        self._values.require()
        self._rules = active_rules(self._spec, self._values)
        matches = self._match()
        copies = self._tie(matches)
        named = [*matches.items(), *copies]
        self._number(named)
        # The members of a flat buffer all match one pattern, so their names tell them apart.
        tagged = [(match, name if match.rule.flat else None, self._bundles[name]) for name, match in named]
        for rule, _, (seat, name), bundle in apply_rules(tagged, self._grid, self._apply):
            self._add(seat, name, bundle, rule)
        self._numbering.check(self._rules, self._values, self._contents)
        ties = self._contents.ties()
        for held in self._ranks.values():
            note_lost_ties(ties, held.values(), self._contents)
        if any(match.rule.stack and not match.rule.stored_is_stacked for _, match in named):
            self._ranks = {seat: self._numbering.in_order(held) for seat, held in self._ranks.items()}
        return self._contents_of_ranks()

    def _match(self) -> dict[str, Match]:
        contents = self._contents
        members = {
            rule: steps.flat_shapes(rule.flat, self._values)
            for rule in self._rules
            if rule.flat and (rule.flat.parameter is None or self._values.knows(rule.flat.parameter))
        }
        found = {name: self._rule_for(name, members) for name in self._bundles}
        if strays := [name for name, match in found.items() if match is None]:
            raise unmatched(self._spec, strays, contents.url, stored=False)
        matches = {name: match for name, match in found.items() if match}
        check_all_used(self._rules, {match.rule for match in matches.values()}, contents.url, stored=False)
        for name, value in contents.model.items():
            if name in matches and matches[name].rule.drop:
                contents.leave(f"{MODEL}/{name}", f"{matches.pop(name).rule.where} drops it")
            elif name not in matches and value is not None:
                contents.leave(f"{MODEL}/{name}", "it is no tensor, so no rule can carry it")
        for rule in self._rules:
            if rule.flat and rule.flat.parameter and rule not in members:
                # Nothing says what the buffer holds, so it takes what the rule matches, and records that.
                taken = [name for name in matches if matches[name].rule is rule]
                self._values.assign(rule.flat.parameter, {one: list(self._bundles[one].weight.shape) for one in taken})
        return matches

    def _rule_for(self, name: str, members: Mapping[Rule, Mapping[str, object]]) -> Match | None:
        for rule in self._rules:
            if rule in members or (rule.flat and not rule.whole):
                if name in members.get(rule, (name,)):
                    return Match(rule, 0, {})
            elif match := find_rule([rule], name, stored=False):
                return match
        return None

    def _tie(self, matches: dict[str, Match]) -> list[tuple[str, Match]]:
        """Take the tied names out, each checked against its owner, and return the stored copies to make of those."""
        for name, (rule, _, captures) in list(matches.items()):
            if rule.tie is None:
                continue
            if (owner_name := rule.tie.fill(captures)) not in matches or matches[owner_name].rule.tie:
                raise MismatchError(f"{rule.where}: {name} is tied to {owner_name}, which no other rule takes")
            owner, copy = self._bundles[owner_name], self._bundles[name]
            owner.weight = same([(owner.name, owner.weight), (name, copy.weight)], f"the tied {owner_name}")
            owner.take_state(copy, self._contents)
            del matches[name]
        copies = []
        for rule in self._rules:
            if rule.tie and rule.stored:
                owners = {name: found for name in matches if (found := rule.tie.match(name)) is not None}
                if not owners and not rule.may_have_gaps:
                    raise MismatchError(f"{rule.where}: it is tied to {rule.tie.text}, which no other rule takes")
                copies += [(name, Match(rule, 0, found)) for name, found in owners.items()]
        return copies

    def _number(self, matches: list[tuple[str, Match]]) -> None:
        for name, number in self._spec.numbers.items():
            found = {int(match.captures[name]) for _, match in matches if name in match.captures}
            lengths = (
                steps.length_of(self._bundles[stack].weight, rule.stack[name], f"{rule.where}: {stack}")
                for stack, (rule, _, _) in matches
                if name in rule.stack and not rule.stored_is_stacked
            )
            found |= {*range(min(max(lengths, default=0), steps.MAX_PIECES + 1))}
            count = check_count(name, number, found, self._values, self._contents.url)
            is_dealt = any(name in pattern.names for _, match in matches for pattern in match.rule.stored)
            if count and number.over and is_dealt:
                self._places[name] = Dealing(self._spec, number, self._grid.degrees).places(name, count, self._values)

    def _apply(
        self, rule: Rule, captures: Captures, inputs: Mapping[InputKey, Tensor], what: str, is_slot: bool
    ) -> dict[tuple[Seat, str], Tensor]:
        if not is_slot and (dtype := rule.cast[0]):
            inputs = {key: cast(tensor, dtype, what) for key, tensor in inputs.items()}
        if rule.flat:
            members = {name: tensor for (_, _, name), tensor in inputs.items()}
            made: dict[tuple[int, Index], Tensor] = {(0, ()): steps.flattened(rule.flat, members, self._values, what)}
        else:
            whole = {(which, index): tensor for (which, index, _), tensor in inputs.items()}
            made = steps.through(rule, whole, self._values, what, reading=False)
            self._numbering.count(rule, captures, [index for _, index in (*whole, *made)])
        dealt: dict[tuple[Seat, str], Tensor] = {}
        for (which, index), tensor in made.items():
            local, fixed = captures | dict(zip(rule.stack, index, strict=False)), dict[str, int]()
            for key in self._places.keys() & rule.stored[which].names:
                positions, local[key] = self._places[key][int(local[key])]
                fixed |= positions
            parts = self._grid.deal(list(rule.placements.items()), tensor, fixed, what)
            name = self._numbering.name(rule.stored[which], local)
            dealt |= {(seat, name): part for seat, part in parts.items()}
            if len(dealt) + len(self._held) > _MAX_STORED_TENSORS:
                raise MismatchError(f"the ranks would store more than {_MAX_STORED_TENSORS} tensors in all")
        return dealt

    def _add(self, seat: Seat, name: str, bundle: Bundle, rule: Rule) -> None:
        held = self._ranks[seat]
        if (other := held.get(name)) is not None:
            raise MismatchError(f"{rule.where}: {bundle.name} and {other.name} would both become {name}, an overlap")
        if name not in self._readers:
            self._readers[name] = find_rule(self._rules, name, stored=True)
        if (back := self._readers[name]) is None or back.rule is not rule:
            raise MismatchError(f"{rule.where}: {bundle.name} becomes {name}, which this rule would not read back")
        if rule.tie and (seat, bundle.weight) in self._held:
            bundle = Bundle(bundle.name, bundle.where, bundle.weight)
        held[name] = bundle
        self._held.add((seat, bundle.weight))

    def _contents_of_ranks(self) -> dict[Seat, Contents]:
        like = replace(self._contents, rest=dict(self._contents.rest))
        if kept := unnamed_optimizers(self._contents, like):
            like.rest[UNMAPPED] = {**like.rest.get(UNMAPPED, {}), **kept}
        self._values.record_in(like, "stored")
        # A flat buffer is lost without its shapes.
        listed = [rule.flat.parameter for rule in self._rules if rule.flat and rule.flat.parameter]
        if shapes := self._values.recorded(listed):
            like.rest = with_config(like.rest, shapes)
        return {seat: contents_with(bundles, like) for seat, bundles in self._ranks.items()}
