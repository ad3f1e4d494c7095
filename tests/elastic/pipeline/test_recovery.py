"""Stages are killed, and come back from each kind of source."""

import os
import random
import signal
from functools import partial

import pytest
import torch

import waypost
from tests.elastic.pipeline.formulas import assert_all_agree, assert_rebuilt
from tests.elastic.pipeline.model import (
    LR,
    Block,
    Setup,
    assert_same,
    killing,
    of_layer,
    recorded,
    recording,
    starting_together,
    trainer,
    without_replacements,
)
from tests.elastic.training import assert_identical, events_of, is_first
from waypost import elastic
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import open_storage

NOISY = Setup(6, is_tied=True, is_noisy=True)


def lineage_at(root):
    return locate(open_storage(root))[1].manifest.lineage


def test_checkfree_averages_the_neighbours_by_their_gradient_norms(forked, tmp_path):
    """Of stages that have 3, 2, 2 and 2 blocks, and then of two that are lost together."""
    faults = killing(tmp_path, (3, "forward", [1]), (5, "between", [1, 2]))
    train = trainer(9, Setup(9, max_norm=None), recording(tmp_path, faults), stages=4)
    result = elastic.run(train, workers=4, spares=2, recovery="checkfree")
    first, third, last = [1, 2, 3], [6, 7], [8, 9]
    assert_rebuilt(tmp_path, 3, {4: [(1, first), (6, third)], 5: [(3, first), (7, third)]})
    early, late = [(1, first), (8, last)], [(3, first), (9, last)]
    assert_rebuilt(tmp_path, 6, {4: early, 5: late, 6: early, 7: late})
    assert_all_agree(result, tmp_path, 9)
    losses, events = [event["metrics"]["loss"] for event in events_of(result, "step")], events_of(result, "recovered")
    assert [(e["step"], e["method"], e["stages"]) for e in events] == [(3, "checkfree", [1]), (6, "checkfree", [1, 2])]
    assert [(e["loss_before"], e["loss_after"]) for e in events] == [(losses[2], losses[3]), (losses[5], losses[6])]
    assert "layer(s) 4, 5 were lost at step 3" in events[0]["message"]
    # Adam's first step moves a weight by the learning rate. The boost comes on top of the schedule, and only once.
    for step in (3, 6):
        moved = recorded(tmp_path, "between", step)["4.up.bias"] - recorded(tmp_path, "start", step)["4.up.bias"]
        assert moved.abs().median().item() == pytest.approx(1.1 * LR * 0.8 ** (step // 3), rel=1e-3)


def test_checkfree_plus_with_no_replacement_and_a_loss_during_the_recovery(forked, tmp_path):
    """The first stage is lost, and the second as it gives its layers to those who take over."""
    kill = killing(tmp_path, (3, "backward", [0]))

    def die_when_giving(job, pipe, step, moment):
        if (step.number, moment, pipe.stage, len(pipe.stages)) == (3, "start", 1, 4):
            P2PTransport.__init__ = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        kill(job, pipe, step, moment)

    train = trainer(6, Setup(is_tied=True), recording(tmp_path, die_when_giving), stages=4)
    train = starting_together(tmp_path, 4, train)
    without_replacements(forked, 4)
    result = elastic.run(train, workers=(2, 4), recovery="checkfree+", checkpoint=tmp_path / "root")
    third = [5, 6]
    assert_rebuilt(tmp_path, 3, {1: [(5, third)], 2: [(6, third)], 3: [(5, third)], 4: [(6, third)]})
    assert_all_agree(result, tmp_path, 6)
    assert [len(event["layers"]) for event in events_of(result, "layout")] == [4, 3, 2]
    (event,) = events_of(result, "recovered")
    (kept,) = lineage_at(tmp_path / "root").events
    assert kept.items() <= event.items() and kept["layers"] == [1, 2, 3, 4] and kept["loss_after"] > 0
    # The lineage goes on, and so does the boost.
    elastic.run(trainer(7, Setup(is_tied=True)), checkpoint=tmp_path / "root")
    lineage = lineage_at(tmp_path / "root")
    assert lineage.parent and list(lineage.events) == [kept]


@pytest.mark.parametrize("source", ["snapshot", "root"])
def test_an_older_copy_replaces_the_lost_stage_alone(forked, tmp_path, source):
    def wait_for_the_save(job, pipe, step, moment):
        if (step.number, moment) == (5, "between") and source == "root":
            job._context.loop._checkpoints._engine.wait()
        kill(job, pipe, step, moment)

    kill, root = killing(tmp_path, (6, "forward", [0])), {"checkpoint": tmp_path / "root", "save_every": 4}
    options = root | {"snapshot_every": None} if source == "root" else {}
    train = trainer(7, Setup(3, is_tied=True), recording(tmp_path, wait_for_the_save), stages=3)
    result = elastic.run(train, workers=3, spares=1, max_rollback=1, **options)
    assert_all_agree(result, tmp_path, 7)
    for what in ("weights", "slots"):
        old, last, found = (recorded(tmp_path, *at, what) for at in (("between", 3), ("between", 5), ("start", 6)))
        # The embedding is tied to the head, which has survived.
        assert_same(found, last | {f"1.{name}": value for name, value in of_layer(old, 1).items()})
    (event,) = events_of(result, "recovered")
    assert (event["method"], event["layers"], event["copy_step"]) == ("stale", [0, 1], 4)


@pytest.mark.parametrize("seed", range(2))
def test_exact_recovery_from_random_faults_leaves_the_weights_of_one_worker(forked, tmp_path, seed):
    rng = random.Random(seed)
    moments = ["start", "forward", "backward", "committed", "between"]
    # Two steps apart, since faults on both sides of one commit may take both holders of a snapshot.
    steps = [0, *rng.sample(range(3, 18, 2), 6), 19]
    faults = [(step, rng.choice(moments), [rng.randrange(2 + seed)]) for step in steps]
    kill = killing(tmp_path, *faults)

    def disturb(job, pipe, step, moment):
        if (step.number, moment) == (9, "between"):
            pipe.evaluate([(torch.zeros(2, 6, dtype=torch.long),) * 2])
        if (step.number, moment) == (12, "start") and is_first(tmp_path, "drain"):
            os.kill(os.getpid(), signal.SIGTERM)
        kill(job, pipe, step, moment)

    root = {"checkpoint": tmp_path / "root", "save_every": 3} if seed else {}
    options = {"workers": (2, 4 + seed), "recovery": "exact", "snapshot_every": 5, **root}
    result = elastic.run(trainer(20, NOISY, disturb, stages=3), deterministic=True, **options)
    control = elastic.run(trainer(20, NOISY), deterministic=True)
    assert_identical(result.value[0], control.value[0])
    assert result.value[1] == control.value[1]
    assert len(events_of(result, "worker lost")) >= 6 and events_of(result, "rolled back")
    assert not events_of(result, "recovered") and not events_of(result, "error")
    if root:
        assert_identical({k: v.numpy() for k, v in waypost.load(tmp_path / "root")["model"].items()}, control.value[0])


def test_a_live_replica_loses_no_step_under_any_policy(forked, tmp_path):
    train = trainer(5, NOISY, killing(tmp_path, (2, "forward", [0]), number=signal.SIGSTOP), stages=2)
    result = elastic.run(train, workers=4, spares=1, recovery="checkfree", deterministic=True, heartbeat_timeout=5)
    assert_identical(result.value[0], elastic.run(trainer(5, NOISY), deterministic=True).value[0])
    assert [event["step"] for event in events_of(result, "step")] == list(range(5))
    assert events_of(result, "frozen") and not events_of(result, "layers lost")


def test_when_all_die_the_newest_whole_checkpoint_is_taken(forked, tmp_path):
    root, kill = tmp_path / "root", killing(tmp_path, (5, "between", [0, 1]))

    def damage_and_die(job, pipe, step, moment):
        if (step.number, moment) == (5, "start") and is_first(tmp_path, f"wait {job.rank}"):
            job._context.loop._checkpoints._engine.wait()
            if job.rank == 1:
                (data,) = root.glob("checkpoints/step-00000004-*/data-00001.safetensors")
                data.write_bytes(data.read_bytes()[:-64] + bytes(range(64)))
        kill(job, pipe, step, moment)

    train = trainer(7, NOISY, damage_and_die, stages=2)
    result = elastic.run(train, workers=2, deterministic=True, checkpoint=root, save_every=2)
    assert_identical(result.value[0], elastic.run(trainer(7, NOISY), deterministic=True).value[0])
    assert "step-00000004" in events_of(result, "checkpoint damaged")[0]["message"]
    assert events_of(result, "rolled back")[-1]["to"] == 2


def test_a_damaged_checkpoint_costs_no_live_layer(forked, tmp_path):
    """The damage is in the data of a stage that survives, so only reading it shows it."""
    root, kill = tmp_path / "root", killing(tmp_path, (5, "between", [1]))

    def damage_and_die(job, pipe, step, moment):
        if (step.number, moment, job.rank) == (5, "start", 0):
            job._context.loop._checkpoints._engine.wait()
            (data,) = root.glob("checkpoints/step-00000004-*/data-00002.safetensors")
            data.write_bytes(data.read_bytes()[:-64] + bytes(range(64)))
        kill(job, pipe, step, moment)

    train = trainer(7, Setup(3), recording(tmp_path, damage_and_die), stages=3)
    result = elastic.run(train, workers=3, checkpoint=root, save_every=4, snapshot_every=None)
    assert "step-00000004" in events_of(result, "checkpoint damaged")[0]["message"]
    assert not events_of(result, "rolled back")
    assert_rebuilt(tmp_path, 6, {2: [(1, [1]), (3, [3])]})


@pytest.mark.parametrize(
    ("options", "stages", "reason"),
    [
        ({"recovery": "checkfree"}, [0], "the embedding cannot be averaged, and only 'checkfree\\+' keeps copies"),
        ({"recovery": "exact", "max_rollback": 1}, [1], "step 4 is whole, but max_rollback is 1"),
        ({}, [0, 1, 2], "no snapshot or checkpoint has every layer; there is no older copy"),
    ],
)
def test_with_no_permitted_source_the_job_stops(forked, tmp_path, options, stages, reason):
    with pytest.raises(waypost.JobError, match=f"are lost at step 6, .*{reason}") as caught:
        elastic.run(trainer(9, Setup(3), killing(tmp_path, (6, "start", stages)), stages=3), workers=3, **options)
    assert [event["step"] for event in caught.value.events if event["event"] == "step"] == list(range(6))


class Mixed(Setup):
    """No other layer is of layer 3's kind, so it cannot be averaged."""

    def factories(self):
        factories = super().factories()
        return [*factories[:3], partial(Block, inner=8), *factories[4:]]


def test_the_first_layout_keeps_a_layer_with_no_like_out_of_the_middle(forked, tmp_path):
    train = trainer(5, Mixed(6), killing(tmp_path, (2, "start", [1])), stages=3)
    result = elastic.run(train, workers=3, recovery="checkfree")
    assert 3 not in events_of(result, "layout")[0]["layers"][1]
    assert [event["stages"] for event in events_of(result, "recovered")] == [[1]]
    assert [event["stages"] for event in events_of(result, "unprotected")] == [[0, 2]]


def test_layers_that_cannot_be_averaged_are_reported_before_the_first_step(forked, tmp_path):
    train = trainer(5, Mixed(6), killing(tmp_path, (2, "start", [0])), stages=2)
    with pytest.raises(
        waypost.JobError, match=r"layer\(s\) 3 are lost at step 2, .*a layer of the same kind"
    ) as caught:
        elastic.run(train, workers=2, recovery="checkfree+")
    first = next(event for event in caught.value.events if event["event"] in ("cannot be averaged", "step"))
    assert first["layers"] == [3] and "cannot be rebuilt by averaging" in first["message"]


def test_a_job_that_shrinks_to_two_workers_outlives_the_next_loss_and_is_saved_before_the_last(forked, tmp_path):
    """Of two stages, CheckFree could rebuild neither."""
    kill = killing(tmp_path, (2, "start", [1]), (4, "start", [0]))
    train = starting_together(tmp_path, 3, trainer(6, Setup(3), kill, stages=3))
    without_replacements(forked, 3)
    options = {"checkpoint": tmp_path / "root", "save_every": 100}
    result = elastic.run(train, workers=(1, 3), recovery="checkfree", **options)
    assert [[*map(len, event["workers"])] for event in events_of(result, "layout")] == [[1, 1, 1], [2], [1]]
    assert [event["step"] for event in events_of(result, "step")] == list(range(6))
    assert [event["step"] for event in events_of(result, "saved")] == [4, 6]
    assert "on 1 worker(s)" in events_of(result, "unprotected")[-1]["message"]
