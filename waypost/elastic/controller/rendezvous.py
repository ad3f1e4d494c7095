"""What to do while there is no generation: form one, restore, wait, or finish."""

from typing import Any

from waypost.elastic.controller.budget import Budget
from waypost.elastic.controller.saving import Saving
from waypost.elastic.controller.state import ControllerState, Generation, State, Worker
from waypost.elastic.controller.worker_pool import WorkerPool
from waypost.elastic.protocol.messages import HAND_OVER, SECURE, TRAIN, Form, Release, Restore
from waypost.elastic.protocol.policy import RESTART

_REPORT_SECONDS = 30.0


class Rendezvous:
    def __init__(self, ledger: ControllerState, staffing: WorkerPool, saving: Saving, budget: Budget) -> None:
        self._ledger, self._staffing, self._saving, self._budget = ledger, staffing, saving, budget
        self.waiting_since: float | None = ledger.now
        self._reported = False
        # Whether making the snapshot durable has been tried since the job last trained.
        self._secured = False

    def advance(self) -> None:
        """Call it only once nobody is awaited."""
        ledger = self._ledger
        holders = ledger.holders()
        if ledger.failure is None and any(worker.done for worker in holders):
            self._finish(holders)
            return
        if ledger.failure is None and self._would_start_over(holders):
            self._budget.give_up_for(
                f"all workers that had the job's state were lost{f' at step {ledger.step}' * bool(ledger.step)}, and "
                "it would have to start again from step 0; pass checkpoint= so that it can resume"
            )
        chosen = self._staffing.choose()
        if not chosen:
            self._wait(holders)
            return
        self.waiting_since = None
        if returned := ledger.having(State.RETURNED):  # the function has no loop
            if not ledger.having(State.STARTING):
                ledger.end(returned)
            return
        if ledger.first_formed is None and self._staffing.is_worth_waiting(chosen, min(w.since for w in chosen)):
            return
        if ledger.policy.mode == RESTART:
            # A node's memory is read only if a member runs there, and parity may be spent on the node that was lost.
            nodes = {worker.node for worker in chosen}
            if not self._secure_snapshot([w for w in ledger.having(State.READY) if w.node not in nodes]):
                self._form(_by_node(chosen), TRAIN)
        elif any(map(ledger.is_holder, chosen)):
            self._form(sorted(chosen, key=lambda worker: (not ledger.is_holder(worker), worker.number)), TRAIN)
        elif holders:
            self._form([*holders, *chosen], HAND_OVER)
        elif fresh := [worker for worker in chosen if worker.joined is None]:
            ledger.tried, fresh[0].attempt = ledger.now, self._budget.count
            self._saving.forget()
            ledger.move(fresh[0], State.RESTORING)
            ledger.send(fresh[:1], Restore())
        else:
            # If the root is empty, the job begins again from a state that has never been trained.
            ledger.log("worker retired", worker=chosen[-1].number, why="a fresh one is needed to restore")
            ledger.remove(chosen[-1])

    def joined(self, worker: Worker) -> None:
        """Of the newest generation, which may be over."""
        worker.entered = self._ledger.generations

    def _would_start_over(self, holders: list[Worker]) -> bool:
        """Whether the job has lost all that it has trained, and has nowhere to resume from."""
        ledger = self._ledger
        if ledger.policy.has_root or ledger.stopping:
            return False
        if ledger.policy.mode != RESTART:
            return ledger.step > 0 and not holders
        # A program with a Checkpointer has a root of its own, and what it restores decides.
        has_survivor = any(worker.joined is not None for worker in ledger.workers.values())
        return ledger.first_formed is not None and not has_survivor and not ledger.has_restored

    def _form(self, members: list[Worker], purpose: str, **more: Any) -> None:
        ledger = self._ledger
        sources = [rank for rank, worker in enumerate(members) if ledger.is_holder(worker)]
        ledger.generations, ledger.tried = ledger.generations + 1, ledger.now
        ledger.generation = Generation(ledger.generations, purpose, members, ledger.now, ledger.now, sources)
        if purpose == TRAIN:
            self._reported = self._secured = False
            ledger.first_formed = ledger.now if ledger.first_formed is None else ledger.first_formed
        for worker in members:
            ledger.move(worker, State.MEMBER)
            worker.holds = worker.holds if ledger.is_holder(worker) else None
            worker.attempt = self._budget.count
            worker.joined = ledger.now if worker.joined is None else worker.joined
        nodes: dict[str, int] = {}
        numbers, places = [w.number for w in members], [nodes.setdefault(w.node, len(nodes)) for w in members]
        # A newcomer is put together from several replicas, so see at once that they agreed.
        compare = bool(ledger.policy.compare_every) and 1 < len(sources) < len(members)
        form = Form(ledger.generations, purpose, numbers, places, ledger.step, sources, **{"compare": compare, **more})
        ledger.send(members, form)
        ledger.log("formed", generation=ledger.generations, purpose=purpose, workers=numbers, world_size=len(members))

    def _secure_snapshot(self, idle: list[Worker]) -> bool:
        """Whether a generation was formed to save the snapshot of which these, who will not train, have a part."""
        if self._secured or all(worker.unsaved is None for worker in idle):
            return False
        self._secured = True
        self._form(_by_node([w for w in self._ledger.having(State.READY) if w.joined is not None]), SECURE)
        return True

    def _wait(self, holders: list[Worker]) -> None:
        ledger = self._ledger
        self.waiting_since = ledger.now if self.waiting_since is None else self.waiting_since
        ready = ledger.having(State.READY)
        if self._secure_snapshot(ready):
            return
        self._saving.secure(holders, is_final=bool(ledger.stopping))
        heirs = [worker for worker in ready if not worker.doomed and not ledger.stopping]
        if holders and heirs and all(worker.doomed for worker in holders):
            self._form([*holders, *heirs], HAND_OVER)
            return
        self._bide(is_settled=not holders or self._saving.is_durable)

    def _bide(self, is_settled: bool) -> None:
        """`is_settled`: there is nothing left to save."""
        ledger, policy = self._ledger, self._ledger.policy
        self.waiting_since = ledger.now if self.waiting_since is None else self.waiting_since
        heirs = [worker for worker in ledger.having(State.READY) if not worker.doomed and not ledger.stopping]
        waited = ledger.now - self.waiting_since
        kept = ledger.kept
        if ledger.stopping:
            is_late = min(waited, ledger.now - ledger.stopping_since) > max(policy.wait_timeout, policy.idle_timeout)
            if is_settled or is_late:
                ledger.end(error=f"stopped by {ledger.stopping} at step {ledger.step}; {kept}", stopped=True)
            return
        starting = bool(ledger.having(State.STARTING))
        short = self._shortage(len(heirs))
        if waited > policy.wait_timeout and not starting:
            advice = "Add nodes, or raise wait_timeout="
            if is_settled:
                ledger.end(error=f"after {waited:.0f} s only {short}; {kept}. {advice}")
            else:
                ledger.give_up(f"after {waited:.0f} s only {short}. {advice}")
        elif (
            is_settled
            and not self._reported
            and (ledger.first_formed is not None or (waited > _REPORT_SECONDS and not starting))
        ):
            self._reported = True
            warning = f"waiting at step {ledger.step}: {short}; {kept}"
            ledger.log("waiting", warning, workers=len(heirs), least=ledger.least, durable=ledger.durable)

    def _shortage(self, workers: int) -> str:
        return f"{workers} of at least {self._ledger.least} workers are there"

    def _finish(self, holders: list[Worker]) -> None:
        ledger = self._ledger
        done = [worker for worker in holders if worker.done]
        if self._some_go_on(done, holders) or ledger.having(State.RELEASED):
            return
        if returned := ledger.having(State.RETURNED):
            ledger.end(returned)
        elif not self._saving.is_durable:
            self._saving.secure(done, is_final=True)
        else:
            for rank, worker in enumerate(done):
                ledger.move(worker, State.RELEASED)
                ledger.send([worker], Release(rank, len(done)))

    def _some_go_on(self, done: list[Worker], workers: list[Worker]) -> bool:
        """If so, the job gives up. One that was still joining, or was no member, had no chance to leave the loop."""
        had_given_up = self._ledger.failure is not None
        if going := [worker for worker in workers if not worker.done and worker.entered == done[0].entered]:
            self._ledger.give_up(
                f"at step {self._ledger.step}, {done[0]} left the loop and {going[0]} did not; every worker must "
                "stop at the same step, so decide by what all share, such as step.metrics"
            )
        return bool(going) and not had_given_up


def _by_node(workers: list[Worker]) -> list[Worker]:
    """Programs written for torchrun expect a node's ranks to follow each other, in the order of their GPUs."""
    first: dict[str, int] = {}
    for worker in sorted(workers, key=lambda worker: worker.number):
        first.setdefault(worker.node, worker.number)
    return sorted(workers, key=lambda worker: (first[worker.node], worker.gpu, worker.number))
