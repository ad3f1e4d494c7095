"""A small training state on the simulated device, and a way to run a scenario with it."""

import logging

import torch
from torch import nn

import waypost
from tests.ranks import run_ranks
from tests.simulated import device
from waypost.checkpoint.save.slots import slot
from waypost.checkpoint.save.tensors import freeze, guard, staging, write_plan
from waypost.checkpoint.save.unchanged import tracker

WIDTH = 300  # a square weight is five blocks of checksums and a tail


def on_a_device(rank, scenario, *arguments):
    """The limits are a thousandth or so of the real ones, so that a small state crosses them all."""
    gpu = device.install(devices=2)
    torch.cuda.set_device(1)
    freeze._MAX_CLONED_BYTES = 64 << 10
    write_plan.PIECE_BYTES = 128 << 10
    guard.BUFFER_BYTES = staging.BUFFER_BYTES = tracker.BUFFER_BYTES = 8 * guard.BLOCK_BYTES
    slot.PINNED_BYTES = staging.PINNED_BYTES = 512 << 10
    result = scenario(gpu, *arguments)
    assert gpu.contexts == {1}
    return result


def run(scenario, *arguments, ranks=0):
    results = run_ranks(ranks, on_a_device, scenario, *arguments)
    return results if ranks else results[0]


def build(seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)).cuda()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}


def train(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, WIDTH, device="cuda")).square().mean().backward()
    state["optimizer"].step()


def values_of(state):
    found = {}
    for key, value in state.items():
        if isinstance(value, nn.Module):
            found |= {f"{key}/{name}": tensor for name, tensor in value.state_dict().items()}
        elif isinstance(value, torch.Tensor):
            found[key] = value
    for name, parameter in state["model"].named_parameters() if "optimizer" in state else ():
        slots = state["optimizer"].state.get(parameter, {})
        found |= {f"optimizer/{name}/{slot}": tensor for slot, tensor in slots.items()}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in found.items()}


def wrong_in(url, expected, step=None):
    opened = waypost.open(url, step=step)
    return [name for name, tensor in expected.items() if not torch.equal(opened.read(name), tensor)]


def warnings_from_now():
    messages = []
    logging.getLogger("waypost").addFilter(lambda record: messages.append(record.getMessage()))
    return messages


def replay_a_graph(gpu, weight):
    gpu.launch(lambda: gpu.on_host(weight)[7, 7].add_(1e-6))
