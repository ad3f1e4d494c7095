"""Which checkpoints stay, which one a restore takes, and what each descends from."""

import pytest

import waypost
from tests.checkpoint.faults import also_on_s3, listed, move_to, resume, save_steps, state_at, step_of, steps_in
from waypost.universal_format.run_listing import locate
from waypost.universal_format.run_log import unpin
from waypost.universal_format.storage import open_storage


@also_on_s3
def test_neither_file_times_nor_names_give_the_order(run_root):
    for step in (9, 10, 100, 1000):
        save_steps(0, run_root.url, [step], keep=2)
        run_root.scramble_times()
    assert steps_in(run_root) == [100, 1000]
    assert len(run_root.attempts()) == 2


@also_on_s3
def test_after_a_rollback_the_newest_save_wins_over_higher_steps(run_root):
    save_steps(0, run_root.url, [100, 600, 700])
    state = state_at(0)
    with waypost.Checkpointer(run_root.url, state, keep=2) as checkpointer:
        assert checkpointer.restore(step=100).step == step_of(state) == 100
        move_to(state, 200)
        checkpointer.save(200)
    assert steps_in(run_root) == [100, 200]
    assert resume(0, run_root.url).step == 200


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep": 2}, [6, 7]),
        ({"keep": 1, "keep_every": 3}, [3, 6, 7]),
        ({"keep": 1, "keep_best": "loss"}, [2, 7]),
        ({"keep": 1, "keep_best": "loss", "best_mode": "max", "best_count": 2}, [1, 5, 7]),
    ],
)
def test_each_rule(run_root, options, kept):
    with waypost.Checkpointer(run_root.url, state_at(0), **options) as checkpointer:
        for step, loss in enumerate([9, 1, float("nan"), None, 8, 3, 4], 1):
            checkpointer.save(step, metrics=None if loss is None else {"loss": loss})
    assert steps_in(run_root) == kept
    assert len(run_root.attempts()) == len(kept)


@also_on_s3
def test_pins_and_metrics_outlast_the_process_that_made_them(run_root):
    waypost.save(run_root.url, state_at(1), 1, pin=True)
    waypost.save(run_root.url, state_at(2), 2, metrics={"loss": 0.5})
    save_steps(0, run_root.url, [3, 4], keep=1, keep_best="loss")
    assert steps_in(run_root) == [1, 2, 4]
    unpin(open_storage(run_root.url), listed(run_root)[0])
    save_steps(0, run_root.url, [5], keep=1)
    assert len(run_root.attempts()) == 1


@also_on_s3
def test_nothing_is_removed_before_its_successor_is_committed(run_root):
    save_steps(0, run_root.url, [1], keep=1)
    with (
        waypost.Checkpointer(run_root.url, state_at(2), keep=1) as checkpointer,
        run_root.stalled("write", "manifest") as gate,
    ):
        checkpointer.save(2)
        gate.await_arrival()
        assert resume(0, run_root.url).step == 1
    assert steps_in(run_root) == [2]


def test_a_step_that_is_not_there_is_an_error(run_root):
    with pytest.raises(waypost.NotFoundError, match="no checkpoint"):
        resume(0, run_root.url, step=3)
    save_steps(0, run_root.url, [1, 2])
    with pytest.raises(waypost.NotFoundError, match="it has 2, 1"):
        resume(0, run_root.url, step=3)


def test_lineage_follows_restores_and_saves(run_root):
    save_steps(0, run_root.url, [1, 2])
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        checkpointer.restore(step=1)
        checkpointer.save(3)
        checkpointer.save(4)
    manifests = {step: locate(open_storage(run_root.url), step)[1].manifest for step in (1, 2, 3, 4)}
    steps = {manifest.identity: step for step, manifest in manifests.items()}
    assert [steps.get(manifest.lineage.parent) for manifest in manifests.values()] == [None, 1, 1, 3]


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep": True}, {"keep_every": 2}, {"keep": 1, "best_mode": "low"}])
def test_rules_that_make_no_sense_are_refused(run_root, options):
    with pytest.raises(waypost.UsageError):
        waypost.Checkpointer(run_root.url, {}, **options)
