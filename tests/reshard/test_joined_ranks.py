"""Files of any name in which real ranks saved their DTensors and ShardedTensors."""

import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import waypost
from tests.ranks import run_ranks
from tests.reshard.cases import assert_same_bits, contents_of, tensors_of
from tests.reshard.verl_ranks import gathered
from waypost.reshard.files.output import TensorSegment
from waypost.reshard.files.torch_writer import PickleCall, PickleGlobal, PickleInstance, torch_segments
from waypost.reshard.model.tensors import Constant
from waypost.universal_format.values import DeviceName, DTypeName

WHOLE = torch.arange(35.0).reshape(5, 7)
PLACEMENTS = {
    "columns": [Replicate(), Shard(1)],
    "blocks": [Shard(1), Shard(0)],
    "twice": [Shard(0), Shard(0)],
    "copies": [Replicate(), Replicate()],
}


def built():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 10), nn.Linear(10, 3), nn.BatchNorm1d(3))


def save_all(rank, top):
    def save(value, path):
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(value, top / path)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    placed = {name: distribute_tensor(WHOLE, mesh, placements) for name, placements in PLACEMENTS.items()}
    placed["flattened"] = distribute_tensor(WHOLE, mesh._flatten(), [Shard(1)])
    save(placed, f"placed/rank{rank}.pt")
    save(placed, f"nested/worker{rank}/state.pt")
    save({"sum": DTensor.from_local(WHOLE, mesh, [Partial(), Replicate()])}, f"partial/rank{rank}.pt")

    model = parallelize_module(built(), mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    model(torch.full((4, 5), rank // 2 + 1.0).cumsum(0)).square().sum().backward()
    optimizer.step()
    weights, named = get_state_dict(model, optimizer)
    save({"model": weights, "optimizer": named, "step": 1, "loss": float(rank)}, f"one/ckpt-rank-{rank:02}.pth")
    save(weights, f"two/model_rank{rank}.pt")
    save(named, f"two/optim_rank{rank}.pt")

    wrapped = FSDP(built(), device_id=torch.device("cpu"))
    with FSDP.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
        for step in (10, 20):
            save({"model": wrapped.state_dict(), "step": step}, f"steps/step{step}_rank{rank}.pt")
        save({"model": wrapped.state_dict(), "step": 1 + rank // 3}, f"mixed/rank{rank}.pt")
    dist.barrier()
    return gathered(model, optimizer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    top = tmp_path_factory.mktemp("ranks")
    return top, run_ranks(4, save_all, top)[0]


def test_every_placement_is_joined(saved):
    assert_same_bits(waypost.load(saved[0] / "placed")["model"], dict.fromkeys([*PLACEMENTS, "flattened"], WHOLE))


@pytest.mark.parametrize("folder", ["one", "two"])
def test_fsdp_over_tensor_parallelism_is_what_torch_gathers(saved, folder):
    assert_same_bits(tensors_of(saved[0] / folder), saved[1])
    assert "rank 0's is taken" in " ".join(contents_of(saved[0] / folder).notes)


def test_a_value_of_each_rank_is_kept_for_all(saved):
    contents = contents_of(saved[0] / "one")
    assert (contents.step, contents.rest["loss"]) == (1, [0.0, 1.0, 2.0, 3.0])


def test_one_of_several_steps_is_chosen(saved):
    with pytest.raises(waypost.NotFoundError, match="--step"):
        contents_of(saved[0] / "steps")
    state = waypost.load(saved[0] / "steps", step=20)
    assert_same_bits(state["model"], built().state_dict())
    assert state["step"] == 20


def test_a_spec_finds_files_of_other_names(saved, tmp_path):
    rules = 'rules:\n  - {stored: "{name}", name: "net.{name}"}\n'
    (spec := tmp_path / "spec.yaml").write_text('ranks: [r]\nfiles: "worker{r}/state.pt"\n' + rules)
    expected = {f"net.{name}": WHOLE for name in PLACEMENTS}
    assert_same_bits(waypost.load(saved[0] / "nested", spec=spec)["model"], expected)


def test_what_is_no_whole_checkpoint_is_refused(saved, tmp_path):
    with pytest.raises(
        waypost.UnsupportedError, match="DTensor, which is one rank's part of a tensor; give the folder"
    ):
        contents_of(saved[0] / "placed/rank0.pt")
    with pytest.raises(waypost.UnsupportedError, match=r"sum in .* placement Partial"):
        contents_of(saved[0] / "partial")
    with pytest.raises(waypost.MismatchError, match=r"step differs between .*rank3\.pt"):
        contents_of(saved[0] / "mixed")
    folder = shutil.copytree(saved[0] / "placed", tmp_path / "placed")
    shutil.copy(folder / "rank0.pt", folder / "rank3.pt")
    with pytest.raises(waypost.MismatchError, match="the parts of blocks"):
        contents_of(folder)
    (folder / "rank3.pt").unlink()
    with pytest.raises(waypost.CorruptError, match="4 ranks saved it"):
        contents_of(folder)


def older_mesh(form, rank):
    """The attributes that a DeviceMesh of 2 x 2 ranks has in older sources of torch."""
    if form == "tensor":
        own = {"device_type": "cuda", "mesh": Constant(np.arange(4, dtype=np.int32).reshape(2, 2))}
    else:
        layout = PickleInstance("torch.distributed._mesh_layout._MeshLayout", {"shape": (2, (2,)), "stride": (2, (1,))})
        own = {"_device_type": "cuda", "_layout": layout, "_rank_map": Constant(np.arange(4, dtype=np.int32))}
    return PickleInstance("torch.distributed.device_mesh.DeviceMesh", own | {"_coordinate_on_dim": [*divmod(rank, 2)]})


@pytest.mark.parametrize(("package", "form"), [("_tensor", "tensor"), ("tensor", "tensor"), ("tensor", "layout")])
def test_the_pickles_of_older_releases_are_read(tmp_path, package, form):
    kind, types = (
        PickleGlobal(f"torch.distributed.{package}.api.DTensor"),
        f"torch.distributed.{package}.placement_types",
    )
    placements = (PickleInstance(f"{types}.Replicate", {}), PickleInstance(f"{types}.Shard", {"dim": 0}))
    for rank in range(4):
        spec = PickleInstance(f"{types}.DTensorSpec", {"mesh": older_mesh(form, rank), "placements": placements})
        state = OrderedDict()
        for name, whole in (("uneven", WHOLE), ("row", WHOLE[:1])):
            local = Constant((*whole.chunk(2), torch.empty(0))[rank % 2].numpy())
            outer = (kind, DTypeName("float32"), tuple(whole.shape), (7, 1), 0, None, DeviceName("cpu"), False)
            rebuild, slots = (
                PickleGlobal("torch._utils._rebuild_wrapper_subclass"),
                {"_local_tensor": local, "_spec": spec},
            )
            state[name] = PickleCall("torch._tensor._rebuild_from_type_v2", (rebuild, kind, outer, (None, slots)))
        (tmp_path / f"rank{rank}.pt").write_bytes(b"".join(map(bytes_of, torch_segments(state))))
    assert_same_bits(waypost.load(tmp_path)["model"], {"uneven": WHOLE, "row": WHOLE[:1]})


def bytes_of(segment):
    if isinstance(segment, TensorSegment):
        return segment.tensor.read().tobytes()
    # A checksum of 0 is not compared.
    return segment if isinstance(segment, bytes) else segment.make([0] * 3)
