"""Applies a spec for writing: from whole tensors to the tensors that each rank stores."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from waypost.errors import MismatchError, SpecError
from waypost.reshard.files.inputs import MAX_RANKS
from waypost.reshard.files.side_files import with_config
from waypost.reshard.model.arithmetic import cast, replicated
from waypost.reshard.model.contents import MODEL, UNMAPPED, Contents
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import transforms
from waypost.reshard.spec.matching import Match, active_rules, check_all_used, find_rule, unmatched
from waypost.reshard.spec.numbering import NumberTracker, RankAssignment, check_count
from waypost.reshard.spec.param_state import (
    InputKey,
    ParamState,
    apply_rules,
    note_lost_ties,
    split_by_parameter,
    to_contents,
    unnamed_optimizers,
)
from waypost.reshard.spec.parameters import ParameterValues
from waypost.reshard.spec.patterns import Captures
from waypost.reshard.spec.placement import RankGrid
from waypost.reshard.spec.schema import Coords, Rule, Spec

_MAX_STORED_TENSORS = 1 << 20


def to_stored(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> Contents:
    """`scatter` for a spec without ranks."""
    if spec.ranks:
        raise SpecError(f"{spec.where} has ranks but no `files:`; --to megatron uses the built-in one by itself")
    return scatter(spec, contents, settings)[()]


def scatter(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> dict[Coords, Contents]:
    """The contents of each rank. Notes, and the list of what is left behind, also go to `contents`."""
    return _Scatterer(spec, contents, settings).run()


class _Scatterer:
    def __init__(self, spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> None:
        self._spec, self._contents = spec, contents
        self._values = values = ParameterValues(spec, contents.config, settings, writing=True)
        degrees = [values[axis] if values.knows(axis) else 1 for axis in spec.ranks]
        if not all(type(degree) is int and degree > 0 for degree in degrees) or prod(degrees) > MAX_RANKS:
            raise SpecError(f"{', '.join(spec.ranks)} must be whole numbers that give 1 to {MAX_RANKS} ranks")
        for axis, degree in zip(spec.ranks, degrees, strict=True):
            values.assign(axis, degree)
        self._grid = RankGrid(spec.ranks, degrees, values)
        self._ranks: dict[Coords, dict[str, ParamState]] = {coords: {} for coords in product(*map(range, degrees))}
        self._places: dict[str, list[tuple[dict[str, int], int]]] = {}
        self._params = split_by_parameter(contents)
        self._rules: list[Rule] = []
        self._numbering = NumberTracker(spec, reading=False)
        self._read_rules: dict[str, Match | None] = {}
        self._held: set[tuple[Coords, Tensor]] = set()

    def run(self) -> dict[Coords, Contents]:
        self._values.require()
        self._rules = active_rules(self._spec, self._values)
        matches = self._match()
        copies = self._tie(matches)
        named = [*matches.items(), *copies]
        self._assign_numbers(named)
        # The members of a flat buffer all match one pattern, so their names tell them apart.
        tagged = [(match, name if match.rule.flat else None, self._params[name]) for name, match in named]
        for rule, _, (coords, name), param in apply_rules(tagged, self._grid, self._apply):
            self._add(coords, name, param, rule)
        self._numbering.check(self._rules, self._values, self._contents)
        ties = self._contents.ties()
        for held in self._ranks.values():
            note_lost_ties(ties, held.values(), self._contents)
        if any(match.rule.stack and not match.rule.stored_is_stacked for _, match in named):
            self._ranks = {coords: self._numbering.in_order(held) for coords, held in self._ranks.items()}
        return self._contents_of_ranks()

    def _match(self) -> dict[str, Match]:
        contents = self._contents
        members = {
            rule: transforms.flat_shapes(rule.flat, self._values)
            for rule in self._rules
            if rule.flat and (rule.flat.parameter is None or self._values.knows(rule.flat.parameter))
        }
        found = {name: self._rule_for(name, members) for name in self._params}
        if leftover := [name for name, match in found.items() if match is None]:
            raise unmatched(self._spec, leftover, contents.url, stored=False)
        matches = {name: match for name, match in found.items() if match}
        check_all_used(self._rules, {match.rule for match in matches.values()}, contents.url, stored=False)
        for name, value in contents.model.items():
            if name in matches and matches[name].rule.drop:
                contents.leave_behind(f"{MODEL}/{name}", f"{matches.pop(name).rule.where} drops it")
            elif name not in matches and value is not None:
                contents.leave_behind(f"{MODEL}/{name}", "it is no tensor, so no rule can carry it")
        for rule in self._rules:
            if rule.flat and rule.flat.parameter and rule not in members:
                # Nothing says what the buffer holds, so it takes what the rule matches, and records that.
                taken = [name for name in matches if matches[name].rule is rule]
                self._values.assign(rule.flat.parameter, {one: list(self._params[one].weight.shape) for one in taken})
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
        """Remove tied names from `matches`, checking each against its owner. Returns the stored copies to make."""
        for name, (rule, _, captures) in list(matches.items()):
            if rule.tie is None:
                continue
            if (owner_name := rule.tie.fill(captures)) not in matches or matches[owner_name].rule.tie:
                raise MismatchError(f"{rule.where}: {name} is tied to {owner_name}, which no other rule takes")
            owner, copy = self._params[owner_name], self._params[name]
            owner.weight = replicated([(owner.name, owner.weight), (name, copy.weight)], f"the tied {owner_name}")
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

    def _assign_numbers(self, matches: list[tuple[str, Match]]) -> None:
        """Decide which ranks hold each layer and expert."""
        for name, number in self._spec.numbers.items():
            found = {int(match.captures[name]) for _, match in matches if name in match.captures}
            lengths = (
                transforms.length_of(self._params[stack].weight, rule.stack[name], f"{rule.where}: {stack}")
                for stack, (rule, _, _) in matches
                if name in rule.stack and not rule.stored_is_stacked
            )
            found |= {*range(min(max(lengths, default=0), transforms.MAX_PIECES + 1))}
            count = check_count(name, number, found, self._values, self._contents.url)
            is_distributed = any(name in pattern.names for _, match in matches for pattern in match.rule.stored)
            if count and number.over and is_distributed:
                assignment = RankAssignment(self._spec, number, self._grid.degrees)
                self._places[name] = assignment.places(name, count, self._values)

    def _apply(
        self, rule: Rule, captures: Captures, inputs: Mapping[InputKey, Tensor], what: str, is_slot: bool
    ) -> dict[tuple[Coords, str], Tensor]:
        if not is_slot and (dtype := rule.cast[0]):
            inputs = {key: cast(tensor, dtype, what) for key, tensor in inputs.items()}
        if rule.flat:
            members = {name: tensor for (_, _, name), tensor in inputs.items()}
            made: transforms.SideTensors = {(0, ()): transforms.flattened(rule.flat, members, self._values, what)}
        else:
            whole = {(which, index): tensor for (which, index, _), tensor in inputs.items()}
            made = transforms.apply_all(rule, whole, self._values, what, reading=False)
            self._numbering.count(rule, captures, [index for _, index in (*whole, *made)])
        shards: dict[tuple[Coords, str], Tensor] = {}
        for (which, index), tensor in made.items():
            local, fixed = captures | dict(zip(rule.stack, index, strict=False)), dict[str, int]()
            for key in self._places.keys() & rule.stored[which].names:
                positions, local[key] = self._places[key][int(local[key])]
                fixed |= positions
            parts = self._grid.distribute(list(rule.placements.items()), tensor, fixed, what)
            name = self._numbering.name(rule.stored[which], local)
            shards |= {(coords, name): part for coords, part in parts.items()}
            if len(shards) + len(self._held) > _MAX_STORED_TENSORS:
                raise MismatchError(f"the ranks would store more than {_MAX_STORED_TENSORS} tensors in all")
        return shards

    def _add(self, coords: Coords, name: str, param: ParamState, rule: Rule) -> None:
        held = self._ranks[coords]
        if (other := held.get(name)) is not None:
            raise MismatchError(f"{rule.where}: {param.name} and {other.name} would both become {name}, an overlap")
        if name not in self._read_rules:
            self._read_rules[name] = find_rule(self._rules, name, stored=True)
        if (back := self._read_rules[name]) is None or back.rule is not rule:
            raise MismatchError(f"{rule.where}: {param.name} becomes {name}, which this rule would not read back")
        if rule.tie and (coords, param.weight) in self._held:
            param = ParamState(param.name, param.where, param.weight)
        held[name] = param
        self._held.add((coords, param.weight))

    def _contents_of_ranks(self) -> dict[Coords, Contents]:
        like = replace(self._contents, rest=dict(self._contents.rest))
        if kept := unnamed_optimizers(self._contents, like):
            like.rest[UNMAPPED] = {**like.rest.get(UNMAPPED, {}), **kept}
        self._values.record_in(like, "stored")
        # A flat buffer is lost without its shapes.
        listed = [rule.flat.parameter for rule in self._rules if rule.flat and rule.flat.parameter]
        if shapes := self._values.recorded(listed):
            like.rest = with_config(like.rest, shapes)
        return {coords: to_contents(params, like) for coords, params in self._ranks.items()}
