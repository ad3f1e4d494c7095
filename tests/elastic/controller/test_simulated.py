from collections import Counter

import pytest

from tests.elastic.controller.chaos import GENTLE, LOOP_MOMENTS, MOMENTS, ROUGH, Plan
from tests.elastic.controller.simulator import World
from waypost.elastic.controller.membership import WorkerPool
from waypost.elastic.controller.saving import SaveTracker
from waypost.elastic.controller.state import ControllerState
from waypost.elastic.protocol.config import JobPolicy


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_every_schedule_keeps_the_invariants_and_ends(first):
    worlds = (World(seed).run() for seed in range(first, first + 500))
    seen = Counter(name for world in worlds for name in (*world.chaos.done, *world.referee.kinds, outcome_of(world)))
    assert {*ROUGH, *GENTLE, *MOMENTS, *LOOP_MOMENTS, "stop"} <= set(seen)
    assert {"rolled back", "frozen", "hung", "group stuck", "replica differs", "save failed", "waiting"} <= set(seen)
    assert seen["worker late"] > 10 and seen["worker back"]
    assert seen["finished"] > 400 and seen["failed"] and seen["stopped"]


def outcome_of(world):
    return "stopped" if world.end.stopped else "failed" if world.end.error else "finished"


def test_a_seed_replays():
    assert World(7).run().transcript() == World(7).run().transcript() != World(8).run().transcript()


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (ControllerState, "is_holder", lambda self, worker: worker.holds is not None or worker.joined is not None),
        (ControllerState, "set_restored_step", lambda self, step: setattr(self, "step", step)),
        (ControllerState, "revoke", lambda self, why: None),
        (SaveTracker, "is_durable", True),
        (WorkerPool, "_is_needed", lambda *_: False),
        (WorkerPool, "is_barred", lambda *_: False),
    ],
)
def test_the_simulator_catches_a_broken_controller(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=r"(?s)^seed \d+: .*\n.*says Hello"):
        for seed in range(2000):
            World(seed).run()


def size_of(value, seen):
    """How many objects can be reached from it."""
    if id(value) in seen or isinstance(value, type):
        return 0
    seen.add(id(value))
    if isinstance(value, dict):
        return 1 + len(value) + sum(size_of(item, seen) for item in value.values())
    if isinstance(value, list | set | tuple):
        return 1 + len(value) + sum(size_of(item, seen) for item in value)
    return 1 + size_of(vars(value), seen) if hasattr(value, "__dict__") else 0


def test_bookkeeping_does_not_grow_with_the_length_of_a_rough_run():
    def size_after(steps):
        kinds = "kill", "notice", "break_group", "kill_first", "corrupt"
        faults = {("step", 20 * count): kinds[count % 5] for count in range(1, steps)}
        policy = JobPolicy(
            2, 4, spares=1, saves=True, save_every=2, compare_every=2, heartbeat_timeout=8, max_failures=0
        )
        world = World(0, lambda _: Plan(policy, steps, faults)).run()
        assert len(world.workers) > steps / 20 and not world.end.error
        return size_of(world.controller, set())

    assert size_after(800) < 1.3 * size_after(200)
