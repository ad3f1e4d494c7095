"""Snapshots beside slow ranks and slow or absent roots."""

import contextlib
import gc
import random
import time

import torch
import torch.distributed as dist

import waypost
from tests.checkpoint.faults import held_stager, move_to, resume, short_deadline, state_at, step_of, steps_in
from tests.checkpoint.node_stores import advance, folders_of
from tests.checkpoint.test_resources import STATE_BYTES, usage
from tests.ranks import run_ranks


def snapshot_behind_a_slow_rank(rank, url):
    with waypost.Checkpointer(url, state_at(0)) as checkpointer:
        with held_stager() if rank else contextlib.nullcontext():
            handles = [checkpointer.snapshot(0) for _ in range(5)]
            dist.barrier()
        handles += [checkpointer.snapshot(0, block=True) for _ in range(5)]
        return [handle.wait().skipped for handle in handles], checkpointer.stats


def test_with_no_slot_a_snapshot_is_skipped_on_all_ranks_unless_it_blocks(run_root):
    for skipped, stats in run_ranks(2, snapshot_behind_a_slow_rank, run_root.url):
        assert skipped == [False] * 2 + [True] * 3 + [False] * 5
        assert (stats.snapshots, stats.skipped_snapshots) == (7, 3)


def test_slow_uploads_pin_only_their_own_slots(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        advance(checkpointer, [0])
        with run_root.stalled("write", "data-"):
            for step in (1, 2):
                move_to(checkpointer.state, step)
                checkpointer.save(step)
            advance(checkpointer, range(3, 20))
            assert (checkpointer.stats.snapshots, steps_in(run_root)) == (18, [])
            assert len(folders_of(run_root.url)) == 4
    assert [resume(0, run_root.url, step=step).step for step in (1, 2)] == [1, 2]


def test_snapshots_go_on_in_an_s3_outage_while_a_save_fails_loudly(s3_root, s3_proxy, caplog):
    state = state_at(0)
    with waypost.Checkpointer(s3_root, state) as checkpointer:
        advance(checkpointer, [1, 2], [2])
        with short_deadline(checkpointer, 4), s3_proxy.outage():
            save, step = checkpointer.save(2), 2
            while not save.done():
                advance(checkpointer, [step := step + 1])
                time.sleep(0.1)
            advance(checkpointer, [step + 1])
        assert "Could not connect" in caplog.text and checkpointer.stats.failed == 1
        advance(checkpointer, [99])
        assert checkpointer.stats.snapshots >= 3 and checkpointer.stats.skipped_snapshots == 0
        assert (checkpointer.restore().level, step_of(state)) == ("memory", 99)
        advance(checkpointer, [100], [100])
    assert resume(0, s3_root).step == 100


def snapshot_for_long(rank, url):
    gc.disable()
    delays = random.Random(rank)
    state = state_at(0) | {"bulk": torch.zeros(STATE_BYTES // 4)}
    with waypost.Checkpointer(url, state, keep=1) as checkpointer:

        def run(steps):
            for step in steps:
                time.sleep(delays.choice([0, 0, 0.002, 0.02]))
                dist.all_reduce(torch.ones(4))
                move_to(state, step)
                state["bulk"] += 1
                checkpointer.snapshot(step, block=step % 10 == 9) if step % 10 else checkpointer.save(step)
            checkpointer.wait()
            # Each slot holds a lock and a mapping, and how many are made depends on timing.
            found, slots = usage(), len(checkpointer._engine._session.saver._pool._file_backed)
            return found | {"descriptors": found["descriptors"] - 2 * slots}

        before, after = run(range(20)), run(range(20, 220))
        move_to(state, 0)
        checkpointer.restore()
        return before, after, checkpointer.stats, step_of(state), len(folders_of(url))


def test_usage_is_flat_over_snapshots_with_delays_and_collectives(run_root):
    results = run_ranks(2, snapshot_for_long, run_root.url)
    for before, after, stats, step, folders in results:
        assert after.pop("bytes") - before.pop("bytes") < 5 * STATE_BYTES
        # One key appears for good the first time that a transfer is slow.
        assert after.pop("keys") - before.pop("keys") <= 1
        assert after == before
        assert (stats.saves, stats.snapshots + stats.skipped_snapshots, step) == (22, 198, 219)
        assert stats.snapshots == results[0][2].snapshots
        assert folders <= 8
