"""When to give up. Errors and hangs cost budget. Lost workers cost none, as long as the job gets further."""

from math import inf
from typing import NamedTuple

from waypost.elastic.controller.state import ControllerState, State, Worker
from waypost.elastic.protocol.messages import Failed
from waypost.elastic.protocol.policy import RESTART

FORGIVEN_SECONDS = 3600.0
MAX_SETBACKS = 20
# A program that names no steps shows progress only by lasting.
_LASTING_SECONDS = 60.0


class _Failure(NamedTuple):
    time: float
    who: str
    report: Failed
    furthest: int

    @property
    def place(self) -> object:
        """Messages often hold a rank or an address, so only the error's class is compared."""
        return self.furthest, self.report.step, self.report.summary.partition(":")[0]


class Budget:
    def __init__(self, ledger: ControllerState) -> None:
        self._ledger = ledger
        self.count = 0
        self._recent: list[_Failure] = []
        self._setbacks = 0
        # The time and step of the last one, and when the attempt began that it spoilt.
        self._set_back_at, self._set_back_step, self._spoilt = ledger.now, ledger.step, -inf

    def fail(self, worker: Worker, report: Failed) -> None:
        """Ranks that fail together, each before it could know of the other, are one failure."""
        ledger = self._ledger
        failure = _Failure(ledger.now, str(worker), report, ledger.furthest)
        # The code after the loop is not run again, and a rank's failure in it must not pass for success.
        if report.fatal or worker.state is State.RELEASED:
            self._give_up(failure, "")
        # A preemption also takes down what a worker depends on, such as its loader's processes.
        if worker.attempt < self.count or worker.doomed:
            return
        self.count += 1
        self._recent = [one for one in self._recent if not self._is_forgiven(one)]
        same = [one for one in self._recent if one.place == failure.place]
        self._recent.append(failure)
        is_spent = len(self._recent) > ledger.policy.max_failures
        if same and (is_spent or len(same) + 1 >= ledger.policy.max_failures):
            self._give_up(same[0], f"it happened {len(same) + 1} times at the same place")
        elif is_spent:
            count = len(self._recent)
            self._give_up(self._recent[0], f"that was the first of {count} recent failures" if count > 1 else "")

    def set_back(self, why: str, began: float) -> None:
        """A crash that no traceback shows, such as being killed for memory, looks like a preemption but repeats.

        `began` is when the attempt began that it spoilt. All that goes wrong in one attempt is one setback.
        """
        ledger = self._ledger
        if began < self._set_back_at or began == self._spoilt:
            return
        if self._names_no_steps and ledger.now - began > _LASTING_SECONDS:
            self.progressed()
        # Steps that are being redone are progress too, if they go beyond the last setback.
        self._setbacks += ledger.step <= self._set_back_step
        self._set_back_at, self._set_back_step, self._spoilt = ledger.now, ledger.step, began
        if self._setbacks > MAX_SETBACKS:
            error = f"the job was set back {self._setbacks} times without passing step {ledger.furthest}: {why}"
            if ledger.failure is None:
                ledger.give_up(error)
            else:  # even the last save keeps being set back
                ledger.end(error=error)
            self._setbacks = 0

    def give_up_for(self, why: str) -> None:
        """If an error at the present step is what led to this, the user needs that error first."""
        if causes := [one for one in self._recent if one.furthest == self._ledger.furthest]:
            self._give_up(causes[0], why)
        else:
            self._ledger.give_up(why)

    def progressed(self) -> None:
        self._setbacks = 0

    @property
    def _names_no_steps(self) -> bool:
        return self._ledger.policy.mode == RESTART and not self._ledger.furthest

    def _is_forgiven(self, failure: _Failure) -> bool:
        """Time alone is not enough, or a bug that takes an hour to show would be tried for ever."""
        is_past = self._ledger.furthest > failure.furthest or self._names_no_steps
        return is_past and self._ledger.now - failure.time >= FORGIVEN_SECONDS

    def _give_up(self, failure: _Failure, why: str) -> None:
        report = failure.report
        where = "" if report.step is None else f" at step {report.step}"
        error = f"{failure.who} failed{where}: {report.summary}" + (f"; {why}" if why else "")
        self._ledger.give_up(error, report.traceback)
