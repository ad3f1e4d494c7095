"""When to give up. Errors and hangs count toward `max_failures`. Lost workers do not, while the job gets further."""

from math import inf
from typing import NamedTuple

from waypost.elastic.controller.state import ControllerState, Worker, WorkerState
from waypost.elastic.protocol.config import RESTART
from waypost.elastic.protocol.messages import Failed

FORGIVEN_SECONDS = 3600.0
# A crash with no traceback, such as being killed for memory, looks like a preemption but repeats.
MAX_SETBACKS = 20
# A program that reports no steps counts as progressing once it has run for this long.
_LASTING_SECONDS = 60.0


class _Failure(NamedTuple):
    time: float
    who: str
    report: Failed
    furthest: int

    @property
    def place(self) -> object:
        """A key that is equal when a failure repeats. It omits the error's text, which may name a rank or address."""
        return self.furthest, self.report.step, self.report.summary.partition(":")[0]


class FailureBudget:
    """Counts failures (errors and hangs) and setbacks (lost workers, broken groups), and gives up after too many."""

    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self.count = 0
        self._recent: list[_Failure] = []
        self._setbacks = 0
        # The time and step of the last setback, and when the attempt began that it ended.
        self._set_back_at, self._set_back_step, self._failed_attempt_at = state.now, state.step, -inf

    def record_failure(self, worker: Worker, report: Failed) -> None:
        """Count an error or a hang. Ranks that fail together, each before it could know of the other, count once."""
        state = self._state
        failure = _Failure(state.now, str(worker), report, state.furthest)
        # The code after the loop is not run again, and a rank's failure in it must not pass for success.
        if report.fatal or worker.state is WorkerState.RELEASED:
            self._give_up(failure, "")
        # A preemption also takes down what a worker depends on, such as its loader's processes.
        if worker.attempt < self.count or worker.evict_reason:
            return
        self.count += 1
        self._recent = [one for one in self._recent if not self._is_forgiven(one)]
        same = [one for one in self._recent if one.place == failure.place]
        self._recent.append(failure)
        is_spent = len(self._recent) > state.policy.max_failures
        if same and (is_spent or len(same) + 1 >= state.policy.max_failures):
            self._give_up(same[0], f"it happened {len(same) + 1} times at the same place")
        elif is_spent:
            count = len(self._recent)
            self._give_up(self._recent[0], f"that was the first of {count} recent failures" if count > 1 else "")

    def record_setback(self, why: str, began: float) -> None:
        """Count a loss that ended the attempt which started at `began`. All losses in one attempt are one setback."""
        state = self._state
        if began < self._set_back_at or began == self._failed_attempt_at:
            return
        if self._reports_no_steps and state.now - began > _LASTING_SECONDS:
            self.progressed()
        # Steps that are being redone are progress too, if they go beyond the last setback.
        self._setbacks += state.step <= self._set_back_step
        self._set_back_at, self._set_back_step, self._failed_attempt_at = state.now, state.step, began
        if self._setbacks > MAX_SETBACKS:
            error = f"the job was set back {self._setbacks} times without passing step {state.furthest}: {why}"
            if state.failure is None:
                state.give_up(error)
            else:  # even the last save keeps being set back
                state.end(error=error)
            self._setbacks = 0

    def give_up_unless_resumable(self, lost: str = "the job's state") -> None:
        """When no worker has the trained state, give up if there is no root: the job would restart from step 0."""
        state = self._state
        if state.policy.has_root or state.stopping:
            return
        why = (
            f"all workers that had {lost} were lost{f' at step {state.step}' * bool(state.step)}, and "
            "it would have to start again from step 0; pass checkpoint= so that it can resume"
        )
        # If an error at the present step led to the loss, the user needs that error first.
        if causes := [one for one in self._recent if one.furthest == state.furthest]:
            self._give_up(causes[0], why)
        else:
            state.give_up(why)

    def progressed(self) -> None:
        self._setbacks = 0

    @property
    def _reports_no_steps(self) -> bool:
        """A program in restart mode reports steps only through a Checkpointer, and need not have one."""
        return self._state.policy.mode == RESTART and not self._state.furthest

    def _is_forgiven(self, failure: _Failure) -> bool:
        """Forgive a failure after an hour, but only if the job has passed it, or a slow bug could recur for ever."""
        is_past = self._state.furthest > failure.furthest or self._reports_no_steps
        return is_past and self._state.now - failure.time >= FORGIVEN_SECONDS

    def _give_up(self, failure: _Failure, why: str) -> None:
        report = failure.report
        where = "" if report.step is None else f" at step {report.step}"
        error = f"{failure.who} failed{where}: {report.summary}" + (f"; {why}" if why else "")
        self._state.give_up(error, report.traceback)
