"""The Trainer, against transformers' own, never stopped."""

import contextlib
import os
import random
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers.trainer
from accelerate import ParallelismConfig
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    TrainerCallback,
    TrainingArguments,
)
from transformers.distributed import DistributedConfig
from transformers.trainer_callback import ExportableState

import waypost
from tests.integrations.frameworks import allow_fsdp, run_example, whole
from tests.ranks import run_ranks, start_ranks
from waypost.integrations.transformers import Trainer
from waypost.universal_format.storage.local import LocalStorage

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

BY_EPOCH = {"save_strategy": "epoch", "eval_strategy": "epoch"}
PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
BEST = {"load_best_model_at_end": True, "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}


class Text(torch.utils.data.Dataset):
    """Draws from the generator that dropout uses."""

    def __len__(self):
        return 18

    def __getitem__(self, index):
        tokens = (torch.arange(6) * range(18)[index] + torch.randint(2, (6,))) % 16
        return {"input_ids": tokens, "labels": tokens}


class Still(Text):
    def __getitem__(self, index):
        return dict.fromkeys(["input_ids", "labels"], torch.arange(6) * index % 16)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in random.sample(range(18), 18):
            yield dict.fromkeys(["input_ids", "labels"], torch.arange(6) * index % 16)


class Tally(TrainerCallback, ExportableState):
    def on_train_begin(self, *_, **__):
        self.events = [torch.rand(()).item()]

    def on_epoch_begin(self, args, state, control, **_):
        self.events.append(("begin", random.random()))

    def on_step_end(self, args, state, control, **_):
        self.events.append(state.global_step)

    def on_epoch_end(self, *_, **__):
        self.events.append("end")

    def state(self):
        return {"args": {}, "attributes": {"events": getattr(self, "events", [])}}


class Crash(Exception):
    pass


class Fault(TrainerCallback):
    """Strikes in the middle of the step after `step`."""

    def __init__(self, step, how):
        self.step, self.how, self.began = step, how, None

    def on_train_begin(self, args, state, control, **_):
        self.began = state.global_step

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step != self.step:
            return
        if self.how == "term":
            os.killpg(0, signal.SIGTERM)
            return
        self.trainer.checkpointer.wait()
        self.trainer.accelerator.wait_for_everyone()
        if self.how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise Crash


def sharded_on_loading(folder, split):
    config = LlamaConfig(vocab_size=16, hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    LlamaForCausalLM(config).save_pretrained(folder / "base")
    torch.distributed.barrier()
    return LlamaForCausalLM.from_pretrained(folder / "base", distributed_config=DistributedConfig(**split))


def build(
    folder, *, stock=False, split=None, life=0, data=Text, callbacks=(), snapshot_steps=None, options=(), **arguments
):
    torch.manual_seed(life)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
    if split:
        model = sharded_on_loading(folder, split)
    model = arguments.pop("wrap", lambda model: model)(model)
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "warmup_steps": 2,
        "logging_steps": 3,
        "save_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "eval_on_start": True,
        "disable_tqdm": True,
    }
    guard = arguments.pop("guard", True)
    args = TrainingArguments(str(folder), **defaults | arguments)
    if "fsdp" in arguments or "tp_size" in (split or {}):
        allow_fsdp()
    parts = {"train_dataset": data(), "eval_dataset": EVALUATION}
    parts["callbacks"] = [Tally(), *callbacks]
    if stock:
        # Its saves matter only to which step is the best.
        args.save_strategy = args.save_strategy if args.metric_for_best_model else "no"
        return transformers.Trainer(model, args, **parts)
    options = {"staging_dir": folder / "staging", **dict(options)}
    return Trainer(model, args, checkpoint_options=options, snapshot_steps=snapshot_steps, guard=guard, **parts)


EVALUATION = [dict.fromkeys(["input_ids", "labels"], torch.arange(6) * index % 16) for index in range(4)]


def train(folder, *, stop=None, how="raise", patience=None, resume=None, extra=(), **options):
    fault = Fault(stop, how)
    stopping = [EarlyStoppingCallback(patience)] if patience else []
    trainer = fault.trainer = build(folder, callbacks=[fault, *stopping, *extra], **options)
    for callback in extra:
        callback.trainer = trainer
    with contextlib.suppress(Crash):
        trainer.train(resume)
        state = trainer.state
        kept = ("step", "epoch", "loss", "grad_norm", "learning_rate", "eval_loss")
        return fault.began, {
            "weights": whole(trainer.model),
            "sharded": any(hasattr(tensor, "placements") for tensor in trainer.model.state_dict().values()),
            "history": [{key: entry.get(key) for key in kept} for entry in state.log_history],
            "events": trainer.pop_callback(Tally).events,
            "state": (state.global_step, state.total_flos, state.best_metric, state.best_global_step),
        }


def rank_train(rank, *args, **kwargs):
    return train(*args, **kwargs)


def resume_and_compare(rank, folder, **options):
    return train(folder / "run", life=1, **options), train(folder / "stock", stock=True, **options)[1]


@pytest.mark.parametrize(("ranks", "snapshot_steps", "expected"), [(0, None, 4), (2, None, 4), (0, 1, 7)])
def test_a_killed_run_ends_as_one_never_stopped(tmp_path, ranks, snapshot_steps, expected):
    options = {"save_steps": 4, "snapshot_steps": snapshot_steps}
    with start_ranks(ranks, rank_train, tmp_path / "run", stop=7, how="kill", **options) as job:
        assert -signal.SIGKILL in [outcome.exit_code for outcome in job.outcomes()]
    for (began, resumed), straight in run_ranks(ranks, resume_and_compare, tmp_path, **options):
        # A snapshot is skipped if no slot is free.
        assert began == expected or (snapshot_steps and began in (5, 6))
        assert resumed == straight
    assert not list((tmp_path / "run").glob("checkpoint-*"))
    with waypost.open(tmp_path / "run/waypost") as saved:
        assert "optimizer/transformer.wte.weight/exp_avg" in saved.names()
    if ranks:
        assert run_ranks(0, resume_alone, tmp_path / "run") == [9]


SHARDED = {
    "fsdp": {"fsdp": True},
    "fsdp on a mesh": {"fsdp": True, "parallelism_config": ParallelismConfig(dp_shard_size=2)},
}
ON_LOADING = {"fsdp on loading": {"split": {"fsdp_size": 2}}, "tp on loading": {"split": {"tp_size": 2}}}
shards_on_loading = pytest.mark.skipif(
    "is_distributed_loading_by_transformers" not in Path(transformers.trainer.__file__).read_text(),
    reason="this release's Trainer takes no model that was sharded on loading",
)


@pytest.mark.parametrize("layout", [*SHARDED, *(pytest.param(it, marks=shards_on_loading) for it in ON_LOADING)])
def test_a_killed_sharded_run_ends_as_one_never_stopped(tmp_path, layout):
    # Each save follows an evaluation, which leaves FSDP2's parameters gathered.
    options = (SHARDED | ON_LOADING)[layout] | {"save_steps": 4}
    with start_ranks(2, rank_train, tmp_path / "run", stop=6, how="kill", **options) as job:
        assert -signal.SIGKILL in [outcome.exit_code for outcome in job.outcomes()], job.outcomes()[0].traceback
    for (began, resumed), straight in run_ranks(2, resume_and_compare, tmp_path, **options):
        assert (began, resumed["sharded"], resumed) == (4, True, straight)
    if layout == "fsdp":
        assert run_ranks(0, resume_alone, tmp_path / "run") == [9]


def resume_alone(rank, folder):
    with pytest.raises(waypost.MismatchError, match="the training data was 18 samples"):
        train(folder, ignore_data_skip=True, data=Still)
    # A script may scale the rate with the ranks. The second life on these ranks must not be refused either.
    first = Fault(None, None)
    assert train(folder, ignore_data_skip=True, learning_rate=0.01, stop=11, extra=[first]) is None
    began, result = train(folder, learning_rate=0.01)
    assert (began, result["state"][0]) == (11, 15)
    return first.began


def test_sigterm_to_every_process_saves_and_exits(tmp_path):
    options = {"save_strategy": "no", "data": Still, **PERSISTENT}
    with start_ranks(0, rank_train, tmp_path / "run", stop=6, how="term", **options) as job:
        assert job.outcomes()[0].exit_code == os.EX_TEMPFAIL
    [((began, resumed), straight)] = run_ranks(0, resume_and_compare, tmp_path, **options)
    assert began >= 7
    assert resumed == straight


CASES = {
    # An epoch has 5 steps, or 3 on two ranks, of which the last has one batch.
    "steps": ({}, [1, 3, 5, 6, 8]),
    "epochs": (BY_EPOCH, [5, 7]),
    "whole steps": ({"gradient_accumulation_steps": 1, "max_steps": 12}, [2, 5, 9, 10]),
    "stream": ({"data": Stream, "max_steps": 12}, [2, 3, 5, 7]),
    "workers": ({"dataloader_num_workers": 1, "eval_strategy": "no", "eval_on_start": False}, [3, 8]),
    "by length": ({"train_sampling_strategy": "group_by_length"}, [2, 5, 7]),
    "plateau": ({"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}, [5]),
    # The loss falls, so an early evaluation is the "best", and the third after it stops the run.
    "best": (BEST | {"patience": 3, "metric_for_best_model": "loss", "greater_is_better": True}, [3, 5, 7]),
}
SHARDED_BEST = CASES["best"][0] | {"fsdp": True}, [7]


def stop_everywhere(rank, folder, cases):
    results = {}
    for case, (options, stops) in cases.items():
        straight = train(folder / case / "stock", stock=True, **options)[1]
        for life, stop in enumerate(stops):
            assert train(folder / case, life=life, stop=stop, **options) is None
        began, resumed = train(folder / case, life=98, **options)
        results[case] = began, straight, resumed, train(folder / case, life=99, **options)[1]
    return results


ON_TWO = {case: CASES[case] for case in ("steps", "epochs", "stream", "best")} | {"sharded best": SHARDED_BEST}


@pytest.mark.parametrize(("ranks", "cases"), [(0, CASES), (2, ON_TWO)])
def test_it_resumes_anywhere_and_a_finished_run_stays_finished(tmp_path, ranks, cases):
    for results in run_ranks(ranks, stop_everywhere, tmp_path, cases, timeout=240):
        for case, (began, straight, resumed, again) in results.items():
            assert began >= 5, case
            assert resumed == straight, case
            assert again == straight, case
        last, best = results["best"][1]["state"][::3]
        assert last == best + 6 < (9 if ranks else 15)


def test_what_would_not_resume_is_refused(tmp_path):
    for url in ("s3://bucket/run", Path("s3://bucket/run"), os.path.abspath("s3://bucket/run")):
        with contextlib.chdir(tmp_path), pytest.raises(waypost.UsageError, match=r"output_dir .* checkpoint="):
            Trainer(torch.nn.Linear(1, 1), TrainingArguments(url, use_cpu=True))
    assert not list(tmp_path.iterdir())
    with pytest.raises(waypost.NotFoundError, match="checkpoint-3"):
        build(tmp_path).train("checkpoint-3")
    with pytest.raises(waypost.NotFoundError, match="has no checkpoint"):
        build(tmp_path).train(resume_from_checkpoint=True)
    train(tmp_path, stop=2)
    with pytest.raises(
        waypost.MismatchError, match=r"samples was 18 and is now 9.*ignore_data_skip.*Nothing was changed"
    ):
        train(tmp_path, data=lambda: torch.utils.data.Subset(Still(), range(9)), resume=True)


OTHER_RUNS = [
    ({"learning_rate": 0.5}, "learning_rate was 0.02 and is now 0.5"),
    ({"lr_scheduler_type": "cosine"}, "lr_scheduler_type was 'linear' and is now 'cosine'"),
    ({"per_device_train_batch_size": 3, "ignore_data_skip": True}, "batch_size was 2 and is now 3"),
    ({"seed": 1}, "seed was 42 and is now 1"),
    ({"max_steps": 9}, "max_steps was 3 and is now 9"),
    ({"data": Still}, "the training data was 18 samples with digest .* and is now 18 samples"),
]


def test_a_rerun_with_other_arguments_is_refused_unless_a_resume_is_asked_for(tmp_path, caplog):
    first = train(tmp_path, max_steps=3)[1]["weights"]
    for change, both_values in OTHER_RUNS:
        trainer = build(tmp_path, life=1, **{"max_steps": 3} | change)
        before = whole(trainer.model)
        with pytest.raises(waypost.MismatchError, match=f"{both_values}.*checkpoint=True.*checkpoint=False"):
            trainer.train()
        assert whole(trainer.model) == before
    harmless = {"logging_steps": 1, "save_steps": 2, "eval_steps": 1, "run_name": "b", "dataloader_num_workers": 1}
    assert train(tmp_path, life=1, max_steps=3, **harmless)[1]["weights"] == first

    assert train(tmp_path, max_steps=6, learning_rate=0.5, resume=True, stop=4) is None
    assert "resuming with other arguments: max_steps was 3 and is now 6" in caplog.text
    assert "stay in force: learning_rate was 0.02 and is now 0.5" in caplog.text
    # The run now has six steps, and still its first rate.
    with pytest.raises(waypost.MismatchError, match=r"learning_rate was 0\.02"):
        train(tmp_path, max_steps=6, learning_rate=0.5)
    assert train(tmp_path, max_steps=6)[0] == 4


def test_a_rerun_with_another_adapter_scale_is_refused(tmp_path):
    def run(alpha):
        trainer = build(tmp_path, max_steps=1)
        trainer.model.peft_config = {"default": SimpleNamespace(lora_alpha=alpha)}
        trainer.train()

    run(8)
    with pytest.raises(waypost.MismatchError, match="adapter's lora_alpha was 8 and is now 16"):
        run(16)


def test_a_checkpoint_that_records_no_arguments_resumes(tmp_path):
    def without_arguments(self, checkpointer, *sources, **options):
        return checkpointer.restore(**options)

    with mock.patch("waypost.integrations.arguments.RunArguments.restore", without_arguments):
        train(tmp_path / "run", stop=2, max_steps=4)
    assert "arguments" not in waypost.load(tmp_path / "run/waypost")
    assert train(tmp_path / "run", life=1, max_steps=4) == (2, train(tmp_path / "stock", stock=True, max_steps=4)[1])
    with pytest.raises(waypost.MismatchError, match="seed was 42"):
        train(tmp_path / "run", max_steps=4, seed=1)


def test_the_same_trainer_resumes_after_an_interruption(tmp_path):
    fault = Fault(3, "raise")
    options = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss", "eval_steps": 1}
    options |= {"greater_is_better": True, "lr_scheduler_kwargs": {"patience": 0, "mode": "max"}}
    trainer = fault.trainer = build(tmp_path, callbacks=[fault], max_steps=4, **options)
    with pytest.raises(Crash):
        trainer.train()
    assert trainer.optimizer.param_groups[0]["lr"] < 0.02
    fault.step = None
    assert (trainer.train().global_step, fault.began) == (4, 3)


class Stop(TrainerCallback):
    """As a time limit does, in the middle of step 3."""

    def on_substep_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2


def test_a_run_that_a_callback_stops_between_saves_loses_nothing(tmp_path):
    options = {"save_steps": 100, "max_steps": 6}
    train(tmp_path / "run", extra=[Stop()], **options)
    began, resumed = train(tmp_path / "run", life=1, **options)
    assert (began, resumed["weights"]) == (3, train(tmp_path / "stock", stock=True, **options)[1]["weights"])

    options |= {"patience": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    options |= {"eval_steps": 2, "max_steps": 14}
    stopped = train(tmp_path / "early", **options)[1]
    assert stopped["state"][0] < 14
    assert train(tmp_path / "early", life=1, **options) == (stopped["state"][0], stopped)


def test_a_fresh_start_lasts_from_its_first_step_and_keeps_the_earlier_run(tmp_path):
    options = BEST | {"max_steps": 4, "learning_rate": 0.001}
    earlier = train(tmp_path / "run", **options | {"learning_rate": 0.02, "max_steps": 6})[1]
    assert train(tmp_path / "run", resume=False, stop=1, **options) is None
    # The earlier run's best has the lower loss. Step 1 is the guard's first copy.
    assert train(tmp_path / "run", **options) == (1, train(tmp_path / "stock", stock=True, **options)[1])
    assert waypost.open(tmp_path / "run/waypost", step=6).load("trainer")["best"] == earlier["state"][3]


class Trouble(TrainerCallback):
    """Every evaluation is the best so far. The store fails the save of step 1, and step 3 diverges."""

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            self.good = whole(model)
        if state.global_step == 3:
            model.lm_head.weight.data.fill_(torch.nan)

    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_accuracy"] = state.global_step


def test_neither_a_failed_save_nor_nan_ends_as_the_best_model(tmp_path, monkeypatch, caplog):
    def write(storage, path, *others, write=LocalStorage.write, **keywords):
        if "step-00000001" in path:
            raise waypost.StorageError("the store is down")
        return write(storage, path, *others, **keywords)

    monkeypatch.setattr(LocalStorage, "write", write)
    options = BEST | {"max_steps": 3, "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "accuracy"}
    result = train(tmp_path, extra=[trouble := Trouble()], guard=False, **options)[1]
    assert (result["weights"], result["state"][2:]) == (trouble.good, (2, 2))
    assert "the store is down" in caplog.text and "loading that of step 2" in caplog.text


def test_it_combines_with_another_subclass(tmp_path):
    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    for steps in (2, 3):
        args = transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, max_steps=steps, disable_tqdm=True)
        fault = Fault(None, None)
        trainer = Both(build(tmp_path).model, args, train_dataset=Text(), callbacks=[fault])
        assert trainer.train(resume_from_checkpoint=steps > 2).global_step == steps
    assert fault.began == 2


def test_the_example_resumes(tmp_path):
    straight, resumed = run_example("transformers_trainer.py", tmp_path, kill_at=50)
    assert (resumed.began, resumed.weights) == (40, straight.weights)
