"""Programs unlike the one in `model`, and faults as a job ends."""

import math
import os
import signal
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import waypost
from tests.elastic.pipeline.model import Setup, assert_same, held_out, killing, seeded, trainer
from tests.elastic.training import events_of, is_first, logged
from waypost import elastic
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import open_storage


class Recomputed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.inner, self.exact, self.is_reentrant = nn.Linear(8, 8), nn.Linear(8, 8), is_reentrant

    def forward(self, hidden):
        hidden = hidden + checkpoint(lambda x: self.inner(x).tanh(), hidden, use_reentrant=self.is_reentrant)
        with torch.autocast("cpu", enabled=False):
            return hidden + self.exact(hidden.float())


MAKERS = partial(nn.Embedding, 11, 8), partial(Recomputed, True), partial(Recomputed, False), partial(nn.Linear, 8, 11)
FACTORIES = [partial(seeded, number, make) for number, make in enumerate(MAKERS)]


def grouped(kind, parameters, **options):
    """The embedding's stage has nothing in the second group, and no stage in the third."""
    groups = [{"params": [p for p in parameters if p.ndim == ndim], "lr": 0.02 * ndim} for ndim in (2, 1, 3)]
    return kind(groups, **options)


def ragged(indices):
    tokens = (torch.tensor(indices)[:, None] * torch.arange(2 + indices[0] % 5)) % 11
    return tokens, tokens.roll(1, 1)


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize(
    ("make_optimizer", "microbatch", "options"),
    [
        (partial(grouped, torch.optim.AdamW, fused=True), 6, {"snapshot_every": None, "save_every": 2}),
        (partial(grouped, torch.optim.SGD, momentum=0.9, nesterov=True), 3, {"spares": 1}),
    ],
)
def test_mixed_precision_recomputation_and_ragged_batches_through_rollbacks(
    forked, tmp_path, make_optimizer, microbatch, options
):
    """With fewer microbatches than stages. The weights are those of plain torch, to the bit."""
    kill = killing(tmp_path, (3, "start", [0]), (5, "start", [2]))
    schedule = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=[0.04, 0.02, 0.06], total_steps=8)

    def train(job):
        pipe = job.pipeline(FACTORIES, loss=loss_of, optimizer=make_optimizer, stages=4)
        scheduler = schedule(pipe.optimizer)
        job.track(scheduler=scheduler, losses=[], count=0)
        for step in job.steps(7, samples=60, global_batch=6, microbatch=microbatch, shuffle=False):
            with step:
                job.log("start", step=step.number, loss=repr(pipe.loss), losses=job.state["losses"])
                job.state["count"] += 1
                if job._context.loop._checkpoints._engine:
                    job._context.loop._checkpoints._engine.wait()
                kill(job, pipe, step, "start")
                with torch.autocast("cpu"):
                    pipe.forward_backward(step, ragged)
                step.commit()
                pipe.optimizer.step()
                scheduler.step()
                job.state["losses"].append(pipe.loss)
        return {name: tensor.numpy() for name, tensor in pipe.state_dict().items()}, job.state

    result = elastic.run(train, workers=4, checkpoint=tmp_path / "root", **options)
    model, losses = nn.Sequential(*(make() for make in FACTORIES)), []
    optimizer = make_optimizer(list(model.parameters()))
    scheduler = schedule(optimizer)
    for step in range(7):
        optimizer.zero_grad()
        losses.append(0)
        for indices in torch.arange(6 * step, 6 * step + 6).split(microbatch):
            inputs, targets = ragged(indices.tolist())
            with torch.autocast("cpu"):
                loss = loss_of(model(inputs), targets) * (microbatch / 6)
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        scheduler.step()
    weights, state = result.value
    assert_same({name: torch.from_numpy(array) for name, array in weights.items()}, model.state_dict())
    assert (state["count"], state["losses"]) == (7, pytest.approx(losses))
    assert len(events_of(result, "layers lost")) == 2 and events_of(result, "rolled back")
    # Also on a newcomer, and after a rollback.
    assert all(seen["loss"] == repr([math.nan, *seen["losses"]][-1]) for seen in logged(result, "start"))


def test_after_a_break_the_value_is_that_of_rank_0_though_it_came_last(forked, tmp_path):
    kill = killing(tmp_path, (1, "start", [0]))

    def train(job):
        pipe = job.pipeline(FACTORIES, loss=loss_of, optimizer=torch.optim.SGD, stages=2)
        for step in job.steps(9, samples=60, global_batch=6, microbatch=3):
            with step:
                kill(job, pipe, step, "start")
                pipe.forward_backward(step, ragged)
                step.commit()
                pipe.optimizer.step()
            if step.committed and step.number == 2:
                break
        return len(pipe.state_dict())

    assert elastic.run(train, workers=2).value == 11


def test_an_evaluation_that_is_cut_short_is_so_on_every_worker(forked, tmp_path):
    """A scheduler may depend on the loss, so all stages need the same. Rank 0 dies having told only one other."""

    def evaluate(job, pipe, step, moment):
        def send(transport, rank, key, value):
            if (rank, key) == (2, "all"):
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)
            plain(transport, rank, key, value)

        if (step.number, moment) == (1, "between") and is_first(tmp_path, f"evaluation {job.rank}"):
            plain, P2PTransport.send = P2PTransport.send, send
            job.log("held out", is_known=pipe.evaluate(held_out()[:2]) > 0)

    options = {"workers": 3, "recovery": "checkfree+", "checkpoint": tmp_path / "root"}
    result = elastic.run(trainer(2, Setup(3), evaluate, stages=3), **options)
    assert [fields["is_known"] for fields in logged(result, "held out")] == [False, False]
    manifest = locate(open_storage(tmp_path / "root"))[1].manifest
    assert manifest.metrics["loss"] == events_of(result, "step")[-1]["metrics"]["loss"]
    assert waypost.open(tmp_path / "root").step == 2 and manifest.lineage.events[0]["layers"] == [1]
    assert "step 2 is saved with layer(s) 1 rebuilt" in events_of(result, "saving inexact")[0]["message"]
