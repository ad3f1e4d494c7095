"""In sharded replicas, a whole replica runs each item of `job.sum`, and the default group is not taken for the job."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.elastic.replicas.model import GLOBAL_BATCH, MICROBATCH, build, fsdp, tp, weights_of
from tests.elastic.test_loop_misuse import refused
from tests.elastic.training import SAMPLES, data, events_of, is_first, logged, wait_until
from waypost import elastic


def evaluating(shard, disturb=lambda job, step, item: None, calls=lambda job: True, ahead=False):
    def train(job):
        model, (inputs, targets) = build(), data()
        shard(model, job.mesh)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        job.track(model=model, optimizer=optimizer, losses=[])

        def loss_of(item):
            disturb(job, step.number, item)
            return (model(inputs[item : item + 10]) - targets[item : item + 10]).square().sum().item()

        for step in job.steps(4, samples=SAMPLES, global_batch=GLOBAL_BATCH, microbatch=MICROBATCH):
            if ahead:
                job.state["losses"].append(job.sum(loss_of, range(0, SAMPLES, 10)) / SAMPLES)
            with step:
                for indices in step.microbatches():
                    (model(inputs[indices]) - targets[indices]).square().mean().backward()
                step.commit()
                optimizer.step()
            if step.committed and not ahead and calls(job):
                job.state["losses"].append(job.sum(loss_of, range(0, SAMPLES, 10)) / SAMPLES)
        job.log("losses", losses=job.state["losses"], last=job.gather(loss_of, range(0, SAMPLES, 10)))
        return weights_of(model)

    return train


@pytest.mark.parametrize("shard", [fsdp, tp])
def test_a_replica_that_breaks_in_an_evaluation_changes_nothing(forked, tmp_path, shard):
    def disturb(job, step, item):
        if (step, item) == (1, 50) and is_first(tmp_path, "kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"replica_size": 2, "deterministic": True}
    result = elastic.run(evaluating(shard, disturb), workers=4, spares=1, **options)
    (expected, _), found = (
        logged(elastic.run(evaluating(shard), workers=2, **options), "losses"),
        logged(result, "losses"),
    )
    assert found == [expected] * 4 and len(events_of(result, "worker lost")) == 1
    assert [event["step"] for event in events_of(result, "step")] == [0, 1, 2, 3]
    model, (inputs, targets) = build(), data()
    model.load_state_dict({name: torch.from_numpy(array) for name, array in result.value.items()})
    truth = (model(inputs) - targets).square().mean().item()
    assert [expected["losses"][-1], sum(expected["last"]) / SAMPLES] == pytest.approx([truth] * 2, rel=1e-5)


def test_an_evaluation_ahead_of_the_step_loses_none_even_if_every_replica_breaks(forked, tmp_path):
    def disturb(job, step, item):
        if step == 2 and job.rank in (0, 3) and is_first(tmp_path, job.rank):
            wait_until(lambda: len([*tmp_path.glob("once *")]) == 2)
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"replica_size": 2, "deterministic": True}
    result = elastic.run(evaluating(fsdp, disturb, ahead=True), workers=4, **options)
    assert [event["step"] for event in events_of(result, "step")] == [0, 1, 2, 3]
    assert len(events_of(result, "worker lost")) == 2
    calm = elastic.run(evaluating(fsdp, ahead=True), workers=2, **options)
    assert logged(result, "losses")[0] == logged(calm, "losses")[0]


def test_a_call_by_one_rank_of_a_replica_is_named(forked):
    with pytest.raises(waypost.JobError, match=r"did not call job.sum\(.*loss_of"):
        elastic.run(evaluating(fsdp, calls=lambda job: job.rank == 0), workers=2, replica_size=2)


def test_a_collective_must_name_its_group(forked):
    def train(job):
        def check(job):
            tensor = torch.ones(1)
            for name, call in {
                "all_reduce": lambda: dist.all_reduce(tensor),
                "barrier": dist.barrier,
                "all_gather_object": lambda: dist.all_gather_object([None] * 2, 1),
                "broadcast_object_list": lambda: dist.broadcast_object_list([1]),
            }.items():
                with refused(rf"dist.{name}\(\) with no group would reach only this worker's replica"):
                    call()
            dist.all_reduce(tensor, group=job.mesh.get_group())
            dist.all_gather_object(ranks := [None] * 2, dist.get_rank(), group=job.mesh.get_group())
            assert (tensor.item(), ranks) == (2, [0, 1])
            # As `generate` does, to end on all ranks of a replica together.
            exec("dist.all_reduce(tensor)", {"__name__": "transformers.generation", "dist": dist, "tensor": tensor})
            assert tensor.item() == 4
            return False

        dist.barrier()  # set-up is the replica's own business
        return evaluating(fsdp, calls=check)(job)

    assert len(events_of(elastic.run(train, workers=2, replica_size=2), "step")) == 4
