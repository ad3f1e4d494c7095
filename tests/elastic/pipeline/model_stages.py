"""A pipeline's workers and root on the virtual clock of tests/elastic/controller. They mirror waypost/elastic/pipeline.

In place of tensors, a layer has a `Content` that tells where its values came from.
"""

from collections import defaultdict, deque
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tests.elastic.controller.model_workers import Abort, Bug, ModelWorker
from waypost.elastic.protocol import messages as said
from waypost.elastic.protocol.plans import (
    AVERAGE,
    BUILD,
    COPY,
    KEEP,
    LOAD,
    TIE,
    Copy,
    LayerInventory,
    StageReport,
    StoredCheckpoint,
    is_abandoned,
)
from waypost.elastic.protocol.rollbacks import next_step
from waypost.recovery.guard import GuardState


class Content(NamedTuple):
    # The layer, the step and the generation that committed it; or for an average, its donors'.
    own: tuple
    # Of its tied parameter.
    tied: tuple


def trained(layer, step, generation):
    """At step 0, each factory has drawn the tied parameter for itself."""
    return Content((layer, step, generation), (step, generation if step else layer))


class Checkpoint(NamedTuple):
    stored: StoredCheckpoint
    contents: dict


class Root:
    """A save needs a part from every rank, and one that has them all may land after its generation has ended."""

    def __init__(self, world):
        self.world, self.checkpoints, self.damaged, self.verified = world, [], set(), set()
        self.failures, self.is_unreadable, self._epoch = None, False, 0
        self._parts, self.under_way = defaultdict(dict), defaultdict(deque)

    def survey(self, damaged):
        """The newest checkpoint, and why there is none."""
        is_unreadable, self.is_unreadable = self.is_unreadable, False
        whole = [one.stored for one in self.checkpoints if one.stored.url not in damaged]
        if is_unreadable or (self.checkpoints and not whole):
            return None, "the root cannot be read"
        return (whole[-1] if whole else None), ""

    def abandon_after(self, plan):
        self._epoch = self.world.referee.form.generation + 1
        self.checkpoints = [one for one in self.checkpoints if one.stored.step <= plan.to]

    def save(self, worker, step):
        world, form = self.world, worker.group.form
        self._epoch = max(self._epoch, form.generation)
        self._parts[form.generation, step][worker.rank] = worker.contents()
        if worker.rank == 0:
            stored = StoredCheckpoint(
                step, f"{form.generation}/{step}", worker.lineage, worker.metrics, worker.guard_state
            )
            self.under_way[form.generation].append(stored)
            world.chaos.visit(worker, "saving", seconds := world.rng.expovariate(0.7))
            world.after(seconds, self._end, worker, worker.group)

    def _end(self, writer, group):
        world, form, referee = self.world, group.form, self.world.referee
        if not writer.alive:
            return
        stored, error = self.under_way[form.generation][0], ""
        facts = {}
        parts, is_closed = self._parts[form.generation, stored.step], referee.closed >= form.generation
        is_whole = len(parts) == form.plan.layout.size
        if writer.frozen or not (is_whole or is_closed):
            world.after(0.5, self._end, writer, group)
            return
        if not is_whole or self._epoch > form.generation or (is_closed and world.rng.random() < 0.5):
            error = "cut short"
        elif self.failures or world.plan.root_is_down:
            self.failures, error = self.failures and self.failures - 1, "the root is down"
        elif referee.is_finite(parts.values()):
            self.checkpoints.append(Checkpoint(stored, referee.checked(parts.values(), stored)))
        else:
            facts = {"healthy": False}
        self.under_way[form.generation].popleft()
        writer.send(said.Saved(stored.step, 0.1, error, facts, line=form.line))
        group.wake()


class StageWorker(ModelWorker):
    def __init__(self, world, number, node):
        super().__init__(world, number, node)
        self.description, self.shared = world.description, len(world.description.layers)
        self.modules, self.versions = {self.shared: trained(self.shared, 0, 0)}, {}
        self.snapshots, self.newest, self.snapshot_is_due = {}, None, False
        self.at, self.rank, self.trained_as, self.own, self.held = 0, None, None, (), ()
        self.lineage, self.metrics, self.found, self.fault = [], {}, {}, ""
        self.has_left = self.has_returned = self.released = False
        self.interruption, self.tries, self.guard_state = None, 0, GuardState()

    def contents(self):
        return {layer: self.modules[layer] for layer in self.held}

    def report(self, bug, keeps_state=False):
        self.send(said.Failed(f"Bug: {bug}", "", self.at if self.holds else None, keeps_state=keeps_state))

    def fail(self, bug):
        if self.trained_as and self.world.plan.policy.saves and not self.released:
            if self.phase != said.STEP:
                self.versions, self.modules = {}, {}
            self.report(bug, keeps_state=True)
            self.has_left = True
            self.leave(Abort())
            with suppress(Bug):
                while True:
                    yield from self.await_orders(done=False)
        yield from super().fail(bug)

    def run(self):
        plan = self.world.plan
        while not self.released and not self.has_left:
            if self.holds and self.at >= plan.total:
                yield from self.finish()
            elif self.group is None:
                yield from self.await_orders(done=False)
            else:
                self.has_left = self.at == plan.break_before
                if not self.has_left and (decision := (yield from self.step())):
                    self.has_left = self.at + 1 == plan.break_after
                    yield from self.settle(decision)
        # In half of the runs the loop is left by sys.exit(0), and not by `break`.
        self.has_returned = self.has_left and self.world.seed % 2 == 0
        yield from self.finish()
        yield from self.busy("finishing", 1, said.BETWEEN_STEPS)
        self.send(said.Returned(0))

    def finish(self):
        while not self.released and (self.has_left or self.at >= self.world.plan.total):
            if self.group:
                yield from self.part(meets=True)
            yield from self.await_orders(done=True)

    def until(self, is_done, phase):
        """A dead peer shows only to one that sends to it, so a wait mostly ends with the controller's word."""
        self.enter(phase)
        while not is_done():
            if self.revoked >= self.group.form.generation:
                raise Abort
            if self.group.broken and self.rng.random() < 0.2:
                raise Abort("sending failed")
            yield None

    def post(self, key, value):
        self.group.shared[key] = value
        self.group.wake()

    def meet(self, key, phase):
        group = self.group
        group.arrived[key] += 1
        if group.arrived[key] == len(group.workers):
            group.wake()
        yield from self.until(lambda: group.arrived[key] == len(group.workers), phase)

    def step(self):
        form, number = self.group.form, self.at
        layout, self.newest, self.snapshot_is_due = form.plan.layout, {} if self.snapshot_is_due else None, False
        is_backed_up = len(layout.replicas) > 1 and self.world.plan.policy.takes_snapshots
        firsts = [ranks[0] for ranks in layout.replicas if is_backed_up]
        takers = firsts or [ranks[end] for ranks in layout.replicas for end in (0, -1)]
        if self.newest is not None and self.rank in takers:
            kept = [layer for layer in self.held if layer in self.own or layer == self.shared]
            self.keep(parts := {(layer, self.versions[layer]): self.modules[layer] for layer in kept})
            self.post(("snapshot", number, self.rank), parts)
        try:
            if self.interruption:
                raise self.interruption
            yield from self.busy("step", 0.8, said.STEP)
            if number == self.world.plan.bug_step and self.rank == layout.size - 1:
                raise Bug("always")
            yield from self.meet((number, self.tries), said.REDUCE)
            for first, keeper in zip(firsts, form.plan.backup_ranks, strict=False):
                if self.newest is not None and keeper == self.rank:
                    key = "snapshot", number, first
                    yield from self.until(lambda key=key: key in self.group.shared, said.REDUCE)
                    self.keep(self.group.shared[key])
            self.enter(said.COMMIT)
            self.world.referee.voted_with[self.number, form.generation] = self.contents()
            self.send(said.Vote(form.generation, number, stage_report=self.stage_report(), tries=self.tries))
            self.world.chaos.visit(self, "voted", 0.02)
            return (yield from self.receive(form.generation))
        except Abort as abort:
            self.leave(abort)

    def stage_report(self):
        return StageReport(
            {0: (self.at + 1, 1)} if self.rank == self.group.form.plan.layout.size - 1 else {},
            squares=dict.fromkeys(self.own, 1.0),
            seconds={layer: self.world.seconds[layer] for layer in self.own},
        )

    def keep(self, parts):
        self.snapshots |= parts
        self.newest |= parts

    def settle(self, decision):
        assert (decision.generation, decision.step) == (self.group.form.generation, self.at)
        yield from self.busy("committed", 0.05, said.BETWEEN_STEPS)
        try:
            if self.at % 3 == self.world.seed % 3:
                yield from self.meet(("evaluating", self.at), said.MEETING)
        except Abort as abort:
            self.interruption = abort
        known, new = self.guard_state, decision.history
        self.guard_state = replace(new, events=known.events) if new.totals == known.totals else new
        self.at, self.metrics, outcome = next_step(new, self.at + 1), decision.metrics, decision.outcome
        self.modules = {layer: trained(layer, self.at, decision.generation) for layer in self.held}
        self.versions = dict.fromkeys(self.held, (self.at, decision.generation))
        self.snapshots = {key: content for key, content in self.snapshots.items() if key[1] in outcome.kept}
        self.snapshot_is_due = outcome.snapshot
        self.lineage = self.lineage if outcome.lineage is None else outcome.lineage
        self.after_commit(decision)
        if decision.save:
            self.world.root.save(self, self.at)
        if decision.regroup:
            yield from self.part(meets=False)

    def after_commit(self, decision):
        pass

    def saves_over(self):
        under_way = self.world.root.under_way[self.group.form.generation]
        yield from self.until(lambda: not under_way, said.MEETING)

    def part(self, meets):
        try:
            if self.interruption:
                raise self.interruption
            yield from self.saves_over()
            if meets:
                yield from self.meet("leaving", said.MEETING)
        except Abort as abort:
            self.leave(abort)
        else:
            self.leave()

    def leave(self, abort=None):
        self.fault, self.interruption = self.leave_group(abort), None

    def await_orders(self, done):
        self.enter(said.BETWEEN_STEPS)
        copies = [Copy(*key, True) for key in self.versions.items()] + [Copy(*key, False) for key in self.snapshots]
        left = {"has_left": self.has_left, "has_returned": self.has_returned}
        inventory = LayerInventory(self.description, 4, 0, self.world.memory, False, copies, **left, **self.found)
        self.send(said.Ready(self.at, done, self.fault, inventory=inventory))
        self.fault, self.found = "", {}
        self.world.chaos.visit(self, "ready", 0.02)
        yield from self.follow((yield from self.receive()), done)

    def follow(self, order, done):
        if type(order) is said.RestoreState and order.verify:
            yield from self.busy("verifying", 1, said.SETUP)
            root, (part, parts) = self.world.root, order.share
            if order.verify in root.damaged and part == self.world.seed % parts:
                self.found["damaged"], self.found["root_error"] = order.verify, "a checksum is wrong"
            elif part == self.world.seed % parts:
                root.verified.add(order.verify)
        elif type(order) is said.RestoreState:
            self.found["stored"], self.found["root_error"] = self.world.root.survey(order.damaged)
            yield from self.busy("restoring", 1, said.SETUP)
        elif type(order) is said.Release:
            assert done
            self.released = True
        else:
            yield from self.join(order)

    def join(self, form):
        self.group, self.rank, plan = self.world.groups[form.generation], form.position.rank, form.plan
        assert not (self.has_left and form.purpose == said.TRAIN), "it cannot go back into its loop"
        assert not (self.has_returned and form.purpose == said.FINISH), "it has no code left to run"
        self.at, self.holds = self.at if self.has_left else form.step, True
        self.lineage, self.metrics, self.snapshot_is_due = plan.lineage, plan.metrics, plan.snapshot
        self.tries, self.guard_state, owes_save = 0, form.history, form.save is not None
        self.versions = {at: one for at, one in self.versions.items() if not is_abandoned(one, plan.rollbacks)}
        self.snapshots = {key: one for key, one in self.snapshots.items() if not is_abandoned(key[1], plan.rollbacks)}
        try:
            yield from self.busy("rendezvous" if form.purpose == said.TRAIN else form.purpose, 0.1, said.SETUP)
            for number, makes in enumerate(plan.rounds):
                yield from self.carry_out(number, makes)
            if self.rank < plan.layout.size:
                self.held = [layer for layer in self.world.stateful if self.rank in plan.layout.holders_of(layer)]
                self.own = next(
                    s for s, r in zip(plan.layout.stages, plan.layout.replicas, strict=True) if self.rank in r
                )
                self.after_joining()
                if owes_save:
                    owes_save = False
                    self.world.root.save(self, form.step)
                    yield from self.saves_over()
            self.send(said.Joined(form.generation))
            if form.purpose == said.FINISH:
                self.enter(said.MEETING)
                assert type((yield from self.receive(form.generation))) is said.Release
                self.released = True
        except Abort as abort:
            if owes_save and self.rank == 0:
                self.send(said.Saved(form.step, error="cut short"))
            self.leave(abort)
            return
        if form.purpose == said.TRAIN:
            self.trained_as = form.generation, self.rank
        elif form.purpose != said.FINISH:
            self.leave()

    def after_joining(self):
        pass

    def carry_out(self, number, makes):
        for make in makes:
            for position, (rank, layer, version) in enumerate((s.rank, s.layer, s.version) for s in make.sources):
                if rank == self.rank:
                    is_live = version is None or self.versions.get(layer) == version
                    content = self.modules[layer] if is_live else self.snapshots[layer, version]
                    self.post((number, make.rank, make.layer, position), content)
        if mine := [make for make in makes if make.rank == self.rank]:
            yield from self.busy("heal", 0.3, said.SETUP)
        for make in mine:
            keys, letters = [(number, self.rank, make.layer, at) for at in range(len(make.sources))], self.group.shared
            yield from self.until(lambda keys=keys, letters=letters: all(key in letters for key in keys), said.HEAL)
            if make.how == KEEP:
                self.snapshots[make.layer, make.sources[0].version] = letters[keys[0]]
                continue
            self.versions.pop(make.layer, None)
            self.modules[make.layer] = self.made(make, [letters[key] for key in keys])
            if make.version is not None:
                self.versions[make.layer] = make.version

    def made(self, make, got):
        if make.how == LOAD:
            root, url = self.world.root, self.group.form.plan.url
            if url in root.damaged and self.rng.random() < 0.5:
                self.found["damaged"], self.modules[make.layer] = url, None
                raise Abort("a checksum is wrong")
            return next(one for one in root.checkpoints if one.stored.url == url).contents[make.layer]
        if make.how == BUILD:
            return trained(make.layer, 0, 0)
        if make.how == TIE:
            return self.modules[make.layer]._replace(tied=got[0].tied)
        if make.how == AVERAGE:
            return Content((AVERAGE, *(content.own for content in got)), ())
        assert make.how == COPY
        return got[0]
