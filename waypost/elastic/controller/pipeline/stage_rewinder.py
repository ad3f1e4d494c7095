"""Carrying out the guard's rollbacks in a pipeline, between two generations.

Each worker's `Ready` tells which snapshots it has, and which of its layers are not finite. The plan is made from those
and the root's steps, and is recorded in the root. From there on it is a `Rollback` like that after a lost stage.
"""

from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.pipeline.history import CopyIndex, LayerHistory
from waypost.elastic.controller.rollback_planner import RollbackPlanner
from waypost.elastic.controller.state import Worker, WorkerState
from waypost.elastic.protocol.rollbacks import ListRoot, NotFinite, RootListing
from waypost.errors import some_of
from waypost.recovery.divergence import NON_FINITE_STATE


class StageRewinder:
    def __init__(self, components: Components, history: LayerHistory, rollbacks: RollbackPlanner) -> None:
        self._state, self._saves, self._guard = components.state, components.saves, components.guard
        self._history, self._rollbacks = history, rollbacks
        self._asked: dict[Worker, ListRoot] = {}
        self._stored: list[int] | None = None  # the root's steps, once it has been listed for this rollback
        self._is_sudden = False  # the state was known to be finite a step ago
        self._healed: set[Worker] = set()  # those that have been named since the last generation

    def on_report(self, worker: Worker, report: NotFinite | RootListing) -> None:
        state = self._state
        if isinstance(report, NotFinite):
            self._is_sudden |= report.is_sudden
            if state.rank_of(worker) is not None:
                self.abort(f"{worker} has NaN or infinity in {some_of(report.names)}")
        elif (order := self._asked.get(worker)) is not None:
            self._on_listed(order, report)

    def abort(self, why: str) -> None:
        """End the generation at once, and with it the saves that are under way."""
        if self._state.generation is not None:
            self._saves.excuse_last_save(why)
            self._state.revoke(why)

    def take_answer(self, worker: Worker) -> bool:
        """Whether a `Ready` of `worker`, or its loss, ends an order from here."""
        return self._asked.pop(worker, None) is not None

    def on_formed(self) -> None:
        self._stored, self._is_sudden, self._healed = None, False, set()

    def judge(self, ready: list[Worker], copy_index: CopyIndex) -> None:
        """A layer that is not finite is healed from a sound copy if there is one. Otherwise a rollback is due."""
        state, versions = self._state, self._history.versions
        for worker in ready if self._rollbacks.plan is None else ():
            found = worker.inventory.spoilt if worker.inventory else ()
            layers = [copy.layer for copy in found if copy.version == versions[copy.layer]]
            if not all(copy_index.holders(layer, versions[layer]) for layer in layers):
                self._rollbacks.on_not_finite(state.step, self._is_sudden)
            elif layers and worker not in self._healed:
                self._healed.add(worker)
                # All stages save together, so any save may have this worker's copy.
                self._saves.forget()
                self._saves.is_in_doubt, state.non_finite_step = True, None
                warning = f"{worker} alone has NaN or infinity in layer(s) {some_of(layers)}, which are replaced"
                state.log_about(worker, "replica differs", warning, layers=layers)
                if not self._is_sudden:  # or else it has made a step bad, for which the guard names it anyway
                    self._guard.blame([worker], NON_FINITE_STATE)
        if state.non_finite_step is not None and not self._rollbacks.is_due and not self._history.lost(copy_index):
            state.give_up(f"the training has diverged: the save of step {state.non_finite_step} holds NaN or infinity")

    def is_settled(self, ready: list[Worker], copy_index: CopyIndex) -> bool:
        """Take the next step towards a recorded plan. True once there is one, or no rollback is due after all."""
        state, rollbacks = self._state, self._rollbacks
        if not rollbacks.is_due or rollbacks.is_recorded:
            return True
        if not ready or state.now < rollbacks.retry_from:
            return False
        if self._stored is None and state.policy.saves:
            self._order(ready, ListRoot())
            return False
        held = {*self._history.snapshot_steps(copy_index), *(self._stored or ())}
        if (plan := rollbacks.plan or rollbacks.decide(held)) is None:
            return not state.ended
        order = ListRoot(plan, self._saves.begin_line())
        if state.policy.saves:
            state.durable = max((step for step in self._stored or () if step <= plan.to), default=None)
            self._order(ready, order)
            return False
        self._on_listed(order, RootListing())
        return True

    def _order(self, ready: list[Worker], order: ListRoot) -> None:
        state, lister = self._state, min(ready, key=lambda worker: (bool(worker.evict_reason), -worker.heard_at))
        self._asked[lister] = order
        state.set_state(lister, WorkerState.RESTORING)
        state.send([lister], order)

    def _on_listed(self, order: ListRoot, listing: RootListing) -> None:
        state = self._state
        self._rollbacks.note_listing(listing.error)
        if listing.error:
            return
        self._stored = listing.steps
        if order.plan is not None:
            self._rollbacks.is_recorded, state.durable = True, max(listing.steps, default=None)
            self._history.abandon_after(order.plan.to)
