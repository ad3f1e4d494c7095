"""What would train a sharded replica wrongly is refused, with the cause."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import waypost
from tests.elastic.replicas.model import build, fsdp, trainer
from waypost import elastic


def only_blocks(model, mesh):
    fully_shard(model[1], mesh=mesh)


def summing(model, mesh):
    fsdp(model, mesh)
    model.set_gradient_divide_factor(1.0)


def without_sync(model, mesh):
    fsdp(model, mesh)
    model.set_requires_gradient_sync(False)


def before_the_commit(change):
    def shard(model, mesh):
        fsdp(model, mesh)
        parameters.extend(model.parameters())

    parameters = []
    return trainer(2, shard, lambda job, step, moment: change(parameters) if moment == "backward" else None)


def initialised_when_sharded(model, mesh):
    fsdp(model, mesh)
    with torch.no_grad():
        for parameter in model.parameters():
            torch.manual_seed(0)
            parameter.uniform_()


def around(model):
    def train(job):
        fsdp(model, job.mesh)
        job.track(model=model)
        job.steps(1, samples=2, global_batch=2, microbatch=1)

    return train


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (trainer(2, None), "no tracked parameter is sharded"),
        (trainer(2, only_blocks), "on the outermost one"),
        (trainer(2, summing), "gradient divide factor"),
        (trainer(2, without_sync), "set_requires_gradient_sync"),
        (trainer(2, batch=27), "make it a multiple of 2"),
        (before_the_commit(lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.01)), "clip, scale"),
        (before_the_commit(lambda parameters: torch._foreach_mul_([p.grad for p in parameters], 2)), "clip, scale"),
        (before_the_commit(lambda parameters: parameters[0].grad.data.mul_(2)), "clip, scale"),
        (trainer(2, initialised_when_sharded), "initialise it before sharding"),
        (around(build()), "build the model inside it"),
        (lambda job: job.pipeline([], loss=None, optimizer=None), "cannot be used with replica_size="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(forked, train, message):
    with pytest.raises(waypost.JobError, match=message):
        elastic.run(train, workers=2, replica_size=2)


def test_there_is_no_mesh_without_replica_size(forked):
    with pytest.raises(waypost.JobError, match=r"job\.mesh.*replica_size="):
        elastic.run(trainer(2))


def test_a_save_by_one_rank_of_a_replica_is_named(forked, tmp_path):
    def save(job, step, moment):
        if moment == "between" and job.rank == 0:
            waypost.save(tmp_path / "own", job.state)

    with pytest.raises(waypost.JobError, match="on only some ranks"):
        elastic.run(trainer(2, fsdp, save), workers=2, replica_size=2)
