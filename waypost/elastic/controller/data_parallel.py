"""The controller's mode for a data-parallel loop, in which every member holds a replica of the whole state."""

from typing import Any

from waypost.elastic.controller.copies import LoopCommitter
from waypost.elastic.controller.lateness import LateWorkers
from waypost.elastic.controller.loop_rewinder import LoopRewinder
from waypost.elastic.controller.mode import Components, Mode
from waypost.elastic.controller.state import Worker, WorkerState
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.rollbacks import Origin, Report


class DataParallelMode(Mode):
    def __init__(self, components: Components, committer: LoopCommitter | None = None) -> None:
        super().__init__(components)
        self._committer = committer or LoopCommitter(components)
        self._rollbacks, self._copies = self._committer.rollbacks, self._committer.copies
        self._rewinder = LoopRewinder(components, self._rollbacks, self._copies)
        self._late = LateWorkers(self._state, self._pool)

    def review_lateness(self) -> float:
        return self._late.review()

    def on_pulse(self, worker: Worker) -> None:
        self._late.on_pulse(worker)

    def on_ready(self, worker: Worker, ready: messages.Ready) -> None:
        self._late.on_message(worker, ready)
        if ready.inventory is not None:
            self._state.end(error="only some of the workers have called job.pipeline()")
        elif self._rewinder.awaits(worker):
            if (origin := self._rewinder.take_answer(worker, ready)) is not None:
                self._go_on_from(worker, ready, origin, is_from_root=False)
        elif worker.state is WorkerState.RESTORING and ready.holds is not None:
            self._on_restored(worker, ready)
        worker.holds = worker.holds if worker.holds == ready.holds else None
        worker.done, worker.has_left = ready.done and self._state.is_holder(worker), ready.has_left
        if ready.done and not worker.done:
            worker.evict_reason = "it has left its loop without the job's state"

    def on_message(self, worker: Worker, message: messages.FromWorker) -> None:
        self._late.on_message(worker, message)
        if isinstance(message, messages.Vote):
            self._committer.on_vote(worker, message)
        elif isinstance(message, messages.Joined):
            worker.entered = self._state.generations
        elif isinstance(message, Report):
            self._rewinder.on_report(worker, message)

    def on_saved(self, worker: Worker, report: messages.Saved) -> None:
        if not self._rollbacks.is_on:
            super().on_saved(worker, report)
        elif self._saves.record(worker, report):
            self._rewinder.on_saved(report.step, report.facts.get("healthy", True))

    def on_lost(self, worker: Worker) -> None:
        self._rewinder.forget(worker)

    def prepare(self) -> None:
        self._late.recall()

    def advance(self) -> None:
        if self._is_rolling_back(self._state.workers_in(WorkerState.READY)):
            return
        state, holders = self._state, self._state.holders()
        if state.failure is None and any(worker.done for worker in holders):
            self._finish(holders)
            return
        if state.step and not holders:
            self._budget.give_up_unless_resumable()
        if not (chosen := self._pool.choose()):
            self._wait(holders)
            return
        self._rendezvous.waiting_since = None
        if self._pool.delays_first_generation(chosen):
            return
        if any(map(state.is_holder, chosen)):
            self._form_of(sorted(chosen, key=lambda w: (not state.is_holder(w), w.number)), messages.TRAIN)
        elif holders:
            self._form_of([*holders, *chosen], messages.HAND_OVER)
        elif fresh := [worker for worker in chosen if worker.joined is None]:
            self._order_restore(fresh[:1])
        else:
            # If the root is empty, the job must begin again from a state that has never been trained.
            state.log("worker retired", worker=chosen[-1].number, why="a fresh one is needed to restore")
            state.remove(chosen[-1])

    def _is_rolling_back(self, ready: list[Worker]) -> bool:
        """Go on with a rollback if one is due. Otherwise, see that a run which has come to its end may do so."""
        state = self._state
        if any(worker.done for worker in state.workers_in(WorkerState.RELEASED, WorkerState.RETURNED)):
            return False
        if self._rewinder.advance(ready, self._order_restore):
            return True
        if self._rollbacks.is_due or not any(worker.done for worker in ready):
            return False
        self._rollbacks.check_ending()
        return self._rewinder.advance(ready, self._order_restore)

    def _form_of(self, members: list[Worker], purpose: str, **more: Any) -> None:
        copies = self._committer.copy_order(members, self._state.generations + 1) if purpose == messages.TRAIN else None
        self._rendezvous.form(members, purpose, copies=copies, **self._rollbacks.form_fields(), **more)

    def _order_restore(self, workers: list[Worker]) -> None:
        self._state.attempted_at = self._state.now
        self._saves.forget()
        for worker in workers:
            worker.attempt = self._budget.count
            self._state.set_state(worker, WorkerState.RESTORING)
        self._state.send(workers, messages.RestoreState(plan=self._rollbacks.recorded, line=self._saves.line))

    def _on_restored(self, worker: Worker, ready: messages.Ready, **facts: Any) -> None:
        state, origin = self._state, ready.restored or Origin(ready.holds or 0)
        if not origin.step and state.durable and state.non_finite_step is None:
            state.end(
                error=f"step {state.durable} was saved, but {worker} finds no checkpoint, and the job would start "
                "again from step 0; checkpoint= must be one place that all nodes share, and must not be deleted"
            )
            return
        state.durable = origin.step or None
        state.log("restored", step=origin.step, worker=worker.number, **facts)
        self._go_on_from(worker, ready, origin, is_from_root=True)

    def _go_on_from(self, worker: Worker, ready: messages.Ready, origin: Origin, is_from_root: bool) -> None:
        """Make what `worker` has restored the job's state. What others hold no longer counts, whatever its step."""
        for other in self._state.workers.values():
            other.holds = other.unsaved = None
        worker.holds = ready.holds
        self._rewinder.on_restored(origin, is_from_root)

    def _wait(self, holders: list[Worker]) -> None:
        """With too few workers to train: save, take the state off workers that must leave, and wait."""
        self._rendezvous.begin_waiting()
        self._saves.ensure_durable(holders, is_final=bool(self._state.stopping))
        replacements = self._state.available_workers()
        if holders and replacements and all(worker.evict_reason for worker in holders):
            self._form_of([*holders, *replacements], messages.HAND_OVER)
        else:
            self._rendezvous.wait(is_saved=not holders or self._saves.is_durable)

    def _finish(self, holders: list[Worker]) -> None:
        """Once workers have left the loop: save the last step, release them, and end when they have returned."""
        state, done = self._state, [worker for worker in holders if worker.done]
        if self._rendezvous.give_up_if_some_go_on(done, holders) or state.workers_in(WorkerState.RELEASED):
            return
        if returned := state.workers_in(WorkerState.RETURNED):
            state.end(returned)
        elif self._saves.is_durable:
            self._rendezvous.release(done)
        else:
            self._saves.ensure_durable(done, is_final=True)
