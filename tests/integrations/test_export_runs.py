"""The stock Trainer and Accelerate continue what `convert` writes, to the same end as a run that never stopped."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import set_seed
from torch import distributed, nn
from torch.utils.data import DataLoader

import waypost
from tests.integrations.frameworks import allow_fsdp, whole
from tests.integrations.tiny_models import gpt2, tokenizer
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


class Crash(Exception):
    pass


class Watch(transformers.TrainerCallback):
    def __init__(self, crash):
        self.crash, self.steps = crash, []

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.crash:
            raise Crash
        self.steps.append(state.global_step)


def train(folder, make, arguments, *, stock=True, crash=None, resume=None):
    settings = {"use_cpu": True, "max_steps": 9, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 2, "logging_steps": 2, "save_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "disable_tqdm": True}
    args = transformers.TrainingArguments(
        str(folder), restore_callback_states_from_checkpoint=True, **settings | arguments
    )
    if "fsdp" in arguments:
        allow_fsdp()
    watch = Watch(crash)
    options = {"callbacks": [watch, transformers.EarlyStoppingCallback(99, 9.0)], "processing_class": tokenizer()}
    options |= {} if stock else {"checkpoint_options": {"staging_dir": folder.parent}}
    kind = transformers.Trainer if stock else Trainer
    trainer = kind(make(), args, train_dataset=SAMPLES, eval_dataset=SAMPLES[:4], **options)
    with contextlib.suppress(Crash):
        trainer.train(resume)
    log = [{key: line.get(key) for key in ("step", "loss", "eval_loss")} for line in trainer.state.log_history]
    stopping = trainer.pop_callback(transformers.EarlyStoppingCallback).early_stopping_patience_counter
    return watch.steps[0], whole(trainer.model), log, stopping, trainer.state.total_flos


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
        assert {path.name for path in ours.iterdir()} == {
            path.name for path in theirs.iterdir() if path.name not in ("training_args.bin", "README.md")
        }
        saved = [torch.load(folder / "optimizer.pt") for folder in (ours, theirs)]
        assert saved[0].pop("param_groups") == saved[1].pop("param_groups")
        torch.testing.assert_close(*saved, rtol=0, atol=0)
    if name == "fsdp sharded":
        waypost.convert(tmp_path / "ours/waypost", tmp_path / "ddp", to="trainer", step=4, settings={"layout": "plain"})
        [(first, *found)] = run_ranks(2, _resume, tmp_path, {"ddp_backend": "gloo"})[:1]
        straight = json.loads((tmp_path / "straight/checkpoint-9/trainer_state.json").read_text())
        assert first == 4 and found[1][-2]["eval_loss"] == pytest.approx(straight["log_history"][-1]["eval_loss"], 1e-4)


def _resume(rank, folder, arguments):
    return train(folder / "plain", gpt2, arguments, resume=str(folder / "ddp"))


class Tally:
    def __init__(self):
        self.steps, self.total = 0, torch.zeros(2)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def loop(sharding, *, root=None, resume=None):
    """Train two models for six steps: all of them, or the first three into `root`, or the last three from `resume`."""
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
    if sharding:
        allow_fsdp()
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
