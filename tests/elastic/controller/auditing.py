"""The simulators' loops with audits, and devices that begin to flip a bit.

`python -m tests.elastic.controller.auditing SEED` prints a transcript. Odd seeds have sharded replicas.
"""

from dataclasses import replace

from msgspec import structs

from tests.elastic.controller import chaos
from tests.elastic.controller.model_workers import LoopWorker
from tests.elastic.controller.referee import Referee
from tests.elastic.controller.simulator import World, replay
from tests.elastic.sharded import simulator as sharded
from tests.elastic.sharded.model_workers import ShardWorker
from waypost import Guard
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import LOOP
from waypost.recovery import audits


class Auditing:
    """Mirrors waypost/elastic/worker/audits.py. It goes before a model worker among the bases."""

    audited, tries = (0, None), 0

    def send(self, message):
        super().send(structs.replace(message, tries=self.tries) if type(message) is messages.Vote else message)

    def vote(self, generation, number, digest):
        self.tries, last = 0, self.audited[1] if self.audited[0] == generation else None
        is_due = audits.is_due(self.world.plan.policy.guard.audit_every, number, last)
        while is_due:
            self.audited = generation, number
            self.enter(messages.COMMIT)
            self.send(messages.Audited(generation, number, self.tries, [self._result(number)]))
            self.world.chaos.visit(self, "voted", 0.02)
            retry = yield from self.receive(generation)
            assert (retry.generation, retry.step, retry.tries) == (generation, number, self.tries + 1)
            self.tries, is_due = retry.tries, bool(retry.audit)
            yield from self.busy("step", 0.1, messages.STEP)
        return (yield from super().vote(generation, number, digest))

    def _result(self, number):
        world = self.world
        rounding = self.rng.random() < world.noise and self.rng.randint(1, 3)
        digest = repr((rounding, world.is_wrong(self.number, number) and f"wrong on {self.number}"))
        return audits.Result(0, str(hash((self.history, self.flaw))), "", digest, (1.0,))


class Judging:
    """The invariants of audits. It goes before a referee among the bases."""

    def __init__(self, world):
        super().__init__(world)
        self.named, self.is_tied, self.audited = set(), False, None

    def _formed(self, form):
        if form.purpose == messages.TRAIN:
            assert self.named.isdisjoint(form.members), "a worker that failed its audit trains on"
        # A spare may join to break a tie, but never for a step.
        spare = self.policy.replica_size * self.is_tied
        self.most += spare
        super()._formed(form)
        self.most -= spare
        self.is_too_large, self.audited = len(form.members) > self.most, None

    def _committed(self, numbers, commit):
        world, every = self.world, self.policy.guard.audit_every
        assert not self.is_too_large, "a spare trains"
        assert self.audited is not None and commit.step - self.audited < every, "a round is too long"
        wrong = [number for number in numbers if world.is_wrong(number, self.audited)]
        flaws = {world.workers[number].flaw for number in numbers}
        is_decidable = 2 * len(wrong) < len(numbers) and not world.noise and len(flaws) == 1
        assert not (wrong and is_decidable and commit.step == self.audited), "a wrong worker passes its audit"
        super()._committed(numbers, commit)

    def _logged(self, kind, fields):
        if kind in ("audit", "audit failed"):
            self.audited = fields["step"]
        if kind == "audit failed":
            assert any(self.world.is_wrong(number, fields["step"]) for number in fields["workers"]), "all are sound"
        elif kind == "worker at fault":
            assert self.world.is_wrong(fields["worker"], fields["step"]), "a sound worker is named"
            self.named.add(fields["worker"])
            # Its state is dropped if another replica has it.
            if {*self.form.members} - self._with_partners(self.named):
                self.odd |= self.named & {*self.form.members}
        elif kind == "aborted" and "break the tie" in fields["why"]:
            self.is_tied = True
            self.kinds.add("tie")
        super()._logged(kind, fields)


class Audited:
    """It goes before a world among the bases."""

    def __init__(self, seed):
        super().__init__(seed, self._plan_of)
        rng, self.items = self.rng, 0
        self.referee = type("Referee", (Judging, self.referee_class), {})(self)
        self.noise = rng.choice([0, 0, 0, 0.05, 0.5])
        # By worker, the step from which it is wrong.
        workers = rng.sample(range(self.plan.policy.most + 1), rng.choice([0, 1, 1, 2]))
        self.wrong_from = {worker: rng.randrange(self.plan.total) for worker in workers}

    def is_wrong(self, worker, step):
        return worker in self.wrong_from and step >= self.wrong_from[worker]

    def _plan_of(self, rng):
        while (plan := self.usual_plan(rng)).policy.mode != LOOP or plan.gentle:
            pass
        plan.policy = replace(plan.policy, guard=Guard(audit_every=rng.choice([1, 3, 5])), wait_timeout=700)
        return plan

    def new_worker(self, number, node):
        return type("Worker", (Auditing, self.worker_class), {})(self, number, node)


class AuditedWorld(Audited, World):
    usual_plan, referee_class, worker_class = staticmethod(chaos.plan_of), Referee, LoopWorker


class AuditedShardedWorld(Audited, sharded.World):
    usual_plan, referee_class, worker_class = staticmethod(sharded.plan_of), sharded.ShardedReferee, ShardWorker


def world_of(seed):
    return (AuditedShardedWorld if seed % 2 else AuditedWorld)(seed)


if __name__ == "__main__":
    replay(world_of)
