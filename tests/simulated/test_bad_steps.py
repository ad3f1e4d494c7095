"""The guard of an elastic loop on simulated GPUs and the stand-in for NCCL."""

import torch

from tests.elastic.training import events_of, is_first
from tests.simulated.test_loop import BATCH, MICROBATCH, SAMPLES, assert_as_in_one_process, build


def test_a_faulty_gpu_is_held_so_that_the_replacement_gets_another(forked, start, tmp_path):
    forked.simulate_gpus(devices=4)

    def train(job):
        model, optimizer, loss_of = build("cuda")
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(6, samples=SAMPLES, global_batch=BATCH, microbatch=MICROBATCH, shuffle=False):
            is_bad = job.device.index == 1 and step.number >= 4
            is_bad |= (job.device.index, step.number) == (0, 2) and is_first(tmp_path, "spike")
            with step:
                for rows in step.microbatches():
                    (loss_of(rows) * ((1e6 if step.number == 2 else torch.nan) if is_bad else 1)).backward()
                step.commit()
                optimizer.step()
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    result = start(train, workers=2, gpus=1, balance=False).result()
    assert_as_in_one_process(result, 6)
    assert [(event["step"], event["worker"]) for event in events_of(result, "worker at fault")] == [(2, 0), (4, 1)]
    assert [event["worker"] for event in events_of(result, "worker set aside")] == [1]
