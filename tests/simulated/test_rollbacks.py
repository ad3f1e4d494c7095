"""A rollback of an elastic loop on simulated GPUs, from a copy in host memory."""

from functools import partial

import torch

from tests.elastic.rollbacks import rollbacks_of
from tests.simulated.test_loop import BATCH, MICROBATCH, SAMPLES, build


def test_weights_on_a_gpu_go_back_to_a_copy_on_the_host(forked, start):
    forked.simulate_gpus(devices=2)

    def train(job, is_spoilt):
        model, optimizer, loss_of = build("cuda")
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(6, samples=SAMPLES, global_batch=BATCH, microbatch=MICROBATCH, shuffle=False):
            with step:
                for rows in step.microbatches():
                    (loss_of(rows) * (torch.nan if step.number == 3 and not is_spoilt else 1)).backward()
                step.commit()
                optimizer.step()
                if step.number == 3:
                    next(model.parameters()).detach().mul_(torch.nan)
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    rolled_back, skipped = (
        start(partial(train, is_spoilt=is_spoilt), workers=2, gpus=1, balance=False).result()
        for is_spoilt in (True, False)
    )
    assert rollbacks_of(rolled_back) == [(0, "non-finite state", [3, 4])]
    torch.testing.assert_close(rolled_back.value, skipped.value)
