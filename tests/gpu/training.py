"""A small model with buffers and dropout, and the means to compare its state bit by bit."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

WIDTH = 256


def build(device, seed=0, mesh=None, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, 1024), nn.BatchNorm1d(1024), nn.Dropout(0.1), nn.Linear(1024, 7)).to(device)
    if mesh is not None:
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}


def backward(state):
    state["optimizer"].zero_grad()
    inputs = torch.randn(8, WIDTH, device=state["model"][0].weight.device)
    state["model"](inputs).float().square().mean().backward()


def train(state, steps=1):
    for _ in range(steps):
        backward(state)
        state["optimizer"].step()


def values_of(state):
    """This rank's share, on the host, by the names that a checkpoint has."""
    found = {f"model/{name}": value for name, value in state["model"].state_dict().items()}
    for name, parameter in state["model"].named_parameters():
        found |= {f"optimizer/{name}/{slot}": value for slot, value in state["optimizer"].state[parameter].items()}
    return {name: getattr(value, "_local_tensor", value).to("cpu", copy=True) for name, value in found.items()}


def differing(expected, read):
    return [name for name in expected if not torch.equal(read(name), expected[name])]
