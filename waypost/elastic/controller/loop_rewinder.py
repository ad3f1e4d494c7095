"""Carrying out a rollback in a data-parallel loop, sharded or not. The workers stay in their loop throughout.

Between two generations it goes through these rounds. Each order is answered by a `Ready`.

| Round | Who | What for |
|---|---|---|
| `Survey` | all that have the state | Saves end, and each replica is checked. A finite one heals the others. |
| `ListRoot` | one worker | The plan is made from the root's steps and the workers' copies. |
| `ListRoot` with the plan | one worker | The root abandons the later steps. From here on the rollback is recorded. |
| `RestoreState` | those with the copy, or one replica | The others are healed in the next generation. |

Until the last round the workers count as holders of the bad state, so a loss meanwhile is dealt with as any other.
"""

from collections.abc import Callable

from waypost.elastic.controller.copies import CopyTracker
from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.rollback_planner import RollbackPlanner
from waypost.elastic.controller.state import Worker, WorkerState
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.rollbacks import Copied, ListRoot, NotFinite, Origin, Report, RootListing, Survey
from waypost.errors import some_of
from waypost.recovery.divergence import NON_FINITE_STATE, GuardRollback


class LoopRewinder:
    def __init__(self, components: Components, rollbacks: RollbackPlanner, copies: CopyTracker) -> None:
        self._state, self._saves, self._guard = components.state, components.saves, components.guard
        self._rollbacks, self._copies = rollbacks, copies
        self._asked: dict[Worker, messages.ToWorker] = {}
        self._is_suspected = False  # some replica may not be finite
        self._surveyed: set[Worker] = set()
        self._not_finite: dict[Worker, NotFinite] = {}
        self._stored: list[int] | None = None
        self._is_unexplained = False  # the last save was not finite, though no worker found anything

    def on_report(self, worker: Worker, report: Report) -> None:
        state = self._state
        if isinstance(report, Copied):
            self._copies.on_copied(worker, report)
        elif isinstance(report, RootListing):
            if isinstance(order := self._asked.get(worker), ListRoot):
                self._on_listed(order, report)
        elif report.step == state.step and state.is_holder(worker):
            self._not_finite.setdefault(worker, report)
            self.suspect(f"{worker} has NaN or infinity in {some_of(report.names)}")

    def on_saved(self, step: int, is_finite: bool) -> None:
        if is_finite:
            self._is_unexplained = False
            self._copies.on_saved(self._rollbacks.history, step)
        else:
            self.suspect(f"the save of step {step} holds NaN or infinity")

    def suspect(self, why: str) -> None:
        self._is_suspected = True
        self._state.revoke(why)

    def take_answer(self, worker: Worker, ready: messages.Ready) -> Origin | None:
        """Note a `Ready` that answers an order from here. Returns the copy that the job now goes on from, if any."""
        order = self._asked.pop(worker)
        if isinstance(order, Survey):
            self._surveyed.add(worker)
        elif isinstance(order, messages.RestoreState):
            worker.holds = None
            if ready.restored is not None and self._rollbacks.is_due:
                return ready.restored
            worker.holds = ready.holds if ready.restored is not None else None
        return None

    def awaits(self, worker: Worker) -> bool:
        return worker in self._asked and worker.state is WorkerState.RESTORING

    def forget(self, worker: Worker) -> None:
        """The worker will answer no order: it is lost, or its replica is."""
        if isinstance(self._asked.pop(worker, None), messages.RestoreState):
            worker.holds = None

    def on_restored(self, origin: Origin, is_from_root: bool) -> None:
        self._reset()
        self._copies.on_restored(origin.step, origin.stored if is_from_root else None)
        self._rollbacks.on_restored(origin.step, origin.history)

    def advance(self, ready: list[Worker], restore: Callable[[list[Worker]], None]) -> bool:
        """Take the next step of a rollback. False if there is none, or the `ready` workers lack a part of the state.

        `restore` has one replica's workers restore from the root.
        """
        state, rollbacks = self._state, self._rollbacks
        if not (self._is_suspected or rollbacks.is_due) or not self._has_state(ready):
            return False
        concerned = {partner for w in ready if state.is_holder(w) or w.copies for partner in w.partners}
        if rollbacks.plan is None:
            if unknown := {partner for w in concerned - self._surveyed for partner in w.partners}:
                self._order([worker for worker in ready if worker in unknown], Survey())
                return True
            if self._is_suspected:
                self._judge_replicas(ready)
            if not rollbacks.is_due:
                self._reset()
                return False
        first = min(filter(state.is_holder, ready), key=lambda w: (bool(w.evict_reason), w.number))
        if state.now < rollbacks.retry_from:
            pass
        elif self._stored is None and state.policy.saves:
            self._order([first], ListRoot())
        elif (plan := rollbacks.plan or self._decide(ready)) is None:
            return state.ended
        elif not rollbacks.is_recorded and state.policy.saves:
            state.durable = max((step for step in self._stored or () if step <= plan.to), default=0) or None
            self._order([first], ListRoot(plan, self._saves.begin_line()))
        else:
            self._restore(ready, first, restore)
        return True

    def _has_state(self, workers: list[Worker]) -> bool:
        state = self._state
        return len({worker.shard for worker in workers if state.is_holder(worker)}) == state.policy.replica_size

    def _judge_replicas(self, ready: list[Worker]) -> None:
        state, self._is_suspected = self._state, False
        found = {worker: report for worker, report in self._not_finite.items() if worker.number in state.workers}
        finite = [worker for worker in ready if worker not in found]
        if not self._has_state(finite):
            self._rollbacks.on_not_finite(state.step, any(report.is_sudden for report in found.values()))
        elif found:
            self._heal(found, finite)
        elif state.non_finite_step is not None:
            # Either its writer is gone, or it is in something that the workers do not check, and then it stays there.
            if self._is_unexplained:
                state.give_up(
                    f"the training has diverged: the save of step {state.non_finite_step} holds NaN or infinity"
                )
            else:
                self._is_unexplained = self._saves.is_in_doubt = True

    def _heal(self, found: dict[Worker, NotFinite], finite: list[Worker]) -> None:
        state, sound = self._state, {*finite}
        for worker in (worker for worker in state.workers.values() if worker not in sound):
            self._drop_state(worker)
        for worker, report in found.items():
            self._saves.distrust(worker.partners[0])
            warning = f"{worker} alone has NaN or infinity in {some_of(report.names)}, so its replica is replaced"
            state.log_about(worker, "replica differs", warning)
        # The step that they have made bad says nothing about the partners who gathered their shards.
        self._guard.forget_tries()
        self._guard.blame([*found], NON_FINITE_STATE)
        self._saves.is_in_doubt |= state.non_finite_step is not None

    def _decide(self, ready: list[Worker]) -> GuardRollback | None:
        if (plan := self._rollbacks.decide({*self._copies.steps_of(ready), *(self._stored or ())})) is None:
            self._reset()
        elif not self._state.policy.saves:
            self._saves.begin_line()
            self._rollbacks.is_recorded = True
        return plan

    def _on_listed(self, order: ListRoot, listing: RootListing) -> None:
        state = self._state
        self._rollbacks.note_listing(listing.error)
        if listing.error:
            return
        self._stored = listing.steps
        if order.plan is not None:
            self._rollbacks.is_recorded, state.durable = True, max(listing.steps, default=0) or None

    def _restore(self, ready: list[Worker], first: Worker, restore: Callable[[list[Worker]], None]) -> None:
        """The plan's state may have been lost since. An older one does as well, as the same steps are left out."""
        state, plan = self._state, self._rollbacks.recorded
        assert plan is not None
        for worker in state.workers.values():
            self._call_back(worker)
        copied = max((step for step in self._copies.steps_of(ready) if step <= plan.to), default=-1)
        if self._stored and max(self._stored) > copied:
            restore(first.partners)
        elif copied >= 0:
            keepers = {partner for worker in ready if self._copies.has(worker, copied) for partner in worker.partners}
            order = messages.RestoreState(copy=self._copies.version_of(copied), plan=plan, line=self._saves.line)
            self._order([worker for worker in ready if worker in keepers], order)
        else:
            state.give_up(f"the training has diverged at step {state.step}, and the state of step {plan.to} is lost")
            state.end()

    def _drop_state(self, worker: Worker) -> None:
        worker.holds = None
        self._call_back(worker)

    def _call_back(self, worker: Worker) -> None:
        """A worker that has come to the last step goes back into its loop. After a `break`, only a new one can."""
        if worker.has_left:
            worker.evict_reason = worker.evict_reason or "it has left its loop, and the job goes on"
        worker.done = False

    def _order(self, workers: list[Worker], order: messages.ToWorker) -> None:
        state = self._state
        state.attempted_at = state.now
        for worker in workers:
            self._asked[worker] = order
            state.set_state(worker, WorkerState.RESTORING)
            # It may no longer have the state of its set-up, so it could not begin again from an empty root.
            worker.joined = state.now if worker.joined is None else worker.joined
            if worker.replica is not None:
                worker.replica.has_joined = True
        state.send(workers, order)

    def _reset(self) -> None:
        self._is_suspected, self._surveyed, self._not_finite, self._stored = False, set(), {}, None
