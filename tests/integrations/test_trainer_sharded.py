"""The Trainer under DeepSpeed's ZeRO and FSDP1, against transformers' own, never stopped."""

import contextlib
import os

import peft
import pytest
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.integrations import test_transformers_trainer as plain
from tests.integrations.sharded_engines import set_up_deepspeed, zero_config
from tests.integrations.test_trainer_evaluation import Signal
from tests.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

# An epoch has 3 steps, of which the last has one batch. The loss falls, so step 2 is the "best".
RUN = {"max_steps": 7, "eval_steps": 2, "per_device_eval_batch_size": 1, "eval_on_start": False}
BEST = {"load_best_model_at_end": True, "save_steps": 2, "greater_is_better": True}
AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
ITS_OWN = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
}
GATHERS = {"stage3_gather_16bit_weights_on_model_save": True, "stage3_param_persistence_threshold": 0}


def zero(stage, dtype="fp32", **config):
    settings = zero_config(stage, dtype, GATHERS if stage == 3 else None, **AUTO, **config)
    return {"deepspeed": settings, "bf16": dtype == "bf16"}


def fsdp1(**config):
    return {
        "fsdp": True,
        "fsdp_config": {"version": 1, "state_dict_type": "SHARDED_STATE_DICT", "sync_module_states": False, **config},
    }


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def weights_of(trainer):
    """Under ZeRO 3, only rank 0 gets any."""
    if trainer.is_deepspeed_enabled:
        return [tensor.tolist() for tensor in (trainer.accelerator.get_state_dict(trainer.deepspeed) or {}).values()]
    assert isinstance(trainer.model, FullyShardedDataParallel)
    with FullyShardedDataParallel.summon_full_params(trainer.model):
        return [weight.tolist() for weight in trainer.model.parameters()]


def train(folder, *, stop=None, resume=None, extra=(), **options):
    unset_hf_deepspeed_config()
    callbacks = [fault := plain.Fault(stop, "raise"), *extra]
    trainer = plain.build(folder, callbacks=callbacks, **RUN | options)
    for callback in callbacks:
        callback.trainer = trainer
    with contextlib.suppress(plain.Crash):
        trainer.train(resume)
        kept = ("step", "loss", "grad_norm", "learning_rate", "eval_loss")
        history = [[line.get(key) for key in kept] for line in trainer.state.log_history]
        return fault.began, history, weights_of(trainer)


def stop_and_resume(rank, folder, cases):
    # FSDP1 takes Accelerate's "cpu:0" for another device than the weights' own.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    for case, options in cases.items():
        _, *straight = train(folder / case / "stock", stock=True, **options)
        assert straight[1] or rank, case
        assert train(folder / case, stop=3, **options) is None
        with pytest.raises(SystemExit, match=str(os.EX_TEMPFAIL)):
            train(folder / case, life=1, extra=[Signal(4, True)], **options)
        began, *resumed = train(folder / case, life=2, **options)
        assert (began, resumed[0]) == (4, straight[0]), case
        assert resumed == straight, case


def with_deepspeed(rank, folder, cases):
    set_up_deepspeed()
    stop_and_resume(rank, folder, cases)
    # The stages add up in other orders, so one that takes over from another ends close to it.
    straight = train(folder / "3", **cases["3"])[1]
    began, resumed, _ = train(
        folder / "other", life=1, resume=max((folder / "3").glob("waypost/*/step-*03-*")), **zero(2)
    )
    assert began == 3
    ours, theirs = ([loss for *_, loss in history if loss] for history in (resumed, straight))
    assert len(ours) > 2 and ours == pytest.approx(theirs, rel=1e-4)


def test_under_deepspeed_it_ends_as_one_never_stopped(tmp_path):
    cases = {
        "1": zero(1, **ITS_OWN),
        "2": zero(2, "bf16"),
        "3": zero(3),
        "3, lora and the best": zero(3) | BEST | {"wrap": with_lora},
    }
    run_ranks(2, with_deepspeed, tmp_path, cases, timeout=300)


def test_under_fsdp1_it_ends_as_one_never_stopped(tmp_path):
    cases = {"flat": fsdp1(use_orig_params=False), "best": fsdp1(use_orig_params=True) | BEST}
    run_ranks(2, stop_and_resume, tmp_path, cases, timeout=300)
