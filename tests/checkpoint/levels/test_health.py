"""A save warns of weights that are not finite, and retention keeps the last checkpoint without any."""

import threading

import pytest
import torch

import waypost
from tests.checkpoint.faults import listed
from tests.ranks import run_ranks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
@pytest.mark.parametrize("bad", ["nan", "-inf"])
def test_the_weight_is_named_off_the_training_thread(run_root, caplog, dtype, bad):
    model = torch.nn.Linear(64, 64)
    model.bias.data.fill_(torch.finfo(dtype).max)
    model.weight.data[5, 7] = float(bad)
    with waypost.Checkpointer(run_root.url, {"model": model.to(dtype)}) as checkpointer:
        assert not checkpointer.save(1).wait().healthy
        (warning,) = caplog.records
        assert warning.getMessage() == "step 1 has NaN or Inf in model/weight"
        assert warning.thread != threading.get_ident()
        assert "saved with NaN or Inf" in checkpointer.restore(step=1).notes[0]


def diverge_on_one_rank(rank, url):
    weight = torch.nn.Parameter(torch.zeros(4))
    model = torch.nn.ParameterDict({f"of{rank}": weight})
    with waypost.Checkpointer(url, {"model": model}, keep=2) as checkpointer:
        reports = []
        for step in range(1, 7):
            weight.data.fill_(float("nan") if rank and step > 2 else step)
            reports.append(checkpointer.save(step).wait().healthy)
    return reports


def test_retention_counts_only_healthy_checkpoints(run_root):
    assert run_ranks(2, diverge_on_one_rank, run_root.url) == [[True] * 2 + [False] * 4] * 2
    assert [(found.step, found.healthy) for found in listed(run_root)] == [(1, True), (2, True), (5, False), (6, False)]


def test_infinity_outside_the_weights_is_no_finding(run_root):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.full((4,), float("-inf")))
    with waypost.Checkpointer(run_root.url, {"model": model, "best": float("inf")}) as checkpointer:
        assert checkpointer.save(1).wait().healthy
