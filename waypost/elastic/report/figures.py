"""A job's totals and where its time went, summed up from its events in constant memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from waypost.elastic.protocol.config import RESTART
from waypost.elastic.protocol.messages import FINISH, TRAIN
from waypost.elastic.report.bad_steps import SKIPPED, BadSteps
from waypost.elastic.report.entries import Entry, number_in

USES = "training", "stall", "redone", "bad steps", "recovery", "rescaling", "start-up", "ending"
TRAINING, STALL, REDONE, BAD_STEPS, RECOVERY, RESCALING, START_UP, ENDING = USES
FAILURES = "worker lost", "frozen", "hung", "gpu hung", "blocked", "group stuck", "error", "replica differs"
LEVELS = "memory", "peer", "disk", "root"  # the checkpoint levels, as the log names them
ROOT, LIVE = "root", "live"  # a state from `LIVE` was healed from other workers
SOURCES = LIVE, *LEVELS
_MAX_METRICS = 32
_SMOOTHING = 0.2


class TimeAccount:
    """Books each second of the job's running time to one use. `now` stands still between runs, and never goes back."""

    def __init__(self) -> None:
        self.now = self.booked = 0.0
        self.seconds = dict.fromkeys(USES, 0.0)
        self._wall: float | None = None
        self._pending_stall = 0.0  # stall seconds within the time that is not booked yet

    def read(self, wall: float) -> None:
        if self._wall is not None and wall > self._wall:
            self.now += wall - self._wall
        self._wall = wall

    def stop(self) -> None:
        self._wall, self._pending_stall = None, 0.0

    def book(self, use: str, until: float) -> None:
        """Book the time from the last booking up to `until` to `use`."""
        if (seconds := until - self.booked) <= 0:
            return
        if self._pending_stall:
            stall = min(self._pending_stall, seconds)
            self.seconds[STALL] += stall
            self._pending_stall, seconds = self._pending_stall - stall, seconds - stall
        self.seconds[use] += seconds
        self.booked = until

    def stall(self, seconds: float, within: str | None) -> None:
        """Book a save's stall. It is logged when the save ends, so its time may already be booked to `within`."""
        self._pending_stall += seconds - (self.move(seconds, within, STALL) if within else 0.0)

    def move(self, seconds: float, source: str, target: str) -> float:
        """Book to `target` so many of the seconds that `source` has. Returns how many that were."""
        moved = min(seconds, self.seconds[source])
        self.seconds[source] -= moved
        self.seconds[target] += moved
        return moved

    def with_the_rest(self, use: str, wall: float | None) -> dict[str, float]:
        """The seconds by use, with the unbooked time up to `wall`, or the last reading, counted as `use`."""
        rest = self.now - self.booked + (0 if wall is None or self._wall is None else max(wall - self._wall, 0))
        stall = min(self._pending_stall, rest)
        return self.seconds | {use: self.seconds[use] + rest - stall, STALL: self.seconds[STALL] + stall}


@dataclass
class TrainingGap:
    """A period in which the job did not train. `use` says why."""

    use: str
    began: float
    step: int
    cause: str = ""
    failures: int = 0
    ended: float | None = None
    is_over: bool = False  # whether training went on afterwards
    steps_lost: int = 0
    sources: set[str] = field(default_factory=set)


class Figures:
    """The totals, in which several runs count as one job that was resumed. `on_gap` gets each gap as it begins."""

    def __init__(self, on_gap: Callable[[TrainingGap], None] = lambda _: None) -> None:
        self.clock, self._on_gap = TimeAccount(), on_gap
        self.job = self.mode = self.outcome = ""
        self.calls_again = False  # whether a worker stays after an error, and calls the function again
        self.runs = self.step = self.redone_steps = self.recoveries = self.rescales = self.inexact_recoveries = 0
        self.saves = self.failed_saves = self.snapshots = self.skipped_snapshots = 0
        self.late_workers, self.bad_steps = 0, BadSteps()
        self.saved_step: int | None = None
        self.save_seconds: float | None = None
        self.step_seconds = 0.0
        self.failures = dict.fromkeys(FAILURES, 0)
        self.checkpoints: Counter[str] = Counter()
        self.restores: Counter[str] = Counter()
        self.members: set[int] = set()
        self.stragglers: set[int] = set()
        self.metrics: dict[str, float] = {}
        self._gap: TrainingGap | None = None
        self._furthest = self._size = 0
        self._last_source = ""  # of a restore since the last step
        # What the last step was booked to, and when the present group could first have begun a step.
        self._work, self._ready = TRAINING, 0.0
        self._is_running = self._is_stopping = False

    def add(self, entry: Entry) -> None:
        if entry.event == "started":
            self.end_run()
        if not self._is_running:
            self._begin_run()
        self.clock.read(entry.time)
        if entry.event == "step":
            self._step(entry)
            return
        if entry.event in self.failures:
            self._fail(entry)
        self.bad_steps.add(entry)
        if entry.event in ("left the loop", "ended") and entry.step > self.step:
            self.step = min(self.bad_steps.next_trained(self.step), entry.step)  # the last steps may be left out
        match entry.event:
            case "started":
                self.job, self.mode = entry.job, entry.mode
                self.calls_again = entry.mode == RESTART or entry.replica_size is not None
            case "ended":
                if self._gap is None or entry.outcome != "failed":
                    self._interrupt(ENDING)
                self.outcome = entry.outcome
                self.end_run()
            case "formed":
                self._formed(entry)
            case "worker late":
                self.late_workers += 1
            case "aborted":
                self._interrupt(RECOVERY, entry.why)
            case "waiting":
                self._interrupt(RESCALING)
            case "left the loop":
                self._interrupt(ENDING)
            case "stopping":
                self._is_stopping = True
            case "restored":
                self._restored(entry)
            case "step vetoed" | "step skipped":
                self._bad_step(entry)
            case "rolled back":
                self._rolled_back(entry)
            case "healed":
                self._note_source(LIVE)
            case "layers lost" if self._gap:
                self._gap.sources.update(entry.methods)
            case "recovered":
                self.inexact_recoveries += 1
            case "saved" | "snapshot":
                self._on_checkpoint(entry)
            case "save failed":
                self.failed_saves += 1
            case "straggler" if entry.worker is not None:
                self.stragglers.add(entry.worker)
            case "straggler recovered" if entry.worker is not None:
                self.stragglers.discard(entry.worker)

    def end_run(self) -> None:
        """Close the present run, even if it was killed or is still running, and so has no `ended` event."""
        if self._is_running:
            self._close_gap(self.clock.now)
            self.clock.book(self._work, self.clock.now)
            self.clock.stop()
            self._is_running, self.members, self.stragglers = False, set(), set()

    def record(self, wall: float | None = None) -> dict[str, Any]:
        """The figures as plain values. Given the `wall` time, a gap that is still open counts up to then."""
        seconds = self.clock.with_the_rest(self._gap.use, wall) if self._gap else {**self.clock.seconds}
        engaged = sum(seconds.values()) - seconds[START_UP] - seconds[ENDING]
        return {
            "job": self.job,
            "mode": self.mode,
            "outcome": self.outcome or None,
            "runs": self.runs,
            "step": self.step,
            "saved_step": self.saved_step,
            "step_seconds": self.step_seconds or None,
            "seconds": seconds,
            "goodput": min(seconds[TRAINING] / engaged, 1.0) if engaged > 1e-9 else None,
            "workers": len(self.members),
            "stragglers": len(self.stragglers),
            "late_workers": self.late_workers,
            "failures": {**self.failures},
            "recoveries": self.recoveries,
            "inexact_recoveries": self.inexact_recoveries,
            "rescales": self.rescales,
            "redone_steps": self.redone_steps,
            **self.bad_steps.record(),
            "saves": self.saves,
            "failed_saves": self.failed_saves,
            "save_seconds": self.save_seconds,
            "snapshots": self.snapshots,
            "skipped_snapshots": self.skipped_snapshots,
            "checkpoints": {level: self.checkpoints[level] for level in LEVELS},
            "restores": {source: self.restores[source] for source in SOURCES},
            "metrics": {**self.metrics},
        }

    def _begin_run(self) -> None:
        if self.outcome == "finished":  # to train those steps again is new work
            self.step = self._furthest = 0
            self.saved_step = None
            self.bad_steps.begin_anew()
        self.runs, self.outcome, self._size = self.runs + 1, "", 0
        self._is_running, self._is_stopping, self._ready = True, False, self.clock.now
        self._interrupt(START_UP)

    def _step(self, entry: Entry) -> None:
        clock, after, self._last_source = self.clock, entry.step + 1, ""
        if self.mode == RESTART:
            # Its events only say how far the program has come, also past steps that it has skipped or left out.
            if after > self.step + 1:
                self.step = min(self.bad_steps.next_trained(self.step), after)
            if after == self.step and self.bad_steps.is_unused(entry.step):
                self._furthest = max(self._furthest, after)
                return
        # A program in restart mode may report only every so many steps.
        count = max(after - self.step, 1) if self.mode == RESTART else 1
        if self._gap is not None:
            self._go_on_after(self._gap, count)
        else:
            seconds = (clock.now - clock.booked) / count
            self.step_seconds += _SMOOTHING * (seconds - self.step_seconds) if self.step_seconds else seconds
        # A step whose time has gone to bad steps is new work when it is done at last.
        redone = min(max(self._furthest - (after - count), 0), count) - self.bad_steps.take_back(entry.step)
        if (redone := max(redone, 0)) > 0:
            self.redone_steps += redone
            clock.book(REDONE, clock.booked + (clock.now - clock.booked) * redone / count)
        self._work = REDONE if redone == count else TRAINING
        clock.book(self._work, clock.now)
        self.step, self._furthest = after, max(self._furthest, after)
        self._note_metrics(entry)

    def _go_on_after(self, gap: TrainingGap, steps: int) -> None:
        """Close the gap, since so many steps have just ended."""
        # The rest of a group's first step is the rendezvous and the passing on of state.
        usual = steps * self.step_seconds if gap.use != START_UP or self.mode == RESTART else 0
        self._close_gap(max(self._ready, self.clock.now - usual) if usual else self._ready, is_over=True)

    def _bad_step(self, entry: Entry) -> None:
        if self._gap is not None:
            self._go_on_after(self._gap, 1)
        self.clock.book(BAD_STEPS, self.clock.now)
        if entry.event == SKIPPED:
            self.bad_steps.skip(entry.step)
            self.step, self._furthest = entry.step + 1, max(self._furthest, entry.step + 1)

    def _rolled_back(self, entry: Entry) -> None:
        if entry.cause:
            # The guard may have found the trouble after the last step, and the restore is logged before this event.
            gap = self._gap if self._gap and self._gap.use != START_UP else self._interrupt(RECOVERY)
            gap.use, gap.step = RECOVERY, max(gap.step, entry.step)
            gap.sources |= {self._last_source} - {""}
            gap.cause = gap.cause if gap.failures else entry.message or entry.cause
        if entry.left_out:
            self.clock.move(self.bad_steps.leave_out(*entry.left_out) * self.step_seconds, TRAINING, BAD_STEPS)
        self._go_to(entry.to)

    def _interrupt(self, use: str, cause: str = "") -> TrainingGap:
        """Open a gap unless one is open. It begins at the last step, since a hang is found only later."""
        if (gap := self._gap) is not None and (gap.use, use) == (RESCALING, ENDING):
            gap.use = ENDING
        # Only a failure turns one gap into another, and not once the training is over.
        if gap is not None and (use != RECOVERY or gap.use in (RECOVERY, ENDING)):
            return gap
        self._close_gap(self.clock.now)
        self._gap = TrainingGap(use, self.clock.booked, self.step, cause)
        self._on_gap(self._gap)
        return self._gap

    def _close_gap(self, until: float, is_over: bool = False) -> None:
        if (gap := self._gap) is not None:
            self.clock.book(gap.use, until)
            gap.ended, gap.is_over, self._gap = self.clock.booked, is_over, None
            self.recoveries += is_over and gap.use == RECOVERY

    def _fail(self, entry: Entry) -> None:
        self.failures[entry.event] += 1
        if entry.worker in self.members:
            gap = self._interrupt(RECOVERY)
            # A survivor may have reported its broken group before the loss, which is the real cause, was known.
            gap.cause = gap.cause if gap.failures else entry.message or entry.why or gap.cause
            gap.failures += 1
            if ends_worker(entry, self.calls_again, is_member=True):
                self.members.discard(entry.worker)
                self.stragglers.discard(entry.worker)

    def _formed(self, entry: Entry) -> None:
        self._interrupt(ENDING if self._is_stopping or entry.purpose == FINISH else RESCALING)
        self.members, self._ready = set(members_in(entry)), self.clock.now
        self.stragglers &= self.members
        if entry.purpose == TRAIN:
            if self._gap is not None and self._gap.use == ENDING:  # a stage was lost after the last step
                self._close_gap(self.clock.now)
                self._interrupt(RECOVERY)
            self.rescales += self._size not in (0, len(self.members))
            self._size = len(self.members)

    def _restored(self, entry: Entry) -> None:
        if entry.level or entry.step:
            self._note_source(entry.level or ROOT)
        if not entry.rank:
            self._ready = self.clock.now
            self._go_to(entry.step)
            if entry.step and (entry.level or ROOT) == ROOT:
                self.saved_step = entry.step

    def _go_to(self, step: int) -> None:
        if self._gap is not None:
            self._gap.steps_lost = max(self._gap.step - step, 0)
        self.step, self._furthest = step, max(self._furthest, step)

    def _note_source(self, source: str) -> None:
        if source in SOURCES:
            self.restores[source] += 1
            self._last_source = source
            if self._gap is not None:
                self._gap.sources.add(source)

    def _on_checkpoint(self, entry: Entry) -> None:
        self.checkpoints.update(levels := levels_in(entry))
        self.clock.stall(entry.stall_seconds, self._work if entry.step < self.step else None)
        self._note_metrics(entry)
        if entry.event == "saved":
            self.saves, self.saved_step, self.save_seconds = self.saves + 1, entry.step, entry.seconds
        elif levels:
            self.snapshots += 1
        else:
            self.skipped_snapshots += 1

    def _note_metrics(self, entry: Entry) -> None:
        for name, value in entry.metrics.items():
            if (number := number_in(value)) is not None and (name in self.metrics or len(self.metrics) < _MAX_METRICS):
                self.metrics[name] = number


def members_in(entry: Entry) -> list[int]:
    return [number for number in entry.workers if isinstance(number, int)] if isinstance(entry.workers, list) else []


def levels_in(entry: Entry) -> list[str]:
    return [level for level in LEVELS if level in (entry.levels or ()) or (level, entry.event) == (ROOT, "saved")]


def ends_worker(failure: Entry, calls_again: bool, is_member: bool) -> bool:
    """Whether the worker's process is gone after this failure."""
    if failure.event == "error":
        return not (calls_again and is_member)
    return failure.event not in ("group stuck", "replica differs")
