"""Applies a spec for reading: from the tensors that the ranks store to whole tensors."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from waypost.errors import CorruptError, MismatchError, SpecError, some_of
from waypost.reshard.model.arithmetic import cast, replicated
from waypost.reshard.model.contents import MODEL, UNMAPPED, Contents
from waypost.reshard.model.hf_config import check_made_config
from waypost.reshard.model.sample_checks import find_duplicate_files
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import transforms
from waypost.reshard.spec.matching import Match, active_rules, check_all_used, find_rule, side_of, unmatched
from waypost.reshard.spec.numbering import NumberTracker, RankAssignment, check_count
from waypost.reshard.spec.param_state import (
    InputKey,
    ParamState,
    apply_rules,
    equal_values,
    note_lost_ties,
    split_by_parameter,
    to_contents,
    unnamed_optimizers,
)
from waypost.reshard.spec.parameters import ParameterValues
from waypost.reshard.spec.patterns import Captures
from waypost.reshard.spec.placement import RankGrid
from waypost.reshard.spec.schema import Coords, Rule, Spec, Split
from waypost.reshard.spec.transforms import StackIndex


def from_stored(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> Contents:
    """`gather` for a spec without ranks, which applies to a checkpoint of any format."""
    if spec.ranks:
        raise SpecError(f"{spec.where} has ranks but no `files:`, so it cannot read {contents.url}")
    return gather(spec, {(): contents}, settings, contents)


def describes(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> bool:
    """Whether the model's names fit the spec's stored side at least as well as its whole side."""

    def misfits(stored: bool) -> int:
        found = {name: find_rule(spec.rules, name, stored) for name in contents.weights}
        used = {match.rule for match in found.values() if match}
        needed = [rule for rule in spec.rules if side_of(rule, stored) and not (rule.optional or rule.when)]
        leftover = sum(match is None or is_of_other_side(name, match.rule, stored) for name, match in found.items())
        return leftover + sum(rule not in used for rule in needed)

    def is_of_other_side(name: str, rule: Rule, stored: bool) -> bool:
        """Whether a catch-all rule took a name that an earlier rule has on its other side."""
        other = find_rule(spec.rules, name, not stored) if side_of(rule, stored)[0].is_open else None
        return other is not None and other.rule.when is None and spec.rules.index(other.rule) < spec.rules.index(rule)

    if any(rule.flat for rule in spec.rules):
        return any(rule.flat and rule.stored[0].text in contents.model for rule in spec.rules)
    as_stored, as_whole = misfits(stored=True), misfits(stored=False)
    if as_stored == as_whole == 0:
        contents.note(
            f"the names fit both sides of {spec.where}, and are read as its stored side; --to-spec goes the other way"
        )
    return as_stored <= as_whole


def gather(spec: Spec, ranks: Mapping[Coords, Contents], settings: Mapping[str, Any], whole: Contents) -> Contents:
    """Join the ranks into one checkpoint. `whole` supplies its format, URL, config and side files, and gets notes."""
    contents = _Gatherer(spec, ranks, settings, whole).run()
    _note_copies(spec, ranks, contents)
    return contents


def _note_copies(spec: Spec, ranks: Mapping[Coords, Contents], report: Contents) -> None:
    """Note rank files that look equal. It is no error: ranks may share a seed, and a grown model repeats layers."""
    cut = {axis for rule in spec.rules for axis, placement in rule.placements.items() if isinstance(placement, Split)}
    for axis in sorted(cut | {axis for number in spec.numbers.values() for axis in number.over}):
        at, lines = spec.ranks.index(axis), dict[Coords, dict[str, list[Tensor]]]()
        for coords, rank in ranks.items():
            lines.setdefault((*coords[:at], *coords[at + 1 :]), {})[rank.url] = list(rank.weights.values())
        if found := next(filter(None, map(find_duplicate_files, lines.values())), None):
            report.note(f"{found[1]} holds the same values as {found[0]}, though {axis} cuts the model; is it a copy?")


class _Gatherer:
    def __init__(
        self, spec: Spec, ranks: Mapping[Coords, Contents], settings: Mapping[str, Any], whole: Contents
    ) -> None:
        self._spec, self._ranks, self._whole = spec, dict(sorted(ranks.items())), whole
        self._values = ParameterValues(spec, whole.config, settings, writing=False)
        degrees = [max(positions) + 1 for positions in zip(*ranks, strict=True)]
        for axis, degree in zip(spec.ranks, degrees, strict=True):
            if (given := self._values.given(axis)) not in (None, degree):
                raise MismatchError(f"{whole.url} has files of {degree} {axis} rank(s), and {axis} should be {given}")
            self._values.assign(axis, degree)
        for coords in product(*(range(min(degree, len(ranks) + 1)) for degree in degrees)):
            if coords not in ranks:
                raise CorruptError(f"{whole.url} lacks the rank {spec.label(coords)}")
        self._grid = RankGrid(spec.ranks, degrees, self._values)
        self._files = {coords: contents.url for coords, contents in ranks.items()}
        self._params: dict[str, ParamState] = {}
        self._numbering = NumberTracker(spec, reading=True)

    def run(self) -> Contents:
        self._check_steps()
        self._check_optimizers()
        self._values.require()
        rules = active_rules(self._spec, self._values)
        matches = self._match(rules)
        self._renumber(matches)
        tied = []
        for rule, captures, name, param in apply_rules(matches, self._grid, self._apply):
            if rule.tie:
                tied.append((rule, captures, param))
            else:
                self._add(name, param, rule)
        self._numbering.check(rules, self._values, self._whole)
        ties = {name: owner for rank in self._ranks.values() for name, owner in rank.ties().items()}
        note_lost_ties(ties, self._params.values(), self._whole)
        self._tie(rules, tied)
        is_distributed = len(self._ranks) > 1 and any(number.over for number in self._spec.numbers.values())
        if is_distributed or any(match.rule.stored_is_stacked for match, _, _ in matches):
            self._params = self._numbering.in_order(self._params)
        return self._contents()

    def _check_steps(self) -> None:
        first, *others = self._ranks.values()
        for other in others:
            if other.step != first.step:
                raise CorruptError(f"{other.url} is from step {other.step}, and {first.url} from step {first.step}")

    def _check_optimizers(self) -> None:
        """Check that all ranks have each optimizer, so that the state of some stages cannot pass for the whole."""
        ranks = self._ranks.values()
        for key in dict.fromkeys(key for rank in ranks for key in rank.optimizers):
            found = [(rank.url, rank.optimizers[key]) for rank in ranks if key in rank.optimizers]
            unnamed = [url for url, optimizer in found if not optimizer.is_named]
            if unnamed and any(optimizer.is_named and optimizer.slots for _, optimizer in found):
                raise MismatchError(
                    f"{key} has its parameters' names on some ranks, but not in {unnamed[0]}; give --parameter-names "
                    "a list for each file"
                )
            if lacking := [rank.url for rank in ranks if rank.weights and key not in rank.optimizers]:
                self._whole.note(f"{some_of(lacking, 4)} has no {key}, so what only it holds has no state there")

    def _match(self, rules: list[Rule]) -> list[tuple[Match, Coords, ParamState]]:
        matches, dropped = [], {}
        known: dict[str, Match | None] = {}
        for coords, contents in self._ranks.items():
            params = split_by_parameter(contents)
            known |= {name: find_rule(rules, name, stored=True) for name in params.keys() - known.keys()}
            if leftover := [name for name in params if known[name] is None]:
                raise unmatched(self._spec, leftover, contents.url, stored=True)
            for name, param in params.items():
                match = known[name]
                assert match
                if match.rule.drop:
                    dropped[name] = f"{match.rule.where} drops it"
                else:
                    matches.append((match._replace(captures=dict(match.captures)), coords, param))
            plain = (name for name, value in contents.model.items() if name not in params and value is not None)
            dropped |= dict.fromkeys(plain, "it is no tensor, so no rule can carry it")
        check_all_used(rules, {match.rule for match in known.values() if match}, self._whole.url, stored=True)
        for name, why in dropped.items():
            self._whole.leave_behind(f"{MODEL}/{name}", why)
        return matches

    def _renumber(self, matches: list[tuple[Match, Coords, ParamState]]) -> None:
        """Change each rank's local layer and expert numbers, in the matches' captures, to the whole model's."""
        for name, number in self._spec.numbers.items():
            having = [(coords, match.captures) for match, coords, _ in matches if name in match.captures]
            if having and number.over and number.local:
                assignment = RankAssignment(self._spec, number, self._grid.degrees)
                found: dict[Coords, set[int]] = {block: set() for block in assignment.blocks}
                for coords, captures in having:
                    found[assignment.block_of(coords)].add(int(captures[name]))
                files = {assignment.block_of(coords): url for coords, url in reversed(self._files.items())}
                uncounted = replace(number, count=None)
                sizes = [check_count(name, uncounted, found[at], self._values, files[at]) for at in assignment.blocks]
                if (given := assignment.given_sizes(self._values)) not in (None, sizes):
                    raise MismatchError(f"{number.where}: the ranks hold {sizes} of {name}, and should hold {given}")
                if number.sizes is None and len(set(sizes)) > 1:
                    raise MismatchError(
                        f"{number.where}: the ranks hold {sizes} of {name}, which is not even; if that is right, give "
                        f"`sizes:` a parameter, such as {name}_sizes with `layout: true`"
                    )
                starts = assignment.starts(sizes)
                for coords, captures in having:
                    captures[name] = int(captures[name]) + starts[assignment.block_of(coords)]
            check_count(name, number, {int(captures[name]) for _, captures in having}, self._values, self._whole.url)

    def _apply(
        self, rule: Rule, captures: Captures, inputs: Mapping[InputKey, Tensor], what: str, is_slot: bool
    ) -> dict[str, Tensor]:
        held: dict[tuple[int, StackIndex], dict[Coords, Tensor]] = {}
        for (which, index, coords), tensor in inputs.items():
            held.setdefault((which, index), {})[coords] = tensor
        placements = list(rule.placements.items())
        joined = {key: self._grid.join(placements, by, self._files, what, is_slot) for key, by in held.items()}
        if rule.flat:
            whole = transforms.unflattened(rule.flat, joined[0, ()], self._values, what)
        else:
            made = transforms.apply_all(rule, joined, self._values, what, reading=True)
            self._numbering.count(rule, captures, [index for _, index in (*joined, *made)])
            whole = {
                self._numbering.name(rule.named[which], captures | dict(zip(rule.stack, index, strict=False))): tensor
                for (which, index), tensor in made.items()
            }
        dtype = None if is_slot else rule.cast[1]
        return {name: cast(tensor, dtype, what) if dtype else tensor for name, tensor in whole.items()}

    def _add(self, name: str, param: ParamState, rule: Rule) -> None:
        if (other := self._params.setdefault(name, param)) is not param:
            raise MismatchError(f"{rule.where}: {param.name} and {other.name} would both become {name}, an overlap")

    def _tie(self, rules: list[Rule], copies: list[tuple[Rule, Captures, ParamState]]) -> None:
        """Check stored copies of tied weights against their owners, and add the tied names of the whole side."""
        equals: dict[Tensor, list[ParamState]] = {}
        for rule, captures, copy in copies:
            assert rule.tie
            if (owner := self._params.get(name := rule.tie.fill(captures))) is None:
                raise MismatchError(f"{rule.where}: {copy.name} is tied to {name}, which no rule gives")
            equals.setdefault(owner.weight, [owner]).append(copy)
            owner.take_state(copy, self._whole)
        checked = {
            weight: replicated([(f"{p.name} of {p.where}", p.weight) for p in tied], f"the tied {tied[0].name}")
            for weight, tied in equals.items()
        }
        for param in self._params.values():
            param.weight = checked.get(param.weight, param.weight)
        for rule in (rule for rule in rules if rule.tie and rule.whole):
            assert rule.tie
            owners = {name: found for name in self._params if (found := rule.tie.match(name)) is not None}
            if not owners and not rule.may_have_gaps:
                raise MismatchError(f"{rule.where}: it is tied to {rule.tie.text}, which no rule gives")
            for name, captures in owners.items():
                owner = self._params[name]
                self._add(rule.whole[0].fill(captures), ParamState(name, owner.where, owner.weight), rule)

    def _contents(self) -> Contents:
        spec, whole, (first, *others) = self._spec, self._whole, self._ranks.values()
        optimizers = {key: found for rank in (*others[::-1], first) for key, found in rank.optimizers.items()}
        unnamed = {key for rank in self._ranks.values() for key, one in rank.optimizers.items() if not one.is_named}
        optimizers = {key: found for key, found in optimizers.items() if key not in unnamed}
        originals = {path: entry for rank in (*others, first) for path, entry in rank.originals.items()}
        like = replace(whole, optimizers=optimizers, rest={}, originals=originals, step=first.step)
        contents = to_contents(self._params, like)
        agreed = [
            key for key, value in first.rest.items() if all(equal_values(value, o.rest.get(key, ())) for o in others)
        ]
        contents.rest = {key: first.rest[key] for key in agreed}
        for coords, rank in self._ranks.items():
            own = {key: value for key, value in rank.rest.items() if key not in contents.rest or key == UNMAPPED}
            for key in (key for key in own if key != UNMAPPED):
                contents.note(f"{key} differs between the ranks, so each one's is kept in {UNMAPPED}")
            if own := (own if others else {}) | unnamed_optimizers(rank, contents):
                kept = {spec.label(coords): own} if others else own
                contents.rest[UNMAPPED] = {**contents.rest.get(UNMAPPED, {}), **kept}
            if rank is not whole and rank.notes is not whole.notes:
                for note in rank.notes:
                    contents.note(note)
                contents.left_behind += rank.left_behind
        contents.left_behind[:] = dict.fromkeys(contents.left_behind)
        self._values.record_in(contents, "whole")
        if "whole" in spec.config:
            check_made_config(contents, self._values.known_config("whole"))
        return contents
