from collections import Counter

import pytest

from tests.elastic.controller.chaos import GENTLE, ROUGH
from tests.elastic.controller.test_simulated import outcome_of, size_of
from tests.elastic.sharded.simulator import FAULTS, MOMENTS, Plan, World
from waypost.elastic.controller.saving import SaveTracker
from waypost.elastic.controller.sharded import hangs, placement
from waypost.elastic.controller.sharded.mode import ShardedMode
from waypost.elastic.controller.sharded.pool import ReplicaPool
from waypost.elastic.controller.sharded.rescue import Rescue
from waypost.elastic.protocol.config import JobPolicy


def test_every_schedule_keeps_the_invariants_and_ends():
    worlds = (World(seed).run() for seed in range(700))
    seen = Counter(name for world in worlds for name in (*world.chaos.done, *world.referee.kinds, outcome_of(world)))
    assert {*ROUGH, *GENTLE, *FAULTS, *MOMENTS, "stop"} <= set(seen)
    assert {"rolled back", "frozen", "hung", "blocked", "replica differs", "save failed", "waiting"} <= set(seen)
    assert seen["worker late"]
    assert seen["finished"] > 490 and seen["failed"] and seen["stopped"] and seen["ending cut short"]


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (placement, "by_shard", lambda group, _: group),
        (ReplicaPool, "_needed", lambda self: {*self._state.generation.members} if self._state.generation else set()),
        (ShardedMode, "is_stale", lambda *_: False),
        (SaveTracker, "appoint", lambda *_: None),
        (SaveTracker, "give_up_on", lambda *_: None),
        (Rescue, "_gather_holders", lambda *_: False),
        (hangs, "ahead_and_behind", lambda workers: (set(), set(workers[:1]))),
        (hangs, "find_mismatch", lambda *_: None),
    ],
)
def test_the_simulator_catches_a_broken_controller(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=r"(?s)^seed \d+: .*\n.*says Hello"):
        for seed in range(2000):
            World(seed).run()


def test_bookkeeping_does_not_grow_with_the_length_of_a_rough_run():
    def size_after(steps):
        kinds = "kill", "notice", "break_replica", "kill_across", "corrupt", "kill_shard"
        faults = {("step", 40 * count): kinds[count % 6] for count in range(1, steps)}
        options = {"spares": 1, "saves": True, "compare_every": 2, "heartbeat_timeout": 8, "max_failures": 0}
        policy = JobPolicy(2, 4, sharded=True, replica_size=2, **options)
        world = World(0, lambda _: Plan(policy, steps, faults)).run()
        assert len(world.teams) > steps / 20 and not world.end.error
        assert len(world.referee.replicas) <= 2, "the driver is left with the stores of replicas that are over"
        return size_of(world.controller, set())

    assert size_after(400) < 1.3 * size_after(100)
