"""What cannot be saved is refused by the end of the first optimizer step."""

from typing import NamedTuple

import pytest
import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Shard

import waypost
from tests.ranks import run_ranks


class Pair(NamedTuple):
    first: int
    second: int


class Odd(torch.optim.SGD):
    """Gains a slot at its first step."""

    def __init__(self, parameters, slot):
        super().__init__(parameters, lr=0.1)
        self.slot = slot

    def step(self, closure=None):
        if closure is not None:
            closure()
        self.state[self.param_groups[0]["params"][0]]["odd"] = self.slot


class Counted:
    def __init__(self, state, optimizer=None):
        self.state, self.optimizer, self.calls = state, optimizer, 0

    def state_dict(self):
        self.calls += 1
        torch.rand(1)
        return self.state()

    def load_state_dict(self, state):
        pass


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer):
    model(torch.ones(2)).sum().backward()
    optimizer.step()


FAULTS = {
    "optimizer/weight/odd cannot be stored": lambda model: {"optimizer": Odd(model.parameters(), len)},
    "optimizer/weight/odd holds a Pair": lambda model: {"optimizer": Odd(model.parameters(), [Pair(1, 2)])},
    "tracker/hook cannot be stored": lambda _: {"tracker": Counted(lambda: {"hook": len})},
    "config cannot be stored": lambda _: {"config": object()},
    "would both be named": lambda _: {"keys": {1: torch.ones(1), "1": torch.ones(1)}},
    "nowhere in the state": lambda _: {"model": nn.Linear(3, 3)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_step_raises(tmp_path, fault):
    model = nn.Linear(2, 2)
    state = {"model": model, "optimizer": sgd(model)} | FAULTS[fault](model)
    with waypost.Checkpointer(tmp_path, state), pytest.raises(waypost.StateError, match=fault):
        step(model, state["optimizer"])


def test_each_optimizer_is_checked_after_its_own_first_step(tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizers = [sgd(first), Odd(second.parameters(), len)]
    # `get_state_dict` would step the optimizer that has no slots yet.
    wrapper = Counted(dict, optimizers[1])
    with waypost.Checkpointer(tmp_path, {"models": [first, second], "optimizers": optimizers, "wrapper": wrapper}):
        step(first, optimizers[0])
        with pytest.raises(waypost.StateError, match=r"optimizers/1/.*odd cannot be stored"):
            step(second, optimizers[1])
    assert wrapper.calls == 0


def test_it_happens_once_and_changes_nothing(tmp_path):
    model = nn.Linear(2, 2)
    state = {"model": model, "optimizer": sgd(model), "tracker": Counted(dict), "later": Counted(lambda: 1 / 0)}
    with waypost.Checkpointer(tmp_path, state):
        generator = torch.get_rng_state()
        for _ in range(3):
            step(model, state["optimizer"])
    assert state["tracker"].calls == 1 and torch.equal(torch.get_rng_state(), generator)


def test_a_state_that_is_not_trained_is_left_alone(tmp_path):
    student = nn.Linear(2, 2)
    with waypost.Checkpointer(tmp_path, {"teacher": nn.Linear(2, 2), "tracker": (tracker := Counted(object))}):
        step(student, sgd(student))
    assert tracker.calls == 0


def summed():
    distributed.all_reduce(total := torch.ones(()))
    return {"total": total}


class Summing(nn.Linear):
    def get_extra_state(self):
        return summed()

    def set_extra_state(self, state):
        pass


class Gathering(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | summed()


def step_on_rank_zero(rank, root):
    torch.manual_seed(0)
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    model, sharded = nn.Linear(2, 2), DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    needing_others = [summed, distributed.barrier, sharded.full_tensor, lambda: sharded.softmax(0)]
    state = {"model": model, "optimizer": Gathering(model.parameters(), lr=0), "module": Summing(1, 1)}
    state["all"] = [*map(Counted, needing_others)]
    with waypost.Checkpointer(root / "run", state) as checkpointer:
        if rank == 0:
            step(model, state["optimizer"])
        distributed.all_reduce(total := torch.tensor(10.0))
        checkpointer.save(1)
    state = {"model": model, "optimizer": sgd(model), "tracker": Counted(lambda: {"hook": len, "at": sharded * 2})}
    with waypost.Checkpointer(root / "bad", state), pytest.raises(waypost.StateError, match="tracker/hook"):
        step(model, state["optimizer"])
    refusals = []
    for marker in (waypost.PerRank, lambda it: it):
        state = {"model": model, "optimizer": sgd(model), "experts": marker(nn.Linear(2, 2 + rank))}
        with waypost.Checkpointer(root / "uneven", state):
            for turn in range(2):
                try:
                    if turn == rank:
                        step(model, state["optimizer"])
                except waypost.StateError as error:
                    refusals.append(str(error).partition(";")[0])
                distributed.barrier()
    return total.item(), refusals


def test_a_rank_that_steps_alone_calls_no_collective(tmp_path):
    refusal = "experts/weight is float32 [3, 2] on rank 1 but float32 [2, 2] on rank 0"
    assert run_ranks(2, step_on_rank_zero, tmp_path) == [(20, []), (20, [refusal])]
    assert waypost.load(tmp_path / "run", rank=0)["all"][0]["total"] == 2
