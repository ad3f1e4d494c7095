"""On three ranks the order of a sum shows in its last bit, which two cannot tell."""

import torch
from torch import nn

import waypost
from tests.ranks import run_ranks


def train(rank, url, steps):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(33, 65), nn.Tanh(), nn.Linear(65, 17))
    model = nn.parallel.DistributedDataParallel(layers, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    with waypost.Checkpointer(url, {"model": model, "optimizer": optimizer}) as checkpointer:
        start = checkpointer.restore().step
        for _ in range(start, steps):
            optimizer.zero_grad()
            model(torch.randn(8, 33)).square().sum().backward()
            optimizer.step()
        checkpointer.save(steps)
    return start, nn.utils.parameters_to_vector(model.parameters()).detach()


def test_ddp_with_fixed_buckets_resumes_bit_identically_on_three_ranks(tmp_path):
    (_, control), *_ = run_ranks(3, train, tmp_path / "control", 6)
    run_ranks(3, train, tmp_path / "run", 3)
    for start, weights in run_ranks(3, train, tmp_path / "run", 6):
        assert start == 3
        assert torch.equal(weights, control)
