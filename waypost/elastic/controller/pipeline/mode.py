"""The controller's mode for a pipeline. No worker has the whole state, so even a save needs a generation."""

from typing import Any

from waypost.elastic.controller.mode import Components, Mode
from waypost.elastic.controller.pipeline.commit import PipelineCommitter
from waypost.elastic.controller.pipeline.history import CopyIndex
from waypost.elastic.controller.pipeline.layouts import backup_ranks_of
from waypost.elastic.controller.pipeline.stage_rewinder import StageRewinder
from waypost.elastic.controller.pipeline.status import pipeline_status
from waypost.elastic.controller.pipeline.transfers import TransferPlan
from waypost.elastic.controller.saving import MAX_TRIES
from waypost.elastic.controller.state import Worker, WorkerState
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.messages import FINISH, HAND_OVER, SAVE_ONLY, TRAIN
from waypost.elastic.protocol.plans import ModelDescription, Plan, StageLayout
from waypost.elastic.protocol.rollbacks import NotFinite, RootListing
from waypost.errors import RecoveryError
from waypost.recovery.guard import restarted
from waypost.recovery.policy import Repair, Rollback

_MAX_DAMAGED = 64
_DIFFERS = "differs from the others in its layers, its optimizer or its job.steps()"


class PipelineMode(Mode):
    def __init__(self, components: Components, description: ModelDescription) -> None:
        super().__init__(components)
        # The wait for enough workers counts from the first one that has described the model.
        self._rendezvous.waiting_since, self._rendezvous.has_reported_wait = self._state.now, False
        self._committer = committer = PipelineCommitter(components, description)
        self._history, self._planner, self._rollbacks = committer.history, committer.planner, committer.rollbacks
        self._rewinder = StageRewinder(components, self._history, self._rollbacks)
        self._copy_index = CopyIndex({})  # the layers that the ready workers have
        self._decision: Rollback | list[Repair] = []  # how to get the layers that they lack
        self._has_listed_root, self._root_error = False, ""  # since the last generation
        self._saves_before_listing = 0  # a save that succeeds after the listing began makes it out of date
        self._verifiers: set[Worker] = set()  # the workers that were asked to verify the listed checkpoint
        self._early_saves = 0, 0  # the step of the last save before training, and how often it has been tried
        self._lacks_memory = False  # whether the layers have proved too large for the present workers
        self._trained: dict[int, int] = {}  # by worker, its rank in the last generation that trained
        # The rest is about the newest generation, which may be over.
        self._purpose, self._is_interrupted = "", False
        self._members: set[Worker] = set()
        self._joined: set[Worker] = set()
        self._released: list[Worker] = []

    def on_ready(self, worker: Worker, ready: messages.Ready) -> None:
        state, history, inventory = self._state, self._history, ready.inventory
        if inventory is None or inventory.description != history.description:
            worker.evict_reason = f"it {_DIFFERS}"
            state.give_up(f"{worker} {_DIFFERS}")
            return
        if worker.has_failed and not (worker.inventory and worker.inventory.has_left):
            # It may have failed before it began the save that it was last asked for, and would never answer.
            self._saves.excuse_last_save(f"{worker} has failed")
            self._saves.distrust(worker)
            self._interrupt(worker)
        worker.inventory, worker.holds = inventory, state.step if inventory.copies else None
        worker.done = ready.done and ready.holds == state.step
        if inventory.has_left and not worker.done:
            worker.evict_reason = "it has left its loop at another step"
        # A worker that was verifying a checkpoint reports on the root only if it could not read it.
        is_listing = worker.state is WorkerState.RESTORING and (worker not in self._verifiers or inventory.root_error)
        if self._rewinder.take_answer(worker):
            self._has_listed_root = False
        elif inventory.damaged and inventory.damaged not in history.damaged:
            history.damaged, self._has_listed_root = [*history.damaged[-_MAX_DAMAGED:], inventory.damaged], False
            warning = f"passing over {inventory.damaged}: {ready.fault or inventory.root_error}"
            state.log("checkpoint damaged", warning, url=inventory.damaged)
        elif is_listing and not inventory.damaged:
            history.stored, self._has_listed_root, self._root_error = inventory.stored, True, inventory.root_error
            if inventory.root_error and state.first_formed is None:
                state.end(error=inventory.root_error)
            elif inventory.root_error:
                state.log("root unreadable", f"recovering without the root: {inventory.root_error}")
            else:
                state.durable = inventory.stored.step if inventory.stored else None
        if ready.fault:
            self._interrupt(worker)

    def on_message(self, worker: Worker, message: messages.FromWorker) -> None:
        if isinstance(message, messages.Vote):
            self._committer.on_vote(worker, message)
        elif isinstance(message, messages.Joined):
            self._on_joined(worker)
        elif isinstance(message, NotFinite | RootListing):
            self._rewinder.on_report(worker, message)

    def on_saved(self, worker: Worker, report: messages.Saved) -> None:
        if not self._rollbacks.is_on:
            super().on_saved(worker, report)
        elif not report.error and report.line != self._saves.line:
            pass  # the root has abandoned it
        elif self._saves.record(worker, report) and self._state.non_finite_step is not None:
            self._saves.is_in_doubt |= self._state.failure is None
            self._rewinder.abort(f"the save of step {report.step} holds NaN or infinity")

    def on_lost(self, worker: Worker) -> None:
        self._rewinder.take_answer(worker)
        if worker in self._members:
            self._saves.excuse_last_save(f"{worker} was lost")
        if worker in self._verifiers and worker.state is WorkerState.RESTORING:
            self._has_listed_root = False
        self._interrupt(worker)

    def _interrupt(self, worker: Worker) -> None:
        """Wake the members that may still wait for a lost `worker` after their generation, as in an evaluation."""
        state = self._state
        if state.generation is None and worker in self._members and not self._is_interrupted:
            self._is_interrupted = True
            state.send(state.workers_in(WorkerState.LEAVING, WorkerState.RELEASED), messages.Revoke(state.generations))

    def _on_joined(self, worker: Worker) -> None:
        state, generation = self._state, self._state.generation
        if self._purpose == TRAIN:
            worker.entered, worker.holds = state.generations, state.step
        self._joined.add(worker)
        if generation and generation.purpose == FINISH and len(self._joined) == len(generation.members):
            if self._saves.is_durable:
                state.generation = None
                self._release(generation.members)
            else:
                state.revoke("the last save failed")

    def advance(self) -> None:
        state, self._lacks_memory = self._state, False
        if released := [worker for worker in self._released if worker.number in state.workers]:
            if all(worker.state is WorkerState.RETURNED for worker in released):
                self._end(released)
            return
        ready = [worker for worker in state.workers_in(WorkerState.READY) if worker.inventory]
        if not self._is_plan_settled(ready):
            return
        done = [worker for worker in ready if worker.done]
        left = [worker for worker in done if worker.inventory and worker.inventory.has_left]
        entered = [worker for worker in ready if worker.entered and not worker.has_failed]
        if done and self._rendezvous.give_up_if_some_go_on(done, entered):
            return
        has_returned = any(worker.inventory and worker.inventory.has_returned for worker in left)
        if done and not self._rollbacks.is_due:
            self._rollbacks.check_ending()
        if has_returned and self._saves.is_durable and not self._rollbacks.is_due:
            self._release(sorted(left, key=lambda worker: self._trained.get(worker.number, len(self._trained))))
            return
        chosen = self._pool.choose()
        if state.first_formed is None and not chosen:
            self._rendezvous.wait(is_saved=True)
            return
        if self._pool.delays_first_generation(chosen) or not self._decide(ready):
            return
        chosen = self._pool.choose()
        if isinstance(self._decision, Rollback) and (self._decision.step != state.step or self._rollbacks.is_due):
            for worker in left:
                worker.evict_reason = "it has left its loop at a step that is lost"
            for worker in done:
                worker.done = False
            done, left, chosen = [], [], self._pool.choose()
        if done:
            # A worker that has failed can help to save, but cannot run the code after the loop.
            healthy = [worker for worker in ready if not worker.has_failed]
            if has_returned or (healthy != ready and not self._saves.is_durable):
                has_formed = self._form_to_save(ready, SAVE_ONLY, is_final=True)
            else:
                has_formed = self._form_to_save(healthy, FINISH, is_final=True)
        else:
            has_formed = bool(chosen) and self._form_on(self._without_suspect(chosen), TRAIN)
        if not has_formed and not state.ended:
            self._wait_for_workers(ready, len(chosen), is_done=bool(done))

    def _without_suspect(self, chosen: list[Worker]) -> list[Worker]:
        """Put a spare, if there is one, in the place of a worker whose layers another is to try."""
        state, suspect, taken = self._state, self._committer.suspect, {*chosen}
        spares = [w for w in state.available_workers() if w not in taken and w.inventory and not state.is_silent(w)]
        if suspect is None or not spares:
            return chosen
        spare = min(spares, key=lambda worker: (not state.is_holder(worker), worker.node == suspect.worker.node))
        return [spare if worker is suspect.worker else worker for worker in chosen]

    def _is_plan_settled(self, ready: list[Worker]) -> bool:
        """Plan and record the guard's rollback, if one is due. False while that is under way."""
        if self._rollbacks.is_on:
            self._rewinder.judge(ready, copy_index := self._history.index_of(ready, is_for_guard=True))
            if not self._rewinder.is_settled(ready, copy_index):
                self._note_holders(ready, needs_all=True)
                if not ready:
                    self._rendezvous.wait(is_saved=True)
                return False
        return not self._state.ended

    def _decide(self, ready: list[Worker]) -> bool:
        """Decide where the lost layers come from. False if that has to wait, or if the job has ended."""
        state, history = self._state, self._history
        plan = self._rollbacks.plan
        copy_index = self._copy_index = history.index_of(ready, is_for_guard=plan is not None)
        lost = bool(plan or history.lost(copy_index))
        self._note_holders(ready, needs_all=lost)
        self._has_listed_root &= self._saves_before_listing == self._saves.successes
        if plan and plan.to in history.snapshot_steps(copy_index):
            self._decision = Rollback(plan.to)
            return True
        if lost and state.policy.saves and not self._has_listed_root:
            if ready:
                self._saves_before_listing, self._verifiers = self._saves.successes, set()
                lister = min(ready, key=lambda w: (bool(w.evict_reason), not state.is_holder(w), -w.heard_at))
                state.set_state(lister, WorkerState.RESTORING)
                state.send([lister], messages.RestoreState(history.damaged))
            else:
                self._rendezvous.wait(is_saved=True)
            return False
        stored_step = history.stored.step if history.stored else None
        if plan:
            # What it chose may have been lost since. An older state does as well, as the same steps are left out.
            if not (steps := history.snapshot_steps(copy_index) + ([] if stored_step is None else [stored_step])):
                state.end(error=f"the training has diverged at step {state.step}, and step {plan.to} is lost")
                return False
            self._decision = Rollback(max(steps))
            return not self._start_verification(ready)
        try:
            self._decision = history.choose(copy_index, stored_step)
        except RecoveryError as error:
            state.give_up(f"{error}; {self._root_error}" if self._root_error else str(error))
            # The policy forbids training on from so old a snapshot, but it is worth saving if the root is older.
            copy_index = self._copy_index = history.index_of(ready, is_for_guard=True)
            self._decision = Rollback(max(history.snapshot_steps(copy_index), default=0))
            if not state.policy.saves or self._decision.step <= (state.durable or 0):
                state.end()
        return not state.ended and not self._start_verification(ready)

    def _start_verification(self, ready: list[Worker]) -> bool:
        """Have the workers verify a checkpoint before a rollback to it overwrites their layers. True if they must."""
        state, history, decision = self._state, self._history, self._decision
        if self._verifiers or not isinstance(decision, Rollback) or not state.holders():
            return False
        if history.stored is None or decision.step in history.snapshot_steps(self._copy_index):
            return False
        self._verifiers = {*ready}
        for part, worker in enumerate(ready):
            state.set_state(worker, WorkerState.RESTORING)
            state.send([worker], messages.RestoreState(verify=history.stored.url, share=(part, len(ready))))
        return True

    def _note_holders(self, ready: list[Worker], needs_all: bool) -> None:
        """Mark the workers whose layers are needed. One that must leave counts only for layers that no other has."""
        needed: set[Worker] = set()
        for layer in self._history.stateful:
            holders = self._copy_index.holders(layer, self._history.versions[layer])
            needed.update([worker for worker in holders if not worker.evict_reason] or holders)
        all_copies = self._history.index_of(ready, is_for_guard=True)
        for key in self._history.held_for_guard(all_copies) if needed else ():
            if all(worker.evict_reason for worker in all_copies.holders(*key)):
                needed.update(all_copies.holders(*key))
        for worker in ready:
            is_holder = worker in needed or (needs_all and worker.inventory and worker.inventory.copies)
            worker.holds = self._state.step if is_holder else None

    def _wait_for_workers(self, ready: list[Worker], chosen: int, is_done: bool) -> None:
        """With too few workers to train: save, take the layers off workers that must leave, and wait."""
        state, stored = self._state, self._history.stored
        if chosen >= self._pool.target and not is_done:
            state.give_up(f"the layers do not fit on {chosen} worker(s) of memory={self._history.description.memory}")
            return
        holders = state.holders()
        is_in_root = stored is not None and self._decision == Rollback(stored.step)
        is_saved = not holders or (self._saves.is_durable and not self._rollbacks.is_due) or is_in_root
        if not is_saved and not is_done and self._form_to_save(ready, SAVE_ONLY, is_final=bool(state.stopping)):
            return
        replacements = state.available_workers()
        if replacements and any(worker.evict_reason for worker in holders) and self._form_on(replacements, HAND_OVER):
            return
        if self._lacks_memory and is_done:  # otherwise a job that is done gets no more workers
            self._pool.resize(self._budget.count)
        if state.stopping and is_saved:
            self._history.announce(None, state.step)
        self._rendezvous.wait(is_saved, self._lacks_memory)

    def _form_to_save(self, ready: list[Worker], purpose: str, is_final: bool) -> bool:
        """Form a generation that saves, on as many workers as before if possible, so that no layer has to move."""
        if not self._saves.is_durable and not self._saves.may_ask(is_final):
            return False
        before = {*self._planner.placed}
        able = [worker for worker in ready if self._state.is_holder(worker) or not worker.evict_reason]
        able.sort(key=lambda worker: (worker not in before, not self._state.is_holder(worker)))
        return bool(able) and self._form_on(able[: len(before)], purpose)

    def _form_on(self, workers: list[Worker], purpose: str) -> bool:
        """Lay the stages out on `workers`, and form a generation. False if the layers do not fit on them."""
        state, history, planner, decision = self._state, self._history, self._planner, self._decision
        is_all = len(workers) >= self._pool.target or bool(state.stopping)
        if not planner.place(workers, self._copy_index, is_all, only_saves=purpose == SAVE_ONLY):
            self._lacks_memory = True
            return False
        assert planner.layout is not None
        is_first, layout, was_stopping = state.first_formed is None, planner.layout, bool(state.stopping)
        self._log_decision()
        if decision or (self._committer.suspect and planner.trained != layout):
            self._committer.forget_tries()
        if (suspect := self._committer.suspect) is not None and purpose == TRAIN:
            planner.keep_away(*suspect)
        version = state.step, state.generations + 1
        transfers = TransferPlan(history, self._copy_index, layout, planner.placed, decision, version)
        all_copies = history.index_of(state.workers_in(WorkerState.READY), is_for_guard=True)
        if purpose in (TRAIN, HAND_OVER):
            transfers.pass_on_snapshots(all_copies)
        if isinstance(decision, Rollback):
            self._saves.forget()
            # A later checkpoint is of steps that are about to be done again, and need not come out the same.
            state.durable = state.durable if (state.durable or 0) <= state.step else None
        members, self._members, self._is_interrupted = transfers.members, {*transfers.members}, False
        # The step that has been restored may be one from which the guard goes further back, or at which it gives up.
        is_barred = self._rollbacks.is_due or (purpose == TRAIN and state.stopping and not was_stopping)
        if is_barred or (len(members) > layout.size and purpose != SAVE_ONLY):
            purpose = HAND_OVER
        if self._changes_the_loss(layout, purpose):
            self._guard.history = restarted(self._guard.history)
        save, is_for_saving = None, purpose in (SAVE_ONLY, FINISH)
        if not self._saves.is_durable and (is_for_saving or (purpose == TRAIN and self._saves_first())):
            save = self._saves.ask(members[0])
            history.warn_of_saving()
        if purpose == TRAIN:
            history.note_lasting(all_copies)
        snapshot = purpose == TRAIN and history.orders_snapshot(len(layout.stages), is_due=True)
        addresses = [(w.hello.address, w.inventory.port) for w in members if w.hello and w.inventory]
        backup_ranks = backup_ranks_of(layout.replicas, [worker.node for worker in members])
        url = history.stored.url if history.stored else ""
        past = history.lineage, state.durable, state.metrics, history.loss, history.abandoned
        plan = Plan(layout, addresses, transfers.rounds, url, backup_ranks, snapshot, *past)
        self._purpose, self._has_listed_root, self._joined, self._released = purpose, False, set(), []
        for worker in members:
            # Reset `entered`, or a spare that joins at the last step would be compared with the other spares that it
            # once trained with, which are not done.
            worker.done, worker.entered = False, 0
        compare = is_first and bool(state.policy.compare_every)
        generation = self._rendezvous.form(
            members, purpose, plan=plan, save=save, compare=compare, **self._rollbacks.form_fields()
        )
        self._rewinder.on_formed()
        generation.stages = [[members[rank] for rank in ranks] for ranks in layout.replicas]
        if suspect is not None:
            self._guard.carry_over()
        if purpose == TRAIN:
            self._trained = generation.ranks
            planner.report()
        return True

    def _changes_the_loss(self, layout: StageLayout, purpose: str) -> bool:
        """Whether the loss is about to jump on purpose: layers are rebuilt, or CheckFree+ swaps other stages."""
        last = self._planner.trained
        swaps_others = purpose == TRAIN and layout.has_shadows and last is not None and last.cuts != layout.cuts
        return swaps_others or (bool(self._decision) and not isinstance(self._decision, Rollback))

    def _saves_first(self) -> bool:
        """Whether to save before training on the new layout, because one more loss could end the job."""
        state, planner = self._state, self._planner
        is_at_risk = bool(planner.exposed) or (len(planner.placed) == 1 and state.durable is None)
        if not is_at_risk or not state.step:
            return False
        # A root that is out of order must not keep the job from training.
        step, tries = self._early_saves
        self._early_saves = state.step, tries + 1 if step == state.step else 1
        return self._early_saves[1] <= MAX_TRIES

    def _log_decision(self) -> None:
        state, decision = self._state, self._decision
        if isinstance(decision, Rollback) and not any(self._history.versions):
            state.log("restored", step=decision.step)
        elif decision and self._rollbacks.plan is None:
            methods = ["exact"] if isinstance(decision, Rollback) else sorted({repair.method for repair in decision})
            lost = [layer for layer in self._history.lost(self._copy_index) if layer != self._history.shared]
            state.log("layers lost", layers=lost, methods=methods)

    def _end(self, returned: list[Worker]) -> None:
        state = self._state
        if returned[0].lacks_model:
            error = "the training finished, but rank 0 was lost with what pipe.state_dict() gave it"
            state.end(error=f"{error}; {state.saved_text}")
        else:
            state.end([worker for worker in returned if not worker.lacks_model])

    def _release(self, workers: list[Worker]) -> None:
        self._released, self._is_interrupted = workers, False
        self._history.announce(None, self._state.step)
        self._rendezvous.release(workers)

    def status(self) -> dict[str, Any]:
        return pipeline_status(self._state, self._history, self._planner)
