"""A run that ends well leaves its last step in the root, and what it leaves on the nodes does not pile up."""

import contextlib
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.checkpoint.faults import Gate, also_on_s3, move_to, resume, run_script, state_at, steps_in, wait_until
from tests.checkpoint.levels.test_memory import crash
from tests.checkpoint.node_stores import (
    advance,
    advance_and_die,
    folders_of,
    parts_of,
    restart,
    run_until_killed,
    steps_on,
)
from tests.ranks import run_ranks
from waypost.checkpoint.coordination import coordinator
from waypost.checkpoint.restore.driver import RestoreDriver
from waypost.checkpoint.save.finalizer import Finalizer


def train_to_twelve(rank, url):
    with waypost.Checkpointer(url, state_at(0)) as checkpointer:
        advance(checkpointer, range(1, 13), saves=[5, 10])
        move_to(checkpointer.state, 99)


@also_on_s3
@pytest.mark.parametrize("ranks", [0, 2])
def test_a_clean_close_commits_the_newest_snapshot_and_not_the_live_state(run_root, ranks):
    run_ranks(ranks, train_to_twelve, run_root.url)
    assert steps_in(run_root) == [5, 10, 12]
    assert resume(0, run_root.url).step == 12
    assert folders_of(run_root.url) == []


ENDINGS = {
    "exit": "with waypost.Checkpointer(sys.argv[1], state) as ckpt:\n    ckpt.snapshot(3)\n    sys.exit(0)",
    "no close": "ckpt = waypost.Checkpointer(sys.argv[1], state)\nckpt.snapshot(3)",
    "dropped": "def main():\n    waypost.Checkpointer(sys.argv[1], state).snapshot(3)\nmain()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_that_ends_without_an_error_commits_it(run_root, ending):
    done = run_script(f"import sys, torch, waypost\nstate = {{'w': torch.ones(2)}}\n{ENDINGS[ending]}", run_root.url)
    assert done.returncode == 0, done.stderr
    assert steps_in(run_root) == [3]


def outrun_the_snapshots(rank, url, looks_back):
    model = torch.nn.Linear(64, 64, bias=False)
    with waypost.Checkpointer(url, {"model": model}) as checkpointer:
        real = Finalizer.finalize
        with Gate() as gate, mock.patch.object(Finalizer, "finalize", lambda *args: (gate(), real(*args))):
            handles = []
            for step in range(1, 6):
                model.weight.data.fill_(step)
                handles.append(checkpointer.snapshot(step))
            model.weight.data.fill_(99)
            assert handles[-1].wait().skipped
        if looks_back:
            checkpointer.restore(step=2)


@pytest.mark.parametrize(("ranks", "looks_back"), [(0, False), (2, False), (2, True)])
def test_a_last_snapshot_that_was_skipped_is_saved_as_it_was_at_the_call(run_root, ranks, looks_back):
    run_ranks(ranks, outrun_the_snapshots, run_root.url, looks_back)
    assert steps_in(run_root) == [5]
    assert waypost.load(run_root.url)["model"]["weight"].eq(5).all()


def test_a_close_fails_if_the_root_never_took_a_snapshot(run_root):
    def refuse():
        raise OSError(5, "the store is down")

    with (
        pytest.raises(waypost.StorageError, match="kept nowhere"),
        run_root.before("write", "log", refuse),
        waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer,
    ):
        advance(checkpointer, [1, 2])


def test_a_reader_leaves_the_nodes_as_they_were(run_root):
    crash(run_root.url, [1, 2, 3], [1])
    before = parts_of(run_root.url)
    for options in ({}, {"step": 1}, {"skip": "step"}):
        with waypost.Checkpointer(run_root.url, state_at(0)) as reader:
            reader.restore(**options)
        assert parts_of(run_root.url) == before


def test_waypost_save_of_the_open_state_is_one_of_the_jobs_saves(run_root):
    state = state_at(0)
    with waypost.Checkpointer(run_root.url, state, keep=1) as checkpointer:
        advance(checkpointer, [1, 2], [1])
        waypost.save(run_root.url, dict(state), 2, pin=True)
        assert resume(0, run_root.url).step == 2
        advance(checkpointer, [3, 4], [4])
    assert steps_in(run_root) == [2, 4]


@pytest.mark.parametrize("saves", [[], [1, 2]])
def test_waypost_save_beside_a_job_that_has_only_restored_evicts_nothing(run_root, saves):
    crash(run_root.url, saves, saves)
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        checkpointer.restore()
        waypost.save(run_root.url, {"weight": torch.ones(1)}, 5, keep=1)
    assert steps_in(run_root) == [*saves, 5]
    assert resume(0, run_root.url).step == max(saves, default=0)


def gain_a_tensor_on_one_rank(rank, url):
    with waypost.Checkpointer(url, state_at(0) | ({"new": torch.ones(1)} if rank else {}), timeout=20) as checkpointer:
        return checkpointer.restore(strict=False).step


def test_ranks_agree_that_a_snapshot_was_restored_only_in_part(run_root):
    run_until_killed(2, advance_and_die, run_root.url, [1])
    assert run_ranks(2, gain_a_tensor_on_one_rank, run_root.url) == [1, 1]
    assert steps_in(run_root) == []


def leave_alone(rank, url, how):
    checkpointer = waypost.Checkpointer(url, state_at(0))
    advance(checkpointer, [1])
    with mock.patch.object(coordinator, "_HURRIED_SECONDS", 0.5), contextlib.suppress(MemoryError, SystemExit):
        if rank == 1 and how == "finally":
            with contextlib.closing(checkpointer):
                raise MemoryError
        if rank == 1:
            with checkpointer:
                sys.exit(0)
    dist.barrier()
    checkpointer.__exit__(KeyError, KeyError(), None)


@pytest.mark.parametrize("how", ["finally", "exit"])
def test_a_rank_that_leaves_alone_does_not_wait_for_the_others(run_root, how):
    run_ranks(2, leave_alone, run_root.url, how)
    assert restart(0, run_root.url).step == 1


def test_closing_a_job_that_a_later_one_has_continued_is_no_failure(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0)) as first:
        advance(first, [1])
        crash(run_root.url, [2], [2])
    assert steps_in(run_root) == [2]


def test_a_snapshot_that_is_committed_while_it_is_read_is_not_damaged(run_root):
    job = waypost.Checkpointer(run_root.url, state_at(0))
    with run_root.stalled("write", "data-") as gate:
        move_to(job.state, 1)
        save = job.save(1)
        wait_until(lambda: save.levels)
        real = RestoreDriver.prepare
        with mock.patch.object(RestoreDriver, "prepare", lambda *args: (gate.open(), job.close(), real(*args))):
            assert restart(0, run_root.url).step == 1


def export_on_one_rank(rank, url):
    with waypost.Checkpointer(url, state_at(0), keep=1) as checkpointer:
        for step in (1, 2, 3):
            advance(checkpointer, [step], [step])
            if rank == 1:
                waypost.save(url, {"best": torch.full((2,), step)}, 100 + step, local=True, keep=2)


@also_on_s3
def test_waypost_save_of_another_state_is_kept_beside_the_job(run_root):
    run_ranks(2, export_on_one_rank, run_root.url)
    assert sorted(steps_in(run_root)) == [3, 102, 103]
    assert resume(0, run_root.url).step == 3
    assert waypost.load(run_root.url, step=102)["best"].tolist() == [2, 2]


@pytest.fixture
def places(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    return {"staging_dir": tmp_path / "shm"}


@pytest.mark.parametrize("why", [None, "old", "memory is short"])
def test_a_later_job_clears_dead_runs_out_of_memory_and_loses_nothing(tmp_path, places, why):
    deleted, saved, unsaved = (str(tmp_path / name) for name in ("runs/deleted", "saved", "unsaved"))
    room = shutil.disk_usage(tmp_path)._replace(used=0)
    with mock.patch("shutil.disk_usage", return_value=room) as disk_usage:
        crash(deleted, [1, 2], **places)
        crash(saved, [1, 2], [2], **places)
        crash(unsaved, [1, 2], [1], **places)
        shutil.rmtree(tmp_path / "runs")
        for _, folder in parts_of(saved, **places) + parts_of(unsaved, **places) if why == "old" else ():
            os.utime(folder, (0, 0))
        disk_usage.return_value = room._replace(used=room.total if why == "memory is short" else 0)
        restart(0, str(tmp_path / "later"), **places)
        assert steps_on(deleted, **places) == [1, 2]
        crash(str(tmp_path / "later"), [1], **places)
    left = [[], [], []] if why else [[], [1, 2], [2]]
    assert [steps_on(url, **places) for url in (deleted, saved, unsaved)] == left
    assert [steps_on(url, "disk", **places) for url in (deleted, saved, unsaved)] == [[], [], [2] if why else []]
    report = restart(0, unsaved, **places)
    assert (report.step, report.level) == (2, "disk" if why else "memory")


def test_a_root_that_this_container_cannot_see_is_not_taken_for_deleted(tmp_path, places):
    url = str(tmp_path / "mount" / "run")
    crash(url, [1, 2], **places)
    (tmp_path / "mount").rename(tmp_path / "theirs")
    (tmp_path / "mount").mkdir()
    with mock.patch("os.path.ismount", lambda path: path in ("/", str(tmp_path / "mount"))):
        crash(str(tmp_path / "later"), [1], **places)
    (tmp_path / "theirs").replace(tmp_path / "mount")
    assert restart(0, url, **places).step == 2
