"""How an optimizer's state follows its parameters through a rule, in either direction."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from waypost.errors import MismatchError, UnsupportedError
from waypost.reshard.model.arithmetic import same
from waypost.reshard.model.contents import MASTER, MODEL, STEP, UNMAPPED, Contents, Group, Optimizer, tensors_in
from waypost.reshard.model.optimizer_states import mark_own_masters, state_dict_of
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec.matching import Match
from waypost.reshard.spec.model import Rule
from waypost.reshard.spec.patterns import Captures
from waypost.reshard.spec.placement import Grid
from waypost.reshard.spec.steps import Index
from waypost.universal_format.manifest import MASTER_ORIGIN, Key, TensorEntry

Out = TypeVar("Out", bound=Hashable)
# Identifies one input of a rule: the index of the pattern that matched, the position in a stack, and a tag.
InputKey = tuple[int, Index, Any]
# An optimizer's key, and the key of one of its slots.
_SlotKey = tuple[str, Key]

_MAX_COMPARED_BYTES = 1 << 16


@dataclass
class Bundle:
    """A parameter with all that belongs to it."""

    # For messages.
    name: str
    where: str
    weight: Tensor
    slots: dict[_SlotKey, Any] = field(default_factory=dict)
    # By the optimizer's key.
    groups: dict[str, Group] = field(default_factory=dict)
    # Its place in each group that is not in the model's order. torch's optimizers load by position.
    places: dict[str, int] = field(default_factory=dict)

    def take_state(self, tied: "Bundle", report: Contents) -> None:
        """One tensor under two names has one state in each optimizer."""
        trained = {key for key, _ in self.slots}
        if trained & {key for key, _ in tied.slots}:
            report.leave(f"the optimizer's state for {tied.name}", f"it is tied to {self.name}, which has its own")
        self.slots = self.slots | {slot: value for slot, value in tied.slots.items() if slot[0] not in trained}
        self.groups, self.places = tied.groups | self.groups, tied.places | self.places


def apply_rules(
    matches: Iterable[tuple[Match, Hashable, Bundle]],
    grid: Grid,
    transform: Callable[[Rule, Captures, Mapping[InputKey, Tensor], str, bool], Mapping[Out, Tensor]],
) -> Iterator[tuple[Rule, Captures, Out, Bundle]]:
    """Run `transform` on the weights, and then on each slot, of the parameters that share a rule and its captures.

    Each match has a tag, such as its rank, that tells it from others of its pattern. `transform` is given the rule, the
    captures, the tensors, a name for errors, and whether the tensors are slots.
    """
    instances: dict[tuple[Rule, object], tuple[Captures, dict[InputKey, Bundle]]] = {}
    for (rule, which, found), tag, bundle in matches:
        captures = {} if rule.flat else dict(found)
        index = tuple(int(captures.pop(key)) for key in rule.stack if key in captures)
        _, inputs = instances.setdefault((rule, frozenset(captures.items())), (captures, {}))
        inputs[which, index, tag] = bundle
    # Rules that transform the same weights in the same way must give the same objects, or ties would be lost.
    signatures = {rule: grid.treatment(rule) for rule in {rule for rule, _ in instances}}
    cache: dict[object, list[Tensor]] = {}
    for (rule, _), (captures, inputs) in instances.items():
        apply, first = partial(transform, rule, captures), next(iter(inputs.values()))
        sources = {key: bundle.weight for key, bundle in inputs.items()}
        try:
            made = apply(sources, first.name, False)
            shared = cache.setdefault((signatures[rule], *sources.items()), list(made.values()))
            weights = dict(zip(made, shared, strict=True))
            slots = dict.fromkeys(slot for bundle in inputs.values() for slot in bundle.slots)
            values = {slot: _transform_slot(rule, apply, slot, inputs, weights) for slot in slots}
            groups = _groups_of(list(inputs.values()))
        except (MismatchError, UnsupportedError) as error:
            raise type(error)(f"{rule.where}: {error}") from None
        places = {key: place for bundle in reversed(inputs.values()) for key, place in bundle.places.items()}
        for out, weight in weights.items():
            own = {slot: by_output[out] for slot, by_output in values.items() if out in by_output}
            yield rule, captures, out, Bundle(first.name, first.where, weight, own, groups, places)


def _transform_slot(
    rule: Rule,
    apply: Callable[[Mapping[InputKey, Tensor], str, bool], Mapping[Out, Tensor]],
    slot: _SlotKey,
    inputs: Mapping[InputKey, Bundle],
    weights: Mapping[Out, Tensor],
) -> Mapping[Out, Any]:
    """A slot of its parameter's shape is transformed like the weight. Any other must agree, and is copied."""
    holders = {key: bundle for key, bundle in inputs.items() if slot in bundle.slots}
    found = [bundle.slots[slot] for bundle in holders.values()]
    what = f"{slot[0]}/{next(iter(holders.values())).name}/{slot[1]}"
    if len(holders) < len(inputs):
        covered = apply({key: bundle.weight for key, bundle in holders.items()}, what, True)
        if any(key not in covered or covered[key].shape != weight.shape for key, weight in weights.items()):
            lacking = next(bundle for key, bundle in inputs.items() if key not in holders)
            raise MismatchError(
                f"{lacking.name} of {lacking.where} has no {slot[1]} in {slot[0]}, as the tensors that it joins "
                "have, which leaves a gap; leave the optimizer out with --only model"
            )
    shaped = (isinstance(b.slots[slot], Tensor) and b.slots[slot].shape == b.weight.shape for b in holders.values())
    if slot[1] != STEP and all(shaped):
        return apply(dict(zip(holders, found, strict=True)), what, True)
    is_untouched = len({id(tensor) for tensor in (*weights.values(), *(b.weight for b in inputs.values()))}) == 1
    if rule.moves_elements and not is_untouched and any(tensor.numel > 1 for _, tensor in tensors_in(found)):
        raise UnsupportedError(
            f"{what} has neither its parameter's shape nor one element, so it cannot follow the rule; leave the "
            "optimizer out with --only model"
        )
    if all(isinstance(value, Tensor) for value in found):
        agreed = same([(f"{b.name} of {b.where}", b.slots[slot]) for b in holders.values()], what)
        # One tensor under many names would be a tie, and an optimizer would count its step once for each.
        return {key: copy(agreed) for key in weights}
    if not all(alike(found[0], other) for other in found[1:]):
        raise MismatchError(f"{what} differs between the tensors or ranks that the rule joins")
    return dict.fromkeys(weights, found[0])


def bundles_of(contents: Contents) -> dict[str, Bundle]:
    bundles = {name: Bundle(name, contents.url, weight) for name, weight in contents.weights.items()}
    order = {name: at for at, name in enumerate(bundles)}
    for key, optimizer in contents.optimizers.items():
        if not optimizer.is_named:
            continue
        members = {name: group for group in optimizer.groups for name in group.parameters}
        for name in dict.fromkeys([*members, *optimizer.slots]):
            if name not in bundles:
                raise MismatchError(f"{key} in {contents.url} has state for {name[:200]}, which the model lacks")
            bundles[name].slots |= {(key, slot): value for slot, value in optimizer.slots.get(name, {}).items()}
            if name in members:
                bundles[name].groups[key] = members[name]
        for group in optimizer.groups:
            if not all(order[before] < order[after] for before, after in pairwise(group.parameters)):
                for place, name in enumerate(group.parameters):
                    bundles[name].places[key] = place
    return bundles


def contents_with(bundles: Mapping[str, Bundle], like: Contents) -> Contents:
    """Contents whose model and named optimizers are these bundles. Notes are shared with `like`."""
    optimizers = {key: Optimizer(extra=found.extra) for key, found in like.optimizers.items() if found.is_named}
    made: dict[tuple[str, int], list[Group]] = {}

    def twin_of(key: str, group: Group) -> Group:
        twins = made.setdefault((key, group.index), [])
        if (twin := next((other for other in twins if alike(other.options, group.options)), None)) is None:
            twins.append(twin := replace(group, parameters=[]))
            optimizers.setdefault(key, Optimizer()).groups.append(twin)
        return twin

    for name, bundle in bundles.items():
        for (key, slot), value in bundle.slots.items():
            optimizers.setdefault(key, Optimizer()).slots.setdefault(name, {})[slot] = value
        for key, group in bundle.groups.items():
            twin_of(key, group).parameters.append(name)
    for key, optimizer in optimizers.items():
        # An empty group stays, since the position of a group is all that names it.
        for group in like.optimizers[key].groups if key in like.optimizers else ():
            if (key, group.index) not in made:
                twin_of(key, group)
        optimizer.groups.sort(key=lambda group: group.index)
        places = {name: bundle.places.get(key, 0) for name, bundle in bundles.items()}
        for group in optimizer.groups:
            group.parameters.sort(key=places.__getitem__)
    model = {name: bundle.weight for name, bundle in bundles.items()}
    originals = {path: entry for path, entry in like.originals.items() if path[0] not in (MODEL, *optimizers)}
    for key, optimizer in optimizers.items():
        # A master that the optimizer keeps up itself is marked so, and stays among its slots.
        marks = (entry for path, entry in like.originals.items() if path[::2] == (key, MASTER))
        if any(isinstance(mark, TensorEntry) and mark.origin != MASTER_ORIGIN for mark in marks):
            mark_own_masters(originals, key, optimizer)
    return replace(like, model=model, optimizers=optimizers, rest=dict(like.rest), originals=originals)


def unnamed_optimizers(contents: Contents, report: Contents) -> dict[Key, Any]:
    """Their positions mean nothing in another layout, so they are set aside where no optimizer takes them."""
    for name, entry in contents.originals.items():
        if (entry.parameter or "").startswith(f"{MODEL}/") and name[0] in contents.rest:
            raise UnsupportedError(
                f"{name[0]} has parameters outside the model, so it cannot follow a spec; leave it out with --only"
            )
    kept: dict[Key, Any] = {k: state_dict_of(found) for k, found in contents.optimizers.items() if not found.is_named}
    for key in kept:
        report.note(f"{key} cannot follow the spec without its parameters' names, and is kept as it is in {UNMAPPED}")
    for key, value in contents.rest.items():
        if key != UNMAPPED and any(len(tensor.shape) > 1 for _, tensor in tensors_in(value)):
            report.note(f"a spec rearranges only the model and its optimizers, so {key} is as it was")
    return kept


def note_lost_ties(ties: Mapping[str, str], bundles: Iterable[Bundle], report: Contents) -> None:
    made: dict[str, set[Tensor]] = {}
    for bundle in bundles if ties else ():
        made.setdefault(bundle.name, set()).add(bundle.weight)
    for name, owner in ties.items():
        if name in made and not made[name] <= made.get(owner, set()):
            report.note(f"{name} is tied to {owner}, and becomes a tensor of its own; a rule with `tie:` keeps it tied")


def alike(first: Any, second: Any) -> bool:
    """Large tensors are not read, and so count as different."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        comparable = (first.dtype, first.shape) == (second.dtype, second.shape) and first.nbytes <= _MAX_COMPARED_BYTES
        return comparable and first.read().tobytes() == second.read().tobytes()
    if type(first) is not type(second):
        return False
    if isinstance(first, dict | list | tuple):
        ours, theirs = (one if isinstance(one, dict) else dict(enumerate(one)) for one in (first, second))
        return ours.keys() == theirs.keys() and all(alike(item, theirs[key]) for key, item in ours.items())
    return bool(first == second) or repr(first) == repr(second)


def _groups_of(bundles: Sequence[Bundle]) -> dict[str, Group]:
    homes: dict[str, Bundle] = {}
    for bundle in bundles:
        for key, group in bundle.groups.items():
            if not alike((home := homes.setdefault(key, bundle)).groups[key].options, group.options):
                raise MismatchError(
                    f"{home.name} of {home.where} and {bundle.name} of {bundle.where} become one tensor, but {key} has "
                    "different settings for them"
                )
    return {key: home.groups[key] for key, home in homes.items()}
