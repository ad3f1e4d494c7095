"""When a run rolls back, to where, and which steps it then leaves out (docs/bad-steps.md).

A step number also names a state: the one at the start of that step. After each `guard.record` a loop asks
`find_trouble`. If there is any, it calls `plan_rollback`, restores, and calls `rolled_back`. Before each step it asks
`left_out_at`.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from waypost.errors import DivergenceError
from waypost.recovery.guard import (
    GROSS,
    PATIENCE,
    ROLLBACK,
    WINDOW,
    Guard,
    GuardState,
    LeftOut,
    Place,
    Trial,
    Undo,
    noted,
    restarted,
)

# The causes of a rollback.
BAD_STEPS, DIVERGED, NON_FINITE_STATE = "bad steps", "diverged", "non-finite state"
# These take back the rollbacks before them, which were a false alarm.
HARDER_DATA, MILD_RISE = "harder data", "mild rise"
_DESCRIPTIONS = {
    BAD_STEPS: "the loss or the gradients keep being NaN or infinite",
    DIVERGED: "the loss or the gradient norm has risen and stays high",
    NON_FINITE_STATE: "the weights or the optimizer's state hold NaN or infinity",
    HARDER_DATA: "the data has become harder, and the weights were sound",
    MILD_RISE: "the loss rises here whatever the data, as after a warm restart, and not by much",
}
# This many non-finite steps in a row are trouble. It doubles with each rollback at a place, to get past a bad shard.
STREAK = 5
# How many steps before the trouble are left out too, by the number of earlier rollbacks at the place.
_BACK = (0, 1, 64, WINDOW)
_AT_ONCE, _NEAR, _MAX_RANGES = 4, 32, 64


class Trouble(NamedTuple):
    """The steps from `start` to `stop - 1` are to blame."""

    cause: str
    start: int
    stop: int

    def __str__(self) -> str:
        return _DESCRIPTIONS[self.cause]


class GuardRollback(Struct, frozen=True):
    """The decision to restore the state of step `to`."""

    to: int
    cause: str
    left_out: tuple[int, int] | None  # the first step that it leaves out, and the one after the last
    message: str
    carried: GuardState  # for `rolled_back`


def find_trouble(state: GuardState, step: int, non_finite_at: int | None = None) -> Trouble | None:
    """Why the run cannot go on with `step`, if so. `non_finite_at` is the oldest state that is known to hold NaN."""
    onset = step if state.odd_since is None else max(state.odd_since, step - WINDOW)
    if non_finite_at is not None:
        start = min(onset, state.last_applied if state.last_applied >= 0 else step, non_finite_at - 1)
        return Trouble(NON_FINITE_STATE, max(start, 0), non_finite_at)
    if state.trial is not None and state.trial.has_failed and state.undo is not None:
        return Trouble(HARDER_DATA, state.undo.start, state.trial.step)
    if state.high_steps >= PATIENCE:
        # The first high loss shows what the update before it did. The last step stays in, as the `Trial`.
        return Trouble(DIVERGED, _back(state, onset, 1), step - 1)
    if state.non_finite and state.non_finite[-1] == step - 1:
        streak = STREAK << rollbacks_near(state, onset)
        if len(state.non_finite) >= streak and state.non_finite[-streak] == step - streak:
            return Trouble(BAD_STEPS, onset, step)
        if len(state.non_finite) >= WINDOW // 2:
            return Trouble(BAD_STEPS, min(onset, state.non_finite[0]), step)
    return None


def plan_rollback(
    guard: Guard,
    state: GuardState,
    trouble: Trouble,
    held: Collection[int],
    marks_at: Callable[[int], dict[str, Any]] = lambda step: {},
) -> GuardRollback:
    """Choose among the finite states that are `held`. `marks_at` gives the data's position at the start of a step.

    Raises:
        DivergenceError: The run has rolled back here too often, or has no state from before the trouble.
    """
    what = f"the training has diverged at step {trouble.start}: {trouble}"
    count = rollbacks_near(state, trouble.start)
    undo = state.undo if count else None
    if trouble.cause != HARDER_DATA and count >= guard.max_rollbacks:
        if trouble.cause != DIVERGED or undo is None or not _is_mild(state):
            raise DivergenceError(what + f", even after {count} rollback(s) there" * bool(count))
        trouble = Trouble(MILD_RISE, undo.start, trouble.stop)
    if (newest := last_good(trouble, held)) is None:
        raise DivergenceError(f"{what}, and there is no earlier state to roll back to")
    if trouble.cause in (HARDER_DATA, MILD_RISE):
        assert undo is not None
        accepted = state.last_value if state.trial is None else state.trial.value
        carried = replace(restarted(state), accepted=accepted, left_out=undo.left_out, place=undo.place)
        carried = noted(carried, ROLLBACK, trouble.stop + 1, cause=trouble.cause, to=newest)
        message = f"{trouble}; going back to step {newest}, to train on {_steps(trouble.start, trouble.stop)} after all"
        return GuardRollback(newest, trouble.cause, None, message, carried)
    # NaN that comes only after some good steps has a cause of its own, and says nothing against the earlier ones.
    is_new = trouble.cause != DIVERGED and state.place is not None and trouble.start > state.place.stop + _AT_ONCE
    start = max(_back(state, trouble.start, 0 if is_new else _BACK[min(count, len(_BACK) - 1)]), min(held))
    to = max(step for step in held if step <= start)
    ranges = _merged(state.left_out, LeftOut(start, trouble.stop, marks_at(trouble.stop)))
    carried = replace(restarted(state), left_out=ranges, place=Place(start, trouble.stop, count + 1))
    if trouble.cause == DIVERGED:
        undo = replace(undo, start=min(undo.start, start)) if undo else Undo(start, state.left_out, state.place)
        carried = replace(carried, trial=Trial(trouble.stop, state.last_value), undo=undo)
    carried = noted(carried, ROLLBACK, trouble.stop, cause=trouble.cause, to=to, left_out=[start, trouble.stop])
    message = f"{trouble}; rolling back to step {to}, and leaving out {_steps(start, trouble.stop)}"
    return GuardRollback(to, trouble.cause, (start, trouble.stop), message, carried)


def last_good(trouble: Trouble, held: Collection[int]) -> int | None:
    """The newest of the `held` states from before the trouble."""
    return max((step for step in held if step <= trouble.start), default=None)


def rolled_back(restored: GuardState, plan: GuardRollback) -> GuardState:
    """The guard's state once step `plan.to` has been restored, whose own was `restored`."""
    names = "accepted", "left_out", "place", "trial", "undo", "events", "totals"
    return replace(restored, **{name: getattr(plan.carried, name) for name in names})


def last_untouched(state: GuardState, trouble: Trouble, held: Collection[int]) -> int | None:
    """Like `last_good`, but if possible from before the steps that rollbacks at this place have left out in vain."""
    found = left_out_at(state, state.place.start) if state.place and rollbacks_near(state, trouble.start) else None
    earlier = [step for step in held if found and step <= found.start]
    return last_good(trouble, earlier or held)


def given_up(state: GuardState, step: int) -> GuardState:
    """What to carry over to `step` when the run stops there. With the cause mended, it gets all later steps back."""
    return replace(restarted(state), left_out=tuple(one for one in state.left_out if one.start < step), place=None)


def left_out_at(state: GuardState, step: int) -> LeftOut | None:
    """The range that `step` is in, if any. The loop then goes on with step `stop`, and moves its data to `marks`."""
    return next((found for found in state.left_out if found.start <= step < found.stop), None)


def check_ending(state: GuardState, step: int) -> None:
    """Refuse to call a run finished at `step` if it has never trained, or its last rollback has cured nothing."""
    place = state.place
    if state.last_applied < 0 < step and (place is not None or len(state.non_finite) == step):
        raise DivergenceError("the training has diverged at step 0: no step has been good")
    if place is not None and state.last_applied < place.start and place.rollbacks + (step > place.stop) > 1:
        raise DivergenceError(f"the training has diverged at step {place.start}: no step since then has been good")


def uncured(state: GuardState, step: int) -> Trouble:
    """The trouble of a run that `check_ending` has refused."""
    return Trouble(BAD_STEPS, state.place.start if state.place else 0, step)


def states_to_hold(state: GuardState, step: int, held: Collection[int]) -> set[int]:
    """Which of the finite states must stay, at most two: one that has aged well, and the next to do so."""
    aged = max((one for one in held if one <= _calm_until(state, step) - WINDOW), default=min(held, default=None))
    if aged is None:
        return set()
    # The next is the first that is far enough from it to be worth a copy, or until there is one, the newest.
    younger = sorted(one for one in held if aged < one <= _calm_until(state, step))
    return {aged, next((one for one in younger if one >= aged + WINDOW // 2), max(younger, default=aged))}


def is_copy_due(state: GuardState, step: int, held: Collection[int]) -> bool:
    """For a loop that copies its state only for the guard: whether to copy that of `step`."""
    return not held or (_calm_until(state, step) == step and step - max(held) >= WINDOW)


def _calm_until(state: GuardState, step: int) -> int:
    """The newest state that nothing speaks against, and that no false alarm could take the run back beyond."""
    calm = step if state.odd_since is None else max(state.odd_since, step - WINDOW)
    return min(calm, state.undo.start) if state.undo and rollbacks_near(state, calm - 1) else calm


def _is_mild(state: GuardState) -> bool:
    """Whether the last loss keeps more than half of what the run had gained, or is of a kind that rises by itself."""
    level = state.level
    if level is not None and level.may_drift:
        return state.last_value < GROSS * max(abs(level.best), level.noise)
    return level is not None and level.is_loss and state.last_value < (level.first + level.best) / 2


def rollbacks_near(state: GuardState, start: int) -> int:
    place = state.place
    # A run that was taken far back needs as long to meet the same trouble again.
    return place.rollbacks if place and start <= place.stop + _NEAR + place.stop - place.start else 0


def _back(state: GuardState, step: int, count: int) -> int:
    """The step that is `count` before `step`, not counting those that are left out."""
    for _ in range(count):
        found = left_out_at(state, step - 1)
        step = (step if found is None else found.start) - 1
    return max(step, 0)


def _merged(ranges: tuple[LeftOut, ...], new: LeftOut) -> tuple[LeftOut, ...]:
    touching = [new, *(old for old in ranges if old.start <= new.stop and new.start <= old.stop)]
    joined = replace(max(touching, key=lambda one: one.stop), start=min(one.start for one in touching))
    others = [old for old in ranges if old not in touching]
    return tuple(sorted([*others, joined], key=lambda one: one.start)[-_MAX_RANGES:])


def _steps(start: int, stop: int) -> str:
    return f"step {start}" if stop - start == 1 else f"steps {start} to {stop - 1}"
