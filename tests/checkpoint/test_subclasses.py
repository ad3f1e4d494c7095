"""Any tensor subclass with `__tensor_flatten__`. Those of torchao are in tests/integrations."""

import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.training import assert_same
from tests.ranks import run_ranks


class Scaled(torch.Tensor):
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, *_):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        return Scaled(function(arguments[0].codes, *arguments[1:], **(keywords or {})), arguments[0].scale)


def scaled(value):
    """One inside another."""
    return Scaled(Scaled(torch.full((2, 3), value, dtype=torch.int8), 2), value / 4)


def tied(value):
    model = nn.Module()
    model.first = model.second = nn.Parameter(scaled(value), requires_grad=False)
    model.register_buffer("buffer", scaled(value + 1))
    return {"model": model, "loose": [scaled(value + 2)]}


def contents(state):
    tensors = (*state["model"].state_dict(keep_vars=True).values(), *state["loose"])
    return [(tensor.codes.codes.tolist(), tensor.scale) for tensor in tensors]


def test_the_live_tensors_are_filled(tmp_path):
    waypost.save(tmp_path, tied(1))
    loose = (state := tied(5))["loose"][0]
    waypost.load(tmp_path, into=state)
    assert contents(state) == contents(tied(1)) and state["loose"][0] is loose


def test_without_a_live_tensor_it_is_a_dict_or_refused(tmp_path):
    waypost.save(tmp_path / "run", {"weight": scaled(1)})
    loaded = waypost.load(tmp_path / "run")
    assert_same(loaded["weight"]["codes.codes"], torch.ones(2, 3, dtype=torch.int8))
    with pytest.raises(waypost.MismatchError, match="weight is a tensor of class Scaled in the checkpoint"):
        waypost.load(tmp_path / "run", into={"weight": None})
    waypost.save(tmp_path / "again", loaded)
    waypost.load(tmp_path / "again", into={"weight": (weight := scaled(3))})
    assert (weight.scale, weight.codes.codes.sum()) == (0.25, 6)


def test_a_subclass_that_hides_its_values_is_refused(tmp_path):
    with pytest.raises(waypost.StateError, match="Hidden, which has no __tensor_flatten__"):
        waypost.save(tmp_path, {"weight": torch.ones(2).as_subclass(type("Hidden", (torch.Tensor,), {}))})


def save_replicas(rank, root):
    waypost.save(root, tied(1) | {"own": waypost.PerRank(scaled(rank))})
    waypost.load(root, into={"own": (own := waypost.PerRank(scaled(9)))})
    return own.value.scale, own.value.codes.codes.sum().item()


def test_replicas_are_stored_once_and_own_ones_per_rank(tmp_path):
    assert run_ranks(2, save_replicas, str(tmp_path)) == [(0, 0), (0.25, 6)]
    waypost.load(tmp_path, into=(state := tied(5)))
    assert contents(state) == contents(tied(1))
