"""Who is in the job: which workers there should be, which of them train, and forming their generation."""

from math import inf
from typing import Any

from waypost.elastic.controller.budget import FailureBudget
from waypost.elastic.controller.events import LaunchWorker, SetAside
from waypost.elastic.controller.state import ControllerState, Generation, Worker, WorkerState
from waypost.elastic.protocol.messages import TRAIN, Form, Release

# How long to wait for workers that are still starting, rather than regroup for each.
SETTLE_SECONDS = 30.0
# A worker that is lost this soon after it joined was not worth regrouping for, unless that is known to be cheap.
BRIEF_SECONDS, _LEAST_BRIEF_SECONDS = 60.0, 5.0
NODE_FAULTS, NODE_MEMORY_SECONDS = 3, 600.0  # a node with so many faults in this time is excluded for as long
READMIT_SECONDS = 10.0  # after this long below the minimum, an excluded node is better than none
RETRY_SECONDS = 30.0
_FREE_BRIEF_STAYS, _MAX_BACKOFF_SECONDS = 3, 60.0
MAX_DRAINING_NODES = 4096  # older ones are forgotten, since most of them are long gone
DRAINED, AT_FAULT = "its node is draining", "it computes wrongly"
_REPORT_SECONDS = 30.0  # how long the first workers may take before the user is told of the wait


class WorkerPool:
    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self._launched = 0
        self._faults: dict[str, list[tuple[float, int]]] = {}
        self.excluded: dict[str, float] = {}  # each node that keeps failing, and until when it is kept out
        self._brief_stays: list[float] = []  # when workers were lost soon after they had joined
        self._grow_from, self._first_ready = 0.0, inf
        self._unstartable: dict[int, float] = {}  # each worker that could not start, and until when it keeps its place
        self._without_local_zero: dict[str, float] = {}  # each node whose workers lack a local rank 0, and since when
        self._is_ending = False  # the program has ended once, and is called again for a node without a local rank 0

    @property
    def target(self) -> int:
        state = self._state
        return state.policy.size_for(state.most, state.least, state.most)

    def is_barred(self, node: str) -> bool:
        return node in self._state.draining or node in self.excluded

    def drain(self, node: str) -> None:
        state = self._state
        state.draining[node] = None
        if len(state.draining) > MAX_DRAINING_NODES:
            del state.draining[next(iter(state.draining))]
        state.log("draining", f"node {node[:12]} is draining, so its workers leave", node=node)
        for worker in state.by_node.get(node, ()):
            worker.evict_reason = worker.evict_reason or DRAINED
        state.changes += 1

    def undrain(self, node: str) -> None:
        state = self._state
        if not self.is_barred(node):
            return
        state.draining.pop(node, None)
        state.log("undrained", f"node {node[:12]} may be used again", node=node)
        # A worker that is still there may have the only replica, and the only place for one.
        for worker in state.by_node.get(node, ()):
            worker.evict_reason = "" if worker.evict_reason == DRAINED else worker.evict_reason
        self._readmit(node)
        state.changes += 1

    def resize(self, attempt: int) -> None:
        """Retire and launch workers to match the target. Pending workers make Ray's autoscaler add nodes."""
        state = self._state
        self._make_way_for_local_zero()
        # No worker of a pipeline has all of the state.
        has_replacement = any(not holder.evict_reason and holder.inventory is None for holder in state.holders())
        for worker in state.workers_in(WorkerState.STARTING, WorkerState.READY):
            should_leave = worker.evict_reason or (worker.slow and state.generation)
            if should_leave and not self._is_needed(worker, has_replacement):
                self._retire(worker, worker.evict_reason or "it is slow")
        kept = [worker for worker in state.workers.values() if not worker.evict_reason]
        wanted = self.target + state.policy.spares
        # Until the next generation is formed, it is not known who is surplus.
        if len(kept) > wanted and not state.awaited:
            unplaced = (WorkerState.PENDING, WorkerState.STARTING, WorkerState.READY)
            idle = [w for w in kept if w.state in unplaced and not self._is_needed(w, has_replacement)]
            idle.sort(key=lambda worker: (unplaced.index(worker.state), -worker.gpu, -worker.number))
            for worker in idle[: len(kept) - wanted]:
                self._retire(worker, "the job has scaled down")
        self._launch(wanted - len(kept), attempt)

    def _launch(self, count: int, attempt: int) -> None:
        state = self._state
        if count <= 0 or state.stopping:
            return
        avoid = tuple(sorted({*state.draining, *self.excluded}))
        for _ in range(count):
            state.workers[self._launched] = Worker(self._launched, attempt, state.now)
            state.actions.append(LaunchWorker(self._launched, avoid))
            self._launched += 1

    def choose(self) -> list[Worker]:
        """The best workers to train with now; none if they are fewer than the minimum."""
        state = self._state
        able = [worker for worker in state.workers.values() if self._is_able(worker)]
        spare = WorkerState.READY
        able.sort(key=lambda w: (w.slow, w.state is spare, not state.is_holder(w), w.joined is None, w.number))
        able = self._with_local_zeros(able)
        most = state.most + state.witnesses
        return [] if state.stopping else able[: state.policy.size_for(len(able), state.least_for_now, most)]

    def _is_able(self, worker: Worker) -> bool:
        state = self._state
        if worker.evict_reason or worker.state is not WorkerState.READY:
            return not worker.evict_reason and worker.state in (WorkerState.MEMBER, WorkerState.RETURNED)
        # A spare that has fallen silent would hold up the others until it is given up on.
        return worker.heard_at > state.now - state.policy.heartbeat_timeout / 2 or state.is_holder(worker)

    def delays_first_generation(self, chosen: list[Worker]) -> bool:
        # The earliest time is kept, or a restore would begin the wait anew.
        self._first_ready = min([self._first_ready, *(worker.since for worker in chosen)])
        return self._state.first_formed is None and self._is_worth_waiting(chosen, self._first_ready)

    def _starting(self) -> list[Worker]:
        """The workers that will soon be ready. At the job's start, so will those that have room but no process yet."""
        state = self._state
        found = state.workers_in(WorkerState.PENDING, WorkerState.STARTING)
        return [w for w in found if w.state is WorkerState.STARTING or (w.is_placed and state.first_formed is None)]

    def _is_worth_waiting(self, chosen: list[Worker], since: float) -> bool:
        """Whether to wait for the workers that are still starting, rather than train with `chosen`."""
        state = self._state
        starting = [worker.number for worker in self._starting()]
        if not starting or state.now - since >= SETTLE_SECONDS:
            return False
        # The first workers are packed together. A spare, which is launched last, may well be on another node.
        is_spare_first = state.policy.packs and not state.generations and starting[0] < max(w.number for w in chosen)
        return len(chosen) < self.target or is_spare_first

    def may_end(self, generation: Generation) -> bool:
        """Whether a job whose members have all returned may end. It is called again if a node had no local rank 0."""
        members = generation.members
        if {worker.node for worker in members} == {worker.node for worker in members if not worker.gpu}:
            return True
        self._is_ending = True
        why = "a node had no local rank 0 when the program ended"
        self._state.log("ending again", f"{why}, so it is called once more", why=why)
        return False

    def wants_regroup(self) -> bool:
        state, chosen = self._state, self.choose()
        members = {*state.generation.members} if state.generation else set()
        if members - {*chosen}:
            return True
        newcomers = [worker.since for worker in chosen if worker not in members]
        return bool(newcomers) and state.now >= self._grow_from and not self._is_worth_waiting(chosen, min(newcomers))

    def note_loss(self, worker: Worker) -> None:
        """Back off from growing if new workers keep being lost, and exclude a node that keeps losing workers."""
        state, now = self._state, self._state.now
        if worker.evict_reason:
            return
        break_even = worker.break_even_seconds
        brief = BRIEF_SECONDS if break_even is None else max(break_even, _LEAST_BRIEF_SECONDS)
        if worker.joined is not None and now - worker.joined < min(brief, BRIEF_SECONDS):
            self.note_brief_stay()
        if not worker.node:
            return
        faults = [fault for fault in self._faults.get(worker.node, ()) if now - fault[0] < NODE_MEMORY_SECONDS]
        # Workers that are lost together are one fault of their node.
        if not faults or faults[-1][1] != state.generations or now - faults[-1][0] > 1:
            faults.append((now, state.generations))
        self._faults[worker.node] = faults[-NODE_FAULTS:]
        if len(faults) >= NODE_FAULTS and worker.node not in self.excluded:
            self.keep_out(worker, f"has failed {len(faults)} times", NODE_MEMORY_SECONDS)

    def keep_out(self, worker: Worker, why: str, seconds: float = inf) -> None:
        """Put no new worker on this one's node, unless it is the job's only one, or the job stays short of workers."""
        state, until = self._state, self._state.now + seconds
        other_nodes = (not self.is_barred(node) for node in state.by_node if node != worker.node)
        if worker.node in self.excluded:
            self.excluded[worker.node] = max(self.excluded[worker.node], until)
        elif any(other_nodes):
            self.excluded[worker.node], host = until, worker.hello and worker.hello.host
            state.log("node excluded", f"{host} {why}, and is kept out", node=worker.node)

    def note_brief_stay(self) -> None:
        """A worker was lost or late soon after it joined. If that keeps happening, the next must wait to join."""
        now = self._state.now
        self._brief_stays = [*(at for at in self._brief_stays[-16:] if now - at < NODE_MEMORY_SECONDS), now]
        if (excess := len(self._brief_stays) - _FREE_BRIEF_STAYS) > 0:
            self._grow_from = now + min(2.0 ** (excess - 1), _MAX_BACKOFF_SECONDS)

    def retry_later(self, worker: Worker, why: str) -> None:
        """Replace a worker that cannot start only after a pause, since the next may be put on the same node."""
        self._unstartable[worker.number] = self._state.now + RETRY_SECONDS
        warning = f"{worker} cannot start, and another is tried in {RETRY_SECONDS:g} s: {why}"
        self._state.log_about(worker, "worker lost", warning, why=why)

    def set_aside(self, worker: Worker) -> None:
        """Keep a worker whose GPU does not work alive for a while, or Ray would give that GPU to its replacement."""
        state = self._state
        worker.evict_reason, self._unstartable[worker.number] = "its GPU does not work", state.now + NODE_MEMORY_SECONDS
        state.set_state(worker, WorkerState.SET_ASIDE)
        state.actions.append(SetAside(worker.number))
        warning = f"{worker} holds its GPU for {NODE_MEMORY_SECONDS:g} s, so that no other worker is given it"
        state.log_about(worker, "worker set aside", warning)

    def expire_exclusions(self, waiting_since: float | None) -> None:
        """Readmit excluded nodes, and replace the workers that could not start, once their time is up."""
        state = self._state
        for number in [number for number, until in self._unstartable.items() if state.now >= until]:
            del self._unstartable[number]
            if number in state.workers:
                state.remove(state.workers[number])
        recent = state.now - NODE_MEMORY_SECONDS
        self._faults = {node: faults for node, faults in self._faults.items() if faults[-1][0] > recent}
        is_short = waiting_since is not None and state.now - waiting_since > READMIT_SECONDS
        for node in [node for node, until in self.excluded.items() if is_short or state.now >= until]:
            state.log("node pardoned", node=node)
            self._readmit(node)

    def _readmit(self, node: str) -> None:
        self.excluded.pop(node, None)
        self._faults.pop(node, None)
        for worker in self._state.workers_in(WorkerState.PENDING):  # they were told to avoid it
            self._state.remove(worker)

    def _with_local_zeros(self, able: list[Worker]) -> list[Worker]:
        """Put each node's local rank 0 before its other workers, since programs leave per-node work to that rank."""
        if not any(worker.gpu for worker in able):
            return able
        if not self._state.generations:
            # Local ranks go by arrival, so a spare that overtook another worker would leave a gap in them.
            on_node: dict[str | None, list[Worker]] = {}
            for worker in able:
                on_node.setdefault(worker.node, []).append(worker)
            places = {node: iter(sorted(by, key=lambda w: w.gpu)) for node, by in on_node.items()}
            able = [next(places[worker.node]) for worker in able]
        zeros = {worker.node: worker for worker in able if not worker.gpu}
        # A node without one is left out, unless the program has already run there and is not at its end.
        started_nodes = {worker.node for worker in able if worker.joined is not None and not self._is_ending}
        ordered = []
        for worker in able:
            ordered += [zeros.get(worker.node, worker), worker] if worker.gpu else [worker]
        return [worker for worker in dict.fromkeys(ordered) if worker.node in zeros or worker.node in started_nodes]

    def _make_way_for_local_zero(self) -> None:
        """Replace one worker of a node that has long lacked a local rank 0, since only a new process can be that."""
        state, before, self._without_local_zero = self._state, self._without_local_zero, {}
        for node, everyone in state.by_node.items():
            workers = [worker for worker in everyone if worker.state is not WorkerState.SET_ASIDE]
            # A starting worker has not named its GPU yet, and a leaving one makes room anyway.
            if workers and all(worker.gpu and not worker.evict_reason for worker in workers):
                self._without_local_zero[node] = before.get(node, state.now)
                if state.now - self._without_local_zero[node] > SETTLE_SECONDS:
                    evicted = max(workers, key=lambda w: (w.state is WorkerState.READY, w.gpu))
                    evicted.evict_reason = "its node has no local rank 0"

    def _is_needed(self, worker: Worker, has_replacement: bool) -> bool:
        """Whether the job may yet need what `worker` holds. `has_replacement`: a worker that stays has the state."""
        state = self._state
        if state.rank_of(worker) is not None:  # its peers may still be receiving from it
            return True
        if state.generation is not None:
            return False
        if worker.unsaved is not None:
            return True
        if not state.is_holder(worker) or not worker.evict_reason:
            return state.is_holder(worker)
        # Once the root has its state, the worker gives up its place, which may be the only one for its replacement.
        is_saved = state.policy.saves and state.durable == state.step
        may_leave = is_saved and (worker.has_failed or state.now - worker.since > SETTLE_SECONDS)
        return not has_replacement and not may_leave

    def _retire(self, worker: Worker, why: str) -> None:
        if worker.hello:
            self._state.log("worker retired", worker=worker.number, node=worker.node, why=why)
        if self._keeps_gpu(worker):
            worker.holds, worker.done = None, False
            self.set_aside(worker)
        else:
            self._state.remove(worker)

    def _keeps_gpu(self, worker: Worker) -> bool:
        return worker.evict_reason == AT_FAULT and self._state.policy.owns_gpus


class Rendezvous:
    """Forms a generation, waits until there are enough workers for one, and releases the workers at the end."""

    def __init__(self, state: ControllerState, budget: FailureBudget) -> None:
        self._state, self._budget = state, budget
        self.waiting_since: float | None = state.now  # None while there are enough workers
        self.has_reported_wait = False

    def form(self, members: list[Worker], purpose: str, **more: Any) -> Generation:
        """Begin the next generation, with `members` by rank. `more` has further fields of the `Form` message."""
        state = self._state
        sources = [rank for rank, worker in enumerate(members) if state.is_holder(worker)]
        state.generations, state.attempted_at = state.generations + 1, state.now
        state.generation = Generation(state.generations, purpose, members, state.now, state.now, sources)
        if purpose == TRAIN:
            self.waiting_since, self.has_reported_wait = None, False
            state.first_formed = state.now if state.first_formed is None else state.first_formed
        for worker in members:
            state.set_state(worker, WorkerState.MEMBER)
            worker.holds = worker.holds if state.is_holder(worker) else None
            worker.attempt = self._budget.count
            worker.joined = state.now if worker.joined is None else worker.joined
        nodes: dict[str, int] = {}
        numbers, places = [w.number for w in members], [nodes.setdefault(w.node, len(nodes)) for w in members]
        # A new worker is healed from several replicas, so check at once that those agreed.
        compare = bool(state.policy.compare_every) and 1 < len(sources) < len(members)
        form = Form(state.generations, purpose, numbers, places, state.step, sources, **{"compare": compare, **more})
        state.send(members, form)
        state.log("formed", generation=state.generations, purpose=purpose, workers=numbers, world_size=len(members))
        return state.generation

    def begin_waiting(self) -> float:
        """Start the clock of `wait_timeout` unless it runs already, and return the seconds that it shows."""
        if self.waiting_since is None:
            self.waiting_since = self._state.now
        return self._state.now - self.waiting_since

    def wait(self, is_saved: bool, lacks_memory: bool = False, count: int | None = None) -> None:
        """Wait for more workers, or end a job that is stopping or has waited too long.

        `is_saved` means that nothing is left to save, and `lacks_memory` that a pipeline's layers have not fitted.
        `count` is how many workers are there, if not all the ready ones can be used.
        """
        state, policy, waited = self._state, self._state.policy, self.begin_waiting()
        count, saved = len(state.available_workers()) if count is None else count, state.saved_text
        if state.stopping:
            is_late = min(waited, state.now - state.stopping_since) > max(policy.wait_timeout, policy.idle_timeout)
            if is_saved or is_late:
                state.end(error=f"stopped by {state.stopping} at step {state.step}; {saved}", stopped=True)
            return
        starting = bool(state.workers_in(WorkerState.STARTING))
        shortage = f"{count} of at least {state.least} workers are there"
        if lacks_memory and count >= state.least:
            shortage = f"{count} worker(s) are there, with too little memory for the layers"
        is_unusual = state.first_formed is not None or (waited > _REPORT_SECONDS and not starting)
        if waited > policy.wait_timeout and not starting:
            advice = "Add nodes, or raise wait_timeout="
            if is_saved:
                state.end(error=f"after {waited:.0f} s only {shortage}; {saved}. {advice}")
            else:
                state.give_up(f"after {waited:.0f} s only {shortage}. {advice}")
        elif is_saved and is_unusual and not self.has_reported_wait:
            self.has_reported_wait = True
            warning = f"waiting at step {state.step}: {shortage}; {saved}"
            state.log("waiting", warning, workers=count, least=state.least, durable=state.durable)

    def give_up_if_some_go_on(self, done: list[Worker], workers: list[Worker]) -> bool:
        """Give up if some of `workers` stayed in the loop that `done` left. True if this call made the job give up."""
        had_given_up = self._state.failure is not None
        # A worker that was still joining, or was no member, had no chance to leave the loop, and does not count.
        if going := [worker for worker in workers if not worker.done and worker.entered == done[0].entered]:
            self._state.give_up(
                f"at step {self._state.step}, {done[0]} left the loop and {going[0]} did not; every worker must "
                "stop at the same step, so decide by what all share, such as step.metrics"
            )
        return bool(going) and not had_given_up

    def release(self, workers: list[Worker]) -> None:
        """Let `workers`, by rank, run the code after their loop."""
        for rank, worker in enumerate(workers):
            worker.done = True
            self._state.set_state(worker, WorkerState.RELEASED)
            self._state.send([worker], Release(rank, len(workers)))
