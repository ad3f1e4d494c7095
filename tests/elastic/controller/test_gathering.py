from collections import Counter

import pytest

from tests.elastic.controller.gathering import GatheringWorld
from tests.elastic.controller.test_simulated import outcome_of
from waypost.elastic.controller import gathers
from waypost.elastic.controller.state import WorkerState


def test_every_result_is_whole_and_the_same_through_any_faults():
    worlds = [GatheringWorld(seed).run() for seed in range(300)]
    seen = Counter(name for world in worlds for name in (*world.chaos.done, outcome_of(world)))
    assert seen["evaluating"] > 100 and seen["finished"] > 240
    # A call is kept only for a late worker, which may still ask for its result.
    for world in (world for world in worlds if outcome_of(world) == "finished" and len(world.results) > 5):
        world.controller._gathers.review()
        for call in world.controller._gathers._open.values():
            assert {worker.state for worker in call.expected} == {WorkerState.LATE}


def test_the_simulator_catches_a_lost_share(monkeypatch):
    monkeypatch.setattr(gathers._Gathering, "_give_out_again", lambda self, task: None)
    with pytest.raises(AssertionError, match=r"^seed \d+: "):
        for seed in range(300):
            GatheringWorld(seed).run()
