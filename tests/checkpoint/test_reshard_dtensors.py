"""DTensors: uneven and empty shards, meshes that leave ranks out, and placements that are not boxes."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _dtensor_spec, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import waypost
from tests.checkpoint.layouts import assert_same, indexed, mesh_of
from tests.ranks import run_ranks

WHOLE = {f"rows{rows}": indexed(rows, 3) + 1 for rows in (1, 5, 7)}
CUTS = {
    "rows of rows": [Shard(0), Shard(0)],
    "rows and columns": [Shard(0), Shard(1)],
    "columns and rows": [Shard(1), Shard(0)],
    "replicated rows": [Replicate(), Shard(0)],
    "fsdp over rows": None,
}
MESHES = {4: [(2, 2), (1, 4)], 3: [(3, 1)]}
LAYOUTS = {size: list(itertools.product(meshes, CUTS)) for size, meshes in MESHES.items()}


def cut_up(layout):
    (outer, inner), cut = layout
    mesh = mesh_of(dp=outer, tp=inner)
    on, placements = (mesh, CUTS[cut]) if CUTS[cut] else (mesh["tp"], [Shard(0)])
    module = nn.Module()
    for name, whole in WHOLE.items():
        setattr(module, name, nn.Parameter(distribute_tensor(whole.clone(), on, placements, src_data_rank=None)))
    return module if CUTS[cut] else fully_shard(module, mesh=mesh["dp"])


def blank(tensor):
    return DTensor(torch.zeros_like(tensor.to_local()), tensor._spec, requires_grad=False)


def locals_of(tensors):
    return {name: tensor.to_local().tolist() for name, tensor in tensors.items()}


def save_all(rank, root, size):
    waypost.save(root / str(size), {str(layout): cut_up(layout) for layout in LAYOUTS[size]})


def load_all(rank, root, size):
    wrong = []
    for target in LAYOUTS[size]:
        expected = cut_up(target).state_dict()
        for saved_by, sources in LAYOUTS.items():
            state = {str(source): {name: blank(tensor) for name, tensor in expected.items()} for source in sources}
            waypost.load(root / str(saved_by), into=state)
            wrong += [(source, target) for source in state if locals_of(state[source]) != locals_of(expected)]
    return wrong


def test_uneven_and_empty_shards_between_all_meshes(tmp_path):
    for size, layouts in LAYOUTS.items():
        run_ranks(size, save_all, tmp_path, size)
        assert_same(waypost.load(tmp_path / str(size)), {str(layout): WHOLE for layout in layouts})
    for size in LAYOUTS:
        assert run_ranks(size, load_all, tmp_path, size) == [[]] * size


def save_with_a_short_last_shard(rank, root):
    waypost.save(root, {"model": cut_up(((3, 2), "fsdp over rows"))})


def test_fsdp_over_tensor_parallel_shards_of_unequal_size(tmp_path):
    # 7 rows become 4 and 3, then 2, 2, 0 and 1, 1, 1. Torch's chunk list gives the last row to the empty rank.
    run_ranks(6, save_with_a_short_last_shard, tmp_path)
    assert_same(waypost.load(tmp_path)["model"], WHOLE)


def round_trip_on_part_of_the_ranks(rank, root):
    def state(ranks, fill):
        mesh = DeviceMesh("cpu", ranks)
        wholes = {"split": (fill(indexed(5, 3)), Shard(0)), "copied": (fill(indexed(4)), Replicate())}
        return {name: distribute_tensor(t, mesh, [cut], src_data_rank=None) for name, (t, cut) in wholes.items()}

    waypost.save(root, state([1, 2], torch.clone))
    loaded = state([0, 1], torch.zeros_like)
    waypost.load(root, into=loaded)
    return {name: tensor.to_local().tolist() for name, tensor in loaded.items()}


def test_a_mesh_may_leave_ranks_out(tmp_path):
    assert run_ranks(3, round_trip_on_part_of_the_ranks, tmp_path) == [
        {"split": indexed(5, 3)[:3].tolist(), "copied": [0, 1, 2, 3]},
        {"split": indexed(5, 3)[3:].tolist(), "copied": [0, 1, 2, 3]},
        {"split": [], "copied": []},
    ]


def refusals(rank, root):
    line = mesh_of(dp=4)
    tensors = {
        "Partial": DTensor.from_local(indexed(16), line, [Partial()]),
        "not one box": distribute_tensor(indexed(16), line, [_StridedShard(0, split_factor=2)], src_data_rank=None),
        "local shape": DTensor.from_local(indexed(3), line, [Shard(0)], shape=torch.Size([16]), stride=(1,)),
    }
    waypost.save(root / "good", {"nested": {"odd": indexed(16)}})
    messages = []
    for why, tensor in tensors.items():
        with pytest.raises(waypost.StateError) as saving:
            waypost.save(root / "bad", {"nested": {"odd": tensor}})
        with pytest.raises(waypost.StateError) as loading:
            waypost.load(root / "good", into={"nested": {"odd": tensor}})
        messages += [(why, str(saving.value)), (why, str(loading.value))]
    return messages


def test_placements_are_refused_by_path_unless_they_are_boxes(tmp_path):
    for messages in run_ranks(4, refusals, tmp_path):
        assert len(messages) == 6
        for why, message in messages:
            assert "nested/odd" in message and why in message
    with pytest.raises(waypost.NotFoundError):
        waypost.open(tmp_path / "bad")


def save_reordered(rank, root):
    grid = mesh_of(dp=2, tp=2)
    usual = distribute_tensor(indexed(16), grid, [Shard(0), Shard(0)], src_data_rank=None)._spec
    order = (_dtensor_spec.ShardOrderEntry(0, (1, 0)),)
    spec = _dtensor_spec.DTensorSpec(grid, usual.placements, usual.tensor_meta, shard_order=order)
    outer, inner = grid.get_coordinate()
    reordered = DTensor(indexed(2, 2, 4)[inner, outer].clone(), spec, requires_grad=False)
    waypost.save(root, {"t": reordered})
    return reordered.full_tensor()


@pytest.mark.skipif(not hasattr(_dtensor_spec, "ShardOrderEntry"), reason="this torch cuts in one order only")
def test_the_meshs_axes_may_cut_in_another_order(tmp_path):
    for gathered in run_ranks(4, save_reordered, tmp_path):
        assert_same(gathered, indexed(16))
    assert_same(waypost.load(tmp_path)["t"], indexed(16))
