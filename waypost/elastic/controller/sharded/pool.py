"""Who is in a job with sharded replicas. Workers are launched one by one, but train and leave as whole replicas."""

from waypost.elastic.controller.membership import SETTLE_SECONDS, WorkerPool
from waypost.elastic.controller.sharded import placement
from waypost.elastic.controller.sharded.replicas import ReplicaSet, workers_of
from waypost.elastic.controller.state import ControllerState, Replica, Worker, WorkerState
from waypost.elastic.protocol.messages import TRAIN

# How long loose workers wait for one that would make a better replica: a survivor, or one more on their node.
LINGER_SECONDS = 2.0
_FREE_FAILED_SET_UPS, _MAX_BACKOFF_SECONDS = 3, 60.0
# The states in which a worker may be retired, with the least useful first.
_IDLE = WorkerState.PENDING, WorkerState.STARTING, WorkerState.ASSEMBLING, WorkerState.READY


class ReplicaPool(WorkerPool):
    def __init__(self, state: ControllerState, replicas: ReplicaSet) -> None:
        super().__init__(state)
        self.replicas = replicas
        self._failed_set_ups, self._assemble_from = 0, 0.0

    def usable(self) -> list[Worker]:
        """The workers that have started and could stay, whether or not they are in a replica yet."""
        there = self._state.workers_in(WorkerState.READY, WorkerState.ASSEMBLING, WorkerState.DISBANDING)
        return [worker for worker in there if not worker.evict_reason]

    def choose(self) -> list[Worker]:
        """The workers of the best replicas to train with now, replica after replica."""
        state, size = self._state, self.replicas.size
        able = [replica for replica in state.replicas.values() if all(map(self._is_able, replica.workers))]

        def merit(replica: Replica) -> tuple[int, ...]:
            first = replica.workers[0]
            is_spare = first.state is WorkerState.READY
            # The first replica is the one that saves.
            seniority = not replica.has_joined, replica.index > 0, _eldest(replica)
            return first.slow, is_spare, -self.replicas.held(replica), *seniority

        most = state.most + state.witnesses
        count = 0 if state.stopping else state.policy.size_for(len(able) * size, state.least_for_now, most)
        return workers_of(sorted(able, key=merit))[:count]

    def assemble_loose(self, attempt: int) -> None:
        """Make replicas of the loose workers, so that spares too have run the program's set-up."""
        state, size = self._state, self.replicas.size
        loose = [worker for worker in self.replicas.loose() if self._is_able(worker)]
        if len(loose) < size or state.stopping:
            return
        # A job that does not train counts each replica that breaks as a setback, and so gives up in the end.
        if state.generation is not None and state.now < self._assemble_from:
            return
        if any(state.now - worker.since < LINGER_SECONDS for worker in state.workers_in(WorkerState.DISBANDING)):
            return
        waited, is_first = state.now - min(worker.since for worker in loose), state.first_formed is None
        if is_first and self._starting():
            patience = SETTLE_SECONDS
        elif (is_first or state.generation) and state.workers_in(WorkerState.PENDING, WorkerState.STARTING):
            patience = LINGER_SECONDS
        else:
            patience = 0.0
        for group in placement.groups_of(loose, size, across_nodes=waited >= patience):
            self.replicas.assemble(group, attempt)

    def note_set_up(self, has_succeeded: bool) -> None:
        """Back off from assembling while one replica after another breaks before it is ready."""
        self._failed_set_ups = 0 if has_succeeded else self._failed_set_ups + 1
        excess = min(self._failed_set_ups - _FREE_FAILED_SET_UPS, 16)
        self._assemble_from = self._state.now + min(2.0 ** (excess - 1), _MAX_BACKOFF_SECONDS) if excess > 0 else 0.0

    def resize(self, attempt: int) -> None:
        state, needed = self._state, self._needed()
        idle = [w for w in state.workers_in(*_IDLE) if w not in needed and all(p.state in _IDLE for p in w.partners)]
        slow = {partner for worker in idle if worker.slow and state.generation for partner in worker.partners}
        for worker in idle:
            if worker.evict_reason or worker in slow:
                self._retire(worker, worker.evict_reason or "it is slow")
        # A replica that must leave with unsaved steps needs a whole one to hand them to.
        bound = set() if self._is_saved else {*workers_of(r for r in state.replicas.values() if r.is_leaving)} & needed
        kept = {worker for worker in state.workers.values() if not worker.evict_reason and worker not in bound}
        lacking = self.target + state.policy.spares - len(kept)
        if lacking < 0 and not state.awaited and not state.workers_in(WorkerState.DISBANDING):
            for worker in _surplus([worker for worker in idle if worker in kept], -lacking, self.replicas.size):
                self._retire(worker, "the job has scaled down")
        self._launch(lacking, attempt)

    @property
    def _is_saved(self) -> bool:
        return self._state.policy.saves and self._state.durable == self._state.step

    def _is_worth_waiting(self, chosen: list[Worker], since: float) -> bool:
        state = self._state
        if len(chosen) >= self.target or state.now - since >= SETTLE_SECONDS:
            return False
        coming = len(self._starting()) + len(self.replicas.loose())
        return coming >= self.replicas.size or bool(state.workers_in(WorkerState.ASSEMBLING))

    def _needed(self) -> set[Worker]:
        """The workers without which the job might lose steps, and their partners."""
        state, replicas = self._state, self.replicas
        if state.generation is not None:
            return {*state.generation.members}
        staying = [r for r in state.replicas.values() if r.purpose == TRAIN and not r.is_leaving]
        if safe := [r for r in staying if r.is_in(WorkerState.READY) and replicas.has_state(r)]:
            return {*workers_of(safe)}
        # Once the root has the state, those that must leave give up their places, unless a hand-over is in sight.
        is_in_the_way = not staying and len(self.usable()) >= state.least
        memory, needed = {*replicas.memory_nodes()}, set[Worker]()
        for worker in state.workers.values():
            is_late = worker.state is WorkerState.READY and state.now - worker.since > SETTLE_SECONDS
            if state.is_holder(worker):
                is_leaving = bool(worker.replica.is_leaving if worker.replica else worker.evict_reason)
                is_needed = not (self._is_saved and is_leaving and (is_late or is_in_the_way))
            else:
                is_needed = worker.node in memory and not is_late
            if is_needed and worker not in needed:
                needed.update(worker.partners)
        return needed

    def _retire(self, worker: Worker, why: str) -> None:
        if self._keeps_gpu(worker) and worker.replica is not None:  # it lives on, so it must leave its replica first
            self.replicas.disband(worker.replica, f"{worker} is retired: {why}")
        super()._retire(worker, why)
        if worker.replica is not None:
            self.replicas.disband(worker.replica, f"{worker} is retired: {why}")


def _surplus(idle: list[Worker], count: int, size: int) -> list[Worker]:
    """The `count` idle workers that are missed least. Whole replicas go if they can, so that few are broken."""
    loose = sorted((w for w in idle if w.replica is None), key=lambda w: (_IDLE.index(w.state), -w.number))
    replicas = {worker.replica for worker in idle if worker.replica}
    placed = workers_of(sorted(replicas, key=lambda r: (r.is_in(WorkerState.READY), -_eldest(r))))
    unstarted = [worker for worker in loose if worker.state is not WorkerState.READY]
    whole = max(count - len(unstarted), 0) // size * size
    ordered, candidates = [*unstarted, *placed[:whole], *loose[len(unstarted) :], *placed[whole:]], {*idle}
    return [worker for worker in ordered if worker in candidates][:count]


def _eldest(replica: Replica) -> int:
    return min(worker.number for worker in replica.workers)
