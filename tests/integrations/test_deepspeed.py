"""A live DeepSpeed engine in a state. The truth is the same engine never stopped, as DeepSpeed's getters have it."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import waypost
from tests.docs.pages import run_example
from tests.integrations.sharded_engines import PRELOAD, set_up_deepspeed, zero_config
from tests.integrations.sharded_jobs import (
    GLOBAL_BATCH,
    LAST_STEP,
    SAVED_STEP,
    Model,
    Torch,
    Zero,
    adamw,
    assert_goes_on,
    assert_resumes_exactly,
    assert_same,
    restore_and_finish,
    step_rates,
    stop_and_resume,
    tokens_of,
)
from tests.ranks import run_ranks

OFFLOAD = {"device": "cpu"}
WARM_UP = {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_max_lr": 0.01}}
# The first step overflows.
OVERFLOWING = {"enabled": True, "initial_scale_power": 15, "hysteresis": 1, "loss_scale_window": 2}
JOBS = {
    "0": partial(Zero, stage=0),
    "0-fp16": partial(Zero, stage=0, dtype="fp16"),
    "1": partial(Zero, stage=1, accumulation=2, zero={"parameter_alignment": True}),
    "1-bf16": partial(Zero, stage=1, dtype="bf16", data_types={"grad_accum_dtype": "fp32"}, scheduler=WARM_UP),
    "2-bf16": partial(Zero, stage=2, dtype="bf16"),
    "2-fp16": partial(Zero, stage=2, fp16=OVERFLOWING),
    "2-offload": partial(Zero, stage=2, zero={"offload_optimizer": OFFLOAD, "round_robin_gradients": True}),
    "3": partial(Zero, stage=3, zero={"sub_group_size": 500, "stage3_param_persistence_threshold": 200}),
    "3-bf16": partial(Zero, stage=3, dtype="bf16"),
    "3-offload": partial(Zero, stage=3, dtype="fp16", zero={"offload_optimizer": OFFLOAD, "offload_param": OFFLOAD}),
}
OTHERS = {
    "plain": Torch,
    "fsdp2": partial(Torch, how="fsdp2"),
    "fsdp1": partial(Torch, how={"use_orig_params": True}),
}
MOVES = [("1", "3"), ("3", "1"), ("3", "fsdp2"), ("fsdp2", "3"), ("1", "fsdp1"), ("plain", "1")]
MIXED_MOVES = [("2-bf16", "3-bf16"), ("3-bf16", "fsdp2"), ("fsdp2", "2-bf16")]


def on_two_ranks(rank, folder):
    found = {name: stop_and_resume(make, folder / name) for name, make in (JOBS | {"fsdp2": OTHERS["fsdp2"]}).items()}
    return found | {case.__name__: case(folder) for case in CASES}


def weights_alone(folder):
    """The masters must follow, or the first step would bring the initial weights back."""
    found = {}
    for name in ("2-bf16", "3-bf16"):
        job = JOBS[name](2)
        waypost.load(folder / "fsdp2", into={"model": job.engine.module})
        found[name] = job.gathered()
    return found


def inner_objects(folder):
    """The model and the optimizer that the program made, and not those that DeepSpeed returned."""

    def make(seed):
        job = JOBS["3-bf16"](seed)
        job.state |= {"model": job.engine.module, "optimizer": job.engine.basic_optimizer}
        return job

    return stop_and_resume(make, folder / "inner")


class Holder:
    """Its `state_dict` has the empty tensors that ZeRO-3 leaves in place of the weights."""

    def __init__(self, module):
        self.state_dict, self.load_state_dict = module.state_dict, module.load_state_dict


def held_by_an_object(folder):
    def make(seed):
        job = JOBS["3"](seed)
        job.state["model"] = Holder(job.engine.module)
        return job

    return stop_and_resume(make, folder / "held")


def own_files(folder):
    job = JOBS["2-fp16"](1).train(0, SAVED_STEP)
    job.engine.save_checkpoint(folder / "stock")
    truth, job = job.train(SAVED_STEP, LAST_STEP).gathered(), JOBS["2-fp16"](2)
    waypost.load(folder / "stock", into=job.state)
    return truth, job.train(SAVED_STEP, LAST_STEP).gathered()


def in_memory(folder):
    job = JOBS["3-bf16"](1).train(0, SAVED_STEP)
    with waypost.Checkpointer(folder / "memory", job.state) as ckpt:
        ckpt.snapshot(SAVED_STEP)
        job.train(SAVED_STEP, LAST_STEP)
        level = ckpt.restore().level
    return level, job.train(SAVED_STEP, LAST_STEP).gathered()


class Blockwise(torch.optim.Optimizer):
    """Like a quantised optimizer, it keeps one number for each block of what it steps."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for tensor in group["params"]:
                blocks, state = tensor.grad.split(64), self.state[tensor]
                state["peaks"] = state.get("peaks", 1e-3) + torch.stack([block.abs().max() for block in blocks])
                tensor -= group["lr"] * torch.cat(
                    [block / peak for block, peak in zip(blocks, state["peaks"], strict=True)]
                )


def blockwise(folder):
    found = stop_and_resume(partial(Zero, stage=2, optimizer=Blockwise), folder / "blockwise")
    return found | {"refusal": refusal_of(lambda: Zero(2, stage=3, optimizer=Blockwise).restore(folder / "blockwise"))}


def without_an_optimizer(folder):
    """As a reference model is held."""
    job = JOBS["3"](2)
    config = zero_config(3, train_batch_size=GLOBAL_BATCH)
    job.model = job.deepspeed.initialize(model=Model(2), config=config)[0]
    job.evaluate()
    waypost.load(folder / "3", into={"model": job.model})
    return job.evaluate()


def initialised_twice(folder):
    """As a Trainer does it for a second `train()`. The first engine is still alive."""
    job = JOBS["2-bf16"](2)
    first, module = job.engine, job.engine.module
    first.destroy()
    config = zero_config(2, "bf16", train_batch_size=GLOBAL_BATCH)
    job.model = job.engine = job.deepspeed.initialize(
        model=module, optimizer=adamw(module), lr_scheduler=step_rates, config=config
    )[0]
    job.state = {"model": job.engine, "optimizer": job.engine.optimizer, "scheduler": job.engine.lr_scheduler}
    return job.restore(folder / "2-bf16").gathered()


def frozen_base(folder):
    """Returns the size of each save's files, and whether a forward pass leaves weights that a save holds in place."""
    model = nn.Sequential(nn.Linear(512, 512).requires_grad_(False), nn.Linear(512, 5))
    config = zero_config(3, train_batch_size=2, zero={"stage3_param_persistence_threshold": 0})
    optimizer = torch.optim.AdamW(model[1].parameters())
    engine = set_up_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    sizes, root = [0], folder / "frozen"
    with waypost.Checkpointer(root, {"model": engine, "optimizer": engine.optimizer}, memory=False) as ckpt:
        for step in (1, 2):
            # Held as a pending save holds it, which would last only for an instant at this size.
            held = torch._lazy_clone(model[0].weight.ds_tensor)
            engine.backward(engine(torch.ones(1, 512)).sum())
            is_in_place = held.const_data_ptr() == model[0].weight.ds_tensor.const_data_ptr()
            engine.step()
            ckpt.save(step).wait()
            sizes.append(sum(file.stat().st_size for file in root.rglob("*.safetensors")) - sum(sizes))
            torch.distributed.barrier()
    return sizes[1:], is_in_place


def the_manual(folder):
    """Two runs of the example, of which the second has nothing left to do."""
    os.chdir(folder)
    found = []
    for seed in (1, 2):
        model, config = Model(seed), zero_config(3, train_batch_size=GLOBAL_BATCH, scheduler=WARM_UP)
        names = {"deepspeed": set_up_deepspeed(), "waypost": waypost, "model": model, "optimizer": adamw(model)}
        names |= {"config": config, "micro_batches": lambda step: [tokens_of(step)]}
        engine = run_example("deepspeed.md", 0, names, {"< 1000": "< 2", "% 500": "% 2"})["engine"]
        found.append((engine.global_steps, engine.get_lr(), engine(tokens_of(9)).item()))
    return found


def refusal_of(work):
    with pytest.raises(waypost.WaypostError) as caught:
        work()
    return f"{caught.typename}: {caught.value}"


def uneven_steps(folder):
    """One parameter of a plain optimizer has missed a step, early in the run or long ago."""
    found = []
    for steps in (SAVED_STEP, 20_000):
        job, root = Torch(1, "fsdp2").train(0, SAVED_STEP), folder / f"uneven-{steps}"
        for parameter, slots in job.optimizer.state.items():
            slots["step"].fill_(steps - (parameter is job.model.mix.weight))
        waypost.save(root, job.state)
        restore = partial(JOBS["1"](2).restore, root)
        found.append(refusal_of(restore) if steps == SAVED_STEP else restore().gathered()["steps"])
    return found


def refusals(folder):
    deepspeed = set_up_deepspeed()
    from deepspeed.moe.layer import MoE

    def of_engine(engine):
        return refusal_of(lambda: waypost.Checkpointer(folder / "refused", {"model": engine}))

    def engine_of(model):
        optimizer, config = torch.optim.AdamW(model.parameters()), zero_config(0, train_batch_size=GLOBAL_BATCH)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    job = JOBS["1"](1)
    job.engine.backward(job.engine(torch.zeros(3, 6, dtype=torch.long)))
    job.engine.step()
    found = {"micro-batch": refusal_of(lambda: waypost.save(folder / "refused", job.state))}
    for name, job in (("boundary", JOBS["2-bf16"](1)), ("unmanaged", Zero(1, 2, managed_gradient_accumulation=False))):
        with waypost.Checkpointer(folder / name, job.state, memory=False) as ckpt:
            if name == "boundary":
                job.engine.set_gradient_accumulation_boundary(False)
            job.engine.backward(job.engine(tokens_of(0)))
            found[name] = refusal_of(partial(ckpt.save, 0))
            if name == "boundary":
                job.engine.set_gradient_accumulation_boundary(True)
            job.train(0, 1)
            ckpt.save(1)
    job = JOBS["2-bf16"](1).train(0, 1)
    job.engine.offload_states(pin_memory=False)
    found["reload_states"] = of_engine(job.engine)
    muon = {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}}
    metric = {"index_to_sample_path": "", "index_to_metric_path": ""}
    curriculum = {
        "data_sampling": {
            "enabled": True,
            "curriculum_learning": {"enabled": True, "curriculum_metrics": {"a": metric}},
        }
    }
    for name, more in (("Muon", muon), ("curriculum", {"data_efficiency": {"enabled": True, **curriculum}})):
        config, model = zero_config(1, train_batch_size=GLOBAL_BATCH, **more), nn.Linear(4, 4)
        optimizer = None if name == "Muon" else torch.optim.AdamW(model.parameters())
        found[name] = of_engine(deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0])
    # Swapping needs a compiled extension, so the engine is only told that it swaps.
    engine = JOBS["3-offload"](1).engine
    engine.zero_offload_optimizer().device = "nvme"
    found["NVMe"] = of_engine(engine)
    found["MoE"] = of_engine(engine_of(MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)))
    found["PipelineModule"] = of_engine(engine_of(deepspeed.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], 2)))
    return found


CASES = [weights_alone, inner_objects, own_files, in_memory, blockwise, without_an_optimizer, initialised_twice]
# A pipeline leaves DeepSpeed's globals unfit for any later engine.
CASES += [held_by_an_object, frozen_base, the_manual, uneven_steps, refusals]


def on_three_ranks(rank, folder):
    jobs = JOBS | OTHERS
    return {(old, new): restore_and_finish(jobs[new](2), folder / old) for old, new in MOVES + MIXED_MOVES}


def run(ranks, program, folder):
    with mock.patch.dict(os.environ, WAYPOST_TEST_PRELOAD=PRELOAD):
        return run_ranks(ranks, program, folder, timeout=400)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


@pytest.fixture(scope="module")
def runs(folder):
    return run(2, on_two_ranks, folder) | {"plain": stop_and_resume(Torch, folder / "plain")}


@pytest.fixture(scope="module")
def moved(folder, runs):
    return run(3, on_three_ranks, folder)


@pytest.mark.parametrize("name", JOBS)
def test_it_resumes_exactly(runs, name):
    assert_resumes_exactly(runs[name])


def test_the_loss_scale_had_changed(runs):
    assert runs["2-fp16"]["saved"]["counters"][2] > 0
    assert runs["2-fp16"]["truth"]["steps"]


@pytest.mark.parametrize(("old", "new"), MOVES)
def test_it_goes_on_at_another_world_size_and_layout(runs, moved, old, new):
    assert_goes_on(moved[old, new], runs[old])
    if new in JOBS:
        assert moved[old, new]["resumed"]["counters"] == runs[new]["truth"]["counters"]


def test_a_plain_model_goes_on_from_it(runs, folder):
    assert_goes_on(restore_and_finish(Torch(2), folder / "3"), runs["3"])


def test_master_weights_go_to_another_stage(runs, moved):
    assert_same(moved["2-bf16", "3-bf16"]["restored"], runs["2-bf16"]["saved"])


def test_an_fp32_model_takes_the_master_weights(runs, moved):
    saved, restored = runs["3-bf16"]["saved"], moved["3-bf16", "fsdp2"]["restored"]
    assert torch.equal(restored["model/out.weight"], saved["optimizer/tokens.weight/master"])
    assert torch.equal(restored["model/frozen.weight"], saved["model/frozen.weight"].float())
    assert_same(restored, saved, [name for name in saved if "exp_avg" in name])


def test_the_master_weights_take_an_fp32_model(runs, moved):
    saved, restored = runs["fsdp2"]["saved"], moved["fsdp2", "2-bf16"]["restored"]
    assert torch.equal(restored["optimizer/mix.weight/master"], saved["model/mix.weight"])
    assert torch.equal(restored["model/mix.weight"], saved["model/mix.weight"].bfloat16())
    assert_same(restored, saved, [name for name in saved if "exp_avg" in name])


def test_the_names_are_those_of_a_plain_model(runs, folder):
    stored, saved = waypost.load(folder / "3-bf16"), runs["3-bf16"]["saved"]
    assert stored.keys() == {"model", "optimizer", "scheduler"}
    assert stored["model"].keys() == Model(0).state_dict().keys()
    found = {f"model/{key}": tensor for key, tensor in stored["model"].items()}
    found |= {f"optimizer/mix.weight/{slot}": tensor for slot, tensor in stored["optimizer"]["mix.weight"].items()}
    assert found.pop("optimizer/mix.weight/step") == SAVED_STEP
    assert_same(found, saved, found)


@pytest.mark.parametrize("name", ["2-bf16", "3-bf16"])
def test_the_master_weights_follow_weights_that_are_loaded_alone(runs, name):
    loaded = runs["weights_alone"][name]
    assert torch.equal(loaded["optimizer/mix.weight/master"], runs["fsdp2"]["saved"]["model/mix.weight"])
    assert loaded["counters"] == (0, 0, 0)


@pytest.mark.parametrize("case", ["inner_objects", "held_by_an_object"])
def test_the_state_need_not_list_the_engine_itself(runs, case):
    assert_resumes_exactly(runs[case])


def test_an_engine_goes_on_from_deepspeeds_own_files(runs):
    assert_same(*runs["own_files"])


def test_it_resumes_from_memory(runs):
    level, resumed = runs["in_memory"]
    assert level == "memory"
    assert_same(resumed, runs["3-bf16"]["truth"])


def test_state_by_blocks_resumes_only_at_the_same_layout(runs):
    assert_resumes_exactly(runs["blockwise"])
    assert "fits only the partitions that it was saved from" in runs["blockwise"]["refusal"]


def test_an_engine_without_an_optimizer_takes_weights(runs):
    assert runs["without_an_optimizer"] == runs["3"]["loss"]


def test_an_earlier_engine_of_the_same_model_does_no_harm(runs):
    assert_same(runs["initialised_twice"], runs["2-bf16"]["saved"])


def test_a_frozen_base_is_stored_once_and_not_copied_by_a_gather(runs):
    (first, second), is_in_place = runs["frozen_base"]
    assert first > 512 * 512 * 4 > 10 * second
    assert is_in_place


def test_the_example_of_the_manual(runs):
    first, second = runs["the_manual"]
    assert first == second and first[0] == 2


def test_step_counts_that_differ_are_joined_only_where_they_no_longer_matter(runs):
    refusal, steps = runs["uneven_steps"]
    assert "optimizer/mix.weight/step is 1" in refusal and "Nothing was changed" in refusal
    assert steps == {20_000}


REFUSALS = {
    word: word for word in ("micro-batch", "NVMe", "MoE", "PipelineModule", "Muon", "curriculum", "reload_states")
}
REFUSALS |= dict.fromkeys(["boundary", "unmanaged"], "1 micro-batch")


@pytest.mark.parametrize("case", REFUSALS)
def test_what_cannot_resume_is_refused(runs, case):
    assert runs["refusals"][case].startswith("StateError") and REFUSALS[case] in runs["refusals"][case]
