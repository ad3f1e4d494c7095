"""Workers as coroutines on a virtual clock. Each yields how long it is busy, or None to wait until it is woken.

In place of weights a worker has a history: for each step applied to its state, the generation that committed it.
"""

from collections import Counter, deque
from contextlib import suppress

from waypost.elastic.protocol import messages


class Abort(Exception):
    def __init__(self, fault=""):
        self.fault = fault


class Bug(Exception):
    pass


class Group:
    def __init__(self, form, workers):
        self.form, self.workers, self.arrived, self.broken = form, workers, Counter(), False
        # What the ranks have given each other, by collective.
        self.shared = {}

    def wake(self):
        for worker in self.workers:
            worker.wake_soon()

    def break_up(self):
        if not self.broken:
            self.broken = True
            self.wake()


class ModelWorker:
    def __init__(self, world, number, node):
        self.world, self.rng, self.number, self.node = world, world.rng, number, node
        self.inbox, self.revoked, self.paused, self.group = deque(), 0, 0, None
        self.phase, self.progress, self.collectives = messages.SETUP, 0, 0
        self.alive, self.frozen, self.waits, self.is_due = True, False, False, False
        # What it does at its next chance: "error", "hang", "block", "stall", "evaluate" or "hold_gil".
        self.curse = None
        self.holds_gil = self.is_probed = False
        self.history, self.flaw, self.holds = (), 0, False
        self.routine = self._work()

    def send(self, message):
        self.world.to_controller(self.number, message)

    @property
    def is_mute(self):
        return self.frozen or self.holds_gil

    def answer_probe(self):
        if self.is_probed and self.alive and not self.is_mute:
            self.is_probed = False
            own = messages.COMPUTING if self.phase == messages.STEP else messages.EXCUSED
            self.send(messages.Doing(messages.WAITING if self.phase in messages.WAITING_PHASES else own))

    def take(self, message):
        if type(message) is messages.Probe:
            self.is_probed = True
            self.answer_probe()
            return
        if type(message) is messages.Revoke:
            self.revoked = max(self.revoked, message.generation)
        elif type(message) is messages.Pause:
            self.paused = message.generation
        elif type(message) is not messages.SaveNext:
            self.inbox.append(message)
        if self.waits:
            self.resume()

    def wake_soon(self):
        if self.waits:
            self.waits = False
            self.world.after(self.world.latency(), self.resume)

    def resume(self):
        self.waits, self.is_due = False, self.frozen
        if self.alive and not self.frozen:
            if (seconds := next(self.routine)) is None:
                self.waits = True
            else:
                self.world.after(seconds, self.resume)

    def _work(self):
        try:
            yield from self.busy("set-up", 3, messages.SETUP)
            yield from self.run()
            yield from self.stand_still()
        except Bug as bug:
            yield from self.fail(bug)

    def fail(self, bug):
        self.report(bug)
        self.holds = False
        yield from self.stand_still()

    def report(self, bug, keeps_state=False):
        step = len(self.history) if self.holds else None
        self.send(messages.Failed(f"Bug: {bug}", f"traceback of {self.number}", step, keeps_state=keeps_state))

    def stand_still(self):
        while True:
            yield None

    def beat(self, step=None):
        return messages.Beat(self.phase, self.progress, {"all": self.collectives}, step)

    def enter(self, phase):
        self.phase, self.progress = phase, self.progress + 1

    def busy(self, moment, longest, phase=None):
        self.enter(phase or self.phase)
        seconds = self.rng.random() * longest
        self.world.chaos.visit(self, moment, seconds)
        yield seconds
        if (self.curse, moment) in (("stall", "step"), ("evaluate", "committed"), ("hold_gil", "committed")):
            self.holds_gil, self.curse = self.curse == "hold_gil", None
            yield 3
            self.holds_gil = False
            self.answer_probe()
        if self.curse == "error" and moment != "finishing":
            self.curse = None
            raise Bug("by chance")
        if self.curse == "hang" and moment != "finishing":
            yield from self.stand_still()

    def receive(self, generation=None):
        while not self.inbox:
            if generation is not None and self.revoked >= generation:
                raise Abort
            yield None
        return self.inbox.popleft()

    def collective(self, key, phase):
        """Some ranks may get through one that others do not."""
        group = self.group
        self.enter(phase)
        self.collectives += 1
        group.arrived[key] += 1
        if group.arrived[key] == len(group.workers):
            group.wake()
        while True:
            is_whole = group.arrived[key] == len(group.workers)
            if is_whole and (not group.broken or self.rng.random() < 0.5):
                return
            if self.revoked >= group.form.generation:
                raise Abort
            if group.broken and (is_whole or self.rng.random() < 0.7 or self is group.workers[0]):
                raise Abort("connection closed")
            yield None

    def rendezvous(self, form):
        self.group = self.world.groups[form.generation]
        yield from self.busy("rendezvous", 0.1, messages.RENDEZVOUS)
        yield from self.collective("rendezvous", messages.RENDEZVOUS)

    def leave_group(self, abort=None):
        if abort and self.group:
            self.group.break_up()
        self.group = None
        return abort.fault if abort else ""

    def compute(self):
        yield from self.busy("step", 0.8, messages.STEP)
        if len(self.history) == self.world.plan.bug_step:
            raise Bug("always")

    def apply(self, decision):
        self.history, self.compare = (*self.history, decision.generation), decision.compare

    def vote(self, generation, number, digest):
        """Reduce and vote until the step is committed."""
        decision, turn = None, 0
        while type(decision) is not messages.Commit:
            yield from self.collective((number, turn := turn + 1), messages.REDUCE)
            self.enter(messages.COMMIT)
            self.world.referee.voting(self, generation)
            self.send(messages.Vote(generation, number, digest=digest, stale=self.rng.random() < 0.01))
            self.world.chaos.visit(self, "voted", 0.02)
            decision = yield from self.receive(generation)
            assert (decision.generation, decision.step) == (generation, number)
        return decision


class LoopWorker(ModelWorker):
    """It mirrors waypost/elastic/data_parallel/loop.py."""

    def run(self):
        self.fault, self.released, self.compare = "", False, False
        yield from self.loop()

    def loop(self):
        plan = self.world.plan
        while not (self.holds and len(self.history) >= plan.total):
            if self.group is None:
                yield from self.await_orders(done=False)
            elif len(self.history) == plan.break_before:
                break
            else:
                committed = yield from self.step()
                if committed and len(self.history) == plan.break_after:
                    break
        self.leave_group()
        while self.holds and not self.released:
            yield from self.await_orders(done=True)
        yield from self.busy("finishing", 1)
        self.send(messages.Returned(0))

    def fail(self, bug):
        if self.holds and self.phase == messages.STEP:
            self.report(bug, keeps_state=True)
            self.leave_group(Abort())
            with suppress(Bug):
                while True:
                    yield from self.await_orders(done=False)
        yield from super().fail(bug)

    def step(self):
        generation, number = self.group.form.generation, len(self.history)
        digest = str(hash((self.history, self.flaw))) if self.compare else ""
        try:
            yield from self.compute()
            decision = yield from self.vote(generation, number, digest)
        except Abort as abort:
            self.fault = self.leave_group(abort)
            return False
        self.apply(decision)
        yield from self.busy("committed", 0.05, messages.BETWEEN_STEPS)
        if decision.save and self.group.workers[0] is self:
            self.save(decision.save)
        if decision.regroup:
            self.leave_group()
        return True

    def await_orders(self, done):
        self.enter(messages.BETWEEN_STEPS)
        self.send(messages.Ready(len(self.history) if self.holds else None, done, self.fault))
        self.fault = ""
        self.world.chaos.visit(self, "ready", 0.02)
        while type(order := (yield from self.receive())) is messages.Save:
            self.save(order)
        yield from self.obey(order, done)

    def obey(self, order, done):
        if type(order) is messages.RestoreState:
            assert not self.history, "an empty root would leave a trained state for step 0"
            self.history, self.flaw = self.world.root.history, 0
            yield from self.busy("restoring", 2, messages.SETUP)
            self.holds = True
        elif type(order) is messages.Release:
            assert done
            self.released = True
        else:
            assert type(order) is messages.Form and not done, order
            yield from self.join(order)

    def join(self, form):
        is_source, nbytes = form.position.rank < form.position.sources, 0
        try:
            yield from self.rendezvous(form)
            if form.position.sources < form.position.size:
                if is_source:
                    self.group.shared[self.number] = self.history, self.flaw
                yield from self.busy("heal", 0.3, messages.HEAL)
                yield from self.collective("heal", messages.HEAL)
        except Abort as abort:
            self.fault = self.leave_group(abort)
            return
        if not is_source:
            (self.history,), flaws = map(set, zip(*self.group.shared.values(), strict=True))
            self.flaw, nbytes = flaws.pop() if len(flaws) == 1 else -sum(flaws), 100
            self.world.referee.odd.discard(self.number)
        self.holds, self.compare = True, form.compare
        assert len(self.history) == form.step
        self.send(messages.Joined(form.generation, nbytes))
        if form.purpose != messages.TRAIN:
            self.leave_group()

    def save(self, order):
        assert self.holds and order.step == len(self.history)
        self.world.root.save(self, self.history, order.new_writer)


class RestartWorker(ModelWorker):
    """A program with a Checkpointer that takes a snapshot at each step, and a save at every fourth and the last."""

    def run(self):
        fault, unsaved = "", None
        while True:
            self.enter(messages.BETWEEN_STEPS)
            self.send(messages.Ready(fault=fault, unsaved=unsaved))
            form, fault, self.collectives = (yield from self.receive()), "", 0
            assert type(form) is messages.Form, form
            try:
                yield from self.rendezvous(form)
                yield from self.program(form)
                self.leave_group()
            except Abort as abort:
                fault = self.leave_group(abort)
                if self.curse == "block":
                    yield from self.stand_still()
            except Bug as bug:
                self.report(bug)
                self.leave_group(Abort())
            newest = self.world.newest()
            unsaved = len(newest) if len(newest) > len(self.world.root.history) else None

    def program(self, form):
        world, group = self.world, self.group
        self.history, self.holds = group.shared.setdefault("restored", world.newest()), True
        yield from self.busy("restoring", 0.5, messages.SETUP)
        if form.purpose == messages.SAVE_ONLY:
            yield from self.save()
            return
        self.send(messages.Restored(form.generation, len(self.history)))
        while (number := len(self.history)) < world.plan.total:
            yield from self.compute()
            group.shared[number] = group.shared.get(number) or self.paused == form.generation
            yield from self.collective(number, messages.STEP)
            self.history = (*self.history, form.generation)
            world.snapshot = self.history, {worker.node for worker in group.workers}
            self.send(self.beat(number + 1))
            if number % 4 == 3:
                yield from self.save()
            if group.shared[number]:
                return
        yield from self.save()
        yield from self.busy("finishing", 1)
        self.send(messages.Returned(form.generation))
        while self.revoked < form.generation:
            yield None

    def save(self):
        yield from self.busy("saving", 0.5)
        yield from self.collective(("save", self.collectives), messages.STEP)
        self.world.root.history = max(self.world.root.history, self.history, key=len)
        self.send(messages.Saved(len(self.history)))
