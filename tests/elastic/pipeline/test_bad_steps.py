"""A pipeline's vetoes: who is named, what is skipped, and the bits that the run ends on."""

import math
import os
import signal
from functools import partial

import pytest
import torch

from tests.elastic.pipeline.faults import Poisoned, culprit, faulty, leaving_out, undisturbed
from tests.elastic.pipeline.model import Setup, assert_same, data, killing, starting_together, trainer
from tests.elastic.training import assert_identical, events_of, is_first
from waypost import elastic
from waypost.recovery.guard import PATIENCE, WARM_UP

NOISY, STEPS = Setup(3, is_tied=True, is_noisy=True), 6
_expected = {}


@pytest.fixture
def expected(forked):
    if not _expected:
        _expected.update(undisturbed(STEPS, NOISY))
    return _expected


def run(folder, setup, disturb=lambda *_: None, *, workers, stages, spares=0, **options):
    train = starting_together(folder, workers + spares, trainer(STEPS, setup, disturb, stages=stages))
    return elastic.run(train, workers=workers, spares=spares, **{"deterministic": True} | options)


def named(result):
    return {event["worker"] for event in events_of(result, "worker at fault")}


@pytest.mark.parametrize(
    ("layer", "where", "factor", "workers"),
    [(1, "forward", math.nan, 4), (3, "backward", 1e6, 3), (2, "weights", math.inf, 3)],
)
def test_a_passing_fault_is_traced_to_where_it_began(expected, tmp_path, layer, where, factor, workers):
    result = run(tmp_path, NOISY, faulty(tmp_path, layer, where, factor), workers=workers, stages=2 + workers % 2)
    assert_identical(result.value[0], expected)
    assert named(result) == {culprit(tmp_path)}
    assert {event["step"] for event in events_of(result, "step vetoed")} == {3}
    assert len(events_of(result, "formed")) == 2, "the retry needs no new generation"


@pytest.mark.parametrize(
    ("layer", "where", "factor", "options"),
    [
        (1, "forward", math.nan, {"workers": 4, "stages": 2}),
        (0, "forward", math.nan, {"workers": 2, "stages": 2}),
        (3, "backward", 1e6, {"workers": 2, "stages": 2}),
        (1, "weights", math.nan, {"workers": 2, "stages": 2, "spares": 1}),
    ],
)
def test_a_worker_that_is_always_wrong_is_replaced_and_costs_no_batch(
    expected, tmp_path, layer, where, factor, options
):
    """With no snapshots, layers that were not handed over could not be had again."""
    disturb = faulty(tmp_path, layer, where, factor, lasts=True)
    result = run(tmp_path, NOISY, disturb, recovery="exact", snapshot_every=None, **options)
    assert_identical(result.value[0], expected)
    assert named(result) == {culprit(tmp_path)}
    assert culprit(tmp_path) in [event["worker"] for event in events_of(result, "worker retired")]
    assert [event["step"] for event in events_of(result, "step")] == list(range(STEPS))


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_poisoned_batch_is_left_out_as_in_a_plain_loop(forked, tmp_path, workers):
    result = run(tmp_path, Poisoned(3, is_tied=True, steps=(2,)), workers=workers, stages=min(workers, 2))
    torch.testing.assert_close(result.value[0], leaving_out(STEPS, Setup(3, is_tied=True), {2}))
    (skip,) = events_of(result, "step skipped")
    assert (skip["step"], skip["microbatches"]) == (2, [0]) and "44:66" in skip["samples"]
    assert not named(result)


def test_a_spike_in_the_data_changes_no_bit(forked, tmp_path):
    setup, options = (
        Poisoned(2, steps=(3,), factor=1e4),
        {"workers": 4, "stages": 2, "deterministic": False, "balance": False},
    )
    (tmp_path / "unguarded").mkdir()
    result = run(tmp_path, setup, **options)
    assert events_of(result, "step vetoed") and not named(result)
    assert_identical(result.value[0], run(tmp_path / "unguarded", setup, guard=False, **options).value[0])


def test_a_loss_that_alternates_by_swapping_or_jumps_after_an_average_is_no_bad_step(forked, tmp_path):
    """With one microbatch, every other step is swapped. The weights stand still, so the losses are otherwise level."""
    setup, kill, lost_at = Setup(3), killing(tmp_path, (WARM_UP + 4, "start", [1])), WARM_UP + 4

    def train(job):
        def loss(logits, targets):
            """So small a model would lose little by an average."""
            return setup.loss(logits, targets) * (10 if step.number >= lost_at else 1)

        inputs, targets = data()
        pipe = job.pipeline(setup.factories(), loss=loss, optimizer=partial(torch.optim.SGD, lr=0), stages=3)
        for step in job.steps(lost_at + PATIENCE + 2, samples=8, global_batch=8, microbatch=8, shuffle=False):
            with step:
                kill(job, pipe, step, "start")
                pipe.forward_backward(step, lambda indices: (inputs[indices], targets[indices]))
                step.commit()
                pipe.optimizer.step()

    result = elastic.run(train, workers=3, recovery="checkfree+")
    losses = [event["metrics"]["loss"] for event in events_of(result, "step")]
    assert losses[0] == losses[2] != losses[1] and events_of(result, "recovered")
    assert not events_of(result, "step vetoed") and not events_of(result, "rolled back")


def test_a_skip_leaves_buffers_and_shadows_as_they_were(forked, tmp_path):
    """The head's stage is lost right after the skip, and comes back from a shadow."""

    def check(job, pipe, step, moment):
        state = {f"{at}.{name}": t.clone() for at, one in pipe.layers.items() for name, t in one.state_dict().items()}
        if moment == "start" and step.number in (2, 3):
            torch.save(state, tmp_path / f"state {step.number} {pipe.stage}")
        if moment == "start" and step.number == 3 and pipe.stage == 1 and is_first(tmp_path, "kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    setup = Poisoned(2, is_noisy=True, steps=(2,))
    result = run(
        tmp_path, setup, check, workers=2, stages=2, deterministic=False, recovery="checkfree+", compare_every=1
    )
    before, after = ({**torch.load(tmp_path / f"state {n} 0"), **torch.load(tmp_path / f"state {n} 1")} for n in (2, 3))
    (recovered,) = events_of(result, "recovered")
    kept = [name for name in before if int(name[0]) not in recovered["layers"]]
    assert {"1.norm.running_mean", "3.out.weight"} <= {*kept} and not events_of(result, "replica differs")
    assert_same({name: after[name] for name in kept}, {name: before[name] for name in kept})
    assert all(map(math.isfinite, recovered["weights"][0]))


def test_layers_move_for_the_first_spike_in_the_data_and_then_only_for_a_wrong_worker(forked, tmp_path):
    setup = Poisoned(2, steps=(1, 4, 7), factor=1e4)
    disturb = faulty(tmp_path, 3, "forward", 1e3, at=10, lasts=True)
    result = elastic.run(trainer(11, setup, disturb, stages=2), workers=2, deterministic=True)
    assert {event["step"] for event in events_of(result, "layers moved for a retry")} == {1, 10}
    assert named(result) == {culprit(tmp_path)}
    assert_identical(result.value[0], undisturbed(11, setup))
