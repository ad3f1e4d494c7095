"""Losing nodes: what parity brings back, and what it costs."""

from unittest import mock

import pytest
import torch.distributed as dist

from tests.checkpoint.levels import nodes
from tests.ranks import run_ranks

# What is asked for, the job, and the losses that this many nodes can bear.
CASES = [
    ((1, 1), "aaabbc", 1),
    ((1, 2), "abbbcd", 2),
    ((2, 1), "abacdd", 1),
    ((2, 2), "abccde", 2),
    ((3, 1), "abcdee", 1),
    ((4, 1), "aaaaab", 1),
    ((4, 2), "aabbcc", 2),
    ((3, 2), "abbbbb", 1),
]


def lose_every_set(rank, folder):
    found = {}
    for redundancy, job, m in CASES:
        here = folder / job
        with nodes.logged_warnings() as warnings:
            levels, stats = nodes.snapshot(here, rank, job, (1, 2), redundancy=redundancy)
        restored = {lost: nodes.restore(here, rank, nodes.without(job, lost)) for lost in nodes.losses(job, m)}
        found[job] = levels, stats, warnings, restored
    here = folder / "abccde"
    found["moved"] = {job: nodes.restore(here, rank, job) for job in ("edcXbb", "cdeeec", "ecabdd")}
    found["fewer"] = {job: nodes.restore(here, rank, job, own=False) for job in ("cde", "ebad")}
    found["alone"] = nodes.restore(folder / "aaaaab", rank, "b", own=False)
    nodes.first_ranks(3)
    if rank < 3:
        nodes.snapshot(folder / "grown", rank, "abc", (2,), redundancy=(2, 1))
    dist.barrier()
    found["more"] = nodes.restore(folder / "grown", rank, "XYbbcZ", own=False)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(6, lose_every_set, tmp_path_factory.mktemp("losses"), timeout=280)


@pytest.mark.parametrize(("redundancy", "job", "m"), CASES)
def test_any_m_nodes_can_be_lost(ranks, redundancy, job, m):
    for rank, found in enumerate(ranks):
        levels, stats, warnings, restored = found[job]
        assert (levels, stats.snapshots, stats.unprotected) == (("memory", "peer"), 2, 0)
        too_few = m < redundancy[1] and rank == 0
        assert warnings == ["with 2 nodes, snapshots survive the loss of 1 at most"] * too_few
        for lost, outcome in restored.items():
            assert outcome.summary == (2, True, True), (rank, lost, outcome.skipped)
            assert outcome.report.level == ("peer" if job[rank] in lost else "memory")


def test_ranks_that_land_on_other_nodes_get_their_own_values(ranks):
    assert [outcome.summary for found in ranks for outcome in found["moved"].values()] == [(2, True, True)] * 18


def test_fewer_ranks_restore_from_the_nodes_that_are_left(ranks):
    outcomes = [outcome for found in ranks for outcome in (*found["fewer"].values(), found["alone"]) if outcome]
    assert [outcome.summary for outcome in outcomes] == [(2, True, True)] * 8


def test_more_ranks_restore_from_the_nodes_that_are_left(ranks):
    assert [found["more"].summary for found in ranks] == [(2, True, True)] * 6


def lose_one_under_reed_solomon(rank, folder):
    with mock.patch("waypost.checkpoint.levels.parity.is_xor", lambda m: False):
        nodes.snapshot(folder, rank, "abc", (2,), redundancy=(2, 1))
    return nodes.restore(folder, rank, "aBc").summary


def test_a_single_parity_that_is_not_an_xor_is_still_read(tmp_path):
    assert run_ranks(3, lose_one_under_reed_solomon, tmp_path) == [(2, True, True)] * 3


def measure(rank, folder, redundancies):
    return [nodes.snapshot(folder / str(r), rank, "abcde", even=True, redundancy=r)[1] for r in redundancies]


def test_parity_takes_m_over_k_of_the_memory_and_each_byte_is_sent_m_times(tmp_path):
    redundancies = [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (3, 2), (4, 1)]
    ranks = run_ranks(5, measure, tmp_path, redundancies)
    for number, (k, m) in enumerate(redundancies):
        folder = tmp_path / str((k, m))
        data, parity = (sum(f.stat().st_size for f in folder.glob(f"memory/**/{n}")) for n in ("buffer", "parity"))
        assert parity / data == pytest.approx(m / k, rel=0.3)
        sent = sum(stats[number].peer_bytes_sent for stats in ranks)
        assert m <= sent / nodes.truth(1).nbytes < 1.3 * m


def lose_too_many(rank, folder):
    state = nodes.state_at(0, rank, 4)
    with nodes.crashing(folder / "saved", rank, "abcd", state, redundancy=(2, 1)) as checkpointer:
        for step, keep in ((1, checkpointer.save), (2, checkpointer.snapshot)):
            nodes.advance(state, step, rank, 4)
            keep(step).wait()
    nodes.snapshot(folder / "empty", rank, "abcd", redundancy=(2, 1))
    jobs = ("ABcd", "aBcD", "aBCD")
    return [[nodes.restore(folder / root, rank, job) for job in jobs] for root in ("saved", "empty")]


def test_more_than_m_losses_fall_to_the_root_and_say_so(tmp_path):
    for saved, empty in run_ranks(4, lose_too_many, tmp_path):
        for outcome in saved:
            assert (outcome.report.step, outcome.exact) == (1, True)
            assert "the nodes' copy of" in outcome.skipped
        for outcome in empty:
            assert (outcome.report.found, outcome.exact) == (False, True)
            assert "the nodes' copy of" in outcome.skipped
