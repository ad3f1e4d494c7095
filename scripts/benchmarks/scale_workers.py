"""The controller with thousands of workers, who are simulated and answer at once.

What counts is the driver's work short of its sockets: decoding, the state machine, cutting and encoding.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import msgspec

from scripts.benchmarks.measure import ProcessorTime, judge, show
from waypost.elastic.controller.events import Draining, End, Event, Heard, KillWorker, LaunchWorker, Lost, Send
from waypost.elastic.controller.machine import Controller
from waypost.elastic.controller.watchdog import SLOW_STEPS
from waypost.elastic.protocol import messages, questions
from waypost.elastic.protocol.config import LOOP, RESTART, JobPolicy
from waypost.elastic.protocol.messages import ShareRelay, split_form
from waypost.elastic.protocol.plans import Copy, LayerInfo, LayerInventory, ModelDescription, StageReport

PIPELINE = "pipeline"
MODES = LOOP, RESTART, PIPELINE
_ON_A_NODE, _IN_A_POLL, _BEATS_IN_A_SECOND = 8, 32, 4
_BLUEPRINT = ModelDescription([LayerInfo("block", 1 << 20, 1 << 20, False)] * 18, [], 4, None, "")
_DECODER = msgspec.msgpack.Decoder(messages.Hello | messages.FromWorker)


class Cost(NamedTuple):
    work: float
    # Of the messages in both directions, and of the longest.
    nbytes: int
    longest: int


class Worker:
    def __init__(self, number: int, mode: str) -> None:
        self.number, self._mode, self._random = number, mode, random.Random(number)
        self.form: messages.Form | None = None
        self._step: int | None = None
        self._layers: list[int] = []
        self._version = 0, 0

    def start(self) -> list[Any]:
        node = self.number // _ON_A_NODE
        address = f"10.0.{node // 256}.{node % 256}"
        return [messages.Hello(self.number, f"{node:056x}", f"host-{node}", address, self.number), self._ready()]

    def vote(self) -> messages.Vote:
        """One in twenty is a straggler."""
        assert self.form is not None and self._step is not None
        seconds = self._random.uniform(0.9, 1.2) * (1 if self.number % 20 else 1.8)
        stage_report = StageReport({self.number: (1.0, 1.0)}, seconds=dict.fromkeys(self._layers[:-1], seconds))
        return messages.Vote(
            self.form.generation, self._step, 1, seconds, stage_report=stage_report if self._layers else None
        )

    def answer(self, message: messages.ToWorker) -> list[Any]:
        match message:
            case messages.RestoreState():
                self._step = 0
                return [self._ready()]
            case messages.Form():
                return self._join(message)
            case messages.Commit():
                self._step, self._version = message.step + 1, (message.step + 1, message.generation)
                return [self._leave()] if message.regroup else []
            case messages.Pause() | messages.Revoke() if self.form is not None:
                # A worker often sees its group break before it is told.
                return [self._leave("a peer has gone" if isinstance(message, messages.Revoke) else "")]
        return []

    def _join(self, form: messages.Form) -> list[Any]:
        self.form = form
        if self._mode == RESTART:
            return []
        is_filled, self._step = self._step != form.step, form.step
        if form.plan is None:
            layout = messages.Share(form.generation, "layout", bytes(16), is_from_all=True)
            return [messages.Joined(form.generation, int(is_filled)), layout]
        stage = next(at for at, ranks in enumerate(form.plan.layout.replicas) if form.position.rank in ranks)
        self._layers = [*form.plan.layout.stages[stage], len(_BLUEPRINT.layers)]
        self._version = next((m.version for makes in form.plan.rounds for m in makes if m.version), self._version)
        return [messages.Joined(form.generation, int(is_filled))]

    def _leave(self, fault: str = "") -> messages.Ready:
        self.form = None
        return self._ready(fault)

    def _ready(self, fault: str = "") -> messages.Ready:
        copies = [Copy(layer, self._version, True) for layer in self._layers]
        inventory = (
            LayerInventory(_BLUEPRINT, 1 << 16, 40000, 1 << 36, False, copies) if self._mode == PIPELINE else None
        )
        return messages.Ready(self._step, fault=fault, inventory=inventory)


class Job:
    """`meter` is entered around the driver's work."""

    def __init__(self, size: int, mode: str, meter: AbstractContextManager[Any]) -> None:
        self._size, self._mode, self._meter = size, mode, meter
        policy = JobPolicy(size // 2, size, mode=RESTART if mode == RESTART else LOOP, heartbeat_timeout=3600)
        self.controller, self._now = Controller(policy, 0.0), 0.0
        self.nbytes = self.longest = 0
        self._workers: dict[int, Worker] = {}
        self._launched: dict[int, Worker] = {}
        self._heard: deque[Event | tuple[int, bytes]] = deque()
        self._relay: ShareRelay | None = None

    @property
    def members(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.form is not None]

    def start(self) -> None:
        self._settle()
        self.join()

    def step(self) -> None:
        before = self.controller.state.step
        for worker in self.members:
            beat = messages.Beat(messages.STEP, before, {"all": 1}, before + 1)
            self._say(worker, [beat if self._mode == RESTART else worker.vote()])
        self._settle()
        assert self.controller.state.step == before + 1

    def beat_for_a_second(self) -> None:
        for progress in range(_BEATS_IN_A_SECOND):
            for worker in self._workers.values():
                self._say(worker, [messages.Beat(messages.STEP, progress)])
            self._settle(ticks=20 // _BEATS_IN_A_SECOND)

    def lose_a_tenth(self) -> None:
        self._heard += [Lost(worker.number, "it was killed") for worker in self.members[::10]]
        self._settle()
        assert len(self.members) == self._size - self._size // 10

    def drain_a_tenth(self) -> None:
        before = len(self.members)
        self._heard += [Draining(node) for node in [*self.controller.state.by_node][::10]]
        self._settle()
        if self._mode != RESTART:
            self.step()
        assert 0.85 * before < len(self.members) < 0.95 * before

    def join(self) -> None:
        launched, self._launched = self._launched, {}
        self._workers |= launched
        for worker in launched.values():
            self._say(worker, worker.start())
        self._settle()
        if self._mode != RESTART and len(self.members) < self._size:
            self.step()
        assert len(self.members) == self._size

    def tell_status(self) -> None:
        with self._meter:
            self.nbytes += len(msgspec.msgpack.encode(questions.Answer(self.controller.status())))

    def wait_a_minute(self) -> None:
        """After many losses the controller holds off from growing."""
        self._now += 61

    def _say(self, worker: Worker, messages: Iterable[Any]) -> None:
        self._heard += [(worker.number, self._encoded(message, 1)) for message in messages]

    def _encoded(self, message: Any, copies: int) -> bytes:
        data = msgspec.msgpack.encode(message)
        self.nbytes, self.longest = self.nbytes + copies * len(data), max(self.longest, len(data))
        return data

    def _settle(self, ticks: int = 2) -> None:
        for _ in range(ticks):
            self._now += 0.06
            self._poll()
            while self._heard:
                self._poll()

    def _poll(self) -> None:
        batch = [self._heard.popleft() for _ in range(min(_IN_A_POLL, len(self._heard)))]
        sent: list[tuple[Iterable[int], Any]] = []
        with self._meter:
            events = [Heard(one[0], _DECODER.decode(one[1])) if type(one) is tuple else one for one in batch]
            for event in events:
                if isinstance(event, Heard) and isinstance(event.message, messages.Share) and self._relay:
                    sent += [(self._relay.members, relayed) for relayed in self._relay.relay(event.message)]
            actions = self.controller.handle(events, self._now)
            for numbers, message in (action for action in actions if isinstance(action, Send)):
                if isinstance(message, messages.Form):
                    self._relay = ShareRelay(message)
                    sent += [([number], part) for number, part in split_form(message)]
                else:
                    sent.append((numbers, message))
            for numbers, message in sent:
                self._encoded(message, len([*numbers]))
        for action in actions:
            assert not isinstance(action, End), action
            if isinstance(action, LaunchWorker):
                self._launched[action.worker] = Worker(action.worker, self._mode)
            elif isinstance(action, KillWorker):
                del self._workers[action.worker]
        for numbers, message in sent:
            for worker in filter(None, map(self._workers.get, numbers)):
                self._say(worker, worker.answer(message))


def costs(size: int, mode: str, meter: Any) -> dict[str, Cost]:
    """`meter.total` is the work so far."""
    job, found = Job(size, mode, meter), {}

    def take(label: str, happening: Callable[[], None]) -> None:
        before, job.nbytes, job.longest = meter.total, 0, 0
        happening()
        found[label] = Cost(meter.total - before, job.nbytes, job.longest)

    take("start", job.start)
    for _ in range(SLOW_STEPS + 1):
        job.step()
    take("a step", job.step)
    take("a second of heartbeats", job.beat_for_a_second)
    take("status", job.tell_status)
    take("a tenth are killed", job.lose_a_tenth)
    take("a tenth of the nodes drain", job.drain_a_tenth)
    job.wait_a_minute()
    take("their successors join", job.join)
    return found


def run(few: int = 1000, many: int = 10_000, repeats: int = 3) -> None:
    for mode in MODES:
        print(f"scale: {many:,} workers against {few:,}, {mode}", flush=True)
        runs = [[costs(size, mode, ProcessorTime()) for size in (few, many)] for _ in range(repeats)]
        for label in runs[0][0]:
            small, large = (min(pair[at][label] for pair in runs) for at in (0, 1))
            show(label, large.work, "s", f"{large.nbytes / many:.0f} bytes a worker, at most {large.longest:,} at once")
            judge("  time for each worker, against the small job's", large.work / small.work * few / many, "x", 2)
            judge("  bytes", large.nbytes / small.nbytes * few / many, "x", 1.2)
