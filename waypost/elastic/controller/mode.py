"""The interface for everything that the controller does differently for each kind of job."""

from math import inf
from typing import Any, NamedTuple

from waypost.elastic.controller import watchdog
from waypost.elastic.controller.budget import FailureBudget
from waypost.elastic.controller.guard import StepReviewer
from waypost.elastic.controller.membership import Rendezvous, WorkerPool
from waypost.elastic.controller.saving import SaveTracker
from waypost.elastic.controller.state import ControllerState, Worker, WorkerState
from waypost.elastic.controller.watchdog import StragglerDetector
from waypost.elastic.protocol import messages


class Components(NamedTuple):
    """The parts of the controller that every mode shares."""

    state: ControllerState
    pool: WorkerPool
    saves: SaveTracker
    budget: FailureBudget
    rendezvous: Rendezvous
    stragglers: StragglerDetector
    guard: StepReviewer


class Mode:
    """A strategy for one kind of job. The defaults suit a loop, whose steps and saves the controller decides."""

    # Whether a worker whose function has raised stays, and calls the function again.
    retries_in_process = False

    def __init__(self, components: Components) -> None:
        self._state, self._pool, self._saves, self._budget, self._rendezvous, _, self._guard = components

    def prepare(self) -> None:
        """Called before `advance` or `review_generation`, and also while workers are awaited."""

    def advance(self) -> None:
        """Form a generation, restore, wait or end the job. Called while there is none, and no worker is awaited."""
        raise NotImplementedError

    def review_generation(self) -> None:
        """Called in place of `advance` while there is a generation."""

    def is_stale(self, worker: Worker, ready: messages.Ready) -> bool:
        """Whether `ready` has crossed an order that the worker will answer with another."""
        return False

    def review_lateness(self) -> float:
        """Called after every batch of events. Returns when it must be called again, if that is before the next tick."""
        return inf

    def on_pulse(self, worker: Worker) -> None:
        """The worker's pulse has been felt."""

    def on_ready(self, worker: Worker, ready: messages.Ready) -> None:
        """Record what a worker has to offer. `worker.state` is still the one that it is leaving."""

    def on_message(self, worker: Worker, message: messages.FromWorker) -> None:
        """Act on a heartbeat, a vote, a join or a restore, after the state machine has done its part."""

    def on_saved(self, worker: Worker, report: messages.Saved) -> None:
        # After NaN or infinity, no later checkpoint could be resumed from either.
        if self._saves.record(worker, report) and self._state.non_finite_step is not None:
            self._state.give_up(f"the training has diverged: the save of step {report.step} holds NaN or infinity")

    def on_failed(self, worker: Worker, report: messages.Failed) -> None:
        """Called for an error or a hang after which the worker stays, before its generation is revoked."""

    def on_lost(self, worker: Worker) -> None:
        """Called once the worker has been removed, and before its generation is revoked."""

    def has_unsaved_steps(self) -> bool:
        """Whether a job that has given up may still have something to save before it ends."""
        return self._state.step > 0 and not self._saves.is_durable

    def find_hangs(self) -> list[watchdog.Diagnosis]:
        return watchdog.find_hangs(self._state)

    def status(self) -> dict[str, Any]:
        """Fields of `waypost status` to add or replace."""
        return {}


class UndecidedMode(Mode):
    """Stands in until a worker is ready. Only then is it known whether the function has a loop, and of which kind."""

    def advance(self) -> None:
        state = self._state
        if not self._pool.choose():
            self._rendezvous.wait(is_saved=True)
            return
        # Enough workers have returned without entering a loop, so the function has none.
        self._rendezvous.waiting_since = None
        if not state.workers_in(WorkerState.STARTING):
            state.end(state.workers_in(WorkerState.RETURNED))
