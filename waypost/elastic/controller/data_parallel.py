"""The controller's mode for a data-parallel loop, in which every member holds a replica of the whole state."""

from typing import Any

from waypost.elastic.controller.commit import StepCommitter
from waypost.elastic.controller.lateness import LateWorkers
from waypost.elastic.controller.mode import Components, Mode
from waypost.elastic.controller.state import Worker, WorkerState
from waypost.elastic.protocol import messages


class DataParallelMode(Mode):
    def __init__(self, components: Components) -> None:
        super().__init__(components)
        self._committer = StepCommitter(components)
        self._late = LateWorkers(self._state, self._pool)

    def review_lateness(self) -> float:
        return self._late.review()

    def on_pulse(self, worker: Worker) -> None:
        self._late.on_pulse(worker)

    def on_ready(self, worker: Worker, ready: messages.Ready) -> None:
        self._late.on_message(worker, ready)
        if ready.inventory is not None:
            self._state.end(error="only some of the workers have called job.pipeline()")
        elif worker.state is WorkerState.RESTORING and ready.holds is not None:
            self._on_restored(worker, ready.holds)
        worker.holds = worker.holds if worker.holds == ready.holds else None
        worker.done = ready.done and self._state.is_holder(worker)
        if ready.done and not worker.done:
            worker.evict_reason = "it has left its loop without the job's state"

    def on_message(self, worker: Worker, message: messages.FromWorker) -> None:
        self._late.on_message(worker, message)
        if isinstance(message, messages.Vote):
            self._committer.on_vote(worker, message)
        elif isinstance(message, messages.Joined):
            worker.entered = self._state.generations

    def prepare(self) -> None:
        self._late.recall()

    def advance(self) -> None:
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
            self._rendezvous.form(sorted(chosen, key=lambda w: (not state.is_holder(w), w.number)), messages.TRAIN)
        elif holders:
            self._rendezvous.form([*holders, *chosen], messages.HAND_OVER)
        elif fresh := [worker for worker in chosen if worker.joined is None]:
            self._order_restore(fresh[:1])
        else:
            # If the root is empty, the job must begin again from a state that has never been trained.
            state.log("worker retired", worker=chosen[-1].number, why="a fresh one is needed to restore")
            state.remove(chosen[-1])

    def _order_restore(self, workers: list[Worker]) -> None:
        self._state.attempted_at = self._state.now
        self._saves.forget()
        for worker in workers:
            worker.attempt = self._budget.count
            self._state.set_state(worker, WorkerState.RESTORING)
        self._state.send(workers, messages.RestoreState())

    def _on_restored(self, worker: Worker, step: int, **facts: Any) -> None:
        state = self._state
        if not step and state.durable:
            state.end(
                error=f"step {state.durable} was saved, but {worker} finds no checkpoint, and the job would start "
                "again from step 0; checkpoint= must be one place that all nodes share, and must not be deleted"
            )
            return
        for other in state.workers.values():
            other.holds = None
        worker.holds, state.durable = step, step or None
        state.log("restored", step=step, worker=worker.number, **facts)
        state.set_restored_step(step)

    def _wait(self, holders: list[Worker]) -> None:
        """With too few workers to train: save, take the state off workers that must leave, and wait."""
        self._rendezvous.begin_waiting()
        self._saves.ensure_durable(holders, is_final=bool(self._state.stopping))
        replacements = self._state.available_workers()
        if holders and replacements and all(worker.evict_reason for worker in holders):
            self._rendezvous.form([*holders, *replacements], messages.HAND_OVER)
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
