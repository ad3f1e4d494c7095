"""A state that does not fit the checkpoint: what is refused, what is reported, and what is left alone."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr

import waypost
from tests.checkpoint.training import adamw_state, assert_same, copy_of


def layers(*names, width=2, dtype=torch.float32):
    model = nn.ModuleDict({name: nn.Linear(2, width, bias=False, dtype=dtype) for name in names})
    optimizer = torch.optim.Adam(model.parameters())
    sum(layer(torch.randn(2, dtype=dtype)).sum() for layer in model.values()).backward()
    optimizer.step()
    return {"epoch": torch.rand(()).item(), "model": model, "optimizer": optimizer}


def layer_of(state, name):
    weight = state["model"][name].weight
    return copy_of({"weight": weight, "slots": state["optimizer"].state[weight]})


def assert_refused(root, state, message, **options):
    before, generator = copy_of(state), torch.get_rng_state()
    with pytest.raises(waypost.MismatchError, match=f"{message}.*Nothing was changed"):
        waypost.load(root, into=state, **options)
    assert_same((copy_of(state), torch.get_rng_state()), (before, generator))


def test_strict_names_both_sides_and_changes_nothing(tmp_path):
    waypost.save(tmp_path, layers("kept", "removed"))
    assert_refused(
        tmp_path, layers("added", "kept"), "missing.*model/added.weight.*not in the state.*model/removed.weight"
    )


def test_lenient_restores_the_rest_and_returns_both_lists(tmp_path):
    saved, fresh = layers("kept", "removed"), layers("added", "kept")
    added = layer_of(fresh, "added")
    waypost.save(tmp_path, saved)
    report = waypost.load(tmp_path, into=fresh, strict=False)
    assert report.missing == ["model/added.weight", "optimizer/added.weight"]
    slots = [f"optimizer/removed.weight/{slot}" for slot in ("step", "exp_avg", "exp_avg_sq")]
    assert report.unexpected == ["model/removed.weight", *slots]
    assert_same([layer_of(fresh, "kept"), layer_of(fresh, "added")], [layer_of(saved, "kept"), added])


def test_another_shape_is_refused_even_when_lenient_unless_skipped(tmp_path):
    saved, fresh = layers("head"), layers("head", width=3)
    head = layer_of(fresh, "head")
    waypost.save(tmp_path, saved)
    assert_refused(tmp_path, fresh, r"model/head.weight has shape \[2, 2\].*\[3, 2\]", strict=False)
    report = waypost.load(tmp_path, into=fresh, skip=["model/head.*", "typo"])
    assert [name for name, _ in report.skipped] == ["model/head.weight", "optimizer/head.weight"]
    assert report.notes == ["typo: in skip= but matched no name on this rank"]
    assert_same((layer_of(fresh, "head"), fresh["epoch"]), (head, saved["epoch"]))


def test_another_dtype_needs_cast_and_slots_follow(tmp_path):
    saved, fresh = layers("a"), layers("a", dtype=torch.bfloat16)
    waypost.save(tmp_path, saved)
    assert_refused(tmp_path, fresh, "float32 in the checkpoint and bfloat16 here")
    report = waypost.load(tmp_path, into=fresh, cast=True)
    found, expected = layer_of(fresh, "a"), layer_of(saved, "a")
    assert_same(found["weight"].data, expected["weight"].bfloat16())
    assert_same(found["slots"], {k: v if k == "step" else v.bfloat16() for k, v in expected["slots"].items()})
    assert "model/a.weight: cast from float32 to bfloat16" in report.notes


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (torch.ones(2), torch.zeros(2, dtype=torch.int32), "float32 in the checkpoint and int32"),
        (torch.ones(2).bfloat16(), np.zeros(2), "bfloat16 in the checkpoint and a NumPy array"),
        (3, nn.Parameter(torch.zeros(2)), "int in the checkpoint but a Parameter"),
        (torch.ones(2).to_sparse(), nn.Parameter(torch.zeros(2)), "sparse tensor in the checkpoint"),
        (nn.BatchNorm1d(2, affine=False), nn.BatchNorm1d(3, affine=False), "running_mean has shape"),
        (torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False), "was enabled"),
    ],
)
def test_another_kind_of_value_is_refused(tmp_path, saved, live, message):
    waypost.save(tmp_path, {"x": saved})
    assert_refused(tmp_path, {"x": live}, message, strict=False, cast=True)


@pytest.mark.parametrize("box", [list, lambda modules: dict(enumerate(modules))])
def test_a_module_that_a_container_lacks_is_unexpected(tmp_path, box):
    modules = [nn.Linear(1, 1, bias=False) for _ in range(3)]
    waypost.save(tmp_path, {"models": box(modules[:2])})
    fresh = {"models": box(modules[2:])}
    assert waypost.load(tmp_path, into=fresh, strict=False).unexpected == ["models/1/weight"]
    assert fresh["models"] == box(modules[2:]) and modules[2].weight == modules[0].weight


def test_skip_reaches_into_plain_dicts(tmp_path):
    waypost.save(tmp_path, {"config": {"lr": 1, "data": {"paths": {"a"}, "seed": 1}}, "args": Namespace(a=1, b=1)})
    fresh = {"config": {"lr": 2, "data": {"paths": {"b"}, "seed": 2}, "new": 2}, "args": Namespace(a=2, b=2)}
    skip = ["config/data/paths", "config/new", "args/b"]
    report = waypost.load(tmp_path, into=fresh, skip=skip)
    assert fresh == {"config": {"lr": 1, "data": {"paths": {"b"}, "seed": 1}, "new": 2}, "args": Namespace(a=1, b=2)}
    assert ([name for name, _ in report.skipped], report.notes) == (skip, [])


def scheduled(make, rate=0.1):
    return {"scheduler": make(torch.optim.SGD([torch.zeros(1)], lr=rate))}


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
@pytest.mark.parametrize("wrap", [lambda scheduler: scheduler, lambda scheduler: lr.ChainedScheduler([scheduler])])
def test_another_scheduler_is_refused(tmp_path, rate, wrap):
    waypost.save(tmp_path, scheduled(lambda o: wrap(lr.StepLR(o, 2)), rate))
    assert_refused(tmp_path, scheduled(lambda o: wrap(lr.CosineAnnealingLR(o, 2)), rate), "another kind of scheduler")


def test_a_setting_that_the_scheduler_lacks_is_noted(tmp_path):
    newer = scheduled(lambda o: lr.StepLR(o, 2))
    newer["scheduler"].warmup = 3
    waypost.save(tmp_path, newer)
    report = waypost.load(tmp_path, into=scheduled(lambda o: lr.StepLR(o, 2)))
    assert report.notes == ["scheduler/warmup: in the checkpoint, but not a setting of this scheduler"]


VIEWS = {
    "same": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.T,
    "row": lambda tensor: tensor[1],
    "conjugate": lambda tensor: tensor.conj(),
    "imaginary": lambda tensor: tensor.conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_tensors_that_share_memory_here_must_agree_in_the_checkpoint(tmp_path, view):
    first, second, live = torch.randn(3, 2, 2, dtype=torch.complex64)
    state = {"a": live, "b": view(live)}
    waypost.save(tmp_path, {"a": first, "b": view(second)})
    before = live.clone()
    with pytest.raises(waypost.MismatchError, match="one tensor here but differ"):
        waypost.load(tmp_path, into=state)
    assert_same(live, before)
    waypost.save(tmp_path, {"a": first, "b": view(first.clone())})
    waypost.load(tmp_path, into=state)
    assert_same(live, first)


def test_an_expanded_tensor_takes_only_values_that_repeat(tmp_path):
    state = {"x": torch.zeros(2).expand(3, 2)}
    waypost.save(tmp_path, {"x": torch.arange(2.0).expand(3, 2)})
    waypost.load(tmp_path, into=state)
    assert state["x"].tolist() == [[0, 1]] * 3
    waypost.save(tmp_path, {"x": torch.randn(3, 2)})
    assert_refused(tmp_path, state, "rows of x")


def test_weights_that_were_tied_fill_both_copies(tmp_path):
    saved, fresh = adamw_state()["model"], adamw_state()["model"]
    fresh.last.weight = nn.Parameter(torch.zeros(4, 4))
    waypost.save(tmp_path, {"model": saved})
    waypost.load(tmp_path, into={"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())


def test_a_failing_load_state_dict_is_named_and_owns_up(tmp_path):
    model = nn.Linear(1, 1)
    waypost.save(tmp_path, {"model": model})
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(waypost.MismatchError, match=r"model.load_state_dict failed: ZeroDiv.*partly overwritten"):
        waypost.load(tmp_path, into={"model": model})


def test_a_run_can_be_extended_with_new_settings(tmp_path):
    def build(total, rate):
        state = layers("a")
        state["optimizer"].param_groups[0]["lr"] = rate
        return state | {"scheduler": lr.CosineAnnealingLR(state["optimizer"], total)}

    saved, fresh = build(10, 0.1), build(20, 0.5)
    saved["optimizer"].step()
    saved["scheduler"].step()
    waypost.save(tmp_path, saved)
    waypost.load(tmp_path, into=fresh, skip=["scheduler/T_max", "optimizer/param_groups"])
    assert (fresh["scheduler"].T_max, fresh["scheduler"].last_epoch) == (20, 1)
    assert fresh["optimizer"].param_groups[0]["lr"] == 0.5
    assert_same(layer_of(fresh, "a"), layer_of(saved, "a"))
