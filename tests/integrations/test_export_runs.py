"""The stock Trainer and Accelerate continue what `convert` writes, to the same end as a run that never stopped."""

import contextlib
import json
import os
import tempfile
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from accelerate.utils import set_seed
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader

import waypost
from tests.integrations.frameworks import allow_fsdp, whole
from tests.integrations.sharded_engines import set_up_deepspeed, zero_config
from tests.integrations.tiny_models import gpt2, llama, never_repacked, tokenizer
from tests.ranks import run_ranks
from waypost.integrations.accelerate import Checkpointer
from waypost.integrations.transformers import Trainer

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")
SAMPLES = [dict.fromkeys(["input_ids", "labels"], torch.arange(at, at + 6) * at % 64) for at in range(24)]


def on_rank_zero(work, *arguments, **options):
    if not distributed.is_initialized():
        return work(*arguments, **options)
    distributed.barrier()
    result = work(*arguments, **options) if distributed.get_rank() == 0 else None
    distributed.barrier()
    return result


def with_lora(unfrozen=False):
    import peft  # It takes each rank seconds.

    config = peft.LoraConfig(r=2, lora_dropout=0.2, fan_in_fan_out=True, modules_to_save=["ln_f"])
    model = peft.get_peft_model(gpt2(), config)
    model.base_model.model.transformer.wpe.requires_grad_(unfrozen)
    return model


def with_qlora():
    import peft

    quantised = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    with tempfile.TemporaryDirectory() as folder:
        llama(hidden_size=48, intermediate_size=48).save_pretrained(folder)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=quantised, device_map="cpu"
        )
    base.name_or_path = base.config.name_or_path = ""
    return peft.get_peft_model(never_repacked(base), peft.LoraConfig(r=96, lora_dropout=0.2))


class Crash(Exception):
    pass


class Watch(transformers.TrainerCallback):
    def __init__(self, crash, preempt):
        self.crash, self.preempt, self.steps = crash, preempt, []

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.crash:
            raise Crash
        self.steps.append(state.global_step)
        if state.global_step == self.preempt:
            self.trainer.checkpointer.preempt()


def train(folder, make, arguments, *, stock=True, crash=None, preempt=None, resume=None):
    settings = {"use_cpu": True, "max_steps": 9, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 2, "logging_steps": 2, "save_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "disable_tqdm": True}
    args = transformers.TrainingArguments(
        str(folder), restore_callback_states_from_checkpoint=True, **settings | deepcopy(arguments)
    )
    if "fsdp" in arguments:
        allow_fsdp()
    watch = Watch(crash, preempt)
    options = {"callbacks": [watch, transformers.EarlyStoppingCallback(99, 9.0)], "processing_class": tokenizer()}
    options |= {} if stock else {"checkpoint_options": {"staging_dir": folder.parent}}
    kind = transformers.Trainer if stock else Trainer
    trainer = watch.trainer = kind(make(), args, train_dataset=SAMPLES, eval_dataset=SAMPLES[:4], **options)
    with contextlib.suppress(Crash):
        trainer.train(resume)
    is_flat = isinstance(trainer.model, FullyShardedDataParallel)
    weights = [part.tolist() for part in trainer.model.parameters()] if is_flat else whole(trainer.model)
    log = [{key: line.get(key) for key in ("step", "loss", "eval_loss")} for line in trainer.state.log_history]
    stopping = trainer.pop_callback(transformers.EarlyStoppingCallback).early_stopping_patience_counter
    return watch.steps[0], weights, log, stopping, trainer.state.total_flos


def _leave_the_trainer(rank, folder, make, arguments, steps):
    expected = train(folder / "straight", make, arguments)[1:]
    train(folder / "ours", make, arguments, stock=False, crash=7)
    for step in steps:
        target = folder / f"back-{step}" / f"checkpoint-{step}"
        for overwrite in (False, True):
            options = {"step": step, "overwrite": overwrite, "shard_size": 30000 if step == 6 else "1GB"}
            on_rank_zero(waypost.convert, folder / "ours/waypost", target, to="trainer", **options)
        first, *found = train(target.parent, make, arguments, resume=True)
        assert first == step and tuple(found) == expected


def unfrozen_lora():
    return with_lora(unfrozen=True)


def fsdp(kind):
    return {"fsdp": True, "fsdp_config": {"state_dict_type": kind}}


TRAINERS = {
    "whole": (0, gpt2, {}, [4, 6]),
    "lora": (0, with_lora, {}, [4]),
    "lora and more": (0, unfrozen_lora, {}, [6]),
    "qlora": (0, with_qlora, {"optim": "adamw_bnb_8bit"}, [4]),
    "ddp": (2, gpt2, {"ddp_backend": "gloo"}, [4]),
    "fsdp sharded": (2, gpt2, fsdp("SHARDED_STATE_DICT"), [4]),
    "fsdp lora full": (2, with_lora, fsdp("FULL_STATE_DICT"), [4]),
    "fsdp lora sharded": (2, with_lora, fsdp("SHARDED_STATE_DICT"), [4]),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_the_stock_trainer_continues(tmp_path, name):
    ranks, make, arguments, steps = TRAINERS[name]
    run_ranks(ranks, _leave_the_trainer, tmp_path, make, arguments, steps, timeout=280)
    if name in ("whole", "lora"):
        ours, theirs = (tmp_path / run / "checkpoint-4" for run in ("back-4", "straight"))
        assert {path.name for path in ours.iterdir()} - {"waypost_state.json"} == {
            path.name for path in theirs.iterdir() if path.name not in ("training_args.bin", "README.md")
        }
        saved = [torch.load(folder / "optimizer.pt") for folder in (ours, theirs)]
        assert saved[0].pop("param_groups") == saved[1].pop("param_groups")
        torch.testing.assert_close(*saved, rtol=0, atol=0)
    if name == "fsdp sharded":
        waypost.convert(tmp_path / "ours/waypost", tmp_path / "ddp", to="trainer", step=4, settings={"layout": "plain"})
        [(first, *found)] = run_ranks(2, _resume, tmp_path, gpt2)[:1]
        straight = json.loads((tmp_path / "straight/checkpoint-9/trainer_state.json").read_text())
        assert first == 4 and found[1][-2]["eval_loss"] == pytest.approx(straight["log_history"][-1]["eval_loss"], 1e-4)


def _leave_deepspeed(rank, folder):
    set_up_deepspeed()
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    arguments = {"deepspeed": zero_config(2, **auto)}
    expected = train(folder / "straight", gpt2, arguments)[1:]
    train(folder / "ours", gpt2, arguments, stock=False, crash=5)
    for overwrite in (False, True):
        target = folder / "back/checkpoint-4"
        on_rank_zero(waypost.convert, folder / "ours/waypost", target, to="trainer", overwrite=overwrite)
    arguments["deepspeed"]["checkpoint"] = {"load_universal": True}
    assert train(folder / "back", gpt2, arguments, resume=True) == (4, *expected)
    _leave_accelerate(rank, folder, "deepspeed")


def test_the_stock_trainer_and_load_state_continue_under_deepspeed(tmp_path):
    run_ranks(2, _leave_deepspeed, tmp_path, timeout=280)


def _leave_fsdp1(rank, folder):
    # FSDP1 takes Accelerate's "cpu:0" for another device than the weights' own.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    config = {"version": 1, "state_dict_type": "SHARDED_STATE_DICT", "sync_module_states": False}
    arguments = {"fsdp": True, "fsdp_config": config | {"use_orig_params": True}}
    # On the CPU the stock Trainer's own resume is not exact under FSDP1, so that resume is the truth.
    train(folder / "stock", gpt2, arguments, crash=5)
    train(folder / "ours", gpt2, arguments, stock=False, crash=5)
    on_rank_zero(waypost.convert, folder / "ours/waypost", folder / "back/checkpoint-4", to="trainer")
    assert train(folder / "back", gpt2, arguments, resume=True) == train(folder / "stock", gpt2, arguments, resume=True)
    # Its own saves of an adapter hang there, so that run goes on under DDP.
    train(folder / "lora", with_lora, arguments, stock=False, crash=5)
    on_rank_zero(waypost.convert, folder / "lora/waypost", folder / "ddp", to="trainer", settings={"layout": "plain"})
    return train(folder / "straight", with_lora, arguments | {"save_strategy": "no"})[2]


def test_the_stock_trainer_continues_from_fsdp1(tmp_path):
    straight = run_ranks(2, _leave_fsdp1, tmp_path, timeout=280)[0]
    first, _, log, *_ = run_ranks(2, _resume, tmp_path, with_lora)[0]
    assert first == 4 and log == [pytest.approx(line, abs=1e-4) for line in straight]


def _resume(rank, folder, make):
    return train(folder / "plain", make, {"ddp_backend": "gloo"}, resume=str(folder / "ddp"))


def _refusals(rank, folder):
    def convert(source, name, **options):
        return waypost.convert(folder / source / "waypost", folder / name, to="trainer", **options)

    with pytest.raises(SystemExit):
        train(folder / "early", gpt2, {}, stock=False, preempt=3)
    with pytest.raises(waypost.UnsupportedError, match=r"before an evaluation.*another --step, or .*inexact=true"):
        convert("early", "out")
    assert any("evaluation" in note for note in convert("early", "out", settings={"inexact": True}).notes)
    train(folder / "early", gpt2, {"per_device_train_batch_size": 4}, stock=False, resume=True)
    with pytest.raises(waypost.UnsupportedError, match="global batch has changed"):
        convert("early", "other")
    with pytest.raises(waypost.UsageError, match="fsdp_full"):
        convert("early", "other", step=2, settings={"layout": "fsdp_ful"})
    with pytest.raises(waypost.UnsupportedError, match="--only"):
        convert("early", "other", step=2, only=["model", "trainer"])
    train(folder / "grouped", gpt2, {"train_sampling_strategy": "group_by_length"}, stock=False)
    with pytest.raises(waypost.UnsupportedError, match="shuffle this epoch anew"):
        convert("grouped", "other", step=8)
    assert "continue on 1 rank(s), with batches of 2 and an accumulation of 2" in convert("grouped", "6", step=6).notes
    waypost.save(folder / "loop/waypost", {"model": gpt2()})
    with pytest.raises(waypost.UnsupportedError, match="not saved by waypost's Trainer"):
        convert("loop", "other")
    assert not (folder / "other").exists()


def test_what_the_stock_trainer_would_not_continue_exactly_is_refused(tmp_path):
    run_ranks(0, _refusals, tmp_path)


def _there_and_back(rank, folder):
    expected = train(folder / "straight", gpt2, {})[1]
    train(folder / "ours", gpt2, {}, stock=False, crash=5)
    waypost.convert(folder / "ours/waypost", folder / "again/checkpoint-4", to="trainer")
    with pytest.raises(waypost.MismatchError, match=r"learning_rate was 0\.01 and is now 0\.5"):
        train(folder / "again", gpt2, {"learning_rate": 0.5}, stock=False)
    assert train(folder / "again", gpt2, {}, stock=False)[:2] == (4, expected)
    # An export of a later step does not undo a rollback, even one that has not saved yet.
    waypost.convert(folder / "ours/waypost", folder / "ours/checkpoint-4", to="trainer")
    assert [train(folder / "ours", gpt2, {}, stock=False, resume=resume, crash=3)[0] for resume in (2, None)] == [2, 2]


def test_waypost_continues_its_own_export(tmp_path):
    run_ranks(0, _there_and_back, tmp_path)


class Tally:
    def __init__(self):
        self.steps, self.total = 0, torch.zeros(2)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def loop(sharding, *, root=None, resume=None):
    """Train two models for six steps: all of them, or the first three into `root`, or the last three from `resume`."""
    AcceleratorState._reset_state()
    if sharding == "deepspeed":
        config = zero_config(1, train_micro_batch_size_per_gpu=2, checkpoint={"load_universal": bool(resume)})
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config | {"gradient_accumulation_steps": 1}))
    else:
        if sharding:
            allow_fsdp()
        plugin = sharding and FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=sharding)
        accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
    accelerator.scaler = None if sharding else torch.amp.GradScaler("cpu", growth_interval=2)
    set_seed(1 if resume else 0, device_specific=False)
    pairs = []
    for _ in range(1 if sharding else 2):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Linear(4, 4))
        model[2].bias = model[2].bias if sharding else model[0].bias
        groups = [
            {"params": [model[2].weight], "lr": 0.1},
            {"params": [p for p in model.parameters() if p is not model[2].weight]},
        ]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        pairs.append(accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)))
    set_seed(1 if resume else 0, device_specific=True)
    rows = torch.arange(48.0 * accelerator.num_processes).reshape(-1, 4).sin()
    batches = loader = accelerator.prepare(DataLoader(rows, 2, generator=torch.Generator()))
    accelerator.register_for_checkpointing(tally := Tally())
    sums, own = [], f"hook/rank-{accelerator.process_index}.json"

    def save_hook(models, weights, folder):
        Path(folder, "hook").mkdir(exist_ok=True)
        Path(folder, own).write_text(json.dumps(sums))

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(lambda _, folder: sums.extend(json.loads(Path(folder, own).read_text())))
    with Checkpointer(root, accelerator, loader, staging_dir=root.parent) if root else contextlib.nullcontext() as ckpt:
        if resume:
            accelerator.load_state(str(resume))
            batches = accelerator.skip_first_batches(loader, 3)
        for batch in ckpt.loader if root else batches:
            for model, optimizer, scheduler in pairs:
                accelerator.backward(loss := model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            sums.append(loss.item())
            tally.steps, tally.total = tally.steps + 1, tally.total + torch.tensor([1.0, 2.0])
            if root and tally.steps == 3:
                return ckpt.save(3).wait()
    scale = accelerator.scaler and accelerator.scaler.state_dict()
    return [whole(model) for model, _, _ in pairs], sums, tally.total.tolist(), scale, torch.rand(1).item()


def _leave_accelerate(rank, folder, sharding):
    expected = loop(sharding)
    loop(sharding, root=folder / "run")
    for overwrite in (False, True):
        report = on_rank_zero(waypost.convert, folder / "run", folder / "out", to="accelerate", overwrite=overwrite)
    assert loop(sharding, resume=folder / "out") == expected
    return report and (report.notes, [left.name for left in report.left_behind])


@pytest.mark.parametrize(
    ("ranks", "sharding"), [(0, None), (2, None), (2, "SHARDED_STATE_DICT"), (2, "FULL_STATE_DICT")]
)
def test_load_state_continues(tmp_path, ranks, sharding):
    notes, left_behind = run_ranks(ranks, _leave_accelerate, tmp_path, sharding)[0]
    assert left_behind == ["data"]
    assert any(note.endswith("in epoch 0, of which accelerator.skip_first_batches should skip 3") for note in notes)
