"""What is rolled back, what a newcomer is given, and what regrouping leaves behind."""

import gc
import os
import signal
import time
from collections import deque

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import waypost
from tests.elastic.faults import Fault, suffering
from tests.elastic.open_ended import until_exists
from tests.elastic.training import assert_identical, events_of, is_first, logged, trainer, wait_until
from waypost import elastic
from waypost.elastic.protocol.questions import AskScale
from waypost.elastic.worker import group as group_module
from waypost.elastic.worker.group import AbortableGroup


class Restless(nn.Module):
    """Its forward changes a buffer in place, puts another in the place of one, and changes its extra state."""

    def __init__(self):
        super().__init__()
        self.norm, self.body, self.calls = nn.BatchNorm1d(4), nn.Linear(4, 4), 0
        self.half_width = nn.Parameter(torch.randn(4, dtype=torch.bfloat16))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x):
        self.last = 0.5 * self.last + x.mean(0)
        return (self.body(self.norm(x)) * self.half_width + self.last).square().mean() * (1 + self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def rich_training(kills):
    """It changes all kinds of state before the commit, and each of them has a say in the weights."""

    def train(job):
        model, inputs = Restless(), torch.randn(8, 4)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        average, generator, other = AveragedModel(model), torch.Generator().manual_seed(1), np.random.default_rng(2)
        counter, array, recent = torch.zeros(()), np.zeros(2), deque(maxlen=3)
        job.track(model=model, optimizer=optimizer, scheduler=scheduler, average=average, tries=0)
        job.track(generators=[generator, other], nested={"counter": counter, "array": array}, recent=recent)
        for step in job.steps(8, samples=8, global_batch=8, microbatch=2):
            with step:
                job.state["tries"] += 1
                model.calls += 1
                counter.add_(1)
                array += 1
                job.state["recent"].append(torch.rand((), generator=generator).item() + other.random())
                optimizer.param_groups[0]["weight_decay"] *= 2
                if step.number:
                    scheduler.step()
                if step.number == 3:
                    model.body.bias.requires_grad_(not model.body.bias.requires_grad)
                    model.norm.train(not model.norm.training)
                shift = job.state["tries"] + counter + array[0] + sum(job.state["recent"])
                for indices in step.microbatches():
                    model(inputs[indices] + shift / 10).backward()
                    if (job.worker, step.number) in kills:
                        os.kill(os.getpid(), signal.SIGKILL)
                step.commit()
                optimizer.step()
                average.update_parameters(model)
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers()), **dict(average.named_parameters())}
        return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}

    return train


def test_all_tracked_state_is_rolled_back_and_given_to_newcomers(forked, tmp_path):
    alone = elastic.run(rich_training(()), deterministic=True)
    options = {"deterministic": True, "compare_every": 1, "checkpoint": tmp_path / "root"}
    result = elastic.run(rich_training({(0, 3), (1, 5), (2, 7)}), workers=2, **options)
    assert_identical(result.value, alone.value)
    assert {event["event"] for event in result.events if "message" in event} <= {"worker lost", "waiting"}
    saved = waypost.load(tmp_path / "root")
    assert saved["tries"] == saved["nested"]["counter"] == saved["nested"]["array"][0] == 8


def test_a_newcomer_is_filled_by_all_its_peers(forked):
    """The state is larger than one round of chunks, and its tensors straddle them."""

    def train(job):
        def counting(group, tensor, peer, tag):
            job.log("received", worker=job.worker, peer=peer, nbytes=tensor.nbytes)
            return receive(group, tensor, peer, tag)

        receive, AbortableGroup.receive = AbortableGroup.receive, counting
        tables = [torch.full((size,), job.worker, dtype=torch.int32) for size in (3_000_001, 5, 4_000_003)]
        if job.worker == 0:
            tables = [torch.arange(len(table), dtype=torch.int32) + at for at, table in enumerate(tables)]
        job.track(model=nn.Linear(1, 1), tables=tables)
        for step in job.steps(2, samples=1, global_batch=1, microbatch=1):
            with step:
                list(step.microbatches())
                if (job.worker, step.number) == (0, 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                step.commit()
        job.log(
            "right", tables=[torch.equal(t, torch.arange(len(t), dtype=t.dtype) + at) for at, t in enumerate(tables)]
        )

    result = elastic.run(train, workers=4)
    assert logged(result, "right") == [{"tables": [True] * 3}] * 4
    received = [one for one in logged(result, "received") if one["worker"] == 4]
    by_peer = [sum(one["nbytes"] for one in received if one["peer"] == peer) for peer in range(3)]
    assert min(by_peer) > 7_000_000 and 28_000_000 < sum(by_peer) < 28_100_000


def test_a_slow_peer_is_waited_for_longer_than_it_may_take_to_connect(forked, tmp_path):
    """A newcomer waits for a slow send of the state, and then rank 0 waits in the reduce for a slow backward pass."""
    connect_seconds = 2

    def train(job):
        def dawdle(what):
            time.sleep(connect_seconds + 1)
            job.log("slow", what=what, generation=job._context.loop._replica.group.generation)

        def slow_send(*arguments):
            AbortableGroup.send = send
            if arguments[0].rank == 0:
                dawdle("send")
            return send(*arguments)

        def meet(*arguments, **options):
            # A late start must not use up the short timeout, which is for connecting alone.
            (tmp_path / f"connecting {job.worker}").touch()
            wait_until(lambda: len(list(tmp_path.glob("connecting *"))) >= 2)
            form_group(*arguments, **options)

        def slow_backward(job, step, moment):
            if (job.rank, step.number, moment) == (1, 1, "forward") and is_first(tmp_path, "slow"):
                dawdle("backward")

        send, form_group = AbortableGroup.send, AbortableGroup.__init__
        AbortableGroup.send, AbortableGroup.__init__, group_module._CONNECT_SECONDS = slow_send, meet, connect_seconds
        return trainer(2, slow_backward)(job)

    result = elastic.run(train, workers=2)
    assert logged(result, "slow") == [{"what": "send", "generation": 1}, {"what": "backward", "generation": 1}]
    assert [(event["step"], event["generation"]) for event in events_of(result, "step")] == [(0, 1), (1, 1)]
    assert not events_of(result, "group broken")


def test_growing_shrinking_and_handing_over_abort_nothing(forked, start, tmp_path):
    forked.nodes = {"node-a": 3}
    job = start(until_exists(tmp_path / "enough"), workers=(1, 1), deterministic=True)
    job.wait_for("step")
    for size in (3, 2, 1):
        job.ask(AskScale(size))
        job.until(lambda size=size: job.events("step")[-1]["workers"] == size)
    # Only the worker on the draining node has the state.
    forked.drain_node("node-a")
    job.wait_for("waiting")
    forked.add_node("node-b", 1)
    job.wait_for("step", generation=job.wait_for("formed", purpose="hand over")["generation"] + 1)
    (tmp_path / "enough").touch()
    result = job.result()
    assert [event["step"] for event in job.events("step")] == list(range(result.step))
    assert not job.events("aborted")
    assert_identical(result.value, elastic.run(trainer(result.step), deterministic=True).value)


def test_regrouping_leaves_no_threads_or_descriptors(forked, tmp_path):
    """Rank 0 lives through it all. Its peer is killed in a reduce, and that one's successor as they meet."""
    moments = ("mid-reduce", "mid-rendezvous"), ("forward", "receiving state")
    faults = [Fault(step, moment, (1,)) for step in range(2, 6) for moment in moments[step % 2]]
    counts = []

    def in_use():
        return np.array([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])

    def count(job, step, moment):
        if job.worker == 0 and moment == "between" and step.number in (1, 6):
            # Old groups are taken apart in the background.
            deadline = time.monotonic() + 60
            wait_until(lambda: not counts or (in_use() <= counts[0]).all() or time.monotonic() > deadline)
            counts.append(in_use())
            job.log("in use", counts=counts[-1].tolist())

    def train(job):
        gc.disable()
        group_module._CONNECT_SECONDS = 0.5
        return suffering(8, faults, tmp_path, count)(job)

    result = elastic.run(train, workers=2)
    before, after = (np.array(one["counts"]) for one in logged(result, "in use"))
    assert (after <= before).all() and len(events_of(result, "worker lost")) == len(faults)


def test_a_loop_that_is_left_early_saves_that_step(forked, tmp_path):
    def train(job):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, 10)
        job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 1)))
        for step in job.steps(100, samples=4, global_batch=4, microbatch=1):
            with step:
                for _ in step.microbatches():
                    (loss := model.weight.sum()).backward()
                    step.record(loss=loss)
                    loss.detach().zero_()
                step.commit()
                optimizer.step()
            if step.committed and step.metrics["loss"] == 7:
                break
        if job.rank == 0 and is_first(tmp_path, "kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        return model.weight.item()

    result = elastic.run(train, workers=2, checkpoint=tmp_path / "root")
    assert (result.step, result.value) == (4, 6)
    assert waypost.load(tmp_path / "root")["model"]["weight"].item() == 6
