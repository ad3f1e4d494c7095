"""Carries each parameter's optimizer state, groups and ties through a spec's rules, in either direction."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from waypost.errors import MismatchError, UnsupportedError
from waypost.reshard.model.arithmetic import copies_of, replicated
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import MASTER, MODEL, STEP, UNMAPPED, Contents, ParamGroup, SavedOptimizer
from waypost.reshard.model.optimizer_states import mark_own_masters, state_dict_of
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec.matching import Match
from waypost.reshard.spec.rank_grid import RankGrid
from waypost.reshard.spec.schema import Rule
from waypost.reshard.spec.syntax import Captures
from waypost.reshard.spec.transforms import StackIndex
from waypost.universal_format.manifest import MASTER_ORIGIN, Key, TensorEntry

Out = TypeVar("Out", bound=Hashable)
# Identifies one input of a rule: the index of the pattern that matched, the position in a stack, and a tag.
InputKey = tuple[int, StackIndex, Any]
# An optimizer's key, and the key of one of its slots.
_SlotKey = tuple[str, Key]
_Apply = Callable[[Mapping[InputKey, Tensor], str, bool], Mapping[Out, Tensor]]

_MAX_COMPARED_BYTES = 1 << 16
# Never changed, so all parameters without optimizer state share it.
_NOTHING: dict[Any, Any] = {}


@dataclass(slots=True)
class ParamState:
    """A weight with its slots and its group in every optimizer. Its dicts are shared, and never changed."""

    # The source's name and file, for messages.
    name: str
    where: str
    weight: Tensor
    slots: dict[_SlotKey, Any] = field(default_factory=lambda: _NOTHING)
    # By the optimizer's key.
    groups: dict[str, ParamGroup] = field(default_factory=lambda: _NOTHING)
    # By the optimizer's key: the position in a group that is not in the model's order. torch loads by position.
    positions: dict[str, int] = field(default_factory=lambda: _NOTHING)

    def take_state(self, tied: "ParamState", report: Contents) -> None:
        """Adopt the optimizer state of a parameter that is tied to this one. An optimizer keeps one state for both."""
        trained = {key for key, _ in self.slots}
        if trained & {key for key, _ in tied.slots}:
            why = f"it is tied to {self.name}, which has its own"
            report.leave_behind(f"the optimizer's state for {tied.name}", why)
        self.slots = self.slots | {slot: value for slot, value in tied.slots.items() if slot[0] not in trained}
        self.groups, self.positions = tied.groups | self.groups, tied.positions | self.positions


_Tagged = tuple[Match, Any, ParamState]


def apply_rules(
    matches: list[_Tagged],
    grid: RankGrid,
    transform: Callable[[Rule, Captures, Mapping[InputKey, Tensor], str, bool], Mapping[Out, Tensor]],
) -> Iterator[tuple[Rule, Captures, Out, ParamState]]:
    """Run `transform` on the weights, and then on each slot, of the parameters that share a rule and its captures.

    Each match has a tag, such as its rank, that tells it from others of its pattern. `transform` is given the rule, the
    captures, the tensors, a name for errors, and whether the tensors are slots. `matches` is emptied to save memory.
    """
    uses = Counter([param.weight for _, _, param in matches])
    tied = {weight for weight, count in uses.items() if count > 1}
    instances = _instances(matches)[::-1]
    del uses, matches[:]
    # Rules that transform the same weights in the same way must give the same objects, or ties would be lost.
    cache: dict[object, list[Tensor]] = {}
    agreed: set[tuple[int, int]] = set()
    while instances:
        rule, captures, inputs = _inputs_of(instances.pop())
        params, sources = list(inputs.values()), {key: param.weight for key, param in inputs.items()}
        first, has_state = params[0], any(param.slots or param.groups for param in params)
        try:
            weights = transform(rule, captures, sources, first.name, False)
            if first.weight in tied:
                shared = cache.setdefault((grid.signature(rule), *sources.items()), list(weights.values()))
                weights = dict(zip(weights, shared, strict=True))
            values, groups, positions = _NOTHING, _NOTHING, _NOTHING
            if has_state:
                apply, slots = partial(transform, rule, captures), {slot: 0 for one in params for slot in one.slots}
                values = {slot: _transform_slot(rule, apply, slot, inputs, weights) for slot in slots}
                groups = _groups_of(params, agreed)
                positions = {key: at for param in params[::-1] for key, at in param.positions.items()} or _NOTHING
        except (MismatchError, UnsupportedError) as error:
            raise type(error)(f"{rule.where}: {error}") from None
        for out, weight in weights.items():
            own = values and {slot: by_output[out] for slot, by_output in values.items() if out in by_output}
            yield rule, captures, out, ParamState(first.name, first.where, weight, own, groups, positions)


def _instances(matches: Iterable[_Tagged]) -> list[list[_Tagged]]:
    """The matches, grouped by their rule and those of its captures that are not stacked."""
    instances: dict[object, list[_Tagged]] = {}
    for tagged in matches:
        rule, _, captures = tagged[0]
        key = rule, *[captures[name] for name in sorted(captures) if name not in rule.stack and not rule.flat]
        if key in instances:
            instances[key].append(tagged)
        else:
            instances[key] = [tagged]
    return list(instances.values())


def _inputs_of(instance: list[_Tagged]) -> tuple[Rule, Captures, dict[InputKey, ParamState]]:
    rule, _, captures = instance[0][0]
    if not (stacked := [name for name in rule.stack if name in captures]):
        return rule, {} if rule.flat else captures, {(match.which, (), tag): param for match, tag, param in instance}
    inputs = {
        (which, tuple([int(found[name]) for name in stacked]), tag): param for (_, which, found), tag, param in instance
    }
    return rule, {name: value for name, value in captures.items() if name not in stacked}, inputs


def _transform_slot(
    rule: Rule, apply: _Apply[Out], slot: _SlotKey, inputs: Mapping[InputKey, ParamState], weights: Mapping[Out, Tensor]
) -> Mapping[Out, Any]:
    """A slot of its parameter's shape is transformed like the weight. Any other must agree, and is copied."""
    holders = {key: param for key, param in inputs.items() if slot in param.slots}
    found = [param.slots[slot] for param in holders.values()]
    what = f"{slot[0]}/{next(iter(holders.values())).name}/{slot[1]}"
    if len(holders) < len(inputs):
        covered = apply({key: param.weight for key, param in holders.items()}, what, True)
        if any(key not in covered or covered[key].shape != weight.shape for key, weight in weights.items()):
            lacking = next(param for key, param in inputs.items() if key not in holders)
            raise MismatchError(
                f"{lacking.name} of {lacking.where} has no {slot[1]} in {slot[0]}, as the tensors that it joins "
                "have, which leaves a gap; leave the optimizer out with --only model"
            )
    shaped = (isinstance(p.slots[slot], Tensor) and p.slots[slot].shape == p.weight.shape for p in holders.values())
    if slot[1] != STEP and all(shaped):
        return apply(dict(zip(holders, found, strict=True)), what, True)
    is_untouched = len({id(tensor) for tensor in (*weights.values(), *(p.weight for p in inputs.values()))}) == 1
    if not is_untouched and any(tensor.numel > 1 for _, tensor in tensors_in(found)) and rule.moves_elements:
        raise UnsupportedError(
            f"{what} has neither its parameter's shape nor one element, so it cannot follow the rule; leave the "
            "optimizer out with --only model"
        )
    if all(isinstance(value, Tensor) for value in found):
        agreed = replicated([(f"{p.name} of {p.where}", p.slots[slot]) for p in holders.values()], what)
        # Each gets its own copy. A shared tensor would be a tie, whose step an optimizer would increment many times.
        return dict(zip(weights, copies_of(agreed, len(weights)), strict=True))
    if not all(equal_values(found[0], other) for other in found[1:]):
        raise MismatchError(f"{what} differs between the tensors or ranks that the rule joins")
    return dict.fromkeys(weights, found[0])


def split_by_parameter(contents: Contents) -> dict[str, ParamState]:
    """Regroup the model and the optimizers with named parameters by parameter."""
    url, none = contents.url, _NOTHING
    params = {name: ParamState(name, url, weight, none, none, none) for name, weight in contents.weights.items()}
    for key, optimizer in contents.optimizers.items():
        if not optimizer.is_named:
            continue
        order = {name: at for at, name in enumerate(params)}
        members = {name: home for group in optimizer.groups for home in [{key: group}] for name in group.parameters}
        slot_keys = {slot: (key, slot) for slots in optimizer.slots.values() for slot in slots}
        for name in dict.fromkeys([*members, *optimizer.slots]):
            if (param := params.get(name)) is None:
                raise MismatchError(f"{key} in {contents.url} has state for {name[:200]}, which the model lacks")
            param.slots = param.slots | {slot_keys[slot]: one for slot, one in optimizer.slots.get(name, {}).items()}
            if name in members:
                param.groups = param.groups | members[name] if param.groups else members[name]
        for group in optimizer.groups:
            if not all(order[before] < order[after] for before, after in pairwise(group.parameters)):
                for position, name in enumerate(group.parameters):
                    params[name].positions = params[name].positions | {key: position}
    return params


def to_contents(params: Mapping[str, ParamState], like: Contents) -> Contents:
    """The inverse of `split_by_parameter`. All but the model and the optimizers comes from `like`, notes included."""
    optimizers = {key: SavedOptimizer(extra=found.extra) for key, found in like.optimizers.items() if found.is_named}
    made: dict[tuple[str, int], list[ParamGroup]] = {}

    def shared_group(key: str, group: ParamGroup) -> ParamGroup:
        candidates = made.setdefault((key, group.index), [])
        shared = next((other for other in candidates if equal_values(other.options, group.options)), None)
        if shared is None:
            candidates.append(shared := replace(group, parameters=[]))
            optimizers.setdefault(key, SavedOptimizer()).groups.append(shared)
        return shared

    homes: dict[tuple[str, int], ParamGroup] = {}
    for name, param in params.items():
        for (key, slot), value in param.slots.items():
            if key not in optimizers:
                optimizers[key] = SavedOptimizer()
            optimizers[key].slots.setdefault(name, {})[slot] = value
        for key, group in param.groups.items():
            if (key, id(group)) not in homes:
                homes[key, id(group)] = shared_group(key, group)
            homes[key, id(group)].parameters.append(name)
    for key, optimizer in optimizers.items():
        # An empty group stays, since the position of a group is all that names it.
        for group in like.optimizers[key].groups if key in like.optimizers else ():
            if (key, group.index) not in made:
                shared_group(key, group)
        optimizer.groups.sort(key=lambda group: group.index)
        positions = {name: param.positions.get(key, 0) for name, param in params.items()}
        for group in optimizer.groups:
            group.parameters.sort(key=positions.__getitem__)
    model = {name: param.weight for name, param in params.items()}
    originals = {path: entry for path, entry in like.originals.items() if path[0] not in (MODEL, *optimizers)}
    for key, optimizer in optimizers.items():
        # If the optimizer updated its master weights itself, mark those of the new parameters too.
        marks = (entry for path, entry in like.originals.items() if path[::2] == (key, MASTER))
        if any(isinstance(mark, TensorEntry) and mark.origin != MASTER_ORIGIN for mark in marks):
            mark_own_masters(originals, key, optimizer)
    return replace(like, model=model, optimizers=optimizers, rest=dict(like.rest), originals=originals)


def unnamed_optimizers(contents: Contents, report: Contents) -> dict[Key, Any]:
    """The state dicts of optimizers with numbered parameters, to set aside: positions mean nothing in a new layout.

    Also reports any other state that the spec cannot rearrange.
    """
    for name, entry in contents.originals.items():
        if (entry.parameter or "").startswith(f"{MODEL}/") and name[0] in contents.rest:
            advice = "leave it out with --only"
            raise UnsupportedError(f"{name[0]} has parameters outside the model, so it cannot follow a spec; {advice}")
    kept: dict[Key, Any] = {k: state_dict_of(found) for k, found in contents.optimizers.items() if not found.is_named}
    for key in kept:
        report.note(f"{key} cannot follow the spec without its parameters' names, and is kept as it is in {UNMAPPED}")
    for key, value in contents.rest.items():
        if key != UNMAPPED and any(len(tensor.shape) > 1 for _, tensor in tensors_in(value)):
            report.note(f"a spec rearranges only the model and its optimizers, so {key} is as it was")
    return kept


def note_lost_ties(ties: Mapping[str, str], params: Iterable[ParamState], report: Contents) -> None:
    """Add a note for each tied weight that the rules turned into a tensor of its own."""
    made: dict[str, set[Tensor]] = {}
    for param in params if ties else ():
        made.setdefault(param.name, set()).add(param.weight)
    for name, owner in ties.items():
        if name in made and not made[name] <= made.get(owner, set()):
            report.note(f"{name} is tied to {owner}, and becomes a tensor of its own; a rule with `tie:` keeps it tied")


def equal_values(first: Any, second: Any) -> bool:
    """Whether two nested values are equal. Large tensors are not read, and so count as different."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        comparable = (first.dtype, first.shape) == (second.dtype, second.shape) and first.nbytes <= _MAX_COMPARED_BYTES
        return comparable and first.read().tobytes() == second.read().tobytes()
    if type(first) is not type(second):
        return False
    if isinstance(first, dict | list | tuple):
        ours, theirs = (one if isinstance(one, dict) else dict(enumerate(one)) for one in (first, second))
        return ours.keys() == theirs.keys() and all(equal_values(item, theirs[key]) for key, item in ours.items())
    return bool(first == second) or repr(first) == repr(second)


def _groups_of(params: Sequence[ParamState], agreed: set[tuple[int, int]]) -> dict[str, ParamGroup]:
    """The group, by optimizer, of a tensor that is made from `params`. Their groups' options must agree.

    `agreed` gathers the ids of the pairs of groups that do.
    """
    if len(params) == 1:
        return params[0].groups
    homes: dict[str, ParamState] = {}
    for param in params:
        for key, group in param.groups.items():
            first = (home := homes.setdefault(key, param)).groups[key]
            if (id(first), id(group)) not in agreed and not equal_values(first.options, group.options):
                raise MismatchError(
                    f"{home.name} of {home.where} and {param.name} of {param.where} become one tensor, but {key} has "
                    "different settings for them"
                )
            agreed.add((id(first), id(group)))
    return {key: home.groups[key] for key, home in homes.items()}
