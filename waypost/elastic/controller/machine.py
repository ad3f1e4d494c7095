"""The state machine: what each event means."""

from collections.abc import Iterable
from typing import Any

from waypost.elastic.controller import watchdog
from waypost.elastic.controller.budget import Budget
from waypost.elastic.controller.events import (
    Action,
    Draining,
    Event,
    Heard,
    Log,
    Lost,
    Ousted,
    RootInDoubt,
    Scale,
    Stop,
)
from waypost.elastic.controller.pipelines.history import History
from waypost.elastic.controller.pipelines.rendezvous import PipelineRendezvous
from waypost.elastic.controller.pipelines.status import pipeline_status
from waypost.elastic.controller.pipelines.stepping import PipelineStepping
from waypost.elastic.controller.rendezvous import Rendezvous
from waypost.elastic.controller.saving import Saving
from waypost.elastic.controller.state import ControllerState, Generation, State, Worker
from waypost.elastic.controller.status import status_of
from waypost.elastic.controller.stepping import Stepping
from waypost.elastic.controller.worker_pool import WorkerPool
from waypost.elastic.protocol import messages as said
from waypost.elastic.protocol.plans import Blueprint
from waypost.elastic.protocol.policy import RESTART, Policy

TICK_SECONDS = 0.1
# Between ticks, all workers are looked at only once there has been a change for each so many of them. To look at each
# change while a large group comes in one by one would be quadratic.
_WORKERS_PER_CHANGE = 32
_SKIPPED_LOOP = said.Failed("the function returned before its loop, which other workers have entered", "")


class Controller:
    """Call `handle` with what has happened, and at least every `TICK_SECONDS` even if nothing has."""

    def __init__(self, policy: Policy, now: float) -> None:
        self.ledger = ledger = ControllerState(policy, now)
        self._staffing, self._saving, self._budget = WorkerPool(ledger), Saving(ledger), Budget(ledger)
        self._stepping = Stepping(ledger, self._staffing, self._saving, self._budget)
        self._forming = Rendezvous(ledger, self._staffing, self._saving, self._budget)
        self._watchdog, self._ticked = watchdog.Watchdog(ledger), now
        self._pipeline: PipelineRendezvous | None = None
        # Whether any worker has got as far as its loop. Until then, the function may have none.
        self._has_loop = False

    def handle(self, events: Iterable[Event], now: float) -> list[Action]:
        ledger = self.ledger
        ledger.now = now
        for event in events:
            if not ledger.ended:
                self._apply(event)
        ticks = now - self._ticked >= TICK_SECONDS / 2
        if ticks and not ledger.ended:
            self._ticked = now
            self._staffing.pardon(self._forming.waiting_since)
            for finding in self._watchdog.examine():
                self._treat(finding)
        has_changed = ledger.changes * _WORKERS_PER_CHANGE > len(ledger.workers) and not ledger.awaited
        if not ledger.ended and (ticks or has_changed):
            ledger.changes = 0
            self._reconcile()
        actions, ledger.actions = ledger.actions, []
        return actions

    def status(self) -> dict[str, Any]:
        status = status_of(self.ledger, sorted(self._staffing.excluded), self._stepping.stragglers.named)
        pipeline = self._pipeline
        return status | pipeline_status(self.ledger, pipeline.history, pipeline.placing) if pipeline else status

    def _reconcile(self) -> None:
        ledger, generation = self.ledger, self.ledger.generation
        if ledger.failure is not None and self._has_nothing_to_save():
            ledger.end()
        elif generation is None:
            if not ledger.awaited:
                self._forming.advance()
        elif ledger.policy.mode == RESTART and generation.purpose == said.TRAIN:
            # Once one has returned, the others are nearly there.
            is_whole = len(generation.active) == len(generation.members)
            if is_whole and not generation.pausing and self._staffing.wants_regroup():
                generation.pausing = True
                ledger.send(generation.members, said.Pause(generation.number))
        if not ledger.ended and not any(worker.done for worker in ledger.workers.values()):
            self._staffing.staff(self._budget.count)

    def _has_nothing_to_save(self) -> bool:
        ledger = self.ledger
        if ledger.policy.mode == RESTART:
            return ledger.first_formed is None
        return not ledger.step or self._saving.is_durable

    def _apply(self, event: Event) -> None:
        ledger = self.ledger
        match event:
            case Heard(number, message) if number in ledger.workers:
                self._watchdog.heard(ledger.workers[number])
                self._hear(ledger.workers[number], message)
            case Lost(number, why, True) if number in ledger.workers:
                if ledger.first_formed is None or ledger.workers[number].state is not State.PENDING:
                    ledger.give_up(f"a worker cannot start: {why}")
                    self._lose(ledger.workers[number], why, blameless=False)
                else:  # others have started, so the fault is its node's
                    self._staffing.retry_later(ledger.workers[number], why)
            case Lost(number, why) if number in ledger.workers:
                worker = ledger.workers[number]
                loud = worker.state is not State.PENDING and not worker.doomed
                ledger.log_about(worker, "worker lost", f"{worker} is lost: {why}" if loud else "", why=why)
                self._lose(worker, f"{worker} is lost: {why}")
            case Draining(node) if node not in ledger.draining:
                self._staffing.drain(node)
            case Scale(least, most):
                ledger.least, ledger.most, ledger.changes = least, most, ledger.changes + 1
                ledger.log("scaled", least=least, most=most)
            case Stop(cause) if not ledger.stopping:
                ledger.stop(cause)
                ledger.log("stopping", f"{cause}: stopping at the next step boundary; a second one stops at once")
            case RootInDoubt():
                self._saving.doubt()
            # The code after the loop begins only once the last step is saved.
            case Ousted(why) if not ledger.having(State.RELEASED, State.RETURNED):
                ledger.end(error=f"at step {ledger.step}, {why}")

    def _hear(self, worker: Worker, message: said.Hello | said.FromWorker) -> None:
        ledger = self.ledger
        match message:
            case _ if worker.state is State.SET_ASIDE:
                pass
            case said.Vote():
                self._stepping.vote(worker, message)
            case said.Beat():
                self._beat(worker, message)
            case said.Hello() if worker.state is State.PENDING:
                self._greet(worker, message)
            case said.Ready() if worker.state is not State.PENDING:
                self._ready(worker, message)
            case said.Joined():
                self._joined(worker, message)
            case said.Broken(number, fault) if (generation := ledger.generation) and generation.number == number:
                self._member_left(worker, generation, fault)
            case said.Saved():
                self._saving.answered(worker, message)
            case said.Restored(number, step, level, by_level) if number == ledger.generations:
                ledger.log_about(worker, "restored", step=step, level=level, bytes_by_level=by_level)
                if ledger.rank_of(worker) == 0:
                    self._program_restored(step, message.saved)
            case said.Notice(cause) if not worker.doomed:
                worker.doomed, ledger.changes = f"it got {cause}", ledger.changes + 1
                ledger.log_about(worker, "preemption notice", f"{worker} got {cause}, and leaves", cause=cause)
            case said.Failed():
                self._fail(worker, message)
            case said.Returned():
                self._returned(worker, message)
            case said.Note(kind, fields, warning):
                ledger.actions.append(Log(kind, {"step": ledger.step, "worker": worker.number, **fields}, warning))
                # A program in restart mode may end on a snapshot. One that was skipped has no levels.
                if kind == "snapshot" and fields.get("levels"):
                    ledger.note_health(fields.get("step", ledger.step), fields["healthy"])

    def _greet(self, worker: Worker, hello: said.Hello) -> None:
        self.ledger.greet(worker, hello)
        if self._staffing.is_barred(hello.node):
            self.ledger.remove(worker)
            return
        self.ledger.move(worker, State.STARTING)
        self.ledger.log_about(worker, "worker started", host=hello.host, address=hello.address)

    def _beat(self, worker: Worker, beat: said.Beat) -> None:
        if (beat.progress, beat.collectives) != (worker.beat.progress, worker.beat.collectives):
            worker.moved, worker.reported = self.ledger.now, False
        worker.beat = beat
        self._stepping.follow(worker, beat)

    def _ready(self, worker: Worker, ready: said.Ready) -> None:
        ledger, before, generation = self.ledger, worker.state, self.ledger.generation
        if before is State.STARTING:
            ledger.log_about(worker, "worker ready")
            had_loop, self._has_loop = self._has_loop, True
            for other in () if had_loop else ledger.having(State.RETURNED):
                self._fail(other, _SKIPPED_LOOP)
        if ready.stock is not None and self._pipeline is None:
            self._become_pipeline(ready.stock.blueprint)
        if self._pipeline is not None:
            self._pipeline.take_stock(worker, ready)
        else:
            self._take_replica(worker, ready)
        ledger.move(worker, State.READY)
        if generation is not None and worker.number in generation.active:
            self._member_left(worker, generation, ready.fault)

    def _become_pipeline(self, blueprint: Blueprint) -> None:
        ledger, parts = self.ledger, (self._staffing, self._saving, self._budget)
        if ledger.generations or ledger.having(State.READY, State.RESTORING):
            ledger.end(error="only some of the workers have called job.pipeline()")
        self._forming = self._pipeline = PipelineRendezvous(ledger, *parts, History(ledger, blueprint))
        self._stepping = PipelineStepping(ledger, *parts, self._pipeline.history, self._pipeline.placing)

    def _take_replica(self, worker: Worker, ready: said.Ready) -> None:
        if worker.state is State.RESTORING and ready.holds is not None:
            self._restored(worker, ready.holds)
        worker.holds = worker.holds if worker.holds == ready.holds else None
        worker.done, worker.unsaved = ready.done and self.ledger.is_holder(worker), ready.unsaved
        worker.gpu = ready.gpu
        if ready.done and not worker.done:
            worker.doomed = "it has left its loop without the job's state"

    def _restored(self, worker: Worker, step: int) -> None:
        ledger = self.ledger
        if not step and ledger.durable:
            ledger.end(
                error=f"step {ledger.durable} was saved, but {worker} finds no checkpoint, and the job would start "
                "again from step 0; checkpoint= must be one place that all nodes share, and must not be deleted"
            )
            return
        for other in ledger.workers.values():
            other.holds = None
        worker.holds, ledger.durable = step, step or None
        ledger.log("restored", step=step, worker=worker.number)
        ledger.go_to(step)

    def _program_restored(self, step: int, is_saved: bool) -> None:
        ledger = self.ledger
        if not step and ledger.step and not ledger.policy.has_root and not self._saving.has_checkpoint:
            ledger.end(
                error=f"the job's state was lost at step {ledger.step} before anything was saved, and it would have to "
                "start again from step 0; save sooner, or pass checkpoint= to allow that"
            )
            return
        ledger.has_restored = True
        ledger.go_to(step)
        self._saving.found(step, is_saved)

    def _member_left(self, worker: Worker, generation: Generation, fault: str) -> None:
        ledger = self.ledger
        if fault:
            ledger.log_about(worker, "group broken", why=fault)
            ledger.revoke(f"the group of {worker} broke")
            self._budget.set_back(fault, generation.formed)
        elif generation.purpose == said.TRAIN and not generation.pausing:
            ledger.log("left the loop", worker=worker.number)
            ledger.send(ledger.dissolve(), said.Revoke(generation.number))
        else:
            self._part_over(worker, generation)

    def _part_over(self, worker: Worker, generation: Generation) -> None:
        """The other members may still be at theirs."""
        ledger = self.ledger
        generation.active.discard(worker.number)
        if generation.active:
            return
        if all(member.state is State.RETURNED for member in generation.members) and self._staffing.may_end(generation):
            ledger.end(generation.members)
        elif returned := ledger.dissolve():
            ledger.send(returned, said.Revoke(generation.number))

    def _joined(self, worker: Worker, joined: said.Joined) -> None:
        """It counts even if the generation has been revoked, for no step is committed until the worker is back."""
        ledger = self.ledger
        if joined.generation != ledger.generations or worker.state not in (State.MEMBER, State.LEAVING):
            return
        if joined.nbytes:
            worker.holds = ledger.step
            ledger.log_about(worker, "healed", nbytes=joined.nbytes, seconds=ledger.now - ledger.tried)
        self._forming.joined(worker)

    def _returned(self, worker: Worker, message: said.Returned) -> None:
        ledger, generation = self.ledger, self.ledger.generation
        if worker.state is State.STARTING and self._has_loop:
            if any(other.done for other in ledger.workers.values()):  # it may have seen that the work is done
                ledger.remove(worker)
            else:
                self._fail(worker, _SKIPPED_LOOP)
        elif worker.state in (State.STARTING, State.RELEASED):
            worker.lacks_model = message.lacks_model
            ledger.move(worker, State.RETURNED)
        elif generation and generation.number == message.generation and worker.number in generation.active:
            ledger.move(worker, State.RETURNED)
            self._part_over(worker, generation)

    def _fail(self, worker: Worker, report: said.Failed) -> None:
        ledger, warning = self.ledger, f"{worker} failed: {report.summary}"
        ledger.log_about(worker, "error", warning, error=report.summary, traceback=report.traceback)
        # Unless some GPU has worked, the fault may be the job's, such as a build of torch that has no CUDA.
        if report.device_failed and worker.state is State.STARTING and self._has_loop:
            self._staffing.set_aside(worker)
            return
        self._budget.fail(worker, report)
        if report.device_failed:
            self._lose(worker, f"the GPU of {worker} failed", blameless=False)
        elif report.keeps_state and not worker.has_failed:
            self._staffing.note_loss(worker)
            worker.doomed, worker.has_failed, ledger.changes = "it has failed", True, ledger.changes + 1
            if ledger.rank_of(worker) is not None:
                ledger.revoke(f"{worker} failed")
        elif ledger.policy.mode != RESTART or worker.state is State.STARTING:
            self._lose(worker, f"{worker} failed", blameless=False)
        elif ledger.rank_of(worker) is not None:  # its process is sound, and calls the program again
            ledger.revoke(f"{worker} failed")

    def _treat(self, finding: watchdog.Finding) -> None:
        ledger, (kind, worker, seconds) = self.ledger, finding
        if worker.number not in ledger.workers or ledger.ended:
            return
        phase, stack = worker.beat.phase, worker.beat.stack
        who = f"rank {rank}, {worker}," if (rank := ledger.rank_of(worker)) is not None else str(worker)
        what = {
            watchdog.FROZEN: f"{who} has been silent for {seconds:.1f} s",
            watchdog.HUNG: f"{who} has made no progress for {seconds:.1f} s in phase {phase!r}",
            watchdog.GPU_HUNG: f"the GPU of {who} has run no kernel for {seconds:.1f} s",
            watchdog.BLOCKED: f"{who} has not come out of its broken group in {seconds:.1f} s",
            watchdog.GROUP_STUCK: f"all ranks have waited for each other for {seconds:.1f} s; {who} is in {phase!r}",
        }[kind]
        if kind == watchdog.HUNG and rank is not None and (returned := ledger.having(State.RETURNED)):
            what += f"; it may be waiting for rank {ledger.rank_of(returned[0])}, whose function has returned"
        ledger.log_about(worker, kind, what, seconds=seconds, phase=phase, stack=stack)
        if kind in (watchdog.HUNG, watchdog.GPU_HUNG, watchdog.GROUP_STUCK):
            self._budget.fail(worker, said.Failed(f"hang: {what}", stack, ledger.step))
        if kind == watchdog.GROUP_STUCK:
            ledger.revoke(what)
        else:
            self._lose(worker, what, blameless=kind not in (watchdog.HUNG, watchdog.GPU_HUNG))

    def _lose(self, worker: Worker, why: str, blameless: bool = True) -> None:
        """A loss that is not `blameless` has been charged to the budget already."""
        ledger = self.ledger
        was_member, was_idle = ledger.rank_of(worker) is not None, self._is_idle(worker)
        if worker.state is State.RELEASED and ledger.failure is None:
            warning = f"{worker} did not finish the code after the loop; what it alone was to do there may be missing"
            ledger.log_about(worker, "ending cut short", warning)
        ledger.remove(worker)
        self._staffing.note_loss(worker)
        if self._pipeline is not None:
            self._pipeline.lose(worker)
        if was_member:
            ledger.revoke(why)
        if blameless and not worker.doomed and not was_idle:
            self._budget.set_back(why, worker.since if worker.state is State.STARTING else ledger.tried)

    def _is_idle(self, worker: Worker) -> bool:
        """Whether the job would get on as well without it."""
        if self.ledger.generation is not None:
            return self.ledger.rank_of(worker) is None
        return worker.state in (State.PENDING, State.READY) and not self.ledger.is_holder(worker)
