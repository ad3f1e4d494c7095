"""What is the only copy of some work stays, and what was given up does not come back."""

import contextlib
import errno
import shutil
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.checkpoint.faults import listed, move_to, resume, state_at, steps_in, wait_until
from tests.checkpoint.levels import nodes
from tests.checkpoint.levels.test_finishing import stage_and_die
from tests.checkpoint.levels.test_memory import crash
from tests.checkpoint.node_stores import advance, restart, run_until_killed, steps_on
from tests.ranks import run_ranks
from waypost.checkpoint.levels.node_store import NodeStore
from waypost.checkpoint.save.slots import pool, slot
from waypost.universal_format import run_log
from waypost.universal_format.checksums import seal, unseal
from waypost.universal_format.storage import open_storage


def refuse():
    raise OSError(errno.EIO, "the store is down")


def test_a_failed_last_save_keeps_the_snapshots_after_it(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        advance(checkpointer, [1], [1])
        with run_root.before("write", "data-", refuse), pytest.raises(waypost.StorageError):
            advance(checkpointer, [2], [2])
        advance(checkpointer, [3, 4])
    assert restart(0, run_root.url).step == 4


@pytest.mark.parametrize("deleted", ["before the save", "before the commit"])
def test_one_more_save_does_not_bring_a_deleted_root_back(run_root, deleted):
    commit = run_log.EpochWriter.commit

    def lose_the_log_and_commit(*args, **options):
        shutil.rmtree(f"{run_root.url}/log")
        commit(*args, **options)

    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        advance(checkpointer, [1])
        if deleted == "before the save":
            shutil.rmtree(run_root.url)
        patched = commit if deleted == "before the save" else lose_the_log_and_commit
        with mock.patch.object(run_log.EpochWriter, "commit", patched), pytest.raises(waypost.FencedError):
            advance(checkpointer, [2], [2])
    assert not restart(0, run_root.url).found


def first_calls(rank, folder):
    state = nodes.state_at(0, rank, 2)
    nodes.snapshot(folder, rank, "ab")
    with nodes.crashing(folder, rank, "ab", state) as checkpointer:
        checkpointer.restore()
        after_restore = checkpointer.save(2).wait().levels
    with nodes.crashing(folder, rank, "ab", state) as checkpointer:
        checkpointer.preempt()
        urgent = checkpointer.save(3).wait().levels
    nodes.snapshot(folder, rank, "ab", [4])
    down = mock.patch.object(run_log.EpochWriter, "commit", side_effect=waypost.StorageError("the store is down"))
    with nodes.crashing(folder, rank, "ab", state) as checkpointer, down, pytest.raises(waypost.StorageError):
        checkpointer.save(5).wait()
    dist.barrier()
    kept = {held.part.label.step for held in nodes.node_store_of(folder, "ab"[rank]).held()}
    with nodes.open_job(folder / "early", rank, "ab", state) as checkpointer:
        with mock.patch.object(run_log.EpochWriter, "__init__", side_effect=waypost.DeadlineError("no progress")):
            skipped = checkpointer.snapshot(1).wait().skipped
        checkpointer.claim()
        return after_restore, urgent, 4 in kept, skipped, checkpointer.snapshot(2).wait().levels


def test_a_jobs_first_call_on_several_nodes(tmp_path):
    everywhere = ("memory", "peer", "root")
    assert run_ranks(2, first_calls, tmp_path) == [(everywhere, everywhere, True, True, ("memory", "peer"))] * 2


def test_snapshots_go_on_when_memory_has_room_only_for_those_kept(run_root, tmp_path, monkeypatch):
    def room_for_two(nbytes, folder, *, in_memory):
        if in_memory and sum(bool(path.stat().st_size) for path in (tmp_path / "shm").rglob("buffer")) >= 2:
            raise OSError(errno.ENOSPC, "full")

    for module in (slot, pool):
        monkeypatch.setattr(module, "check_room", room_for_two)
    with waypost.Checkpointer(run_root.url, state_at(0), memory_keep=2, staging_dir=tmp_path / "shm") as checkpointer:
        advance(checkpointer, range(1, 7))
        assert (checkpointer.stats.skipped_snapshots, checkpointer.restore().step) == (0, 6)


def test_a_snapshot_that_is_skipped_with_nothing_pending_warns_once(run_root, caplog):
    full = mock.patch.object(pool.SlotPool, "has_room_for_snapshot", return_value=False)
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer, full:
        advance(checkpointer, [1, 2])
    assert caplog.text.count("lack of room") == 1


def test_an_epoch_that_is_given_out_again_does_not_revive_its_first_holder(run_root, tmp_path):
    waypost.save(run_root.url, state_at(1), 1)
    shutil.copytree(run_root.url, tmp_path / "backup")
    crash(run_root.url, [7, 8, 9])
    shutil.rmtree(run_root.url)
    (tmp_path / "backup").rename(run_root.url)
    waypost.save(run_root.url, state_at(2), 2)
    run_log.EpochWriter(open_storage(run_root.url))
    assert restart(0, run_root.url).step == 2
    crash(run_root.url, [3])
    assert steps_on(run_root.url) == [3]


def test_a_log_record_without_earlier_writers_is_read(run_root):
    crash(run_root.url, [1, 2], [1])
    run_log.EpochWriter(open_storage(run_root.url))
    last = run_root.files("log/*")[-1]
    record = unseal(run_root.read(last), dict, last)
    del record["checksum"], record["earlier_writers"]
    run_root.write(last, seal(record))
    report = restart(0, run_root.url)
    assert (report.step, report.skipped) == (2, [])


def test_a_clean_close_commits_the_last_finite_snapshot_and_marks_a_later_one(run_root):
    model = torch.nn.Linear(2, 2)
    with waypost.Checkpointer(run_root.url, {"model": model}, keep=1) as checkpointer:
        checkpointer.snapshot(1).wait()
        model.bias.data.fill_(torch.nan)
        checkpointer.snapshot(2).wait()
        model.bias.data.zero_()
    assert [(found.step, found.healthy) for found in listed(run_root)] == [(1, True), (2, False)]


def test_looking_at_an_old_step_leaves_the_newer_snapshots(run_root):
    crash(run_root.url, [1, 2, 3], [1])
    assert restart(0, run_root.url, step=1).step == 1
    assert restart(0, run_root.url).step == 3


def test_a_job_that_commits_nothing_leaves_a_staged_save(run_root):
    run_until_killed(0, stage_and_die, run_root)
    with contextlib.suppress(MemoryError), waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        advance(checkpointer, [7])
        raise MemoryError
    restart(0, run_root.url)
    assert resume(0, run_root.url, step=2).step == 2


def test_a_preemption_wakes_a_save_that_waits_for_a_slot(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0), slots=1) as checkpointer, run_root.stalled("write", "data-"):
        checkpointer.save(1)
        move_to(checkpointer.state, 2)
        saves = []
        saving = threading.Thread(target=lambda: saves.append(checkpointer.save(2)))
        saving.start()
        wait_until(lambda: checkpointer._engine._session.preemption._passed == 2)
        checkpointer.preempt()
        wait_until(lambda: saves and saves[0].levels)
        saving.join()
    assert steps_in(run_root) == [1, 2]


def test_slots_that_were_removed_are_replaced(run_root, tmp_path):
    with waypost.Checkpointer(run_root.url, state_at(0), staging_dir=tmp_path / "shm") as checkpointer:
        advance(checkpointer, [1, 2, 3])
        shutil.rmtree(tmp_path / "shm")
        advance(checkpointer, [4, 5, 6])
        assert (checkpointer.stats.skipped_snapshots, checkpointer.restore().step) == (0, 6)


@pytest.mark.parametrize("claimed", [False, True])
def test_an_outage_before_the_first_snapshot_does_not_end_the_job(run_root, caplog, claimed):
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        with run_root.before("write", "log", refuse), contextlib.suppress(waypost.StorageError):
            checkpointer.claim()
        if claimed:
            checkpointer.claim()
        with run_root.before("write", "log", refuse):
            assert [checkpointer.snapshot(step).wait().skipped for step in (1, 2)] == [not claimed] * 2
        assert checkpointer.snapshot(3).wait().levels == ("memory",)
    assert caplog.text.count("until the root can be claimed") == (not claimed)


def test_the_spellings_of_an_s3_root_share_a_shelf():
    urls = ["s3://b/o", "s3a://b/o", "s3://b//o/", "s3://b/other"]
    same, *others = (NodeStore.of("memory", "/base", SimpleNamespace(url=url), None).path for url in urls)
    assert [path == same for path in others] == [True, True, False]
