"""The Trainer goes on from the checkpoint-N folders of transformers' own, and ends as that one does, never stopped."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import waypost
from tests.integrations.stock_runs import DATA, SIZES, assert_close, copied, digests, gpt2, steady, train
from tests.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA[:16])


def in_shards():
    model = gpt2()
    model.save_pretrained = lambda *args, save=model.save_pretrained, **options: save(
        *args, **options, max_shard_size=999
    )
    return model


def with_experts():
    """Its files have one tensor for each expert, and the live model a stack."""
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3)
    )


def renamed():
    """Its files call the head `embed_out`."""
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES))


def with_lora(**settings):
    import peft

    torch.manual_seed(0)
    base = gpt2()
    torch.manual_seed(random.getrandbits(32))
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **settings))


def with_two_adapters():
    model = with_lora(use_dora=True, modules_to_save=["ln_f"])
    model.add_adapter("ref", model.peft_config["default"])
    return model


def with_prompt():
    import peft

    torch.manual_seed(0)
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    return peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


EVALUATED = {"eval_strategy": "epoch"}
# The loss falls, so the first step is the best.
FIRST_IS_BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
FIRST_IS_BEST |= {"greater_is_better": True, "metric_for_best_model": "loss"}
KINDS = {
    "by steps": ([1, 4, 5, 7, 10], EVALUATED),
    "by epochs": ([5], EVALUATED | {"save_strategy": "epoch"}),
    "stream": ([2, 4, 6], {"data": Stream(), "max_steps": 7}),
    "shards": ([7], {"model": in_shards, "optim": "adafactor"}),
    "experts": ([7], {"model": with_experts}),
    "renamed": ([7], {"model": renamed}),
    "lora": ([7], {"model": with_lora}),
    "prompt": ([7], {"model": with_prompt}),
    "by length": ([7], {"model": steady, "train_sampling_strategy": "group_by_length"}),
    "two adapters": ([7], {"model": with_two_adapters}),
}


def go_on_from_each(rank, folder, steps, options):
    straight = train(folder / "stock", stock=True, **options)
    for step in steps:
        before = digests(output := copied(folder / "stock", folder / str(step), step))
        run = train(output, **options)
        assert run.began == step
        assert run.end == straight.end, step
        assert digests(output) == before
    return sorted(os.listdir(output / f"checkpoint-{step}"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_import_goes_on_from_the_folder(tmp_path, kind):
    [files] = run_ranks(0, go_on_from_each, tmp_path, *KINDS[kind])
    assert ("model.safetensors" in files) == (kind not in ("shards", "lora", "prompt", "two adapters"))


def through_damage(rank, folder):
    straight = train(stock := folder / "stock", stock=True)
    output = copied(stock, folder / "run", 3, 4, 5, 6, 7, 8)
    (output / "checkpoint-8/trainer_state.json").unlink()
    os.truncate(output / "checkpoint-7/model.safetensors", 2000)
    os.truncate(output / "checkpoint-6/optimizer.pt", 2000)
    (output / "checkpoint-5/rng_state.pth").write_bytes(b"")
    (output / "checkpoint-4/trainer_state.json").write_text("{")
    before, run = digests(output), train(output)
    assert (run.began, run.end, digests(output)) == (3, straight.end, before)

    train(output := folder / "weights", stock=True, save_only_model=True, crash=2)
    for resume in (None, True, output / "checkpoint-2"):
        with pytest.raises(waypost.NotFoundError, match=r"no state of optimizer.*save_only_model.*=False"):
            train(output, resume=resume)
    assert train(output, resume=False, crash=1).began == 0
    with pytest.raises(waypost.NotFoundError, match="no checkpoint"):
        train(folder / "empty", resume=folder / "checkpoint-3")


def test_folders_that_are_not_whole_are_passed_over_or_refused(tmp_path):
    run_ranks(0, through_damage, tmp_path)


def through_an_export(rank, folder):
    straight = train(folder / "stock", stock=True, **FIRST_IS_BEST)
    train(output := folder / "run", crash=3, seed=0, save_total_limit=2, **FIRST_IS_BEST)
    waypost.convert(output / "waypost", output / "checkpoint-3", to="trainer")
    train(output, stock=True, resume=True, crash=6, **FIRST_IS_BEST)
    run = train(output, save_total_limit=2, **FIRST_IS_BEST)
    assert (run.began, run.weights) == (6, straight.weights)


def test_a_run_that_went_out_and_came_back_finds_its_best_model_in_the_root(tmp_path):
    run_ranks(0, through_an_export, tmp_path)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def with_what_does_not_fit(rank, folder):
    train(stock := folder / "stock", stock=True, crash=3)
    with pytest.raises(waypost.MismatchError, match=r"learning_rate was 0\.02 and is now 0\.5.*=True"):
        train(stock, learning_rate=0.5)
    with pytest.raises(waypost.MismatchError, match=r"another length.*ignore_data_skip"):
        train(stock, data=DATA[:14])
    with pytest.raises(waypost.MismatchError, match="Nothing was changed"):
        train(stock, model=renamed)
    assert train(stock, data=DATA[:14], ignore_data_skip=True, crash=3).began == 3
    assert train(stock, resume=True, num_train_epochs=3, crash=3).began == 3

    train(adapted := folder / "lora", stock=True, model=with_lora, crash=1)
    with pytest.raises(waypost.MismatchError, match="lora_alpha was 8 and is now 2"):
        train(adapted, model=lambda: with_lora(lora_alpha=2))
    with pytest.raises(waypost.MismatchError, match="only a PEFT adapter"):
        train(adapted)

    for name in ("training_args.bin", "scheduler.pt"):
        torch.save(Planted(folder / "ran"), stock / "checkpoint-3" / name)
    with pytest.raises(waypost.UnsupportedError, match="runs no code"):
        train(stock)
    assert not (folder / "ran").exists()


def test_a_folder_of_another_run_is_refused_and_none_is_run(tmp_path):
    run_ranks(0, with_what_does_not_fit, tmp_path)


def after_another_experiment(rank, folder):
    train(stock := folder / "stock", stock=True)
    # An epoch's end is a batch's end in data of any length.
    for step in (5, 10):
        for data in (DATA * 2, DATA[:8]):
            with pytest.raises(waypost.MismatchError, match=r"another length.*=False"):
                train(copied(stock, folder / f"{step}-{len(data)}", step), data=data)
    with pytest.raises(waypost.MismatchError, match="gradient_accumulation_steps was 2 and is now 1"):
        train(stock, gradient_accumulation_steps=1)
    assert train(stock, data=DATA * 2, resume=False, crash=1).began == 0

    class ShortEpochs(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    straight = train(stock := folder / "short", stock=True, extra=[ShortEpochs()])
    assert train(copied(stock, folder / "run", 4)).end == straight.end


def test_a_second_experiment_does_not_pass_for_the_one_that_left_its_folders(tmp_path):
    run_ranks(0, after_another_experiment, tmp_path)


def in_and_out(rank, folder):
    straight = train(stock := folder / "stock", stock=True)
    output = copied(stock, folder / "run", 1)
    # The first run dies before waypost's first save, at step 3. The guard has made a copy of step 2.
    assert [train(output, crash=crash).began for crash in (2, 4, 4)] == [1, 2, 3]
    # The user goes back to transformers' own for a while, and returns.
    copied(stock, output, 2, 5)
    assert [train(output, crash=crash).began for crash in (5, 7)] == [5, 5]
    run = train(output)
    assert (run.began, run.end) == (6, straight.end)

    # transformers' example scripts name the last folder at every start.
    output = copied(stock, folder / "named", 1, 2)
    assert [train(output, resume=get_last_checkpoint(output), crash=crash).began for crash in (4, 7)] == [2, 3]
    assert train(output, resume=output, crash=7).began == 6
    # An earlier folder is a rollback, which the later one does not undo.
    copied(stock, output, 9)
    assert [train(output, resume=resume, crash=4).began for resume in (output / "checkpoint-1", None)] == [1, 3]
    # Nor does it end a run that began anew beside it.
    assert [train(output, resume=resume, crash=4).began for resume in (False, None)] == [0, 3]
    run = train(folder / "elsewhere", resume=stock / "checkpoint-8")
    assert (run.began, run.end) == (8, straight.end)


def test_the_newer_of_the_root_and_the_folders_is_taken(tmp_path):
    run_ranks(0, in_and_out, tmp_path)


def with_the_best_in_a_folder(rank, folder):
    best = FIRST_IS_BEST | {"extra": [transformers.EarlyStoppingCallback(5)]}
    straight = train(stock := folder / "stock", stock=True, **best)
    state = json.loads(Path(get_last_checkpoint(stock), "trainer_state.json").read_text())
    assert (state["best_global_step"], state["global_step"]) == (1, 6)
    before = digests(output := copied(stock, folder / "run", 1, 2, 3))
    shutil.rmtree(stock)
    for crash in (4, None):
        best["extra"] = [transformers.EarlyStoppingCallback(5)]
        run = train(output, crash=crash, save_total_limit=1, **best)
    assert (run.began, run.end, digests(output)) == (4, straight.end, before)
    shutil.rmtree(output / "checkpoint-1")
    assert train(output, save_total_limit=1, **best).weights != straight.weights


def test_the_best_model_is_loaded_from_its_folder_and_no_folder_is_deleted(tmp_path):
    run_ranks(0, with_the_best_in_a_folder, tmp_path)


LAYOUTS = {
    "ddp": {},
    "full": {"fsdp": True, "fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}},
}
EVEN = {"data": DATA[:16], "model": steady, "gradient_accumulation_steps": 1, "ddp_backend": "gloo"}


def on_two_ranks(rank, folder, options):
    straight = train(folder / "stock", stock=True, **EVEN, **options)
    output = copied(folder / "stock", folder / "run", 5, 6)
    if rank == 1:
        (output / "checkpoint-6/rng_state_1.pth").unlink()
    torch.distributed.barrier()
    run = train(output, **EVEN, **options)
    assert (run.began, run.end) == (5, straight.end)
    return straight.weights, straight.seen


def on_one_rank(rank, folder):
    options = EVEN | {"gradient_accumulation_steps": 2, "ddp_backend": None}
    return train(copied(folder / "stock", folder / "one", 5), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_of_two_ranks_goes_on_there_and_on_one(tmp_path, layout):
    (weights, first), (_, second) = run_ranks(2, on_two_ranks, tmp_path, LAYOUTS[layout])
    [run] = run_ranks(0, on_one_rank, tmp_path)
    assert sorted(run.seen) == sorted(seen for seen in first + second if seen[0] >= 5)
    assert_close(run.weights, weights)
