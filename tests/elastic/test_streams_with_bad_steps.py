"""A stream with loader workers through vetoes, skips and a rollback, against a plain loop that leaves those out."""

from math import nan

import pytest
import torch

import waypost
from tests.data.streaming import loader_of, numbers, take
from tests.elastic.training import events_of
from waypost import elastic

# An epoch has nine batches, so the rollback jumps into the next.
BAD, TOTAL = (2, *range(7, 12)), 15


def stream(**options):
    return loader_of(numbers((20, 9, 31, 10)), global_batch=8, lanes=4, shuffle_buffer=8, **options)


def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)


def losses(model, samples):
    inputs = torch.tensor(samples).unsqueeze(1) % 7 / 7
    return (model(inputs) - 3 * inputs).square()


def train_elastically(job):
    model, optimizer = build()
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(TOTAL, data=stream(num_workers=1), microbatch=2):
        with step:
            optimizer.zero_grad()
            for samples in step.microbatches():
                loss = losses(model, samples).mean() * (nan if step.number in BAD else 1)
                loss.backward()
                step.record(loss=loss)
            step.commit()
            optimizer.step()
    return model.weight.item(), model.bias.item()


def train_with_steps(job):
    (model, optimizer), loader = build(), stream(num_workers=1)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    with waypost.Checkpointer(job.checkpoint, {"model": model, "optimizer": optimizer, "data": loader}) as ckpt:
        for step, samples in zip(ckpt.steps(TOTAL), loader.endless(), strict=False):
            loss = losses(wrapped, samples).sum() * (nan if step in BAD else 2 / loader.current_global_batch)
            loss.backward()
            if ckpt.check(loss=loss):
                optimizer.step()
            optimizer.zero_grad()
    return model.weight.item(), model.bias.item()


@pytest.mark.parametrize(("train", "options"), [(train_elastically, {}), (train_with_steps, {"mode": "restart"})])
def test_the_weights_are_those_of_a_loop_that_leaves_the_bad_batches_out(forked, tmp_path, train, options):
    result = elastic.run(train, workers=2, checkpoint=tmp_path / "root", **options)
    assert [event["left_out"] for event in events_of(result, "rolled back")] == [[7, 12]]
    assert events_of(result, "step skipped")[0]["samples"] == "epoch 0 positions 16:24"
    model, optimizer = build()
    for step, samples in enumerate(take(stream(), TOTAL)):
        if step not in BAD:
            optimizer.zero_grad()
            losses(model, samples).mean().backward()
            optimizer.step()
    assert result.value == pytest.approx((model.weight.item(), model.bias.item()), rel=1e-5)
