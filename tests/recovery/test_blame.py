"""Whole inquiries into one step, with workers that compute as each test says."""

from itertools import combinations
from math import isfinite, nan
from random import Random

import pytest

from waypost.recovery import blame
from waypost.recovery.blame import COMMIT, MAX_TRIES, REPLACE, RETRY, RETRY_AS_USUAL, SKIP, Result, Try
from waypost.recovery.guard import NON_FINITE, SPIKE, Guard, Reading


def inquire(compute, workers, shares=None, limit=100.0, is_ordered=True):
    """The verdict, the workers that it names, and each try's shift. `compute` takes a worker, a share and a try."""
    tries, findings, shifts = [], [], [0]
    while True:
        places = {worker: (worker + shifts[-1]) % workers for worker in range(workers)}
        busy = {worker: share for worker, share in places.items() if share < (shares or workers)}
        results = [Result(share, (w,), (compute(w, share, len(tries)),), workers) for w, share in busy.items()]
        total = sum(result.numbers[0] for result in results)
        tries.append(Try(Reading(None, total), results, is_usual=is_ordered or not shifts[-1]))
        findings.append(NON_FINITE if not isfinite(total) else SPIKE if total > limit else "")
        action, faults = blame.decide(Guard(), tries, findings)
        if action not in (RETRY, RETRY_AS_USUAL):
            return action, {worker for (worker,) in faults}, shifts
        suspected = {result.workers[0] for result in blame.worst(tries[-1])}
        idle = places.keys() - busy.keys()
        shifts.append(blame.next_shift(["node"] * workers, suspected, shifts, idle) if action == RETRY else 0)


@pytest.mark.parametrize("bad", [nan, 1e6])
@pytest.mark.parametrize(("workers", "shares"), [(2, 1), (2, 2), (3, 1), (3, 3), (4, 2), (5, 5), (8, 8)])
def test_any_one_or_two_faulty_workers_are_found_and_no_other(workers, shares, bad):
    for faulty in ({*some} for count in (1, 2) if count < workers for some in combinations(range(workers), count)):
        if min(faulty) >= shares:
            continue
        action, named, _ = inquire(
            lambda w, share, _, faulty=faulty: bad * (w + 1) if w in faulty else share + 1, workers, shares
        )
        assert action in (COMMIT, REPLACE) and named and named <= faulty, faulty


def test_a_bad_batch_takes_two_tries_and_a_faulty_worker_beside_it_is_named():
    assert inquire(lambda _, share, __: nan if share == 1 else 1, 4) == (SKIP, set(), [0, 1])
    assert inquire(lambda w, share, at: nan if share == 1 or (w, at) == (3, 0) else 1, 4)[:2] == (SKIP, {3})
    assert inquire(lambda w, share, _: nan if share == 1 or w == 0 else 1, 2)[:2] == (REPLACE, {0})


def test_a_spike_at_the_threshold_names_nobody_and_ends_with_the_usual_shares():
    verdict = inquire(lambda w, share, at: 25 + (1e-5 if at % 2 == 0 else -1e-5), 4, is_ordered=False)
    assert verdict == (COMMIT, set(), [0, 1, 0])


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_program_that_is_sometimes_bad_by_chance_has_nobody_named(workers):
    rng = Random(workers)
    for _ in range(300):
        _, named, shifts = inquire(
            lambda w, _, at: nan if (w, at) == (0, 0) or rng.random() < 0.02 else 1 + rng.random(), workers
        )
        assert not named and len(shifts) <= MAX_TRIES


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_fault_is_named_though_kernels_round_differently_each_time(workers):
    rng = Random(workers)
    verdict = inquire(lambda w, _, at: nan if (w, at) == (0, 0) else 1 + 1e-4 * rng.random(), workers)
    assert verdict[:2] == (COMMIT, {0})


def test_a_worker_that_is_always_bad_is_found_despite_the_program_s_randomness():
    rng = Random(0)
    assert inquire(lambda w, *_: nan if w == 1 else 1 + rng.random(), 3)[:2] == (REPLACE, {1})


def test_spikes_that_never_agree_are_skipped_in_the_end():
    tries = [Try(Reading(None, 10.0**at), [Result(0, (0,), (1.0,))]) for at in range(3, 3 + MAX_TRIES)]
    actions = [blame.decide(Guard(), tries[:count], [SPIKE] * count).action for count in range(1, MAX_TRIES + 1)]
    assert actions == [RETRY] * (MAX_TRIES - 1) + [SKIP]


def test_a_suspect_s_share_goes_to_another_node_and_not_to_another_suspect():
    nodes = ["a"] * 8 + ["b"] * 8
    for suspected in ({5}, {4, 5}, {0, 8}):
        shift = blame.next_shift(nodes, suspected, [0])
        takers = {(replica - shift) % 16: replica for replica in suspected}
        assert suspected.isdisjoint(takers) and all(nodes[taker] != nodes[giver] for taker, giver in takers.items())
