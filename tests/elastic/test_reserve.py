"""Gradient buckets that go from one generation to the next."""

import os
import signal
from types import SimpleNamespace

import torch
from torch import nn

from tests.elastic.training import is_first, logged, wait_until
from waypost import elastic
from waypost.elastic.worker.group import AbortableGroup


def test_buckets_are_used_again_unless_an_abandoned_call_has_them(forked, tmp_path):
    """Rank 1 dies while rank 0 is reducing: in step 1, where that call fails, and in step 3, where it never ends."""

    def train(job):
        def reducing(group, tensor):
            if tensor.numel() < 1000:
                return all_reduce(group, tensor)
            is_fault = number in (1, 3) and is_first(tmp_path, f"{number} {job.rank}")
            if job.rank == 1 and is_fault:
                wait_until((tmp_path / f"begun {number}").exists)
                os.kill(os.getpid(), signal.SIGKILL)
            call = all_reduce(group, tensor)
            if job.rank == 0:
                # Held, so that a new bucket cannot get its address by chance.
                buckets.append(tensor)
                job.log("reducing", number=number, address=tensor.data_ptr())
                (tmp_path / f"begun {number}").touch()
                if is_fault:
                    wait_until(call.work.is_completed)
                    return call._replace(work=SimpleNamespace(wait=call.work.wait, is_completed=lambda: number == 1))
            return call

        all_reduce, AbortableGroup.all_reduce, buckets = AbortableGroup.all_reduce, reducing, []
        model = nn.Linear(256, 256, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(5, samples=2, global_batch=2, microbatch=1):
            number = step.number
            with step:
                for (index,) in step.microbatches():
                    (model.weight.sum() * (index + number)).backward()
                step.commit()
                optimizer.step()
        return model.weight.unique().tolist()

    result = elastic.run(train, workers=2)
    assert result.value == [-sum(number + 0.5 for number in range(5))]
    failed, stuck = ([one["address"] for one in logged(result, "reducing") if one["number"] == at] for at in (1, 3))
    assert failed[0] == failed[1] and stuck[0] != stuck[1]
