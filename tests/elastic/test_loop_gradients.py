"""What a loop computes, against plain torch in one process."""

import os
import random
import signal
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from xxhash import xxh3_64_hexdigest

from tests.elastic.training import events_of, logged
from waypost import elastic

# Four microbatches, the last of two samples. The fifth step ends the third epoch.
SAMPLES, BATCH, MICRO, STEPS = 18, 11, 3, 5
SIZES = {"samples": SAMPLES, "global_batch": BATCH, "microbatch": MICRO}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(SAMPLES, 8), nn.Linear(8, SAMPLES)
        self.head.weight = self.embed.weight
        self.rare, self.never = nn.Linear(8, 8), nn.Linear(8, 8)
        self.conv = nn.Conv2d(2, 2, (2, 2), padding=1).to(memory_format=torch.channels_last)
        self.down, self.up = nn.Linear(18, 8), nn.Linear(8, 8)
        self.double()
        self.phase = nn.Parameter(torch.randn(8, dtype=torch.complex128))
        # It fills the first bucket alone, which therefore leaves in the middle of backward.
        self.wide = nn.Linear(8, 17_000, dtype=torch.float64)

    def forward(self, samples, reentrant=False):
        """Each sample's loss."""
        x = self.embed(samples)
        if (samples == 7).any():
            x = x + (samples == 7)[:, None] * self.rare(x)
        x = self.down(self.conv(x.view(-1, 2, 2, 2)).flatten(1)).tanh()
        x = checkpoint(self.up, x, use_reentrant=True) if reentrant else self.up(x)
        x = (x * self.phase).abs()
        return nn.functional.cross_entropy(self.head(x), samples, reduction="none") + self.wide(x).square().mean(1)


def build():
    torch.manual_seed(3)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def tokens_of(samples):
    return samples % 3 + 1


def update(model, optimizer, scheduler):
    gradients = {name: None if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()
    return gradients


def plain(order, by_tokens):
    """Each global batch in one piece."""
    (model, optimizer, scheduler), history = build(), []
    for samples in torch.tensor(order).view(STEPS, BATCH):
        optimizer.zero_grad()
        losses, tokens = model(samples), tokens_of(samples)
        ((losses * tokens).sum() / tokens.sum() if by_tokens else losses.mean()).backward()
        history.append({"loss": losses.mean().item(), "count": tokens.sum().item() if by_tokens else None})
        history[-1]["gradients"] = update(model, optimizer, scheduler)
    return history, model.state_dict()


def elastic_training(by_tokens, in_halves):
    def train(job):
        (model, optimizer, scheduler), history = build(), []
        job.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in job.steps(STEPS, **SIZES):
            with step:
                optimizer.zero_grad()
                count = 0
                for indices in step.microbatches():
                    job.log("microbatch", number=step.number, epoch=step.epoch, indices=indices, rank=job.rank)
                    samples = torch.tensor(indices)
                    for part in (0.25, 0.75) if in_halves else (1,):
                        losses = model(samples, reentrant=in_halves)
                        (part * ((losses * tokens_of(samples)).sum() if by_tokens else losses.mean())).backward()
                    step.record(loss=losses.mean())
                    count += tokens_of(samples).sum()
                step.commit(count if by_tokens else None)
                history.append({**step.metrics, "count": step.count, "gradients": update(model, optimizer, scheduler)})
            if job.rank == 0:  # an evaluation that even takes gradients
                model(torch.arange(SAMPLES)).sum().backward()
        job.log("weights", digest=xxh3_64_hexdigest(b"".join(p.detach().numpy().tobytes() for p in model.parameters())))
        return history, model.state_dict()

    return train


@pytest.mark.parametrize(
    ("workers", "deterministic", "by_tokens", "in_halves"),
    [
        (1, False, False, False),
        (2, False, False, True),
        (2, False, True, False),
        (5, False, False, False),
        (3, True, False, True),
        (5, True, True, False),
    ],
)
def test_gradients_and_weights_are_those_of_plain_torch(forked, workers, deterministic, by_tokens, in_halves):
    result = elastic.run(elastic_training(by_tokens, in_halves), workers=workers, deterministic=deterministic, seed=5)

    order = [int(index) for epoch in range(4) for index in np.random.RandomState([5, 0, epoch]).permutation(SAMPLES)]
    order, microbatches = order[: STEPS * BATCH], logged(result, "microbatch")
    expected = [
        (number, number * BATCH // SAMPLES, order[number * BATCH : (number + 1) * BATCH][at : at + MICRO])
        for number in range(STEPS)
        for at in range(0, BATCH, MICRO)
    ]
    assert sorted((one["number"], one["epoch"], one["indices"]) for one in microbatches) == sorted(expected)
    assert {one["rank"] for one in microbatches} == {*range(min(workers, 4))}

    history, weights = plain(order, by_tokens)
    assert {step["gradients"]["rare.bias"] is None for step in history} == {True, False}
    torch.testing.assert_close(result.value, (history, weights), rtol=1e-9, atol=1e-12)
    digests = [one["digest"] for one in logged(result, "weights")]
    assert digests == digests[:1] * workers
    assert not [event for event in result.events if "message" in event]


def half_precision(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    inputs = torch.randn(SAMPLES, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    scaler = torch.amp.GradScaler(device.type, init_scale=64, growth_interval=3)

    def backward(indices, number, weight=1):
        with torch.autocast(device.type, torch.float16):
            loss = (model(inputs[indices]).float() - inputs[indices, :1]).square().mean()
        # Only one worker sees this overflow, and all must pass over the step.
        scaler.scale(loss * weight * (float("inf") if number == 4 and indices[0] % 8 else 1)).backward()
        return loss

    def apply():
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    return {"model": model, "optimizer": optimizer, "scaler": scaler, "scales": []}, backward, apply


def train_in_half_precision(job):
    state, backward, apply = half_precision(job.device)
    job.track(**state)
    for step in job.steps(10, samples=16, global_batch=8, microbatch=4, shuffle=False):
        with step:
            for indices in step.microbatches():
                step.record(loss=backward(indices, step.number))
            if (job.worker, step.number) in ((0, 2), (1, 7)):
                os.kill(os.getpid(), signal.SIGKILL)
            step.commit()
            job.state["scales"].append(apply())
    job.log("scales", scales=job.state["scales"])
    return {name: tensor.cpu() for name, tensor in state["model"].state_dict().items()}


@pytest.mark.parametrize(
    "gpus", [0, pytest.param(1, marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs"))]
)
def test_a_gradient_scaler_keeps_in_step_through_an_overflow_and_kills(forked, tmp_path, gpus):
    # On CPU the third worker has no microbatch.
    result = elastic.run(
        train_in_half_precision, workers=3 - gpus, gpus=gpus, checkpoint=tmp_path / "root", save_every=5
    )
    (state, backward, apply), scales = half_precision(torch.device("cpu")), []
    for number in range(10):
        state["optimizer"].zero_grad()
        for first in (0, 4):
            backward([(8 * number + first + at) % 16 for at in range(4)], number, weight=0.5)
        scales.append(apply())
    assert scales[4] < scales[3] and scales[-1] > scales[0]
    assert logged(result, "scales") == [{"scales": scales}] * (3 - gpus)
    torch.testing.assert_close(result.value, state["model"].state_dict(), rtol=0, atol=2e-3)
    assert len(events_of(result, "worker lost")) == 2 and not events_of(result, "save failed")


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.last = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, x):
        return self.last(self.first(self.norm(x)) / self.temperature).square().mean()


def prepare(model, number):
    model.temperature.fill_(number + 2)
    model.first.requires_grad_(number != 2)


@pytest.mark.parametrize("deterministic", [False, True])
def test_buffers_and_frozen_parameters_follow_the_program(forked, deterministic):
    """Three microbatches on two workers, so the first worker has two."""
    torch.manual_seed(0)
    inputs, initial = torch.randn(12, 4), Tempered()

    def train(job):
        model = deepcopy(initial)
        job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        for step in job.steps(4, samples=12, global_batch=12, microbatch=4, shuffle=False):
            with step:
                optimizer.zero_grad(set_to_none=False)
                prepare(model, step.number)
                for indices in step.microbatches():
                    model(inputs[indices]).backward()
                step.commit()
                optimizer.step()
        job.log("statistics", mean=model.norm.running_mean.tolist())
        return model.state_dict()

    result = elastic.run(train, workers=2, deterministic=deterministic)
    model = deepcopy(initial)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(4):
        optimizer.zero_grad()
        prepare(model, number)
        for at, batch in enumerate(inputs.split(4)):
            (model(batch) / 3).backward()
            if at == (0 if deterministic else 1):
                kept = deepcopy(dict(model.named_buffers()))
        model.load_state_dict(kept, strict=False)
        optimizer.step()
    torch.testing.assert_close(result.value, model.state_dict())
    first, second = logged(result, "statistics")
    assert first == second


def test_generators_depend_on_the_seed_the_step_and_the_microbatch_alone(forked):
    def train(job):
        def draw(*place):
            job.log("drawn", place=[*place], numbers=[torch.rand(()).item(), np.random.rand(), random.random()])

        job.track(model=nn.Linear(1, 1))
        for step in job.steps(2, samples=6, global_batch=3, microbatch=1, shuffle=False):
            with step:
                draw(step.number, "before")
                for indices in step.microbatches():
                    draw(step.number, *indices)
                step.commit()
            draw(step.number, "after")

    def draws(**options):
        return {(*one["place"], *one["numbers"]) for one in logged(elastic.run(train, **options), "drawn")}

    alone = draws()
    assert len(alone) == 10 and draws(workers=2) == alone
    assert len({number for one in alone | draws(seed=1) for number in one[2:]}) == 60
