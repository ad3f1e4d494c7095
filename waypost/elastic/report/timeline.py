"""What the report draws and lists, beside the totals. Times are the job's running seconds, as in `figures`."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from math import isfinite, nan
from typing import NamedTuple

from waypost.elastic.protocol.messages import TRAIN
from waypost.elastic.report.bad_steps import AT_FAULT, FINDINGS, is_finding
from waypost.elastic.report.entries import Entry, number_in
from waypost.elastic.report.figures import FAILURES, LEVELS, Figures, TrainingGap, ends_worker, levels_in, members_in

STARTING, IDLE, MEMBER, SLOW, LATE = "starting", "spare", "in the group", "straggling", "late"
FAILURE, RESCALE, INEXACT = "failure", "rescale", "inexact recovery"
MAX_NOTES, MAX_FINDINGS = 300, 50
_MAX_CURVES, _MAX_NAMES = 6, 64
# These are listed although they are no warnings.
_NOTED = {*FAILURES, "scaled", "layout", "layers lost", "worker retired", "straggler swapped", "straggler recovered"}
_NOTED |= {"worker back", "replica formed", "replica broken"}


class Curve:
    def __init__(self) -> None:
        self.times, self.values = array("d"), array("d")

    def add(self, time: float, value: float) -> None:
        self.times.append(time)
        self.values.append(value)


@dataclass
class RunSummary:
    job: str
    wall: float
    began: float
    ended: float
    first_step: int | None = None
    step: int = 0
    outcome: str = ""
    error: str = ""


@dataclass
class WorkerLane:
    """One worker's row in the chart."""

    run: int
    worker: int
    host: str = ""
    stage: int | None = None
    replica: int | None = None  # the last sharded replica that it was in
    states: list[tuple[float, str]] = field(default_factory=list)  # each lasts until the next; the last is ""
    failures: list[float] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)  # when it was found to have computed wrongly

    @property
    def state(self) -> str:
        return self.states[-1][1] if self.states else ""

    def enter(self, time: float, state: str) -> None:
        if state != self.state:
            self.states.append((time, state))


@dataclass
class Straggler:
    lane: WorkerLane
    began: float
    step: int
    ratio: float
    ended: float | None = None
    outcome: str = ""


class Mark(NamedTuple):
    time: float
    kind: str
    label: str = ""


class Timeline:
    def __init__(self, metric: str = "loss") -> None:
        self.metric = metric
        self.gaps: list[TrainingGap] = []
        self.figures = Figures(self.gaps.append)
        self.runs: list[RunSummary] = []
        # The job's own curve is under "", and those of `job.log` under their events' names.
        self.curves: dict[str, Curve] = {}
        self.not_finite = array("d")
        self.metric_names: set[str] = set()
        self.steps, self.saved_steps = Curve(), Curve()
        self.checkpoints = {level: array("d") for level in LEVELS}
        self.marks: list[Mark] = []
        self.lanes: list[WorkerLane] = []
        self.stragglers: list[Straggler] = []
        self.notes: deque[tuple[float, Entry]] = deque(maxlen=MAX_NOTES)  # only the newest
        # The guard's events, by kind and apart from the notes, so that a flood of one kind hides no other.
        self.finding_times = {kind: array("d") for kind in FINDINGS}
        self.findings = {kind: deque[tuple[float, Entry]](maxlen=MAX_FINDINGS) for kind in FINDINGS}
        self.note_count = self.unreadable = 0
        self._living: dict[int, WorkerLane] = {}
        self._slow: dict[int, Straggler] = {}

    def add(self, entry: Entry) -> None:
        figures = self.figures
        step, saved, rescales = figures.step, figures.saved_step, figures.rescales
        figures.add(entry)
        now = figures.clock.now
        if figures.runs > len(self.runs):
            self._end_lanes()
            self.runs.append(RunSummary(entry.job, entry.time, now, now))
            for curve in self.curves.values():
                curve.add(now, nan)
        run = self.runs[-1]
        run.ended, run.step = now, figures.step
        if figures.step != step:
            self.steps.add(now, figures.step)
        if entry.event == "step":
            run.first_step = entry.step if run.first_step is None else run.first_step
            self._plot("", entry.metrics, now)
            return
        if figures.saved_step != saved:
            self.saved_steps.add(now, figures.saved_step or 0)
        if figures.rescales != rescales:
            self.marks.append(Mark(now, RESCALE, str(len(figures.members))))
        if is_finding(entry):
            self.finding_times[entry.event].append(now)
            self.findings[entry.event].append((now, entry))
        elif entry.message or entry.event in _NOTED:
            self.notes.append((now, entry))
            self.note_count += 1
        self._follow(entry, now)
        if entry.worker is not None:
            self._follow_worker(entry, entry.worker, now)

    def end(self) -> None:
        self.figures.end_run()
        self._end_lanes()

    def _follow(self, entry: Entry, now: float) -> None:
        match entry.event:
            case "formed":
                members = set(members_in(entry))
                for number in sorted(members):
                    self._lane(number).enter(now, SLOW if number in self._slow else MEMBER)
                for number, lane in self._living.items():
                    if number not in members and lane.state not in (STARTING, LATE):
                        self._end_straggling(number, now, "left the group")
                        lane.enter(now, IDLE)
            case "layout" if isinstance(entry.workers, list):
                for stage, numbers in enumerate(entry.workers):
                    for number in numbers if isinstance(numbers, list) else ():
                        self._lane(number).stage = stage
            case "replica formed" if entry.purpose == TRAIN:
                for number in members_in(entry):
                    self._lane(number).replica = entry.replica
            case "saved" | "snapshot":
                for level in levels_in(entry):
                    self.checkpoints[level].append(now)
                # The metrics are from when the save was called, and not from when it was committed.
                self._plot("", entry.metrics, max(now - (entry.seconds or 0), self.runs[-1].began))
            case "user":
                self._plot(entry.name or "user", entry.fields, now)
            case "recovered":
                self.marks.append(Mark(now, INEXACT))
            case "ended":
                self.runs[-1].outcome, self.runs[-1].error = entry.outcome, str(entry.error)
            case kind if kind in FAILURES:
                self.marks.append(Mark(now, FAILURE))

    def _follow_worker(self, entry: Entry, number: int, now: float) -> None:
        if entry.event == "worker started":
            self._lane(number).host = entry.host
            self._lane(number).enter(now, STARTING)
        if entry.event == AT_FAULT:
            self._last_lane(number).faults.append(now)
        if (lane := self._living.get(number)) is None:
            return
        if entry.event in FAILURES:
            lane.failures.append(now)
        is_gone = entry.event in FAILURES and ends_worker(entry, self.figures.calls_again, lane.state != STARTING)
        if is_gone or entry.event == "worker retired":
            self._end_straggling(number, now, "left the job")
            self._living.pop(number).enter(now, "")
        elif entry.event in ("worker ready", "worker back"):
            lane.enter(now, IDLE)
        elif entry.event == "worker late":
            self._end_straggling(number, now, "was late")
            lane.enter(now, LATE)
        elif entry.event == "straggler" and number not in self._slow:
            self._slow[number] = Straggler(lane, now, entry.step, entry.ratio)
            self.stragglers.append(self._slow[number])
            lane.enter(now, SLOW)
        elif entry.event == "straggler swapped" and number in self._slow:
            self._slow[number].outcome = "swapped for a spare"
        elif entry.event == "straggler recovered" and number in self._slow:
            self._end_straggling(number, now, "recovered")
            lane.enter(now, MEMBER)

    def _lane(self, number: int) -> WorkerLane:
        if number not in self._living:
            self._living[number] = WorkerLane(len(self.runs), number)
            self.lanes.append(self._living[number])
        return self._living[number]

    def _last_lane(self, number: int) -> WorkerLane:
        """The worker's lane in this run, even if it has left the job."""
        past = (lane for lane in reversed(self.lanes) if (lane.run, lane.worker) == (len(self.runs), number))
        return self._living.get(number) or next(past, None) or self._lane(number)

    def _end_straggling(self, number: int, now: float, outcome: str) -> None:
        if straggler := self._slow.pop(number, None):
            straggler.ended, straggler.outcome = now, straggler.outcome or outcome

    def _end_lanes(self) -> None:
        for number, lane in self._living.items():
            self._end_straggling(number, self.runs[-1].ended, "slow to the end")
            lane.enter(self.runs[-1].ended, "")
        self._living = {}

    def _plot(self, name: str, numbers: dict[str, object], time: float) -> None:
        if (value := number_in(numbers.get(self.metric))) is None:
            if len(self.metric_names) < _MAX_NAMES:
                self.metric_names.update(key for key, found in numbers.items() if number_in(found) is not None)
            return
        if name not in self.curves and (not name or len(self.curves) < _MAX_CURVES):
            self.curves[name] = Curve()
        if name in self.curves:
            self.curves[name].add(time, value)
            if not isfinite(value):
                self.not_finite.append(time)
