"""The simulators' loops with numbers in their votes, bad batches, and workers that compute wrongly.

`python -m tests.elastic.controller.miscomputing SEED` prints a transcript. Odd seeds have sharded replicas.
"""

from dataclasses import replace
from math import hypot, nan

from tests.elastic.controller import chaos
from tests.elastic.controller.model_workers import LoopWorker
from tests.elastic.controller.referee import Referee
from tests.elastic.controller.simulator import World, replay
from tests.elastic.sharded import simulator as sharded
from tests.elastic.sharded.model_workers import ShardWorker
from waypost.elastic.controller.events import Heard
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import LOOP
from waypost.recovery.blame import MAX_TRIES


class Miscomputing:
    """Mirrors the votes of waypost/elastic/data_parallel/step.py. It goes before a model worker among the bases."""

    def vote(self, generation, number, digest):
        group, retry = self.group, messages.Retry(generation, number, 0, 0)
        while True:
            own = self.world.computed.setdefault((generation, number, retry.tries), {})
            own[self] = share, loss, norm = self._work_on(number, retry)
            yield from self.collective((number, retry.tries), messages.REDUCE)
            self.enter(messages.COMMIT)
            self.world.referee.voting(self, generation)
            # FSDP gives every rank of a replica a part of each one's gradients.
            size = self.world.plan.policy.replica_size
            first = group.workers.index(self) // size * size
            mixed = sum(own[worker][2] for worker in group.workers[first : first + size])
            summed = sum(norm for _, _, norm in own.values())
            numbers = messages.Numbers(
                (share.start, share.stop), loss, len(share), mixed, summed, unmixed_norm=norm if size > 1 else None
            )
            self.send(messages.Vote(generation, number, digest=digest, tries=retry.tries, numbers=numbers))
            self.world.chaos.visit(self, "voted", 0.02)
            decision = yield from self.receive(generation)
            assert (decision.generation, decision.step) == (generation, number)
            if type(decision) is messages.Commit:
                return decision
            retry, digest = decision, str(hash((self.history, self.flaw))) if decision.compare else ""
            yield from self.busy("step", 0.8, messages.STEP)

    def _work_on(self, number, retry):
        world, workers, size = self.world, self.group.workers, self.world.plan.policy.replica_size
        busy = [replica for replica in range(len(workers) // size) if replica not in retry.idle]
        if (mine := workers.index(self) // size) not in busy:
            return range(0), 0, 0
        replicas = len(busy)
        place = (busy.index(mine) + retry.shift) % replicas
        share = range(-(-place * world.microbatches // replicas), -(-(place + 1) * world.microbatches // replicas))
        odd = world.odd_batches.get(number, 1) if world.microbatches - 1 in share else 1
        value = sum(1 + microbatch / 7 for microbatch in share) * odd * (1 + world.noise * self.rng.random())
        fault = world.faults.get((self.number, number)) or (workers.index(self), number) in world.bad_ranks
        if fault and share:
            if fault == "once":
                del world.faults[self.number, number]
            world.referee.miscomputed(self, self.group.form.generation, number, retry.tries)
            wrong = value * self.rng.choice([nan, 10 ** self.rng.uniform(5, 12)] if number else [nan])
            return share, self.rng.choice([value, wrong]), wrong
        return share, value, value


class Judging:
    """The guard's invariants. It goes before a referee among the bases."""

    def __init__(self, world):
        super().__init__(world)
        # By generation, step and try, the workers that were wrong; and by step, those that have ever been.
        self.wrong, self.ever_wrong, self.tries, self.repeaters = {}, {}, 0, set()

    def miscomputed(self, worker, generation, step, tries):
        self.wrong.setdefault((generation, step, tries), set()).add(worker.number)
        self.ever_wrong.setdefault(step, set()).add(worker.number)

    def hears(self, event):
        super().hears(event)
        if type(event) is Heard and type(event.message) is messages.Vote and event.worker in self.votes:
            self.tries = self.votes[event.worker].tries

    def _sent(self, numbers, message):
        if type(message) is messages.Retry:
            assert not self.is_over and set(self.votes) == set(numbers), "not all have voted"
            assert message.tries == self.tries + 1 < MAX_TRIES, "the tries have no bound"
            assert message.step in (*self.ever_wrong, *self.world.odd_batches), "a sound step is vetoed"
            self.votes = {}
        super()._sent(numbers, message)

    def _committed(self, numbers, commit):
        odd, replicas = self.world.odd_batches.get(commit.step, 1), len(numbers) // self.policy.replica_size
        wrong = [self.wrong.get((commit.generation, commit.step, at), set()) for at in range(self.tries + 1)]
        # With one faulty worker, another replica can always show what is right.
        is_decidable = replicas > 1 and len(set().union(*wrong)) < 2
        if commit.skipped:
            assert odd != odd or (any(wrong) and not is_decidable), "a sound batch is skipped"
        else:
            assert odd == odd, "a bad batch is committed"
            assert not wrong[-1] or not is_decidable or self._may_pass(commit), "a wrong gradient is committed"
        super()._committed(numbers, commit)

    def _may_pass(self, commit):
        """A large value is no spike if the guard has no window yet, or has a larger one in it."""
        norm = hypot(*(vote.numbers.summed_norm for vote in self.votes.values()))
        usual = max(self.world.controller.guard.history.norms[:-1], default=0)
        return norm == norm and (not usual or norm < 1000 * usual)

    def _logged(self, kind, fields):
        if kind == "worker at fault":
            among = {fields["worker"], *fields.get("among", ())}
            if fields["cause"] != "weights":
                assert among & self.ever_wrong.get(fields["step"], set()), "a sound worker is named"
                assert len(among) == 1, "the replica is named, though its ranks' own norms are known"
            self.repeaters |= {fields["worker"]} if fields["count"] > 1 else set()
        elif kind == "aborted" and "computes wrongly" in fields["why"]:
            self.odd |= self.repeaters & {*self.form.members}
        super()._logged(kind, fields)

    def _formed(self, form):
        if form.purpose == messages.TRAIN:
            assert not self.repeaters & self.odd & {*form.members}, "a faulty worker trains on"
        super()._formed(form)


class Faulty:
    """It goes before a world among the bases."""

    def __init__(self, seed):
        super().__init__(seed, self._plan_of)
        rng, total = self.rng, self.plan.total
        self.computed = {}
        self.referee = type("Referee", (Judging, self.referee_class), {})(self)
        self.microbatches, self.noise, self.items = rng.choice([1, 2, 3, 8]), rng.choice([0, 0, 0, 0.5]), 0
        # At most four steps are bad, which is too few for a rollback.
        steps = rng.sample(range(total), min(total, rng.randint(1, 4)))
        if {*steps} >= {*range(length := min(total, self.plan.break_before or total, self.plan.break_after or total))}:
            steps.remove(length - 1)  # a run without a good step fails
        self.bad_ranks = {(0, step) for step in steps if seed % 9 == 0}  # whoever has that rank is wrong in that step
        self.odd_batches = {step: rng.choice([nan, 1e4]) for step in steps if rng.random() < 0.4}
        workers = range(self.plan.policy.most + 1)
        self.faults = {
            (worker, step): rng.choice(["once", "once", "always"])
            for step in steps
            for worker in rng.sample(workers, rng.choice([0, 1, 1, 1, 2]))
        }

    def _plan_of(self, rng):
        while (plan := self.usual_plan(rng)).policy.mode != LOOP or plan.gentle:
            pass
        plan.policy = replace(plan.policy, owns_gpus=rng.random() < 0.1, wait_timeout=700)
        return plan

    def new_worker(self, number, node):
        return type("Worker", (Miscomputing, self.worker_class), {})(self, number, node)


class FaultyWorld(Faulty, World):
    usual_plan, referee_class, worker_class = staticmethod(chaos.plan_of), Referee, LoopWorker


class FaultyShardedWorld(Faulty, sharded.World):
    usual_plan, referee_class, worker_class = staticmethod(sharded.plan_of), sharded.ShardedReferee, ShardWorker


def world_of(seed):
    return (FaultyShardedWorld if seed % 2 else FaultyWorld)(seed)


if __name__ == "__main__":
    replay(world_of)
