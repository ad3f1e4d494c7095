"""The guard's rollbacks in any kind of loop: when one is due, where it goes, and what the job's step is afterwards."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from waypost.elastic.controller.guard import StepReviewer
from waypost.elastic.controller.saving import MAX_TRIES, OUTAGE_SECONDS, SaveTracker
from waypost.elastic.controller.state import ControllerState
from waypost.elastic.protocol.rollbacks import after_restore, next_step
from waypost.errors import DivergenceError
from waypost.recovery import divergence
from waypost.recovery.divergence import NON_FINITE_STATE, GuardRollback, Trouble
from waypost.recovery.guard import ROLLBACK, GuardState, noted

_RETRY_SECONDS = 2.0


class RollbackPlanner:
    """While `is_due`, the mode must neither train nor save. It calls `decide`, records the plan, and restores."""

    def __init__(self, state: ControllerState, saves: SaveTracker, guard: StepReviewer) -> None:
        self._state, self._saves, self._guard = state, saves, guard
        self._trouble: Trouble | None = None
        self._is_sudden = False
        self.plan: GuardRollback | None = None  # from `decide` until the restore
        # The last plan that the root knows of. A later restore from an older checkpoint must still follow it.
        self.recorded: GuardRollback | None = None
        self._checks_until = 0  # the state is checked after each step up to this one, to find where it turned to NaN
        self._last_good: tuple[int, str] | None = None  # the step at which the job gives up, and its error
        self._uncured = ""  # the error of a run that has come to its end with no good step since its trouble
        self._sent_totals: dict[str, int] = {}
        # The listings of the root that have failed in a row, when the first did, and when to order the next.
        self._root_failures, self._failing_since, self.retry_from = 0, 0.0, 0.0

    @property
    def is_on(self) -> bool:
        return self._guard.options is not None

    @property
    def is_due(self) -> bool:
        return self._trouble is not None

    @property
    def history(self) -> GuardState:
        return self._guard.history

    @property
    def is_recorded(self) -> bool:
        return self.plan is not None and self.plan is self.recorded

    @is_recorded.setter
    def is_recorded(self, is_recorded: bool) -> None:
        self.recorded = self.plan if is_recorded else None

    def form_fields(self) -> dict[str, Any]:
        self._sent_totals = self.history.totals
        return {"history": self.history if self.is_on else None, "line": self._saves.line}

    def commit_fields(self) -> dict[str, Any]:
        """The events are by far the largest part of the history, so they are sent only when there is a new one."""
        if not self.is_on:
            return {}
        history, sent, self._sent_totals = self.history, self._sent_totals, self.history.totals
        shortened = replace(history, events=()) if history.totals == sent else history
        return {"history": shortened, "check": self._state.step <= self._checks_until}

    def arrive(self) -> None:
        """Call it whenever the job has come to another step. It looks for trouble, and passes what is left out."""
        state = self._state
        if not self.is_on:
            return
        if self._last_good is None:
            self._trouble, self._is_sudden = divergence.find_trouble(self.history, state.step), True
        state.step = next_step(self.history, state.step)
        if self._last_good is not None and state.step >= self._last_good[0]:
            state.give_up(self._last_good[1])

    def on_not_finite(self, step: int, is_sudden: bool) -> None:
        """No replica of `step` is finite."""
        self._is_sudden = is_sudden or step <= self._checks_until or (self.is_due and self._is_sudden)
        self._trouble = divergence.find_trouble(self.history, self._state.step, step)

    def note_listing(self, error: str) -> None:
        """A worker has answered a `ListRoot`. A root that keeps failing ends the job."""
        state = self._state
        self._failing_since = self._failing_since if self._root_failures else state.now
        self._root_failures = self._root_failures + 1 if error else 0
        self.retry_from = state.now + _RETRY_SECONDS if error else 0.0
        if self._root_failures >= MAX_TRIES and state.now - self._failing_since >= OUTAGE_SECONDS:
            state.end(error=f"the job must roll back from step {state.step}, but cannot use its root: {error}")

    def decide(self, held: Collection[int]) -> GuardRollback | None:
        """Choose among the steps of the finite states that are `held`. None if the job has given up instead."""
        trouble, options, history = self._trouble, self._guard.options, self.history
        assert trouble is not None and options is not None
        before = [step for step in held if step < trouble.stop]
        self._checks_until = 0
        if self._uncured:
            self.plan = self._plan_ending(trouble, held, self._uncured)
            return self.plan
        if not self._is_sudden and before and (to := max(before)) < trouble.stop - 1:
            self._checks_until = trouble.stop
            message = f"{trouble}; going back to step {to}, to find the step that caused it"
            self.plan = self._retracing(to, history, message)
            return self.plan
        try:
            self.plan = divergence.plan_rollback(options, history, trouble, held)
        except DivergenceError as error:
            self.plan = self._plan_ending(trouble, held, str(error))
        return self.plan

    def on_restored(self, step: int, history: GuardState) -> None:
        """Go to a restored step, whose state of the guard was `history`. A plan that is not recorded is dropped."""
        state = self._state
        if (plan := self.plan) is not None and self.is_recorded:
            left_out = {"left_out": [*plan.left_out]} if plan.left_out else {}
            state.log("rolled back", plan.message, to=step, cause=plan.cause, **left_out)
            # The root's copy of this step, if it has one, lacks the rollback.
            state.step, state.metrics, self._saves.is_in_doubt = step, {}, True
        elif plan is not None:
            self._last_good = None
        self.plan, self._trouble, self._uncured = None, None, ""
        state.set_restored_step(step)
        if self.is_on:
            self._guard.resume(after_restore(history, self.recorded))
        if not state.ended:
            self.arrive()

    def check_ending(self) -> None:
        """Call it once workers have left the loop. A run that its rollbacks have not cured is no success.

        A rollback is then due, since a restart must not find the run finished.
        """
        state, history = self._state, self.history
        if self._last_good is not None:
            state.give_up(self._last_good[1])
        elif self.is_on and state.failure is None:
            try:
                divergence.check_ending(history, state.step)
            except DivergenceError as error:
                self._trouble, self._uncured = divergence.uncured(history, state.step), str(error)

    def _retracing(self, to: int, history: GuardState, message: str) -> GuardRollback:
        """A plan that leaves out no more than `history` does."""
        assert self._trouble is not None
        cause = self._trouble.cause
        return GuardRollback(to, cause, None, message, noted(history, ROLLBACK, self._state.step, cause=cause, to=to))

    def _plan_ending(self, trouble: Trouble, held: Collection[int], error: str) -> GuardRollback | None:
        """The job is to end with `error`. If it has a root, it first trains up to the trouble again, and saves that.

        The rollbacks at this place have not helped, so it takes them back: a mended run has all of its steps.
        """
        state, history = self._state, self.history
        count = divergence.rollbacks_near(history, trouble.start)
        starts = [event["left_out"][0] for event in history.events if "left_out" in event][-count:] if count else []
        if not starts or all(step > min(starts) for step in held):
            starts = [trouble.start]
        if state.policy.saves and (to := max((step for step in held if step <= min(starts)), default=None)) is not None:
            self._last_good = starts[0], f"{error}; a restart resumes from the last good step"
            message = f"{error}; going back to step {to}, to save the last good step and stop"
            return self._retracing(to, divergence.given_up(history, min(starts)), message)
        self._trouble = None
        state.give_up(error)
        # With nothing to go back to, a finite state is still better than none.
        if trouble.cause == NON_FINITE_STATE:
            state.end()
        return None
