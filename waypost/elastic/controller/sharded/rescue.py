"""Getting the job's state into a replica when none has it all: from the survivors' shards, memory or the root."""

from waypost.elastic.controller.membership import SETTLE_SECONDS
from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.sharded import placement
from waypost.elastic.controller.sharded.replicas import ReplicaSet
from waypost.elastic.controller.state import Replica, Worker, WorkerState
from waypost.elastic.protocol.messages import SAVE_ONLY, TRAIN

# How many replicas a job that is ending assembles for its last save. Each calls a function that may fail again.
MAX_LAST_TRIES = 5
# How long to wait for Ray to put a worker on a node whose memory has steps that the root lacks.
_PLACING_SECONDS = 5.0


class Rescue:
    def __init__(self, components: Components, replicas: ReplicaSet) -> None:
        self._state, self._budget, self._replicas = components.state, components.budget, replicas
        self._lost_at: float | None = None  # since when some shard has had no holder
        self._last_tries = 0
        self._has_tried_saving = False  # whether saving the snapshot has been tried since the last restore

    @property
    def is_lost(self) -> bool:
        """Whether the state must be restored."""
        return self._lost_at is not None

    @property
    def is_hopeless(self) -> bool:
        return self._last_tries >= MAX_LAST_TRIES

    @property
    def is_under_way(self) -> bool:
        """Whether workers are on their way out of a replica, or into one, and may bring what the job lacks."""
        return bool(self._state.workers_in(WorkerState.DISBANDING, WorkerState.ASSEMBLING))

    def on_restored(self) -> None:
        self._lost_at, self._has_tried_saving = None, False

    def gather(self, can_train: bool) -> bool:
        """Put the workers that the job needs into a replica. False while the loose ones must be kept for that."""
        state, replicas = self._state, self._replicas
        # No replica gets through the function's set-up any more, but saving a snapshot needs none.
        if self.is_hopeless and not self.is_under_way and self._save_snapshot():
            return False
        # A survivor may have been cut off halfway through an update, so it counts only once it has come out.
        holders = [worker for worker in state.holders() if worker.state is not WorkerState.DISBANDING]
        if not (missing := replicas.missing(holders)):
            return self._gather_holders(holders)
        if state.workers_in(WorkerState.DISBANDING):
            return False
        if not self.is_lost:
            self._on_lost(min(missing))
        if any(replica.purpose == SAVE_ONLY for replica in state.replicas.values()):
            return False
        return (can_train or not self._save_snapshot()) and self._gather_for_restore()

    def restorer(self) -> Replica | None:
        """The replica that is to restore, which may still be in its set-up. None if no replica suits."""
        reachable, memory = {*self._reachable_memory()}, {*self._replicas.memory_nodes()}

        def suits(replica: Replica) -> bool:
            nodes = {worker.node for worker in replica.workers}
            return reachable <= nodes or self._replicas.can_read(memory, nodes)

        suitable = [r for r in self._state.replicas.values() if r.purpose == TRAIN and not r.has_joined and suits(r)]
        best = min(suitable, key=lambda r: (r.is_leaving, not r.is_in(WorkerState.READY), r.number), default=None)
        return None if self._awaits_memory() else best

    def _on_lost(self, shard: int) -> None:
        state = self._state
        self._lost_at = state.now
        if state.step:
            self._budget.give_up_unless_resumable(f"shard {shard} of the job's state")
        for worker in state.workers.values():
            worker.holds = None

    def _gather_holders(self, holders: list[Worker]) -> bool:
        if not (lacking := self._replicas.missing(worker for worker in holders if worker.replica)):
            return True
        nodes = placement.by_node(worker for worker in holders if worker.replica is None)
        loose = [worker for workers in sorted(nodes.values(), key=len, reverse=True) for worker in workers]
        core: dict[int, Worker] = {}
        for worker in sorted(loose, key=lambda worker: bool(worker.evict_reason)):
            if worker.shard in lacking or not worker.evict_reason:
                core.setdefault(worker.shard, worker)
        return self._bring_together([*core.values()])

    def _gather_for_restore(self) -> bool:
        state, nodes = self._state, self._reachable_memory()
        if self._awaits_memory():
            return False
        if self.restorer() is not None or (state.stopping and not nodes):
            return True
        if not nodes and not any(replica.has_joined for replica in state.replicas.values()):
            return True  # the first replica to be assembled will do
        started = WorkerState.READY, WorkerState.ASSEMBLING
        core = [
            min((w for w in state.by_node[node] if w.state in started), key=_unfitness_to_restore) for node in nodes
        ]
        if sum(worker.state in started for worker in state.workers.values()) < self._replicas.size:
            return True
        taken = {worker.replica.number: worker.replica for worker in core if worker.replica}
        for replica in taken.values() if not self.is_hopeless else ():
            self._replicas.disband(replica, "its workers are needed to restore")
        return not taken and self._bring_together(core)

    def _bring_together(self, core: list[Worker]) -> bool:
        """Assemble these loose workers. If too few others are loose, free more. True once they are assembled."""
        state, replicas = self._state, self._replicas
        if self.is_hopeless:
            return False
        group = placement.filled(core, replicas.loose(), replicas.size)
        if len(group) == replicas.size:
            self._last_tries += bool(state.stopping)
            replicas.assemble(group, self._budget.count)
            return True
        if (idle := replicas.ready()) and not state.workers_in(WorkerState.DISBANDING):
            replicas.disband(max(idle, key=replicas.held), "its workers are needed in another")
        return False

    def _reachable_memory(self) -> list[str]:
        """The nodes that the restoring replica must be on, since a node's memory is read only by its own workers."""
        started, by_node = (WorkerState.READY, WorkerState.ASSEMBLING), self._state.by_node
        nodes = self._replicas.memory_nodes()
        return [node for node in nodes if any(w.state in started for w in by_node.get(node, ()))][: self._replicas.size]

    def _awaits_memory(self) -> bool:
        """Whether the snapshot cannot be read now, but a worker may soon be ready on a node that has more of it."""
        state, reachable, memory = self._state, {*self._reachable_memory()}, {*self._replicas.memory_nodes()}
        if self._lost_at is None or self._replicas.can_read(memory, reachable):
            return False
        starting, pending = state.workers_in(WorkerState.STARTING), state.workers_in(WorkerState.PENDING)
        # Where a worker is put is known only once it has connected.
        if (memory - reachable) & {worker.node for worker in starting} or any(w.is_placed for w in pending):
            return state.now - self._lost_at < SETTLE_SECONDS
        return state.now - self._lost_at < _PLACING_SECONDS

    def _save_snapshot(self) -> bool:
        """Have the loose survivors save the snapshot that the root lacks. True if they were told to."""
        state = self._state
        keepers = [worker for worker in self._replicas.loose() if (worker.unsaved or 0) > (state.durable or 0)]
        if self._has_tried_saving or not keepers:
            return False
        self._has_tried_saving = True
        self._replicas.assemble(keepers, self._budget.count, SAVE_ONLY)
        return True


def _unfitness_to_restore(worker: Worker) -> tuple[bool, bool, bool]:
    return worker.replica is not None, bool(worker.evict_reason), worker.unsaved is None
