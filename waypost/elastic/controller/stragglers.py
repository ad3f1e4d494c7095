"""Finding the rank that the others wait for step after step, from each one's time for a microbatch."""

from heapq import nsmallest
from statistics import median_low

from waypost.elastic.controller.state import ControllerState, Generation, State, Worker

# How many times slower than the median, for how many steps in a row, and by how much at least.
SLOW, RECOVERED, SWAPPED = 1.5, 1.2, 2.0
SLOW_STEPS, SWAP_STEPS = 10, 20
SWAP_SECONDS, SWAP_PAUSE_SECONDS = 5.0, 60.0
# How many replicas get smaller shares at most. Every member is told of each, at every step.
MAX_SLOWED = 32
_NOTICEABLE_SECONDS = 0.02
_SMOOTHING = 0.2
# Between searches for a spare, each of which goes through all workers.
_LOOK_SECONDS = 0.1


class Stragglers:
    def __init__(self, ledger: ControllerState) -> None:
        self._ledger = ledger
        # By worker: for how many steps it has been slow, and since when.
        self._streaks: dict[int, tuple[int, float]] = {}
        self.named: set[int] = set()
        self._swap_from = 0.0

    def measure(self, generation: Generation) -> None:
        ledger, paces = self._ledger, {}
        for worker in generation.members:
            vote = generation.votes[worker.number]
            worker.microbatches = vote.microbatches
            worker.compute_seconds = _smoothed(worker.compute_seconds, vote.compute_seconds)
            worker.wait_seconds = _smoothed(worker.wait_seconds, vote.wait_seconds)
            if vote.microbatches and generation.steps:  # a first step warms up
                paces[worker] = vote.compute_seconds / vote.microbatches
                worker.pace = _smoothed(worker.pace, paces[worker])
        self._streaks = {number: streak for number, streak in self._streaks.items() if number in generation.ranks}
        self.named &= generation.ranks.keys()
        speeds: dict[Worker, float] = {}
        for replicas in generation.stages:
            if len(alike := {worker: paces[worker] for worker in replicas if worker in paces}) > 1:
                smoothed = self._compare(alike)
                speeds |= {w: smoothed / w.pace for w in replicas if w.number in self.named and w.pace}
        if len(paces) > 1:
            slowest = nsmallest(MAX_SLOWED, speeds, key=speeds.__getitem__) if ledger.policy.balance else []
            generation.speeds = {generation.ranks[worker.number]: speeds[worker] for worker in slowest}

    def _compare(self, paces: dict[Worker, float]) -> float:
        """Returns their usual pace."""
        usual, smoothed = median_low(paces.values()), median_low(worker.pace for worker in paces)
        for worker, pace in paces.items():
            if pace > SLOW * usual and (pace - usual) * worker.microbatches > _NOTICEABLE_SECONDS:
                self._count(worker, worker.pace / max(smoothed, 1e-9))
                continue
            self._streaks.pop(worker.number, None)
            if worker.number in self.named and worker.pace < RECOVERED * smoothed:
                self.named.remove(worker.number)
                worker.slow = False
                self._ledger.log("straggler recovered", worker=worker.number)
        return smoothed

    def _count(self, worker: Worker, ratio: float) -> None:
        ledger = self._ledger
        steps, since = self._streaks.get(worker.number, (0, ledger.now))
        self._streaks[worker.number] = steps + 1, since
        if steps + 1 >= SLOW_STEPS and worker.number not in self.named:
            self.named.add(worker.number)
            times = {"compute_seconds": worker.compute_seconds, "wait_seconds": worker.wait_seconds}
            warning = f"rank {ledger.rank_of(worker)}, {worker}, is {ratio:.1f} times slower than the others"
            ledger.log("straggler", warning, worker=worker.number, rank=ledger.rank_of(worker), ratio=ratio, **times)
        lasting = steps + 1 >= SWAP_STEPS and ledger.now - since >= SWAP_SECONDS and ratio >= SWAPPED
        if lasting and ledger.policy.balance and not worker.slow and ledger.now >= self._swap_from:
            self._swap_from = ledger.now + _LOOK_SECONDS
            assert ledger.generation
            size, spares = len(ledger.generation.members), sum(not w.doomed for w in ledger.having(State.READY))
            # With room to grow, the spares join and the straggler stays.
            if ledger.policy.size_for(size + spares, ledger.least, ledger.most) < size + spares and spares:
                worker.slow, self._swap_from = True, ledger.now + SWAP_PAUSE_SECONDS
                ledger.log("straggler swapped", worker=worker.number, ratio=ratio)


def _smoothed(average: float, value: float) -> float:
    return average + _SMOOTHING * (value - average) if average else value
