"""A save that was staged when every rank died is finished by the next start."""

import pytest

import waypost
from tests.checkpoint.faults import also_on_s3, listed, move_to, resume, state_at, steps_in, wait_until
from tests.checkpoint.node_stores import advance, damage, die, folders_of, parts_of, restart, run_until_killed
from tests.ranks import run_ranks


def stage_and_die(rank, root, saves=(2,), snapshots=(), **options):
    checkpointer = waypost.Checkpointer(root.url, state_at(0), **options)
    advance(checkpointer, [1], [1])
    with root.stalled("write", "data-"):
        for step in saves:
            move_to(checkpointer.state, step)
            save = checkpointer.save(step, metrics={"loss": 0.5}, pin=True)
            wait_until(lambda save=save: ("disk" if "local_dir" in options else "memory") in save.levels)
        advance(checkpointer, snapshots)
        die()


@pytest.mark.parametrize(("before", "after", "snapshots"), [(0, 0, ()), (2, 3, (4, 5, 6)), (3, 2, ())])
def test_the_next_start_commits_it(run_root, before, after, snapshots):
    run_until_killed(before, stage_and_die, run_root, (2, 3), snapshots)
    assert steps_in(run_root) == [1]
    for report in run_ranks(after, restart, run_root.url, keep=1):
        assert (report.step, report.skipped) == (max((3, *snapshots)), [])
        assert "the save of step 2 is being finished from the nodes" in report.notes
    saves = [(1, {}, 1), (2, {"loss": 0.5}, 1), (3, {"loss": 0.5}, 1)]
    last = [(step, {}, 1) for step in snapshots[-1:]]
    assert [(found.step, found.metrics, found.identity.epoch) for found in listed(run_root)] == saves + last
    assert [resume(0, run_root.url, step=step).step for step in (2, 3)] == [2, 3]
    with waypost.Checkpointer(run_root.url, state_at(0), keep=1) as checkpointer:
        checkpointer.restore()
        advance(checkpointer, [9], [9])
    assert steps_in(run_root) == [2, 3, 9]
    assert (len(run_root.attempts()), len(run_root.files("pins/*")), folders_of(run_root.url)) == (3, 2, [])


def die_while_finishing(rank, root, file, snapshots):
    checkpointer = waypost.Checkpointer(root.url, state_at(0))
    with root.stalled("write", file) as gate:
        checkpointer.restore()
        if rank == 0:
            gate.await_arrival()
        advance(checkpointer, snapshots)
        die()


@pytest.mark.parametrize(("file", "snapshots"), [("data-", (3, 4, 5)), ("manifest", ())])
def test_a_kill_while_finishing_leaves_it_to_the_start_after(run_root, file, snapshots):
    run_until_killed(2, stage_and_die, run_root)
    run_until_killed(2, die_while_finishing, run_root, file, snapshots)
    assert restart(0, run_root.url).step == max((2, *snapshots))
    assert steps_in(run_root) == [1, 2, *snapshots[-1:]]
    assert resume(0, run_root.url, step=2).step == 2
    waypost.save(run_root.url, state_at(9), 9)
    assert len(run_root.attempts()) == len(steps_in(run_root))


def test_it_is_finished_from_the_local_disk_when_memory_is_gone(run_root, tmp_path):
    run_until_killed(0, stage_and_die, run_root, local_dir=tmp_path / "disk", staging_dir=tmp_path / "lost")
    report = restart(0, run_root.url, local_dir=tmp_path / "disk")
    assert (report.step, report.level, resume(0, run_root.url).step) == (2, "disk", 2)


def test_a_damaged_one_is_reported_and_never_committed(run_root, caplog):
    run_until_killed(0, stage_and_die, run_root, snapshots=[3])
    damage(dict(parts_of(run_root.url))[2] / "buffer")
    assert restart(0, run_root.url).step == 3
    assert "a save is lost" in caplog.text
    assert steps_in(run_root) == [1, 3]


def test_a_reader_does_not_finish_a_running_jobs_save(run_root):
    with waypost.Checkpointer(run_root.url, state_at(1)) as job, run_root.stalled("write", "data-"):
        save = job.save(1)
        wait_until(lambda: save.levels)
        report = restart(0, run_root.url)
        assert (report.step, report.notes) == (1, [])
    assert steps_in(run_root) == [1]


def test_a_reader_does_not_fence_the_job_that_is_finishing(run_root):
    run_until_killed(0, stage_and_die, run_root)
    with waypost.Checkpointer(run_root.url, state_at(0)) as job:
        with run_root.stalled("write", "data-") as gate:
            job.restore()
            gate.await_arrival()
            ((step, notes),) = [(found.step, found.notes) for found in run_ranks(0, restart, run_root.url)]
        assert (step, notes) == (2, [])
        advance(job, [3], [3])
    assert steps_in(run_root) == [1, 2, 3]


@also_on_s3
def test_finishing_does_not_fence_a_job_that_runs_on_other_nodes(run_root, tmp_path):
    run_until_killed(0, stage_and_die, run_root)
    with waypost.Checkpointer(run_root.url, state_at(0), staging_dir=tmp_path / "elsewhere") as job:
        assert job.restore().step == 1
        advance(job, [11])
        assert restart(0, run_root.url).step == 2
        assert steps_in(run_root) == [1, 2]
        advance(job, [12], [12])
    assert steps_in(run_root) == [1, 2, 12]
