"""The verdicts of audits, on results that are made up."""

import random
from math import inf, nan

import pytest

from waypost.recovery import audits
from waypost.recovery.audits import Result, judge


def result(digest="right", norm=1.0, *, work="work", setup="setup", **more):
    return Result(0, work, setup, str(digest), (norm, 2.0), **more)


def audit(*workers):
    """Each worker is a function from the pass's number to its results. Returns the verdict and the passes it took."""
    passes = []
    while not passes or verdict.again:  # noqa: F821
        found = [compute(len(passes)) for compute in workers]
        passes.append({number: own if isinstance(own, list) else [own] for number, own in enumerate(found)})
        verdict = judge(passes)
    return verdict, len(passes)


def right(_):
    return result()


def flipped(_):
    return result("flipped")


def test_workers_that_agree_pass_at_once():
    verdict, passes = audit(right, right, lambda _: result(setup=None))
    assert (verdict, passes) == (audits.Verdict(passed={0, 1, 2}), 1)


@pytest.mark.parametrize(("size", "passes"), [(3, 13), (4, 11), (8, 9), (64, 6), (1000, 4)])
def test_a_worker_whose_bits_always_differ_is_named(size, passes):
    verdict, taken = audit(flipped, *[right] * (size - 1))
    assert (verdict.wrong, verdict.passed, taken) == ({0: 0.0}, {*range(1, size)}, passes)


def test_several_wrong_workers_are_named_with_their_errors():
    verdict, _ = audit(right, lambda n: result(n, 1.5), right, lambda _: result("nan", nan), right)
    assert verdict.wrong == {1: pytest.approx(0.5 / 5**0.5), 3: inf}


def test_a_worker_that_is_wrong_every_other_time_is_named():
    assert audit(right, right, lambda n: right(n) if n % 2 else flipped(n))[0].wrong == {2: 0.0}


def test_one_difference_names_nobody():
    verdict, passes = audit(right, right, lambda n: right(n) if n else flipped(n))
    assert (verdict.wrong, verdict.passed, verdict.varies, passes) == ({}, {0, 1, 2}, True, 4)


def test_of_two_workers_the_one_that_disagrees_with_itself_is_wrong():
    assert audit(result, right)[0].wrong == {0: 0.0}


@pytest.mark.parametrize("other", [flipped, lambda _: result("far", 9.0, setup=None)])
def test_two_workers_that_each_keep_to_their_result_are_a_tie(other):
    verdict, _ = audit(right, other)
    assert (verdict.wrong, verdict.undecided, verdict.passed) == ({}, {0, 1}, set())


def test_of_two_the_sound_one_is_not_named_for_its_kernels():
    assert audit(lambda n: result("rounded") if n == 5 else right(n), flipped)[0].undecided == {0, 1}
    for stuck in (result("nan", nan), Result(0, "work", "setup", "zero", (0.0, 0.0))):
        verdict, _ = audit(result, lambda _, stuck=stuck: stuck)
        assert (verdict.wrong, verdict.undecided) == ({}, {0, 1})


def test_a_stand_in_breaks_a_tie_and_is_never_named():
    assert [*audit(right, flipped, lambda _: result(is_stand_in=True))[0].wrong] == [1]
    assert not audit(right, right, lambda _: result("other", is_stand_in=True))[0].wrong


def test_workers_that_agree_with_each_other_are_not_named():
    verdict, _ = audit(right, right, right, flipped, flipped)
    assert (verdict.wrong, verdict.undecided) == ({}, {3, 4})


def test_bits_are_compared_only_within_a_setup_and_norms_across_setups():
    verdict, passes = audit(right, right, lambda _: result("rounded", 1.001, setup="more threads"))
    assert (verdict.passed, verdict.inexact, verdict.varies, passes) == ({0, 1, 2}, {2}, False, 1)
    assert [*audit(right, right, lambda _: result("far", 3.0, setup="more threads"))[0].wrong] == [2]


def test_nothing_is_compared_across_devices_or_weights():
    verdict, _ = audit(right, right, lambda _: result("far", 3.0, work="another"))
    assert (verdict.wrong, verdict.passed) == ({}, {0, 1})


def test_results_that_are_all_nan_show_nothing():
    assert audit(*[lambda _: result("nan", nan)] * 3)[0] == audits.Verdict()


def test_a_large_error_is_found_among_kernels_that_are_not_deterministic():
    noise = random.Random(0)

    def noisy(factor):
        return lambda _: result(noise.random(), factor * noise.gauss(1, 1e-3))

    verdict, passes = audit(noisy(1), noisy(1), noisy(1))
    assert (verdict.inexact, verdict.varies, passes) == ({0, 1, 2}, True, 1)
    assert [*audit(noisy(1), noisy(2), noisy(1))[0].wrong] == [1]


def test_a_generator_that_one_worker_has_drawn_from_more_often_names_nobody():
    def drawing(ahead):
        return lambda n: result(n + ahead, random.Random(n + ahead).uniform(1, 3))

    verdict, _ = audit(drawing(0), drawing(0), drawing(0), drawing(100))
    assert not verdict.wrong and not verdict.undecided and verdict.varies


def test_a_shard_is_not_held_against_its_owner_if_a_partner_fed_it_wrongly():
    def worker(own, shard, work):
        return lambda _: [result(own), result(shard, work=work, is_mixed=True)]

    healthy = [worker("right", "a", "shard 0"), worker("right", "b", "shard 1")] * 2
    assert [*audit(worker("flipped", "a", "shard 0"), worker("right", "x", "shard 1"), *healthy)[0].wrong] == [0]
    assert [*audit(worker("right", "a", "shard 0"), worker("right", "x", "shard 1"), *healthy)[0].wrong] == [1]


@pytest.mark.parametrize("size", [2, 3, 5, 40])
def test_chance_never_fails_an_audit(size):
    noise = random.Random(size)
    for _ in range(2400 // size**2 + 30):
        odd, outcomes = noise.choice([0.02, 0.2, 1 / size, 0.5, 1]), noise.choice([1, 2, 10**9])
        spread = noise.choice([1e-6, 0.1, 10])

        def compute(_, odd=odd, outcomes=outcomes, spread=spread):
            if noise.random() >= odd:
                return result()
            return result(outcome := noise.randrange(outcomes), 1 + spread * (outcome * 7919 % 100 + 1) / 100)

        verdict, passes = audit(*[compute] * size)
        assert not verdict.wrong and not verdict.undecided and passes <= audits.MAX_PASSES


def test_a_stage_borrows_witnesses_from_the_ranks_after_it():
    assert [audits.witnesses(range(3, 4), 4, is_repeat) for is_repeat in (False, True)] == [[3, 0], [3, 0, 1]]
    assert [audits.witnesses(range(2), 6, is_repeat) for is_repeat in (False, True)] == [[0, 1], [0, 1, 2]]
    assert audits.witnesses(range(1, 5), 9, is_repeat=True) == [1, 2, 3, 4]
    assert audits.witnesses(range(1), 1, is_repeat=True) == [0]


def test_an_audit_is_due_in_a_new_generation_and_past_each_multiple():
    assert audits.is_due(10, 7, None) and audits.is_due(10, 10, 7) and audits.is_due(10, 23, 10)
    assert not audits.is_due(10, 19, 10) and not audits.is_due(1, 4, 4)
