"""Which NaN and infinity make a checkpoint unhealthy, and which are intended."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver

import waypost
from tests.ranks import run_ranks

NAN, INF = float("nan"), float("inf")


def causal_mask(size):
    return torch.full((size, size), -INF).triu(1)


def make_state():
    """A state with every kind of intended value."""
    model = nn.ModuleDict({"fc": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "observer": MinMaxObserver()})
    model.register_buffer("mask", causal_mask(4))
    model.register_buffer("unknown", torch.full((3,), NAN))
    model.register_buffer("centre", torch.arange(1.0, 5))
    model.register_buffer("later", torch.zeros(4, 4))
    model.transitions = nn.Parameter(causal_mask(3) + 1)
    optimizer = torch.optim.Adam(model.parameters())
    model.norm(model.fc(torch.randn(5, 4))).square().sum().backward()
    optimizer.step()
    loose = {"best": torch.tensor(INF), "scores": np.full(3, -INF), "ema": torch.ones(4)}
    return {"model": model, "optimizer": optimizer, **loose}


TARGETS = {
    "model/fc.weight": lambda state: state["model"].fc.weight.data,
    "model/fc.bias": lambda state: state["model"].fc.bias.data,
    "model/norm.running_var": lambda state: state["model"].norm.running_var,
    "model/centre": lambda state: state["model"].centre,
    "optimizer/fc.bias/exp_avg_sq": lambda state: state["optimizer"].state[state["model"].fc.bias]["exp_avg_sq"],
    "ema": lambda state: state["ema"],
}


def diverged(url, step):
    with waypost.open(url, step=step) as opened:
        return opened._reader.manifest.non_finite


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("saved_before", [False, True])
def test_what_was_finite_counts_and_nothing_else(tmp_path, bad, saved_before):
    state = make_state()
    with waypost.Checkpointer(tmp_path, state) as checkpointer:
        if saved_before:
            assert checkpointer.save(1).wait().healthy
        for target in TARGETS.values():
            target(state)[1] = bad
        assert not checkpointer.save(2).wait().healthy
    assert diverged(tmp_path, 2) == sorted(TARGETS)


def test_repeated_one_shot_saves_learn_from_the_root(tmp_path):
    state = make_state()
    assert [waypost.save(tmp_path, state, step).healthy for step in (1, 2)] == [True, True]
    state["model"].centre[0] = INF
    assert [waypost.save(tmp_path, state, step).healthy for step in (3, 4)] == [False, False]
    assert diverged(tmp_path, 4) == ["model/centre"]
    # So does a Checkpointer that is made after the divergence.
    with waypost.Checkpointer(tmp_path, state) as checkpointer:
        assert not checkpointer.save(5).wait().healthy


def test_a_first_one_shot_save_knows_weights_and_statistics(tmp_path):
    state = make_state()
    names = ["model/fc.bias", "model/fc.weight", "model/norm.running_var", "optimizer/fc.bias/exp_avg_sq"]
    for name in names:
        TARGETS[name](state)[0] = INF
    waypost.save(tmp_path, state, 1)
    assert diverged(tmp_path, 1) == names


def test_masks_may_be_filled_in_and_grow_but_not_hold_nan(tmp_path):
    state = make_state()
    model = state["model"]
    with waypost.Checkpointer(tmp_path, state) as checkpointer:
        checkpointer.save(1).wait()
        model.later.copy_(causal_mask(4))
        model.centre = causal_mask(6) + torch.arange(6)
        model.observer(torch.randn(8))
        model.unknown.zero_()
        assert checkpointer.save(2).wait().healthy
        model.observer.reset_min_max_vals()
        assert checkpointer.save(3).wait().healthy
        model.mask[0, 0] = model.unknown[0] = NAN
        checkpointer.save(4).wait()
    assert diverged(tmp_path, 4) == ["model/mask", "model/unknown"]


def save_a_mask_on_one_rank(rank, url):
    model = nn.Linear(2, 2)
    model.register_buffer("bound", torch.tensor([1.0, 2.0 if rank else INF]))
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    with waypost.Checkpointer(url, {"model": model}) as checkpointer:
        return checkpointer.save(1).wait().healthy


def test_a_resume_at_another_world_size_inherits_what_is_intended(tmp_path):
    assert run_ranks(2, save_a_mask_on_one_rank, str(tmp_path)) == [True, True]
    model = nn.Linear(2, 2)
    model.register_buffer("bound", torch.ones(2))
    with waypost.Checkpointer(tmp_path, {"model": model}) as checkpointer:
        checkpointer.restore()
        assert model.bound[1] == INF
        assert checkpointer.save(2).wait().healthy
        model.bound[0] = NAN
        assert not checkpointer.save(3).wait().healthy
    with waypost.Checkpointer(tmp_path, {"model": model}) as checkpointer:
        checkpointer.restore(step=3)
        assert not checkpointer.save(4).wait().healthy


def test_a_step_that_the_scaler_skips_is_healthy(tmp_path):
    state = make_state()
    scaler = state["scaler"] = torch.amp.GradScaler("cpu")
    with waypost.Checkpointer(tmp_path, state) as checkpointer:
        scaler.scale(state["model"].fc.weight.sum() * INF).backward()
        scaler.unscale_(state["optimizer"])
        state["norm"] = nn.utils.clip_grad_norm_(state["model"].parameters(), 1.0)
        scaler.step(state["optimizer"])
        scaler.update()
        assert not state["norm"].isfinite()
        assert checkpointer.save(1).wait().healthy


def test_snapshots_are_checked_with_one_warning_for_each_episode(tmp_path, caplog):
    model = nn.Linear(2, 2)
    with waypost.Checkpointer(tmp_path, {"model": model}) as checkpointer:
        for step, value in enumerate([0, NAN, NAN, 0, INF, INF, 0]):
            model.bias.data.fill_(value)
            checkpointer.snapshot(step, block=True).wait()
    assert [text for text in caplog.messages if "NaN" in text] == [
        f"step {step} has NaN or Inf in model/bias" for step in (1, 4)
    ]
