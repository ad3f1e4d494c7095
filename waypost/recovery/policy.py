"""Chooses the source from which a pipeline recovers lost layers. A layer that a live replica has is not lost."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from waypost.errors import RecoveryError, UsageError, did_you_mean, some_of
from waypost.recovery.stages import Donor, Kinds, body_of, donors_of

EXACT, STALE, CHECKFREE, CHECKFREE_PLUS = METHODS = "exact", "stale", "checkfree", "checkfree+"
DEFAULT_METHODS = EXACT, STALE, CHECKFREE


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
    for method in policy.methods:
        if method == EXACT and left and newest is not None and _may_redo(policy, situation.step - newest):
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
            found += [one for one in body if len(donors_of(one, stages, kinds, [1] * len(stages), stage)) < needed]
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


def _may_redo(policy: Policy, steps: int) -> bool:
    return policy.max_rollback is None or steps <= policy.max_rollback


def _repair_of(layer: int, method: str, situation: Situation) -> Repair | None:
    if method == STALE:
        # A copy of step 0 is random weights.
        step = situation.copies.get(layer, 0)
        return Repair(layer, method, copy_step=step) if step > 0 else None
    if method == EXACT:
        return None
    donors = donors_of(layer, situation.stages, situation.kinds, situation.norms, situation.lost)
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
