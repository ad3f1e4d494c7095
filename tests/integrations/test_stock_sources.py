"""The folders that the stock Trainer and Accelerate write, as sources: against the live state, and resumed by both."""

import contextlib
import json
import os
import shutil
from functools import partial

import pytest
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, PartialState
from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    DataLoaderConfiguration,
    ProjectConfiguration,
    save_fsdp_model,
    save_fsdp_optimizer,
    set_seed,
)
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader

import waypost
from tests.integrations.frameworks import allow_fsdp, whole
from tests.integrations.sharded_engines import set_up_deepspeed, zero_config
from tests.integrations.stock_runs import assert_close, steady, train
from tests.integrations.test_export_runs import Tally, fsdp, on_rank_zero
from tests.integrations.tiny_models import llama, logits_of
from tests.ranks import run_ranks
from tests.reshard.cases import assert_same_bits, contents_of, tensors_of
from waypost.checkpoint.state.generators import decode_generators

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")
KINDS = {"fsdp_sharded": "SHARDED_STATE_DICT", "fsdp_full": "FULL_STATE_DICT"}
# The same four samples make a step, on one rank or on two.
RUN = {"stock": True, "model": steady, "weight_decay": 0.1, "max_steps": 4, "save_steps": 2, "adam_epsilon": 1e-4}
ON_TWO = RUN | {"gradient_accumulation_steps": 1}


def left_behind(report):
    return {name for left in report.left_behind for name in left.name.split(", ")}


def _trainer_alone(rank, top, name, resume=None):
    return train(top / name, **RUN, resume=resume and str(resume), seed=bool(resume))


def _trainer_under_fsdp(rank, top):
    ends = {}
    for layout, kind in KINDS.items():
        ends[layout] = train(top / layout, **ON_TWO, **fsdp(kind)).weights
        for source in ("plain", "fsdp_sharded"):
            target, settings = top / f"{source} to {layout}/checkpoint-2", {"layout": layout}
            on_rank_zero(waypost.convert, top / source / "checkpoint-2", target, to="trainer", settings=settings)
            run = train(target.parent, **ON_TWO, **fsdp(kind), resume=True, seed=1)
            assert run.began == 2
            ends[source, layout] = run.weights
    # FSDP1 takes Accelerate's "cpu:0" for another device than the weights' own.
    PartialState().device = torch.device("cpu")
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    for name, keeps_parameters in (("fsdp1", True), ("flat", False)):
        config = {"version": 1, "state_dict_type": "SHARDED_STATE_DICT", "sync_module_states": False}
        AcceleratorState._reset_state()
        train(top / name, **ON_TWO, fsdp=True, fsdp_config=config | {"use_orig_params": keeps_parameters})
    return ends


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder with each run's output_dir, and the runs' last weights."""
    top = tmp_path_factory.mktemp("trainer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAYPOST_TEST_PRELOAD", "accelerate transformers.trainer transformers.models.gpt2.modeling_gpt2")
        plain = run_ranks(0, _trainer_alone, top, "plain")[0].weights
        return top, run_ranks(2, _trainer_under_fsdp, top, timeout=280)[0] | {"plain": plain}


@pytest.mark.parametrize("layout", KINDS)
def test_the_trainer_continues_its_folder_in_another_layout(trained, tmp_path, layout):
    top, ends = trained
    assert ends["fsdp_sharded", layout] == ends[layout]
    assert_close(ends["plain", layout], ends["plain"])
    for overwrite in (False, True):
        options = {"to": "trainer", "settings": {"layout": "plain"}, "overwrite": overwrite}
        report = waypost.convert(top / layout / "checkpoint-2", tmp_path / "checkpoint-2", **options)
    assert left_behind(report) == ({"model.safetensors"} if layout == "fsdp_full" else set())
    run = run_ranks(0, _trainer_alone, tmp_path, "out", tmp_path / "checkpoint-2")[0]
    assert run.began == 2 and [line["step"] for line in run.logs] == [1, 2, 3, 4]
    assert_close(run.weights, ends["plain"])


def test_a_plain_trainer_continues_from_fsdp1(trained, tmp_path):
    top, ends = trained
    options = {"target": tmp_path / "checkpoint-2", "to": "trainer", "settings": {"layout": "plain"}}
    with pytest.raises(waypost.UnsupportedError, match="without use_orig_params"):
        waypost.convert(top / "flat/checkpoint-2", **options)
    waypost.convert(top / "fsdp1/checkpoint-2", **options)
    assert_close(run_ranks(0, _trainer_alone, tmp_path, "out", options["target"])[0].weights, ends["plain"])


@pytest.mark.parametrize("layout", ["plain", *KINDS])
def test_a_trainers_folder_is_one_checkpoint(trained, tmp_path, layout):
    top, ends = trained
    folder, model = top / layout / "checkpoint-4", steady()
    found = waypost.load(folder)
    assert [found["model"][name].tolist() for name in model.state_dict()] == ends[layout]
    assert found["trainer_state"] == json.loads((folder / "trainer_state.json").read_text())
    assert found["scheduler"] == torch.load(folder / "scheduler.pt")

    # The truth for the optimizer is the plain run's file, which the Trainer's own grouping loads by position.
    def build():
        model = steady()
        trainer = transformers.Trainer.__new__(transformers.Trainer)
        decayed = trainer.get_decay_parameter_names(model)
        groups = [
            [p for name, p in model.named_parameters() if (name in decayed) == wanted] for wanted in (True, False)
        ]
        optimizer = torch.optim.AdamW([{"params": group} for group in groups])
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": transformers.get_linear_schedule_with_warmup(optimizer, 2, 4),
        }

    truth, loaded, restored = build(), build(), build()
    truth["optimizer"].load_state_dict(torch.load(top / "plain/checkpoint-4/optimizer.pt"))
    assert waypost.load(folder, into=loaded).step == 4
    report = waypost.convert(folder, tmp_path / "run", to="sharded", mesh=1 if layout == "plain" else 2)
    assert left_behind(report) <= {"model.safetensors", "training_args.bin"}
    with waypost.Checkpointer(tmp_path / "run", restored, memory=False) as ckpt:
        assert ckpt.restore().step == 4
    generators = folder / ("rng_state.pth" if layout == "plain" else "rng_state_0.pth")
    assert torch.equal(torch.get_rng_state(), torch.load(generators, weights_only=False)["cpu"])
    for state in (loaded, restored):
        assert whole(state["model"]) == ends[layout] and state["scheduler"].last_epoch == 4
        slots = [one["optimizer"].state_dict()["state"] for one in (state, truth)]
        torch.testing.assert_close(*slots, atol=1e-6 * (layout != "plain"), rtol=1e-3 * (layout != "plain"))

    waypost.convert(folder, tmp_path / "hf", to="hf", config=top / "plain/checkpoint-4/config.json")
    assert whole(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")) == ends[layout]


def test_a_folder_that_is_not_whole(trained, tmp_path):
    def without(*lost):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        source = trained[0] / "fsdp_sharded/checkpoint-2"
        return shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns(*lost))

    with pytest.raises(waypost.NotFoundError, match="no weights"):
        waypost.open(without("pytorch_model_fsdp_0"))
    with pytest.raises(waypost.NotFoundError, match=r"__1_0\.distcp is missing"):
        waypost.open(without("__1_0.distcp"))
    with pytest.raises(waypost.UnsupportedError, match="has no optimizer"):
        waypost.convert(without("optimizer_0"), tmp_path / "out", to="trainer")
    with pytest.raises(waypost.UnsupportedError, match="has no scheduler"):
        waypost.convert(without("scheduler.pt"), tmp_path / "out", to="trainer")
    (without("rng_state_1.pth") / "notes.txt").write_text("mine")
    left = dict(contents_of(tmp_path / "copy").left_behind)
    assert "rng_state_1.pth" in left["the random generators"] and "notes.txt" in left
    with pytest.raises(waypost.NotFoundError, match="several checkpoints"):
        waypost.open(trained[0] / "fsdp_sharded")
    assert waypost.open(trained[0] / "fsdp_sharded", step=2).step == 2


def test_a_programs_own_trainer_state_is_not_passed_over(tmp_path):
    model = nn.Linear(2, 2)
    torch.save({"model": model.state_dict(), "trainer_state": {"epoch": 3}, "step": 1}, tmp_path / "own.pt")
    waypost.convert(tmp_path / "own.pt", tmp_path / "run", to="sharded")
    with (
        waypost.Checkpointer(tmp_path / "run", {"model": model}, memory=False) as ckpt,
        pytest.raises(waypost.MismatchError, match="not in the state: trainer_state"),
    ):
        ckpt.restore()


def adapted(base):
    import peft  # It takes each rank seconds.

    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["model.norm"], init_lora_weights=False)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)


def _adapter_alone(rank, top):
    llama(num_hidden_layers=2).save_pretrained(top / "base")
    return train(top / "plain", **RUN | {"model": partial(adapted, top / "base")}).weights


def _adapter_under_fsdp(rank, top):
    ends = {}
    for layout, kind in KINDS.items():
        run = ON_TWO | fsdp(kind) | {"model": partial(adapted, top / "base")}
        ends[layout] = train(top / layout, **run).weights
        target = top / f"to {layout}/checkpoint-2"
        on_rank_zero(waypost.convert, top / "plain/checkpoint-2", target, to="trainer", settings={"layout": layout})
        ends[f"to {layout}"] = train(target.parent, **run, resume=True, seed=1).weights
    return ends


def _adapter_resumed_alone(rank, top):
    ends, make = {}, partial(adapted, top / "base")
    for layout in ("plain", *KINDS):
        target = top / f"from {layout}/checkpoint-2"
        waypost.convert(top / layout / "checkpoint-2", target, to="trainer", settings={"layout": "plain"})
        ends[f"from {layout}"] = train(target.parent, **RUN | {"model": make}, resume=True, seed=1).weights
        model, folder = make(), top / layout / "checkpoint-4"
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW([{"params": trained[:-1]}, {"params": trained[-1:]}])
        waypost.load(folder, into={"model": model, "optimizer": optimizer})
        ends[f"loaded {layout}"] = whole(model)
        truth = torch.load(top / "plain/checkpoint-4/optimizer.pt")["state"]
        torch.testing.assert_close(optimizer.state_dict()["state"], truth, atol=1e-5, rtol=1e-3)
        # Under SHARDED_STATE_DICT, the Trainer saves no adapter_config.json.
        config = top / "plain/checkpoint-4" if layout == "fsdp_sharded" else None
        waypost.convert(folder, top / f"merged {layout}", to="hf", config=config)
        merged = transformers.AutoModelForCausalLM.from_pretrained(top / f"merged {layout}")
        torch.testing.assert_close(logits_of(merged), logits_of(model), atol=1e-4, rtol=1e-4)
    return ends


def test_a_trainers_adapter_goes_between_the_layouts(tmp_path):
    expected = run_ranks(0, _adapter_alone, tmp_path)[0]
    ends = run_ranks(2, _adapter_under_fsdp, tmp_path, timeout=280)[0]
    ends |= run_ranks(0, _adapter_resumed_alone, tmp_path)[0]
    assert ends["from plain"] == ends["loaded plain"] == expected
    for end in ends.values():
        assert_close(end, expected)


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **sizes))


def frozen(part):
    model = llama(num_hidden_layers=2)
    model.get_submodule(part).requires_grad_(False)
    return model


def from_the_top(model):
    """Two groups with the shapes of the Trainer's, whose layers come in another order."""
    inner = model.model
    parts = inner.embed_tokens, *reversed(inner.layers), inner.norm, model.lm_head
    parameters = list(nn.ModuleList(parts).parameters())
    groups = [{"params": [one for one in parameters if one.dim() == axes]} for axes in (2, 1)]
    return torch.optim.AdamW(groups, lr=5e-5, weight_decay=0)


def _named_by_groups(rank, top):
    cases = {
        "tied, and all of one shape": (bert, {}, True),
        "factored": (llama, {"optim": "adafactor"}, True),
        "frozen embedding": (lambda: frozen("model.embed_tokens"), {}, True),
        "one of two layers frozen": (lambda: frozen("model.layers.1"), {}, False),
        "the script's own": (partial(llama, num_hidden_layers=2), {}, False),
        "of another release": (bert, {}, False),
    }
    for name, (make, arguments, is_certain) in cases.items():
        args = transformers.TrainingArguments(str(top / name), use_cpu=True, max_steps=2, **arguments)
        data = [dict.fromkeys(["input_ids", "labels"], torch.arange(6) + at) for at in range(16)]
        model = make()
        optimizer = from_the_top(model) if name == "the script's own" else None
        trainer = transformers.Trainer(model, args, train_dataset=data, optimizers=(optimizer, None))
        trainer.train()
        folder = top / name / "checkpoint-2"
        if name == "of another release":
            config = json.loads((folder / "config.json").read_text()) | {"transformers_version": "5.0.0"}
            (folder / "config.json").write_text(json.dumps(config))
        if not is_certain:
            with pytest.raises(waypost.UsageError, match="--parameter-names"):
                waypost.convert(folder, top / "out", to="sharded")
            with pytest.raises(waypost.UnsupportedError, match="--parameter-names"):
                waypost.convert(folder, top / "out", to="trainer", settings={"layout": "fsdp_full"})
            continue
        found, live = waypost.load(folder)["optimizer"], trainer.optimizer.state
        for parameter, tensor in trainer.model.named_parameters():
            assert (parameter in found) == (tensor in live), (name, parameter)
            for slot, value in live.get(tensor, {}).items():
                assert torch.equal(
                    torch.as_tensor(value), torch.as_tensor(found[parameter][slot]).to(torch.as_tensor(value))
                )


def test_a_numbered_optimizer_is_named_only_where_that_is_certain(tmp_path):
    run_ranks(0, _named_by_groups, tmp_path)


def network(is_tied):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4))
    model[2].weight = (model[0] if is_tied else model[2]).weight
    return model


NAMES = [name for name, _ in network(False).named_parameters()]


def loop(sharding, *, save=None, resume=None, is_tied=False):
    """Train two models for six steps, or for the last three from `resume`. Every rank has the same batches."""
    AcceleratorState._reset_state()
    GradientState._reset_state()
    options = {"project_config": ProjectConfiguration(str(save), automatic_checkpoint_naming=True)} if save else {}
    if sharding == "deepspeed":
        config = zero_config(2, train_micro_batch_size_per_gpu=2, checkpoint={"load_universal": bool(resume)})
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config), **options)
    elif sharding:
        allow_fsdp()
        # FSDP1 takes "cpu:0" for another device than the parameters' own.
        PartialState().device = torch.device("cpu")
        accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(**sharding), **options)
    else:
        stateful = DataLoaderConfiguration(use_stateful_dataloader=is_tied)
        accelerator = Accelerator(cpu=True, dataloader_config=stateful, **options)
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2) if is_tied else None
    accelerator.step_scheduler_with_optimizer = False
    set_seed(int(bool(resume)))
    pairs = []
    for _ in range(1 if sharding == "deepspeed" else 2):
        model = network(is_tied)
        if is_fsdp1 := isinstance(sharding, dict) and sharding["fsdp_version"] == 1:
            model = accelerator.prepare(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        parts = accelerator.prepare(
            *[model][is_fsdp1:], optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        )
        pairs.append([model, *parts][-3:])
    accelerator.register_for_checkpointing(tally := Tally())
    rows = torch.arange(48.0).reshape(-1, 4).sin()
    loader = accelerator.prepare(DataLoader(rows, 2, generator=torch.Generator())) if is_tied else None
    if resume:
        accelerator.load_state(str(resume))
    for batch in loader or rows.split(2)[tally.steps :]:
        for model, optimizer, scheduler in pairs:
            accelerator.backward(model(batch + is_tied * torch.rand(1)).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        tally.steps += 1
        if save and tally.steps == 3:
            accelerator.save_state()
            accelerator.wait_for_everyone()
            if sharding is SHARDINGS["fsdp_sharded"]:
                plugin, (model, optimizer, _) = accelerator.state.fsdp_plugin, pairs[0]
                save_fsdp_model(plugin, accelerator, model, save.with_name("by rank"), use_dcp=False)
                save_fsdp_optimizer(plugin, accelerator, optimizer, model, save.with_name("by rank"), use_dcp=False)
    return [model(rows).tolist() for model, _, _ in pairs]


def _accelerate_alone(rank, top):
    expected = loop(None, save=top / "tied", is_tied=True)
    found = waypost.load(top / "tied")
    keys = {"model", "optimizer", "scheduler"}
    assert found.keys() == {*keys, *(f"{key}_1" for key in keys), "scaler", "registered", "dataloader"}
    assert found["registered"]["steps"] == 3 and "2.weight" not in found["model"]
    for overwrite in (False, True):
        assert waypost.convert(top / "tied", top / "copy", to="accelerate", overwrite=overwrite).left_behind == []
    assert loop(None, resume=top / "copy", is_tied=True) == expected

    # The optimizers are numbered, and the first one's names would fit the second model too.
    with pytest.raises(waypost.UsageError, match="--parameter-names"):
        waypost.convert(top / "tied", top / "run", to="sharded")
    names = {key: [name for name in NAMES if name != "2.weight"] for key in ("optimizer", "optimizer_1")}
    waypost.convert(top / "tied", top / "run", to="sharded", parameter_names=names)
    saved = top / "tied/checkpoints/checkpoint_0"
    for source, options in ((top / "tied", {"parameter_names": names}), (top / "run", {})):
        state = {"model": network(True), "model_1": network(True)}
        state |= {key: torch.optim.AdamW(state[key.replace("optimizer", "model")].parameters()) for key in names}
        waypost.load(source, into=state, **options)
        for key in names:
            torch.testing.assert_close(state[key].state_dict()["state"], torch.load(saved / f"{key}.bin")["state"])
        assert all(torch.equal(state[key][2].weight, found[key]["0.weight"]) for key in ("model", "model_1"))
        with pytest.raises(waypost.MismatchError, match=r"missing from the checkpoint: model/2\.weight"):
            waypost.load(source, into={"model": network(False)}, **options)
    assert torch.equal(waypost.load(saved, model="model_1")["model"]["0.weight"], found["model_1"]["0.weight"])
    return loop(None, save=top / "plain")


FSDP1 = {"fsdp_version": 1, "sync_module_states": False}
SHARDINGS = {
    "fsdp_sharded": {"fsdp_version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
    "fsdp_full": {"fsdp_version": 2, "state_dict_type": "FULL_STATE_DICT"},
    "fsdp1_sharded": FSDP1 | {"state_dict_type": "SHARDED_STATE_DICT", "use_orig_params": True},
    # The middle layer is a unit of its own, so its flat parameter comes after that of the first and the last.
    "flat": FSDP1 | {"state_dict_type": "FULL_STATE_DICT", "auto_wrap_policy": ModuleWrapPolicy([nn.Sequential])},
}


def _accelerate_under_fsdp(rank, top):
    # To gather a state dict, FSDP1 moves the weights to the CPU and frees the old ones, which here are the same.
    torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    ends = {}
    for name, sharding in SHARDINGS.items():
        ends[name] = loop(sharding, save=top / name)
        options = {"parameter_names": dict.fromkeys(["optimizer", "optimizer_1"], NAMES), "to": "accelerate"}
        settings = {"layout": {"flat": "fsdp1_full", "fsdp1_sharded": "fsdp_sharded"}.get(name, name)}
        on_rank_zero(waypost.convert, top / "plain", top / f"to {name}", settings=settings, **options)
        ends[f"to {name}"] = loop(sharding, resume=top / f"to {name}")
    # On the CPU, FSDP1's own resume from a sharded folder is not exact, so that resume is the truth.
    own = loop(SHARDINGS["fsdp1_sharded"], resume=top / "fsdp1_sharded/checkpoints/checkpoint_0")
    torch.testing.assert_close(ends.pop("to fsdp1_sharded"), own, atol=1e-6, rtol=0)
    return ends


def _accelerate_resumed_alone(rank, top):
    with pytest.raises(waypost.UnsupportedError, match="--set order=model"):
        waypost.convert(top / "flat", top / "out", to="accelerate", settings={"layout": "plain"})
    for name in SHARDINGS:
        settings = {"layout": "plain"} | ({"order": "model"} if name == "flat" else {})
        waypost.convert(top / name, top / f"from {name}", to="accelerate", settings=settings)
    return {f"from {name}": loop(None, resume=top / f"from {name}") for name in SHARDINGS}


def test_load_state_continues_its_folder_in_another_layout(tmp_path):
    expected = torch.tensor(run_ranks(0, _accelerate_alone, tmp_path)[0])
    ends = run_ranks(2, _accelerate_under_fsdp, tmp_path, timeout=280)[0]
    ends |= run_ranks(0, _accelerate_resumed_alone, tmp_path)[0]
    assert [name for name, end in ends.items() if not torch.allclose(torch.tensor(end), expected, atol=1e-6)] == []
    assert waypost.open(tmp_path / "flat").step == 3
    by_rank, through_dcp = tensors_of(tmp_path / "by rank"), tensors_of(tmp_path / "fsdp_sharded")
    assert_same_bits(
        by_rank, {name: it for name, it in through_dcp.items() if name.startswith(("model/", "optimizer/"))}
    )
    (tmp_path / "by rank/pytorch_model_fsdp_0_rank1.bin").unlink()
    with pytest.raises(waypost.CorruptError, match="every rank"):
        waypost.open(tmp_path / "by rank")


def _tied_transformer(rank, top):
    accelerator, model = Accelerator(cpu=True), steady()
    accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.save_state(top / "step_40")
    model.config.save_pretrained(top / "config")
    return whole(model)


def test_a_state_with_a_tie_a_sampler_and_the_generators_of_gpus(tmp_path):
    weights, folder = run_ranks(0, _tied_transformer, tmp_path)[0], tmp_path / "step_40"
    waypost.convert(folder, tmp_path / "hf", to="hf", config=tmp_path / "config")
    assert whole(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")) == weights
    # As Accelerate saves them for a sharded stream, and on the second of two GPUs.
    torch.save(SeedableRandomSampler(range(9), data_seed=5), folder / "sampler.bin")
    states = torch.load(folder / "random_states_0.pkl", weights_only=False)
    devices = [torch.full((16,), number, dtype=torch.uint8) for number in (1, 2)]
    for rank in range(2):
        torch.save(states | {"torch_cuda_manual_seed": devices}, folder / f"random_states_{rank}.pkl")
    contents = contents_of(folder)
    assert (contents.step, contents.rest["sampler"]) == (40, {"initial_seed": 5, "epoch": 0})
    own = [decode_generators(one)["cuda"] for one in contents.generators_by_rank()]
    assert own == [bytes([1] * 16), bytes([2] * 16)]


def _under_deepspeed(rank, top):
    set_up_deepspeed()
    assert PartialState(cpu=True).num_processes == 2
    expected = loop("deepspeed", save=top / "zero")
    report = on_rank_zero(waypost.convert, top / "zero", top / "universal", to="accelerate")
    assert loop("deepspeed", resume=top / "universal") == expected
    assert rank or waypost.load(top / "zero").keys() >= {"model", "optimizer", "scheduler", "registered"}
    AcceleratorState._reset_state()
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    return train(top / "trainer", **ON_TWO, deepspeed=zero_config(2, **auto)).weights, report


def test_folders_of_deepspeed_engines(tmp_path):
    weights, _ = run_ranks(2, _under_deepspeed, tmp_path, timeout=280)[0]
    target = tmp_path / "checkpoint-2"
    waypost.convert(tmp_path / "trainer/checkpoint-2", target, to="trainer", settings={"layout": "plain"})
    run = run_ranks(0, _trainer_alone, tmp_path, "out", target)[0]
    assert run.began == 2
    # The state dict ends with the tied head, which is no parameter of its own.
    assert_close(run.weights[:-1], weights)
