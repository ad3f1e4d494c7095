"""All that a run holds besides its optimizer comes back."""

import random
from argparse import Namespace
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR, AveragedModel

import waypost
from tests.checkpoint.training import Net, adamw_state, assert_resumes, assert_same, seed_all, train

SCHEDULERS = {
    "step": lambda o: lr.StepLR(o, 2),
    "multi-step": lambda o: lr.MultiStepLR(o, [2, 4, 4]),
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 1 / (step + 1)),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "one-cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=0),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, total_iters=4), lr.CosineAnnealingLR(o, 5)], [4]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o, total_iters=4), lr.ExponentialLR(o, 0.9)]),
    "swa": lambda o: SWALR(o, 0.05, anneal_epochs=5),
    "then-swa": lambda o: lr.SequentialLR(o, [lr.ConstantLR(o), SWALR(o, 0.05, anneal_epochs=5)], [4]),
}


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_resume(tmp_path, name, rate):
    def build():
        model = Net()
        first, *others = model.parameters()
        optimizer = torch.optim.AdamW([{"params": [first], "lr": rate(0.02)}, {"params": others}], lr=rate(0.01))
        return {"scheduler": SCHEDULERS[name](optimizer), "model": model, "optimizer": optimizer}

    assert_resumes(tmp_path, build)


def test_a_gradient_scaler_and_an_averaged_model_resume(tmp_path):
    def build():
        state = adamw_state()
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)
        return state | {"scaler": scaler, "average": AveragedModel(state["model"])}

    def train_scaled(state, steps):
        for _ in range(steps):
            state["optimizer"].zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = state["model"](torch.randn(6, 4)).float().square().mean()
            state["scaler"].scale(loss).backward()
            state["scaler"].step(state["optimizer"])
            state["scaler"].update()
            state["average"].update_parameters(state["model"])

    resumed = assert_resumes(tmp_path, build, train_scaled, before=5, after=5, used=1)
    assert resumed["scaler"].get_scale() != 2.0**19
    assert resumed["model"].last.weight is resumed["model"].first.weight


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, inputs):
        self.seen.append(inputs.mean(0))
        return super().forward(inputs + sum(self.seen))

    def get_extra_state(self):
        return {"seen": self.seen, "count": len(self.seen)}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class OldStyle(Net):
    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state):
        super().load_state_dict(state)


def with_hooks():
    def on_save(module, state, prefix, metadata):
        state["stored"] = state.pop("last.bias").detach().flip(0)

    def on_load(module, state, *_):
        state["last.bias"] = state.pop("stored").flip(0)

    model = Net()
    model.register_state_dict_post_hook(on_save)
    model.register_load_state_dict_pre_hook(on_load)
    return model


def with_derived_value():
    def derive(module, _=None):
        module.shift = module.frozen.weight.sum().item()

    model = Net()
    derive(model)
    model.register_load_state_dict_post_hook(derive)
    model.register_forward_hook(lambda module, _, output: output + module.shift)
    return model


def with_observer():
    """Its buffers are empty until the first forward pass."""
    from torch.ao.quantization import PerChannelMinMaxObserver

    return nn.Sequential(Net(), PerChannelMinMaxObserver(ch_axis=1))


def with_spectral_norm():
    return nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4))
    )


@pytest.mark.parametrize(
    "make", [Remembering, OldStyle, with_hooks, with_derived_value, with_observer, with_spectral_norm]
)
def test_modules_with_state_of_their_own_resume(tmp_path, make):
    def build():
        model = make()
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    assert_resumes(tmp_path, build)


def test_an_object_that_grew_comes_back_whole(tmp_path):
    class Buffer:
        def __init__(self):
            self.parts = {"by_step": {}, "rows": [], "total": torch.zeros(0), "array": torch.zeros(1)}

        def state_dict(self):
            return self.parts

        def load_state_dict(self, state):
            self.parts = state

    def grow(state, steps):
        parts = state["buffer"].parts
        for _ in range(steps):
            parts["rows"].append((len(parts["rows"]), torch.randn(2)))
            parts["by_step"][len(parts["rows"])] = {"loss": random.random(), "sample": np.random.rand(2)}
            parts["total"], parts["array"] = torch.cat([parts["total"], torch.randn(1)]), np.random.rand(3)

    assert_resumes(tmp_path / "empty", lambda: {"buffer": Buffer()}, grow)
    assert_resumes(tmp_path / "longer", lambda: {"buffer": Buffer()}, grow, used=5)


def test_generator_objects_continue_their_streams(tmp_path):
    def build(seed):
        bits = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
        numpy = [np.random.RandomState(seed), *(np.random.Generator(kind(seed)) for kind in bits)]
        return {"python": random.Random(seed), "torch": torch.Generator().manual_seed(seed), "numpy": numpy}

    def draw(state):
        numpy = [generator.standard_normal() for generator in state["numpy"]]
        return state["python"].gauss(0, 1), torch.randn(1, generator=state["torch"]).item(), numpy

    saved, fresh = build(0), build(1)
    draw(saved)  # leaves a second normal value cached
    waypost.save(tmp_path, saved)
    waypost.load(tmp_path, into=dict(fresh))
    assert [draw(fresh), draw(fresh)] == [draw(saved), draw(saved)]
    with pytest.raises(waypost.MismatchError, match=r"another kind of generator.*Nothing was changed"):
        waypost.load(tmp_path, into=fresh | {"python": fresh["torch"], "torch": fresh["python"]})


def test_generators_are_left_alone_by_a_partial_load_or_on_request(tmp_path):
    waypost.save(tmp_path, {"a": 1, "b": 2})
    seed_all(5)
    before = torch.get_rng_state()
    waypost.load(tmp_path, into={"a": 0})
    waypost.load(tmp_path, into={"a": 0, "b": 0}, generators=False)
    assert torch.equal(torch.get_rng_state(), before)


def test_plain_values_are_assigned_back_into_the_live_containers(tmp_path):
    def build(n):
        nested = {"losses": [0.5] * n, "pair": (n, [n]), "seen": set(range(n)), "window": deque(range(n), 4)}
        return {
            "epoch": n,
            "log": nested,
            "args": Namespace(n=n),
            "array": np.full(2, n),
            "mixed": [n, torch.ones(1) * n],
        }

    def parts(state):
        log = state["log"]
        return [log, log["losses"], log["pair"][1], log["seen"], log["window"], *map(state.get, list(state)[2:])]

    waypost.save(tmp_path, build(3))
    fresh = build(1)
    before = parts(fresh)
    waypost.load(tmp_path, into=fresh)
    assert_same(fresh, build(3))
    assert all(now is then for now, then in zip(parts(fresh), before, strict=True))


@pytest.mark.parametrize("make", [list, set, np.array, lambda items: {"k": [torch.tensor(items)]}])
def test_one_container_under_two_names_stays_one_if_it_can(tmp_path, make):
    waypost.save(tmp_path, dict.fromkeys("ab", make([1, 2])))
    shared = make([0, 0])
    fresh = dict.fromkeys("ab", shared)
    waypost.load(tmp_path, into=fresh)
    assert fresh["a"] is fresh["b"] is shared
    assert_same(shared, make([1, 2]))


def test_one_container_given_two_contents_becomes_two(tmp_path):
    waypost.save(tmp_path, {"a": [1], "b": [1.0]})
    fresh = {key: shared for shared in [[]] for key in "ab"}
    waypost.load(tmp_path, into=fresh)
    assert_same(fresh, {"a": [1], "b": [1.0]})


def test_the_state_is_read_again_at_each_save(tmp_path):
    state = adamw_state() | {"epoch": 0}
    with waypost.Checkpointer(tmp_path, state) as checkpointer:
        checkpointer.save(0)
        train(state, 1)
        state["epoch"], state["best"] = 1, torch.ones(2)
        checkpointer.save(1)
    first, second = waypost.load(tmp_path, step=0), waypost.load(tmp_path)
    assert (first["epoch"], "best" in first, second["epoch"], second["best"].tolist()) == (0, False, 1, [1, 1])
    slots = state["optimizer"].state[state["model"].last.bias]
    assert_same(second["optimizer"]["last.bias"], slots)
