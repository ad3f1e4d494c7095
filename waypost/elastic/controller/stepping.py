"""The one decision for each step of a loop: it is committed once every member has voted, and else never."""

from collections import Counter
from functools import reduce
from math import fsum
from operator import or_

from waypost.elastic.controller.budget import Budget
from waypost.elastic.controller.saving import Saving
from waypost.elastic.controller.state import ControllerState, Generation, Worker
from waypost.elastic.controller.stragglers import Stragglers
from waypost.elastic.controller.worker_pool import WorkerPool
from waypost.elastic.protocol.messages import Beat, Commit, ReduceAgain, Vote


class Stepping:
    def __init__(self, ledger: ControllerState, staffing: WorkerPool, saving: Saving, budget: Budget) -> None:
        self._ledger, self._staffing, self._saving, self._budget = ledger, staffing, saving, budget
        self.stragglers = Stragglers(ledger)

    def vote(self, worker: Worker, vote: Vote) -> None:
        ledger, generation = self._ledger, self._ledger.generation
        if generation is None or (vote.generation, vote.step) != (generation.number, ledger.step):
            return
        if worker.number not in generation.ranks:
            return
        generation.votes[worker.number] = vote
        worker.moved, worker.reported = ledger.now, False
        if len(generation.votes) < len(generation.members):
            return
        votes = [generation.votes[member.number] for member in generation.members]
        if len({(vote.count is None, len(vote.used)) for vote in votes}) > 1:
            ledger.give_up(f"at step {ledger.step} only some ranks gave commit() a count, or their parameters differ")
            ledger.revoke("the ranks disagree")
        elif self._differ(votes):
            self._heal(generation, votes)
        elif any(vote.stale for vote in votes):
            ledger.send(generation.members, ReduceAgain(generation.number, ledger.step))
        else:
            self._commit(generation, votes)
        generation.votes = {}

    def follow(self, worker: Worker, beat: Beat) -> None:
        """In restart mode the program's own steps are all there is to go by."""
        ledger, generation = self._ledger, self._ledger.generation
        if beat.step is None or generation is None or ledger.rank_of(worker) != 0 or beat.step <= ledger.step:
            return
        seconds, count, generation.stepped = ledger.now - generation.stepped, beat.step - ledger.step, ledger.now
        if generation.steps:
            ledger.step_seconds = seconds / count
            ledger.useful_seconds += seconds * min(max(beat.step - ledger.furthest, 0) / count, 1)
        generation.steps += 1
        ledger.log("step", step=beat.step - 1, generation=generation.number, workers=len(generation.members))
        ledger.step = beat.step
        if ledger.step > ledger.furthest:
            ledger.furthest = ledger.step
            self._budget.progressed()

    def _differ(self, votes: list[Vote]) -> bool:
        return len({vote.digest for vote in votes}) > 1

    def _heal(self, generation: Generation, votes: list[Vote]) -> None:
        """The gradients of an odd replica are not to be trusted, so the step is done again."""
        ledger = self._ledger
        # A newcomer has no say, since it may have been put together from the odd one.
        witnesses = votes if generation.steps else [votes[rank] for rank in generation.sources]
        (usual, count), *others = Counter(vote.digest for vote in witnesses).most_common()
        tied = "; no replica has a majority, so the lowest rank's is kept" if others and others[0][1] == count else ""
        for rank, (worker, vote) in enumerate(zip(generation.members, votes, strict=True)):
            if vote.digest != usual:
                worker.holds = None
                self._saving.distrust(worker)
                warning = f"the replica of rank {rank}, {worker}, differs from the others', and is replaced{tied}"
                ledger.log_about(worker, "replica differs", warning)
        ledger.revoke("the replicas differ")
        self._budget.set_back("the replicas differ even after they are healed", generation.formed)

    def _commit(self, generation: Generation, votes: list[Vote]) -> None:
        ledger, step = self._ledger, self._ledger.step
        seconds, generation.stepped = ledger.now - generation.stepped, ledger.now
        self.stragglers.measure(generation)
        ledger.metrics = self._metrics_of(votes)
        size = len(generation.members)
        ledger.log("step", generation=generation.number, workers=size, seconds=seconds, metrics=ledger.metrics)
        ledger.step += 1
        for worker in generation.members:
            worker.holds = ledger.step
            if worker.repaid_after is None and worker.stock is None:
                # Its first step had the regrouping in it. All pay that twice, and it is only one of them.
                worker.repaid_after = 2 * size * seconds
        if generation.steps:
            ledger.step_seconds += 0.2 * (seconds - ledger.step_seconds) if ledger.step_seconds else seconds
        generation.steps += 1
        if ledger.step > ledger.furthest:
            ledger.furthest = ledger.step
            ledger.useful_seconds += seconds if generation.steps > 1 else min(seconds, ledger.step_seconds or seconds)
            self._budget.progressed()
        counts = [vote.count for vote in votes if vote.count is not None]
        used = reduce(or_, (int.from_bytes(vote.used) for vote in votes))
        every = ledger.policy.compare_every
        decision = Commit(
            generation.number,
            step,
            count=None if not counts else sum(counts) if all(type(n) is int for n in counts) else fsum(counts),
            used=used.to_bytes(len(votes[0].used)),
            metrics=ledger.metrics,
            save=self._saving.begin_periodic(generation.members[0]),
            regroup=self._staffing.wants_regroup(),
            compare=bool(every) and size > 1 and ledger.step % (every or 1) == 0,
            speeds=generation.speeds,
        )
        ledger.send(generation.members, self._completed(decision, generation, votes))
        if decision.regroup:
            ledger.dissolve()

    def _completed(self, decision: Commit, generation: Generation, votes: list[Vote]) -> Commit:
        return decision

    def _metrics_of(self, votes: list[Vote]) -> dict[str, float]:
        totals: dict[str, list[float]] = {}
        for vote in votes:
            for name, (weighted, weight) in vote.metrics.items():
                total = totals.setdefault(name, [0.0, 0.0])
                total[0] += weighted
                total[1] += weight
        return {name: weighted / weight for name, (weighted, weight) in totals.items() if weight}
