"""Where a training step is committed: once every member of the generation has voted for it, and otherwise never.

A checkpoint is committed in `checkpoint.save.committer`.
"""

from collections import Counter
from functools import reduce
from math import fsum
from operator import or_

from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.state import Generation, Worker
from waypost.elastic.controller.watchdog import moving_average
from waypost.elastic.protocol.messages import Commit, ReduceAgain, Vote


class StepCommitter:
    """Collects the votes on each step of a loop, and commits it. A pipeline's committer extends this one."""

    def __init__(self, components: Components) -> None:
        self._state, self._pool, self._saves, self._budget, _, self._stragglers = components

    def on_vote(self, worker: Worker, vote: Vote) -> None:
        state, generation = self._state, self._state.generation
        if generation is None or (vote.generation, vote.step) != (generation.number, state.step):
            return
        if worker.number not in generation.ranks:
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
            self._commit_step(generation, votes)
        generation.votes = {}

    def _differ(self, votes: list[Vote]) -> bool:
        shards = self._state.policy.replica_size
        return len({(rank % shards, vote.digest) for rank, vote in enumerate(votes)}) > shards

    def _discard_differing(self, generation: Generation, votes: list[Vote]) -> None:
        """Mark the replicas that differ from the majority to be healed. Their gradients are not to be trusted."""
        state, shards = self._state, self._state.policy.replica_size
        # A worker that has just been healed is not counted, since it may have been healed from the one that differs.
        digests = [Counter[str]() for _ in range(shards)]
        for rank in range(len(votes)) if generation.steps else generation.sources:
            digests[rank % shards][votes[rank].digest] += 1
        commonest = [counts.most_common(2) for counts in digests]
        for rank, (worker, vote) in enumerate(zip(generation.members, votes, strict=True)):
            (usual, count), *others = commonest[rank % shards]
            if vote.digest != usual:
                worker.holds = None
                self._saves.distrust(worker.partners[0])
                is_tied = others and others[0][1] == count
                tied = "; no replica has a majority, so the lowest rank's is kept" if is_tied else ""
                warning = f"the replica of rank {rank}, {worker}, differs from the others', and is replaced{tied}"
                state.log_about(worker, "replica differs", warning)

    def _commit_step(self, generation: Generation, votes: list[Vote]) -> None:
        """Count the step, decide what follows it (a save, a regroup, a comparison), and send `Commit` to all."""
        state, step = self._state, self._state.step
        seconds, generation.stepped = state.now - generation.stepped, state.now
        self._stragglers.measure(generation)
        state.metrics = self._metrics_of(votes)
        size = len(generation.members)
        state.log("step", generation=generation.number, workers=size, seconds=seconds, metrics=state.metrics)
        state.step, state.stepped_at = state.step + 1, state.now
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
            save=self._saves.begin_periodic(generation.members[0]),
            regroup=self._pool.wants_regroup(),
            compare=bool(every) and size > state.policy.replica_size and state.step % (every or 1) == 0,
            speeds=generation.speeds,
            data_reports=[*dict.fromkeys(vote.data_report for vote in votes if vote.data_report)],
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
