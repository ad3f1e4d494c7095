"""Every optimizer, in any state, resumes bit for bit."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import waypost
from tests.checkpoint.training import Net, adamw_state, assert_resumes, assert_same, copy_of, train

STOCK = [kind for kind in vars(optim).values() if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]]
OPTIMIZERS = {kind.__name__: partial(kind, lr=0.01) for kind in STOCK if kind is not optim.SparseAdam} | {
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2]),
    "LBFGS": partial(optim.LBFGS, lr=0.1, max_iter=3, history_size=4),
    "LBFGS-wolfe": partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
    "SGD-nesterov": partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "SGD-fused": partial(optim.SGD, lr=0.01, momentum=0.9, fused=True),
    "RMSprop-centered": partial(optim.RMSprop, centered=True, momentum=0.5),
    "Adagrad-fused": partial(optim.Adagrad, fused=True),
    "AdamW-fused": partial(optim.AdamW, fused=True),
    "Adam-foreach": partial(optim.Adam, foreach=True, amsgrad=True),
    "Adam-tensors": lambda p: optim.Adam(p, lr=torch.tensor(0.01), betas=(torch.tensor(0.9), torch.tensor(0.99))),
}


def with_optimizer(make):
    model = Net()
    return {"model": model, "optimizer": make(model.parameters())}


@pytest.mark.parametrize(("before", "used"), [(3, 0), (3, 5), (0, 2)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_optimizers_resume(tmp_path, name, before, used):
    assert_resumes(tmp_path, partial(with_optimizer, OPTIMIZERS[name]), before=before, used=used)


@pytest.mark.parametrize("make", [optim.SparseAdam, optim.Adagrad, partial(optim.SGD, momentum=0.9)])
def test_sparse_gradients_resume(tmp_path, make):
    def build():
        model = nn.Embedding(9, 3, sparse=True)
        return {"model": model, "optimizer": make(model.parameters(), lr=0.1)}

    def train_sparse(state, steps):
        for _ in range(steps):
            state["optimizer"].zero_grad()
            state["model"](torch.randint(9, (4,))).square().sum().backward()
            state["optimizer"].step()

    with torch.sparse.check_sparse_tensor_invariants():
        assert_resumes(tmp_path, build, train_sparse, used=1)


@pytest.mark.parametrize("steps", [0, 2])
def test_leftover_gradients_neither_hide_state_nor_change(tmp_path, steps):
    saved, fresh = adamw_state(), adamw_state()
    train(saved, steps)
    for state in (saved, fresh):
        state["model"](torch.ones(2, 4)).sum().backward()
    expected = copy_of(saved)
    gradients = [state["model"].last.bias.grad.clone() for state in (saved, fresh)]
    waypost.save(tmp_path, saved)
    waypost.load(tmp_path, into=fresh)
    assert_same([copy_of(saved), copy_of(fresh)], [expected, expected])
    assert_same([state["model"].last.bias.grad for state in (saved, fresh)], gradients)


class Counting(optim.Adam):
    count = 0

    def step(self, closure=None):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        return super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state.pop("count")
        super().load_state_dict(state)


class Nested(optim.Adam):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Unusual(optim.Optimizer):
    """One clock that all parameters share, and state under keys that are no parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        self.state[parameters[0]].setdefault("clock", torch.zeros(())).add_(1)
        for key in ("calls", -1, ("a", 1)):
            self.state[key]["n"] = self.state[key].get("n", 0) + 1
        for p in parameters:
            p.data -= p.grad / (self.state[p].setdefault("clock", self.state[parameters[0]]["clock"]) + 9)


def hooked(parameters):
    def negate(_, packed):
        state = {key: slots | {"exp_avg": -slots["exp_avg"]} for key, slots in packed["state"].items()}
        return packed | {"state": state}

    optimizer = optim.Adam(parameters)
    optimizer.register_state_dict_post_hook(negate)
    optimizer.register_load_state_dict_pre_hook(negate)
    return optimizer


@pytest.mark.parametrize("used", [0, 2])
@pytest.mark.parametrize("make", [Counting, Nested, Unusual, hooked])
def test_customised_optimizers_resume(tmp_path, make, used):
    assert_resumes(tmp_path, partial(with_optimizer, make), used=used)


def test_state_that_an_optimizer_has_no_place_for_is_refused(tmp_path):
    waypost.save(tmp_path, with_optimizer(Counting))
    with pytest.raises(waypost.MismatchError, match="optimizer/#extra holds count"):
        waypost.load(tmp_path, into=with_optimizer(optim.Adam))
    report = waypost.load(tmp_path, into=with_optimizer(optim.Adam), skip="optimizer/#extra")
    assert [skipped[0] for skipped in report.skipped] == ["optimizer/#extra"]


def test_several_models_and_optimizers_have_the_documented_names(tmp_path):
    def build():
        actor, critic, head = (nn.ModuleDict({"fc": nn.Linear(2, 2, bias=False)}) for _ in range(3))
        joint = optim.Adam([*actor.parameters(), *critic.parameters()])
        single = optim.SGD(head.parameters(), momentum=0.9)
        return {"optimizer": joint, "actor": actor, "critic": critic, "head": head, "single": single}

    def train_all(state, steps):
        for _ in range(steps):
            state["head"].fc(state["critic"].fc(state["actor"].fc(torch.randn(2)))).sum().backward()
            for key in ("optimizer", "single"):
                state[key].step()
                state[key].zero_grad()

    assert_resumes(tmp_path, build, train_all)
    assert set(waypost.open(tmp_path).names()) == {
        *(f"{key}/fc.weight" for key in ("actor", "critic", "head")),
        *(f"optimizer/{k}/fc.weight/{slot}" for k in ("actor", "critic") for slot in ("step", "exp_avg", "exp_avg_sq")),
        "single/fc.weight/momentum_buffer",
    }


def grouped(*groups):
    model = nn.ParameterDict({name: nn.Parameter(torch.randn(3)) for name in "abc"})
    groups = [{"params": [model[name] for name in names], "lr": lr} for names, lr in groups]
    return {"model": model, "optimizer": optim.Adam(groups)}


def test_groups_and_slots_match_by_name(tmp_path):
    saved, fresh = grouped(("ab", 0.1), ("c", 0.2)), grouped(("c", 1), ("ba", 1))
    sum((p * torch.randn(3)).sum() for p in saved["model"].values()).backward()
    saved["optimizer"].step()
    waypost.save(tmp_path, saved)
    waypost.load(tmp_path, into=fresh)
    assert [group["lr"] for group in fresh["optimizer"].param_groups] == [0.2, 0.1]
    for name in "abc":
        assert_same(*(state["optimizer"].state[state["model"][name]] for state in (fresh, saved)))
    with pytest.raises(waypost.MismatchError, match="saved with different lr"):
        waypost.load(tmp_path, into=grouped(("abc", 1)))


def test_a_scheduler_is_not_restored_over_reordered_groups(tmp_path):
    saved, fresh = grouped(("ab", 0.1), ("c", 0.2)), grouped(("c", 0.2), ("ab", 0.1))
    for state in (saved, fresh):
        state["scheduler"] = torch.optim.lr_scheduler.LambdaLR(state["optimizer"], lambda step: 1)
    waypost.save(tmp_path, saved)
    with pytest.raises(waypost.MismatchError, match="a scheduler keeps its rates by position"):
        waypost.load(tmp_path, into=fresh)
    waypost.load(tmp_path, into=fresh, skip="scheduler")
    assert fresh["scheduler"].base_lrs == [group["lr"] for group in fresh["optimizer"].param_groups] == [0.2, 0.1]


def test_a_tensor_learning_rate_is_still_the_programs_own(tmp_path):
    waypost.save(tmp_path, grouped(("ab", torch.tensor(0.5)), ("c", torch.tensor(0.5))))
    rate = torch.tensor(1.0)
    fresh = grouped(("ab", rate), ("c", rate))
    waypost.load(tmp_path, into=fresh)
    assert rate.item() == 0.5 and all(group["lr"] is rate for group in fresh["optimizer"].param_groups)

    waypost.save(tmp_path, grouped(("ab", torch.tensor(0.25)), ("c", torch.tensor(2.0))))
    waypost.load(tmp_path, into=fresh)
    assert [group["lr"].item() for group in fresh["optimizer"].param_groups] == [0.25, 2.0]


def test_a_trained_tensor_inside_an_object_keeps_its_slots(tmp_path):
    class Temperature:
        def __init__(self):
            self.value = torch.randn(2, requires_grad=True)

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    def build():
        temperature = Temperature()
        return {"temperature": temperature, "optimizer": optim.Adam([temperature.value])}

    def step(state, steps):
        for _ in range(steps):
            state["optimizer"].zero_grad()
            state["temperature"].value.square().sum().backward()
            state["optimizer"].step()

    assert_resumes(tmp_path, build, step)


def test_parameters_outside_the_state_match_by_position_and_shape(tmp_path):
    saved, fresh = adamw_state(), adamw_state()
    train(saved, 2)
    waypost.save(tmp_path, {"optimizer": saved["optimizer"]})
    waypost.load(tmp_path, into={"optimizer": fresh["optimizer"]})
    assert_same(copy_of(fresh)["optimizer"], copy_of(saved)["optimizer"])
    with pytest.raises(waypost.MismatchError, match="was a parameter of shape"):
        waypost.load(tmp_path, into={"optimizer": optim.AdamW([*Net().parameters()][::-1])})


def test_another_algorithm_is_refused(tmp_path):
    waypost.save(tmp_path, adamw_state())
    with pytest.raises(waypost.MismatchError, match="AdamW in the checkpoint and SGD here"):
        waypost.load(tmp_path, into=with_optimizer(optim.SGD), strict=False)
