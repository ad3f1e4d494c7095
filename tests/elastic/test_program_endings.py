"""However a program in restart mode ends, the root has its last snapshot, and NaN is no success."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.elastic.training import is_first
from waypost import elastic


def counting(root, disturb):
    """A program that never saves. Each step adds 1 to the weight."""

    def train(job):
        model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        with waypost.Checkpointer(root, {"model": model}) as checkpointer:
            for step in range(checkpointer.restore().step, 5):
                dist.barrier()
                model.weight.data += 1
                disturb(job, step, model)
                dist.barrier()
                checkpointer.snapshot(step + 1, block=True).wait()

    return train


def test_a_job_that_gives_up_saves_its_snapshot(forked, tmp_path):
    train = counting(root := tmp_path / "root", lambda job, step, _: (job.rank, step) == (1, 3) and 1 / 0)
    with pytest.raises(waypost.JobError, match=r"ZeroDivisionError.*; step 3 is saved"):
        elastic.run(train, mode="restart", workers=2, checkpoint=root, max_failures=0)
    assert waypost.load(root)["model"]["weight"].tolist() == [[3, 3]]


def test_a_program_that_ends_on_a_snapshot_with_nan_has_failed(forked, tmp_path):
    def disturb(job, step, model):
        model.register_buffer("total", torch.tensor(torch.nan if step >= 3 else 0.0))

    train = counting(root := tmp_path / "root", disturb)
    with pytest.raises(waypost.JobError, match="ended with NaN or infinity in step 5"):
        elastic.run(train, mode="restart", checkpoint=root)


def test_a_program_that_diverges_after_its_last_save_has_failed(forked, tmp_path):
    def train(job):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        with waypost.Checkpointer(job.checkpoint, {"model": model}) as checkpointer:
            checkpointer.save(1).wait()
            if job.rank == 1:
                model.weight.data.fill_(torch.nan)

    with pytest.raises(waypost.JobError, match="ended with NaN or infinity in model/weight; step 1 is saved"):
        elastic.run(train, mode="restart", workers=2, checkpoint=tmp_path / "root")


def test_a_program_with_no_checkpoint_at_all_is_not_begun_again(forked, tmp_path):
    def train(job):
        if is_first(tmp_path, "call"):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(waypost.JobError, match="start again from step 0"):
        elastic.run(train, mode="restart")
