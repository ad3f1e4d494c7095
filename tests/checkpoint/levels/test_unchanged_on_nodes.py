"""Memory, parity and the local disk hold the tensors that do not change once."""

import errno
import os
import shutil
import signal
from contextlib import contextmanager, suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import waypost
from tests.checkpoint.levels.nodes import CrashError, crashing, first_ranks, invert, losses, without
from tests.cli.calling import invoke
from tests.ranks import run_ranks, start_ranks
from waypost.checkpoint.save.committer import Committer
from waypost.checkpoint.save.slots import pool, shared, slot

ROWS, COLUMNS = 1200, 1024
BASE_BYTES = 4 * ROWS * COLUMNS


def base():
    return torch.rand(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0))


def state_at(step, rank=0, size=1, sharded=True):
    """At step 0 the base is zeros, as before a restore."""
    rows = slice(ROWS * rank // size, ROWS * (rank + 1) // size) if sharded else slice(0, ROWS)
    frozen = nn.Parameter(base()[rows] * bool(step), requires_grad=False)
    if sharded:
        frozen = waypost.sharded(frozen, (ROWS, COLUMNS), offset=(rows.start, 0))
    return {"model": nn.ParameterDict({"base": frozen}), "adapter": torch.full((300,), float(step))}


def is_at(state, step, *layout):
    truth = state_at(step, *layout)
    return torch.equal(state["model"]["base"], truth["model"]["base"]) and state["adapter"].equal(truth["adapter"])


@contextmanager
def opened(folder, state, crashes=True, **options):
    checkpointer = waypost.Checkpointer(folder / "run", state, staging_dir=folder / "memory", **options)
    with suppress(CrashError), checkpointer:
        yield checkpointer
        if crashes:
            raise CrashError


def used(folder):
    """Bytes in a folder, with each file counted once whatever its number of names."""
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def run(folder, steps, call="snapshot", crashes=True, **options):
    """Resume and go on. Returns the restore's report, and the most that memory held."""
    state, most = state_at(int(not (folder / "run").exists())), 0
    with opened(folder, state, crashes, memory_keep=2, **options) as checkpointer:
        report = checkpointer.restore()
        assert is_at(state, report.step or 1)
        for step in steps:
            state["adapter"].fill_(step)
            assert not getattr(checkpointer, call)(step).wait().skipped
            checkpointer.wait()
            most = max(most, used(folder / "memory"))
    return report, most


def test_memory_holds_the_base_once_across_snapshots_and_restarts(tmp_path):
    run(tmp_path, [1], "save")
    _, most = run(tmp_path, range(2, 7))
    report, later = run(tmp_path, range(7, 10))
    assert (report.step, report.bytes_by_level.keys()) == (6, {"memory"})
    assert BASE_BYTES < max(most, later) < 1.1 * BASE_BYTES
    assert run(tmp_path, [10], crashes=False)[0].step == 9
    assert used(tmp_path / "memory") == 0 and BASE_BYTES < used(tmp_path / "run") < 1.1 * BASE_BYTES
    assert is_at(waypost.load(tmp_path / "run"), 10)


def test_the_local_disk_holds_the_base_once_and_serves_a_restart(tmp_path):
    options = {"call": "save", "local_dir": tmp_path / "disk", "local_keep": 3}
    run(tmp_path, [1, 2], **options)
    report, _ = run(tmp_path, [3, 4], **options)
    assert (report.step, report.level) == (2, "disk")
    assert BASE_BYTES < used(tmp_path / "disk") < 1.1 * BASE_BYTES
    collected = invoke("gc", tmp_path / "run", "--local-dir", tmp_path / "disk", "--dry-run")
    assert "5.0 MB would be freed" in collected.stdout


def test_a_damaged_copy_on_a_node_is_passed_over_and_not_handed_on(tmp_path):
    run(tmp_path, [1], "save")
    run(tmp_path, [2])
    invert(next((tmp_path / "memory").rglob("shared-*")), 100_000, 8)
    report, _ = run(tmp_path, [3])
    assert report.step == 2 and report.bytes_by_level["root"] > 0
    report, _ = run(tmp_path, [])
    assert (report.step, report.bytes_by_level.keys()) == (3, {"memory"})


def test_a_save_that_a_dead_job_staged_is_finished_with_its_shared_file(tmp_path):
    down = mock.patch.object(Committer, "_write_rest", side_effect=waypost.StorageError("down"))
    with down, opened(tmp_path, state_at(1)) as checkpointer, pytest.raises(waypost.StorageError):
        checkpointer.save(1).wait()
    assert run(tmp_path, [], crashes=False)[0].step == 1
    shutil.rmtree(tmp_path / "memory", ignore_errors=True)
    assert is_at(waypost.load(tmp_path / "run"), 1)


def test_files_that_were_removed_under_a_running_job_are_made_again(tmp_path):
    state = state_at(1)
    with opened(tmp_path, state) as checkpointer:
        checkpointer.snapshot(1).wait()
        shutil.rmtree(tmp_path / "memory")
        state["adapter"].fill_(2)
        assert checkpointer.snapshot(2).wait().levels == ("memory",)
    assert run(tmp_path, [])[0].step == 2


def fill_memory(tmp_path, monkeypatch):
    def check_room(nbytes, folder, *, in_memory):
        if str(folder).startswith(str(tmp_path / "memory")) and nbytes > BASE_BYTES // 2:
            raise OSError(errno.ENOSPC, "full")

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    for module in (pool, shared, slot):
        monkeypatch.setattr(module, "check_room", check_room)


def test_snapshots_work_once_shared_memory_has_room_for_the_base_again(tmp_path, monkeypatch):
    state = state_at(1)
    with opened(tmp_path, state) as checkpointer:
        with monkeypatch.context() as full:
            fill_memory(tmp_path, full)
            assert checkpointer.save(1).wait().levels == ("root",)
        state["adapter"].fill_(2)
        assert checkpointer.snapshot(2, block=True).wait().levels == ("memory",)
    assert run(tmp_path, [])[0].step == 2


def save_and_die(rank, folder):
    with opened(folder, state_at(1)) as checkpointer:
        checkpointer.save(1).wait()
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_first_save_after_a_kill_needs_no_room_for_a_second_base(tmp_path):
    with start_ranks(0, save_and_die, tmp_path) as ranks:
        assert ranks.outcomes()[0].exit_code == -signal.SIGKILL
    held, write_rest = [], Committer._write_rest

    def measure(*arguments):
        held.append(used(tmp_path / "memory"))
        write_rest(*arguments)

    with mock.patch.object(Committer, "_write_rest", measure):
        assert run(tmp_path, [2], "save", crashes=False)[0].step == 1
    assert BASE_BYTES < held[0] < 1.1 * BASE_BYTES


@pytest.mark.parametrize("call", ["snapshot", "save"])
def test_a_base_that_shared_memory_has_no_room_for_goes_elsewhere(tmp_path, monkeypatch, call):
    fill_memory(tmp_path, monkeypatch)
    _, most = run(tmp_path, [1, 2, 3], call)
    assert most < BASE_BYTES // 2 and used(tmp_path / "temporary") < 1.1 * BASE_BYTES
    report, _ = run(tmp_path, [], call)
    assert (report.step, report.level) == (3, "disk" if call == "snapshot" else "root")


def snapshot_and_lose_nodes(rank, folder, job, sharded, redundancy):
    size, sent = len(job), []
    state = state_at(1, rank, size, sharded)
    with crashing(folder, rank, job, state, redundancy=redundancy) as checkpointer:
        for step in (1, 2, 3):
            state["adapter"].fill_(step)
            assert checkpointer.snapshot(step).wait().levels == ("memory", "peer")
            sent.append(checkpointer.stats.peer_bytes_sent)
    held, exact = used(folder / "memory"), []
    for lost in losses(job, redundancy[1]):
        state = state_at(0, rank, size, sharded)
        with crashing(folder, rank, without(job, lost), state, redundancy=redundancy) as checkpointer:
            exact.append(checkpointer.restore().step == 3 and is_at(state, 3, rank, size, sharded))
    dist.barrier(first_ranks(size))
    return held, sent[2] - sent[1], exact


def each_case(rank, folder, cases):
    return [snapshot_and_lose_nodes(rank, folder / str(number), *case) for number, case in enumerate(cases)]


def test_parity_and_mirrors_hold_the_base_once_and_survive_the_loss_of_any_node(tmp_path):
    copies = {("abcd", True, (3, 1)): 4 / 3, ("abcd", True, (2, 2)): 2, ("aabb", False, (1, 1)): 2}
    for results in run_ranks(4, each_case, tmp_path, list(copies)):
        for (held, sent_later, exact), expected in zip(results, copies.values(), strict=True):
            assert expected * BASE_BYTES < held < (expected + 0.2) * BASE_BYTES
            assert sent_later < 50_000 and exact and all(exact)
