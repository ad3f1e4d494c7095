"""Converting waypost's own checkpoints loses nothing that a restore needs."""

from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import waypost
from tests.checkpoint.test_optimizers import OPTIMIZERS, Counting, Nested, Unusual, with_optimizer
from tests.checkpoint.test_per_rank import assert_same_items, blank_values, own_values, refusal, unmarked
from tests.checkpoint.training import assert_same, copy_of, draws, seed_all, train
from tests.cli.calling import invoke
from tests.ranks import run_ranks
from tests.reshard.cases import assert_same_bits, checkpoint_of, expected_of, facts_of
from tests.reshard.conversions import read_all

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def copies_of(tmp_path):
    """Each checkpoint is converted from the one before, so the last has been through every form."""
    source = tmp_path / "saved"
    for name, options in {"zarr": {}, "sharded": {"mesh": "2x2"}, "safetensors": {}}.items():
        waypost.convert(source, tmp_path / name, to=name, **options)
        source = tmp_path / name
    waypost.convert(source, tmp_path / "last", to="sharded")
    return [tmp_path / name for name in ("zarr", "sharded", "last")]


def assert_restores_alike(tmp_path, build, advance=train):
    saved = build()
    advance(saved, 2)
    waypost.save(tmp_path / "saved", saved, step=2)
    expected, loaded = copy_of(saved), waypost.load(tmp_path / "saved")
    seed_all(5)
    advance(saved, 1)
    for copy in copies_of(tmp_path):
        found = waypost.load(copy)
        assert_same({key: found.pop(key) for key in loaded} | found, loaded)
        resumed = build()
        report = waypost.load(copy, into=resumed)
        assert (report.step, report.missing, report.unexpected) == (2, [], [])
        assert_same(copy_of(resumed), expected)
        seed_all(5)
        advance(resumed, 1)
        assert_same(copy_of(resumed), copy_of(saved))


@pytest.mark.parametrize("make", [*map(OPTIMIZERS.get, ["LBFGS", "Adam-tensors"]), Counting, Nested, Unusual])
def test_unusual_optimizers(tmp_path, make):
    assert_restores_alike(tmp_path, partial(with_optimizer, make))


def test_values_of_every_kind(tmp_path):
    shared = torch.ones(2)
    state = {
        7: {1: (1, [2.0, -0.0]), (1, "a"): float("-inf"), "$": {"$": "float", "v": "inf"}},
        "objects": [Counter("aab"), Namespace(a=(1,)), torch.Size([2]), torch.bfloat16, None, {}, b"\xff"],
        "arrays": [np.array(1.5), np.arange(6).reshape(2, 3).T, np.zeros((0, 2), bool)],
        "sparse": [torch.eye(2).to_sparse(), torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,))],
        "mixed": (1, [torch.ones(3), "a", {"x": shared}], deque([shared, 2], 5), OrderedDict(b=shared, a=1)),
        "lists": defaultdict(list, {"a": [torch.zeros(0)]}),
    }
    waypost.save(tmp_path / "saved", state)
    for copy in copies_of(tmp_path):
        assert_same(waypost.load(copy), state)


def several():
    seed_all(0)
    model, critic, head = (nn.ModuleDict({"fc": nn.Linear(2, 2)}) for _ in range(3))
    joint = optim.Adam([*model.parameters(), *critic.parameters()])
    single = optim.SGD(head.parameters(), momentum=0.9)
    return {"model": model, "optimizer": joint, "critic": critic, "head": head, "single": single}


def train_several(state, steps):
    for _ in range(steps):
        state["head"].fc(state["critic"].fc(state["model"].fc(torch.randn(2)))).sum().backward()
        for key in ("optimizer", "single"):
            state[key].step()
            state[key].zero_grad()


def test_several_optimizers_and_one_over_several_modules(tmp_path):
    assert_restores_alike(tmp_path, several, train_several)


@pytest.mark.parametrize("to", ["torch", "dcp"])
def test_optimizers_of_other_modules_keep_their_parameters_in_torchs_formats(tmp_path, to):
    saved = several()
    train_several(saved, 2)
    del saved["single"], saved["head"]
    waypost.save(tmp_path / "saved", saved)
    waypost.convert(tmp_path / "saved", tmp_path / "there", to=to)
    waypost.convert(tmp_path / "there", tmp_path / "back", to="sharded")
    resumed = {key: value for key, value in several().items() if key in saved}
    waypost.load(tmp_path / "back", into=resumed)
    assert_same_items(copy_of(resumed), copy_of(saved))


def test_parameters_outside_the_state_are_still_checked_by_shape(tmp_path):
    def build(size):
        return {"optimizer": optim.Adam([nn.Parameter(torch.ones(size))])}

    waypost.save(tmp_path / "saved", build(3))
    for copy in copies_of(tmp_path):
        waypost.load(copy, into=build(3))
        assert "shape [3]" in refusal(lambda copy=copy: waypost.load(copy, into=build(4)))


def test_numbered_parameters_can_be_named_in_a_later_conversion(tmp_path):
    case = "torch_save_train"
    waypost.convert(checkpoint_of(case), tmp_path / "numbered", to="zarr")
    waypost.convert(
        tmp_path / "numbered", tmp_path / "named", to="zarr", parameter_names=facts_of(case)["param_groups"]
    )
    with waypost.open(tmp_path / "named") as named:
        assert_same({name: named.read(name) for name in expected_of(case)}, expected_of(case))


def stage(rank, seed):
    seed_all(seed + rank)
    model = nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2, affine=False)})
    return {"model": model, "optimizer": optim.Adam(model.parameters(), lr=0.1 * (rank + 1))}


def save_convert_and_restore(rank, root):
    state = stage(rank, 0)
    state["model"]["norm"](state["model"][f"layer{rank}"](torch.randn(3, 2))).square().sum().backward()
    state["optimizer"].step()
    waypost.save(root / "saved", state | own_values(rank), step=1)
    results = {"saved": copy_of(state), "draws": draws()}
    if rank == 0:
        results["report"] = waypost.convert(root / "saved", root / "same", to="sharded", mesh="1x2")
        results["zarr report"] = waypost.convert(root / "saved", root / "zarr", to="zarr")
        waypost.convert(root / "saved", root / "cast", to="sharded", mesh=2, dtype="bf16")
    dist.barrier()
    fresh, values = stage(rank, 9), blank_values()
    state = fresh | values
    with waypost.Checkpointer(root / "same", state) as checkpointer:
        checkpointer.restore()
    results |= {"same": copy_of(fresh), "same draws": draws(), "own": unmarked({key: state[key] for key in values})}
    fresh = stage(rank, 9) | {"any": waypost.RankIndependent({})}
    waypost.load(root / "zarr", into=fresh)
    return results | {"any": fresh.pop("any").value, "zarr": copy_of(fresh)}


def test_pipeline_stages_and_values_of_each_rank(tmp_path):
    ranks = run_ranks(2, save_convert_and_restore, tmp_path)
    for rank, found in enumerate(ranks):
        assert_same((found["same"], found["same draws"]), (found["saved"], found["draws"]))
        assert_same_items(found["own"], unmarked(own_values(rank)))
        assert_same_items(waypost.load(tmp_path / "same", rank=rank), waypost.load(tmp_path / "saved", rank=rank))
        cast = waypost.load(tmp_path / "cast", rank=rank)
        assert (cast["number"], cast["model"]["layer1.bias"].dtype) == (rank, torch.bfloat16)
        # With no ranks to go by, buffers are rank 0's, as when the original is restored at another size.
        buffers = {name: value for name, value in ranks[0]["saved"]["model"].items() if name.startswith("norm")}
        found["saved"]["model"].update(buffers)
        assert_same(found["zarr"], found["saved"])
        assert_same_items(found["any"], own_values(0)["any"].value)
    assert (ranks[0]["report"].left_behind, ranks[0]["report"].notes) == ([], [])
    left = {left.name for left in ranks[0]["zarr report"].left_behind}
    assert left >= {"number", "tensor", "ragged", "keys", "kinds", "equal", "the random generators"}
    assert "saved per rank" in refusal(lambda: waypost.load(tmp_path / "same", into={"number": None}))


def test_a_checkpoint_with_nan_is_taken_only_by_name_and_stays_marked(tmp_path):
    model, run = torch.nn.Linear(2, 2, bias=False), tmp_path / "run"
    healthy = {"model/weight": model.weight.detach().clone()}
    with waypost.Checkpointer(run, {"model": model}, memory=False, signals=()) as checkpointer:
        checkpointer.save(10).wait()
        model.weight.data.fill_(float("nan"))
        checkpointer.save(20).wait()
    done = waypost.convert(run, tmp_path / "good", to="safetensors")
    assert done.step == 10 and "step 20 was passed over" in " ".join(done.notes)
    assert_same_bits(read_all(tmp_path / "good"), healthy)
    assert "step 20 was passed over" in invoke("diff", run, tmp_path / "good").output
    named = waypost.convert(run, tmp_path / "bad", to="sharded", step=20)
    assert named.step == 20 and "model/weight: saved with NaN or Inf" in named.notes
    with pytest.raises(waypost.CorruptError, match="NaN"):
        waypost.load(tmp_path / "bad")
