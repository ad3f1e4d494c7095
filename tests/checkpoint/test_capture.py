"""A checkpoint holds the values at the time of the call, whatever the program writes afterwards."""

import contextlib
import copy
import ctypes
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.faults import held_stager, move_to, resume, state_at, steps_in, wait_until
from waypost.checkpoint.torch_compat.tensors import address_of


class Net(nn.Module):
    """Every tensor is too large to be copied for its smallness."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 2048, max_norm=1.0)
        self.norm = nn.BatchNorm1d(2048)
        self.out = nn.Linear(2048, 4)

    def forward(self, tokens):
        return self.out(self.norm(self.embed(tokens)))


class Training:
    def __init__(self, fused):
        self.model = Net()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.5, fused=fused)
        self.backward()
        self.optimizer.step()
        self.state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "history": [1, [2]],
            "aliased": torch.rand(4096),
            "shared": torch.rand(4096).share_memory_(),
            "offloaded": torch.rand(4096),
            "view": torch.rand(128, 128).t()[3:70],
            "array": torch.rand(4096).numpy(),
        }
        self.alias = self.state["aliased"].numpy()

    def backward(self):
        self.model(torch.arange(8)).square().sum().backward()

    def tensors(self):
        found = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            found |= {f"optimizer/{name}/{slot}": value for slot, value in self.optimizer.state[parameter].items()}
        loose = ("aliased", "shared", "offloaded", "view", "array")
        return found | {key: torch.as_tensor(self.state[key]) for key in loose}

    def write_in_place(self):
        for tensor in self.tensors().values():
            tensor.add_(1)

    def write_through_data(self):
        for parameter in self.model.parameters():
            parameter.data.mul_(3)
            parameter.data = parameter.data + 1

    def write_by_forward(self):
        self.backward()

    def write_through_numpy(self):
        self.alias += 1
        self.model.out.weight.detach().numpy()[:] = 7

    def write_after_offloading(self):
        for tensor in (self.state["offloaded"], self.model.out.weight.detach()):
            tensor.untyped_storage().resize_(0)
            tensor.untyped_storage().resize_(tensor.nbytes)
            tensor.fill_(5)

    def write_after_reshaping(self):
        self.state["offloaded"].resize_(8192).fill_(5)
        self.state["view"].t_().zero_()
        self.model.half().share_memory()


def assert_holds(url, expected):
    with waypost.open(url) as checkpoint:
        assert sorted(checkpoint.names()) == sorted(expected)
        assert [name for name in expected if not torch.equal(checkpoint.read(name), expected[name])] == []
        assert checkpoint.load("history") == [1, [2]]


def values_of(training):
    return {name: tensor.clone() for name, tensor in training.tensors().items()}


@pytest.mark.parametrize("route", [name for name in vars(Training) if name.startswith("write_")])
@pytest.mark.parametrize("held", ["stager", "writer", "writer, eager"])
def test_a_later_write_does_not_reach_the_checkpoint(run_root, held, route):
    training = Training(fused=False)
    expected = values_of(training)
    hold = held_stager() if held == "stager" else run_root.stalled("write", "data-")
    with waypost.Checkpointer(run_root.url, training.state, eager="eager" in held) as checkpointer, hold as gate:
        checkpointer.save(1)
        gate.await_arrival()
        getattr(training, route)(), training.state["history"][1].append(3)
        after = values_of(training)
    assert any(not torch.equal(after[name], expected[name]) for name in expected)
    assert_holds(run_root.url, expected)
    for name, tensor in training.tensors().items():
        assert torch.equal(tensor.add_(0), after[name])


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_waits_for_the_stager_and_not_for_the_writer(run_root, fused):
    training = Training(fused)
    expected, control = values_of(training), copy.deepcopy(training)
    for mine, theirs in zip(training.model.parameters(), control.model.parameters(), strict=True):
        theirs.grad = mine.grad.clone()
    control.optimizer.step()
    with waypost.Checkpointer(run_root.url, training.state) as checkpointer, run_root.stalled("write", "data-"):
        with held_stager() as gate:
            handle = checkpointer.save(1)
            gate.await_arrival()
            stepper = threading.Thread(target=training.optimizer.step)
            stepper.start()
            stepper.join(0.2)
            assert stepper.is_alive()
        stepper.join()
        assert not handle.done()
    assert_holds(run_root.url, expected)
    assert all(map(torch.equal, training.model.parameters(), control.model.parameters()))


def test_a_parameter_that_torch_grows_during_a_save_is_whole_after_the_fence(run_root):
    model = nn.ParameterDict({"grown": nn.Parameter(torch.ones(4096), requires_grad=False)})
    with waypost.Checkpointer(run_root.url, {"model": model}) as checkpointer, held_stager():
        checkpointer.save(1)
        with contextlib.suppress(RuntimeError):
            torch.ops.aten.resize_(model.grown, [8192]).zero_()
    assert model.grown.fill_(2).sum() == 2 * 8192
    assert waypost.load(run_root.url)["model"]["grown"].tolist() == [1] * 4096


class Average:
    def __init__(self):
        self.shadow = torch.ones(4096)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@pytest.mark.parametrize("route", ["dlpack", "pointer", "out"])
def test_buffers_and_loose_tensors_are_safe_from_writes_that_torch_does_not_guard(run_root, route):
    state = {"model": nn.Module(), "average": Average(), "loose": torch.ones(4096)}
    state["model"].register_buffer("bank", torch.ones(4096))
    tensors = [state["model"].bank, state["average"].shadow, state["loose"]]
    aliases, addresses = [np.from_dlpack(tensor) for tensor in tensors], [tensor.data_ptr() for tensor in tensors]
    with waypost.Checkpointer(run_root.url, state) as checkpointer, held_stager():
        checkpointer.save(1)
        for tensor, alias, address in zip(tensors, aliases, addresses, strict=True):
            if route == "dlpack":
                alias[:] = 0
            elif route == "pointer":
                ctypes.memset(address, 0, tensor.nbytes)
            else:
                torch.cat([torch.zeros(4096), torch.zeros(8)], out=tensor.resize_(0))
            assert not tensor.mul_(2).any()
    saved = waypost.load(run_root.url)
    assert torch.cat([saved["model"]["bank"], saved["average"]["shadow"], saved["loose"]]).tolist() == [1] * 3 * 4096


def test_saves_with_no_write_between_them_copy_nothing_on_the_training_thread(run_root):
    model = nn.Linear(256, 256)
    address = model.weight.data_ptr()
    with waypost.Checkpointer(run_root.url, {"model": model}) as checkpointer:
        checkpointer.save(1).wait()
        with held_stager():
            checkpointer.save(2)
            checkpointer.save(3)
            assert address_of(model.weight) == address
    assert model.weight.data_ptr() == address


def test_writes_that_race_the_copy_tear_nothing(run_root):
    model = nn.ParameterList(torch.zeros(1 << 17) for _ in range(4)).requires_grad_(False)
    with waypost.Checkpointer(run_root.url, {"model": model}) as checkpointer:
        for step in range(20):
            checkpointer.save(step)
            time.sleep(step % 5 / 1000)
            torch._foreach_add_(list(model), 1)
    for step in range(20):
        assert torch.cat([*waypost.load(run_root.url, step=step)["model"].values()]).unique().tolist() == [step]


def test_much_that_cannot_be_guarded_is_staged_within_the_call(run_root):
    state = {"loose": torch.ones(17 << 20)}
    alias = np.from_dlpack(state["loose"])
    with waypost.Checkpointer(run_root.url, state) as checkpointer, run_root.stalled("write", "data-"):
        checkpointer.save(1)
        alias[-1] = 0
    assert waypost.load(run_root.url)["loose"].min() == 1


def test_training_on_during_the_write_changes_neither_name_nor_contents(run_root):
    state, reports = state_at(10), []
    with (
        waypost.Checkpointer(run_root.url, state, on_commit=reports.append) as checkpointer,
        run_root.stalled("write", "data-") as gate,
    ):
        checkpointer.save(state["step"])
        gate.await_arrival()
        for step in range(11, 16):
            move_to(state, step)
    assert [report.step for report in reports] == [10]
    assert "step-00000010" in reports[0].url
    assert resume(0, run_root.url).step == 10


def test_a_save_waits_when_writes_are_behind_and_none_is_dropped(run_root, caplog):
    state, handles = state_at(0), []

    def save_four():
        for step in range(1, 5):
            move_to(state, step)
            handles.append(checkpointer.save(step))

    with waypost.Checkpointer(run_root.url, state, slots=2) as checkpointer:
        trainer = threading.Thread(target=save_four)
        with run_root.stalled("write", "data-"):
            trainer.start()
            wait_until(lambda: state["step"] == 3)
            trainer.join(0.3)
            assert len(handles) == 2
        trainer.join()
    waits = [handle.wait().wait_seconds for handle in handles]
    assert waits[:2] == [0, 0]
    assert 0 < waits[2] <= handles[2].wait().stall_seconds
    assert caplog.text.count("writes are behind") == 1
    assert [resume(0, run_root.url, step=step).step for step in steps_in(run_root)] == [1, 2, 3, 4]
