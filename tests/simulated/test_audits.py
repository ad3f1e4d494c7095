"""Audits on simulated GPUs and the stand-in for NCCL."""

import waypost
from tests.elastic.pipeline.model import Setup, trainer
from tests.elastic.test_audits import faulty, flip, named
from tests.elastic.training import events_of
from tests.simulated.test_loop import BATCH, MICROBATCH, SAMPLES, assert_as_in_one_process, build

GUARD = waypost.Guard(audit_every=2)


def test_a_gpu_that_flips_a_bit_is_named_and_the_replacement_gets_another(forked, start):
    forked.simulate_gpus(devices=4)

    def train(job):
        model, optimizer, loss_of = build("cuda")
        job.track(model=model, optimizer=optimizer)
        model[2].weight.register_hook(lambda grad: flip(grad) if job.device.index == 1 and step.number >= 2 else None)
        for step in job.steps(3, samples=SAMPLES, global_batch=BATCH, microbatch=MICROBATCH, shuffle=False):
            with step:
                for rows in step.microbatches():
                    loss_of(rows).backward()
                step.commit()
                optimizer.step()
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    result = start(train, workers=3, gpus=1, balance=False, guard=GUARD).result()
    assert_as_in_one_process(result, 3)
    assert named(result) == [(1, 2)] and [event["worker"] for event in events_of(result, "worker set aside")] == [1]


def test_a_stages_only_gpu_is_checked_by_the_others(forked, start):
    forked.simulate_gpus(devices=4)
    result = start(faulty(trainer(3, Setup(3), stages=3), {1}, since=2), workers=3, gpus=1, guard=GUARD).result()
    assert named(result) == [(1, 2)] and events_of(result, "audit")[0]["exact"] == 3
