"""Ranks that outlive another leave alone what the restart will need: their own parts, and the dead one's."""

import os
import signal
from contextlib import suppress
from unittest import mock

import pytest
import torch.distributed as dist

import waypost
from tests.checkpoint.faults import move_to, state_at, steps_in, wait_until
from tests.checkpoint.node_stores import advance, node_stores_of, restart
from tests.ranks import start_ranks
from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.save.slots.pool import SlotPool
from waypost.checkpoint.save.support.local_disk import LocalDisk


def kill_this_rank():
    os.kill(os.getpid(), signal.SIGKILL)


def spend(fn, *args, **options):
    with start_ranks(2, fn, *args, **options) as ranks:
        return [outcome.exit_code for outcome in ranks.outcomes()]


def miss_the_verdict(rank, url, call, last_round, **options):
    """Rank 0 dies once it has found step 2 whole. It may have said so to its program, and to any other rank."""
    post_all = Coordinator.post_all

    def post(peers, messages):
        if f"save-2/{last_round}/reply/1" in messages:
            kill_this_rank()
        post_all(peers, messages)

    checkpointer = waypost.Checkpointer(url, state_at(0), **options)
    with mock.patch.object(Coordinator, "post_all", post), suppress(waypost.PeerError), checkpointer:
        advance(checkpointer, [1], [1])
        move_to(checkpointer.state, 2)
        getattr(checkpointer, call)(2)


@pytest.mark.parametrize("call", ["save", "snapshot"])
def test_a_rank_that_missed_the_verdict_keeps_its_part_in_memory(run_root, call):
    assert spend(miss_the_verdict, run_root.url, call, "finalize") == [-signal.SIGKILL, 0]
    assert restart(0, run_root.url).step == 2


def test_a_rank_that_missed_the_verdict_keeps_its_part_on_the_disk(run_root, tmp_path):
    options = {"local_dir": tmp_path / "disk", "local_every": 1}
    assert spend(miss_the_verdict, run_root.url, "snapshot", "disk", **options) == [-signal.SIGKILL, 0]
    report = restart(0, run_root.url, staging_dir=tmp_path, **options)
    assert (report.step, report.level) == (2, "disk")


def outlive_a_neighbour(rank, url, owner, name, **options):
    """Rank 1 dies as it makes that call for step 2, and rank 0 after making its own, which it does only then."""

    def await_the_death():
        node_stores = node_stores_of(url, local_dir=options.get("local_dir"))
        wait_until(
            lambda: all(
                not held.alive for node_store in node_stores for held in node_store.held() if held.part.label.rank
            )
        )

    checkpointer = waypost.Checkpointer(url, state_at(0), **options)
    checkpointer.restore()
    advance(checkpointer, [1])
    checkpointer.wait()
    dist.barrier()
    real = getattr(owner, name)

    def call(*args, **kwargs):
        if rank == 0:
            await_the_death()
            real(*args, **kwargs)
        kill_this_rank()

    with mock.patch.object(owner, name, call):
        advance(checkpointer, [2])


def test_a_dead_ranks_slot_is_not_recycled_by_its_own_job(run_root):
    assert spend(outlive_a_neighbour, run_root.url, SlotPool, "take") == [-signal.SIGKILL] * 2
    assert restart(0, run_root.url).step == 1


def test_a_dead_ranks_part_on_the_disk_is_not_taken_for_an_earlier_jobs(run_root, tmp_path):
    options = {"local_dir": tmp_path / "disk", "local_every": 1, "local_keep": 1}
    assert spend(outlive_a_neighbour, run_root.url, LocalDisk, "_delete_old", **options) == [-signal.SIGKILL] * 2
    assert restart(0, run_root.url, staging_dir=tmp_path, **options).step == 2


def outlive_the_committer(rank, root, level, **options):
    """Rank 0 dies while the saves of steps 2 and 3 wait for the root. Rank 1 sees them fail, and tries another."""
    checkpointer = waypost.Checkpointer(root.url, state_at(0), **options)
    with suppress(waypost.PeerError), checkpointer:
        advance(checkpointer, [1], [1])
        with root.stalled("write", "data-"):
            for step in (2, 3):
                move_to(checkpointer.state, step)
                save = checkpointer.save(step)
                wait_until(lambda save=save: level in save.levels)
            with suppress(RuntimeError):
                dist.barrier()
            if rank == 0:
                kill_this_rank()
        for _ in range(3):
            with suppress(waypost.PeerError):
                advance(checkpointer, [4], [4])


@pytest.mark.parametrize("level", ["memory", "disk"])
def test_a_survivor_keeps_the_saves_that_the_death_left_uncommitted(run_root, tmp_path, level):
    options = {"local_dir": tmp_path / "disk", "local_keep": 1} if level == "disk" else {}
    assert spend(outlive_the_committer, run_root, level, **options) == [-signal.SIGKILL, 0]
    options |= {"staging_dir": tmp_path} if level == "disk" else {}
    assert restart(0, run_root.url, **options).level == level
    assert steps_in(run_root) == [1, 2, 3]
