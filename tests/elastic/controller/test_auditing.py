from collections import Counter

import pytest

from tests.elastic.controller.auditing import world_of
from tests.elastic.controller.test_simulated import outcome_of
from waypost.elastic.controller.guard import StepReviewer
from waypost.recovery import audits


def test_a_wrong_worker_is_named_within_a_round_and_no_sound_one_through_any_faults():
    worlds = [world_of(seed).run() for seed in range(200)]
    seen = Counter(name for world in worlds for name in (*world.referee.kinds, outcome_of(world)))
    assert seen["worker at fault"] > 10 and seen["tie"] and seen["node excluded"] and seen["finished"] > 150


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [(audits, "CHANCE", 0.5), (audits, "MAX_PASSES", 2), (StepReviewer, "_evict", lambda *_: None)],
)
def test_the_simulator_catches_broken_audits(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=r"^seed \d+: AssertionError"):
        for seed in range(200):
            world_of(seed).run()
