"""The level on a node's own disk."""

import errno
import threading
from unittest import mock

import pytest

import waypost
from tests.checkpoint.faults import move_to, resume, state_at, steps_in, wait_until
from tests.checkpoint.node_stores import advance, advance_and_die, damage, parts_of, restart, run_until_killed, steps_on
from tests.ranks import run_ranks
from waypost.universal_format.storage.local import LocalStorage


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


def run(rank, url, steps, saves, **options):
    with waypost.Checkpointer(url, state_at(0), **options) as checkpointer:
        advance(checkpointer, steps, saves)
    return checkpointer.stats.last_save.levels


def test_saves_are_drained_to_the_root_and_kept_across_restarts(run_root, disk):
    for steps, kept in [([1, 2, 3], [2, 3]), ([4], [3, 4]), ([5, 6], [5, 6])]:
        assert run(0, run_root.url, steps, steps, local_dir=disk) == ("memory", "disk", "root")
        assert steps_on(run_root.url, "disk", local_dir=disk) == kept
    assert steps_in(run_root) == [1, 2, 3, 4, 5, 6]


def test_every_nth_snapshot_survives_the_loss_of_memory(run_root, disk, tmp_path):
    options = {"local_dir": disk, "local_every": 2, "local_keep": 1, "staging_dir": tmp_path / "lost"}
    run_until_killed(2, advance_and_die, run_root.url, range(1, 6), **options)
    assert steps_on(run_root.url, "disk", local_dir=disk) == [4, 4]
    for report in run_ranks(3, restart, run_root.url, local_dir=disk):
        assert (report.step, report.level, report.bytes_by_level) == (4, "disk", {"disk": report.bytes_read})


@pytest.mark.parametrize("memory", [True, False])
def test_a_slow_root_holds_up_saves_only_at_the_bound(run_root, disk, memory):
    with waypost.Checkpointer(run_root.url, state_at(0), local_dir=disk, slots=1, local_keep=3, memory=memory) as job:
        with run_root.stalled("write", "data-"):
            for step in range(1, 5):
                move_to(job.state, step)
                save = job.save(step)
            wait_until(lambda: "disk" in save.levels)
            move_to(job.state, 5)
            fifth = threading.Thread(target=job.save, args=[5])
            fifth.start()
            fifth.join(0.2)
            assert fifth.is_alive()
            assert steps_on(run_root.url, "disk", local_dir=disk) == [1, 2, 3, 4]
        fifth.join()
    assert [resume(0, run_root.url, step=step).step for step in range(1, 6)] == steps_in(run_root)
    assert steps_on(run_root.url, "disk", local_dir=disk) == [3, 4, 5]


def test_saves_that_the_root_fails_do_not_pile_up(run_root, disk):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with waypost.Checkpointer(run_root.url, state_at(0), local_dir=disk, local_keep=1) as job:
        with run_root.before("write", "data-", fail):
            for step in (1, 2, 3):
                with pytest.raises(waypost.StorageError):
                    advance(job, [step], [step])
                job.wait()
                assert steps_on(run_root.url, "disk", local_dir=disk) == [step]
        advance(job, [4], [4])
    assert steps_on(run_root.url, "disk", local_dir=disk) == [4]


def test_a_damaged_copy_is_passed_over_for_the_roots(run_root, disk):
    run(0, run_root.url, [1], [1], local_dir=disk)
    assert restart(0, run_root.url, local_dir=disk).level == "disk"
    damage(next(parts_of(run_root.url, "disk", local_dir=disk)[0][1].glob("data-*")))
    report = restart(0, run_root.url, local_dir=disk)
    assert (report.step, report.level) == (1, "root")
    assert str(disk) in report.skipped[0].what


def test_an_unwritable_disk_only_warns(run_root, disk, caplog):
    disk.touch()
    assert run(0, run_root.url, [1, 2], [2], local_dir=disk, local_every=1) == ("memory", "root")
    assert "the local disk was passed over" in caplog.text


def run_with_a_full_disk(rank, url, disk):
    real = LocalStorage.write

    def write(storage, *args):
        if rank and storage.url.startswith(str(disk)):
            raise waypost.StorageError("No space left on device")
        return real(storage, *args)

    with mock.patch.object(LocalStorage, "write", write):
        return run(rank, url, range(8), range(8), local_dir=disk)


def test_a_full_disk_on_one_rank_costs_no_save_and_leaves_no_litter(run_root, disk):
    assert run_ranks(2, run_with_a_full_disk, run_root.url, disk) == [("memory", "root")] * 2
    assert (resume(0, run_root.url).step, list(disk.iterdir())) == (7, [])
