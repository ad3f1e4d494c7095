"""Resuming from a chosen step, in every mode."""

import os
import signal

import pytest
import torch

import waypost
from tests.cli.calling import report
from tests.elastic.clusters import undisturbed
from tests.elastic.jobs import PATIENCE
from tests.elastic.modes import each_mode, job_of
from tests.elastic.training import assert_identical, events_of, is_first, trainer, wait_until
from waypost import elastic
from waypost.elastic.worker.orphan_board import Board, Round
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage


def steps_of(result):
    return [event["step"] for event in events_of(result, "step")]


def current(root):
    return [found["step"] for found in report("ls", root)["checkpoints"] if found["current"]]


@each_mode
def test_the_run_goes_back_once_and_keeps_what_follows(forked, tmp_path, mode):
    def run(steps, **more):
        train, options = job_of(mode, steps)
        return elastic.run(train, checkpoint=tmp_path / "root", **options, **more)

    run(2)
    straight = run(4)

    def misspelt(job):
        raise ModuleNotFoundError("No module named 'troch'")

    with pytest.raises(waypost.JobError, match="troch"):
        elastic.run(misspelt, checkpoint=tmp_path / "root", resume_step=2, **job_of(mode, 4)[1])
    assert current(tmp_path / "root")[-1] == 4
    again = run(4, resume_step=2)
    assert steps_of(again) == [2, 3] and "abandons step(s) 4" in events_of(again, "resuming")[0]["message"]
    torch.testing.assert_close(again.value, straight.value, atol=0, rtol=0)
    further = run(5, resume_step=2)
    assert steps_of(further) == [4] and "give 2:2" in events_of(further, "resuming")[0]["message"]


def test_later_fall_backs_to_the_root_take_the_new_runs_checkpoints(forked, tmp_path):
    root, keeping = tmp_path / "root", {"checkpoint_options": {"keep": None}, "deterministic": True}
    elastic.run(trainer(9), checkpoint=root, save_every=3, **keeping)

    def disturb(job, step, moment):
        if step.number in (4, 7) and moment == "forward" and is_first(tmp_path, step.number):
            wait_until(lambda: step.number == 4 or read_run(open_storage(root)).head.step == 5)
            os.kill(os.getpid(), signal.SIGKILL)

    result = elastic.run(trainer(8, disturb), checkpoint=root, save_every=5, resume_step=3, **keeping)
    assert [event["step"] for event in events_of(result, "restored")] == [3, 3, 5]
    assert_identical(result.value, undisturbed(8))
    assert current(root) == [3, 5, 8]

    assert steps_of(elastic.run(trainer(4), checkpoint=root, resume_step="3:2", **keeping)) == [3]
    assert steps_of(elastic.run(trainer(10), checkpoint=root, resume_step=9, **keeping)) == [9]
    assert current(root)[-2:] == [9, 10]


@pytest.fixture
def root(tmp_path):
    """A run of steps 1, 2, 3, where step 3 is not finite."""
    state = {"weight": torch.ones(4)}
    with waypost.Checkpointer(tmp_path / "root", state) as checkpointer:
        for step in (1, 2, 3):
            state["weight"] /= 3 - step
            checkpointer.save(step).wait()
    return tmp_path / "root"


@pytest.mark.parametrize(("step", "message"), [(7, "no checkpoint of step 7; it has 3, 2, 1"), (3, "holds NaN")])
def test_a_step_that_cannot_be_resumed_changes_nothing(forked, root, step, message):
    files = sorted(root.rglob("*"))
    with pytest.raises(waypost.WaypostError, match=message):
        elastic.run(print, checkpoint=root, resume_step=step)
    assert sorted(root.rglob("*")) == files


def test_the_programs_own_rollbacks_do_not_make_the_same_command_go_back_again(forked, root):
    def train(job):
        with waypost.Checkpointer(job.checkpoint, {"weight": torch.ones(4)}) as checkpointer:
            step = checkpointer.restore().step
            checkpointer.save(step + 10).wait()
            checkpointer.restore(step=step + 10)
            checkpointer.save(step + 20)
        return step

    assert [elastic.run(train, mode="restart", checkpoint=root, resume_step=1).value for _ in range(2)] == [1, 21]


@pytest.mark.parametrize("restores", [True, False])
def test_a_job_never_goes_on_from_another_step_than_the_chosen(forked, root, restores):
    (data,) = root.glob("checkpoints/step-00000002*/data-*")
    data.write_bytes(data.read_bytes()[:-4] + b"oops")

    def train(job):
        with waypost.Checkpointer(job.checkpoint, {"weight": torch.ones(4)}) as checkpointer:
            for step in range(checkpointer.restore().step + 1 if restores else 1, 10**6):
                checkpointer.should_stop(step)

    why = "but would go on from 1" if restores else "but the program has not called restore"
    for _ in range(2):
        with pytest.raises(waypost.JobError, match=f"it was to resume from step 2, {why}"):
            elastic.run(train, mode="restart", checkpoint=root, resume_step=2)
        assert current(root) == [1, 2, 3]


def test_the_rollback_waits_for_the_save_of_a_dead_drivers_workers(forked, start, root, caplog):
    board = Board(open_storage(root), "0" * 32)
    board.post_round(1, Round(leader=0, reached=4, silence=PATIENCE))
    with waypost.Checkpointer(root, {"weight": torch.ones(4)}) as orphan:
        orphan.restore()
        orphan.claim()
        job = start(lambda job: 1 / 0, checkpoint=root, resume_step=1)
        wait_until(lambda: "waiting for the last job" in caplog.text)
        orphan.save(4).wait()
    board.remove()
    with pytest.raises(waypost.JobError, match="division by zero"):
        job.result()
    assert current(root)[-1] == 4
