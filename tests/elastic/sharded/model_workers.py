"""The workers of sharded replicas as coroutines on a virtual clock, with their root and their nodes' memory."""

from collections import Counter, deque

from tests.elastic.controller.gathering import Gathering
from tests.elastic.controller.model_workers import Abort, Bug, ModelWorker
from waypost.elastic.protocol import gathers, messages


class Disbanded(Exception):
    def __init__(self, fault=""):
        self.fault = fault


class Storage:
    """A save or snapshot begins once every rank has asked for it. A higher term fences the lower ones."""

    def __init__(self, world):
        self.world, self.history, self.failures = world, (), None
        self.snapshot, self.snapshot_nodes = (), set()
        self._writers, self._asked, self._under_way = {}, Counter(), {}

    def _has_all_ranks(self, worker, key, term):
        assert worker.holds and self._writers.setdefault(term, worker.team) is worker.team, "a term has two writers"
        self._asked[worker.team, key, worker.history] += 1
        return self._asked[worker.team, key, worker.history] % len(worker.team.workers) == 0

    def take_snapshot(self, worker, term):
        if self._has_all_ranks(worker, "snapshot", term) and term == max(self._writers):
            self.snapshot, self.snapshot_nodes = worker.history, {one.node for one in worker.team.workers}
            levels = ["node", "peer"][: len(self.snapshot_nodes)]
            fields = {"step": len(self.snapshot), "levels": levels, "healthy": True}
            worker.team.workers[0].send(messages.Note("snapshot", fields))

    def save(self, worker, term):
        if self._has_all_ranks(worker, "save", term):
            self._under_way.setdefault(worker.team, deque()).append(worker.history)
            self.world.chaos.visit(worker, "saving", seconds := self.world.rng.expovariate(0.7))
            self.world.after(seconds, self._end, worker.team)

    def _end(self, team):
        first = team.workers[0]
        if first.team is not team or not first.alive:
            return
        if any(worker.frozen for worker in team.workers):
            self.world.after(2, self._end, team)
            return
        history = self._under_way[team].popleft()
        if not all(worker.alive and worker.team is team for worker in team.workers):
            first.send(messages.Saved(len(history), error="a rank is gone"))
        elif self._writers[max(self._writers)] is not team:
            first.send(messages.Saved(len(history), error="fenced"))
        else:
            self.commit(first, history)

    def commit(self, reporter, history):
        if self.failures or self.world.plan.root_is_down:
            self.failures = self.failures and self.failures - 1
            reporter.send(messages.Saved(len(history), error="the root is down"))
        else:
            self.history = history
            reporter.send(messages.Saved(len(history), 0.1))

    def newest(self, workers):
        """What these workers can restore. Parity makes up for one node that they are not on."""
        absent = self.snapshot_nodes - {worker.node for worker in workers}
        is_readable = len(absent) < min(len(self.snapshot_nodes), 2)
        return max(self.history, self.snapshot if is_readable else (), key=len)


class ShardWorker(ModelWorker):
    def __init__(self, world, number, node):
        super().__init__(world, number, node)
        self.team, self.disbanded, self.shard, self.waits_in = None, 0, 0, ""
        self.fault, self.unsaved, self.has_joined, self.released = "", None, False, False

    def take(self, message):
        if type(message) is not messages.Disband:
            super().take(message)
            return
        self.disbanded = max(self.disbanded, message.replica)
        if self.waits:
            self.resume()

    def beat(self, step=None):
        counts = {"mesh": self.on_mesh} if self.team else {}
        return messages.Beat(self.phase, self.progress, counts, waits_in=self.waits_in)

    def _work(self):
        yield 3 * self.rng.random()
        while True:
            self.enter(messages.BETWEEN_STEPS)
            self.send(messages.Ready(self._step(), fault=self.fault, unsaved=self.unsaved))
            self.world.chaos.visit(self, "loose", 0.05)
            while type(order := (yield from self.receive())) is not messages.Assemble:
                pass
            self.team, self.fault, self.on_mesh, self.has_joined = self.world.teams[order.replica], "", 0, False
            try:
                yield from self.call(order) if order.purpose == messages.TRAIN else self.save_snapshot()
            except Disbanded as end:
                self.fault = end.fault
                if self.curse == "block" and not (self.released and end.fault):
                    yield from self.stand_still()
                yield self.rng.random() ** 4
            except Bug as bug:
                self.report(bug)
            self.leave_group(Abort())
            self.holds = self.holds and not self.released
            if order.purpose == messages.TRAIN:
                self.team.break_up()
            self.team, self.waits_in, root = None, "", self.world.root
            self.unsaved = self.unsaved if (self.unsaved or 0) > len(root.history) else None

    def _step(self):
        return len(self.history) if self.holds else None

    def check_team(self):
        if self.team and self.disbanded >= self.team.form.replica:
            raise Disbanded

    def busy(self, moment, longest, phase=None):
        yield from super().busy(moment, longest, phase)
        self.check_team()

    def receive(self, generation=None):
        while True:
            self.check_team()
            if self.inbox:
                return self.inbox.popleft()
            if generation is not None and self.revoked >= generation:
                raise Abort
            yield None

    def collective(self, key, phase):
        for seconds in super().collective(key, phase):
            self.check_team()
            yield seconds

    def with_partners(self):
        """A collective of the replica, which no `Revoke` ends. Some ranks may get through one that others do not."""
        team, self.on_mesh = self.team, self.on_mesh + 1
        team.arrived[self.on_mesh] += 1
        team.wake()
        while team.arrived[self.on_mesh] < len(team.workers) or (team.broken and self.rng.random() < 0.5):
            self.check_team()
            if team.broken and (team.arrived[self.on_mesh] == len(team.workers) or self.rng.random() < 0.7):
                raise Disbanded("connection closed")
            yield None

    def begin_step(self, generation):
        """All ranks of the replica begin the step, or none does."""
        team, key = self.team, (generation, len(self.history))
        self.enter(messages.RENDEZVOUS)
        self.waits_in = messages.STEP
        team.arrived[key] += 1
        team.wake()
        while key not in team.shared:
            self.check_team()
            if team.arrived[key] == len(team.workers) or self.revoked >= generation:
                team.shared[key] = self.revoked < generation
                team.wake()
            else:
                yield None
        self.waits_in = ""
        if not team.shared[key]:
            raise Abort

    def save_snapshot(self):
        root = self.world.root
        yield from self.busy("saving", 0.5, messages.PATIENT)
        yield from self.with_partners()
        if self is self.team.workers[0] and len(newest := root.newest(self.team.workers)) > len(root.history):
            root.commit(self, newest)
        self.unsaved = None

    def call(self, order):
        plan = self.world.plan
        self.holds, self.shard = self.holds and self.shard == order.position.rank, order.position.rank
        self.released, self.is_kept = False, self.holds
        yield from self.busy("set-up", 3, messages.SETUP)
        if plan.set_up_fails and len(self.world.referee.line) >= plan.bug_step:
            raise Bug("always")
        yield from self.with_partners()
        yield from self.loop()

    def loop(self):
        plan = self.world.plan
        while self.is_kept or not (self.holds and len(self.history) >= plan.total):
            if self.group is None:
                yield from self.await_orders(done=False)
            elif len(self.history) == plan.break_before or (
                (yield from self.step()) and len(self.history) == plan.break_after
            ):
                break
        self.leave_group()
        while self.holds and not self.released:
            yield from self.await_orders(done=True)
        yield from self.busy("finishing", 1)
        yield from self.with_partners()
        self.send(messages.Returned(0))
        yield from self.receive()
        raise AssertionError("a worker that has returned gets an order")

    def step(self):
        generation, number, plan = self.group.form.generation, len(self.history), self.world.plan
        digest = str(hash((self.history, self.shard, self.flaw))) if self.compare else ""
        try:
            yield from self.begin_step(generation)
            yield from self.compute()
            yield from self.with_partners()
            decision = yield from self.vote(generation, number, digest)
        except Abort as abort:
            self.fault = self.leave_group(abort)
            return False
        self.holds = False
        yield from self.busy("committed", 0.05, messages.BETWEEN_STEPS)
        yield from self.with_partners()  # as in clipping
        self.holds = True
        self.apply(decision)
        if self.group.workers[0] in self.team.workers:
            if decision.snapshot:
                self.world.root.take_snapshot(self, decision.term)
                self.unsaved = len(self.history)
            if decision.save:
                self.save(decision.save)
        if len(self.history) == plan.lone_call_step and self is self.group.workers[0]:
            self.on_mesh += 1
            while True:
                self.check_team()
                yield None
        yield from self.after_step()
        if decision.regroup:
            self.leave_group()
        return True

    def after_step(self):
        yield from ()

    def await_orders(self, done):
        self.enter(messages.BETWEEN_STEPS)
        self.send(messages.Ready(self._step(), done, self.fault, replica=self.team.form.replica))
        self.fault = ""
        self.world.chaos.visit(self, "ready", 0.02)
        while type(order := (yield from self.receive())) is messages.Save:
            self.save(order)
        yield from self.obey(order, done)

    def obey(self, order, done):
        if type(order) is messages.RestoreState:
            assert not self.has_joined, "an empty root would leave a trained state for step 0"
            assert not done
            yield from self.restore()
        elif type(order) is messages.Release:
            assert done and order.rank % len(self.team.workers) == self.shard
            self.released = True
        else:
            assert type(order) is messages.Form and not done, order
            yield from self.join(order)

    def restore(self):
        root, self.holds, self.is_kept = self.world.root, False, False
        yield from self.busy("restoring", 2, messages.SETUP)
        yield from self.with_partners()
        self.history, self.flaw = self.team.shared.setdefault("restored", root.newest(self.team.workers)), 0
        self.holds, saved = True, self.history == root.history
        self.unsaved = None if saved else len(self.history)
        if not self.shard:
            self.send(messages.Restored(0, len(self.history), "root" if saved else "node", saved=saved))

    def join(self, form):
        index, shard = divmod(form.position.rank, form.replica_size)
        assert shard == self.shard and form.sources
        self.holds = is_source = index in form.sources
        self.has_joined, self.is_kept, nbytes = True, False, 0
        self.group = self.world.groups[form.generation]
        if is_source:
            self.group.shared[shard, index] = self.history, self.flaw
        try:
            yield from self.busy("rendezvous", 0.1, messages.RENDEZVOUS)
            yield from self.collective("rendezvous", messages.RENDEZVOUS)
            if form.position.sources < form.position.size:
                yield from self.busy("heal", 0.3, messages.HEAL)
                yield from self.collective("heal", messages.HEAL)
        except Abort as abort:
            if fault := self.leave_group(abort):
                self.send(messages.Broken(form.generation, fault))
            self.team.shared[form.generation] = "failed"
        yield from self.with_partners()
        if form.generation in self.team.shared:
            self.leave_group(Abort())
            return
        if not is_source:
            (self.history,), flaws = map(
                set, zip(*(self.group.shared[shard, one] for one in form.sources), strict=True)
            )
            self.flaw, nbytes = flaws.pop() if len(flaws) == 1 else -sum(flaws), 100
            self.world.referee.odd.discard(self.number)
        self.holds, self.compare = True, form.compare
        assert len(self.history) == form.step
        self.send(messages.Joined(form.generation, nbytes))
        if form.snapshot_term:
            self.world.root.take_snapshot(self, form.snapshot_term)
        if form.purpose != messages.TRAIN:
            self.leave_group()

    def save(self, order):
        assert self.holds and order.step == len(self.history)
        self.world.root.save(self, order.term)


class GatheringShardWorker(Gathering, ShardWorker):
    def call(self, order):
        self.replies.clear()
        self.place = None
        yield from super().call(order)

    def busy(self, moment, *arguments):
        yield from (ShardWorker if moment == "committed" else Gathering).busy(self, moment, *arguments)

    def after_step(self):
        yield from super().busy("committed", 0)

    def ask(self, request):
        self.enter(messages.MEETING)
        self.send(request)
        while not self.replies:
            self.check_team()
            yield None
        reply = self.replies.popleft()
        assert type(reply) is not gathers.GatherRefused, reply
        return reply
