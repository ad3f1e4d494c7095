"""Going on without the workers of a loop that the others wait for, once waiting would cost more than that.

Nothing is asked of the workers while steps take their usual time. When one is overdue, the controller looks again and
again: it probes what each is doing, and feels the pulse of those that do not answer. A worker is late if it is frozen,
or if it still computes its microbatches long after most are done. Its generation is revoked, and the next is formed
without it. It stays `LATE` until it sends `Ready`, and then joins like any newcomer.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from math import ceil, inf

from waypost.elastic.controller.events import FeelPulse
from waypost.elastic.controller.membership import WorkerPool
from waypost.elastic.controller.state import ControllerState, Generation, Lateness, Worker, WorkerState
from waypost.elastic.protocol.messages import COMPUTING, EXCUSED, WAITING, Doing, FromWorker, Joined, Probe, Ready

SILENT, _UNKNOWN = "silent", "unknown"
# What a replica counts as: the first of these that holds for any of its workers.
_PRECEDENCE = SILENT, EXCUSED, _UNKNOWN, COMPUTING, WAITING
# How long a pulse may take, however cheap it is to go on. A busy machine needs tens of milliseconds to run a thread.
LEAST_SILENT_SECONDS = 0.1
# How long the others wait for one that still computes. It usually gets through, and a GPU's wait takes time to show.
LEAST_STUCK_SECONDS = 1.0
_LEAST_INTERVAL, _MAX_INTERVAL = 0.02, 1.0  # between two looks
_INTERVAL_PER_WORKER = 0.00025  # so that probes never bring more than 4,000 answers a second
_STEPS_KEPT, _JOINS_KEPT = 32, 3
_MAX_LAG, _LAG_DECAY = 0.5, 0.98
MEMORY_SECONDS = 600.0  # how long the job stays more patient after it has gone on in vain
_AGAIN_SECONDS = 120.0  # if workers are late this soon after one came back, rejoining backs off
_SETTLED_STEPS = 3  # a worker that is late again within so many steps of a regrouping may simply be slow


@dataclass
class _Wait:
    """What is known of the present wait for a commit, or for workers to leave their generation.

    Its times are on a clock of its own, which advances only by the planned intervals between looks. So a pause of the
    driver counts for one interval, however long it was.
    """

    key: object
    interval: float
    due: float  # of the next look, on the controller's clock
    clock: float = 0.0
    joined: int = 0  # how many members have connected
    worked_from: float = 0.0  # when some worker was last excused
    held_from: float | None = None  # since when most have waited for the rest
    worked_seconds: float = 0.0  # how long they had worked by then
    doing: dict[int, str] = field(default_factory=dict)  # by worker, its last answer
    probed: dict[int, float] = field(default_factory=dict)  # when each unanswered probe was sent
    felt: dict[int, float] = field(default_factory=dict)  # the same for pulses


class LateWorkers:
    """Finds a loop's late workers and sets them aside, each together with the rest of its replica."""

    def __init__(self, state: ControllerState, pool: WorkerPool) -> None:
        self._state, self._pool = state, pool
        self._wait = _Wait(None, 0.0, inf)
        self._steps: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._usual = self._spread = 0.0
        # By whether a worker was healed: the seconds that the last generations took until all had joined.
        self._joins = {heals: deque[float](maxlen=_JOINS_KEPT) for heals in (False, True)}
        self._lag = 0.0  # how long the slowest recent pulse took
        # By kind of lateness: the least patience, and until when it holds.
        self._raised = dict.fromkeys((SILENT, COMPUTING), (0.0, -inf))
        self._stuck_step: int | None = None  # the last step at which a worker that computes was set aside
        self._back_at = -inf  # when a late worker last came back
        self._stepped = state.now

    def review(self) -> float:
        """Call it after each batch of events, and by the time that it returns. Mostly it has nothing to do."""
        state, generation = self._state, self._state.generation
        if not state.policy.balance or not (generation or state.awaited):
            self._wait = _Wait(None, 0.0, inf)
        elif (key := (state.generations, generation and generation.tries, state.step)) != self._wait.key:
            if generation and generation.steps and not generation.tries:
                self._measure_step(generation)
            interval = self._usual + self._spread + self._least_interval
            self._wait = _Wait(key, interval, state.now + interval)
        elif state.now >= self._wait.due:
            self._look(self._wait)
        return self._wait.due

    def on_message(self, worker: Worker, message: FromWorker) -> None:
        """Pass a `Ready` before the worker's state changes."""
        wait, generation = self._wait, self._state.generation
        if isinstance(message, Doing) and wait.probed.pop(worker.number, None) is not None:
            wait.felt.pop(worker.number, None)
            wait.doing[worker.number] = message.what
        elif isinstance(message, Joined) and generation:
            wait.joined += 1
            if wait.joined == len(generation.members):
                self._joins[len(generation.sources) < wait.joined].append(self._state.now - generation.formed)
        elif isinstance(message, Ready) and worker.state is WorkerState.LATE:
            self._on_back(worker)

    def on_pulse(self, worker: Worker) -> None:
        wait = self._wait
        if (felt := wait.felt.pop(worker.number, None)) is None:
            return
        # A call holds the GIL, and nothing tells whether it belongs to an evaluation.
        if wait.clock - wait.probed[worker.number] >= self._silent_seconds:
            wait.doing[worker.number] = EXCUSED
        self._lag = max(self._lag, min(wait.clock - felt, _MAX_LAG))

    def recall(self) -> None:
        """If those that went on are lost, wait for the late workers after all, where that saves steps.

        A job with no root would fail, so it even goes back to the older step that they have.
        """
        state = self._state
        behind = [] if state.generation else [w for w in state.workers.values() if w.lateness and w.holds is not None]
        if not behind or self._have_state(state.holders()):
            return
        for worker in behind:
            if worker.state is WorkerState.LATE and (state.is_holder(worker) or not state.policy.has_root):
                state.set_state(worker, WorkerState.LEAVING)
        if not state.awaited and not state.policy.has_root:
            shards = Counter(step for step, _ in {(worker.holds or 0, worker.shard) for worker in behind})
            if whole := [step for step, count in shards.items() if count == state.policy.replica_size]:
                state.set_restored_step(max(whole))

    def _have_state(self, workers: list[Worker]) -> bool:
        state = self._state
        return len({worker.shard for worker in workers if state.is_holder(worker)}) == state.policy.replica_size

    def _measure_step(self, generation: Generation) -> None:
        seconds, self._stepped = generation.stepped - self._stepped, generation.stepped
        self._lag *= _LAG_DECAY
        if generation.steps > 1:  # the first has the regrouping in it
            self._steps.append(seconds)
            # Quantiles, so that an evaluation now and then counts for nothing.
            ordered, last = sorted(self._steps), len(self._steps) - 1
            self._usual, self._spread = ordered[last // 2], ordered[3 * last // 4] - ordered[last // 4]

    def _on_back(self, worker: Worker) -> None:
        """Learn from whether it was worth going on without the worker."""
        state, lateness = self._state, worker.lateness
        assert lateness is not None
        seconds = state.now - lateness.held_from
        state.log_about(worker, "worker back", step=state.step, seconds=seconds)
        if any(partner.state is WorkerState.LATE for partner in worker.partners if partner is not worker):
            return
        # It was only a little late, or its microbatch is as slow for the others, or the worker is always this slow.
        if state.step == lateness.step or lateness.is_habit:
            self._raised[lateness.kind] = 2 * seconds, state.now + max(MEMORY_SECONDS, 20 * seconds)
        if 0 < lateness.held_from - self._back_at < _AGAIN_SECONDS:
            self._pool.note_brief_stay()
        self._back_at = state.now

    @property
    def _least_interval(self) -> float:
        seconds = max(_LEAST_INTERVAL, self._usual / 16, _INTERVAL_PER_WORKER * len(self._state.workers))
        return min(seconds, _MAX_INTERVAL)

    @property
    def _silent_seconds(self) -> float:
        return max(LEAST_SILENT_SECONDS, 3 * self._least_interval, 2 * self._lag)

    def _look(self, wait: _Wait) -> None:
        state, generation = self._state, self._state.generation
        wait.clock += wait.interval
        workers = generation.members if generation else state.workers_in(WorkerState.READY, WorkerState.LEAVING)
        voted, limit = generation.votes if generation else {}, self._silent_seconds
        doing = {}
        for worker in workers:
            if worker.state in (WorkerState.MEMBER, WorkerState.LEAVING) and worker.number not in voted:
                is_silent = wait.clock - wait.felt.get(worker.number, inf) >= limit
                doing[worker] = SILENT if is_silent else wait.doing.get(worker.number, _UNKNOWN)
        left = self._judge(wait, workers, doing)
        if left <= 0:
            self._wait = _Wait(None, 0.0, state.now)
            return
        unanswered = [w.number for w in doing if w.number in wait.probed and w.number not in wait.felt]
        if unanswered:
            wait.felt |= dict.fromkeys(unanswered, wait.clock)
            state.actions.append(FeelPulse(unanswered))
        if answered := [worker for worker in doing if worker.number not in wait.probed]:
            wait.probed |= {worker.number: wait.clock for worker in answered}
            state.send(answered, Probe())
        # Looks get rarer as the wait goes on, but not while a verdict is near, which needs fresh answers.
        is_feeling = any(w.number in wait.felt and now_doing not in (SILENT, EXCUSED) for w, now_doing in doing.items())
        relaxed = 0.0 if is_feeling else min((wait.clock - self._usual - self._spread) / 4, left / 2, _MAX_INTERVAL)
        wait.interval = max(relaxed, self._least_interval)
        wait.due = state.now + wait.interval

    def _judge(self, wait: _Wait, workers: list[Worker], doing: dict[Worker, str]) -> float:
        """Set aside the late workers if it is time, and return the seconds that are left until then."""
        late: dict[Worker, str] = {}
        for worker in doing:
            if doing[worker] != WAITING and worker not in late:
                kind = min((doing.get(partner, WAITING) for partner in worker.partners), key=_PRECEDENCE.index)
                late |= dict.fromkeys(worker.partners, kind)
        kinds, rest = {*late.values()}, [worker for worker in workers if worker not in late]
        # A worker that had no microbatch has not shown that the step can be done any faster.
        finished = [w for w in rest if w.microbatches or not w.compute_seconds] if COMPUTING in kinds else rest
        if EXCUSED in kinds:  # the next generation would have to wait for that worker too
            wait.worked_from = wait.clock
        if EXCUSED in kinds or not late or len(late) > len(finished):
            wait.held_from = None
            return inf
        if wait.held_from is None:
            wait.held_from = wait.clock - wait.interval
            wait.worked_seconds = max(wait.held_from - wait.worked_from, 0.0)
        kind, waited = COMPUTING if COMPUTING in kinds else SILENT, wait.clock - wait.held_from
        # If the step is slow again when it is redone, a microbatch is the cause, and it would be slow anywhere.
        if (kind == COMPUTING and self._stuck_step == self._state.step) or not self._can_go_on(late, rest):
            return inf
        left = self._patience(kind, wait.worked_seconds, ceil(len(workers) / len(rest))) - waited
        if left > 0 or _UNKNOWN in kinds:
            return max(left, _LEAST_INTERVAL)
        self._set_aside(late, doing, waited)
        return 0.0

    def _patience(self, kind: str, worked_seconds: float, shares: int) -> float:
        """What it costs to go on. Waiting just as long keeps the total within twice that of the better choice."""
        regroup, rejoin = (min(self._joins[heals], default=0.0) for heals in (False, True))
        # Between generations no work is lost. A step that has been slow for all may well be so again.
        redo = worked_seconds * (shares if kind == COMPUTING else 1) if self._state.generation else 0.0
        least, until = self._raised[kind]
        floors = least if self._state.now < until else 0.0, LEAST_STUCK_SECONDS if kind == COMPUTING else 0.0
        return max(regroup + max(redo, self._usual) + rejoin + self._spread, *floors)

    def _can_go_on(self, late: dict[Worker, str], rest: list[Worker]) -> bool:
        state = self._state
        if not self._have_state(rest):
            return False
        if state.stopping or any(worker.done for worker in rest):
            return True
        able = state.workers_in(WorkerState.READY, WorkerState.MEMBER, WorkerState.LEAVING)
        count = sum(worker not in late and not any(w.evict_reason for w in worker.partners) for worker in able)
        return state.policy.size_for(count, max(state.least_for_now - len(late), 1), state.most) > 0

    def _set_aside(self, late: dict[Worker, str], doing: dict[Worker, str], waited: float) -> None:
        state, generation = self._state, self._state.generation
        is_unsettled = generation is not None and generation.steps < _SETTLED_STEPS
        ranks = {worker: state.rank_of(worker) for worker in late}
        for worker, kind in late.items():
            if worker.state is WorkerState.READY:  # it has left its generation, and only its partner has not
                continue
            if doing.get(worker) != kind:
                state.log_about(worker, "worker late", why="its replica is late", seconds=waited, stack="")
                continue
            what = "does not answer" if kind == SILENT else "still computes"
            warning = f"{worker} {what}, so after {waited:.2f} s the others go on without it until it is back"
            stack = worker.beat.stack if kind == COMPUTING else ""
            state.log_about(worker, "worker late", warning, why=f"it {what}", seconds=waited, stack=stack)
        progress = {worker: worker.progressed_at for worker in late}
        state.revoke(f"{next(worker for worker in late if doing.get(worker) == late[worker])} is late")
        for worker, kind in late.items():
            is_habit = kind == COMPUTING and is_unsettled and worker.lateness is not None
            worker.lateness = Lateness(kind, state.step, ranks[worker], state.now - waited, is_habit)
            self._stuck_step = state.step if kind == COMPUTING else self._stuck_step
            if worker.state is not WorkerState.READY:
                state.set_state(worker, WorkerState.LATE)
                # `hang_timeout` runs on.
                worker.progressed_at = progress[worker]
