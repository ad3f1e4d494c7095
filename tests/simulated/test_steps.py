"""`Checkpointer.steps` and `check` on simulated GPUs, with the stand-in for NCCL as the only backend."""

import torch
import torch.distributed as dist
from torch import nn

import waypost
from tests.checkpoint.guarded import Faults, loss_of
from tests.ranks import run_ranks
from tests.simulated.test_nccl import on_gpu

BAD, LAST = range(4, 9), 12


def program(rank, url):
    _, where = on_gpu(rank)
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)

    def build():
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1, device=where), device_ids=[rank])
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def fit(steps, check, state):
        for step in steps:
            (loss := loss_of(state, Faults({1, *BAD}).batch(step).to(where))).backward()
            if check(loss=loss):
                state["optimizer"].step()
            state["optimizer"].zero_grad()
            if step == LAST:
                break
        return state["model"].module.weight.tolist()

    with waypost.Checkpointer(url, build()) as ckpt:
        found = fit(ckpt.steps(99), ckpt.check, ckpt.state)
    return found, fit(sorted({*range(99)} - {1, *BAD}), lambda loss: True, build())


def test_a_skip_a_rollback_and_a_break(tmp_path):
    for found, expected in run_ranks(2, program, str(tmp_path)):
        assert found == expected
    assert waypost.open(tmp_path).step == LAST + 1
