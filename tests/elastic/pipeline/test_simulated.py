from collections import Counter

import pytest

from tests.elastic.controller.chaos import GENTLE, ROUGH, Plan
from tests.elastic.controller.test_simulated import outcome_of
from tests.elastic.pipeline import guarded_simulator
from tests.elastic.pipeline.simulator import LATE_MOMENTS, World
from waypost.elastic.controller.pipeline.history import CopyIndex, LayerHistory
from waypost.elastic.controller.pipeline.layouts import LayoutPlanner, _Partitioner
from waypost.elastic.controller.pipeline.mode import PipelineMode
from waypost.elastic.controller.pipeline.origins import OriginFinder
from waypost.elastic.controller.pipeline.stage_rewinder import StageRewinder
from waypost.elastic.controller.pipeline.transfers import TransferPlan
from waypost.elastic.controller.state import ControllerState
from waypost.elastic.protocol.config import JobPolicy


def test_every_schedule_keeps_the_layers_right_and_ends():
    # At 2051 a spare joins at the last step, and is the only one left who is done.
    # At 2701 a save is still pending as the job shrinks. In the last three a worker fails just after a commit.
    worlds = (World(seed).run() for seed in (*range(500), 551, 649, 2051, 2701, 2816, 3961, 6608))
    seen = Counter(name for world in worlds for name in (*world.chaos.done, *world.referee.kinds, outcome_of(world)))
    assert {*ROUGH, *GENTLE, *LATE_MOMENTS, "stop"} <= set(seen)
    assert {"rolled back", "recovered", "root unreadable", "save failed", "waiting"} <= set(seen)
    assert seen["finished"] > 300 and seen["failed"] and seen["stopped"]


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (TransferPlan, "_ties", lambda self: {}),
        (TransferPlan, "_spread", lambda self: []),
        (LayoutPlanner, "_reach", lambda *_: []),
        (PipelineMode, "_saves_first", lambda self: False),
        (PipelineMode, "_start_verification", lambda *_: False),
        (ControllerState, "give_up", lambda self, error, traceback="": self.end(error=error)),
        (_Partitioner, "_is_exposed", lambda *_: False),
        (LayerHistory, "_events", lambda *_: []),
        (CopyIndex, "newest", lambda self, step: {layer: (1, 1) for layer, _ in self._holders}),
    ],
)
def test_the_simulator_catches_a_broken_controller(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=r"^seed \d+: "):
        for seed in range(500):
            World(seed).run()


@pytest.mark.parametrize(
    "faults",
    [
        # They are not held against the root.
        {("saving", count): "kill_last" for count in range(1, 5)},
        # The others wait for it in an evaluation, after their generation's end, and are not taken for hung.
        {("step", 1): "stop", ("voted", 1): "hang"},
    ],
)
def test_schedules_that_chance_seldom_finds(faults):
    policy = JobPolicy(1, 5, saves=True, heartbeat_timeout=8, idle_timeout=20, snapshot_every=1)
    for seed in range(15):
        assert outcome_of(World(seed, lambda _: Plan(policy, 2, faults)).run()) != "failed"


def test_a_damaged_checkpoint_is_passed_over():
    policy = JobPolicy(3, 3, saves=True, save_every=1, heartbeat_timeout=8, idle_timeout=20, snapshot_every=None)
    faults = {("step", 22): "kill_first", ("restoring", 2): "corrupt"}
    worlds = [World(seed, lambda _: Plan(policy, 9, faults)).run() for seed in range(20)]
    assert sum("checkpoint damaged" in world.referee.kinds and outcome_of(world) == "finished" for world in worlds) > 3


def test_bad_numbers_cost_only_the_bad_steps_on_every_schedule():
    # At 747 the stages are cut anew while a suspect's layers move, and at 778 the job is being stopped then.
    # At 2995 two snapshots of one layer are passed on at once.
    worlds = [guarded_simulator.World(seed).run() for seed in (*range(250), 747, 778, 2995)]
    seen = Counter(name for world in worlds for name in (*world.referee.kinds, outcome_of(world)))
    assert {"worker at fault", "layers moved for a retry", "step skipped", "bad steps", "non-finite state"} <= set(seen)
    assert seen["finished"] > 150


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (OriginFinder, "_after", lambda *_: 0),
        (LayoutPlanner, "keep_away", lambda *_: None),
        (StageRewinder, "judge", lambda *_: None),
        (StageRewinder, "abort", lambda self, why: self._state.revoke(why)),
        (TransferPlan, "pass_on_snapshots", lambda *_: None),
    ],
)
def test_the_simulator_catches_a_broken_guard(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=r"^seed \d+: "):
        for seed in range(250):
            guarded_simulator.World(seed).run()
