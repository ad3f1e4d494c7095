"""A preemption does not wait for an evaluation, and the resumed run ends as transformers' own, never stopped."""

import os

import pytest
import torch
from transformers import TrainerCallback

import waypost
from tests.integrations.test_transformers_trainer import BEST, BY_EPOCH, PERSISTENT, Still, train
from tests.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

# Each evaluation has 4 batches, or 2 on two ranks.
SLOW = {"per_device_eval_batch_size": 1, "max_steps": 7, "save_steps": 100}
STOPS_EARLY = BEST | {"patience": 2, "metric_for_best_model": "loss", "greater_is_better": True}


class Signal(TrainerCallback):
    """Preempts rank 0 during `step`, or after the first batch of its evaluation. It counts the batches from then on."""

    def __init__(self, step, during):
        self.step, self.during, self.batches, self.has_struck = step, during, 0, False

    def strike(self, state):
        if state.global_step == self.step and not self.has_struck:
            self.has_struck = True
            if state.is_world_process_zero:
                self.trainer.checkpointer.preempt()
            # The test must not depend on how soon the other rank hears of it.
            preemption = self.trainer.checkpointer._engine._session.preemption
            with preemption._changed:
                assert preemption._changed.wait_for(lambda: preemption._stop is not None, 60)

    def on_step_end(self, args, state, control, **_):
        if not self.during:
            self.strike(state)

    def on_prediction_step(self, args, state, control, **_):
        self.batches += self.has_struck
        self.strike(state)


class Draws(TrainerCallback):
    def on_prediction_step(self, *_, **__):
        torch.rand(())


def preempt_and_resume(rank, folder, options, strikes):
    straight = train(folder / "stock", stock=True, extra=[Draws()], **options)[1]
    for life, (step, during) in enumerate(strikes):
        with pytest.raises(SystemExit) as caught:
            train(folder / "run", life=life, extra=[Draws(), signal := Signal(step, during)], **options)
        assert (caught.value.code, signal.batches) == (os.EX_TEMPFAIL, 0)
    assert train(folder / "run", life=9, extra=[Draws()], **options) == (step, straight)
    assert train(folder / "run", life=10, extra=[Draws()], **options)[1] == straight


CASES = {
    # An epoch has 5 steps. The second signal at one step comes in the evaluation that the resumed run does anew.
    "steps": ({"eval_steps": 1}, [(0, True), (2, False), (2, True), (5, True), (7, False)]),
    "epochs": (BY_EPOCH | {"logging_strategy": "epoch"}, [(5, True), (7, True)]),
    "a step before the epoch's evaluation": (BY_EPOCH | {"logging_strategy": "epoch"}, [(5, False)]),
    "best": (STOPS_EARLY, [(2, False), (4, True), (6, True)]),
    "only the best is saved": ({"save_strategy": "best", "metric_for_best_model": "loss"}, [(4, True)]),
    "plateau": ({"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}, [(4, True)]),
}


@pytest.mark.parametrize("case", CASES)
def test_no_batch_is_evaluated_after_the_signal(tmp_path, case):
    options, strikes = CASES[case]
    if strikes[0][0] == 0:
        # Nothing was saved, so the next life begins with the same weights.
        with pytest.raises(SystemExit):
            train(tmp_path / "run", extra=[signal := Signal(*strikes[0])], **SLOW | options)
        assert signal.batches == 0
    preempt_and_resume(0, tmp_path, SLOW | options, [strike for strike in strikes if strike[0]])


def test_the_workers_that_the_evaluation_started_do_not_count(tmp_path):
    run_ranks(0, preempt_and_resume, tmp_path, SLOW | PERSISTENT | {"data": Still, "eval_on_start": False}, [(4, True)])


@pytest.mark.parametrize("layout", [{}, {"fsdp": True}])
def test_two_ranks_stop_at_the_same_batch(tmp_path, layout):
    run_ranks(2, preempt_and_resume, tmp_path, SLOW | STOPS_EARLY | layout, [(2, True), (4, False)], timeout=240)


class SwapsWeights(TrainerCallback):
    """Evaluates with other weights than it trains, as an average of them is used."""

    kept = None

    def on_prediction_step(self, args, state, control, model, **_):
        if self.kept is None:
            self.kept = model.lm_head.weight.data.clone()
            model.lm_head.weight.data.mul_(0.5)

    def on_evaluate(self, args, state, control, model, **_):
        model.lm_head.weight.data.copy_(self.kept)
        self.kept = None


def test_weights_that_an_evaluation_has_swapped_in_are_not_saved(tmp_path):
    with pytest.raises(SystemExit):
        train(tmp_path / "run", extra=[SwapsWeights(), signal := Signal(4, True)], **SLOW)
    assert (signal.batches, waypost.open(tmp_path / "run/waypost").step) == (3, 4)
    straight = train(tmp_path / "stock", stock=True, extra=[SwapsWeights()], **SLOW)[1]
    assert train(tmp_path / "run", life=1, extra=[SwapsWeights()], **SLOW) == (4, straight)
