"""Which workers there should be, and which of them should train."""

from waypost.elastic.controller.events import Launch, SetAside
from waypost.elastic.controller.state import ControllerState, Generation, State, Worker

# How long to hold out for workers that are still starting, rather than regroup for each.
SETTLE_SECONDS = 30.0
# A worker that is lost this soon after it joined was not worth regrouping for, unless that is known to be cheap.
BRIEF_SECONDS, _LEAST_BRIEF_SECONDS = 60.0, 5.0
NODE_FAULTS, NODE_MEMORY_SECONDS = 3, 600.0
# Below the minimum, a doubtful node is better than none.
PARDON_SECONDS = 10.0
RETRY_SECONDS = 30.0
_FREE_BRIEF_STAYS, _MAX_BACKOFF_SECONDS = 3, 60.0
# Most of the older ones are long gone.
MAX_DRAINING_NODES = 4096


class WorkerPool:
    def __init__(self, ledger: ControllerState) -> None:
        self._ledger = ledger
        self._launched = 0
        self._faults: dict[str, list[tuple[float, int]]] = {}
        # Each node that keeps failing, and until when it is kept out.
        self.excluded: dict[str, float] = {}
        self._brief_stays: list[float] = []
        self._grow_from = 0.0
        # Each worker that could not start, and until when it keeps its place.
        self._unstartable: dict[int, float] = {}
        # Each node whose workers lack a local rank 0, and since when.
        self._leaderless: dict[str, float] = {}
        self._is_ending = False

    @property
    def target(self) -> int:
        ledger = self._ledger
        return ledger.policy.size_for(ledger.most, ledger.least, ledger.most)

    def is_barred(self, node: str) -> bool:
        return node in self._ledger.draining or node in self.excluded

    def drain(self, node: str) -> None:
        ledger = self._ledger
        ledger.draining[node] = None
        if len(ledger.draining) > MAX_DRAINING_NODES:
            del ledger.draining[next(iter(ledger.draining))]
        ledger.log("draining", f"node {node[:12]} is draining, so its workers leave", node=node)
        for worker in ledger.by_node.get(node, ()):
            worker.doomed = worker.doomed or "its node is draining"
        ledger.changes += 1

    def staff(self, attempt: int) -> None:
        """Ray's autoscaler sees workers that are pending, so asking for them is also asking it for nodes."""
        ledger = self._ledger
        self._make_way_for_local_zero()
        # No worker of a pipeline has all of the state.
        has_heir = any(not holder.doomed and holder.stock is None for holder in ledger.holders())
        for worker in ledger.having(State.STARTING, State.READY):
            if (worker.doomed or (worker.slow and ledger.generation)) and not self._is_needed(worker, has_heir):
                self._retire(worker, worker.doomed or "it is slow")
        kept = [worker for worker in ledger.workers.values() if not worker.doomed]
        wanted = self.target + ledger.policy.spares
        # Until the next generation is formed, it is not known who is surplus.
        if len(kept) > wanted and not ledger.awaited:
            unplaced = (State.PENDING, State.STARTING, State.READY)
            idle = [worker for worker in kept if worker.state in unplaced and not self._is_needed(worker, has_heir)]
            idle.sort(key=lambda worker: (unplaced.index(worker.state), -worker.gpu, -worker.number))
            for worker in idle[: len(kept) - wanted]:
                self._retire(worker, "the job has scaled down")
        if len(kept) >= wanted or ledger.stopping:
            return
        avoid = tuple(sorted({*ledger.draining, *self.excluded}))
        for _ in range(wanted - len(kept)):
            ledger.workers[self._launched] = Worker(self._launched, attempt, ledger.now)
            ledger.actions.append(Launch(self._launched, avoid))
            self._launched += 1

    def choose(self) -> list[Worker]:
        """The best world there can be now; none if that is below the minimum."""
        ledger = self._ledger
        fresh = ledger.now - ledger.policy.heartbeat_timeout / 2
        able = [
            worker
            for worker in ledger.having(State.READY, State.MEMBER, State.RETURNED)
            # A spare that has fallen silent would hold up the others until it is given up on.
            if not worker.doomed
            and (worker.heard > fresh or worker.state is not State.READY or ledger.is_holder(worker))
        ]
        able.sort(key=lambda w: (w.slow, w.state is State.READY, not ledger.is_holder(w), w.joined is None, w.number))
        able = self._with_local_zeros(able)
        return [] if ledger.stopping else able[: ledger.policy.size_for(len(able), ledger.least, ledger.most)]

    def is_worth_waiting(self, chosen: list[Worker], since: float) -> bool:
        ledger = self._ledger
        starting = [worker.number for worker in ledger.having(State.STARTING)]
        if not starting or ledger.now - since >= SETTLE_SECONDS:
            return False
        # The first workers are packed together. A spare, which is launched last, may well be on another node.
        is_spare_first = ledger.policy.packs and not ledger.generations and starting[0] < max(w.number for w in chosen)
        return len(chosen) < self.target or is_spare_first

    def may_end(self, generation: Generation) -> bool:
        """Call it once all members have returned. If not, the program is called again, to end with no node left out."""
        members = generation.members
        if {worker.node for worker in members} == {worker.node for worker in members if not worker.gpu}:
            return True
        self._is_ending = True
        why = "a node had no local rank 0 when the program ended"
        self._ledger.log("ending again", f"{why}, so it is called once more", why=why)
        return False

    def wants_regroup(self) -> bool:
        ledger, chosen = self._ledger, self.choose()
        members = {*ledger.generation.members} if ledger.generation else set()
        if members - {*chosen}:
            return True
        newcomers = [worker.since for worker in chosen if worker not in members]
        return bool(newcomers) and ledger.now >= self._grow_from and not self.is_worth_waiting(chosen, min(newcomers))

    def note_loss(self, worker: Worker) -> None:
        ledger, now = self._ledger, self._ledger.now
        if worker.doomed:
            return
        brief = BRIEF_SECONDS if worker.repaid_after is None else max(worker.repaid_after, _LEAST_BRIEF_SECONDS)
        if worker.joined is not None and now - worker.joined < min(brief, BRIEF_SECONDS):
            self._brief_stays = [*(at for at in self._brief_stays[-16:] if now - at < NODE_MEMORY_SECONDS), now]
            if (excess := len(self._brief_stays) - _FREE_BRIEF_STAYS) > 0:
                self._grow_from = now + min(2.0 ** (excess - 1), _MAX_BACKOFF_SECONDS)
        if not worker.node:
            return
        faults = [fault for fault in self._faults.get(worker.node, ()) if now - fault[0] < NODE_MEMORY_SECONDS]
        # Workers that go together are one fault of their node.
        if not faults or faults[-1][1] != ledger.generations or now - faults[-1][0] > 1:
            faults.append((now, ledger.generations))
        self._faults[worker.node] = faults[-NODE_FAULTS:]
        if len(faults) >= NODE_FAULTS and worker.node not in self.excluded and self._has_other_node(worker.node):
            self.excluded[worker.node] = now + NODE_MEMORY_SECONDS
            host = worker.hello and worker.hello.host
            ledger.log("node excluded", f"{host} has failed {len(faults)} times, and is kept out", node=worker.node)

    def retry_later(self, worker: Worker, why: str) -> None:
        """Its successor may well be put on the same node."""
        self._unstartable[worker.number] = self._ledger.now + RETRY_SECONDS
        warning = f"{worker} cannot start, and another is tried in {RETRY_SECONDS:g} s: {why}"
        self._ledger.log_about(worker, "worker lost", warning, why=why)

    def set_aside(self, worker: Worker) -> None:
        """Its GPU does not work. If it ended now, Ray would give that GPU to its successor."""
        ledger = self._ledger
        worker.doomed, self._unstartable[worker.number] = "its GPU does not work", ledger.now + NODE_MEMORY_SECONDS
        ledger.move(worker, State.SET_ASIDE)
        ledger.actions.append(SetAside(worker.number))
        warning = f"{worker} holds its GPU for {NODE_MEMORY_SECONDS:g} s, so that no other worker is given it"
        ledger.log_about(worker, "worker set aside", warning)

    def pardon(self, waiting_since: float | None) -> None:
        ledger = self._ledger
        for number in [number for number, until in self._unstartable.items() if ledger.now >= until]:
            del self._unstartable[number]
            if number in ledger.workers:
                ledger.remove(ledger.workers[number])
        recent = ledger.now - NODE_MEMORY_SECONDS
        self._faults = {node: faults for node, faults in self._faults.items() if faults[-1][0] > recent}
        desperate = waiting_since is not None and ledger.now - waiting_since > PARDON_SECONDS
        for node in [node for node, until in self.excluded.items() if desperate or ledger.now >= until]:
            del self.excluded[node]
            self._faults.pop(node, None)
            ledger.log("node pardoned", node=node)
            for worker in ledger.having(State.PENDING):  # they were told to avoid it
                ledger.remove(worker)

    def _with_local_zeros(self, able: list[Worker]) -> list[Worker]:
        """Programs leave a node's chores to local rank 0, so that worker goes before the others of its node.

        A node where the program has already run goes on without one for a while, unless the program is at its end.
        """
        if not any(worker.gpu for worker in able):
            return able
        zeros = {worker.node: worker for worker in able if not worker.gpu}
        seasoned = {worker.node for worker in able if worker.joined is not None and not self._is_ending}
        ordered = (zeros.get(w.node, w) if w.gpu and first else w for w in able for first in (True, False))
        return [worker for worker in dict.fromkeys(ordered) if worker.node in zeros or worker.node in seasoned]

    def _make_way_for_local_zero(self) -> None:
        """Only a new process can be a node's local rank 0. If none has come by itself, one worker is replaced."""
        ledger, before, self._leaderless = self._ledger, self._leaderless, {}
        for node, everyone in ledger.by_node.items():
            workers = [worker for worker in everyone if worker.state is not State.SET_ASIDE]
            # One that is starting has not named its GPU yet, and one that is leaving makes room.
            if workers and all(worker.gpu and not worker.doomed for worker in workers):
                self._leaderless[node] = before.get(node, ledger.now)
                if ledger.now - self._leaderless[node] > SETTLE_SECONDS:
                    max(workers, key=lambda w: (w.state is State.READY, w.gpu)).doomed = "its node has no local rank 0"

    def _has_other_node(self, node: str) -> bool:
        return any(other != node and not self.is_barred(other) for other in self._ledger.by_node)

    def _is_needed(self, worker: Worker, has_heir: bool) -> bool:
        """Whether the job may yet depend on what it holds. `has_heir`: a worker that stays has the state."""
        ledger = self._ledger
        if ledger.rank_of(worker) is not None:  # its peers may still be receiving from it
            return True
        if ledger.generation is not None:
            return False
        if worker.unsaved is not None:
            return True
        if not ledger.is_holder(worker) or not worker.doomed:
            return ledger.is_holder(worker)
        # Once the root has its state, it gives up its place, which may be the only one for its successor.
        is_saved = ledger.policy.saves and ledger.durable == ledger.step
        return not has_heir and not (is_saved and (worker.has_failed or ledger.now - worker.since > SETTLE_SECONDS))

    def _retire(self, worker: Worker, why: str) -> None:
        if worker.hello:
            self._ledger.log("worker retired", worker=worker.number, node=worker.node, why=why)
        self._ledger.remove(worker)
