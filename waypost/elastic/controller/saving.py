"""When a loop's state goes to the root, and who sends it."""

from waypost.elastic.controller.state import ControllerState, Worker
from waypost.elastic.protocol.messages import Save, Saved
from waypost.elastic.protocol.policy import RESTART

# Left to the controller, saves are at least this far apart, and take at most a tenth of the time.
LEAST_SECONDS, _TIMES_THE_SAVE = 10.0, 10
MAX_TRIES, _MAX_PAUSE_SECONDS = 3, 60.0
# A job gives up once `MAX_TRIES` saves in a row have failed over this long. Short steps would use up the tries at once.
OUTAGE_SECONDS = 30.0


class Saving:
    def __init__(self, ledger: ControllerState) -> None:
        self._ledger = ledger
        self._next = ledger.now + LEAST_SECONDS
        # The last save that was asked for, until it is answered.
        self._asked: tuple[Worker, int] | None = None
        self._asked_at = ledger.now
        self._is_excused = False
        # How many have succeeded.
        self.landed = 0
        self._writer: Worker | None = None
        self._term = 0
        # Those who have been asked since the last restore, and whose word therefore counts.
        self._trusted: set[int] = set()
        # Whether the root's newest checkpoint may not be what it was taken for.
        self._in_doubt = False
        # The saves of one step that have failed in a row.
        self._failures, self._failed_step, self._failure, self._retry_from = 0, 0, "", 0.0
        # The saves of any steps that have failed in a row, when the first did, and how much later the last did.
        self._streak, self._streak_began, self._streak_seconds = 0, 0.0, 0.0
        # Whether the root is known to have held a checkpoint.
        self.has_checkpoint = False

    @property
    def is_durable(self) -> bool:
        return not self._ledger.policy.saves or (self._ledger.durable == self._ledger.step and not self._in_doubt)

    def begin_periodic(self, writer: Worker) -> Save | None:
        """The order to save the step that has just been committed, if it is due."""
        ledger, policy = self._ledger, self._ledger.policy
        if not policy.saves:
            return None
        if self._streak >= MAX_TRIES and self._streak_seconds >= OUTAGE_SECONDS:
            ledger.give_up(f"{self._streak} saves in a row have failed, so the job is not protected: {self._failure}")
            return None
        if self._asked is None:
            due = ledger.now >= self._next if self._streak else self._in_doubt
        else:
            due = self._asked[0].number not in ledger.workers
        if policy.save_every:
            due = due or ledger.step % policy.save_every == 0
        else:
            due = due or (self._asked is None and ledger.now >= self._next)
        return self.ask(writer) if due else None

    def secure(self, holders: list[Worker], is_final: bool) -> None:
        """See that the present step becomes durable. `holders` are ready."""
        if holders and not self.is_durable and self.may_ask(is_final):
            # A new writer would fence the last one's pending saves.
            writer = min(holders, key=lambda worker: (worker is not self._writer, bool(worker.doomed), worker.number))
            self._ledger.send([writer], self.ask(writer))

    def may_ask(self, is_final: bool) -> bool:
        """Whether it is time for another try at saving the present step.

        Unless the job is about to end, a root that is out of order is no reason to throw the live state away.
        """
        ledger = self._ledger
        failures = self._failures if self._failed_step == ledger.step else 0
        if self._asked and self._asked[0].number in ledger.workers and self._asked[1] == ledger.step:
            if (seconds := ledger.now - self._asked_at) > max(ledger.policy.idle_timeout, ledger.policy.wait_timeout):
                ledger.end(error=f"{self._asked[0]} has not saved step {ledger.step} in {seconds:.0f} s")
            return False
        if is_final and failures >= MAX_TRIES:
            ledger.end(error=self._failure)
            return False
        return failures < MAX_TRIES or ledger.now >= self._retry_from

    def distrust(self, worker: Worker) -> None:
        """Its replica is odd, so what it has saved may be too, and another saves as soon as it can."""
        if worker is self._writer:
            self.forget()
            self.doubt()

    def doubt(self) -> None:
        """Save at the next step, whatever the root is thought to have."""
        self._in_doubt = True

    def excuse(self) -> None:
        """A worker that had a part in the last save is lost, so its failure says nothing about the root."""
        self._is_excused = True

    def forget(self) -> None:
        """The saves that are under way are of a state that the job has left behind."""
        self._asked, self._writer, self._trusted, self._in_doubt = None, None, set(), False

    def found(self, step: int, is_saved: bool) -> None:
        """In restart mode: the program has restored that step, so nothing later is where it would resume."""
        self.has_checkpoint |= is_saved
        if is_saved or step < (self._ledger.durable or 0):
            self._ledger.durable = step if is_saved else None

    def answered(self, worker: Worker, report: Saved) -> None:
        ledger, is_last = self._ledger, self._asked == (worker, report.step)
        ledger.changes += 1
        if is_last:
            self._asked, self._next = None, ledger.now + max(LEAST_SECONDS, _TIMES_THE_SAVE * report.seconds)
        if report.error:
            self._failed(worker, report, is_last)
            return
        self.landed, self._streak, self.has_checkpoint = self.landed + 1, 0, True
        ledger.log("saved", step=report.step, worker=worker.number, seconds=report.seconds, **report.facts)
        # In restart mode the program saves unasked.
        if worker.number in self._trusted or ledger.policy.mode == RESTART:
            self._failures, self._in_doubt, ledger.durable = 0, False, max(ledger.durable or 0, report.step)
            ledger.note_health(report.step, report.facts.get("healthy", True))
            # No later checkpoint could be resumed from either. In restart mode the program may roll back by itself.
            if ledger.non_finite_step is not None and ledger.policy.mode != RESTART:
                ledger.give_up(f"the training has diverged: the save of step {report.step} holds NaN or infinity")

    def _failed(self, worker: Worker, report: Saved, is_last: bool) -> None:
        warning = f"the save of step {report.step} failed: {report.error}"
        self._ledger.log("save failed", warning, step=report.step, worker=worker.number, error=report.error)
        if report.is_hopeless and not self.landed:
            self._ledger.end(error=f"the job cannot save: {report.error}")
        if worker is self._writer and not self._is_excused:
            self._streak_began = self._streak_began if self._streak else self._ledger.now
            self._streak, self._streak_seconds = self._streak + 1, self._ledger.now - self._streak_began
            self._failure = warning
        if is_last and not self._is_excused:
            self._failures = self._failures + 1 if self._failed_step == report.step else 1
            self._failed_step, self._failure = report.step, warning
            self._retry_from = self._ledger.now + min(self._failures**2, _MAX_PAUSE_SECONDS)

    def ask(self, writer: Worker) -> Save:
        ledger = self._ledger
        # A writer whose save has failed starts afresh, since it may have been fenced by the program's own save.
        is_new = writer is not self._writer or self._streak > 0
        self._term += is_new
        order = Save(ledger.step, is_new, self._term)
        self._asked, self._asked_at, self._writer = (writer, order.step), ledger.now, writer
        self._is_excused = False
        self._trusted = {number for number in self._trusted if number in ledger.workers} | {writer.number}
        return order
