"""What sharded replicas add to the commit of a step: comparing shard by shard, and when to take a snapshot."""

from msgspec.structs import replace

from waypost.elastic.controller.copies import LoopCommitter
from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.sharded.replicas import ReplicaSet, Snapshot
from waypost.elastic.controller.state import Generation, Worker
from waypost.elastic.protocol.messages import Commit, Vote


class ShardedCommitter(LoopCommitter):
    def __init__(self, components: Components, replicas: ReplicaSet) -> None:
        super().__init__(components)
        self._replicas = replicas

    def protect_lone(self, writer: Worker) -> int:
        """The term for a snapshot by a replica that is about to train alone. 0 if the job's step needs none."""
        state = self._state
        is_protected = state.step in (0, state.durable, self._replicas.snapshot.step)
        if is_protected or not state.policy.saves or state.policy.snapshot_every is None:
            return 0
        self._expect_snapshot(writer)
        return self._saves.term

    def _expect_snapshot(self, writer: Worker) -> None:
        nodes = {worker.node for worker in writer.partners}
        self._replicas.snapshot = Snapshot(self._state.step, nodes, has_parity=len(nodes) > 1)
        self._saves.appoint(writer)

    def _commit_step(self, generation: Generation, votes: list[Vote], is_skipped: bool = False) -> None:
        # The ranks of a replica wait for each other, so its first rank stands for it, at the pace of the slowest.
        size = self._replicas.size
        generation.stages = [generation.members[::size]]
        for first in range(0, len(votes), size):
            slowest = max(vote.compute_seconds for vote in votes[first : first + size])
            generation.votes[generation.members[first].number] = replace(votes[first], compute_seconds=slowest)
        super()._commit_step(generation, votes, is_skipped)

    def _completed(self, decision: Commit, generation: Generation, votes: list[Vote]) -> Commit:
        state, size, every = self._state, self._replicas.size, self._state.policy.snapshot_every
        writer, is_alone = generation.members[0], len(generation.members) == size
        # A lone replica has no other to be healed from, so without a snapshot each step would be at risk.
        snapshot = state.policy.saves and every is not None and (is_alone or state.step % every == 0)
        if snapshot := snapshot and not self.rollbacks.is_due:
            self._expect_snapshot(writer)
        speeds = {rank // size: speed for rank, speed in decision.speeds.items()}
        return replace(
            super()._completed(decision, generation, votes), speeds=speeds, snapshot=snapshot, term=self._saves.term
        )
