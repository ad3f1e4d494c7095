"""Applies a spec: `gather` joins the tensors that the ranks store into whole tensors, and `scatter` is its inverse."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from waypost.errors import CorruptError, MismatchError, SpecError, some_of
from waypost.reshard.files.inputs import MAX_RANKS
from waypost.reshard.files.side_files import with_config
from waypost.reshard.model.arithmetic import cast, find_duplicate_files, replicated
from waypost.reshard.model.contents import MODEL, UNMAPPED, Contents
from waypost.reshard.model.hf_config import check_made_config
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import matching, param_state, transforms
from waypost.reshard.spec.matching import Match, NumberTracker, RankPlacement, check_count, rule_finder
from waypost.reshard.spec.param_state import InputKey, ParamState, apply_rules, equal_values
from waypost.reshard.spec.parameters import ParameterValues
from waypost.reshard.spec.rank_grid import RankGrid
from waypost.reshard.spec.schema import Coords, Rule, Spec, Split
from waypost.reshard.spec.syntax import Captures
from waypost.reshard.spec.transforms import StackIndex

_MAX_STORED_TENSORS = 1 << 20


def from_stored(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> Contents:
    """`gather` for a spec without ranks, which applies to a checkpoint of any format."""
    if spec.ranks:
        raise SpecError(f"{spec.where} has ranks but no `files:`, so it cannot read {contents.url}")
    return gather(spec, {(): contents}, settings, contents)


def describes(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> bool:
    """Whether the model's names fit the spec's stored side at least as well as its whole side."""

    find = {stored: rule_finder(spec.rules, stored) for stored in (True, False)}

    def misfits(stored: bool) -> int:
        found = {name: match and match.rule for name in contents.weights for match in [find[stored](name)]}
        used = set(found.values())
        needed = [rule for rule in spec.rules if rule.side(stored) and not (rule.optional or rule.when)]
        leftover = sum(not rule or is_of_other_side(name, rule, stored) for name, rule in found.items())
        return leftover + sum(rule not in used for rule in needed)

    def is_of_other_side(name: str, rule: Rule, stored: bool) -> bool:
        """Whether a catch-all rule took a name that an earlier rule has on its other side."""
        other = find[not stored](name) if rule.side(stored)[0].is_open else None
        return other is not None and other.rule.when is None and spec.rules.index(other.rule) < spec.rules.index(rule)

    if any(rule.flat for rule in spec.rules):
        return any(rule.flat and rule.stored[0].text in contents.model for rule in spec.rules)
    as_stored, as_whole = misfits(stored=True), misfits(stored=False)
    if as_stored == as_whole == 0:
        advice = "--to-spec goes the other way"
        contents.note(f"the names fit both sides of {spec.where}, and are read as its stored side; {advice}")
    return as_stored <= as_whole


def gather(spec: Spec, ranks: Mapping[Coords, Contents], settings: Mapping[str, Any], whole: Contents) -> Contents:
    """Join the ranks into one checkpoint. `whole` supplies its format, URL, config and side files, and gets notes."""
    contents = _Gatherer(spec, ranks, settings, whole).run()
    # Rank files that look equal are no error: ranks may share a seed, and a grown model repeats layers.
    cut = {axis for rule in spec.rules for axis, placement in rule.placements.items() if isinstance(placement, Split)}
    for axis in sorted(cut | {axis for number in spec.numbers.values() for axis in number.over}):
        if same := next(filter(None, map(find_duplicate_files, ranks_along(ranks, spec.ranks.index(axis)))), None):
            contents.note(f"{same[1]} holds the same values as {same[0]}, though {axis} cuts the model; is it a copy?")
    return contents


def ranks_along(ranks: Mapping[Coords, Contents], axis: int) -> list[dict[str, list[Tensor]]]:
    """Each set of ranks whose coordinates differ only along `axis`, as their weights by URL."""
    lines: dict[Coords, dict[str, list[Tensor]]] = {}
    for coords, rank in ranks.items():
        lines.setdefault((*coords[:axis], *coords[axis + 1 :]), {})[rank.url] = list(rank.weights.values())
    return list(lines.values())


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
        self._check_ranks()
        self._values.require()
        rules = self._values.active_rules()
        matches = self._match(rules)
        self._renumber(matches)
        is_distributed = len(self._ranks) > 1 and any(number.over for number in self._spec.numbers.values())
        self._numbering.sorts = is_distributed or any(match.rule.stored_is_stacked for match, _, _ in matches)
        tied = []
        for rule, captures, name, param in apply_rules(matches, self._grid, self._apply):
            if rule.tie:
                tied.append((rule, captures, param))
            else:
                _add_once(self._params, name, param, rule)
        self._numbering.check(rules, self._values, self._whole)
        ties = {name: owner for rank in self._ranks.values() for name, owner in rank.ties().items()}
        param_state.note_lost_ties(ties, self._params.values(), self._whole)
        self._tie(rules, tied)
        self._params = self._numbering.in_order(self._params)
        return self._contents()

    def _check_ranks(self) -> None:
        """Check that all ranks have one step and each optimizer, so that some stages' state cannot pass for all."""
        first, *others = ranks = self._ranks.values()
        for other in others:
            if other.step != first.step:
                raise CorruptError(f"{other.url} is from step {other.step}, and {first.url} from step {first.step}")
        for key in dict.fromkeys(key for rank in ranks for key in rank.optimizers):
            found = [(rank.url, rank.optimizers[key]) for rank in ranks if key in rank.optimizers]
            unnamed = [url for url, optimizer in found if not optimizer.is_named]
            if unnamed and any(optimizer.is_named and optimizer.slots for _, optimizer in found):
                advice = "give --parameter-names a list for each file"
                raise MismatchError(f"{key} has its parameters' names on some ranks, but not in {unnamed[0]}; {advice}")
            if lacking := [rank.url for rank in ranks if rank.weights and key not in rank.optimizers]:
                self._whole.note(f"{some_of(lacking, 4)} has no {key}, so what only it holds has no state there")

    def _match(self, rules: list[Rule]) -> list[tuple[Match, Coords, ParamState]]:
        matches, dropped, find = [], {}, rule_finder(rules, stored=True)
        known: dict[str, Match | None] = {}
        for coords, contents in self._ranks.items():
            params = param_state.split_by_parameter(contents)
            known |= {name: find(name) for name in params.keys() - known.keys()}
            if leftover := [name for name in params if known[name] is None]:
                raise matching.unmatched(self._spec, leftover, contents.url, stored=True)
            for name, param in params.items():
                if (match := known[name]) and match.rule.drop:
                    dropped[name] = f"{match.rule.where} drops it"
                elif match:
                    matches.append((match, coords, param))
            plain = (name for name, value in contents.model.items() if name not in params and value is not None)
            dropped |= dict.fromkeys(plain, "it is no tensor, so no rule can carry it")
        matching.check_all_used(rules, {match.rule for match in known.values() if match}, self._whole.url, stored=True)
        for name, why in dropped.items():
            self._whole.leave_behind(f"{MODEL}/{name}", why)
        return matches

    def _renumber(self, matches: list[tuple[Match, Coords, ParamState]]) -> None:
        """Change each rank's local layer and expert numbers, in the matches' captures, to the whole model's."""
        for name, number in self._spec.numbers.items():
            having = [at for at, (match, _, _) in enumerate(matches) if name in match.captures]
            if having and number.over and number.local:
                assignment = RankPlacement(self._spec, number, self._grid.degrees)
                found: dict[Coords, set[int]] = {block: set() for block in assignment.blocks}
                blocks = {coords: assignment.block_of(coords) for coords in self._ranks}
                for match, coords, _ in map(matches.__getitem__, having):
                    found[blocks[coords]].add(int(match.captures[name]))
                files = {blocks[coords]: url for coords, url in reversed(self._files.items())}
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
                for at in having:
                    (rule, which, captures), coords, param = matches[at]
                    if start := starts[blocks[coords]]:
                        matches[at] = Match(rule, which, captures | {name: int(captures[name]) + start}), coords, param
            numbers = {int(matches[at][0].captures[name]) for at in having}
            check_count(name, number, numbers, self._values, self._whole.url)

    def _apply(
        self, rule: Rule, captures: Captures, inputs: Mapping[InputKey, Tensor], what: str, is_slot: bool
    ) -> dict[str, Tensor]:
        held: dict[tuple[int, StackIndex], dict[Coords, Tensor]] = {}
        for (which, index, coords), tensor in inputs.items():
            held.setdefault((which, index), {})[coords] = tensor
        joined = {key: self._grid.join(rule, by, self._files, what, is_slot) for key, by in held.items()}
        if rule.flat:
            whole = transforms.unflattened(rule.flat, joined[0, ()], self._values, what)
        else:
            made = transforms.apply_all(rule, joined, self._values, what, reading=True)
            self._numbering.count(rule, captures, {index for _, index in (*joined, *made)})
            whole = {
                self._numbering.name(rule.named[which], _of_item(rule, captures, index)): tensor
                for (which, index), tensor in made.items()
            }
        dtype = None if is_slot else rule.cast[1]
        return {name: cast(tensor, dtype, what) for name, tensor in whole.items()} if dtype else whole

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
                _add_once(self._params, rule.whole[0].fill(captures), ParamState(name, owner.where, owner.weight), rule)

    def _contents(self) -> Contents:
        spec, whole, (first, *others) = self._spec, self._whole, self._ranks.values()
        optimizers = {key: found for rank in (*others[::-1], first) for key, found in rank.optimizers.items()}
        unnamed = {key for rank in self._ranks.values() for key, one in rank.optimizers.items() if not one.is_named}
        optimizers = {key: found for key, found in optimizers.items() if key not in unnamed}
        originals = {path: entry for rank in (*others, first) for path, entry in rank.originals.items()}
        like = replace(whole, optimizers=optimizers, rest={}, originals=originals, step=first.step)
        contents = param_state.to_contents(self._params, like)
        for key, value in first.rest.items():
            if all(equal_values(value, other.rest.get(key, ())) for other in others):
                contents.rest[key] = value
        for coords, rank in self._ranks.items():
            own = {key: value for key, value in rank.rest.items() if key not in contents.rest or key == UNMAPPED}
            for key in (key for key in own if key != UNMAPPED):
                contents.note(f"{key} differs between the ranks, so each one's is kept in {UNMAPPED}")
            if own := (own if others else {}) | param_state.unnamed_optimizers(rank, contents):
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
        self._params = param_state.split_by_parameter(contents)
        self._rules: list[Rule] = []
        self._numbering = NumberTracker(spec, reading=False)
        self._count = 0

    def run(self) -> dict[Coords, Contents]:
        self._values.require()
        self._rules = self._values.active_rules()
        matches = self._match()
        copies = self._tie(matches)
        named = [*matches.items(), *copies]
        self._assign_numbers(named)
        self._numbering.sorts = any(match.rule.stack and not match.rule.stored_is_stacked for _, match in named)
        # The members of a flat buffer all match one pattern, so their names tell them apart.
        tagged = [(match, name if match.rule.flat else None, self._params[name]) for name, match in named]
        del matches, named
        self._add_all(apply_rules(tagged, self._grid, self._apply))
        self._numbering.check(self._rules, self._values, self._contents)
        ties = self._contents.ties()
        for held in self._ranks.values():
            param_state.note_lost_ties(ties, held.values(), self._contents)
        self._ranks = {coords: self._numbering.in_order(held) for coords, held in self._ranks.items()}
        return self._contents_of_ranks()

    def _match(self) -> dict[str, Match]:
        contents = self._contents
        members = {}
        for rule in self._rules:
            if rule.flat and (rule.flat.parameter is None or self._values.knows(rule.flat.parameter)):
                members[rule] = transforms.flat_shapes(rule.flat, self._values)
        find = self._rule_finder(members)
        found = {name: find(name) for name in self._params}
        if leftover := [name for name, match in found.items() if match is None]:
            raise matching.unmatched(self._spec, leftover, contents.url, stored=False)
        matches = {name: match for name, match in found.items() if match}
        matching.check_all_used(self._rules, {match.rule for match in matches.values()}, contents.url, stored=False)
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

    def _rule_finder(self, members: Mapping[Rule, Mapping[str, object]]) -> Callable[[str], Match | None]:
        """As `rule_finder`, but a flat buffer takes its listed members, or with no list and no pattern every name."""
        buffers = [rule for rule in self._rules if rule in members or (rule.flat and not rule.whole)]
        by_pattern = rule_finder((rule for rule in self._rules if rule not in buffers), stored=False)
        order = {rule: at for at, rule in enumerate(self._rules)}

        def find(name: str) -> Match | None:
            match = by_pattern(name)
            buffer = next((rule for rule in buffers if name in members.get(rule, (name,))), None)
            return Match(buffer, 0, {}) if buffer and not (match and order[match.rule] < order[buffer]) else match

        return find if buffers else by_pattern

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
                assignment = RankPlacement(self._spec, number, self._grid.degrees)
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
            self._numbering.count(rule, captures, {index for _, index in (*whole, *made)})
        shards: dict[tuple[Coords, str], Tensor] = {}
        for (which, index), tensor in made.items():
            local, pattern = _of_item(rule, captures, index), rule.stored[which]
            fixed: dict[str, int] = {}
            for key in pattern.names if self._places else ():
                if key in self._places:
                    positions, number = self._places[key][int(local[key])]
                    local, fixed = local | {key: number}, fixed | positions
            name = self._numbering.name(pattern, local)
            for coords, part in self._grid.distribute(rule, tensor, fixed, what):
                shards[coords, name] = part
            if len(shards) + self._count > _MAX_STORED_TENSORS:
                raise MismatchError(f"the ranks would store more than {_MAX_STORED_TENSORS} tensors in all")
        return shards

    def _add_all(self, made: Iterable[tuple[Rule, Captures, tuple[Coords, str], ParamState]]) -> None:
        find, has_ties = rule_finder(self._rules, stored=True), any(rule.tie for rule in self._rules)
        read_by: dict[str, Rule | None] = {}
        held: dict[Coords, set[Tensor]] = {coords: set() for coords in self._ranks}
        for rule, _, (coords, name), param in made:
            is_copy = rule.tie and param.weight in held[coords]
            kept = ParamState(param.name, param.where, param.weight) if is_copy else param
            _add_once(self._ranks[coords], name, kept, rule)
            self._count += 1
            if has_ties:
                held[coords].add(param.weight)
            if name not in read_by:
                read_by[name] = back.rule if (back := find(name)) else None
            if read_by[name] is not rule:
                raise MismatchError(f"{rule.where}: {param.name} becomes {name}, which this rule would not read back")

    def _contents_of_ranks(self) -> dict[Coords, Contents]:
        like = replace(self._contents, rest=dict(self._contents.rest))
        if kept := param_state.unnamed_optimizers(self._contents, like):
            like.rest[UNMAPPED] = {**like.rest.get(UNMAPPED, {}), **kept}
        self._values.record_in(like, "stored")
        # A flat buffer is lost without its shapes.
        listed = [rule.flat.parameter for rule in self._rules if rule.flat and rule.flat.parameter]
        if shapes := self._values.recorded(listed):
            like.rest = with_config(like.rest, shapes)
        return {coords: param_state.to_contents(params, like) for coords, params in self._ranks.items()}


def _of_item(rule: Rule, captures: Captures, index: StackIndex) -> Captures:
    """The captures of one item of the rule's stack, or of the stack itself if `index` is empty."""
    return captures | dict(zip(rule.stack, index, strict=True)) if index else captures


def _add_once(params: dict[str, ParamState], name: str, param: ParamState, rule: Rule) -> None:
    if (other := params.setdefault(name, param)) is not param:
        raise MismatchError(f"{rule.where}: {param.name} and {other.name} would both become {name}, an overlap")
