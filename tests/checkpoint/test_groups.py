"""Saving and loading on part of the ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import waypost
from tests.checkpoint.layouts import assert_same, indexed, mesh_of
from tests.ranks import run_ranks


def rows_on(mesh, whole):
    return distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)


def two_jobs_swap_checkpoints(rank, root):
    mesh = mesh_of(dp=2, tp=2)
    job, (row, column) = mesh["dp"], mesh.get_coordinate()
    state = {"t": rows_on(job, indexed(5, 3) + 100 * column), "own": waypost.PerRank(rank)}
    waypost.save(root / str(column), state, step=column, group=job.get_group())
    dist.barrier()
    state = {"t": rows_on(mesh["tp"], torch.zeros(5, 3)), "own": waypost.PerRank(None)}
    report = waypost.load(root / str(row), into=state, group=mesh["tp"].get_group())
    return state["t"].full_tensor(), state["own"].value, report.step, report.world_size


def test_subgroups_save_and_load_side_by_side(tmp_path):
    for rank, (whole, *rest) in enumerate(run_ranks(4, two_jobs_swap_checkpoints, tmp_path)):
        assert_same(whole, indexed(5, 3) + 100 * (rank // 2))
        assert rest == [[0, 2, 1, 3][rank], rank // 2, 2]


def one_rank_acts_alone(rank, root):
    shard = rows_on(mesh_of(dp=2), indexed(5, 3))
    waypost.save(root / "all", {"t": shard})
    outsiders = dist.new_group([0])
    if rank == 1:
        waypost.save(root / "alone", {"t": -indexed(5, 3)}, local=True)
        waypost.load(root / "alone", into={"t": shard}, local=True)
        with pytest.raises(waypost.StateError, match=r"shards of t .* a gap at \[0:3, 0:3\].*group"):
            waypost.save(root / "part", {"t": shard}, local=True)
        with pytest.raises(waypost.UsageError, match="that this rank belongs to"):
            waypost.save(root / "part", {"t": shard}, group=outsiders)
    waypost.save(root / "all", {"t": shard})


def test_a_local_call_involves_no_other_rank(tmp_path):
    run_ranks(2, one_rank_acts_alone, tmp_path)
    assert waypost.open(tmp_path / "alone").world_size == 1
    assert_same(waypost.load(tmp_path / "all")["t"], torch.cat([indexed(5, 3)[:3], -indexed(5, 3)[3:]]))
