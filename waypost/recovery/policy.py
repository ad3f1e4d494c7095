"""Chooses how a pipeline recovers the layers that no live replica has, and which layers can stand in for them.

A stage is a run of layers. The first and last layers are the embedding and the head, and those between are the body.
Layers of one kind can be averaged, and a layer whose kind is None cannot.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf, isfinite
from typing import Any, NamedTuple

from waypost.errors import RecoveryError, UsageError, did_you_mean, some_of

Kinds = Sequence[Hashable | None]
EXACT, STALE, CHECKFREE, CHECKFREE_PLUS = METHODS = "exact", "stale", "checkfree", "checkfree+"
LR_BOOST = 1.1
DEFAULT_METHODS = EXACT, STALE, CHECKFREE


class Donor(NamedTuple):
    """A layer that goes into the average which replaces a lost one.

    Attributes:
        layer: The donor's number.
        weight: Its weight in the average: the gradient norm of its stage, or 1 if the norms are all 0 or not finite.

    Example:
        states = [layers[donor.layer].state_dict() for donor in one_repair.donors]
    """

    layer: int
    weight: float


def split(layers: int, stages: int) -> list[range]:
    """Cut layers into stages with even shares of the body, the larger shares first.

    Args:
        layers: The number of layers, with the embedding and the head. These two join the end stages if they can.
        stages: The number of stages.

    Returns:
        The layers of each stage.

    Raises:
        UsageError: `stages` is not from 1 to `layers`.

    Example:
        assert recovery.split(6, 2) == [range(0, 3), range(3, 6)]
    """
    if type(stages) is not int or not 1 <= stages <= layers:
        raise UsageError(f"{layers} layers make from 1 to {layers} stages, not {stages!r}")
    first, count = (1, layers - 2) if stages <= layers - 2 else (0, layers)
    cuts = [first + stage * (count // stages) + min(stage, count % stages) for stage in range(1, stages)]
    return [range(start, stop) for start, stop in pairwise([0, *cuts, layers])]


def body_of(stage: range, layers: int) -> range:
    """The layers of `stage` without the embedding and the head."""
    return range(max(stage.start, 1), min(stage.stop, layers - 1))


def swapped_pairs(stages: Sequence[range], kinds: Kinds) -> list[int]:
    """The first stage of each pair that CheckFree+ swaps. Both must begin and end with the same kinds of layer."""

    def ends(stage: range) -> object:
        body = body_of(stage, len(kinds))
        found = (kinds[body[0]], kinds[body[-1]]) if body else (None,)
        return None if None in found else found

    firsts = sorted({0, len(stages) - 2}) if len(stages) > 1 else []
    return [at for at in firsts if ends(stages[at]) is not None and ends(stages[at]) == ends(stages[at + 1])]


def layer_order(stages: Sequence[range], kinds: Kinds, microbatch: int) -> list[int]:
    """Give the order in which CheckFree+ runs the layers for one microbatch.

    Args:
        stages: The layers of each stage.
        kinds: Each layer's `kind_of`.
        microbatch: The microbatch's number, counted on from step to step.

    Returns:
        Every layer once. An odd microbatch has the first two stages swapped, and the last two. With three stages, the
        two pairs take turns.

    Example:
        for layer in recovery.layer_order(stages, kinds, microbatch):
            hidden = layers[layer](hidden)
    """
    bodies, pairs = [body_of(stage, len(kinds)) for stage in stages], swapped_pairs(stages, kinds)
    if pairs == [0, 1]:
        pairs = [microbatch // 2 % 2]
    for at in pairs if microbatch % 2 else ():
        bodies[at], bodies[at + 1] = bodies[at + 1], bodies[at]
    return list(dict.fromkeys([0, *(layer for body in bodies for layer in body), len(kinds) - 1]))


def _donors_of(
    layer: int, stages: Sequence[range], kinds: Kinds, norms: Sequence[float], lost: Collection[int]
) -> list[Donor]:
    """Find a donor on each side: the layer of the same kind and position in the nearest stage that still has one."""
    if kinds[layer] is None or not 0 < layer < len(kinds) - 1:
        return []
    alike = [[other for other in body_of(stage, len(kinds)) if kinds[other] == kinds[layer]] for stage in stages]
    home = next(at for at, stage in enumerate(stages) if layer in stage)
    # The layer's position is the fraction `place / places` of its stage, since stages may differ in length.
    place, places = 2 * alike[home].index(layer) + 1, 2 * len(alike[home])
    donors = []
    for side in (range(home - 1, -1, -1), range(home + 1, len(stages))):
        found = (Donor(alike[at][place * len(alike[at]) // places], norms[at]) for at in side if alike[at])
        if donor := next((donor for donor in found if donor.layer not in lost), None):
            donors.append(donor)
    total = sum(donor.weight for donor in donors)
    return donors if isfinite(total) and total > 0 else [Donor(donor.layer, 1.0) for donor in donors]


@dataclass(frozen=True, init=False)
class Policy:
    """The recovery methods that are permitted.

    Args:
        recovery: One of `METHODS`, or a list of them in the order to try them. By default: exact, stale, checkfree.
        max_rollback: The most steps that "exact" may redo. By default there is no limit.

    Attributes:
        methods: The permitted methods, in order.
        max_rollback: As given.

    Raises:
        UsageError: A method is unknown, or `max_rollback` is not a whole number of at least 0.

    Example:
        policy = recovery.Policy(["exact", "checkfree"], max_rollback=50)
    """

    methods: tuple[str, ...]
    max_rollback: int | None

    def __init__(self, recovery: str | Sequence[str] | None = None, max_rollback: int | None = None) -> None:
        methods: Any = DEFAULT_METHODS if recovery is None else [recovery] if isinstance(recovery, str) else recovery
        if not isinstance(methods, list | tuple) or not methods:
            raise UsageError(f"recovery must be one of {', '.join(METHODS)}, or a list of them, not {recovery!r}")
        for method in methods:
            if method not in METHODS:
                hint = did_you_mean(str(method), METHODS) or f"; they are {', '.join(METHODS)}"
                raise UsageError(f"{method!r} is no recovery method{hint}")
        if max_rollback is not None and (type(max_rollback) is not int or max_rollback < 0):
            raise UsageError(f"max_rollback must be a whole number of at least 0, or None, not {max_rollback!r}")
        object.__setattr__(self, "methods", tuple(dict.fromkeys(methods)))
        object.__setattr__(self, "max_rollback", max_rollback)

    @property
    def uses_copies(self) -> bool:
        """Whether "exact" or "stale" is permitted, which need snapshots or checkpoints."""
        return EXACT in self.methods or STALE in self.methods

    @property
    def swaps(self) -> bool:
        """Whether "checkfree+" is permitted, which swaps stages throughout training."""
        return CHECKFREE_PLUS in self.methods

    @property
    def averages(self) -> bool:
        """Whether "checkfree" or "checkfree+" is permitted."""
        return self.swaps or CHECKFREE in self.methods


@dataclass(frozen=True)
class Situation:
    """What a pipeline has lost, and what is left to recover from. Layers are numbered from 0.

    Attributes:
        step: The step that training has reached.
        lost: The layers that no live worker has.
        stages: The layers of each stage. Together they cover all layers in order.
        kinds: Each layer's `kind_of`.
        norms: Each stage's `gradient_norm` at the last step.
        whole: The steps of the snapshots and checkpoints that have every layer.
        copies: By layer, the step of its newest copy.

    Raises:
        UsageError: `lost`, `stages`, `kinds` and `norms` do not fit together.

    Example:
        stages = recovery.split(len(kinds), 3)
        situation = recovery.Situation(step=100, lost=stages[1], stages=stages, kinds=kinds, norms=[0.3, 0.0, 0.1])
    """

    step: int
    lost: Collection[int]
    stages: Sequence[range]
    kinds: Kinds
    norms: Sequence[float]
    whole: Collection[int] = ()
    copies: Mapping[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        layers = range(len(self.kinds))
        if [layer for stage in self.stages for layer in stage] != list(layers):
            raise UsageError(f"the stages must be runs that cover the {len(layers)} layers in order: {self.stages}")
        if len(self.norms) != len(self.stages) or any(norm < 0 for norm in self.norms):
            raise UsageError(f"each of the {len(self.stages)} stages needs a gradient norm, not {self.norms}")
        if unknown := [layer for layer in self.lost if layer not in layers]:
            raise UsageError(f"there is no layer {some_of(unknown)} to be lost; there are {len(layers)}")


class Rollback(NamedTuple):
    """The decision that every layer goes back to a snapshot or checkpoint.

    Attributes:
        step: The step to go back to.

    Example:
        if isinstance(decision := recovery.choose(policy, situation), recovery.Rollback):
            start = decision.step
    """

    step: int


class Repair(NamedTuple):
    """The decision to rebuild one layer, from its own older copy or as an average of other layers.

    Attributes:
        layer: The lost layer.
        method: "stale", "checkfree" or "checkfree+".
        donors: The layers to average. Empty under "stale".
        copy_step: Under "stale", the step of the copy to load.

    Example:
        for one in recovery.choose(recovery.Policy("stale"), situation):
            print(f"load layer {one.layer} from step {one.copy_step}")
    """

    layer: int
    method: str
    donors: tuple[Donor, ...] = ()
    copy_step: int | None = None


def choose(policy: Policy, situation: Situation) -> Rollback | list[Repair]:
    """Decide how to recover. Each method in turn takes the lost layers that it can, and a rollback takes all.

    Args:
        policy: The permitted methods. A rollback that redoes no step is chosen under any policy.
        situation: What is lost, and what is left.

    Returns:
        A `Rollback`, or a `Repair` for each lost layer, in the order of the layers.

    Raises:
        RecoveryError: No permitted method has a source for some layer.

    Example:
        decision = recovery.choose(recovery.Policy("checkfree"), situation)
    """
    left, newest = sorted(situation.lost), max(situation.whole, default=None)
    if left and newest is not None and newest >= situation.step:
        return Rollback(newest)
    repairs: list[Repair] = []
    oldest_allowed = -inf if policy.max_rollback is None else situation.step - policy.max_rollback
    for method in policy.methods:
        if method == EXACT and left and newest is not None and newest >= oldest_allowed:
            return Rollback(newest)
        found = {layer: _repair_of(layer, method, situation) for layer in left}
        repairs += filter(None, found.values())
        left = [layer for layer in left if found[layer] is None]
    if left:
        raise RecoveryError(_explanation(policy, situation, left))
    return sorted(repairs)


def unprotected(policy: Policy, stages: Sequence[range], kinds: Kinds) -> list[int]:
    """Find the layers that the permitted averaging could not repair if their stage alone were lost.

    Args:
        policy: The permitted methods. Under "checkfree", the first and last stages are passed over.
        stages: The layers of each stage.
        kinds: Each layer's `kind_of`.

    Returns:
        Those layers, but never the embedding or the head. Empty if the policy permits no averaging.

    Example:
        at_risk = recovery.unprotected(recovery.Policy("checkfree"), stages, kinds)
    """
    found = []
    for at, stage in enumerate(stages):
        if policy.swaps or (policy.averages and 0 < at < len(stages) - 1):
            body = body_of(stage, len(kinds))
            needed = 1 if policy.swaps else 2
            found += [one for one in body if len(_donors_of(one, stages, kinds, [1] * len(stages), stage)) < needed]
    return found


def latest_stage_ends(policy: Policy, kinds: Kinds, stateful: Collection[int]) -> list[int]:
    """For each layer, where a stage that begins there must end at the latest for averaging to rebuild all of it.

    Only the `stateful` layers need rebuilding. CheckFree+ has copies of the embedding and the head on other stages.
    """
    count, needed = len(kinds), 1 if policy.swaps else 2
    body = [layer for layer in range(1, count - 1) if kinds[layer] is not None and policy.averages]
    first, last = ({kinds[layer]: layer for layer in order} for order in (reversed(body), body))

    def latest_end(layer: int, start: int) -> int:
        """The latest end of a stage that begins at `start` and includes `layer`, if that is to be rebuilt."""
        if layer not in stateful or (policy.swaps and layer in (0, count - 1)):
            return count
        if not 0 < layer < count - 1 or kinds[layer] not in first:
            return 0
        lacking = needed - (first[kinds[layer]] < start)
        return {0: count, 1: last[kinds[layer]], 2: 0}[lacking]

    return [min(max(layer, latest_end(layer, start)) for layer in range(start, count)) for start in range(count)]


def _repair_of(layer: int, method: str, situation: Situation) -> Repair | None:
    if method == STALE:
        # A copy of step 0 is random weights.
        step = situation.copies.get(layer, 0)
        return Repair(layer, method, copy_step=step) if step > 0 else None
    if method == EXACT:
        return None
    donors = _donors_of(layer, situation.stages, situation.kinds, situation.norms, situation.lost)
    return Repair(layer, method, tuple(donors)) if len(donors) >= (2 if method == CHECKFREE else 1) else None


def _explanation(policy: Policy, situation: Situation, left: list[int]) -> str:
    newest, reasons = max(situation.whole, default=None), []
    ends = [name for layer, name in ((0, "embedding"), (len(situation.kinds) - 1, "head")) if layer in left]
    if newest is not None:
        why = f"max_rollback is {policy.max_rollback}" if EXACT in policy.methods else "'exact' is not permitted"
        reasons.append(f"step {newest} is whole, but {why}")
    elif EXACT in policy.methods:
        reasons.append("no snapshot or checkpoint has every layer")
    if STALE in policy.methods:
        reasons.append("there is no older copy")
    if policy.averages and ends:
        hint = "" if policy.swaps else ", and only 'checkfree+' keeps copies on other stages"
        reasons.append(f"the {' and the '.join(ends)} cannot be averaged{hint}")
    elif policy.averages:
        reasons.append(f"no stage {'still' if policy.swaps else 'on one side'} has a layer of the same kind")
    return (
        f"layer(s) {some_of(left)} are lost at step {situation.step}, and recovery={list(policy.methods)} has no "
        f"source for them: {'; '.join(reasons)}"
    )
