"""Judging one step by its loss and gradient norm, and what the guard remembers of a run (docs/bad-steps.md).

For each step a loop calls `judge`, `is_skipped` and then `record`. `divergence` says when it must roll back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, inf, isfinite, sqrt
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from waypost.errors import CorruptError, UsageError
from waypost.universal_format.manifest import Lineage

# What `judge` finds wrong with a step. It finds "" in a good one.
NON_FINITE, SPIKE = "non-finite", "spike"
# The kinds of event in a lineage, where each is `{"guard": kind, "step": ...}`.
VETO, SKIP, ROLLBACK, FAULT, FAILED_AUDIT = "veto", "skip", "rollback", "fault", "failed audit"

WINDOW, WARM_UP = 128, 64
# Until the window has `WARM_UP` values, only one that is this many times the largest so far is a spike.
GROSS = 100.0
# The loss's level is the mean of this many steps, and it has diverged once it has been too high for as many.
PATIENCE = 16
MAX_EVENTS = 256
# A GradScaler whose scale has fallen below this cannot blame gradients that are not finite on its scale.
LEAST_SCALE = 2.0**-14


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Options of the guard against bad steps. Pass one as `guard=`, or pass False for no guard.

    Attributes:
        skip_spikes: Skip a batch whose loss or gradient norm is a spike. By default it is trained on.
        deviations: A spike is this many standard deviations above the mean of the last 128 steps.
        max_rollbacks: How often the run may roll back at one place before it stops with an error.
        audit_every: In an elastic job, have the workers check each other's arithmetic once in so many steps.

    Raises:
        UsageError: An option cannot be right.

    Example:
        for step in ckpt.steps(1000, save_every=100, guard=waypost.Guard(skip_spikes=True)):
            ...
    """

    skip_spikes: bool = False
    deviations: float = 6.0
    max_rollbacks: int = 3
    audit_every: int | None = None

    def __post_init__(self) -> None:
        if type(self.skip_spikes) is not bool:
            raise UsageError(f"skip_spikes must be True or False, not {self.skip_spikes!r}")
        if type(self.deviations) not in (int, float) or not 0 < self.deviations < inf:
            raise UsageError(f"deviations must be a number above 0, not {self.deviations!r}")
        if type(self.max_rollbacks) is not int or self.max_rollbacks < 0:
            raise UsageError(f"max_rollbacks must be a whole number of at least 0, not {self.max_rollbacks!r}")
        if self.audit_every is not None and (type(self.audit_every) is not int or self.audit_every < 1):
            raise UsageError(f"audit_every must be a whole number of at least 1, not {self.audit_every!r}")


def checked_guard(guard: Any, *, can_audit: bool = False) -> Guard | None:
    """The options that a user's `guard=` stands for, or None if it turns the guard off."""
    if not isinstance(guard, bool | Guard):
        raise UsageError(f"guard must be True, False or a waypost.Guard, not {guard!r}")
    if isinstance(guard, Guard) and guard.audit_every is not None and not can_audit:
        raise UsageError("audit_every is for an elastic job, where one worker can do another's microbatch")
    return Guard() if guard is True else guard or None


class Reading(NamedTuple):
    """The global batch's numbers. One is None if it is not known, as the norm is after a GradScaler's overflow."""

    loss: float | None = None
    grad_norm: float | None = None

    def as_fields(self) -> dict[str, float | str]:
        """The known numbers for an event. JSON has no NaN or infinity, so those become text."""
        known = {name: value for name, value in self._asdict().items() if value is not None}
        return {name: value if isfinite(value) else str(value) for name, value in known.items()}


class Level(Struct, frozen=True):
    """Where the loss began, and the lowest that it has settled at. For a loop without a loss, the same of the norm."""

    is_loss: bool
    first: float
    best: float
    noise: float  # the standard deviation at that time
    began_at_zero: bool = False  # or below it

    @property
    def may_drift(self) -> bool:
        """Whether the loss began at or below zero and has never fallen, as in RL. It may then rise slowly."""
        return self.began_at_zero and self.first - self.best <= 2 * self.noise

    def margin(self, best: float) -> float:
        """How far above `best` a value must be to count as diverged."""
        if not self.is_loss:
            return GROSS * max(self.first, best) or inf
        return max(6 * self.noise, (self.first - best) / 4, abs(best) / 2) or inf


class LeftOut(Struct, frozen=True):
    """The steps from `start` to `stop - 1`, which a rollback has taken out of the run."""

    start: int
    stop: int
    marks: dict[str, Any] = {}  # by the name of each data source, its position at the start of step `stop`


class Place(Struct, frozen=True):
    """Where the run has last rolled back."""

    start: int
    stop: int
    rollbacks: int


class Trial(Struct, frozen=True):
    """A step whose loss was high, and is done again with older weights. If it is as high, the data is the cause."""

    step: int
    value: float
    has_failed: bool = False


class Undo(Struct, frozen=True):
    """What to return to if the latest rollbacks, all for a high loss at one place, turn out to be a false alarm."""

    start: int  # the first step that they have left out
    left_out: tuple[LeftOut, ...]
    place: Place | None


class GuardState(Struct, frozen=True, omit_defaults=True):
    """What the guard knows at a step boundary. It is stored with that step's checkpoint."""

    losses: tuple[float, ...] = ()
    norms: tuple[float, ...] = ()
    level: Level | None = None
    last_value: float = 0.0  # the last finite value of what `level` follows
    last_applied: int = -1
    odd_since: int | None = None  # the first of the latest steps, if those were all bad or had a raised loss
    high_steps: int = 0  # how many steps have had a diverged loss since it was last not even raised
    # The steps of the last `WINDOW` that were skipped for each cause.
    non_finite: tuple[int, ...] = ()
    spikes: tuple[int, ...] = ()
    # A rollback carries the rest over to the state that it restores.
    accepted: float | None = None  # the highest loss that has been found to be a false alarm
    left_out: tuple[LeftOut, ...] = ()
    place: Place | None = None
    trial: Trial | None = None
    undo: Undo | None = None
    events: tuple[dict[str, Any], ...] = ()
    totals: dict[str, int] = {}  # how many events of each kind there have been, since only the latest are kept

    @property
    def usual(self) -> float:
        """The level that a diverged loss is measured from."""
        assert self.level is not None
        return self.level.best if self.accepted is None else max(self.level.best, self.accepted)


def judge(guard: Guard, state: GuardState, reading: Reading) -> str:
    """`NON_FINITE`, `SPIKE`, or "" for a good step."""
    if not all(value is None or isfinite(value) for value in reading):
        return NON_FINITE
    pairs = zip(reading, (state.losses, state.norms), strict=True)
    is_spike = any(value is not None and value > spike_limit(guard, window) for value, window in pairs)
    return SPIKE if is_spike else ""


def spike_limit(guard: Guard, window: Sequence[float]) -> float:
    """The highest value that is no spike after those of `window`."""
    if len(window) < WARM_UP:
        return GROSS * max(map(abs, window), default=0.0) or inf
    mean, deviation = _spread(window)
    # Without a floor, rounding alone would make spikes of a value that is all but constant.
    return mean + guard.deviations * (max(deviation, abs(mean) / 1000) or inf)


def is_skipped(guard: Guard, finding: str) -> bool:
    """Whether a step is skipped, once it is known that `finding` is not a worker's fault."""
    return finding == NON_FINITE or (finding == SPIKE and guard.skip_spikes)


def record(guard: Guard, state: GuardState, step: int, reading: Reading, **facts: Any) -> GuardState:
    """The state after a step that has been applied or skipped. `facts` go into the event of a skip."""
    finding = judge(guard, state, reading)
    non_finite, spikes = (
        tuple(past for past in steps if past > step - WINDOW) for steps in (state.non_finite, state.spikes)
    )
    if is_skipped(guard, finding):
        state = noted(state, SKIP, step, cause=finding, **reading.as_fields(), **facts)
        non_finite, spikes = ((*non_finite, step), spikes) if finding == NON_FINITE else (non_finite, (*spikes, step))
    else:
        state = replace(state, last_applied=step)
    # Spikes that keep coming are the new normal, and must not be skipped for ever.
    if not is_skipped(guard, finding) or (finding == SPIKE and len(spikes) > PATIENCE):
        losses = _extended(guard, state.losses, reading.loss, bool(finding))
        state = replace(state, losses=losses, norms=_extended(guard, state.norms, reading.grad_norm, bool(finding)))
    is_raised = False
    if finding != NON_FINITE:
        state, is_raised = _follow_level(state, step, reading)
    odd_since = None if not finding and not is_raised else step if state.odd_since is None else state.odd_since
    return replace(state, non_finite=non_finite, spikes=spikes, odd_since=odd_since)


def noted(state: GuardState, kind: str, step: int, **facts: Any) -> GuardState:
    """The state with one more event for the lineage. `facts` must be fit for JSON."""
    events = (*state.events[1 - MAX_EVENTS :], {"guard": kind, "step": step, **facts})
    return replace(state, events=events, totals=state.totals | {kind: state.totals.get(kind, 0) + 1})


def restarted(state: GuardState) -> GuardState:
    """The state without its statistics: after a rollback they are the restored state's, and some changes void them."""
    return GuardState(
        last_applied=state.last_applied,
        accepted=state.accepted,
        left_out=state.left_out,
        place=state.place,
        events=state.events,
        totals=state.totals,
    )


def into_lineage(lineage: Lineage, state: GuardState) -> Lineage:
    """`lineage` with this state of the guard, and with its events in place of the guard's earlier ones."""
    events = (*(event for event in lineage.events if "guard" not in event), *state.events)
    return replace(lineage, events=events, guard=msgspec.to_builtins(replace(state, events=())))


def from_lineage(lineage: Lineage) -> GuardState:
    """The state that `into_lineage` has stored, or a new one."""
    try:
        state = msgspec.convert(lineage.guard, GuardState)
    except msgspec.ValidationError as error:
        raise CorruptError(f"the checkpoint's record of bad steps cannot be read: {error}") from None
    return replace(state, events=tuple(event for event in lineage.events if "guard" in event))


def _spread(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the standard deviation."""
    mean = sum([value / len(values) for value in values])
    return mean, hypot(*[value - mean for value in values]) / sqrt(len(values))


def _extended(guard: Guard, window: tuple[float, ...], value: float | None, is_spike: bool) -> tuple[float, ...]:
    """A spike enters cut down to the limit: it cannot hide the next one, and yet a lasting rise stops being a spike."""
    if value is None:
        return window
    if is_spike and value > (limit := spike_limit(guard, window)):
        value = limit if len(window) >= WARM_UP else 2 * limit / GROSS
    return (*window[1 - WINDOW :], value)


def _follow_level(state: GuardState, step: int, reading: Reading) -> tuple[GuardState, bool]:
    """Compare a finite step with the best level so far. The flag says that it is at least halfway to diverged."""
    is_loss = bool(state.losses)
    value, window = (reading.loss, state.losses) if is_loss else (reading.grad_norm, state.norms)
    if value is None or len(window) < PATIENCE // 2:
        return state, False
    level, mean = state.level, sum(window[-PATIENCE:]) / len(window[-PATIENCE:])
    if level is None or level.is_loss != is_loss:
        began_at_zero = is_loss and (min(window) < 0 or window[0] <= mean / 1000)
        level = Level(is_loss, mean, mean, _spread(window)[1], began_at_zero)
    elif mean < level.best or (level.may_drift and (state.odd_since is None or len(window) < WARM_UP)):
        level = replace(level, best=mean, noise=_spread(window[-2 * PATIENCE :])[1])
    state = replace(state, level=level, last_value=value)
    excess, trial = (value - state.usual) / level.margin(state.usual), state.trial
    if trial is not None and step >= trial.step:
        is_as_high = value - state.usual > (trial.value - state.usual) / 2
        # No real data stays many times harder than what the untrained model made of it, once it is trained on.
        is_plausible = not is_loss or min(value, trial.value) < 10 * max(abs(level.first), level.margin(state.usual))
        trial = replace(trial, has_failed=True) if is_as_high and is_plausible else None
    is_raised = excess > 0.5
    return replace(state, high_steps=state.high_steps + (excess > 1) if is_raised else 0, trial=trial), is_raised
