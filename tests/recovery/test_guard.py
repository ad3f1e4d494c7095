"""The decisions about bad steps, followed by a loop whose whole model is one number."""

import json
import random
import statistics
from math import inf, isfinite, nan

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from waypost import CorruptError, DivergenceError, Guard, UsageError
from waypost.recovery import divergence, guard
from waypost.recovery.guard import GuardState, Reading
from waypost.universal_format.manifest import Lineage


def healthy_loss(step):
    return 2 + 3 * 0.97**step + random.Random(step).gauss(0, 0.05)


class Run:
    """`loss(step)` is the data's doing. `damage(step)` is added to the weights, which add to every later loss."""

    def __init__(self, loss=healthy_loss, damage=lambda step: 0.0, options=None):
        self.loss, self.damage, self.options = loss, damage, options or Guard()
        self.state, self.weights, self.applied, self.held, self.rollbacks = GuardState(), 0.0, (), {}, []

    def to(self, total):
        step = 0
        while step < total:
            if found := divergence.left_out_at(self.state, step):
                step = found.stop
                continue
            if divergence.is_copy_due(self.state, step, self.held):
                self.held[step] = self.weights, self.applied, stored(self.state)
            self.held = {one: self.held[one] for one in divergence.states_to_hold(self.state, step, self.held)}
            step = self.take(step)
        divergence.check_ending(self.state, step)
        return self

    def take(self, step):
        reading = Reading(self.loss(step) + self.weights, 1.0)
        if not guard.is_skipped(self.options, guard.judge(self.options, self.state, reading)):
            self.weights, self.applied = self.weights + self.damage(step), (*self.applied, step)
        self.state, step = guard.record(self.options, self.state, step, reading), step + 1
        if (trouble := divergence.find_trouble(self.state, step, None if isfinite(self.weights) else step)) is None:
            return step
        plan = divergence.plan_rollback(self.options, self.state, trouble, self.held)
        self.weights, self.applied, restored = self.held[plan.to]
        self.state = divergence.rolled_back(restored, plan)
        self.held = {one: held for one, held in self.held.items() if one <= plan.to}
        self.rollbacks.append((plan.cause, plan.left_out))
        return plan.to

    def missing(self, total):
        return sorted({*range(total)} - {*self.applied})


def stored(state):
    text = msgspec.json.encode(guard.into_lineage(Lineage(), state))
    return guard.from_lineage(msgspec.json.decode(text, type=Lineage))


def with_losses(changed):
    return lambda step: changed.get(step, healthy_loss(step))


def test_a_spike_is_six_deviations_above_the_last_128_steps():
    state = Run().to(300).state
    window = [healthy_loss(step) for step in range(172, 300)]
    limit = statistics.fmean(window) + 6 * statistics.pstdev(window)
    assert guard.judge(Guard(), state, Reading(limit * 1.001, 1.0)) == guard.SPIKE
    assert guard.judge(Guard(), state, Reading(limit * 0.999, 1.0)) == ""
    assert guard.judge(Guard(deviations=7), state, Reading(limit * 1.001, 1.0)) == ""
    assert guard.judge(Guard(), state, Reading(None, 1.1)) == guard.SPIKE


def test_early_on_only_a_gross_value_is_a_spike():
    state = Run().to(10).state
    findings = [guard.judge(Guard(), state, Reading(loss)) for loss in (50.0, 1e4, inf, nan, -inf)]
    assert findings == ["", guard.SPIKE, *[guard.NON_FINITE] * 3]


@pytest.mark.parametrize("first", [10, 200])
@pytest.mark.parametrize("skips", [False, True])
def test_one_spike_does_not_hide_the_next(first, skips):
    run = Run(with_losses({first: 1e9}), options=Guard(skip_spikes=skips)).to(first + 100)
    assert guard.judge(Guard(), run.state, Reading(15.0)) == guard.SPIKE
    assert run.missing(first + 100) == [first] * skips and not run.rollbacks


def test_a_non_finite_batch_is_skipped_and_recorded_as_json():
    run = Run(with_losses({7: nan, 150: inf})).to(200)
    assert run.missing(200) == [7, 150] and not run.rollbacks
    lineage = guard.into_lineage(Lineage(events=({"method": "average"},)), run.state)
    events = json.loads(json.dumps(lineage.events, allow_nan=False))
    assert [event.get("loss") for event in events] == [None, "nan", "inf"]
    assert guard.into_lineage(lineage, guard.from_lineage(lineage)) == lineage


def test_non_finite_weights_cost_only_the_step_that_made_them():
    run = Run(damage=lambda step: nan if step == 400 else 0).to(500)
    assert run.rollbacks == [(divergence.NON_FINITE_STATE, (400, 401))] and run.missing(500) == [400]


def test_a_long_bad_shard_is_got_past():
    run = Run(with_losses(dict.fromkeys(range(200, 230), nan))).to(300)
    assert [cause for cause, _ in run.rollbacks] == [divergence.BAD_STEPS] * 2
    assert run.missing(300) == [*range(199, 230)]


@pytest.mark.parametrize("total", [230, 1000])
def test_a_run_that_stays_bad_ends_with_an_error(total):
    run = Run(lambda step: nan if step >= 200 else healthy_loss(step))
    with pytest.raises(DivergenceError, match="diverged at step"):
        run.to(total)
    assert 0 < len(run.rollbacks) <= 3


@pytest.mark.parametrize("at", [20, 300])
def test_ruined_weights_are_rolled_back(at):
    run = Run(damage=lambda step: 4.0 * (step == at)).to(500)
    assert run.weights == 0 and run.missing(500) == [*range(at, at + 16)]


def test_a_slow_divergence_goes_back_to_a_state_that_has_aged_well():
    run = Run(damage=lambda step: 0.01 * (400 <= step < 520)).to(1000)
    assert [cause for cause, _ in run.rollbacks] == [divergence.DIVERGED]
    assert run.weights < 0.7


@pytest.mark.parametrize("stop", [320, 1000])
def test_harder_data_is_trained_on_in_the_end(stop):
    run = Run(lambda step: healthy_loss(step) + 2 * (300 <= step < stop or step >= 700)).to(1000)
    assert run.applied == (*range(1000),)
    assert [cause for cause, _ in run.rollbacks] == [divergence.DIVERGED, divergence.HARDER_DATA]


def test_new_data_that_the_older_weights_make_very_little_of_is_trained_on():
    run = Run(lambda step: healthy_loss(step) + (step >= 300) * (3 if 300 in run.applied else 60))
    assert run.to(500).applied == (*range(500),)


def test_harder_data_takes_back_every_rollback_at_its_place():
    run = Run(lambda step: healthy_loss(step) + 2 * (step >= 330 or 300 in run.applied))
    run.to(600)
    assert [cause for cause, _ in run.rollbacks] == [divergence.DIVERGED] * 2 + [divergence.HARDER_DATA]
    assert run.applied == (*range(600),)


@pytest.mark.parametrize("rise", [1.2, 3])
def test_a_rise_that_follows_the_schedule_stops_the_run_only_if_it_loses_most_of_the_gain(rise):
    # A scheduler counts the updates, so its warm restart comes whichever steps are left out.
    run = Run(lambda step: healthy_loss(step) + 2 * 0.97**step - 2, lambda step: rise * (len(run.applied) == 400))
    if rise > 2.5:
        with pytest.raises(DivergenceError, match="after 3 rollback"):
            run.to(900)
    else:
        assert run.to(900).applied == (*range(900),)
        assert [cause for cause, _ in run.rollbacks] == [divergence.DIVERGED] * 3 + [divergence.MILD_RISE]


def test_a_lasting_rise_is_not_skipped_for_ever():
    run = Run(lambda step: healthy_loss(step) + 0.8 * (step >= 300), options=Guard(skip_spikes=True)).to(600)
    assert 16 <= len(run.missing(600)) < 32 and not run.rollbacks


def test_the_swings_of_a_converged_loss_are_no_divergence():
    run = Run(lambda step: 0.9**step + 1e-4 * (step % 300 > 250)).to(1000)
    assert run.applied == (*range(1000),) and not run.rollbacks


@pytest.mark.parametrize(
    "loss",
    [
        lambda step, noise: 1e-9 * step**2 * (1 + noise / 5),
        lambda step, noise: 1e-3 * max(step - 20, 0) ** 0.5 * (1 + noise / 5),
        lambda step, noise: step / 200 - 1 + noise / 10,
    ],
    ids=["a KL penalty", "after a warm-up", "a policy gradient"],
)
def test_a_loss_that_is_meant_to_rise_is_left_to(loss):
    run = Run(lambda step: 0.0, damage=lambda step: loss(step + 1, 0) - loss(step, 0))
    run.loss = lambda step: loss(step, random.Random(step).gauss(0, 1)) - loss(step, 0) + loss(0, 0)
    assert run.to(1000).applied == (*range(1000),) and not run.rollbacks


def test_a_noisy_loss_that_diverges_early_is_rolled_back():
    run = Run(lambda step: random.Random(step).expovariate(1), damage=lambda step: 1e5 * (step == 19)).to(100)
    assert run.weights == 0


def test_a_policys_sudden_divergence_is_still_rolled_back():
    run = Run(lambda step: random.Random(step).gauss(0, 0.1), damage=lambda step: 5.0 * (step == 300)).to(500)
    assert run.weights == 0 and run.missing(500) == [*range(300, 316)]


def test_unrelated_troubles_close_together_cost_only_their_own_steps():
    assert Run(damage=lambda step: nan if step in (20, 30, 40) else 0).to(100).missing(100) == [20, 30, 40]


def test_a_run_too_short_to_roll_back_is_no_success_without_a_good_step():
    with pytest.raises(DivergenceError, match="no step has been good"):
        Run(lambda step: nan).to(3)


def test_troubles_far_apart_are_different_places():
    run = Run(damage=lambda step: nan if step % 50 == 49 else 0).to(500)
    assert run.missing(500) == [*range(49, 500, 50)]


@given(st.dictionaries(st.integers(0, 199), st.floats(), max_size=30), st.sets(st.integers(0, 199), max_size=5))
def test_any_run_ends_finite_or_with_the_error(losses, spoilers):
    run = Run(with_losses(losses), lambda step: nan if step in spoilers else 0)
    try:
        run.to(200)
    except DivergenceError:
        assert len(run.rollbacks) >= 1
    else:
        assert isfinite(run.weights) and spoilers <= {*run.missing(200)}
        assert stored(run.state) == run.state


@pytest.mark.parametrize("option", [{"deviations": 0}, {"skip_spikes": 1}, {"max_rollbacks": -1}, {"audit_every": 0}])
def test_a_wrong_option_is_named(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        Guard(**option)


def test_a_damaged_record_is_refused():
    with pytest.raises(CorruptError, match="losses"):
        guard.from_lineage(Lineage(guard={"losses": "many"}))
