from collections import Counter

import pytest

from tests.elastic.controller.diverging import world_of
from tests.elastic.controller.test_simulated import outcome_of
from waypost.elastic.controller import rollback_planner
from waypost.elastic.controller.loop_rewinder import LoopRewinder
from waypost.elastic.controller.saving import SaveTracker


def test_a_rollback_leaves_out_the_same_steps_through_any_faults():
    worlds = [world_of(seed).run() for seed in range(400)]
    seen = Counter(name for world in worlds for name in (*world.chaos.done, *world.referee.kinds, outcome_of(world)))
    assert min(seen[f"rolled back: {cause}"] for cause in ("bad steps", "non-finite state")) > 40
    assert {"closing", "listing", "listed", "refilling", "worker late", "stopped", "failed"} <= set(seen)
    assert seen["finished"] > 250


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (LoopRewinder, "suspect", lambda *_: None),
        (LoopRewinder, "_call_back", lambda *_: None),
        (SaveTracker, "begin_line", lambda self: self.term),
        (rollback_planner, "after_restore", lambda history, plan: history),
    ],
)
def test_the_simulator_catches_a_broken_rollback(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=r"^seed \d+: AssertionError"):
        for seed in range(400):
            world_of(seed).run()
