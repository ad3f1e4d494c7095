"""A loop's loader and its sums on simulated GPUs."""

import os
import signal

import torch

import waypost
from tests.elastic.training import events_of, is_first
from tests.simulated.test_loop import BATCH, MICROBATCH, SAMPLES, assert_as_in_one_process, build
from waypost import elastic


def test_a_sum_of_device_tensors_survives_a_kill_and_leaves_the_generator_alone(forked, tmp_path):
    def train(job):
        model, optimizer, loss_of = build(job.device)
        job.track(model=model, optimizer=optimizer)

        def noisy_loss(row):
            if row == 20 and is_first(tmp_path, "kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            torch.cuda.manual_seed_all(row)
            return loss_of([row])

        loader = waypost.DataLoader(range(SAMPLES), global_batch=BATCH, shuffle=False, collate_fn=list)
        for step in job.steps(4, data=loader, microbatch=MICROBATCH):
            with step:
                for rows in step.microbatches():
                    loss_of(rows).backward()
                step.commit()
                optimizer.step()
            if step.committed and step.number == 1:
                before = torch.cuda.get_rng_state_all()
                total = job.sum(noisy_loss, range(SAMPLES))
                assert all(map(torch.equal, before, torch.cuda.get_rng_state_all()))
                torch.testing.assert_close(total / SAMPLES, loss_of([*range(SAMPLES)]).detach().cpu())
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    forked.simulate_gpus()
    result = elastic.run(train, workers=2, gpus=1)
    assert len(events_of(result, "worker lost")) == 1 and not events_of(result, "error")
    assert_as_in_one_process(result, 4)
