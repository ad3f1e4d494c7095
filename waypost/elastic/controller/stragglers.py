"""Finds the ranks that the others wait for step after step, from each one's pace: its time for a microbatch."""

from heapq import nsmallest
from statistics import median_low

from waypost.elastic.controller.state import ControllerState, Generation, Worker, WorkerState

# The multiples of the median pace at which a worker is flagged, is cleared, and is swapped for a spare.
SLOW, RECOVERED, SWAPPED = 1.5, 1.2, 2.0
SLOW_STEPS, SWAP_STEPS = 10, 20  # the slow steps in a row before it is flagged, and swapped
SWAP_SECONDS, SWAP_PAUSE_SECONDS = 5.0, 60.0  # how long those must have lasted, and the least time between swaps
MAX_SLOWED = 32  # the most replicas that get smaller shares; every member is told of each, at every step
_NOTICEABLE_SECONDS = 0.02
_SMOOTHING = 0.2
_LOOK_SECONDS = 0.1  # between searches for a spare, each of which goes through all workers


class StragglerDetector:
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
            worker.compute_seconds = _smoothed(worker.compute_seconds, vote.compute_seconds)
            worker.wait_seconds = _smoothed(worker.wait_seconds, vote.wait_seconds)
            if vote.microbatches and generation.steps:  # a first step warms up
                paces[worker] = vote.compute_seconds / vote.microbatches
                worker.pace = _smoothed(worker.pace, paces[worker])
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
                self._count(worker, worker.pace / max(smoothed, 1e-9))
                continue
            self._streaks.pop(worker.number, None)
            if worker.number in self.flagged and worker.pace < RECOVERED * smoothed:
                self.flagged.remove(worker.number)
                worker.slow = False
                self._state.log("straggler recovered", worker=worker.number)
        return smoothed

    def _count(self, worker: Worker, ratio: float) -> None:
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
            self._swap_from = state.now + _LOOK_SECONDS
            assert state.generation
            size = len(state.generation.members)
            spares = sum(not w.evict_reason for w in state.workers_in(WorkerState.READY))
            # With room to grow, the spares join and the straggler stays.
            if state.policy.size_for(size + spares, state.least, state.most) < size + spares and spares:
                worker.slow, self._swap_from = True, state.now + SWAP_PAUSE_SECONDS
                state.log("straggler swapped", worker=worker.number, ratio=ratio)


def _smoothed(average: float, value: float) -> float:
    return average + _SMOOTHING * (value - average) if average else value
