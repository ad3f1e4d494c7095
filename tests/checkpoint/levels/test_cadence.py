"""With `mtbf`, a snapshot becomes a save when one is due."""

from unittest import mock

import waypost
from tests.checkpoint.faults import resume, state_at, steps_in
from tests.checkpoint.node_stores import advance
from tests.ranks import run_ranks
from waypost.checkpoint.save import stager
from waypost.checkpoint.save.stager import save_interval


def test_the_interval_is_youngs_unless_the_root_is_slower():
    assert save_interval(2, 10, 10_000) == 200
    assert save_interval(2, 150, 10_000) == 300


def snapshot_by_a_clock(rank, url):
    now = 0.0
    checkpointer = waypost.Checkpointer(url, state_at(0), mtbf=1e6)
    with mock.patch.object(stager, "monotonic", lambda: now), checkpointer:
        intervals = [checkpointer.save_interval]
        for step in range(1, 7):
            now += 1e6 if step == 4 and rank == 0 else 0
            advance(checkpointer, [step])
        return [*intervals, checkpointer.save_interval > 0], checkpointer.stats.saves, checkpointer.stats.snapshots


def test_the_first_snapshot_and_each_one_that_is_due_and_the_last_reach_the_root(run_root):
    assert run_ranks(2, snapshot_by_a_clock, run_root.url) == [([None, True], 2, 4)] * 2
    assert steps_in(run_root) == [1, 4, 6]
    assert resume(0, run_root.url).step == 6
