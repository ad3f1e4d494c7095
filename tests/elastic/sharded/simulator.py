"""The controller's simulator with sharded replicas: their plans, faults and invariants.

`python -m tests.elastic.sharded.simulator SEED` prints a transcript, and `... FIRST LAST` tries a range of seeds.
"""

from dataclasses import dataclass, fields, replace

from tests.elastic.controller import chaos, simulator
from tests.elastic.controller.model_workers import Group
from tests.elastic.controller.referee import Referee
from tests.elastic.sharded.model_workers import GatheringShardWorker, ShardWorker, Storage
from waypost.elastic.controller.events import Heard, KillWorker, Scale, Send
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import LOOP

FAULTS = "break_replica", "kill_partner", "kill_shard", "kill_across"
MOMENTS = chaos.MOMENTS | chaos.LOOP_MOMENTS | {"loose": 10, "set-up": 10, "evaluating": 20}


@dataclass
class Plan(chaos.Plan):
    set_up_fails: bool = False  # from `bug_step` on
    lone_call_step: int | None = None  # after which only rank 0 calls the model


def plan_of(rng):
    while (plain := chaos.plan_of(rng)).policy.mode != LOOP:
        pass
    plan, size = Plan(*(getattr(plain, field.name) for field in fields(plain))), rng.choice([1, 2, 2, 2, 3])
    for _ in range(0 if plan.gentle else rng.randint(0, 2)):
        moment = rng.choice(list(MOMENTS))
        plan.faults[moment, rng.randint(1, MOMENTS[moment])] = rng.choice(FAULTS)
    sizes = rng.choice([(), (), (), (size, 3 * size)])
    least, most = _bounds(rng, size, sizes)
    choices = {"spares": rng.choice([0, 0, 1, size, size + 1]), "snapshot_every": rng.choice([None, 2, 25])}
    plan.policy = replace(plan.policy, least=least, most=most, sharded=True, replica_size=size, sizes=sizes, **choices)
    plan.set_up_fails = plan.bug_step is not None and rng.random() < 0.5
    if size > 1 and not plan.gentle and rng.random() < 0.03:
        plan.lone_call_step = rng.randint(1, plan.total)
    return plan


def _bounds(rng, size, sizes):
    replicas = rng.choice(sizes) // size if sizes else rng.choice([1, 1, 2, 2, 3])
    return size * rng.randint(1, replicas), size * replicas


class ShardedChaos(chaos.Chaos):
    def scale(self, _):
        policy = self.plan.policy
        self.world.to_controller(None, Scale(*_bounds(self.rng, policy.replica_size, policy.sizes)))

    def break_replica(self, worker):
        if worker.team:
            worker.team.break_up()

    def block(self, worker):
        super().block(worker)
        self.break_replica(worker)

    def kill_partner(self, worker):
        self.kill(self.rng.choice(worker.team.workers) if worker.team else worker)

    def kill_shard(self, worker):
        for other in self._living():
            if other.shard == worker.shard and other.holds:
                self.kill(other)

    def kill_across(self, worker):
        """Every replica breaks, each at the next shard, so that none is whole and perhaps no shard is lost."""
        size = self.plan.policy.replica_size
        for index, first in enumerate(range(0, len(members := worker.group.workers if worker.group else ()), size)):
            self.kill(members[first + index % size])


class ShardedReferee(Referee):
    def __init__(self, world):
        super().__init__(world)
        self.size, self.replicas, self.assembled = self.policy.replica_size, {}, 0
        self.loose, self.ready = set(), set()

    def hears(self, event):
        super().hears(event)
        match event:
            case Heard(number, messages.Ready(replica=0)):
                self.loose.add(number)
            case Heard(number, messages.Ready()):
                self.ready.add(number)

    def sees(self, action):
        match action:
            case KillWorker(number) if self.world.workers.get(number) and self.world.workers[number].alive:
                self._gives_up_shard(number)
            case Send([number], messages.Assemble(replica, position, _, purpose)):
                assert replica in (self.assembled, self.assembled + 1), "a replica's number is used again"
                self.assembled, workers = replica, self.replicas.setdefault(replica, [])
                assert number in self.loose and position.rank == len(workers)
                self.loose.remove(number)
                workers.append(number)
                if purpose == messages.TRAIN and position.rank != self.world.workers[number].shard:
                    self._gives_up_shard(number)
            case Send(_, messages.Disband(replica)):
                del self.replicas[replica]
            case Send(numbers, messages.Save() | messages.RestoreState()):
                assert list(numbers) in self.replicas.values(), "the order is not for one whole replica"
        super().sees(action)

    def _gives_up_shard(self, number):
        # The controller cannot know of a death that it has not heard of.
        before = self._holders(lambda worker: worker.number in self.launched)
        after = self._holders(lambda worker: worker.number in self.launched - {number})
        is_safe = after or (self.policy.saves and self.has_saved(len(self.line))) or not self.line
        assert is_safe or not before or number in self.suspects, "it drops a shard's last copy"

    def _holders(self, counts=lambda worker: worker.alive):
        """The workers that have a shard of the job's state, if together they have all of it."""
        holders = [w for w in self.world.workers.values() if counts(w) and w.holds and w.history == self.line]
        holders = [worker for worker in holders if worker.number not in self.odd]
        return [worker.number for worker in holders] if len({w.shard for w in holders}) == self.size else []

    def _formed(self, form):
        super()._formed(form)
        self.ready -= {*form.members}
        for first in range(0, len(form.members), self.size):
            assert form.members[first : first + self.size] in self.replicas.values(), "a member's replica is not whole"
        assert len({rank % self.size for rank in form.sources}) == self.size, "a shard has no source"

    def _committed(self, numbers, commit):
        super()._committed(numbers, commit)
        if self.policy.saves and self.policy.snapshot_every and len(numbers) == self.size:
            assert commit.snapshot, "a lone replica's step is not protected"

    def _logged(self, kind, fields):
        if kind == "restored":  # what the others have kept no longer counts, even if it is of the same step
            self.odd = self.launched - self._with_partners({fields["worker"]})
        super()._logged(kind, fields)
        self.late -= self.ready  # a late worker's partner may have come out already

    def _ended(self, end):
        can_save = not self.plan.set_up_fails  # or no replica can be had for the last save
        if "on only some ranks" in end.error:
            assert self.plan.lone_call_step is not None, "a sound program is accused"
            if can_save and self.policy.saves and self._holders() and not self.plan.root_is_down:
                assert self.has_saved(self.steps()), "it gave up at a step that is not durable"
        elif can_save or not end.error:
            super()._ended(end)


class World(simulator.World):
    def __init__(self, seed, plan_of=plan_of):
        super().__init__(seed, plan_of)
        self.chaos, self.referee, self.root, self.teams = ShardedChaos(self), ShardedReferee(self), Storage(self), {}
        # How many items the program's sums and gathers have, if it has any.
        self.items, self.results = self.plan.lone_call_step is None and self.rng.choice([0, 0, 0, 1, 7]), {}
        for _ in range(chaos.SLOTS // self.node_slots):
            self.after(self.rng.choice([0, 0, 0, 5]), self.add_node, self.node_slots)

    def new_worker(self, number, node):
        return (GatheringShardWorker if self.items else ShardWorker)(self, number, node)

    def _do(self, action):
        match action:
            case Send([number], messages.Assemble() as order):
                team = self.teams.setdefault(order.replica, Group(order, []))
                team.workers.append(self.workers[number])
        super()._do(action)

    def kill(self, worker, unnoticed_seconds):
        if worker.alive and worker.team and not unnoticed_seconds:
            worker.team.break_up()
        super().kill(worker, unnoticed_seconds)


if __name__ == "__main__":
    simulator.replay(World)
