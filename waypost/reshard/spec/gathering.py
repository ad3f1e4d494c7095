"""From what the ranks store to whole tensors."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from waypost.errors import CorruptError, MismatchError, SpecError, some_of
from waypost.reshard.model.arithmetic import cast, same
from waypost.reshard.model.contents import MODEL, UNMAPPED, Contents
from waypost.reshard.model.hf_models import check_made_config
from waypost.reshard.model.samples import find_copies
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import steps
from waypost.reshard.spec.following import (
    Bundle,
    InputKey,
    alike,
    apply_rules,
    bundles_of,
    contents_with,
    note_lost_ties,
    unnamed_optimizers,
)
from waypost.reshard.spec.matching import Match, active_rules, check_all_used, find_rule, side_of, unmatched
from waypost.reshard.spec.model import Rule, Seat, Spec, Split
from waypost.reshard.spec.numbering import Dealing, Numbering, check_count
from waypost.reshard.spec.parameters import Parameters
from waypost.reshard.spec.patterns import Captures
from waypost.reshard.spec.placement import Grid
from waypost.reshard.spec.steps import Index


def from_stored(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> Contents:
    """For a spec of one rank."""
    if spec.ranks:
        raise SpecError(f"{spec.where} has ranks but no `files:`, so it cannot read {contents.url}")
    return gather(spec, {(): contents}, settings, contents)


def describes(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> bool:
    """Whether the model has the spec's stored names, rather than its whole ones. Where both fit, it has."""

    def misfits(stored: bool) -> int:
        found = {name: find_rule(spec.rules, name, stored) for name in contents.weights}
        used = {match.rule for match in found.values() if match}
        needed = [rule for rule in spec.rules if side_of(rule, stored) and not (rule.optional or rule.when)]
        strays = sum(match is None or is_of_other_side(name, match.rule, stored) for name, match in found.items())
        return strays + sum(rule not in used for rule in needed)

    def is_of_other_side(name: str, rule: Rule, stored: bool) -> bool:
        """A rule for all the rest takes any name, also one that an earlier rule has on its other side."""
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


def gather(spec: Spec, ranks: Mapping[Seat, Contents], settings: Mapping[str, Any], whole: Contents) -> Contents:
    """`whole` gives the result its format, URL, config and side files, and takes its notes."""
    contents = _Gathering(spec, ranks, settings, whole).run()
    _note_copies(spec, ranks, contents)
    return contents


def _note_copies(spec: Spec, ranks: Mapping[Seat, Contents], report: Contents) -> None:
    """It is no error, since ranks from one seed can stay alike, and a grown model repeats layers or experts."""
    cut = {axis for rule in spec.rules for axis, placement in rule.placements.items() if isinstance(placement, Split)}
    for axis in sorted(cut | {axis for number in spec.numbers.values() for axis in number.over}):
        at, lines = spec.ranks.index(axis), dict[Seat, dict[str, list[Tensor]]]()
        for seat, rank in ranks.items():
            lines.setdefault((*seat[:at], *seat[at + 1 :]), {})[rank.url] = list(rank.weights.values())
        if found := next(filter(None, map(find_copies, lines.values())), None):
            report.note(f"{found[1]} holds the same values as {found[0]}, though {axis} cuts the model; is it a copy?")


class _Gathering:
    def __init__(
        self, spec: Spec, ranks: Mapping[Seat, Contents], settings: Mapping[str, Any], whole: Contents
    ) -> None:
        self._spec, self._ranks, self._whole = spec, dict(sorted(ranks.items())), whole
        self._values = Parameters(spec, whole.config, settings, writing=False)
        degrees = [max(positions) + 1 for positions in zip(*ranks, strict=True)]
        for axis, degree in zip(spec.ranks, degrees, strict=True):
            if (given := self._values.given(axis)) not in (None, degree):
                raise MismatchError(f"{whole.url} has files of {degree} {axis} rank(s), and {axis} should be {given}")
            self._values.assign(axis, degree)
        for seat in product(*(range(min(degree, len(ranks) + 1)) for degree in degrees)):
            if seat not in ranks:
                raise CorruptError(f"{whole.url} lacks the rank {spec.label(seat)}")
        self._grid = Grid(spec.ranks, degrees, self._values)
        self._files = {seat: contents.url for seat, contents in ranks.items()}
        self._bundles: dict[str, Bundle] = {}
        self._numbering = Numbering(spec, reading=True)

    def run(self) -> Contents:
        self._check_steps()
        self._check_optimizers()
        self._values.require()
        rules = active_rules(self._spec, self._values)
        matches = self._match(rules)
        self._renumber(matches)
        tied = []
        for rule, captures, name, bundle in apply_rules(matches, self._grid, self._apply):
            if rule.tie:
                tied.append((rule, captures, bundle))
            else:
                self._add(name, bundle, rule)
        self._numbering.check(rules, self._values, self._whole)
        ties = {name: owner for rank in self._ranks.values() for name, owner in rank.ties().items()}
        note_lost_ties(ties, self._bundles.values(), self._whole)
        self._tie(rules, tied)
        is_dealt = len(self._ranks) > 1 and any(number.over for number in self._spec.numbers.values())
        if is_dealt or any(match.rule.stored_is_stacked for match, _, _ in matches):
            self._bundles = self._numbering.in_order(self._bundles)
        return self._contents()

    def _check_steps(self) -> None:
        first, *others = self._ranks.values()
        for other in others:
            if other.step != first.step:
                raise CorruptError(f"{other.url} is from step {other.step}, and {first.url} from step {first.step}")

    def _check_optimizers(self) -> None:
        """Else the state of some stages would pass for the whole."""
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

    def _match(self, rules: list[Rule]) -> list[tuple[Match, Seat, Bundle]]:
        matches, dropped = [], {}
        known: dict[str, Match | None] = {}
        for seat, contents in self._ranks.items():
            bundles = bundles_of(contents)
            known |= {name: find_rule(rules, name, stored=True) for name in bundles.keys() - known.keys()}
            if strays := [name for name in bundles if known[name] is None]:
                raise unmatched(self._spec, strays, contents.url, stored=True)
            for name, bundle in bundles.items():
                match = known[name]
                assert match
                if match.rule.drop:
                    dropped[name] = f"{match.rule.where} drops it"
                else:
                    matches.append((match._replace(captures=dict(match.captures)), seat, bundle))
            plain = (name for name, value in contents.model.items() if name not in bundles and value is not None)
            dropped |= dict.fromkeys(plain, "it is no tensor, so no rule can carry it")
        check_all_used(rules, {match.rule for match in known.values() if match}, self._whole.url, stored=True)
        for name, why in dropped.items():
            self._whole.leave(f"{MODEL}/{name}", why)
        return matches

    def _renumber(self, matches: list[tuple[Match, Seat, Bundle]]) -> None:
        for name, number in self._spec.numbers.items():
            having = [(seat, match.captures) for match, seat, _ in matches if name in match.captures]
            if having and number.over and number.local:
                dealing = Dealing(self._spec, number, self._grid.degrees)
                found: dict[Seat, set[int]] = {block: set() for block in dealing.blocks}
                for seat, captures in having:
                    found[dealing.block_of(seat)].add(int(captures[name]))
                files = {dealing.block_of(seat): url for seat, url in reversed(self._files.items())}
                uncounted = replace(number, count=None)
                sizes = [check_count(name, uncounted, found[at], self._values, files[at]) for at in dealing.blocks]
                if (given := dealing.given_sizes(self._values)) not in (None, sizes):
                    raise MismatchError(f"{number.where}: the ranks hold {sizes} of {name}, and should hold {given}")
                if number.sizes is None and len(set(sizes)) > 1:
                    raise MismatchError(
                        f"{number.where}: the ranks hold {sizes} of {name}, which is not even; if that is right, give "
                        f"`sizes:` a parameter, such as {name}_sizes with `layout: true`"
                    )
                starts = dealing.starts(sizes)
                for seat, captures in having:
                    captures[name] = int(captures[name]) + starts[dealing.block_of(seat)]
            check_count(name, number, {int(captures[name]) for _, captures in having}, self._values, self._whole.url)

    def _apply(
        self, rule: Rule, captures: Captures, inputs: Mapping[InputKey, Tensor], what: str, is_slot: bool
    ) -> dict[str, Tensor]:
        held: dict[tuple[int, Index], dict[Seat, Tensor]] = {}
        for (which, index, seat), tensor in inputs.items():
            held.setdefault((which, index), {})[seat] = tensor
        placements = list(rule.placements.items())
        joined = {key: self._grid.join(placements, by, self._files, what, is_slot) for key, by in held.items()}
        if rule.flat:
            whole = steps.unflattened(rule.flat, joined[0, ()], self._values, what)
        else:
            made = steps.through(rule, joined, self._values, what, reading=True)
            self._numbering.count(rule, captures, [index for _, index in (*joined, *made)])
            whole = {
                self._numbering.name(rule.named[which], captures | dict(zip(rule.stack, index, strict=False))): tensor
                for (which, index), tensor in made.items()
            }
        dtype = None if is_slot else rule.cast[1]
        return {name: cast(tensor, dtype, what) if dtype else tensor for name, tensor in whole.items()}

    def _add(self, name: str, bundle: Bundle, rule: Rule) -> None:
        if (other := self._bundles.setdefault(name, bundle)) is not bundle:
            raise MismatchError(f"{rule.where}: {bundle.name} and {other.name} would both become {name}, an overlap")

    def _tie(self, rules: list[Rule], copies: list[tuple[Rule, Captures, Bundle]]) -> None:
        equals: dict[Tensor, list[Bundle]] = {}
        for rule, captures, copy in copies:
            assert rule.tie
            if (owner := self._bundles.get(name := rule.tie.fill(captures))) is None:
                raise MismatchError(f"{rule.where}: {copy.name} is tied to {name}, which no rule gives")
            equals.setdefault(owner.weight, [owner]).append(copy)
            owner.take_state(copy, self._whole)
        checked = {
            weight: same([(f"{b.name} of {b.where}", b.weight) for b in tied], f"the tied {tied[0].name}")
            for weight, tied in equals.items()
        }
        for bundle in self._bundles.values():
            bundle.weight = checked.get(bundle.weight, bundle.weight)
        for rule in (rule for rule in rules if rule.tie and rule.whole):
            assert rule.tie
            owners = {name: found for name in self._bundles if (found := rule.tie.match(name)) is not None}
            if not owners and not rule.may_have_gaps:
                raise MismatchError(f"{rule.where}: it is tied to {rule.tie.text}, which no rule gives")
            for name, captures in owners.items():
                owner = self._bundles[name]
                self._add(rule.whole[0].fill(captures), Bundle(name, owner.where, owner.weight), rule)

    def _contents(self) -> Contents:
        spec, whole, (first, *others) = self._spec, self._whole, self._ranks.values()
        optimizers = {key: found for rank in (*others[::-1], first) for key, found in rank.optimizers.items()}
        unnamed = {key for rank in self._ranks.values() for key, one in rank.optimizers.items() if not one.is_named}
        optimizers = {key: found for key, found in optimizers.items() if key not in unnamed}
        originals = {path: entry for rank in (*others, first) for path, entry in rank.originals.items()}
        like = replace(whole, optimizers=optimizers, rest={}, originals=originals, step=first.step)
        contents = contents_with(self._bundles, like)
        agreed = [key for key, value in first.rest.items() if all(alike(value, o.rest.get(key, ())) for o in others)]
        contents.rest = {key: first.rest[key] for key in agreed}
        for seat, rank in self._ranks.items():
            own = {key: value for key, value in rank.rest.items() if key not in contents.rest or key == UNMAPPED}
            for key in (key for key in own if key != UNMAPPED):
                contents.note(f"{key} differs between the ranks, so each one's is kept in {UNMAPPED}")
            if own := (own if others else {}) | unnamed_optimizers(rank, contents):
                kept = {spec.label(seat): own} if others else own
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
