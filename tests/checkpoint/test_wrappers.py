"""Wrappers leave no trace: not in names, and not through the copies that FSDP2 leaves in a module."""

import itertools
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import waypost
from tests.checkpoint.layouts import assert_same, full, indexed, mesh_of
from tests.ranks import run_ranks
from waypost.checkpoint.save import stager

WRAPPERS = {
    "compile": lambda module: torch.compile(module, backend="eager"),
    "recompute": checkpoint_wrapper,
    "ddp": DistributedDataParallel,
}
ORDERS = [order for count in range(4) for order in itertools.permutations(WRAPPERS, count)]

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
        self.inner = nn.ModuleDict({"module": nn.Linear(2, 2)})


def stepped(model):
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def wrapped(order, seed):
    torch.manual_seed(seed)
    model = Net()
    for name in order:
        model.inner = WRAPPERS[name](model.inner)
    for name in order:
        model = WRAPPERS[name](model)
    return stepped(model)


def values_of(state):
    slots = state["optimizer"].state
    tensors = [found for parameter in state["model"].parameters() for found in (parameter, *slots[parameter].values())]
    return [full(tensor) for tensor in tensors]


def through_every_order(rank, root):
    waypost.save(root / "bare", wrapped((), 0))
    outcomes = {}
    for order in ORDERS:
        state, bare, url = wrapped(order, 1), wrapped((), 2), root / "-".join(["wrapped", *order])
        waypost.load(root / "bare", into=state)
        waypost.save(url, state)
        waypost.load(url, into=bare)
        outcomes[order] = waypost.open(url).names(), values_of(state), values_of(bare)
    return outcomes


def test_names_are_the_same_under_every_order_of_wrappers(tmp_path):
    (outcomes,) = run_ranks(1, through_every_order, tmp_path)
    expected = [f"model/{key}" for key in Net().state_dict()]
    slots = ("step", "exp_avg", "exp_avg_sq")
    expected += [f"optimizer/{key}/{slot}" for key, _ in Net().named_parameters() for slot in slots]
    assert "model/inner.module.weight" in expected and "model/module.0.weight" in expected
    for order, (names, *loaded) in outcomes.items():
        assert sorted(names) == sorted(expected), order
        assert_same(loaded, [values_of(wrapped((), 0))] * 2)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_scripted_module_is_interchangeable_with_its_source(tmp_path):
    saved, loaded = stepped(torch.jit.script(nn.Sequential(nn.Linear(3, 2)))), stepped(nn.Sequential(nn.Linear(3, 2)))
    waypost.save(tmp_path, saved)
    waypost.load(tmp_path, into=loaded)
    assert_same(values_of(loaded), values_of(saved))


def test_keys_that_differ_only_by_a_wrappers_name_are_refused(tmp_path):
    model = nn.Linear(2, 2)
    model._orig_mod = nn.Linear(2, 2)
    with pytest.raises(waypost.StateError, match=r"weight and _orig_mod\.weight"):
        waypost.save(tmp_path, {"model": model})


class TakesNoArguments(nn.Sequential):
    def state_dict(self):
        return super().state_dict()


class DropsItsArguments(nn.Sequential):
    def state_dict(self, *args, **kwargs):
        return super().state_dict()


def save_overriding(rank, root):
    for kind in (TakesNoArguments, DropsItsArguments):
        torch.manual_seed(0)
        model = kind(checkpoint_wrapper(fully_shard(nn.Linear(3, 4), mesh=mesh_of(dp=2))), nn.Module())
        model[1].weight = waypost.sharded(nn.Parameter(indexed(2, 3) + 6 * rank), (4, 3), offset=(2 * rank, 0))
        waypost.save(root / kind.__name__, stepped(model))


def test_a_state_dict_override_hides_neither_shards_nor_parameters(tmp_path):
    run_ranks(2, save_overriding, tmp_path)
    for kind in (TakesNoArguments, DropsItsArguments):
        torch.manual_seed(0)
        control, loaded = (kind(nn.Linear(3, 4), nn.Linear(3, 4, bias=False)) for _ in range(2))
        control[1].weight.data = indexed(4, 3)
        state = stepped(loaded)
        waypost.load(tmp_path / kind.__name__, into=state)
        torch.testing.assert_close(values_of(state), values_of(stepped(control)))


class MixedPrecision:
    def __init__(self, size, reshard, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(64, 65), nn.Linear(65, 64))
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for module in (self.model[0], self.model):
            fully_shard(module, mesh=mesh_of(dp=size), mp_policy=policy, reshard_after_forward=reshard)
        self.parameters = list(self.model.parameters())
        self.state = {"model": self.model, "optimizer": torch.optim.Adam(self.parameters)}

    def loss(self):
        return self.model(indexed(2, 64).sin()).float().square().mean()

    def evaluate(self):
        with torch.no_grad():
            return self.loss()

    def train(self):
        self.state["optimizer"].zero_grad()
        self.loss().backward()
        self.state["optimizer"].step()

    def go_on(self):
        before = [full(parameter) for parameter in self.parameters], self.evaluate()
        self.train()
        return *before, [full(parameter) for parameter in self.parameters]


def around_an_evaluation(rank, root, size):
    release, stage = threading.Event(), stager.stage
    outcomes = []
    for reshard in (None, False, True):
        control, saving, loading = (MixedPrecision(size, reshard, seed) for seed in (0, 0, 1))
        for run in (control, saving, loading):
            run.train()
            run.evaluate()
        release.clear()
        held = mock.patch.object(stager, "stage", lambda *args: (release.wait(), stage(*args)))
        with held, waypost.Checkpointer(root, saving.state) as checkpointer:
            checkpointer.save(1)
            # These free and refill FSDP2's storages while the save has copied nothing.
            saving.evaluate()
            saving.loss().backward()
            release.set()
            undisturbed = saving.go_on()
        waypost.load(root, into=loading.state)
        outcomes.append((control.go_on(), undisturbed, loading.go_on()))
    return outcomes


@pytest.mark.parametrize("size", [1, 2])
def test_saving_and_restoring_straight_after_a_mixed_precision_evaluation(tmp_path, size):
    for outcomes in run_ranks(size, around_an_evaluation, tmp_path, size):
        for control, undisturbed, resumed in outcomes:
            assert_same(undisturbed, control)
            assert_same(resumed, control)
    assert waypost.open(tmp_path).dtype("model/1.weight") == "float32"


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return 7


class Renaming(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "renamed"] = self.weight


def add_key(module, state, prefix, _):
    state[prefix + "added"] = module.weight


INTERFERENCE = {
    "none": lambda part: None,
    "post-hook": lambda part: part.register_state_dict_post_hook(add_key),
    "pre-hook": lambda part: part.register_state_dict_pre_hook(lambda *_: part.register_buffer("late", torch.ones(1))),
    "extra state": lambda part: setattr(part, "__class__", WithExtraState),
    "override": lambda part: setattr(part, "__class__", Renaming),
    "patched instance": lambda part: setattr(part, "state_dict", lambda **_: None),
    "scripted": lambda part: part.add_module("script", torch.jit.script(nn.BatchNorm1d(2))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("how", [*list(INTERFERENCE)[:-1], pytest.param("scripted", marks=needs_torchscript)])
def test_a_module_is_saved_as_its_own_state_dict_says(tmp_path, how):
    model = Net()
    model.again, model.absent = model.module, nn.Linear(2, 2, bias=False)
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    model.register_module("nothing", None)
    INTERFERENCE[how](model.inner["module"])
    waypost.save(tmp_path, {"model": model})
    torch.testing.assert_close(waypost.load(tmp_path)["model"], dict(model.state_dict()), rtol=0, atol=0)


def test_a_patch_to_all_modules_is_followed(tmp_path):
    with mock.patch.object(nn.Module, "_save_to_state_dict", lambda _, state, prefix, __: state.update({prefix: 1})):
        waypost.save(tmp_path, {"model": nn.ModuleDict({"a": nn.Linear(2, 2)})})
    assert waypost.load(tmp_path)["model"] == {"": 1, "a.": 1}
