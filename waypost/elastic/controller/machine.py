"""The controller's state machine: what each event means, whatever the job's mode."""

from collections.abc import Iterable
from math import inf
from typing import Any

from waypost.elastic.controller import events, watchdog
from waypost.elastic.controller.audits import Audits
from waypost.elastic.controller.budget import FailureBudget
from waypost.elastic.controller.data_parallel import DataParallelMode
from waypost.elastic.controller.gathers import Gathers
from waypost.elastic.controller.guard import StepReviewer
from waypost.elastic.controller.membership import DRAINED, Rendezvous, WorkerPool
from waypost.elastic.controller.mode import Components, Mode, UndecidedMode
from waypost.elastic.controller.pipeline.mode import PipelineMode
from waypost.elastic.controller.restart import RestartMode
from waypost.elastic.controller.saving import SaveTracker
from waypost.elastic.controller.sharded.mode import ShardedMode
from waypost.elastic.controller.sharded.pool import ReplicaPool
from waypost.elastic.controller.sharded.replicas import ReplicaSet
from waypost.elastic.controller.state import ControllerState, Generation, Worker, WorkerState
from waypost.elastic.controller.status import job_status
from waypost.elastic.controller.watchdog import StragglerDetector
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import RESTART, JobPolicy
from waypost.elastic.protocol.rollbacks import Copied, NotFinite, RootListing

TICK_SECONDS = 0.1
# Between ticks, `_reconcile` runs only after one change for every so many workers. It goes through all of them, so
# running it after each change while a large group comes in one by one would take quadratic time.
_WORKERS_PER_CHANGE = 32
_IN_SET_UP = WorkerState.STARTING, WorkerState.ASSEMBLING
_IN_OR_AFTER_GENERATION = WorkerState.MEMBER, WorkerState.LEAVING, WorkerState.DISBANDING
_SKIPPED_LOOP = messages.Failed("the function returned before its loop, which other workers have entered", "")


def _choose_mode(components: Components, first: messages.Ready) -> Mode:
    """The job's mode, from its policy and the first worker to be ready. Only a worker can tell of a pipeline."""
    if components.state.policy.mode == RESTART:
        return RestartMode(components)
    if first.inventory is None:
        return DataParallelMode(components)
    return PipelineMode(components, first.inventory.description)


class Controller:
    """Makes all of a job's decisions. Call `handle` with each batch of events, by `due`, and every `TICK_SECONDS`."""

    def __init__(self, policy: JobPolicy, now: float) -> None:
        self.state = state = ControllerState(policy, now)
        self._saves, self._budget = SaveTracker(state), FailureBudget(state)
        self._pool = ReplicaPool(state, ReplicaSet(state, self._saves)) if policy.sharded else WorkerPool(state)
        self._rendezvous, self._stragglers = Rendezvous(state, self._budget), StragglerDetector(state)
        self.guard = StepReviewer(state, self._pool, self._saves)
        self._components = Components(
            state, self._pool, self._saves, self._budget, self._rendezvous, self._stragglers, self.guard
        )
        self._watchdog, self._ticked = watchdog.Watchdog(state), now
        self._gathers, self._audits = Gathers(state), Audits(self._components)
        self._mode: Mode = UndecidedMode(self._components)
        if isinstance(self._pool, ReplicaPool):
            self._mode = ShardedMode(self._components, self._pool)
        self.due = inf
        self._has_mode = False  # whether any worker has been ready, and so has shown that the function has a loop

    def handle(self, batch: Iterable[events.Event], now: float) -> list[events.Action]:
        state = self.state
        state.now = now
        for event in batch:
            if not state.ended:
                self._apply(event)
        ticks = now - self._ticked >= TICK_SECONDS / 2
        if ticks and not state.ended:
            self._ticked = now
            self._pool.expire_exclusions(self._rendezvous.waiting_since)
            for diagnosis in self._watchdog.find_frozen() + self._mode.find_hangs():
                self._on_diagnosis(diagnosis)
            self._gathers.review()
        has_changed = state.changes * _WORKERS_PER_CHANGE > len(state.workers) and not state.awaited
        if not state.ended and (ticks or has_changed):
            state.changes = 0
            self._reconcile()
        self.due = inf if state.ended else self._mode.review_lateness()
        actions, state.actions = state.actions, []
        return actions

    def status(self) -> dict[str, Any]:
        """The job as it stands, for `waypost status`."""
        shared = job_status(self.state, self._stragglers.flagged)
        return shared | {"excluded": sorted(self._pool.excluded)} | self._mode.status()

    def _reconcile(self) -> None:
        """Bring the generation and the number of workers in line with what the events have changed."""
        state = self.state
        self._saves.answer_requests()
        self._mode.prepare()
        if state.failure is not None and not self._mode.has_unsaved_steps():
            state.end()
        elif state.generation is not None:
            self._mode.review_generation()
        elif not state.awaited:
            self._mode.advance()
        if not state.ended and not any(worker.done for worker in state.workers.values()):
            self._pool.resize(self._budget.count)

    def _apply(self, event: events.Event) -> None:
        state = self.state
        match event:
            case events.Heard(number, message) if number in state.workers:
                self._watchdog.on_heard(state.workers[number])
                self._gathers.on_message(state.workers[number], message)
                self._on_message(state.workers[number], message)
            case events.Lost(number, why, True) if number in state.workers:
                if state.first_formed is None or state.workers[number].state is not WorkerState.PENDING:
                    state.give_up(f"a worker cannot start: {why}")
                    self._on_lost(state.workers[number], why, blameless=False)
                else:  # other workers have started, so its node is at fault
                    self._pool.retry_later(state.workers[number], why)
            case events.Lost(number, why) if number in state.workers:
                worker = state.workers[number]
                loud = worker.state is not WorkerState.PENDING and not worker.evict_reason
                state.log_about(worker, "worker lost", f"{worker} is lost: {why}" if loud else "", why=why)
                self._on_lost(worker, f"{worker} is lost: {why}")
            case events.Placed(number) if number in state.workers:
                state.workers[number].is_placed = True
            case events.PulseFelt(number) if number in state.workers:
                self._mode.on_pulse(state.workers[number])
            case events.Draining(node) if node not in state.draining:
                self._pool.drain(node)
            case events.Undrain(node):
                self._pool.undrain(node)
            case events.SaveRequested(request):
                self._saves.request(request)
            case events.Scale(least, most):
                state.least, state.most, state.changes = least, most, state.changes + 1
                state.log("scaled", least=least, most=most)
            case events.Stop(cause) if not state.stopping:
                state.stop(cause)
                hint = "; a second one stops at once" if cause.startswith("SIG") else ""
                state.log("stopping", f"{cause}: stopping at the next step boundary{hint}")
            case events.RootWriteFailed():
                self._saves.is_in_doubt = True
            # Released workers run on, since the last step was saved before they were released.
            case events.RootTakenOver(why) if not state.workers_in(WorkerState.RELEASED, WorkerState.RETURNED):
                state.end(error=f"at step {state.step}, {why}")

    def _on_message(self, worker: Worker, message: messages.Hello | messages.FromWorker) -> None:
        state = self.state
        match message:
            case _ if worker.state is WorkerState.SET_ASIDE:
                pass
            case messages.Vote() | messages.Doing() | messages.Restored() | Copied() | NotFinite() | RootListing():
                self._mode.on_message(worker, message)
            case messages.Audited():
                self._audits.on_audited(worker, message)
            case messages.Beat():
                if (message.progress, message.collectives) != (worker.beat.progress, worker.beat.collectives):
                    worker.progressed_at, worker.reported = state.now, False
                worker.beat = message
                self._mode.on_message(worker, message)
            case messages.Hello() if worker.state is WorkerState.PENDING:
                self._on_hello(worker, message)
            case messages.Ready() if worker.state is not WorkerState.PENDING and not self._mode.is_stale(
                worker, message
            ):
                self._on_ready(worker, message)
            case messages.Joined():
                self._on_joined(worker, message)
            case messages.Broken(number, fault) if (generation := state.generation) and generation.number == number:
                self._on_member_left(worker, generation, fault)
            case messages.Saved():
                self._mode.on_saved(worker, message)
            case messages.PreemptionNotice(cause) if worker.evict_reason in ("", DRAINED):
                worker.evict_reason, state.changes = f"it got {cause}", state.changes + 1
                state.log_about(worker, "preemption notice", f"{worker} got {cause}, and leaves", cause=cause)
            case messages.Failed():
                self._on_failed(worker, message)
            case messages.Returned():
                self._on_returned(worker, message)
            case messages.Note(kind, fields, warning):
                state.actions.append(events.Log(kind, {"step": state.step, "worker": worker.number, **fields}, warning))
                # A job may end on a snapshot, so its health counts. A snapshot that was skipped has no levels.
                if kind == "snapshot" and fields.get("levels"):
                    state.note_health(fields.get("step", state.step), fields["healthy"])
                    self._mode.on_message(worker, message)

    def _on_hello(self, worker: Worker, hello: messages.Hello) -> None:
        self.state.register(worker, hello)
        if self._pool.is_barred(hello.node):
            self.state.remove(worker)
            return
        self.state.set_state(worker, WorkerState.STARTING)
        self.state.log_about(worker, "worker started", host=hello.host, address=hello.address)

    def _on_ready(self, worker: Worker, ready: messages.Ready) -> None:
        state = self.state
        if worker.state is WorkerState.STARTING:
            state.log_about(worker, "worker ready")
        # A loose worker has not called the function yet.
        if not self._has_mode and (ready.replica or not state.policy.sharded):
            self._mode = self._mode if state.policy.sharded else _choose_mode(self._components, ready)
            self._has_mode = True
            for other in state.workers_in(WorkerState.RETURNED):
                self._on_failed(other, _SKIPPED_LOOP)
            if self._mode.is_stale(worker, ready):  # its own partner had returned
                return
        self._mode.on_ready(worker, ready)
        state.set_state(worker, WorkerState.READY)
        if (generation := state.generation) is not None and worker.number in generation.active:
            self._on_member_left(worker, generation, ready.fault)

    def _on_member_left(self, worker: Worker, generation: Generation, fault: str) -> None:
        state = self.state
        if fault:
            state.log_about(worker, "group broken", why=fault)
            state.revoke(f"the group of {worker} broke")
            self._budget.record_setback(fault, generation.formed)
        elif generation.purpose == messages.TRAIN and not generation.pausing:
            state.log("left the loop", worker=worker.number)
            state.send(state.end_generation(), messages.Revoke(generation.number))
        else:
            self._on_member_finished(worker, generation)

    def _on_member_finished(self, worker: Worker, generation: Generation) -> None:
        """A member has done its part as planned. The generation ends once the last one has."""
        state = self.state
        generation.active.discard(worker.number)
        if generation.active:
            return
        have_returned = all(member.state is WorkerState.RETURNED for member in generation.members)
        if have_returned and self._pool.may_end(generation):
            state.end(generation.members)
        elif returned := state.end_generation():
            state.send(returned, messages.Revoke(generation.number))

    def _on_joined(self, worker: Worker, joined: messages.Joined) -> None:
        """Record a heal, even if its generation was revoked since: no step is committed until the worker is back."""
        state = self.state
        if joined.generation != state.generations or worker.state not in _IN_OR_AFTER_GENERATION:
            return
        if joined.nbytes:
            worker.holds = state.step
            state.log_about(worker, "healed", nbytes=joined.nbytes, seconds=state.now - state.attempted_at)
        self._mode.on_message(worker, joined)

    def _on_returned(self, worker: Worker, message: messages.Returned) -> None:
        state, generation = self.state, self.state.generation
        if worker.state in _IN_SET_UP and self._has_mode:
            if any(other.done for other in state.workers.values()):  # it may have seen that the work is done
                state.remove(worker)
                self._mode.on_lost(worker)
            else:
                self._on_failed(worker, _SKIPPED_LOOP)
        elif worker.state in (*_IN_SET_UP, WorkerState.RELEASED):
            worker.lacks_model = message.lacks_model
            state.set_state(worker, WorkerState.RETURNED)
        elif generation and generation.number == message.generation and worker.number in generation.active:
            state.set_state(worker, WorkerState.RETURNED)
            self._on_member_finished(worker, generation)

    def _on_failed(self, worker: Worker, report: messages.Failed) -> None:
        state, warning = self.state, f"{worker} failed: {report.summary}"
        state.log_about(worker, "error", warning, error=report.summary, traceback=report.traceback)
        # Unless some GPU has worked, the fault may be the job's, such as a build of torch that has no CUDA.
        if report.device_failed and worker.state is WorkerState.STARTING and self._has_mode:
            self._pool.set_aside(worker)
            return
        self._budget.record_failure(worker, report)
        if report.device_failed:
            self._on_lost(worker, f"the GPU of {worker} failed", blameless=False)
        elif report.keeps_state and not worker.has_failed and not self._mode.retries_in_process:
            self._pool.note_loss(worker)
            worker.evict_reason, worker.has_failed, state.changes = "it has failed", True, state.changes + 1
        elif not self._mode.retries_in_process or worker.state is WorkerState.STARTING:
            self._on_lost(worker, f"{worker} failed", blameless=False)
        else:
            self._mode.on_failed(worker, report)
        if state.rank_of(worker) is not None:  # the worker stays, but its generation cannot go on
            state.revoke(f"{worker} failed")

    def _on_diagnosis(self, diagnosis: watchdog.Diagnosis) -> None:
        state, (kind, worker, seconds) = self.state, diagnosis
        if worker.number not in state.workers or state.ended:
            return
        phase, stack = worker.beat.phase, worker.beat.stack
        who = f"rank {rank}, {worker}," if (rank := state.rank_of(worker)) is not None else str(worker)
        what = {
            watchdog.FROZEN: f"{who} has been silent for {seconds:.1f} s",
            watchdog.HUNG: f"{who} has made no progress for {seconds:.1f} s in phase {phase!r}",
            watchdog.GPU_HUNG: f"the GPU of {who} has run no kernel for {seconds:.1f} s",
            watchdog.BLOCKED: f"{who} has not come out of its broken group in {seconds:.1f} s",
            watchdog.GROUP_STUCK: f"all ranks have waited for each other for {seconds:.1f} s; {who} is in {phase!r}",
        }[kind]
        if kind == watchdog.HUNG and rank is not None and (returned := state.workers_in(WorkerState.RETURNED)):
            what += f"; it may be waiting for rank {state.rank_of(returned[0])}, whose function has returned"
        state.log_about(worker, kind, what, seconds=seconds, phase=phase, stack=stack)
        report = messages.Failed(f"hang: {what}", stack, state.step)
        if kind in (watchdog.HUNG, watchdog.GPU_HUNG, watchdog.GROUP_STUCK):
            self._budget.record_failure(worker, report)
        if kind == watchdog.GROUP_STUCK:
            self._mode.on_failed(worker, report)
            state.revoke(what)
        else:
            self._on_lost(worker, what, blameless=kind not in (watchdog.HUNG, watchdog.GPU_HUNG))

    def _on_lost(self, worker: Worker, why: str, blameless: bool = True) -> None:
        """Remove a worker, and revoke its generation. A loss that is not `blameless` is already in the budget."""
        state = self.state
        was_member = state.rank_of(worker) is not None
        was_busy = state.is_holder(worker) or worker.state not in (WorkerState.PENDING, WorkerState.READY)
        was_needed = was_member if state.generation else was_busy
        if worker.state is WorkerState.RELEASED and state.failure is None:
            state.log_cut_short(worker)
        state.remove(worker)
        self._pool.note_loss(worker)
        self._mode.on_lost(worker)
        if was_member:
            state.revoke(why)
        if blameless and not worker.evict_reason and was_needed:
            began = worker.since if worker.state in _IN_SET_UP else state.attempted_at
            self._budget.record_setback(why, began)
