from collections import Counter

import pytest

from tests.elastic.controller.gathering import GatheringWorld
from tests.elastic.controller.test_simulated import outcome_of
from waypost.elastic.controller import gathers


def test_every_result_is_whole_and_the_same_through_any_faults():
    worlds = [GatheringWorld(seed).run() for seed in range(300)]
    seen = Counter(name for world in worlds for name in (*world.chaos.done, outcome_of(world)))
    assert seen["evaluating"] > 100 and seen["finished"] > 240
    # Nothing is kept of a call once all have its result.
    finished = (world for world in worlds if outcome_of(world) == "finished" and len(world.results) > 5)
    assert not any(world.controller._gathers._open for world in finished)


def test_the_simulator_catches_a_lost_share(monkeypatch):
    monkeypatch.setattr(gathers._Gathering, "_give_out_again", lambda self, task: None)
    with pytest.raises(AssertionError, match=r"^seed \d+: "):
        for seed in range(300):
            GatheringWorld(seed).run()
