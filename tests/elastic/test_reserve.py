"""Gradient buckets that go from one generation to the next."""

import os
import signal

import torch
from torch import nn

from tests.elastic.training import is_first, logged, wait_until
from waypost import elastic
from waypost.elastic.protocol.messages import Vote
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.group import AbortableGroup


def test_buckets_are_used_again_unless_an_abandoned_call_has_them(forked, tmp_path):
    """Rank 1 dies once after its vote, when the sums are whole, and once while rank 0 is reducing."""

    def train(job):
        def die(when):
            if job.rank == 1 and is_first(tmp_path, when):
                os.kill(os.getpid(), signal.SIGKILL)

        def reducing(group, tensor):
            if tensor.numel() < 1000:
                return all_reduce(group, tensor)
            # Held, so that a new bucket cannot get its address by chance.
            buckets.append(tensor)
            if job.rank == 0:
                job.log("reducing", number=number, address=tensor.data_ptr())
                call = all_reduce(group, tensor)
                (tmp_path / f"begun {number}").touch()
                return call
            if number == 3:
                wait_until((tmp_path / "begun 3").exists)
                die("reducing")
            return all_reduce(group, tensor)

        def sending(client, message):
            if isinstance(message, Vote) and message.step == 1:
                wait_until((tmp_path / "voted").exists) if job.rank else (tmp_path / "voted").touch()
                die("voting")
            send(client, message)

        all_reduce, AbortableGroup.all_reduce, buckets = AbortableGroup.all_reduce, reducing, []
        send, ControllerClient.send = ControllerClient.send, sending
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
    voted, reduced = ([one["address"] for one in logged(result, "reducing") if one["number"] == at] for at in (1, 3))
    assert voted[0] == voted[1] and reduced[0] != reduced[1]
