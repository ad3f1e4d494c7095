"""When the job's state is saved to the root, which worker writes it, and what a failed save leads to."""

from waypost.elastic.controller.events import SaveAnswered
from waypost.elastic.controller.state import ControllerState, Worker, WorkerState
from waypost.elastic.protocol.messages import Save, Saved
from waypost.elastic.protocol.rollbacks import first_term_of, line_of

# Without `save_every`, saves are at least this far apart, and take at most a tenth of the time.
LEAST_SECONDS, _TIMES_THE_SAVE = 10.0, 10
MAX_TRIES, _MAX_PAUSE_SECONDS = 3, 60.0
# A job gives up once `MAX_TRIES` saves in a row have failed over this long. Short steps would use up the tries at once.
OUTAGE_SECONDS = 30.0
MAX_REQUESTS = 64


class SaveTracker:
    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self._next = state.now + LEAST_SECONDS
        self._asked: tuple[Worker, int] | None = None  # the writer and step of the last order, until it is answered
        self._asked_at, self._excuse = state.now, ""
        self._writer: Worker | None = None
        self.term = self.successes = 0
        self._trusted: set[int] = set()  # the writers since the last restore; only their saves make a step durable
        self.is_in_doubt = False  # the root's newest checkpoint may be missing or wrong, so the next step is saved
        # The saves of one step that have failed in a row.
        self._failures, self._failed_step, self._failure, self._retry_from = 0, 0, "", 0.0
        # The saves of any steps that have failed in a row, when the first did, and how much later the last did.
        self._streak, self._streak_began, self._streak_seconds = 0, 0.0, 0.0
        self.has_checkpoint = False  # whether the root is known to have held a checkpoint
        self.requests: dict[int, int] = {}  # by each open request of `waypost save`, the step that the root must reach

    @property
    def is_durable(self) -> bool:
        return not self._state.policy.saves or (self._state.durable == self._state.step and not self.is_in_doubt)

    @property
    def line(self) -> int:
        return line_of(self.term)

    def begin_line(self) -> int:
        """For a rollback: give up the saves so far, and return a term that fences their writers."""
        self.forget()
        self.term, self.is_in_doubt = first_term_of(self.line + 1), True
        return self.term

    def begin_periodic(self, writer: Worker, before: int) -> Save | None:
        """The order to save the step that the job has just come to from `before`, if it is due."""
        state, policy = self._state, self._state.policy
        if not policy.saves:
            return None
        if self._streak >= MAX_TRIES and self._streak_seconds >= OUTAGE_SECONDS:
            state.give_up(f"{self._streak} saves in a row have failed, so the job is not protected: {self._failure}")
            return None
        if self._asked is None:
            due = state.now >= self._next if self._streak else self.is_in_doubt
        else:
            due = self._is_away(self._asked[0])
        if policy.save_every:
            due = due or state.step // policy.save_every > before // policy.save_every
        else:
            due = due or (self._asked is None and state.now >= self._next)
        if self.requests:
            due = due or self._asked is None or self._asked[1] < max(self.requests.values())
        return self.ask(writer) if due else None

    def request(self, number: int) -> None:
        """Save at the next step boundary, unless the root has the present step."""
        if len(self.requests) >= MAX_REQUESTS:
            self._answer(next(iter(self.requests)), "too many later requests are waiting")
        self.requests[number] = self._state.step
        self._state.changes += 1

    def answer_requests(self) -> None:
        """Answer those that the root has caught up with. Steps that were lost meanwhile can no longer be saved."""
        state = self._state
        if state.durable is None or state.durable == state.non_finite_step or self.is_in_doubt:
            return
        for number, step in list(self.requests.items()):
            if state.durable >= min(step, state.step):
                self._answer(number)

    def _answer(self, number: int, error: str = "") -> None:
        del self.requests[number]
        self._state.actions.append(SaveAnswered(number, error))

    def ensure_durable(self, holders: list[Worker], is_final: bool) -> None:
        """Have one of `holders`, which must be ready, save the present step unless it is durable."""
        if holders and not self.is_durable and self.may_ask(is_final):
            # A new writer would fence the last one's pending saves.
            writer = min(holders, key=lambda w: (w is not self._writer, bool(w.evict_reason), w.number))
            self._state.send(writer.partners, self.ask(writer))

    def may_ask(self, is_final: bool) -> bool:
        """Whether it is time for another try at saving the present step."""
        state = self._state
        failures = self._failures if self._failed_step == state.step else 0
        if self._asked and not self._is_away(self._asked[0]) and self._asked[1] == state.step:
            if (seconds := state.now - self._asked_at) > max(state.policy.idle_timeout, state.policy.wait_timeout):
                state.end(error=f"{self._asked[0]} has not saved step {state.step} in {seconds:.0f} s")
            return False
        # A root that keeps failing ends the job only at the final save. Until then the live state is worth keeping.
        if is_final and failures >= MAX_TRIES:
            state.end(error=self._failure)
            return False
        return failures < MAX_TRIES or state.now >= self._retry_from

    def distrust(self, worker: Worker) -> None:
        """Its replica's copies may be wrong. If it was the writer, so may its saves, and another saves at once."""
        for partner in worker.partners:
            partner.copies = {version for version in partner.copies if version[0] == 0}
        if worker is self._writer:
            self.forget()
            self.is_in_doubt = True

    def give_up_on(self, writer: Worker) -> None:
        """Expect no more of `writer`, which stays in the job but has lost its means to save."""
        if writer is self._writer:
            self.is_in_doubt |= self._asked is not None
            self._asked = self._writer = None
            # A rank's loss may have been reported as a failed save first, and then the root is not at fault.
            state, failed_at = self._state, self._streak_began + self._streak_seconds
            if self._streak and state.policy.sharded and state.now - failed_at < state.policy.heartbeat_timeout:
                self._streak, self.is_in_doubt = self._streak - 1, True

    def appoint(self, writer: Worker) -> None:
        """Make `writer` the one that writes, without an order to save. That fences the last one's pending saves."""
        if writer is not self._writer:
            self.give_up_on(self._writer or writer)
            self._writer, self.term = writer, self.term + 1

    def excuse_last_save(self, why: str) -> None:
        """The workers that save together have had to part. If the save fails, that is the cause and not the root."""
        self._excuse = f"it was cut short, since {why}"

    def forget(self) -> None:
        """Ignore the saves that are under way, because the job has left their state behind."""
        self._asked, self._writer, self._trusted, self.is_in_doubt = None, None, set(), False

    def record(self, worker: Worker, report: Saved, is_unasked: bool = False) -> bool:
        """Take in a save's result. True if its step is now durable. `is_unasked`: the program saves by itself."""
        state, is_last = self._state, self._asked == (worker, report.step)
        state.changes += 1
        if is_last:
            self._asked, self._next = None, state.now + max(LEAST_SECONDS, _TIMES_THE_SAVE * report.seconds)
        if report.error:
            self._failed(worker, report, is_last)
            return False
        self.successes, self._streak, self.has_checkpoint = self.successes + 1, 0, True
        state.log("saved", step=report.step, worker=worker.number, seconds=report.seconds, **report.facts)
        if not is_unasked and worker.number not in self._trusted:
            return False
        self._failures, self.is_in_doubt, state.durable = 0, False, max(state.durable or 0, report.step)
        state.note_health(report.step, report.facts.get("healthy", True))
        return True

    def _is_away(self, writer: Worker) -> bool:
        return writer.number not in self._state.workers or writer.state is WorkerState.LATE

    def _failed(self, worker: Worker, report: Saved, is_last: bool) -> None:
        if worker.lateness and worker is not self._writer:  # another has saved in its place, and so has fenced it
            return
        error = self._excuse or report.error
        warning = f"the save of step {report.step} failed: {error}"
        self._state.log("save failed", warning, step=report.step, worker=worker.number, error=error)
        if report.is_hopeless and not self.successes:
            self._state.end(error=f"the job cannot save: {report.error}")
        if worker is self._writer and not self._excuse:
            self._streak_began = self._streak_began if self._streak else self._state.now
            self._streak, self._streak_seconds = self._streak + 1, self._state.now - self._streak_began
            self._failure = warning
        if is_last and not self._excuse:
            self._failures = self._failures + 1 if self._failed_step == report.step else 1
            self._failed_step, self._failure = report.step, warning
            self._retry_from = self._state.now + min(self._failures**2, _MAX_PAUSE_SECONDS)
            for number in [number for number, step in self.requests.items() if step <= report.step]:
                self._answer(number, warning)

    def ask(self, writer: Worker) -> Save:
        """The order for `writer` to save the present step. The caller must send it."""
        state = self._state
        # A writer whose save has failed starts afresh, since it may have been fenced by the program's own save.
        is_new = writer is not self._writer or self._streak > 0
        self.term += is_new
        order = Save(state.step, is_new, self.term)
        self._asked, self._asked_at, self._writer = (writer, order.step), state.now, writer
        self._excuse = ""
        self._trusted = {number for number in self._trusted if number in state.workers} | {writer.number}
        return order
