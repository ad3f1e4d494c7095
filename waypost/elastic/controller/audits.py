"""The controller's side of audits: it collects each pass, and acts on the verdict of `recovery.audits`."""

from math import isfinite

from waypost.elastic.controller.guard import MAX_REPLACEMENTS
from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.state import Generation, Worker
from waypost.elastic.protocol.messages import Audited, Retry
from waypost.errors import some_of
from waypost.recovery import audits
from waypost.recovery.guard import FAILED_AUDIT

AUDIT = "audit"
# An error that changes no norm by more than this share is as small as the rounding of bfloat16.
_NEGLIGIBLE = 0.004
_MAX_LISTED = 32
_VARIES = (
    "the results of one microbatch vary, as with kernels that are not deterministic or a program with randomness of "
    "its own, so audits cannot compare bits and find only large errors; see torch.use_deterministic_algorithms"
)
_UNLIKE = (
    "{} may round in another way than the others (for its CPU, its threads, or kernels that are compiled or tuned), so "
    "audits cannot compare bits and find only large errors there"
)
_UNCHECKED = (
    "the audit could not check {}: no other worker has computed the same from the same weights and buffers on the "
    "same kind of device, or the results were not finite, or most of them were far apart"
)
_ALTERED = (
    "the audit could not check {}: its pipe.layers give other results than new modules with their weights. Either the "
    "program has changed them, as by a hook, or the worker is faulty; a second replica of the stage would tell"
)


class Audits:
    def __init__(self, components: Components) -> None:
        self._state, self._pool, self._guard = components.state, components.pool, components.guard
        self._budget = components.budget
        # The generation and step of the audit that is under way, its passes so far, and the one that is coming in.
        self._place: tuple[int, int] | None = None
        self._passes: list[audits.Results] = []
        self._results: dict[int, list[audits.Result]] = {}
        self._tie_step: int | None = None  # the last step at which a spare was called in
        self._warned: set[str] = set()
        # Since an audit was last passed: the ranks that failed the latest, and how often the fault has followed them.
        self._failed_ranks: set[int] = set()
        self._followed = 0
        self._failed_nodes: set[str] = set()
        self._last_passed: set[int] = set()

    def on_audited(self, worker: Worker, report: Audited) -> None:
        state, generation = self._state, self._state.generation
        if generation is None or worker.number not in generation.ranks:
            return
        if (report.generation, report.step, report.tries) != (generation.number, state.step, generation.tries):
            return
        if self._place != (generation.number, state.step):
            self._place, self._passes, self._results = (generation.number, state.step), [], {}
        self._results[worker.number] = report.results
        worker.progressed_at, worker.reported = state.now, False
        worker.audited_at = state.step if worker.audited_at is None else min(worker.audited_at, state.step)
        if len(self._results) < len(generation.members):
            return
        self._passes.append(self._results)
        self._results, verdict = {}, audits.judge(self._passes)
        if not verdict.again:
            self._conclude(generation, verdict)
            self._place = None
        if state.generation is generation:
            generation.shifts.append(0)
            # Replicas whose weights differ are not compared here, so the step's votes are to find those.
            compare = bool(state.policy.compare_every) and len(verdict.passed) < len(generation.members)
            order = Retry(generation.number, state.step, generation.tries, 0, compare, audit=sorted(verdict.again))
            state.send(generation.members, order)

    def _conclude(self, generation: Generation, verdict: audits.Verdict) -> None:
        state, members = self._state, generation.members
        has_spare, state.witnesses = state.witnesses and len(members) > state.most, 0
        for worker in members:
            worker.audited_at = state.step if worker.number in verdict.passed else worker.audited_at
        wrong = [worker for worker in members if worker.number in verdict.wrong]
        if self._follows_the_rank(generation, wrong, verdict):
            self._on_undecided(wrong, "So did the workers that had their ranks before, so the program is the cause")
        elif wrong:
            self._on_wrong(wrong, verdict)
            # Or a job whose every new worker gets the same faulty device would never end.
            self._budget.record_setback("new workers keep failing their audits", generation.formed)
        elif not verdict.undecided:
            self._on_passed(members, verdict)
        elif not self._call_in_spare(members):
            why = (
                "Nothing tells who is right: a device is faulty, the nodes' software differs, or the gradients depend "
                "on the rank; a third worker or a spare breaks a tie of two"
            )
            self._on_undecided([worker for worker in members if worker.number in verdict.undecided], why)
        if has_spare:
            state.revoke("the spare has done its audit")

    def _follows_the_rank(self, generation: Generation, wrong: list[Worker], verdict: audits.Verdict) -> bool:
        """Whether the same ranks keep failing on other devices, so that more replacements would only cost nodes."""
        if verdict.undecided:  # as among the two that are left until a replacement comes
            return False
        ranks = {generation.ranks[worker.number] for worker in wrong}
        if not ranks or ranks != self._failed_ranks:
            self._failed_ranks, self._followed, self._failed_nodes = ranks, 0, set()
        # A newcomer on the same node may have been given the same device.
        elif all(worker.number in self._last_passed or worker.node not in self._failed_nodes for worker in wrong):
            self._followed += 1
        self._failed_nodes |= {worker.node for worker in wrong}
        self._last_passed = verdict.passed
        return self._followed >= MAX_REPLACEMENTS

    def _on_passed(self, members: list[Worker], verdict: audits.Verdict) -> None:
        unchecked = [worker for worker in members if worker.number not in verdict.passed]
        altered = [worker for worker in members if worker.number in verdict.altered]
        inexact = [worker for worker in members if worker.number in verdict.inexact]
        # Each kind of limit is a warning only the first time.
        limits = {
            _UNCHECKED: [worker for worker in unchecked if worker.number not in verdict.altered],
            _ALTERED: altered,
            _VARIES if verdict.varies else _UNLIKE: inexact,
        }
        new = {text: workers for text, workers in limits.items() if workers and text not in self._warned}
        self._warned.update(new)
        warning = "; ".join(text.format(some_of([*map(str, workers)])) for text, workers in new.items())
        counts = {"exact": len(verdict.passed) - len(inexact), "inexact": len(inexact), "unchecked": len(unchecked)}
        self._state.log("audit", warning, passes=len(self._passes), **counts)

    def _on_wrong(self, wrong: list[Worker], verdict: audits.Verdict) -> None:
        state = self._state
        for worker in wrong:
            error, since = verdict.wrong[worker.number], self._since([worker])
            size = f"{error:.2g} of their size" if isfinite(error) else "NaN or infinity"
            is_small = error <= _NEGLIGIBLE
            warning = f"{worker} has failed the audit of step {state.step}: its gradients differ from the others'"
            warning += ", though their norms hardly do" if is_small else f", and their norms are off by {size}"
            if any(partner in wrong for partner in worker.partners if partner is not worker):
                warning += "; a tensor-parallel partner may have passed the error on to it"
            warning += self._advice(since, is_small)
            facts = {"workers": [worker.number], "since": since, "error": error if isfinite(error) else str(error)}
            state.log_about(worker, "audit failed", warning, passes=len(self._passes), **facts)
            self._guard.note(FAILED_AUDIT, cause=AUDIT, **facts)
        if self._since(wrong) == state.step:
            self._pool.note_brief_stay()
        self._guard.convict(wrong, AUDIT)

    def _call_in_spare(self, members: list[Worker]) -> bool:
        """Have the next generation, which begins with an audit as all do, take in one more replica if there is one."""
        state = self._state
        state.witnesses = state.policy.replica_size
        if self._tie_step == state.step or len(self._pool.choose()) <= len(members):
            state.witnesses = 0
            return False
        self._tie_step = state.step
        state.revoke("a spare is to break the tie of an audit")
        return True

    def _on_undecided(self, workers: list[Worker], why: str) -> None:
        state, since = self._state, self._since(workers)
        warning = (
            f"the audit of step {state.step} has failed: {some_of([*map(str, workers)])} keep getting other gradients "
            f"than a peer, and all stay. {why}"
        )
        facts = {"workers": [worker.number for worker in workers[:_MAX_LISTED]], "since": since}
        state.log("audit failed", warning + self._advice(since, None), passes=len(self._passes), **facts)
        self._guard.note(FAILED_AUDIT, cause=AUDIT, **facts)

    def _since(self, workers: list[Worker]) -> int:
        """The first step that these workers may have had a part in without passing an audit afterwards."""
        return min([self._state.step, *(worker.audited_at for worker in workers if worker.audited_at is not None)])

    def _advice(self, since: int, is_small: bool | None) -> str:
        if since == self._state.step:
            return ". No step is in doubt"
        steps = f". Steps {since} to {self._state.step - 1} are in doubt"
        if is_small:
            return f"{steps}, but errors this small call for no rollback unless you need the exact bits"
        how = f"stop the job, and give resume_step= a saved step of at most {since}"
        return f"{steps}; to undo them, {how}" if is_small is None else f"{steps}, and call for a rollback: {how}"
