"""A small training run, and an exact comparison that uses none of waypost."""

import copy
import random
from collections import deque

import numpy as np
import torch
from torch import nn

import waypost


def assert_same(found, expected, where="value"):
    """Equal in type, order and every bit."""
    assert type(found) is type(expected), f"{where}: {found!r} is not like {expected!r}"
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.layout) == (expected.dtype, expected.shape, expected.layout), where
        if expected.is_sparse:
            assert found.is_coalesced() == expected.is_coalesced(), where
            assert_same((found._indices(), found._values()), (expected._indices(), expected._values()), where)
        else:
            assert bytes_of(found) == bytes_of(expected), f"{where} differs"
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), (
            where
        )
    elif isinstance(expected, dict):
        assert_same(list(found), list(expected), f"the keys of {where}")
        assert getattr(found, "default_factory", None) is getattr(expected, "default_factory", None), where
        for (key, item), other in zip(expected.items(), found.values(), strict=True):
            assert_same(other, item, f"{where}/{key}")
    elif isinstance(expected, list | tuple | deque):
        assert (len(found), getattr(found, "maxlen", 0)) == (len(expected), getattr(expected, "maxlen", 0)), where
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}/{position}")
    elif isinstance(expected, set | frozenset):
        assert found == expected, where
    else:
        assert repr(found) == repr(expected), f"{where}: {found!r} is not {expected!r}"


def bytes_of(tensor):
    if tensor.dtype is torch.float4_e2m1fn_x2:
        tensor = tensor.view(torch.uint8)
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def copy_of(state):
    """What torch itself would save."""
    found = {key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in state.items()}
    for key, value in state.items():
        if isinstance(value, torch.optim.Optimizer) and "state" in found[key]:
            found[key]["state"] = dict(sorted(found[key]["state"].items(), key=lambda pair: str(pair[0])))
    return copy.deepcopy(found)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    return random.gauss(0, 1), float(np.random.randn()), torch.randn(1).item()


class Net(nn.Module):
    """Has a tie, buffers, dropout, a frozen parameter and one that never gets a gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.frozen = nn.Linear(4, 4, bias=False).requires_grad_(False)
        self.unused, self.last = nn.Linear(2, 3, bias=False), nn.Linear(4, 4)
        self.last.weight = self.first.weight

    def forward(self, inputs):
        return self.last(self.frozen(nn.functional.dropout(self.norm(self.first(inputs)), 0.2).tanh()))


def train(state, steps):
    """Leaves the last step's gradients on the parameters."""
    model, optimizer = state["model"], state["optimizer"]
    for _ in range(steps):
        inputs = torch.randn(6, 4) + sum(draws()) / 10

        def closure(inputs=inputs):
            optimizer.zero_grad()
            loss = (model(inputs) - inputs).square().mean()
            loss.backward()
            return loss

        loss = optimizer.step(closure)
        if isinstance(scheduler := state.get("scheduler"), torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(loss.item())
        elif scheduler is not None:
            scheduler.step()


def adamw_state():
    model = Net()
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def assert_resumes(root, build, train=train, before=3, after=3, used=0):
    """A run that saves, and one resumed from that after `used` steps of its own, both equal one that never saved."""
    seed_all(0)
    control = build()
    train(control, before)
    at_save = copy_of(control)
    train(control, after)
    expected = copy_of(control), draws()

    seed_all(0)
    saving = build()
    train(saving, before)
    with waypost.Checkpointer(root, saving) as checkpointer:
        checkpointer.save(before)
        train(saving, after)
    assert_same((copy_of(saving), draws()), expected)

    seed_all(1)
    resumed = build()
    train(resumed, used)
    with waypost.Checkpointer(root, resumed) as checkpointer:
        report = checkpointer.restore()
    assert (report.step, report.missing, report.unexpected, report.skipped) == (before, [], [], [])
    assert_same(copy_of(resumed), at_save)
    train(resumed, after)
    assert_same((copy_of(resumed), draws()), expected)
    return resumed
