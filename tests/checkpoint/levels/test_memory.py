"""Snapshots outlive a killed process, and nothing else does."""

import contextlib
import itertools
import os
import shutil
import signal
import stat
import threading
from pathlib import Path
from unittest import mock

import pytest

import waypost
from tests.checkpoint.faults import full_weight, move_to, state_at, steps_in
from tests.checkpoint.node_stores import (
    advance,
    advance_and_die,
    damage,
    die,
    folders_of,
    parts_of,
    restart,
    run_until_killed,
    steps_on,
)
from tests.checkpoint.training import adamw_state, assert_same, copy_of, draws, seed_all, train
from tests.ranks import run_ranks, start_ranks
from waypost.checkpoint.save import stager


def loop(rank, url, dies_at=None):
    seed_all(0)
    state = adamw_state()
    with waypost.Checkpointer(url, state, keep=2, check_replicas="always") as checkpointer:
        report = checkpointer.restore()
        for step in range(report.step + 1, 11):
            train(state, 1)
            checkpointer.save(step) if step % 4 == 0 else checkpointer.snapshot(step, block=step == dies_at)
            if step == dies_at:
                checkpointer.wait()
                die()
    return report, (copy_of(state), draws())


@pytest.mark.parametrize("world_size", [0, 2])
def test_a_killed_loop_resumes_from_memory_bit_for_bit(tmp_path, run_root, world_size):
    control = run_ranks(world_size, loop, tmp_path / "control")
    run_until_killed(world_size, loop, run_root.url, 7)
    for (report, found), (_, expected) in zip(run_ranks(world_size, loop, run_root.url), control, strict=True):
        assert (report.step, report.level, report.skipped) == (7, "memory", [])
        assert list(report.bytes_by_level) == ["memory"]
        assert_same(found, expected)
    assert steps_in(run_root) == [8, 10]
    assert folders_of(run_root.url) == []


@pytest.mark.parametrize(("before", "after"), [(3, 2), (0, 3)])
def test_memory_restores_into_another_world_size(run_root, before, after):
    run_until_killed(before, advance_and_die, run_root.url, [1, 2, 3], [1])
    for report in run_ranks(after, restart, run_root.url):
        assert (report.step, report.bytes_by_level) == (3, {"memory": report.bytes_read})
        assert report.bytes_read >= full_weight(0).nbytes // after


def die_within_a_snapshot(rank, url, point):
    checkpointer = waypost.Checkpointer(url, state_at(0))
    advance(checkpointer, [1, 2])
    checkpointer.wait()
    points = itertools.count()

    def with_a_point_on_each_side(real):
        def call(*args, **kwargs):
            ours = threading.current_thread().name.startswith("waypost")
            if ours and next(points) == point:
                die()
            result = real(*args, **kwargs)
            if ours and real is stage and next(points) == point:
                die()
            return result

        return call

    stage = stager.stage
    changes = {name: with_a_point_on_each_side(getattr(os, name)) for name in ("unlink", "replace")}
    with mock.patch.multiple(os, **changes), mock.patch.object(stager, "stage", with_a_point_on_each_side(stage)):
        advance(checkpointer, [3])


def test_a_kill_at_each_point_of_a_snapshot_leaves_the_one_before(tmp_path):
    for point in itertools.count():
        with start_ranks(0, die_within_a_snapshot, tmp_path / str(point), point) as ranks:
            (outcome,) = ranks.outcomes()
        if outcome.returned:
            break
        assert outcome.exit_code == -signal.SIGKILL
        assert restart(0, tmp_path / str(point)).step == 2
    assert point > 6
    assert restart(0, tmp_path / str(point)).step == 3


def crash(url, steps, saves=(), **options):
    """Leaving by an exception keeps what a kill would."""
    with contextlib.suppress(KeyError), waypost.Checkpointer(url, state_at(0), **options) as checkpointer:
        checkpointer.restore()
        advance(checkpointer, steps, saves)
        raise KeyError


def test_an_exception_keeps_the_snapshots_and_a_restart_with_no_step_left_commits_the_newest(run_root):
    crash(run_root.url, [1, 2])
    assert restart(0, run_root.url).step == 2
    assert (steps_on(run_root.url), steps_in(run_root)) == ([1, 2], [2])


def test_segments_are_private_whatever_the_umask(run_root, tmp_path):
    umask = os.umask(0)
    try:
        crash(run_root.url, [1, 2], [1], staging_dir=tmp_path / "shm")
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "shm").rglob("*")} == {0o600, 0o700}


@pytest.mark.parametrize("planted", ["link", "open folder"])
def test_a_folder_that_is_not_private_is_neither_read_nor_written(run_root, tmp_path, caplog, planted):
    shm = tmp_path / "shm"
    crash(run_root.url, [1], staging_dir=shm)
    (home,) = shm.iterdir()
    if planted == "link":
        home.symlink_to(home.rename(tmp_path / "elsewhere"))
    else:
        home.chmod(0o777)
    before = sorted(home.resolve().rglob("*"))
    assert not restart(0, run_root.url, staging_dir=shm).found
    crash(run_root.url, [2], staging_dir=shm)
    assert "is not a private folder" in caplog.text
    assert sorted(home.resolve().rglob("*")) == before


def test_a_link_among_the_parts_is_not_followed(run_root, tmp_path):
    crash(run_root.url, [1], staging_dir=tmp_path / "shm")
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious/file").touch()
    (folders_of(run_root.url, staging_dir=tmp_path / "shm")[0].parent / ("0" * 32)).symlink_to(tmp_path / "precious")
    crash(run_root.url, [2, 3], staging_dir=tmp_path / "shm")
    assert os.listdir(tmp_path / "precious") == ["file"]


def test_deleting_the_root_brings_nothing_back(run_root):
    crash(run_root.url, [7, 8, 9], [8])
    shutil.rmtree(run_root.url)
    crash(run_root.url, [])
    waypost.save(run_root.url, state_at(1), 1)
    assert restart(0, run_root.url).step == 1
    assert steps_in(run_root) == [1]


@pytest.mark.parametrize("last", ["snapshot", "save"])
@pytest.mark.parametrize("copied_by", ["the same job", "an earlier job"])
def test_an_older_copy_of_the_root_brings_nothing_back(run_root, tmp_path, copied_by, last):
    options = {"local_dir": tmp_path / "disk"}
    with contextlib.suppress(KeyError), waypost.Checkpointer(run_root.url, state_at(0), **options) as checkpointer:
        advance(checkpointer, [0, 1], [1])
        checkpointer.wait()
        shutil.copytree(run_root.url, tmp_path / "backup")
        advance(checkpointer, [2, 3] if copied_by == "the same job" else [], [2] if last == "snapshot" else [3])
        raise KeyError
    if copied_by == "an earlier job":
        crash(run_root.url, [2, 3], [3] if last == "save" else [], **options)
    shutil.rmtree(run_root.url)
    (tmp_path / "backup").rename(run_root.url)
    crash(run_root.url, [], **options)
    # This claims the epoch that the lost job had.
    waypost.save(run_root.url, state_at(4), 4)
    assert restart(0, run_root.url, **options).step == 4
    assert steps_in(run_root) == [1, 4]


def test_memory_stays_bounded_over_restarts(run_root):
    for first in range(0, 8, 2):
        run_until_killed(2, advance_and_die, run_root.url, [first + 1, first + 2])
        assert steps_on(run_root.url) == [first + 1] * 2 + [first + 2] * 2
        assert len(folders_of(run_root.url)) == 4


def test_a_dead_jobs_slot_is_recycled_but_never_the_one_restored_from(run_root):
    crash(run_root.url, [1, 2])
    (_, older), _ = parts_of(run_root.url)
    crash(run_root.url, [3])
    assert parts_of(run_root.url) == [(3, older)]


def test_the_newest_is_chosen_by_identity_across_levels(run_root):
    crash(run_root.url, [700, 701], [700])
    waypost.save(run_root.url, state_at(100), 100)
    with contextlib.suppress(KeyError), waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        assert (checkpointer.restore().step, checkpointer.restore().level) == (100, "root")
        advance(checkpointer, [50])
        raise KeyError
    assert restart(0, run_root.url).step == 50


def test_memory_keep_holds_that_many_steps(run_root):
    state = state_at(0)
    with waypost.Checkpointer(run_root.url, state, memory_keep=3) as checkpointer:
        advance(checkpointer, range(1, 10))
        assert [checkpointer.restore(step=step).level for step in (9, 8, 7)] == ["memory"] * 3
        assert state["weight"].equal(full_weight(7))
        assert len(folders_of(run_root.url)) == 4
        with pytest.raises(waypost.NotFoundError):
            checkpointer.restore(step=5)


@pytest.mark.parametrize(("saves", "step", "level"), [([2], 2, "root"), ([], 1, "memory")])
def test_a_damaged_copy_is_passed_over_and_reported(run_root, saves, step, level):
    crash(run_root.url, [1, 2], saves)
    damage(parts_of(run_root.url)[-1][1] / "buffer")
    report = restart(0, run_root.url)
    assert (report.step, report.level) == (step, level)
    assert "checksum" in report.skipped[0].why


def test_memory_stands_in_for_a_damaged_root(run_root):
    crash(run_root.url, [1, 2], [2])
    damage(next(Path(run_root.url).rglob("data-*")))
    assert restart(0, run_root.url).level == "memory"


def test_a_readers_close_leaves_what_a_job_left_after_it_began(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0)) as reader:
        reader.restore()
        crash(run_root.url, [1, 2])
    assert restart(0, run_root.url).step == 2


def test_a_running_job_keeps_the_snapshot_that_it_started_from(run_root):
    crash(run_root.url, [1, 2])
    with waypost.Checkpointer(run_root.url, state_at(0)) as job:
        job.restore()
        assert restart(0, run_root.url).step == 2
        assert steps_on(run_root.url) == [1, 2]
        move_to(job.state, 3)
        job.snapshot(3).wait()
        assert restart(0, run_root.url).step == 3
        assert job.save(3).wait().levels == ("memory", "root")


@pytest.mark.parametrize(
    "options",
    [
        {"memory_keep": 0},
        {"local_keep": True},
        {"local_every": 2},
        {"local_every": 0, "local_dir": "disk"},
        {"local_dir": "s3://bucket"},
        {"staging_dir": ""},
        {"mtbf": float("nan")},
        {"mtbf": -1},
    ],
)
def test_a_bad_option_is_named(run_root, options):
    with pytest.raises(waypost.UsageError, match=next(iter(options))):
        waypost.Checkpointer(run_root.url, state_at(0), **options)


def test_a_snapshot_needs_the_memory_level(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0), memory=False) as checkpointer:
        with pytest.raises(waypost.UsageError, match="memory=False"):
            checkpointer.snapshot(1)
        assert checkpointer.save(1).wait().levels == ("root",)
