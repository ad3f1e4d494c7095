"""What the engine offers a guard: a lineage for each save, states that retention spares, and a durable rollback."""

import os
import signal

import pytest
import torch
from msgspec.structs import replace

import waypost
from tests.checkpoint.faults import held_stager, listed, move_to, state_at, step_of, steps_in
from tests.ranks import start_ranks
from waypost.checkpoint.checkpointer import engine_of


def holding(*steps):
    return lambda held: {*steps} & {*held}


def guarded(engine, **guard):
    return replace(engine.lineage, guard=guard)


def killed(fn, *args):
    with start_ranks(0, fn, *args) as ranks:
        (outcome,) = ranks.outcomes()
    assert outcome.exit_code == -signal.SIGKILL, outcome


def test_each_save_records_the_lineage_of_its_call(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0)) as ckpt:
        engine = engine_of(ckpt)
        with held_stager():
            for step in (1, 2):
                engine.lineage = guarded(engine, step=step)
                ckpt.save(step)
            engine.lineage = guarded(engine, step=3)
        for step in (1, 2):
            ckpt.restore(step=step)
            assert engine.lineage.guard == {"step": step}


def test_the_root_spares_what_is_held_until_the_run_ends(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0), keep=2) as ckpt:
        engine_of(ckpt).hold = holding(0, 2)
        engine_of(ckpt).save(0, temporary=True)
        for step in range(1, 6):
            ckpt.save(step).wait()
        assert steps_in(run_root) == [0, 2, 4, 5]
    assert steps_in(run_root) == [4, 5]


def test_a_temporary_save_goes_even_if_all_are_kept(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0)) as ckpt:
        engine_of(ckpt).hold = holding(0)
        engine_of(ckpt).save(0, temporary=True)
        ckpt.save(1)
    assert steps_in(run_root) == [1]


def test_the_best_before_a_held_step_outlives_a_better_one_that_is_rolled_back(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0), keep=1, keep_best="loss") as ckpt:
        engine_of(ckpt).hold = holding(2)
        for step, loss in enumerate([2, 3, 1, 4], 1):
            ckpt.save(step, metrics={"loss": loss}).wait()
        engine_of(ckpt).roll_back(2, lambda lineage: lineage)
        ckpt.save(5, metrics={"loss": 5})
    assert steps_in(run_root) == [1, 5]


def snapshot_and_die(rank, url, steps):
    ckpt = waypost.Checkpointer(url, state := state_at(0), keep=1)
    ckpt.restore()
    engine = engine_of(ckpt)
    engine.hold, engine.lineage = holding(1), guarded(engine, left_out=[])
    for step in steps:
        move_to(state, step)
        (ckpt.save(step) if step % 3 == 0 else ckpt.snapshot(step, block=True)).wait()
    os.kill(os.getpid(), signal.SIGKILL)


def roll_back_and_die(rank, url):
    ckpt = waypost.Checkpointer(url, state_at(0))
    ckpt.restore()
    engine_of(ckpt).roll_back(1, lambda lineage: replace(lineage, guard={"left_out": [2, 9]}))
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_held_snapshot_outlives_processes_and_a_rollback_to_it_outlives_a_kill(run_root):
    killed(snapshot_and_die, run_root.url, range(1, 5))
    killed(snapshot_and_die, run_root.url, range(5, 9))
    killed(roll_back_and_die, run_root.url)
    with waypost.Checkpointer(run_root.url, state := state_at(0)) as ckpt:
        assert ckpt.restore().step == step_of(state) == 1
        assert engine_of(ckpt).lineage.guard == {"left_out": [2, 9]}
        assert engine_of(ckpt).restorable_steps() == [1]
    assert [found.step for found in listed(run_root) if not found.abandoned] == [1]


@pytest.mark.parametrize("memory", [True, False])
def test_a_look_at_the_health_leaves_nothing_to_resume_from(run_root, memory):
    state = {"model": torch.nn.Linear(2, 2)}
    with waypost.Checkpointer(run_root.url, state, memory=memory) as ckpt:
        assert engine_of(ckpt).is_finite(1)
        state["model"].weight.data[0, 0] = torch.nan
        assert not engine_of(ckpt).is_finite(2)
        assert engine_of(ckpt).restorable_steps() == []
    assert steps_in(run_root) == []
