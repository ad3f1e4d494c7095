from collections import Counter

import pytest

from tests.elastic.controller.miscomputing import world_of
from tests.elastic.controller.test_simulated import outcome_of
from waypost.elastic.controller.guard import StepReviewer
from waypost.recovery import blame


def test_no_wrong_step_is_committed_and_no_sound_worker_is_named_through_any_faults():
    worlds = [world_of(seed).run() for seed in range(400)]
    seen = Counter(name for world in worlds for name in (*world.referee.kinds, outcome_of(world)))
    assert min(seen[kind] for kind in ("step vetoed", "step skipped", "worker at fault")) > 50
    assert (
        seen["replacing has not helped"]
        and seen["node excluded"]
        and seen["worker set aside"]
        and seen["finished"] > 300
    )


@pytest.mark.parametrize("seed", [1939, 3553], ids=["a rank waits for a frozen partner", "saves fail by lost ranks"])
def test_a_job_does_not_give_up_for_what_a_lost_worker_has_caused(seed):
    assert outcome_of(world_of(seed).run()) == "finished"


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (blame, "next_shift", lambda *_: 0),
        (blame, "_narrowest", lambda found: found),
        (blame, "_WRONG", 0.01),
        (StepReviewer, "_evict", lambda *_: None),
    ],
)
def test_the_simulator_catches_a_broken_guard(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=r"^seed \d+: AssertionError"):
        for seed in range(400):
            world_of(seed).run()
