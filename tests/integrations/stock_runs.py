"""Tiny runs of either Trainer, for the tests of going on from transformers' own folders."""

import contextlib
import hashlib
import random
import shutil
from types import SimpleNamespace

import torch
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_callback import ExportableState

from tests.integrations.frameworks import allow_fsdp, whole
from waypost.integrations.transformers import Trainer

# With batches of 2 and an accumulation of 2, an epoch has 5 steps, and its last is short.
DATA = [dict.fromkeys(["input_ids", "labels"], (torch.arange(6) * (index + 1) + index) % 32) for index in range(18)]
SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Crash(Exception):
    pass


class Tally(transformers.TrainerCallback, ExportableState):
    def __init__(self):
        self.events = []

    def on_step_end(self, args, state, control, **_):
        self.events.append(random.random())

    def on_epoch_end(self, *_, **__):
        self.events.append("end")

    def state(self):
        return {"args": {}, "attributes": {"events": list(self.events)}}


def gpt2(dropout=0.1):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 32, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))


def steady():
    return gpt2(dropout=0)


def train(folder, *, stock=False, model=gpt2, data=DATA, crash=None, resume=None, seed=None, extra=(), **arguments):
    """Train until the step after `crash`. Unless `seed` is given, waypost's run begins with other weights."""
    unset_hf_deepspeed_config()
    torch.manual_seed(int(not stock) if seed is None else seed)
    model, tallies, run = model(), [Tally(), Tally()], SimpleNamespace(began=None, seen=[])
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.02,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_steps": 1 if stock else 3,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    if "fsdp" in arguments:
        allow_fsdp()

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            run.began = state.global_step

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == crash:
                raise Crash

    parts = {"train_dataset": data, "eval_dataset": DATA[:2], "callbacks": [*tallies, Watch(), *extra]}
    options = {} if stock else {"checkpoint_options": {"memory": False}}
    trainer = (transformers.Trainer if stock else Trainer)(model, args, **parts, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    step = trainer.training_step

    def training_step(model, inputs, *others):
        run.seen += [(trainer.state.global_step, sample) for sample in inputs["input_ids"][:, 0].tolist()]
        return step(model, inputs, *others)

    trainer.training_step = training_step
    with contextlib.suppress(Crash):
        trainer.train(resume_from_checkpoint=resume)
    logs = [
        {name: it[name] for name in it.keys() & {"step", "loss", "learning_rate", "eval_loss"}}
        for it in trainer.state.log_history
    ]
    run.weights, run.logs = weights_of(trainer), [line for line in logs if len(line) > 1]
    run.end = run.weights, run.logs, [tally.events for tally in tallies], trainer.state.best_metric
    return run


def weights_of(trainer):
    if trainer.is_deepspeed_enabled:
        from deepspeed.utils import safe_get_full_fp32_param

        return [safe_get_full_fp32_param(it).tolist() for it in trainer.model.parameters() if it.requires_grad]
    return whole(trainer.model)


def copied(source, target, *steps):
    """`target` as an output_dir that has those of `source`'s folders. Collective."""
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        for step in steps:
            shutil.copytree(source / f"checkpoint-{step}", target / f"checkpoint-{step}")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return target


def digests(folder):
    files = (path for path in folder.glob("checkpoint-*/**/*") if path.is_file())
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).digest() for path in files}


def assert_close(first, second):
    for one, other in zip(first, second, strict=True):
        torch.testing.assert_close(torch.tensor(one), torch.tensor(other), atol=2e-4, rtol=1e-3)
