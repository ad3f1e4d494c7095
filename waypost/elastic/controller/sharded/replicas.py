"""Assembling workers into replicas, disbanding those, and what the replicas hold."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from waypost.elastic.controller.saving import SaveTracker
from waypost.elastic.controller.sharded import placement
from waypost.elastic.controller.state import ControllerState, Replica, Worker, WorkerState
from waypost.elastic.protocol.messages import TRAIN, Assemble, Disband, MemberPosition


class Snapshot(NamedTuple):
    step: int
    nodes: set[str]  # whose memory it is in
    has_parity: bool = False  # on other nodes, which makes up for the loss of any one of them

    def is_whole_without(self, absent: set[str]) -> bool:
        return len(self.nodes & absent) <= self.has_parity


class ReplicaSet:
    def __init__(self, state: ControllerState, saves: SaveTracker) -> None:
        self._state, self._saves, self.size = state, saves, state.policy.replica_size
        self._assembled = 0
        self.snapshot = Snapshot(0, set())  # the last that was ordered or restored, which may never have been taken

    def loose(self) -> list[Worker]:
        return [worker for worker in self._state.workers_in(WorkerState.READY) if worker.replica is None]

    def ready(self) -> list[Replica]:
        """The replicas whose workers all wait for orders in their loop."""
        return [replica for replica in self._state.replicas.values() if replica.is_in(WorkerState.READY)]

    def held(self, replica: Replica) -> int:
        """How many of its shards are those of the present step."""
        return sum(map(self._state.is_holder, replica.workers))

    def has_state(self, replica: Replica) -> bool:
        return replica.purpose == TRAIN and self.held(replica) == self.size

    def missing(self, workers: Iterable[Worker]) -> set[int]:
        """The shards that none of `workers` holds."""
        return {*range(self.size)} - {worker.shard for worker in workers if self._state.is_holder(worker)}

    def memory_nodes(self) -> list[str]:
        """The nodes whose memory may have a later step than the root, the surest first."""
        state, (step, nodes, _) = self._state, self.snapshot
        newest = max((worker.unsaved or 0 for worker in state.workers.values()), default=0)
        found = [w.node for w in state.workers.values() if w.unsaved == newest > (state.durable or 0)]
        if step >= newest and step > (state.durable or 0):
            found += sorted(nodes)
        return [*dict.fromkeys(found)]

    def can_read(self, memory: set[str], nodes: set[str]) -> bool:
        """Whether workers on `nodes` can read the snapshot that is on the `memory` nodes."""
        return memory <= nodes or (memory == self.snapshot.nodes and self.snapshot.is_whole_without(memory - nodes))

    def assemble(self, group: list[Worker], attempt: int, purpose: str = TRAIN) -> None:
        """Make a replica of loose workers. `attempt` is the number of failures so far."""
        state, self._assembled = self._state, self._assembled + 1
        workers = placement.by_shard(group, state.is_holder) if purpose == TRAIN else group
        replica = state.replicas[self._assembled] = Replica(self._assembled, workers, purpose, state.now)
        nodes, placed = placement.by_node(workers), Counter[str]()
        indices = {node: index for index, node in enumerate(nodes)}
        for rank, worker in enumerate(workers):
            if purpose == TRAIN:
                worker.copies = worker.copies if worker.shard == rank else set()
                worker.holds, worker.shard = worker.holds if worker.shard == rank else None, rank
            worker.replica, worker.attempt, node = replica, attempt, worker.node
            state.set_state(worker, WorkerState.ASSEMBLING)
            position = MemberPosition(rank, len(workers), 0, placed[node], len(nodes[node]), indices[node], len(nodes))
            placed[node] += 1
            state.send([worker], Assemble(replica.number, position, purpose=purpose))
        numbers = [worker.number for worker in workers]
        state.log("replica formed", replica=replica.number, purpose=purpose, workers=numbers, nodes=len(nodes))

    def dismiss(self, worker: Worker, replica: Replica) -> None:
        """Take out a worker that has done its part, and that the others need no more."""
        replica.workers, worker.replica = [other for other in replica.workers if other is not worker], None
        if not replica.workers:
            del self._state.replicas[replica.number]
            self._state.send([], Disband(replica.number))  # for the driver, which closes the replica's store

    def disband(self, replica: Replica, why: str) -> None:
        """End a replica, and the generation that it is in."""
        state = self._state
        del state.replicas[replica.number]
        # What a released worker has returned can still be the job's value.
        remaining = [w for w in replica.workers if w.number in state.workers]
        leaving = [w for w in remaining if not (w.done and w.state is WorkerState.RETURNED)]
        state.log("replica broken", replica=replica.number, workers=[w.number for w in remaining], why=why)
        state.send(leaving, Disband(replica.number))
        if any(state.rank_of(worker) is not None for worker in replica.workers):
            state.revoke(why)
        self._saves.give_up_on(replica.workers[0])
        for worker in remaining:
            worker.replica = None
        for worker in leaving:
            worker.done, worker.entered = False, 0
            state.set_state(worker, WorkerState.DISBANDING)


def workers_of(replicas: Iterable[Replica]) -> list[Worker]:
    return [worker for replica in replicas for worker in replica.workers]
