"""The controller's guard against bad steps. It acts on the decisions of `recovery.guard` and `recovery.blame`."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from math import nan

from waypost.elastic.controller.membership import AT_FAULT, WorkerPool
from waypost.elastic.controller.saving import SaveTracker
from waypost.elastic.controller.state import ControllerState, Worker
from waypost.recovery import blame, guard
from waypost.recovery.blame import Try, Workers

# What `review` returns, beside the actions of `blame`, if it has revoked the generation.
REVOKED = "revoked"
# If a step is still bad after workers have been replaced for it this often, the program is the cause.
MAX_REPLACEMENTS = 2
_MAX_LISTED = 32


class StepReviewer:
    def __init__(self, state: ControllerState, pool: WorkerPool, saves: SaveTracker) -> None:
        self._state, self._pool, self._saves = state, pool, saves
        self.options, self.history = state.policy.guard, guard.GuardState()
        # The step that is under review, and its tries in one generation, with what is wrong with each.
        self._step, self._generation, self._replacements = -1, 0, 0
        self._tries: list[Try] = []
        self._findings: list[str] = []
        # Those whose numbers were not finite in a generation that ended before another could do their part.
        self._unchecked: set[Workers] = set()
        self._overflows: deque[set[Workers]] = deque(maxlen=blame.OVERFLOWS)  # in the first tries of the last steps
        # Those that are as wrong as the workers that they have replaced, and those that the present try does without.
        self._unreplaced: set[Workers] = set()
        self.idle: set[Workers] = set()

    def review(self, one: Try, may_idle: bool = False) -> str:
        """Judge a try on which all have voted. Returns an action of `blame` other than `REPLACE`, or `REVOKED`.

        After `COMMIT` and `SKIP` the step is in `history`, and the caller must send its `Commit`.
        `may_idle` if the caller can carry out `RETRY_WITHOUT`.
        """
        options, step = self.options, self._state.step
        assert options is not None
        self._catch_up()
        finding = blame.REDUCTION if blame.copies_differ(one) else guard.judge(options, self.history, one.reading)
        if self._keeps_overflowing(one):
            finding = finding or blame.OVERFLOW
        if one.has_outlier and not self.history.norms:
            finding = finding or blame.OUTLIER
        self._tries.append(one)
        self._findings.append(finding)
        if self.idle:
            is_skipped = finding == blame.REDUCTION or guard.is_skipped(options, finding)
            action, faults = blame.Verdict(blame.SKIP if is_skipped else blame.COMMIT, {})
        else:
            action, faults = blame.decide(options, self._tries, self._findings)
        if finding and action != blame.COMMIT:
            self._log_veto(one, finding)
        if action == blame.REPLACE:
            self._replacements += 1
            action = blame.COMMIT if finding in ("", blame.OVERFLOW) else blame.SKIP
            if self._replacements > MAX_REPLACEMENTS or self._unreplaced.issuperset(faults):
                if action == blame.SKIP and may_idle and self._do_without({*faults}, one):
                    return blame.RETRY_WITHOUT
                faults = {}
        elif action == blame.COMMIT and one.reading.grad_norm is not None and not blame.non_finite_workers(one):
            faults = dict.fromkeys(self._unchecked, 1) | faults
        if action == blame.COMMIT and len(self._tries) == 1:
            self._unreplaced = set()
        cause = next(filter(None, self._findings), guard.NON_FINITE)
        if faults and self._blame_all(faults, cause):
            self._tries, self._findings, self._unchecked = [], [], set()
            return REVOKED
        if action == blame.SKIP:
            self._record_skip(one, finding)
        elif action == blame.COMMIT:
            self.history = guard.record(options, self.history, step, one.reading)
        if action in (blame.COMMIT, blame.SKIP):
            self._step = -1
        return action

    def suspects(self, one: Try | None) -> set[int]:
        """The workers that look wrong in the present step, if it is bad. `one` is a try that is not to be reviewed."""
        self._catch_up()
        if one is None or self.options is None:
            return set()
        is_bad = any(self._findings) or guard.judge(self.options, self.history, one.reading)
        tries, self._tries, self._findings = [*self._tries, one], [], []
        return blame.suspects(tries) if is_bad else set()

    def blame(self, workers: Sequence[Worker], cause: str, count: int = 1) -> bool:
        """Name workers that have computed wrongly, and replace those that have done so before.

        Returns whether the generation has been revoked for that, so that the step must not be committed.
        """
        return self._blame_all({(worker.number,): count for worker in workers}, cause)

    def convict(self, workers: Sequence[Worker], cause: str) -> None:
        """Name workers that are certain to compute wrongly. They do no further step, even if the job must wait."""
        self._blame_all({(worker.number,): blame.REPEAT for worker in workers}, cause, must_leave=True)
        self._state.revoke(f"{workers[0]} computes wrongly")

    def carry_over(self) -> None:
        """Count the step's tries so far along with those of the generation that has just been formed."""
        self._generation = self._state.generations

    def forget_tries(self) -> None:
        """The step's tries so far were of other weights, so they say nothing about any worker."""
        self._step = -1

    def note(self, kind: str, **facts: object) -> None:
        """Add an event at the present step to the lineage of later checkpoints."""
        self.history = guard.noted(self.history, kind, self._state.step, **facts)

    def resume(self, history: guard.GuardState) -> None:
        """Go on from a restored state. The tries at a step of the same number say nothing about any worker now."""
        self.history, self._step = history, -1

    def _catch_up(self) -> None:
        """Forget the tries of another step or generation, whose parts were not the same."""
        state = self._state
        if self._step != state.step:
            self._unchecked, self._replacements = set(), 0
        elif self._generation == state.generations:
            return
        elif self._tries and self._findings[0] == guard.NON_FINITE:
            self._unchecked |= blame.non_finite_workers(self._tries[0])
        self._step, self._generation, self._tries, self._findings = state.step, state.generations, [], []
        self.idle = set()

    def _do_without(self, wrong: set[Workers], one: Try) -> bool:
        """Make them `idle` for one last try, if a replica and a try are left for that."""
        replicas = {self._state.workers[workers[0]].partners[0] for workers in wrong}
        if len(replicas) >= one.results[0].choices or len(self._tries) >= blame.MAX_TRIES:
            return False
        if wrong != self._unreplaced:
            warning = "new workers go wrong as those before them did, so the program may fail by rank; the others "
            workers = sorted({worker for workers in wrong for worker in workers})[:_MAX_LISTED]
            self._state.log("replacing has not helped", warning + "do their share of bad steps", workers=workers)
        self.idle = self._unreplaced = wrong
        return True

    def _keeps_overflowing(self, one: Try) -> bool:
        workers, recent = blame.overflowing(one), self._overflows
        if not self._tries:
            recent.append(workers)
        return bool(workers) and bool(recent[-1]) and recent.count(recent[-1]) == blame.OVERFLOWS

    def _log_veto(self, one: Try, finding: str) -> None:
        state, fields = self._state, one.reading.as_fields()
        workers = sorted({worker for result in blame.worst(one) for worker in result.workers})[:_MAX_LISTED]
        numbers = ", ".join(f"{name} {float(value):.4g}" for name, value in fields.items())
        is_first = len(self._tries) == 1
        warning = f"step {state.step} is bad ({finding}: {numbers}), so it is done again" * is_first
        state.log("step vetoed", warning, cause=finding, **fields, tries=len(self._tries), workers=workers)
        if is_first:
            self.history = guard.noted(self.history, guard.VETO, state.step, cause=finding, **fields)

    def _record_skip(self, one: Try, finding: str) -> None:
        state, options, reading = self._state, self.options, one.reading
        assert options is not None
        # A step that no try got right counts as not finite, whatever its last numbers were.
        if not guard.is_skipped(options, guard.judge(options, self.history, reading)):
            reading = reading._replace(grad_norm=nan)
        self.history = guard.record(options, self.history, state.step, reading, samples=one.samples)
        # A pipeline's part is a tuple that begins with its share.
        parts = (part[0] if isinstance(part, tuple) else part for part, *_ in blame.worst(one))
        microbatches = sorted({number for share in parts if isinstance(share, range) for number in share})[:_MAX_LISTED]
        warning = f"step {state.step} is skipped, since it was bad ({finding}) in {len(self._tries)} tries"
        warning += f"; its samples: {one.samples}" * bool(one.samples)
        state.log("step skipped", warning, cause=finding, samples=one.samples, microbatches=microbatches)

    def _blame_all(self, faults: Mapping[Workers, int], cause: str, must_leave: bool = False) -> bool:
        state, counts, among = self._state, Counter[Worker](), dict[Worker, Workers]()
        for numbers, count in faults.items():
            for worker in (state.workers[number] for number in numbers if number in state.workers):
                counts[worker] += count
                among[worker] = numbers
        repeaters = {worker for worker, count in counts.items() if worker.faults + count >= blame.REPEAT}
        leaving = {partner for worker in repeaters for partner in worker.partners}
        members = state.generation.members if state.generation else []
        others_have_state = any(worker not in leaving and state.is_holder(worker) for worker in members)
        # The only replica may have no place to hand over to, unless it can save and leave its own.
        may_leave = others_have_state or state.policy.saves or len(state.available_workers()) >= len(leaving)
        may_leave |= must_leave
        for worker, count in counts.items():
            worker.faults += count
            who = f"{worker} has" if len(among[worker]) == 1 else f"{worker} or another of its replica has"
            warning = f"{who} computed wrongly at step {state.step} ({cause}), {worker.faults} time(s) so far"
            if worker in repeaters:
                warning += ", and is replaced" if may_leave else "; it stays, since no other worker can take the state"
            group = {"among": [*among[worker]]} if len(among[worker]) > 1 else {}
            state.log_about(worker, "worker at fault", warning, cause=cause, count=worker.faults, **group)
            self.note(guard.FAULT, cause=cause, worker=worker.number, host=worker.hello and worker.hello.host)
            if worker in repeaters and may_leave:
                self._evict(worker, others_have_state)
        if repeaters and others_have_state:
            state.revoke(f"{min(repeaters, key=lambda worker: worker.number)} computes wrongly")
        return bool(repeaters) and others_have_state

    def _evict(self, worker: Worker, others_have_state: bool) -> None:
        worker.evict_reason = AT_FAULT
        self._state.changes += 1
        self._pool.keep_out(worker, "has a worker that computes wrongly")
        if others_have_state:
            worker.holds = None
            self._saves.distrust(worker.partners[0])
