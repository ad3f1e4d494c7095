"""What to do with a pipeline while there is no generation. No worker has all of the state, so all is done in groups."""

from waypost.elastic.controller.budget import Budget
from waypost.elastic.controller.pipelines.history import History, Inventory
from waypost.elastic.controller.pipelines.layouts import keepers_of
from waypost.elastic.controller.pipelines.moves import Moves
from waypost.elastic.controller.pipelines.placing import Placing
from waypost.elastic.controller.rendezvous import Rendezvous
from waypost.elastic.controller.saving import MAX_TRIES, Saving
from waypost.elastic.controller.state import ControllerState, State, Worker
from waypost.elastic.controller.worker_pool import WorkerPool
from waypost.elastic.protocol.messages import FINISH, HAND_OVER, SECURE, TRAIN, Ready, Release, Restore, Revoke, Save
from waypost.elastic.protocol.plans import Plan
from waypost.errors import RecoveryError
from waypost.recovery import Repair, Rollback

_MAX_DAMAGED = 64


class PipelineRendezvous(Rendezvous):
    def __init__(
        self, ledger: ControllerState, staffing: WorkerPool, saving: Saving, budget: Budget, history: History
    ) -> None:
        super().__init__(ledger, staffing, saving, budget)
        self.history, self.placing = history, Placing(ledger, history)
        # Of those who are ready, and what is to be done about the layers that they lack.
        self._inventory = Inventory({})
        self._decision: Rollback | list[Repair] = []
        # Whether the root has been looked at since the last generation.
        self._has_looked, self._root_error = False, ""
        # A save that lands after the look has begun makes it out of date.
        self._landed_before_look = 0
        # Those who have been asked to check the data of the checkpoint that was found, unless one has not got through.
        self._verifiers: set[Worker] = set()
        # The step at which a layout was last saved before it trained, and how often that has been tried.
        self._precautions = 0, 0
        # Whether the layers have been found too large for the workers that there are.
        self._is_cramped = False
        # Of the newest generation.
        self._purpose = ""
        self._members: set[Worker] = set()
        self._is_interrupted = False
        self._joined: set[Worker] = set()
        self._released: list[Worker] = []
        # By worker's number, its rank in the last one that trained.
        self._trained: dict[int, int] = {}

    def take_stock(self, worker: Worker, ready: Ready) -> None:
        ledger, history, stock = self._ledger, self.history, ready.stock
        if stock is None or stock.blueprint != history.blueprint:
            worker.doomed = "it differs from the others in its layers, its optimizer or its job.steps()"
            ledger.give_up(f"{worker} differs from the others in its layers, its optimizer or its job.steps()")
            return
        if worker.has_failed and not (worker.stock and worker.stock.has_left):
            # It may have failed before it began the save that it was last asked for, and would never answer.
            self._saving.excuse()
            self._saving.distrust(worker)
            self._interrupt(worker)
        worker.stock, worker.holds = stock, ledger.step if stock.copies else None
        worker.done = ready.done and ready.holds == ledger.step
        if stock.has_left and not worker.done:
            worker.doomed = "it has left its loop at another step"
        if stock.damaged and stock.damaged not in history.damaged:
            history.damaged, self._has_looked = [*history.damaged[-_MAX_DAMAGED:], stock.damaged], False
            warning = f"passing over {stock.damaged}: {ready.fault or stock.root_error}"
            ledger.log("checkpoint damaged", warning, url=stock.damaged)
        elif (
            worker.state is State.RESTORING
            and (worker not in self._verifiers or stock.root_error)
            and not stock.damaged
        ):
            history.stored, self._has_looked, self._root_error = stock.stored, True, stock.root_error
            if stock.root_error and ledger.first_formed is None:
                ledger.end(error=stock.root_error)
            elif stock.root_error:
                ledger.log("root unreadable", f"recovering without the root: {stock.root_error}")
            else:
                ledger.durable = stock.stored.step if stock.stored else None
        if ready.fault:
            self._interrupt(worker)

    def lose(self, worker: Worker) -> None:
        if worker in self._members:
            self._saving.excuse()
        if worker in self._verifiers and worker.state is State.RESTORING:
            self._has_looked = False
        self._interrupt(worker)

    def _interrupt(self, worker: Worker) -> None:
        """It is gone or cut off. The others may wait for it even after their generation's end, as in an evaluation."""
        ledger = self._ledger
        if ledger.generation is None and worker in self._members and not self._is_interrupted:
            self._is_interrupted = True
            ledger.send(ledger.having(State.LEAVING, State.RELEASED), Revoke(ledger.generations))

    def joined(self, worker: Worker) -> None:
        ledger, generation = self._ledger, self._ledger.generation
        if self._purpose == TRAIN:
            super().joined(worker)
        self._joined.add(worker)
        if generation and generation.purpose == FINISH and len(self._joined) == len(generation.members):
            if self._saving.is_durable:
                ledger.generation = None
                self._release(generation.members)
            else:
                ledger.revoke("the last save failed")

    def advance(self) -> None:
        ledger, self._is_cramped = self._ledger, False
        if released := [worker for worker in self._released if worker.number in ledger.workers]:
            if all(worker.state is State.RETURNED for worker in released):
                self._end(released)
            return
        ready = [worker for worker in ledger.having(State.READY) if worker.stock]
        done = [worker for worker in ready if worker.done]
        left = [worker for worker in done if worker.stock and worker.stock.has_left]
        if done and self._some_go_on(done, [worker for worker in ready if worker.entered and not worker.has_failed]):
            return
        has_returned = any(worker.stock and worker.stock.has_returned for worker in left)
        if has_returned and self._saving.is_durable:
            self._release(sorted(left, key=lambda worker: self._trained.get(worker.number, len(self._trained))))
            return
        chosen = self._staffing.choose()
        if ledger.first_formed is None and not chosen:
            self._bide(is_settled=True)
            return
        if ledger.first_formed is None and self._staffing.is_worth_waiting(chosen, min(w.since for w in chosen)):
            return
        if not self._decide(ready):
            return
        chosen = self._staffing.choose()
        if isinstance(self._decision, Rollback) and self._decision.step != ledger.step:
            for worker in left:
                worker.doomed = "it has left its loop at a step that is lost"
            for worker in done:
                worker.done = False
            done, left, chosen = [], [], self._staffing.choose()
        if done:
            # A worker that has failed can help to save, but cannot run the code after the loop.
            sound = [worker for worker in ready if not worker.has_failed]
            if has_returned or (sound != ready and not self._saving.is_durable):
                has_formed = self._secure(ready, SECURE, is_final=True)
            else:
                has_formed = self._secure(sound, FINISH, is_final=True)
        else:
            has_formed = bool(chosen) and self._form_on(chosen, TRAIN)
        if not has_formed and not ledger.ended:
            self._hold_out(ready, len(chosen), is_done=bool(done))

    def _decide(self, ready: list[Worker]) -> bool:
        """False if that has to wait, or the job has ended."""
        ledger, history = self._ledger, self.history
        inventory = self._inventory = Inventory({worker: worker.stock.copies for worker in ready if worker.stock})
        lost = history.lost(inventory)
        self._note_holders(ready, needs_all=bool(lost))
        self._has_looked &= self._landed_before_look == self._saving.landed
        if lost and ledger.policy.saves and not self._has_looked:
            if ready:
                self._landed_before_look, self._verifiers = self._saving.landed, set()
                scout = min(
                    ready, key=lambda worker: (bool(worker.doomed), not ledger.is_holder(worker), -worker.heard)
                )
                ledger.move(scout, State.RESTORING)
                ledger.send([scout], Restore(history.damaged))
            else:
                self._bide(is_settled=True)
            return False
        try:
            self._decision = history.choose(inventory, history.stored.step if history.stored else None)
        except RecoveryError as error:
            ledger.give_up(f"{error}; {self._root_error}" if self._root_error else str(error))
            # The job may not go on from a snapshot that old, but it is worth more than what the root has.
            self._decision = Rollback(history.newest_snapshot(inventory))
            if not ledger.policy.saves or self._decision.step <= (ledger.durable or 0):
                ledger.end()
        return not ledger.ended and not self._verifies(ready)

    def _verifies(self, ready: list[Worker]) -> bool:
        """Whether the workers have been told to check a checkpoint, before a rollback to it overwrites their layers."""
        ledger, history, decision = self._ledger, self.history, self._decision
        if self._verifiers or not isinstance(decision, Rollback) or not ledger.holders():
            return False
        if history.stored is None or not history.is_from_root(decision.step, self._inventory):
            return False
        self._verifiers = {*ready}
        for part, worker in enumerate(ready):
            ledger.move(worker, State.RESTORING)
            ledger.send([worker], Restore(verify=history.stored.url, share=(part, len(ready))))
        return True

    def _note_holders(self, ready: list[Worker], needs_all: bool) -> None:
        """Those who leave count only for what no other has."""
        needed: set[Worker] = set()
        for layer in self.history.stateful:
            holders = self._inventory.holders(layer, self.history.versions[layer])
            needed.update([worker for worker in holders if not worker.doomed] or holders)
        for worker in ready:
            is_holder = worker in needed or (needs_all and worker.stock and worker.stock.copies)
            worker.holds = self._ledger.step if is_holder else None

    def _hold_out(self, ready: list[Worker], chosen: int, is_done: bool) -> None:
        """There are too few workers. Save, let those go who must, and wait."""
        ledger, stored = self._ledger, self.history.stored
        if chosen >= self._staffing.target and not is_done:
            ledger.give_up(f"the layers do not fit on {chosen} worker(s) of memory={self.history.blueprint.memory}")
            return
        holders = ledger.holders()
        is_in_root = stored is not None and self._decision == Rollback(stored.step)
        is_settled = not holders or self._saving.is_durable or is_in_root
        if not is_settled and not is_done and self._secure(ready, SECURE, is_final=bool(ledger.stopping)):
            return
        heirs = [worker for worker in ready if not worker.doomed and not ledger.stopping]
        if heirs and any(worker.doomed for worker in holders) and self._form_on(heirs, HAND_OVER):
            return
        if self._is_cramped and is_done:  # elsewhere, a job that is done gets no more workers
            self._staffing.staff(self._budget.count)
        if ledger.stopping and is_settled:
            self.history.announce(None, ledger.step)
        self._bide(is_settled)

    def _shortage(self, workers: int) -> str:
        if self._is_cramped and workers >= self._ledger.least:
            return f"{workers} worker(s) are there, with too little memory for the layers"
        return super()._shortage(workers)

    def _secure(self, ready: list[Worker], purpose: str, is_final: bool) -> bool:
        """On as many workers as before, if there are, so that no layer moves."""
        if not self._saving.is_durable and not self._saving.may_ask(is_final):
            return False
        before = {*self.placing.placed}
        able = [worker for worker in ready if self._ledger.is_holder(worker) or not worker.doomed]
        able.sort(key=lambda worker: (worker not in before, not self._ledger.is_holder(worker)))
        return bool(able) and self._form_on(able[: len(before)], purpose)

    def _form_on(self, workers: list[Worker], purpose: str) -> bool:
        ledger, history, placing, decision = self._ledger, self.history, self.placing, self._decision
        is_all = len(workers) >= self._staffing.target or bool(ledger.stopping)
        if not placing.place(workers, self._inventory, is_all, only_saves=purpose == SECURE):
            self._is_cramped = True
            return False
        assert placing.layout is not None
        is_first, layout = ledger.first_formed is None, placing.layout
        self._log_decision()
        moves = Moves(history, self._inventory, layout, placing.placed, decision, (ledger.step, ledger.generations + 1))
        if isinstance(decision, Rollback):
            self._saving.forget()
            # A later checkpoint is of steps that are about to be done again, and need not come out the same.
            ledger.durable = ledger.durable if (ledger.durable or 0) <= ledger.step else None
        members, self._members, self._is_interrupted = moves.members, {*moves.members}, False
        if len(members) > layout.size and purpose != SECURE:
            purpose = HAND_OVER
        save: Save | None = None
        if not self._saving.is_durable and (purpose in (SECURE, FINISH) or (purpose == TRAIN and self._saves_first())):
            save = self._saving.ask(members[0])
            history.warn_of_saving()
        if snapshot := purpose == TRAIN and ledger.policy.takes_snapshots:
            history.note_snapshot()
        addresses = [(w.hello.address, w.stock.port) for w in members if w.hello and w.stock]
        keepers = keepers_of(layout.replicas, [worker.node for worker in members])
        url = history.stored.url if history.stored else ""
        past = history.lineage, ledger.durable, ledger.metrics, history.loss
        plan = Plan(layout, addresses, moves.rounds, url, keepers, snapshot, *past)
        self._purpose, self._has_looked, self._joined, self._released = purpose, False, set(), []
        for worker in members:
            # A spare that joins at the last step is done, unlike the other spares that it once trained with.
            worker.done, worker.entered = False, 0
        self._form(members, purpose, plan=plan, save=save, compare=is_first and bool(ledger.policy.compare_every))
        assert ledger.generation is not None
        ledger.generation.stages = [[members[rank] for rank in ranks] for ranks in layout.replicas]
        if purpose == TRAIN:
            self.waiting_since, self._trained = None, ledger.generation.ranks
            placing.report()
        return True

    def _saves_first(self) -> bool:
        """Whether to save before training on the new layout, because one more loss could end the job."""
        ledger, placing = self._ledger, self.placing
        is_at_risk = bool(placing.exposed) or (len(placing.placed) == 1 and ledger.durable is None)
        if not is_at_risk or not ledger.step:
            return False
        # A root that is out of order must not keep the job from training.
        step, tries = self._precautions
        self._precautions = ledger.step, tries + 1 if step == ledger.step else 1
        return self._precautions[1] <= MAX_TRIES

    def _log_decision(self) -> None:
        ledger, decision = self._ledger, self._decision
        if isinstance(decision, Rollback) and not any(self.history.versions):
            ledger.log("restored", step=decision.step)
        elif decision:
            methods = ["exact"] if isinstance(decision, Rollback) else sorted({repair.method for repair in decision})
            lost = [layer for layer in self.history.lost(self._inventory) if layer != self.history.shared]
            ledger.log("layers lost", layers=lost, methods=methods)

    def _end(self, returned: list[Worker]) -> None:
        ledger = self._ledger
        if not returned[0].lacks_model:
            ledger.end(returned[:1] + [worker for worker in returned[1:] if not worker.lacks_model])
            return
        ledger.end(
            error=f"the training finished, but rank 0 was lost with what pipe.state_dict() gave it; {ledger.kept}"
        )

    def _release(self, workers: list[Worker]) -> None:
        ledger, self._released, self._is_interrupted = self._ledger, workers, False
        self.history.announce(None, ledger.step)
        for rank, worker in enumerate(workers):
            worker.done = True
            ledger.move(worker, State.RELEASED)
            ledger.send([worker], Release(rank, len(workers)))
