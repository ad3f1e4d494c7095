"""The Trainer's rollbacks, other roots, changed callbacks and options, against transformers' own, never stopped."""

import shutil

import pytest
import torch
from transformers import TrainerCallback

import waypost
from tests.integrations.test_transformers_trainer import BEST, Tally, build, train
from waypost.integrations.transformers import Trainer

SHORT = {"max_steps": 8, "save_steps": 2}
# The loss falls, so the first evaluation is the "best".
EARLY_BEST = SHORT | BEST | {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": None}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stock"), stock=True, **EARLY_BEST)[1]


class Preempt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.trainer.checkpointer.preempt()


def folder_of(run, step):
    return max((run / "waypost/checkpoints").glob(f"step-{step:08}-*"))


def test_it_rolls_back_to_a_step_or_its_folder(tmp_path, straight):
    train(tmp_path, stop=7, **EARLY_BEST)
    # The rollback lasts from its first step, and naming the step again goes back again.
    assert train(tmp_path, life=1, resume=str(folder_of(tmp_path, 4)), stop=5, **EARLY_BEST) is None
    assert waypost.open(tmp_path / "waypost").step == 4
    assert train(tmp_path, life=2, resume=4, **EARLY_BEST) == (4, straight)
    assert train(tmp_path, life=3, resume=folder_of(tmp_path, 4), **EARLY_BEST) == (4, straight)
    with pytest.raises(waypost.NotFoundError, match="no checkpoint of step 3"):
        train(tmp_path, resume=3, **EARLY_BEST)
    with pytest.raises(waypost.UsageError, match="None, True, False, a step or a path"):
        train(tmp_path, resume=4.0, **EARLY_BEST)


def test_a_rollback_that_is_preempted_goes_on_at_the_same_command(tmp_path, straight):
    train(tmp_path, stop=7, **EARLY_BEST)
    with pytest.raises(SystemExit):
        train(tmp_path, life=1, resume=2, extra=[Preempt(5)], **EARLY_BEST)
    assert train(tmp_path, life=2, resume=2, **EARLY_BEST) == (5, straight)


@pytest.mark.parametrize("as_folder", [False, True])
def test_it_goes_on_from_another_root_where_the_best_model_is(tmp_path, straight, as_folder):
    train(tmp_path / "a", stop=5, **EARLY_BEST)
    source = folder_of(tmp_path / "a", 4) if as_folder else tmp_path / "a/waypost"
    assert train(tmp_path / "b", life=1, resume=source, stop=7, **EARLY_BEST) is None
    assert train(tmp_path / "b", life=2, resume=source, **EARLY_BEST) == (6, straight)
    assert waypost.open(tmp_path / "a/waypost").step == 4
    # Other arguments make it another run, which begins at the source.
    assert train(tmp_path / "b", resume=source, **EARLY_BEST | {"max_steps": 5})[0] == 4


def test_a_checkpoints_folder_is_refused_as_the_root(tmp_path):
    train(tmp_path, max_steps=1)
    other = build(tmp_path)
    for resume in (None, False):
        trainer = Trainer(other.model, other.args, None, other.train_dataset, [], checkpoint=folder_of(tmp_path, 1))
        with pytest.raises(waypost.UsageError, match=r"folder of one checkpoint.* as resume_from_checkpoint="):
            trainer.train(resume)
        assert trainer.state.global_step == 0


def test_callbacks_may_be_added_and_removed(tmp_path, straight, caplog):
    train(tmp_path, stop=3, **EARLY_BEST)
    assert train(tmp_path, life=1, stop=5, patience=9, **EARLY_BEST) is None
    assert "EarlyStoppingCallback: not among the saved run's callbacks" in caplog.text
    assert train(tmp_path, life=2, **EARLY_BEST) == (4, straight)
    assert "EarlyStoppingCallback: no longer among the callbacks" in caplog.text


def test_early_stopping_may_be_added_with_its_metric(tmp_path):
    train(tmp_path, stop=3, **SHORT)
    began, result = train(tmp_path, life=1, patience=1, **EARLY_BEST)
    assert (began, result["state"][0]) == (2, 6)


def test_the_options_that_an_error_names_can_be_given(tmp_path):
    def changed(**options):
        trainer = build(tmp_path, options=options, **SHORT)
        trainer.model.register_buffer("added", torch.ones(1))
        trainer.model.transformer.h[0].attn.register_buffer("table", torch.zeros(2, dtype=torch.float64))
        return trainer

    first = build(tmp_path, **SHORT)
    first.model.transformer.h[0].attn.register_buffer("table", torch.ones(2))
    first.train()
    with pytest.raises(waypost.MismatchError, match=r"(?s)cast=True.*strict=False.*skip=.*checkpoint_options="):
        changed().train()
    for options in ({"strict": False}, {"skip": "model/added"}):
        trainer = changed(cast=True, **options)
        trainer.train()
        assert trainer.model.transformer.h[0].attn.table.tolist() == [1, 1]
    with pytest.raises(waypost.MismatchError, match="without the step and history"):
        changed(cast=True, skip=["model/added", "trainer"]).train()


def test_advice_is_given_in_the_trainers_own_terms(tmp_path):
    train(tmp_path, max_steps=1)
    train(tmp_path, max_steps=1, resume=False)
    shutil.rmtree(folder_of(tmp_path, 1))
    with pytest.raises(waypost.NotFoundError, match=r"checkpoint= returns to any of 1, and resume_from_checkpoint=Fal"):
        train(tmp_path, max_steps=1)


@pytest.mark.parametrize("name", ["save_only_model", "enable_jit_checkpoint"])
def test_transformers_own_ways_to_save_do_not_cost_the_resume(tmp_path, straight, name):
    options = EARLY_BEST | {name: True}
    with pytest.raises(SystemExit):
        train(tmp_path, extra=[Preempt(3)], **options)
    assert train(tmp_path, life=1, **options) == (3, straight)
    assert not list(tmp_path.glob("checkpoint-*"))


class OutOfMemory(TrainerCallback):
    def on_step_begin(self, *_, **__):
        if self.trainer._train_batch_size > 2:
            raise RuntimeError("CUDA out of memory.")


def test_the_batch_size_that_was_found_is_resumed_with(tmp_path):
    options = SHORT | {"auto_find_batch_size": True, "per_device_train_batch_size": 3}
    straight = train(tmp_path / "stock", stock=True, extra=[OutOfMemory()], **options)[1]
    train(tmp_path / "run", stop=5, extra=[OutOfMemory()], **options)
    assert train(tmp_path / "run", life=1, **options) == (4, straight)


def test_a_subclass_that_reads_checkpoint_folders_is_told(tmp_path, caplog):
    trainer = build(tmp_path, max_steps=1)
    trainer.__class__ = type("Mine", (Trainer,), {"_load_from_checkpoint": lambda *_: None})
    trainer.remove_callback(Tally)
    trainer.train()
    assert "a resume does not call Mine._load_from_checkpoint" in caplog.text
