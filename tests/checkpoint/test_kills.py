"""A kill at any instant leaves a checkpoint that loads, and nothing that gets in the next run's way."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import waypost
from tests.checkpoint.faults import also_on_s3, error_of, resume, save_steps, state_at, steps_in, wait_until
from tests.checkpoint.node_stores import advance
from tests.ranks import run_ranks, start_ranks


def die():
    os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait()


def leaving_folders_to_others(root):
    """Ranks race to make an attempt's folder. If the victim won only sometimes, its boundaries would shift."""
    real = os.mkdir

    def mkdir(path, *args):
        if str(path).startswith(root.url):
            wait_until(lambda: os.path.isdir(path))
        real(path, *args)

    return mock.patch.object(os, "mkdir", mkdir)


def save_and_die(rank, root, victim, boundary):
    passed = itertools.count()
    dying = root.before_each_change(lambda: next(passed) == boundary and die())
    with dying if rank == victim else leaving_folders_to_others(root):
        save_steps(rank, root.url, [2], keep=1)


@pytest.mark.parametrize(
    ("run_root", "world_size", "victim"),
    [("local", 0, 0), ("local", 2, 0), ("local", 2, 1), ("s3", 2, 0), ("s3", 2, 1)],
    indirect=["run_root"],
)
def test_a_kill_at_each_boundary(run_root, world_size, victim):
    seen = []
    # Enough for the log to be trimmed as well.
    save_steps(0, run_root.url, [1] * 8, keep=1)
    for boundary in itertools.count():
        with start_ranks(world_size, save_and_die, run_root, victim, boundary) as ranks:
            (outcome,) = ranks.outcomes(ranks=[victim])
            if outcome.returned:
                ranks.values()
                break
        assert outcome.exit_code == -signal.SIGKILL, outcome.describe()
        report = resume(0, run_root.url)
        seen.append(report.step)
        unfinished = [name for name in run_root.attempts() if name.startswith("step-00000002") and report.step == 1]
        assert [what.rpartition("/")[2] for what, why in report.skipped if "never finished" in why] == unfinished
        with waypost.Checkpointer(run_root.url, state_at(1), keep=1) as checkpointer:
            checkpointer.restore()
            advance(checkpointer, [1], [1])
        assert len(run_root.attempts()) == 1
    assert seen == sorted(seen)
    assert set(seen) == ({1} if victim else {1, 2})
    assert resume(0, run_root.url).step == 2


@also_on_s3
def test_a_kill_during_the_first_save_leaves_a_new_run(run_root):
    with start_ranks(0, die_before, run_root, "manifest") as ranks:
        assert ranks.outcomes()[0].exit_code == -signal.SIGKILL
    report = resume(0, run_root.url)
    assert not report.found
    assert "never finished" in str(report)


def die_before(rank, root, part):
    with root.before("write", part, die):
        save_steps(rank, root.url, [10])


def save_after_a_pause(rank, root, part, signals):
    def pause():
        (signals / "paused").touch()
        wait_until((signals / "wake").exists)

    with root.before("write", part, pause):
        return error_of(waypost.save, root.url, state_at(666), 10)


@pytest.mark.parametrize("part", ["data-", "manifest"])
@also_on_s3
def test_an_old_writer_that_wakes_cannot_commit(run_root, tmp_path, part):
    with start_ranks(4, save_after_a_pause, run_root, part, tmp_path) as old:
        wait_until((tmp_path / "paused").exists)
        run_ranks(2, save_steps, run_root.url, [10])
        (tmp_path / "wake").touch()
        errors = old.values()
    assert [type(error) for error in errors] == [waypost.FencedError] * 4
    report = resume(0, run_root.url)
    assert (report.step, report.world_size, report.skipped) == (10, 2, [])
    assert len(run_root.attempts()) == 1


@also_on_s3
def test_the_files_of_dead_ranks_do_not_mix_with_the_retry(run_root):
    with start_ranks(4, die_before, run_root, "manifest") as ranks:
        ranks.outcomes(ranks=[0])
    assert len(run_root.files("checkpoints/*/data-*")) == 4
    run_ranks(2, save_steps, run_root.url, [10])
    assert len(run_root.files("checkpoints/*/data-*")) == 2
    assert resume(0, run_root.url).step == 10


@also_on_s3
def test_a_fenced_checkpointer_stays_fenced(run_root):
    with waypost.Checkpointer(run_root.url, state_at(1)) as old:
        old.save(1).wait()
        save_steps(0, run_root.url, [2])
        for step in (3, 4):
            with pytest.raises(waypost.FencedError, match="one job per root"):
                old.save(step).wait()
    assert steps_in(run_root) == [1, 2]


@also_on_s3
def test_on_commit_fires_once_and_only_when_another_process_can_load(run_root):
    loaded = []

    def on_commit(report):
        loaded.append((report.step, run_ranks(0, resume, run_root.url)[0].step))

    with (
        waypost.Checkpointer(run_root.url, state_at(5), on_commit=on_commit) as checkpointer,
        run_root.stalled("write", "manifest") as gate,
    ):
        checkpointer.save(5)
        gate.await_arrival()
        assert loaded == []
        assert not resume(0, run_root.url).found
    assert loaded == [(5, 5)]


def count_callbacks(rank, url):
    reports = []
    save_steps(rank, url, [1, 2], on_commit=reports.append)
    return [report.step for report in reports]


def test_on_commit_runs_on_rank_0_alone(run_root):
    assert run_ranks(2, count_callbacks, run_root.url) == [[1, 2], []]


def test_on_commit_may_use_another_checkpointer_but_not_its_own(run_root, tmp_path):
    def on_commit(report):
        waypost.save(tmp_path / "export", waypost.load(report.url), report.step, local=True)
        checkpointer.wait()

    with waypost.Checkpointer(run_root.url, state_at(1), on_commit=on_commit) as checkpointer:
        error = error_of(checkpointer.save(1).wait)
    assert "is committed, but on_commit failed" in str(error)
    assert "cannot use its Checkpointer" in str(error)
    assert [resume(0, url).step for url in (run_root.url, tmp_path / "export")] == [1, 1]


@also_on_s3
def test_a_reader_whose_checkpoint_is_collected_moves_on_or_fails_clearly(run_root):
    save_steps(0, run_root.url, [1], keep=1)
    opened = waypost.open(run_root.url)
    with ThreadPoolExecutor(1) as pool:
        with run_root.stalled("read", file_in_first(run_root)) as gate:
            reader = pool.submit(resume, 0, run_root.url)
            gate.await_arrival()
            save_steps(0, run_root.url, [2], keep=1)
        report = reader.result()
    assert report.step == 2
    assert "retention removed it" in str(report)
    with pytest.raises(waypost.CorruptError, match="is missing"):
        opened.read("weight")


def file_in_first(root):
    return f"{root.attempts()[0]}/index-"
