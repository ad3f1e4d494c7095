"""The simulator's loop with a `job.sum` or `job.gather` after each commit, and one after the loop.

A value is the list of the items that went into it, each with the worker that ran it. So a result shows whether it is
whole, and whether it is the very one that the other workers got.
"""

from collections import deque

from msgspec import msgpack

from tests.elastic.controller.chaos import ROUGH, plan_of
from tests.elastic.controller.model_workers import Abort, LoopWorker
from tests.elastic.controller.simulator import World, replay
from waypost.elastic.protocol import gathers, messages
from waypost.elastic.protocol.config import LOOP


class Gathering:
    """Mirrors waypost/elastic/worker/gathers.py. It goes before a loop's model worker among a class's bases."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.replies, self.place, self.rank = deque(), None, None

    def take(self, message):
        if type(message) is messages.Form:
            self.rank = message.position.rank
        elif type(message) is messages.Release:
            self.rank = message.rank
        if not isinstance(message, gathers.Reply):
            super().take(message)
            return
        self.replies.append(message)
        assert len(self.replies) == 1, "a request is answered twice"
        if self.waits:
            self.resume()

    def send(self, message):
        if type(message) is messages.Ready and self.place:
            super().send(gathers.Passed(self.place))
        super().send(message)

    def busy(self, moment, *arguments):
        yield from super().busy(moment, *arguments)
        if moment == "committed":
            generation, step = self.history[-1], len(self.history)
            yield from self.gather((generation, step, gathers.AFTER_COMMIT), adds=step % 2 == 0)
            self.place = generation, step, gathers.BEFORE_STEP
        elif moment == "finishing" and self.released:
            yield from self.gather(gathers.AFTER_LOOP, adds=True)

    def gather(self, place, adds):
        call, items, world = (place, 0), self.world.items, self.world
        replica = self.rank // world.plan.policy.replica_size
        reply = yield from self.ask(gathers.Gather(call, adds, items, "job.sum()", replica))
        while type(reply) is gathers.GatherTask or not reply.is_result:
            if type(reply) is gathers.GatherTask:
                value = [[item, self.number] for item in range(reply.start, reply.stop)]
                if place != gathers.AFTER_LOOP:
                    yield from super().busy("evaluating", 0.3, messages.BETWEEN_STEPS)
            else:
                value = _joined(reply.data)
            data = b"" if self.rank % world.plan.policy.replica_size else msgpack.encode(value)
            reply = yield from self.ask(gathers.GatherUpload(call, data, True))
        result = msgpack.decode(reply.data) if adds else _joined(reply.data)
        assert [item for item, _ in result] == [*range(items)], "a result is not whole"
        # One that was set aside or released apart from the others makes its call alone.
        if world.results.setdefault(call, result) != result:
            assert place == gathers.AFTER_LOOP or self.number in world.referee.suspects, "results differ"
        self.enter(messages.BETWEEN_STEPS)

    def ask(self, request):
        self.enter(messages.MEETING)
        self.send(request)
        while not self.replies:
            yield None
        reply = self.replies.popleft()
        assert type(reply) is not gathers.GatherRefused, reply
        return reply


def _joined(data):
    return [pair for part in msgpack.decode(data) for pair in part]


class GatheringWorker(Gathering, LoopWorker):
    def compute(self):
        # After a loss in an evaluation the next step begins in a revoked generation, and takes no microbatch.
        if self.revoked >= self.group.form.generation:
            raise Abort
        yield from super().compute()


def gathering_plan(rng):
    while (plan := plan_of(rng)).policy.mode != LOOP:
        pass
    # These cost none of the budget for failures, which the plan has fixed.
    faults = [fault for fault in ROUGH if fault not in ("error", "hang", "block")]
    for _ in range(0 if plan.gentle else rng.randint(1, 3)):
        plan.faults["evaluating", rng.randint(1, 40)] = rng.choice(faults)
    return plan


class GatheringWorld(World):
    def __init__(self, seed):
        self.results = {}
        super().__init__(seed, gathering_plan)
        self.items = self.rng.choice([1, 3, 7, 20])

    def new_worker(self, number, node):
        return GatheringWorker(self, number, node)


if __name__ == "__main__":
    replay(GatheringWorld)
