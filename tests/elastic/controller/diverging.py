"""The simulators' loops with a trouble that the guard must roll back, amid all the usual faults.

In a history here a skipped step is its generation's negative, and a step that is left out is 0.
`python -m tests.elastic.controller.diverging SEED` prints a transcript. Odd seeds have sharded replicas.
"""

from dataclasses import replace
from math import nan

from msgspec import structs

from tests.elastic.controller import chaos
from tests.elastic.controller.miscomputing import Miscomputing
from tests.elastic.controller.model_workers import LoopWorker
from tests.elastic.controller.referee import Referee
from tests.elastic.controller.simulator import Root, World, replay
from tests.elastic.sharded import simulator as sharded
from tests.elastic.sharded.model_workers import ShardWorker, Storage
from waypost.elastic.controller.events import Send
from waypost.elastic.protocol import messages, rollbacks
from waypost.elastic.protocol.config import LOOP
from waypost.recovery.divergence import STREAK
from waypost.recovery.guard import Guard, GuardState

# A step's update puts NaN in the weights, or only where no loss shows it; some batches are bad, or all from there on.
TROUBLES = WEIGHTS, MOMENT, BATCHES, HOPELESS = "weights", "moment", "batches", "hopeless"


class BackInLoop(Exception):
    pass


def padded(history, stop):
    return history + (0,) * (stop - len(history))


class Rewinding(Miscomputing):
    """Mirrors the rollbacks of waypost/elastic/data_parallel/loop.py."""

    def __init__(self, *arguments):
        self.copies, self.guard, self.line, self.origin, self.was_vetoed = {}, None, 0, None, False
        self.left_in = None  # the line in which it broke out of its loop
        super().__init__(*arguments)

    def call(self, order):
        self.copies, self.left_in = self.copies if self.shard == order.position.rank else {}, None
        self.origin = None
        yield from super().call(order)

    def loop(self):
        while True:
            try:
                return (yield from super().loop())
            except BackInLoop:
                pass

    def send(self, message):
        if type(message) is messages.Ready and (message.replica or not self.world.plan.policy.sharded):
            message = structs.replace(message, restored=self.origin, has_left=self.left_in is not None)
            self.origin = None
        elif type(message) is messages.Saved and not message.error:
            message = structs.replace(message, facts={"healthy": self.world.root.was_finite})
        elif type(message) is messages.Note:
            healthy = not self.world.is_spoilt(self.world.root.snapshot)
            message = structs.replace(message, fields=message.fields | {"healthy": healthy})
        super().send(message)

    def check(self, is_sudden=False):
        if is_spoilt := self.world.is_spoilt(self.history):
            self.send(rollbacks.NotFinite(len(self.history), ["weight"], is_sudden))
        return not is_spoilt

    def _work_on(self, number, retry):
        world, size = self.world, self.world.plan.policy.replica_size
        if retry.tries == 1:
            self.check(is_sudden=True)
        self.was_vetoed = retry.tries > 0
        place = (self.group.workers.index(self) // size + retry.shift) % (len(self.group.workers) // size)
        is_bad = number in world.bad_batches or (world.trouble == WEIGHTS and world.is_spoilt(self.history))
        return range(place, place + 1), *[nan if is_bad else 1.0] * 2

    def apply(self, decision):
        known, self.guard, self.compare = self.guard, decision.history, decision.compare
        if self.guard.totals == known.totals:
            self.guard = structs.replace(self.guard, events=known.events)
        self.history += (-decision.generation if decision.skipped else decision.generation,)
        self.pass_left_out()
        if decision.check or decision.skipped or self.was_vetoed:
            self.check(is_sudden=True)
        self.keep_copies(decision.copies)

    def pass_left_out(self):
        self.history = padded(self.history, rollbacks.next_step(self.guard, len(self.history)))
        self.world.guards[self.history] = self.guard

    def keep_copies(self, order):
        if order is not None:
            self.copies = {version: copy for version, copy in self.copies.items() if version in order.keep}
            replica = self.group.workers.index(self) // self.world.plan.policy.replica_size
            if order.new is not None and replica in order.replicas and self.check():
                self.copies[order.new] = self.history, self.guard
                self.send(rollbacks.Copied(order.new))

    def await_orders(self, done):
        is_at_end = self.holds and len(self.history) >= self.world.plan.total
        if done and self.left_in is None:
            self.check()
            self.left_in = None if is_at_end else self.line
        yield from super().await_orders(done and self.left_in in (None, self.line))
        while self.left_in is not None and not self.holds:
            yield from super().await_orders(False)
        is_at_end = self.holds and len(self.history) >= self.world.plan.total
        if done and self.left_in is None and not self.released and (self.group or not is_at_end):
            raise BackInLoop

    def obey(self, order, done):
        root = self.world.root
        if type(order) is rollbacks.Survey:
            yield from self.close_saves()
            self.is_kept, self.has_joined = False, True
            if self.holds:
                self.check()
        elif type(order) is rollbacks.ListRoot:
            yield from self.busy("listing", 0.3, messages.PATIENT)
            if self.world.plan.root_is_down and self.rng.random() < 0.9:
                self.send(rollbacks.RootListing(error="the root is down"))
                return
            if order.plan is not None:
                self.world.referee.abandons(order.plan.to)
                root.abandon(order.plan.to, order.term)
            yield from self.busy("listed", 0.1)
            self.send(rollbacks.RootListing(root.steps()))
        elif type(order) is messages.RestoreState:
            yield from self.go_back(order)
        elif type(order) is messages.Form:
            assert self.left_in is None or order.purpose != messages.TRAIN, "it has left its loop, and is to train"
            if not self.is_source(order):
                self.holds = False
                yield from self.enter_line(order.line)
            assert self.line == order.line, "a source is of another line"
            self.guard = order.history
            yield from self.join(order)
            if self.group is not None:
                self.keep_copies(order.copies)
        else:
            yield from super().obey(order, done)

    def is_source(self, form):
        rank = form.position.rank
        return rank // form.replica_size in form.sources if form.replica_size else rank < form.position.sources

    def save(self, order):
        root = self.world.root
        is_fenced, root.term = order.term < root.term, max(root.term, order.term)
        super().save(structs.replace(order, new_writer=order.new_writer and not is_fenced))

    def close_saves(self):
        while self.world.root.is_busy_with(self):
            yield from self.busy("closing", 0.5, messages.PATIENT)

    def enter_line(self, line):
        if line != self.line:
            yield from self.close_saves()
            self.line, self.unsaved = line, None

    def go_back(self, order):
        root, is_sharded = self.world.root, self.world.plan.policy.sharded
        is_fresh = not self.has_joined if is_sharded else not (self.history or self.holds)
        self.holds = self.is_kept = False
        yield from self.enter_line(order.line)
        if order.copy is None:
            assert is_fresh or root.steps(), "an empty root would leave a trained state for step 0"
            if is_fresh:
                self.copies[0, 0] = (), GuardState()
                self.send(rollbacks.Copied((0, 0)))
            if is_sharded:
                self.team.shared.pop("restored", None)
                yield from self.restore()
            else:
                self.history, self.flaw = root.history, 0
                yield from self.busy("restoring", 2, messages.SETUP)
            self.guard = self.world.guards[self.history] if self.history else GuardState()
        elif order.copy in self.copies:
            yield from self.busy("refilling", 0.3, messages.SETUP)
            (self.history, self.guard), self.flaw = self.copies[order.copy], 0
        else:
            return
        self.origin, self.holds = rollbacks.Origin(len(self.history), self.guard, root.steps()), True
        self.guard = rollbacks.after_restore(self.guard, order.plan)
        self.pass_left_out()


class Branching:
    """A root that keeps every checkpoint until a rollback abandons it. It goes before a root among the bases."""

    def __init__(self, world):
        self.world, self.checkpoints, self.term = world, [], 0
        super().__init__(world)
        self.checkpoints = []  # the base's first `history` is no checkpoint

    @property
    def history(self):
        return self.checkpoints[-1] if self.checkpoints else ()

    @history.setter
    def history(self, history):
        if history:
            assert history not in self.world.referee.abandoned, "the root takes a step that has been abandoned"
        self.was_finite = not self.world.is_spoilt(history)
        self.checkpoints += [history] if self.was_finite else []

    def steps(self):
        return sorted({*map(len, self.checkpoints)})

    def abandon(self, step, term):
        self.checkpoints = [history for history in self.checkpoints if len(history) <= step]
        self._writer, self.snapshot, self.snapshot_nodes, self.term = None, (), set(), term
        getattr(self, "_writers", {})[term] = None

    def is_busy_with(self, worker):
        return bool(self._under_way.get(getattr(worker, "team", worker)))

    def newest(self, workers):
        return self.history if self.world.is_spoilt(self.snapshot) else super().newest(workers)


class Retracing:
    """The invariants of a rollback. It goes before a referee among the bases."""

    def __init__(self, world):
        super().__init__(world)
        self.abandoned, self.ranges, self.is_rolling_back = set(), [], False

    def abandons(self, step):
        self.abandoned |= {self.line[:stop] for stop in range(step + 1, len(self.line) + 1) if self.line[stop - 1]}

    def sees(self, action):
        if type(action) is Send and getattr(action.message, "copy", None):  # it may be for several replicas
            assert {*action.workers} == self._with_partners({*action.workers})
        else:
            super().sees(action)

    def _padded(self, line):
        for start, stop in sorted(self.ranges):
            line = padded(line, stop) if start <= len(line) else line
        return line

    def _holders(self, *arguments):
        """Nothing is owed to a state that is to be abandoned."""
        is_bad = self.is_rolling_back or self.world.is_spoilt(self.line)
        return [] if is_bad else super()._holders(*arguments)

    def _sent(self, numbers, message):
        if type(message) is messages.Retry:
            self.votes = {}
        elif type(message) is rollbacks.Survey:
            self.is_rolling_back = True
        elif type(message) is messages.Form:
            self.is_rolling_back = False
        elif type(message) is messages.Release:
            assert not self.world.is_spoilt(self.line), "a state that is not finite is released"
        super()._sent(numbers, message)

    def _committed(self, numbers, commit):
        assert not any(start <= commit.step < stop for start, stop in self.ranges), "a step that is left out is done"
        assert commit.skipped == (commit.step in self.world.bad_batches), "a step is skipped for bad weights"
        super()._committed(numbers, structs.replace(commit, snapshot=commit.snapshot or commit.regroup))
        self.line = self._padded((*self.line[:-1], -commit.generation if commit.skipped else commit.generation))

    def _logged(self, kind, fields):
        if kind == "rolled back" and "cause" in fields:
            self.ranges += [tuple(fields["left_out"])] if "left_out" in fields else []
            self.line, self.rollback_to, self.odd = self._padded(self.line[: fields["to"]]), None, set()
            assert not self.world.is_spoilt(self.line), "it goes back to a state that is not finite"
            self.kinds.add(f"rolled back: {fields['cause']}")
        elif kind == "restored":
            history = self.world.workers[fields["worker"]].history
            assert history not in self.abandoned, "it resumes from a step that has been abandoned"
            had, self.holders_at_restore = len(self.line), self.holders_at_restore * self.policy.saves
            self.line = self.line if self.policy.saves else ()
            super()._logged(kind, fields)
            self.rollback_to = fields["step"] if fields["step"] < had else None
        elif kind == "rolled back" and self.rollback_to is not None:
            self.rollback_to = None
        elif kind == "worker at fault":
            assert fields["cause"] == "weights", "a worker is named for what all have"
        else:
            super()._logged(kind, fields)

    def _ended(self, end):
        world, has_faults = self.world, self.world.chaos.done or self.plan.root_is_down
        if "no earlier state" in end.error or "is lost" in end.error.partition(";")[0]:
            assert has_faults, "it has nothing to go back to"
        elif "must roll back" in end.error:
            assert self.plan.root_is_down
        elif "no step has been good" in end.error:
            assert world.start == 0 and not any(entry > 0 for entry in world.root.history)
        elif "has diverged" in end.error:
            assert world.trouble == HOPELESS, "it gives up on a trouble that a rollback cures"
            if self.policy.saves and not has_faults:
                assert sum(entry > 0 for entry in world.root.history) == world.start, "the last good step is not saved"
        else:
            super()._ended(end)
        if end.finishers:
            lacking = {step for step, entry in enumerate(self.line) if entry <= 0}
            expected = world.bad_batches or {world.start}
            assert lacking == expected & {*range(len(self.line))}, "what is left out depends on the faults"


class Diverging:
    """It goes before a world among the bases."""

    def __init__(self, seed):
        self.computed, self.guards, self.trouble = {}, {}, None
        super().__init__(seed, self._plan_of)
        rng, total, self.items = self.rng, self.plan.total, 0
        self.referee = type("Referee", (Retracing, self.referee_class), {})(self)
        self.root = type("Root", (Branching, self.root_class), {})(self)
        self.trouble, self.start = rng.choice(TROUBLES), rng.randrange(total)
        stop = {BATCHES: self.start + STREAK, HOPELESS: total}.get(self.trouble, 0)
        self.bad_batches = {*range(self.start, stop)}

    def is_spoilt(self, history):
        return self.trouble in (WEIGHTS, MOMENT) and len(history) > self.start and history[self.start] > 0

    def _plan_of(self, rng):
        while (plan := self.usual_plan(rng)).policy.mode != LOOP or plan.gentle or plan.bug_step is not None:
            pass
        plan.policy = replace(plan.policy, guard=Guard(max_rollbacks=1), wait_timeout=400)
        plan.total, plan.lone_call_step = plan.total + rng.choice([0, 4, 12]), None
        plan.faults = {} if rng.random() < 0.15 else plan.faults
        for _ in range(rng.randint(0, 2) * bool(plan.faults)):
            moment = rng.choice(["closing", "listing", "listed", "refilling"])
            plan.faults[moment, rng.randint(1, 2)] = rng.choice(["kill", "kill", "kill_all", "freeze", "stop", "drain"])
        return plan

    def new_worker(self, number, node):
        return type("Worker", (Rewinding, self.worker_class), {})(self, number, node)


class DivergingWorld(Diverging, World):
    usual_plan, referee_class, worker_class, root_class = staticmethod(chaos.plan_of), Referee, LoopWorker, Root


class DivergingShardedWorld(Diverging, sharded.World):
    usual_plan, referee_class = staticmethod(sharded.plan_of), sharded.ShardedReferee
    worker_class, root_class = ShardWorker, Storage


def world_of(seed):
    return (DivergingShardedWorld if seed % 2 else DivergingWorld)(seed)


if __name__ == "__main__":
    replay(world_of)
