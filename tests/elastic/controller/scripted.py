"""A controller whose workers do just what a test says, and otherwise answer at once and beat four times a second."""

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
from waypost.elastic.protocol.config import LOOP, JobPolicy


class Script:
    """Each worker is on a node of its own, such as "n3", unless `start` is told otherwise."""

    def __init__(self, least, most=None, started=None, **options):
        self.policy = JobPolicy(least, most or least, **options)
        self.controller, self.now, self.end = Controller(self.policy, 0.0), 0.0, None
        # Those that wait for a place, with the nodes to avoid; and each started one's step, if it has one.
        self.pending, self.holds = {}, {}
        self.members, self.generation, self.step_number, self.durable = [], 0, 0, 0
        self.beats, self.silent, self.deaf = {}, set(), set()
        # What each says to a probe, if not that it is excused; and the silent ones that have no pulse either.
        self.does, self.frozen = {}, set()
        self.logs, self.sent = [], []
        self.tell()
        self.start(started)

    def tell(self, *events):
        answers = []
        for action in self.controller.handle(events, self.now):
            match action:
                case LaunchWorker(number, avoid):
                    self.pending[number] = avoid
                case KillWorker(number):
                    self.pending.pop(number, None)
                    self.holds.pop(number, None)
                case Log(kind, fields, warning):
                    self.logs.append({"kind": kind, "time": self.now, "warning": warning, **fields})
                case FeelPulse(numbers):
                    answers += [PulseFelt(number) for number in numbers if number not in self.frozen]
                case Send(numbers, messages.Probe()):
                    heard = (number for number in numbers if number not in self.silent)
                    answers += [Heard(n, messages.Doing(self.does.get(n, messages.EXCUSED))) for n in heard]
                case Send(numbers, message):
                    self.sent.append((list(numbers), message))
                    answers += self._answers([number for number in numbers if number not in self.deaf], message)
                case End():
                    self.end = action
        if answers:
            self.tell(*answers)

    def say(self, number, message):
        self.tell(Heard(number, message))

    def _answers(self, numbers, message):
        answers = []
        for number in numbers:
            match message:
                case messages.RestoreState():
                    self.holds[number] = self.durable
                    answers.append(Heard(number, messages.Ready(self.durable)))
                case messages.Form(generation, purpose, members, _, step) if self.policy.mode == LOOP:
                    is_source = self.holds[number] is not None and members.index(number) in message.sources
                    self.members, self.generation, self.step_number, self.holds[number] = (
                        members,
                        generation,
                        step,
                        step,
                    )
                    answers.append(Heard(number, messages.Joined(generation, 0 if is_source else 100)))
                    answers += [] if purpose == messages.TRAIN else [Heard(number, messages.Ready(step))]
                case messages.Form(generation, _, members):
                    self.members, self.generation = members, generation
                case messages.Commit(_, step):
                    self.holds[number] = self.step_number = step + 1
                    answers += [Heard(number, messages.Ready(step + 1))] if message.regroup else []
                case messages.Revoke() if number in self.holds:
                    answers.append(Heard(number, messages.Ready(self.holds[number])))
        return answers

    def start(self, count=None, node=None, ready=True):
        numbers = list(self.pending)[:count]
        for number in numbers:
            del self.pending[number]
            self.holds[number] = None
        self.tell(*(Heard(n, messages.Hello(n, *[node or f"n{n}"] * 3, 1000 + n)) for n in numbers))
        self.tell(*(Heard(number, messages.Ready()) for number in numbers if ready))
        return numbers

    def kill(self, *numbers):
        self.tell(*(Lost(number, "it was killed") for number in numbers))

    def wait(self, seconds, beat=0.25, moving=()):
        """It stops early if the job ends."""
        until = self.now + seconds
        while self.now < until and self.end is None:
            self.now = min(self.now + beat, until)
            for number in moving:
                self.doing(number, self.beats[number].phase)
            idle = messages.Beat(messages.BETWEEN_STEPS, 0)
            self.tell(*(Heard(n, self.beats.get(n, idle)) for n in self.holds if n not in self.silent))

    def doing(self, number, phase, **fields):
        self.beats[number] = messages.Beat(phase, len(self.logs) + int(self.now * 1000) + 1, **fields)

    def step(self, times=1, seconds=0.5, paces=None, digests=None):
        """`paces` has, by worker, the seconds for one of its four microbatches."""
        for _ in range(times):
            self.wait(seconds, beat=max(seconds / 100, 0.5))
            votes = {n: (4 * (paces or {}).get(n, 0.1), (digests or {}).get(n, "")) for n in self.members}
            head = self.generation, self.step_number, 4
            self.tell(*(Heard(n, messages.Vote(*head, spent, digest=digest)) for n, (spent, digest) in votes.items()))

    def save(self, error=""):
        """The writer answers the last order to save."""
        (writer, *_), order = self.saves[-1]
        self.durable = self.durable if error else order.step
        self.say(writer, messages.Saved(order.step, error=error))

    @property
    def saves(self):
        orders = [(numbers, getattr(message, "save", message)) for numbers, message in self.sent]
        return [(numbers[:1], order) for numbers, order in orders if isinstance(order, messages.Save)]

    def logged(self, kind, field=None):
        return [log[field] if field else log for log in self.logs if log["kind"] == kind]

    @property
    def worlds(self):
        return self.logged("formed", "workers")
