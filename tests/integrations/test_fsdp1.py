"""A live `FullyShardedDataParallel` model in a state. The truth is the same job, never stopped."""

from functools import partial

import pytest
import torch
from torch.distributed import fsdp

import waypost
from tests.integrations.sharded_jobs import (
    SAVED_STEP,
    Torch,
    assert_goes_on,
    assert_resumes_exactly,
    restore_and_finish,
    stop_and_resume,
)
from tests.ranks import run_ranks

HALF = fsdp.MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
OPTIONS = {
    "flat": {},
    "original": {"use_orig_params": True},
    "flat-mixed": {"mixed_precision": HALF},
    "original-grad-op": {"use_orig_params": True, "sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP},
    "flat-unsharded": {"sharding_strategy": fsdp.ShardingStrategy.NO_SHARD},
    "original-unsharded": {"use_orig_params": True, "sharding_strategy": fsdp.ShardingStrategy.NO_SHARD},
}
MOVES = [("flat", "original"), ("original", "flat"), ("plain", "flat"), ("plain", "original"), ("flat", "fsdp2")]


def job_of(kind, seed):
    return Torch(seed, OPTIONS.get(kind, kind), groups=False)


def resume_each(rank, folder):
    found = {kind: stop_and_resume(partial(job_of, kind), folder / kind) for kind in OPTIONS}
    job = job_of("flat", 1)
    with pytest.raises(waypost.StateError, match="outermost FullyShardedDataParallel"):
        waypost.save(folder / "inner", {"model": job.model.module.layers.module})
    return found


def move_each(rank, folder):
    return {(old, new): restore_and_finish(job_of(new, 2), folder / old) for old, new in MOVES}


def resume_hybrid(rank, folder):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2, 2))
    groups = mesh.get_group(1), mesh.get_group(0)
    how = {"sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD, "process_group": groups}
    return stop_and_resume(partial(Torch, how=how | {"use_orig_params": True}), folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fsdp1")


@pytest.fixture(scope="module")
def runs(folder):
    found = run_ranks(2, resume_each, folder)[0]
    return found | {"plain": stop_and_resume(partial(job_of, "plain"), folder / "plain")}


@pytest.fixture(scope="module")
def moved(folder, runs):
    return run_ranks(3, move_each, folder)[0]


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_resumes_exactly(runs, kind):
    assert_resumes_exactly(runs[kind])


def test_replicated_shards_resume_exactly(tmp_path):
    assert_resumes_exactly(run_ranks(4, resume_hybrid, tmp_path)[0])


@pytest.mark.parametrize(("old", "new"), MOVES)
def test_it_goes_on_at_another_world_size_and_layout(runs, moved, old, new):
    assert_goes_on(moved[old, new], runs[old])


@pytest.mark.parametrize("kind", ["flat", "original"])
def test_a_plain_model_goes_on_from_it(runs, folder, kind):
    job = job_of("plain", 2)
    assert_goes_on(restore_and_finish(job, folder / kind), runs[kind])
    assert job.report.step == SAVED_STEP
