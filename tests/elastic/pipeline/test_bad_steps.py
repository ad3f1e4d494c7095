"""A pipeline's vetoes: who is named, what is skipped, and the bits that the run ends on."""

import math

import pytest
import torch

from tests.elastic.pipeline.faults import Poisoned, culprit, faulty, leaving_out, undisturbed
from tests.elastic.pipeline.model import Setup, starting_together, trainer
from tests.elastic.training import assert_identical, events_of
from waypost import elastic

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
