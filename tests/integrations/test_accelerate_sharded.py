"""DeepSpeed and FSDP1 under Accelerate, and their stock folders under it and the Trainer, against the stock run."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed.fsdp
from accelerate import DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState

from tests.integrations import stock_runs
from tests.integrations.sharded_engines import set_up_deepspeed, zero_config
from tests.integrations.stock_runs import DATA, assert_close, copied
from tests.integrations.test_accelerate_states import train
from tests.integrations.test_trainer_folders import EVEN, on_one_rank, with_lora
from tests.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
ITS_OWN = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}},
}


def zero(stage, dtype="fp32", **config):
    settings = zero_config(stage, dtype, {"stage3_param_persistence_threshold": 0}, **AUTO, **config)
    return {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=settings | {"gradient_accumulation_steps": 2})}


def fsdp1(**options):
    # Accelerate turns FSDP on only for GPUs, and FSDP1 takes "cpu:0" for another device than the parameters' own.
    state = PartialState(cpu=True)
    state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")
    return {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=1, sync_module_states=False, **options)}


def resume_and_go_on(folder, kind, plugin):
    _, straight = train(folder / "stock", kind, stock=True, plugin=plugin)
    project = copied(folder / "stock", folder / "run", 2)
    # From the stock folder, and then from waypost's own save.
    assert train(project, kind, crash=5, plugin=plugin)[0].step == 2
    report, end = train(project, kind, plugin=plugin)
    assert (report.step, end) == (4, straight), folder.name


def with_deepspeed(rank, folder):
    set_up_deepspeed()
    # Otherwise Accelerate, finding no GPU, would take each rank for a job of its own.
    assert PartialState(cpu=True).num_processes == 2
    resume_and_go_on(folder / "1", "from the config", partial(zero, 1, **ITS_OWN))
    resume_and_go_on(folder / "2", "seedable", partial(zero, 2, "fp16"))
    resume_and_go_on(folder / "3", "seedable", partial(zero, 3))


def with_fsdp1(rank, folder):
    # To gather a state dict it moves the weights to the CPU and frees the old ones, which here are the same.
    torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    for kind, keeps_parameters in (("FULL_STATE_DICT", False), ("SHARDED_STATE_DICT", True)):
        plugin = partial(fsdp1, state_dict_type=kind, use_orig_params=keeps_parameters)
        resume_and_go_on(folder / kind, "seedable", plugin)


@pytest.mark.parametrize("job", [with_deepspeed, with_fsdp1])
def test_accelerate_goes_on_from_a_stock_folder_and_then_from_the_root(tmp_path, job):
    run_ranks(2, job, tmp_path, timeout=300)


def trainer_with_deepspeed(rank, folder):
    set_up_deepspeed()
    short = {"num_train_epochs": 1, "save_steps": 2, "data": DATA * 2}
    cases = {
        "lora": short | {"deepspeed": zero_config(3, **AUTO), "model": with_lora},
        "own": short
        | {
            "deepspeed": zero_config(1, "bf16", **AUTO, **ITS_OWN),
            "learning_rate": 0.01,
            "warmup_steps": 4,
            "bf16": True,
        },
        "": EVEN | {"deepspeed": zero_config(2, **AUTO, gradient_clipping="auto"), "save_steps": 5},
    }
    for case, options in cases.items():
        step = options["save_steps"]
        straight = stock_runs.train(folder / case / "stock", stock=True, **options)
        run = stock_runs.train(copied(folder / case / "stock", folder / case / "run", step), **options)
        assert (run.began, run.end) == (step, straight.end), case
    return straight.weights


def test_the_trainer_goes_on_from_deepspeeds_folder_with_it_and_without(tmp_path):
    weights, _ = run_ranks(2, trainer_with_deepspeed, tmp_path, timeout=300)
    [run] = run_ranks(0, on_one_rank, tmp_path)
    # The last is the tied head.
    assert_close(run.weights[:-1], weights)
