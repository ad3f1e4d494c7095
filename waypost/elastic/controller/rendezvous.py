"""Forming a generation, waiting until there are enough workers for one, and releasing the workers at the end."""

from typing import Any

from waypost.elastic.controller.budget import FailureBudget
from waypost.elastic.controller.state import ControllerState, Generation, Worker, WorkerState
from waypost.elastic.protocol.messages import TRAIN, Form, Release

_REPORT_SECONDS = 30.0


class Rendezvous:
    def __init__(self, state: ControllerState, budget: FailureBudget) -> None:
        self._state, self._budget = state, budget
        self.waiting_since: float | None = state.now  # None while there are enough workers
        self.has_reported_wait = False

    def form(self, members: list[Worker], purpose: str, **more: Any) -> Generation:
        """Begin the next generation, with `members` by rank. `more` has further fields of the `Form` message."""
        state = self._state
        sources = [rank for rank, worker in enumerate(members) if state.is_holder(worker)]
        state.generations, state.attempted_at = state.generations + 1, state.now
        state.generation = Generation(state.generations, purpose, members, state.now, state.now, sources)
        if purpose == TRAIN:
            self.waiting_since, self.has_reported_wait = None, False
            state.first_formed = state.now if state.first_formed is None else state.first_formed
        for worker in members:
            state.set_state(worker, WorkerState.MEMBER)
            worker.holds = worker.holds if state.is_holder(worker) else None
            worker.attempt = self._budget.count
            worker.joined = state.now if worker.joined is None else worker.joined
        nodes: dict[str, int] = {}
        numbers, places = [w.number for w in members], [nodes.setdefault(w.node, len(nodes)) for w in members]
        # A new worker is healed from several replicas, so check at once that those agreed.
        compare = bool(state.policy.compare_every) and 1 < len(sources) < len(members)
        form = Form(state.generations, purpose, numbers, places, state.step, sources, **{"compare": compare, **more})
        state.send(members, form)
        state.log("formed", generation=state.generations, purpose=purpose, workers=numbers, world_size=len(members))
        return state.generation

    def begin_waiting(self) -> float:
        """Start the clock of `wait_timeout` unless it runs already, and return the seconds that it shows."""
        if self.waiting_since is None:
            self.waiting_since = self._state.now
        return self._state.now - self.waiting_since

    def wait(self, is_saved: bool, lacks_memory: bool = False) -> None:
        """Wait for more workers, or end a job that is stopping or has waited too long.

        `is_saved` means that nothing is left to save, and `lacks_memory` that a pipeline's layers have not fitted.
        """
        state, policy, waited = self._state, self._state.policy, self.begin_waiting()
        count, saved = len(state.available_workers()), state.saved_text
        if state.stopping:
            is_late = min(waited, state.now - state.stopping_since) > max(policy.wait_timeout, policy.idle_timeout)
            if is_saved or is_late:
                state.end(error=f"stopped by {state.stopping} at step {state.step}; {saved}", stopped=True)
            return
        starting = bool(state.workers_in(WorkerState.STARTING))
        shortage = f"{count} of at least {state.least} workers are there"
        if lacks_memory and count >= state.least:
            shortage = f"{count} worker(s) are there, with too little memory for the layers"
        is_unusual = state.first_formed is not None or (waited > _REPORT_SECONDS and not starting)
        if waited > policy.wait_timeout and not starting:
            advice = "Add nodes, or raise wait_timeout="
            if is_saved:
                state.end(error=f"after {waited:.0f} s only {shortage}; {saved}. {advice}")
            else:
                state.give_up(f"after {waited:.0f} s only {shortage}. {advice}")
        elif is_saved and is_unusual and not self.has_reported_wait:
            self.has_reported_wait = True
            warning = f"waiting at step {state.step}: {shortage}; {saved}"
            state.log("waiting", warning, workers=count, least=state.least, durable=state.durable)

    def give_up_if_some_go_on(self, done: list[Worker], workers: list[Worker]) -> bool:
        """Give up if some of `workers` stayed in the loop that `done` left. True if this call made the job give up.

        A worker that was still joining, or was no member, had no chance to leave the loop, and does not count.
        """
        had_given_up = self._state.failure is not None
        if going := [worker for worker in workers if not worker.done and worker.entered == done[0].entered]:
            self._state.give_up(
                f"at step {self._state.step}, {done[0]} left the loop and {going[0]} did not; every worker must "
                "stop at the same step, so decide by what all share, such as step.metrics"
            )
        return bool(going) and not had_given_up

    def release(self, workers: list[Worker]) -> None:
        """Let `workers`, by rank, run the code after their loop."""
        for rank, worker in enumerate(workers):
            worker.done = True
            self._state.set_state(worker, WorkerState.RELEASED)
            self._state.send([worker], Release(rank, len(workers)))
