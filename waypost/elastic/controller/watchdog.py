"""Finds the workers that are frozen (no heartbeat), hung (no progress) or stragglers (slow step after step)."""

from heapq import nsmallest
from math import inf
from statistics import median_low
from typing import NamedTuple

from waypost.elastic.controller.state import ControllerState, Generation, Worker, WorkerState
from waypost.elastic.protocol.messages import MEETING, STEP, WAITING_PHASES

FROZEN, HUNG, GPU_HUNG, BLOCKED, GROUP_STUCK = "frozen", "hung", "gpu hung", "blocked", "group stuck"
# Loading a library holds the GIL, which stops the heartbeat.
STARTING_SILENCE_SECONDS = 120.0
ALL_SILENT_FACTOR = 6  # how many heartbeat timeouts the workers get when all fall silent together
_REPORT_SECONDS = 30.0
_USUAL_STEPS = 10  # a wait inside a step that is shorter than this many average steps is never a hang
_ACTIVE_STATES = WorkerState.MEMBER, WorkerState.LEAVING, WorkerState.RESTORING, WorkerState.RELEASED
# The multiples of the median pace at which a worker is flagged, is cleared, and is swapped for a spare.
SLOW, RECOVERED, SWAPPED = 1.5, 1.2, 2.0
SLOW_STEPS, SWAP_STEPS = 10, 20  # the slow steps in a row before it is flagged, and swapped
SWAP_SECONDS, SWAP_PAUSE_SECONDS = 5.0, 60.0  # how long those must have lasted, and the least time between swaps
MAX_SLOWED = 32  # the most replicas that get smaller shares; every member is told of each, at every step
_NOTICEABLE_SECONDS = 0.02
_SMOOTHING = 0.2
_SPARE_SEARCH_SECONDS = 0.1  # between searches for a spare, each of which goes through all workers


class Diagnosis(NamedTuple):
    kind: str
    worker: Worker
    seconds: float


class Watchdog:
    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self._tolerated_until = -inf  # when the silence of all active workers was last tolerated
        self._lone_step: int | None = None  # the step at which the job's only worker last fell silent
        self._holds_gil = False  # whether the program has shown that it stops the heartbeat by holding the GIL

    def on_heard(self, worker: Worker) -> None:
        now = self._state.now
        # A silence that was tolerated does not count toward a hang either, nor toward one of those that waited for it.
        if (silence := now - worker.heard_at) > self._state.policy.heartbeat_timeout:
            for partner in worker.partners:
                partner.progressed_at = min(partner.progressed_at + silence, now)
        worker.heard_at = now

    def find_frozen(self) -> list[Diagnosis]:
        state, now, timeout = self._state, self._state.now, self._state.policy.heartbeat_timeout
        unheard = (worker for worker in state.workers.values() if now - worker.heard_at > timeout)
        silent = [worker for worker in unheard if worker.state is not WorkerState.PENDING]
        if not silent:
            return []
        needed = {w for w in state.workers.values() if w.state in _ACTIVE_STATES or state.is_holder(w)}
        all_silent = not needed.isdisjoint(silent) and all(is_silent(state, worker) for worker in needed)
        if all_silent and self._tolerates_silence(len(needed)):
            if now - self._tolerated_until > timeout:
                warning = f"all who train are silent; after {ALL_SILENT_FACTOR * timeout:.0f} s they are replaced"
                state.log("all silent", warning, workers=sorted(worker.number for worker in needed))
            self._tolerated_until = now

        def limit_of(worker: Worker) -> float:
            if worker.state in (WorkerState.STARTING, WorkerState.ASSEMBLING):
                return STARTING_SILENCE_SECONDS
            # Workers do not all come out of a call that holds the GIL at the same moment.
            is_tolerated = worker in needed and now - self._tolerated_until < timeout
            return ALL_SILENT_FACTOR * timeout if is_tolerated else timeout

        return [Diagnosis(FROZEN, w, now - w.heard_at) for w in silent if now - w.heard_at > limit_of(w)]

    def _tolerates_silence(self, count: int) -> bool:
        """Whether to wait longer for the job's `count` active workers, which are all silent."""
        # Several that fall silent together are probably in one call that holds the GIL, or the network is out. Spares
        # do not make that call, so their heartbeats prove nothing, and giving up on all would lose steps.
        if count > 1:
            return True
        # A lone worker is tolerated only once its replacement has fallen silent at the same step.
        if self._state.now - self._tolerated_until >= self._state.policy.heartbeat_timeout:
            self._holds_gil = self._holds_gil or self._lone_step == self._state.step
            self._lone_step = self._state.step
        return self._holds_gil


def find_hangs(state: ControllerState) -> list[Diagnosis]:
    """The hung workers of a loop or a pipeline, inside the generation and outside it."""
    diagnoses, after_generation = [], (WorkerState.LEAVING, WorkerState.RELEASED)
    # A pipeline's stages evaluate together even after their generation, and are then right to wait for a late one.
    is_one_late = any(worker.beat.phase != MEETING for worker in state.workers_in(*after_generation))
    for worker in state.workers_in(WorkerState.STARTING, WorkerState.RESTORING, *after_generation):
        if is_one_late and worker.beat.phase == MEETING:
            worker.progressed_at = state.now
        else:
            diagnoses += overdue(state, [worker], report=worker.state is WorkerState.LEAVING)
    return diagnoses + overdue(state, state.workers_in(WorkerState.LATE), report=False) + _hung_members(state)


def members_to_examine(state: ControllerState) -> list[Worker]:
    """The members at work. Empty while one is silent: its last heartbeat is stale, and the others rightly wait."""
    members = [w for w in state.generation.members if w.state is WorkerState.MEMBER] if state.generation else []
    return [] if any(is_silent(state, worker) for worker in members) else members


def _hung_members(state: ControllerState) -> list[Diagnosis]:
    if (generation := state.generation) is None or not (members := members_to_examine(state)):
        return []
    busy = [w for w in members if w.beat.phase not in WAITING_PHASES and w.number not in generation.votes]
    if busy:
        return overdue(state, busy, report=len(busy) < len(members))
    seconds = state.now - max(worker.progressed_at for worker in members)
    laggard = next((worker for worker in members if worker.number not in generation.votes), members[0])
    return [Diagnosis(GROUP_STUCK, laggard, seconds)] if seconds > in_step_limit(state) else []


def overdue(state: ControllerState, workers: list[Worker], report: bool) -> list[Diagnosis]:
    """Diagnose which of `workers` have hung. With `report`, also warn once of each that keeps the others waiting."""
    diagnoses = []
    for worker in workers:
        seconds, beat = state.now - worker.progressed_at, worker.beat
        if is_silent(state, worker):
            continue
        in_step = beat.phase in (STEP, *WAITING_PHASES) and beat.phase != MEETING
        if seconds > (in_step_limit(state) if in_step else state.policy.idle_timeout):
            diagnoses.append(Diagnosis(HUNG, worker, seconds))
        elif report and not worker.reported and seconds > max(_REPORT_SECONDS, _USUAL_STEPS * state.step_seconds):
            worker.reported, rank = True, state.rank_of(worker)
            warning = f"the others have waited {seconds:.0f} s for rank {rank}, {worker}, in phase {beat.phase!r}"
            state.log("waiting for", warning, worker=worker.number, rank=rank, phase=beat.phase, stack=beat.stack)
    return diagnoses


def is_silent(state: ControllerState, worker: Worker) -> bool:
    return state.now - worker.heard_at > state.policy.heartbeat_timeout / 2


def in_step_limit(state: ControllerState) -> float:
    """The seconds without progress inside a step that count as a hang."""
    return max(state.policy.hang_timeout, _USUAL_STEPS * state.step_seconds)


class StragglerDetector:
    """Finds the ranks that the others wait for, from each one's pace: its time for a microbatch."""

    def __init__(self, state: ControllerState) -> None:
        self._state = state
        # By worker: for how many steps it has been slow, and since when.
        self._streaks: dict[int, tuple[int, float]] = {}
        self.flagged: set[int] = set()
        self._swap_from = 0.0

    def measure(self, generation: Generation) -> None:
        state, paces = self._state, {}
        for worker in generation.members:
            vote = generation.votes[worker.number]
            worker.microbatches = vote.microbatches
            worker.compute_seconds = moving_average(worker.compute_seconds, vote.compute_seconds)
            worker.wait_seconds = moving_average(worker.wait_seconds, vote.wait_seconds)
            if vote.microbatches and generation.steps:  # a first step warms up
                paces[worker] = vote.compute_seconds / vote.microbatches
                worker.pace = moving_average(worker.pace, paces[worker])
        self._streaks = {number: streak for number, streak in self._streaks.items() if number in generation.ranks}
        self.flagged &= generation.ranks.keys()
        speeds: dict[Worker, float] = {}
        for replicas in generation.stages:
            if len(alike := {worker: paces[worker] for worker in replicas if worker in paces}) > 1:
                smoothed = self._compare(alike)
                speeds |= {w: smoothed / w.pace for w in replicas if w.number in self.flagged and w.pace}
        if len(paces) > 1:
            slowest = nsmallest(MAX_SLOWED, speeds, key=speeds.__getitem__) if state.policy.balance else []
            generation.speeds = {generation.ranks[worker.number]: speeds[worker] for worker in slowest}

    def _compare(self, paces: dict[Worker, float]) -> float:
        """Flag and clear the stragglers among workers that do the same work. Returns their median smoothed pace."""
        usual, smoothed = median_low(paces.values()), median_low(worker.pace for worker in paces)
        for worker, pace in paces.items():
            if pace > SLOW * usual and (pace - usual) * worker.microbatches > _NOTICEABLE_SECONDS:
                self._count_slow_step(worker, worker.pace / max(smoothed, 1e-9))
                continue
            self._streaks.pop(worker.number, None)
            if worker.number in self.flagged and worker.pace < RECOVERED * smoothed:
                self.flagged.remove(worker.number)
                worker.slow = False
                self._state.log("straggler recovered", worker=worker.number)
        return smoothed

    def _count_slow_step(self, worker: Worker, ratio: float) -> None:
        state = self._state
        steps, since = self._streaks.get(worker.number, (0, state.now))
        self._streaks[worker.number] = steps + 1, since
        if steps + 1 >= SLOW_STEPS and worker.number not in self.flagged:
            self.flagged.add(worker.number)
            times = {"compute_seconds": worker.compute_seconds, "wait_seconds": worker.wait_seconds}
            warning = f"rank {state.rank_of(worker)}, {worker}, is {ratio:.1f} times slower than the others"
            state.log("straggler", warning, worker=worker.number, rank=state.rank_of(worker), ratio=ratio, **times)
        lasting = steps + 1 >= SWAP_STEPS and state.now - since >= SWAP_SECONDS and ratio >= SWAPPED
        if lasting and state.policy.balance and not worker.slow and state.now >= self._swap_from:
            self._swap_from = state.now + _SPARE_SEARCH_SECONDS
            assert state.generation
            size = len(state.generation.members)
            spares = sum(not w.evict_reason for w in state.workers_in(WorkerState.READY))
            spares -= spares % state.policy.replica_size
            # With room to grow, the spares join and the straggler stays.
            if state.policy.size_for(size + spares, state.least, state.most) < size + spares and spares:
                worker.slow, self._swap_from = True, state.now + SWAP_PAUSE_SECONDS
                state.log("straggler swapped", worker=worker.number, ratio=ratio)


def moving_average(average: float, value: float) -> float:
    return average + _SMOOTHING * (value - average) if average else value
