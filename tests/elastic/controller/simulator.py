"""A cluster on a virtual clock, around the real controller. A seed decides everything.

`python -m tests.elastic.controller.simulator SEED` prints a transcript, and `... FIRST LAST` tries a range of seeds.
"""

import sys
from collections import defaultdict, deque
from heapq import heappop, heappush
from itertools import count, repeat
from random import Random

from tests.elastic.controller.chaos import SLOTS, Chaos, plan_of
from tests.elastic.controller.model_workers import Group, LoopWorker, RestartWorker
from tests.elastic.controller.referee import Referee
from waypost.elastic.controller.events import (
    End,
    FeelPulse,
    Heard,
    KillWorker,
    LaunchWorker,
    Log,
    Lost,
    PulseFelt,
    Send,
)
from waypost.elastic.controller.machine import Controller
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import LOOP
from waypost.elastic.protocol.messages import split_form

# Far coarser than the real tick and heartbeat, which only makes the controller slower to notice.
TICK_SECONDS = 2.0
DEADLINE_SECONDS = 1500.0


class Root:
    """A writer's saves end in order, and a new writer fences the others."""

    def __init__(self, world):
        self.world, self.history, self.failures = world, (), None
        self._writer, self._under_way = None, defaultdict(deque)

    def save(self, worker, history, new_writer):
        world = self.world
        if new_writer:
            self._writer = worker
        self._under_way[worker].append(history)
        world.chaos.visit(worker, "saving", seconds := world.rng.expovariate(0.7))
        world.after(seconds, self._end, worker)

    def _end(self, worker):
        if not worker.alive:
            return
        if worker.frozen:
            self.world.after(TICK_SECONDS, self._end, worker)
            return
        history = self._under_way[worker].popleft()
        if worker is not self._writer:
            worker.send(messages.Saved(len(history), error="fenced"))
        elif self.failures or self.world.plan.root_is_down:
            self.failures = self.failures and self.failures - 1
            worker.send(messages.Saved(len(history), error="the root is down"))
        else:
            self.history = history
            worker.send(messages.Saved(len(history), 0.1))


class World:
    def __init__(self, seed, plan_of=plan_of):
        self.seed, self.rng, self.now = seed, Random(seed), 0.0
        self.plan = plan_of(self.rng)
        self.chaos, self.referee, self.root = Chaos(self), Referee(self), Root(self)
        self.controller, self.end = Controller(self.plan.policy, 0.0), None
        self.workers, self.groups, self.snapshot = {}, {}, ((), set())
        # Each node's free slots, and what each worker that has no place yet must avoid.
        self.nodes, self.pending, self._node_numbers = {}, {}, count()
        self.node_slots, self._slowness = self.rng.choice([1, 2, 3, 6]), self.rng.choice([0.002, 0.02, 0.15])
        self._queue, self._order, self._arrivals, self._batch, self._transcript = [], count(), {}, [], []
        self._due = None
        self._batches = self.rng.random() < 0.5
        for _ in range(SLOTS // self.node_slots):
            self.after(self.rng.choice([0, 0, 0, 5]), self.add_node, self.node_slots)
        self.after(0, self._tick)

    def run(self):
        try:
            while self.end is None:
                self.now, _, call, arguments = heappop(self._queue)
                assert self.now < DEADLINE_SECONDS, "the job is wedged"
                call(*arguments)
        except Exception as error:
            raise AssertionError(f"seed {self.seed}: {error!r}\n{self.transcript()}") from error
        return self

    def transcript(self):
        lines = [f"{now:9.3f}  {_line_of(item)}" for now, item in self._transcript]
        return "\n".join([str(self.plan), *lines])

    def note(self, item):
        self._transcript.append((self.now, item))

    def after(self, seconds, call, *arguments):
        heappush(self._queue, (self.now + seconds, next(self._order), call, arguments))

    def latency(self):
        return self.rng.random() ** 3 * self._slowness * 5

    def _post(self, channel, call, item):
        """Each channel keeps its order, and no two keep theirs with each other."""
        at = self._arrivals[channel] = max(self._arrivals.get(channel, 0), self.now + self.latency())
        heappush(self._queue, (at, next(self._order), call, (item,)))

    def to_controller(self, number, message):
        self._post(("from", number), self._arrive, message if number is None else Heard(number, message))

    def _arrive(self, event):
        self.note(event)
        self._batch.append(event)
        if not self._batches or type(event) is PulseFelt:
            self._handle()
        elif len(self._batch) == 1:
            self.after(self._slowness, self._handle)

    def _tick(self):
        beating = [worker for worker in self.workers.values() if worker.alive and not worker.is_mute]
        self._batch += [Heard(w.number, w.beat()) for w in beating]
        self._handle()
        self.after(TICK_SECONDS, self._tick)

    def _handle(self):
        events, self._batch = self._batch, []
        for event in events:
            if type(event) is not Heard or type(event.message) is not messages.Beat:
                self.referee.hears(event)
        for action in self.controller.handle(events, self.now):
            self.note(action)
            self.referee.sees(action)
            if self.end is None:
                self._do(action)
        if self._due != self.controller.due < self.now + TICK_SECONDS:
            self._due = self.controller.due
            heappush(self._queue, (self._due, next(self._order), self._wake, (self._due,)))

    def _wake(self, due):
        if due == self._due:
            self._due = None
            self._handle()

    def feel_pulse(self, worker):
        if worker.alive and not worker.frozen:
            self.after(self.rng.random() * 0.03, self._arrive, PulseFelt(worker.number))

    def _do(self, action):
        match action:
            case Send(numbers, message):
                if type(message) is messages.Form:
                    self.groups[message.generation] = group = Group(message, [self.workers[n] for n in numbers])
                    group.broken = not all(worker.alive for worker in group.workers) and self.rng.random() < 0.5
                for number, part in (
                    split_form(message) if type(message) is messages.Form else zip(numbers, repeat(message))
                ):
                    self._post(("to", number), self.workers[number].take, part)
            case FeelPulse(numbers):
                for number in numbers:
                    self.feel_pulse(self.workers[number])
            case LaunchWorker(number, avoid):
                self.pending[number] = avoid
                self._place()
            case KillWorker(number) if self.pending.pop(number, None) is None:
                self.kill(self.workers[number], 0)
            case End():
                self.end = action

    def add_node(self, slots):
        self.nodes[node := f"n{next(self._node_numbers)}"] = slots
        self.note(f"node {node} comes with {slots} slot(s)")
        self._place()

    def lose_node(self, node, unnoticed_seconds):
        self.note(f"node {node} goes")
        self.nodes.pop(node, None)
        for worker in list(self.workers.values()):
            if worker.node == node:
                self.kill(worker, unnoticed_seconds)

    def _place(self):
        for number, avoid in list(self.pending.items()):
            if roomy := [node for node, slots in self.nodes.items() if slots and node not in avoid]:
                del self.pending[number]
                self.nodes[node := self.rng.choice(roomy)] -= 1
                self.workers[number] = worker = self.new_worker(number, node)
                worker.send(messages.Hello(number, node, node, node, 1000 + number))
                self.after(0, worker.resume)

    def new_worker(self, number, node):
        return (LoopWorker if self.plan.policy.mode == LOOP else RestartWorker)(self, number, node)

    def kill(self, worker, unnoticed_seconds):
        if not worker.alive:
            return
        worker.alive = False
        lost = Lost(worker.number, "its process has ended")
        # The end of its connection comes after all that it has said, but Ray's word need not.
        if self.rng.random() < 0.8:
            self.after(unnoticed_seconds, self._post, ("from", worker.number), self._arrive, lost)
        else:
            self.after(unnoticed_seconds, self._arrive, lost)
        if worker.group and not unnoticed_seconds:
            worker.group.break_up()
        if worker.node in self.nodes:
            self.nodes[worker.node] += 1
            self.after(0.5, self._place)

    def newest(self):
        """In restart mode, what a program would restore."""
        history, nodes = self.snapshot
        return max(self.root.history, history if nodes & self.nodes.keys() else (), key=len)


def _line_of(item):
    match item:
        case Heard(number, message):
            return f"{number} says {_brief(message)}"
        case Send(numbers, message):
            return f"    to {list(numbers)}: {_brief(message)}"
        case Log(kind, fields):
            return f"    log {kind}: " + " ".join(f"{name}={value}" for name, value in fields.items())
    return f"    {item}" if isinstance(item, LaunchWorker | KillWorker | End) else str(item)


def _brief(message):
    values = {name: getattr(message, name) for name in message.__struct_fields__}
    told = [f"{name}={value}" for name, value in values.items() if value or type(value) is int]
    return f"{type(message).__name__}({', '.join(told)})"


def replay(world_of):
    first, *last = map(int, sys.argv[1:])
    for seed in range(first, last[0] + 1) if last else ():
        try:
            world_of(seed).run()
        except AssertionError as failure:
            print(str(failure).partition("\n")[0])
    if not last:
        print(world_of(first).run().transcript())


if __name__ == "__main__":
    replay(World)
