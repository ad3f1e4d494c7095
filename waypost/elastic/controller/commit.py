"""Where a training step is committed: once every member of the generation has voted for it, and otherwise never.

A checkpoint is committed in `checkpoint.save.committer`.
"""

from collections import defaultdict
from functools import reduce
from heapq import nlargest
from math import fsum
from operator import itemgetter, or_

from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.rollback_planner import RollbackPlanner
from waypost.elastic.controller.state import Generation, Worker
from waypost.elastic.controller.tries import try_of
from waypost.elastic.controller.watchdog import moving_average
from waypost.elastic.protocol.messages import Commit, ReduceAgain, Retry, Vote
from waypost.recovery import blame
from waypost.recovery.blame import Try


class StepCommitter:
    """Collects the votes on each step of a loop, and commits it. A pipeline's committer extends this one."""

    _may_idle = False  # whether a step can be done with no microbatch for some replicas

    def __init__(self, components: Components) -> None:
        self._state, self._pool, self._saves, self._budget, _, self._stragglers, self._guard = components
        self.rollbacks = RollbackPlanner(self._state, self._saves, self._guard)

    def on_vote(self, worker: Worker, vote: Vote) -> None:
        state, generation = self._state, self._state.generation
        if generation is None or (vote.generation, vote.step) != (generation.number, state.step):
            return
        if worker.number not in generation.ranks or vote.tries != generation.tries:
            return
        generation.votes[worker.number] = vote
        worker.progressed_at, worker.reported = state.now, False
        if len(generation.votes) < len(generation.members):
            return
        votes = [generation.votes[member.number] for member in generation.members]
        if len({(vote.count is None, len(vote.used)) for vote in votes}) > 1:
            state.give_up(f"at step {state.step} only some ranks gave commit() a count, or their parameters differ")
            state.revoke("the ranks disagree")
        elif self._differ(votes):
            self._discard_differing(generation, votes)
            if not state.ended:
                state.revoke("the replicas differ")
                self._budget.record_setback("the replicas differ even after they are healed", generation.formed)
        elif any(vote.stale for vote in votes):
            state.send(generation.members, ReduceAgain(generation.number, state.step))
        else:
            self._decide(generation, votes)
        generation.votes = {}

    def _decide(self, generation: Generation, votes: list[Vote]) -> None:
        """Commit the step, skip it or have it done again, as the guard says."""
        state = self._state
        one = None if self._guard.options is None else self._try_of(generation, votes)
        action = blame.COMMIT if one is None else self._guard.review(one, self._may_idle)
        if action in (blame.COMMIT, blame.SKIP):
            generation.shifts = [0]
            self._commit_step(generation, votes, is_skipped=action == blame.SKIP)
        elif one is not None and action in (blame.RETRY, blame.RETRY_AS_USUAL):
            shift = self._next_shift(generation, one) if action == blame.RETRY else 0
            generation.shifts.append(shift)
            # A replica whose weights have gone bad needs a heal, and not another worker.
            compare = bool(state.policy.compare_every) and generation.tries == 1 and shift != 0
            self._order_retry(generation, Retry(generation.number, state.step, generation.tries, shift, compare))
        elif action == blame.RETRY_WITHOUT:
            generation.shifts.append(0)
            idle = sorted({generation.ranks[workers[0]] // state.policy.replica_size for workers in self._guard.idle})
            self._order_retry(generation, Retry(generation.number, state.step, generation.tries, 0, idle=idle))

    def _order_retry(self, generation: Generation, retry: Retry) -> None:
        self._state.send(generation.members, retry)

    def _try_of(self, generation: Generation, votes: list[Vote]) -> Try | None:
        return try_of(generation, votes, self._state.policy.replica_size)

    def _next_shift(self, generation: Generation, one: Try) -> int:
        shards = self._state.policy.replica_size
        suspected = {generation.ranks[result.workers[0]] // shards for result in blame.worst(one)}
        nodes = [worker.node for worker in generation.members[::shards]]
        idle = {*range(len(nodes))} - {generation.ranks[result.workers[0]] // shards for result in one.results}
        return blame.next_shift(nodes, suspected, generation.shifts, idle)

    def _differ(self, votes: list[Vote]) -> bool:
        shards = self._state.policy.replica_size
        return len({(rank % shards, vote.digest) for rank, vote in enumerate(votes)}) > shards

    def _discard_differing(self, generation: Generation, votes: list[Vote]) -> None:
        """Mark the replicas that differ from the majority to be healed. Their gradients are not to be trusted."""
        state, shards = self._state, self._state.policy.replica_size
        # A worker that has just been healed is not counted, since it may have been healed from the one that differs.
        digests = [defaultdict[str, float](float) for _ in range(shards)]
        for rank in range(len(votes)) if generation.steps else generation.sources:
            digests[rank % shards][votes[rank].digest] += 1
        suspects = self._guard.suspects(self._try_of(generation, votes))
        # In a tie, the replica that has made the step bad is the one to lose.
        for rank in (generation.ranks[number] for number in suspects):
            if votes[rank].digest in digests[rank % shards]:
                digests[rank % shards][votes[rank].digest] -= 1 / (len(votes) + 1)
        commonest = [nlargest(2, counts.items(), key=itemgetter(1)) for counts in digests]
        at_fault = []
        for rank, (worker, vote) in enumerate(zip(generation.members, votes, strict=True)):
            (usual, count), *others = commonest[rank % shards]
            if vote.digest != usual:
                worker.holds = None
                self._saves.distrust(worker.partners[0])
                is_tied = others and others[0][1] == count
                tied = "; no replica has a majority, so the lowest rank's is kept" if is_tied else ""
                warning = f"the replica of rank {rank}, {worker}, differs from the others', and is replaced{tied}"
                state.log_about(worker, "replica differs", warning)
                at_fault += [worker] * (worker.number in suspects)
        self._guard.blame(at_fault, "weights")

    def _commit_step(self, generation: Generation, votes: list[Vote], is_skipped: bool = False) -> None:
        """Count the step, decide what follows it (a save, a regroup, a comparison), and send `Commit` to all."""
        state, step = self._state, self._state.step
        seconds, generation.stepped = state.now - generation.stepped, state.now
        self._stragglers.measure(generation)
        size = len(generation.members)
        if not is_skipped:
            state.metrics = self._metrics_of(votes)
            state.log("step", generation=generation.number, workers=size, seconds=seconds, metrics=state.metrics)
        state.step, state.stepped_at = state.step + 1, state.now
        self.rollbacks.arrive()
        for worker in generation.members:
            worker.holds = state.step
            if worker.break_even_seconds is None and worker.inventory is None:
                # Joining and leaving each stall all workers for about as long as this first step took.
                worker.break_even_seconds = 2 * size * seconds
        if generation.steps:
            state.step_seconds = moving_average(state.step_seconds, seconds)
        generation.steps += 1
        if state.step > state.furthest:
            state.furthest = state.step
            state.useful_seconds += seconds if generation.steps > 1 else min(seconds, state.step_seconds or seconds)
            self._budget.progressed()
        counts = [vote.count for vote in votes if vote.count is not None]
        total = sum(counts) if all(type(count) is int for count in counts) else fsum(counts)
        used = reduce(or_, (int.from_bytes(vote.used) for vote in votes))
        every = state.policy.compare_every
        decision = Commit(
            generation.number,
            step,
            count=total if counts else None,
            used=used.to_bytes(len(votes[0].used)),
            metrics=state.metrics,
            save=None if self.rollbacks.is_due else self._saves.begin_periodic(generation.members[0], step),
            regroup=self.rollbacks.is_due or self._pool.wants_regroup(),
            compare=bool(every) and size > state.policy.replica_size and state.step % (every or 1) == 0,
            speeds=generation.speeds,
            data_reports=[*dict.fromkeys(vote.data_report for vote in votes if vote.data_report)],
            skipped=is_skipped,
            **self.rollbacks.commit_fields(),
        )
        state.send(generation.members, self._completed(decision, generation, votes))
        if decision.regroup:
            state.end_generation()

    def _completed(self, decision: Commit, generation: Generation, votes: list[Vote]) -> Commit:
        """The `Commit` to send, with whatever a subclass adds to it."""
        return decision

    def _metrics_of(self, votes: list[Vote]) -> dict[str, float]:
        totals: dict[str, list[float]] = {}
        for vote in votes:
            for name, (weighted, weight) in vote.metrics.items():
                total = totals.setdefault(name, [0.0, 0.0])
                total[0] += weighted
                total[1] += weight
        return {name: weighted / weight for name, (weighted, weight) in totals.items() if weight}
