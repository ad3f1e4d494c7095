"""A small Llama on real text, whose workers go wrong as a `Plan` says, and the same training without waypost."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.demo.llama import layer_factories, next_byte_loss
from waypost.demo.text import passages
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import open_storage

BATCH, MICROBATCH, LENGTH, RATE = 16, 4, 32, 3e-3
FAULTS = ("NaN output", "infinite gradient", "large gradient")
# What is wrong with this process in the present step. Hooks inside the model read it.
_fault = None


@dataclass(frozen=True)
class Plan:
    steps: int
    mode: str = "loop"
    folder: Path | None = None  # where a worker that goes wrong leaves its pid, under the number of the step
    faults: dict = field(default_factory=dict)  # by step, a rank and one of FAULTS; each strikes once
    flipping: tuple | None = None  # a step and a rank, whose process flips a low bit from then on
    poisoned: tuple = ()  # steps whose batch gives NaN on any worker
    surge: range = range(0)  # steps whose learning rate is 300 times too high


def rows_of(text, indices):
    # A fixed stride in place of a shuffle, so that the plain loops need nothing of waypost's to get the same order.
    rows = text[torch.tensor(indices) * 7919 % len(text)]
    return rows[:, :-1], rows[:, 1:]


def factories():
    def make(number, factory):
        torch.manual_seed(number)
        layer = factory()
        layer.register_forward_hook(_spoil)
        return layer

    return [partial(make, *pair) for pair in enumerate(layer_factories(width=32, depth=2))]


def _spoil(layer, inputs, output):
    if _fault == "NaN output":
        return output * float("nan")
    if _fault in FAULTS:
        output.register_hook(partial(torch.mul, other=1e6 if _fault == "large gradient" else float("inf")))
    elif _fault == "flip" and not hasattr(weight := next(layer.parameters()), "flipping_hook"):
        weight.flipping_hook = weight.register_hook(_flipped)
    return output


def _flipped(gradient):
    """The lowest bit of the largest element, since that of a zero would be lost in the next sum."""
    bits = gradient.clone().flatten().view(torch.int32)
    bits[gradient.abs().argmax()] ^= 1
    return bits.view(torch.float32).view_as(gradient)


def _arm(plan, number, job):
    global _fault
    if _fault == "flip":
        return
    _fault = "NaN output" if number in plan.poisoned else None
    rank, kind = plan.faults.get(number, (None, None))
    if plan.flipping and plan.flipping[0] == number:
        rank, kind = plan.flipping[1], "flip"
    if rank is not None and job.rank == rank % job.world_size:
        with suppress(FileExistsError), (plan.folder / str(number)).open("x") as file:
            file.write(str(os.getpid()))
            _fault = kind


def _step(plan, number, optimizer):
    for group in optimizer.param_groups:
        group["lr"] = RATE * (300 if number in plan.surge else 1)
    optimizer.step()


def elastic_program(plan, job):
    """Returns the last weights."""
    text, model = passages(LENGTH), None
    if plan.mode == "pipeline":
        pipe = job.pipeline(factories(), loss=next_byte_loss, optimizer=torch.optim.AdamW, stages=2)
        optimizer = pipe.optimizer
    else:
        model = torch.nn.Sequential(*(make() for make in factories()))
        if plan.mode == "sharded":
            fully_shard(model, mesh=job.mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        job.track(model=model, optimizer=optimizer)
    samples = plan.steps * BATCH
    for step in job.steps(plan.steps, samples=samples, global_batch=BATCH, microbatch=MICROBATCH, shuffle=False):
        with step:
            _arm(plan, step.number, job)
            optimizer.zero_grad()
            if model is None:
                pipe.forward_backward(step, partial(rows_of, text))
            for indices in step.microbatches() if model else ():
                inputs, targets = rows_of(text, indices)
                (loss := next_byte_loss(model(inputs), targets)).backward()
                step.record(loss=loss)
            step.commit()
            _step(plan, step.number, optimizer)
    weights = model.state_dict() if model else pipe.state_dict() or {}
    return {name: value.full_tensor() if plan.mode == "sharded" else value for name, value in weights.items()}


def guarded_loop(plan, root):
    """The plan's poison and surge under `ckpt.steps`. Returns the last weights, and the guard's record."""
    text, model = passages(LENGTH), torch.nn.Sequential(*(make() for make in factories()))
    optimizer = torch.optim.AdamW(model.parameters())
    with waypost.Checkpointer(root, {"model": model, "optimizer": optimizer}, keep=3) as ckpt:
        for number in ckpt.steps(plan.steps, save_every=500):
            _arm(plan, number, None)
            if ckpt.check(loss=_backward(model, text, number)):
                _step(plan, number, optimizer)
    return model.state_dict(), locate(open_storage(root))[1].manifest.lineage


def plain_loop(plan):
    """The truth: one process with no guard, which leaves the poisoned batches out. Returns the last weights."""
    text, model = passages(LENGTH), torch.nn.Sequential(*(make() for make in factories()))
    optimizer = torch.optim.AdamW(model.parameters())
    for number in range(plan.steps):
        if number not in plan.poisoned:
            _backward(model, text, number)
            _step(plan, number, optimizer)
    return model.state_dict()


def _backward(model, text, number):
    """Adds the four microbatches in pairs, which is the order of `deterministic=True`. Returns the mean loss."""
    losses, gradients = [], []
    for first in range(number * BATCH, (number + 1) * BATCH, MICROBATCH):
        inputs, targets = rows_of(text, [*range(first, first + MICROBATCH)])
        losses.append(next_byte_loss(model(inputs), targets))
        gradients.append(torch.autograd.grad(losses[-1], [*model.parameters()]))
    for parameter, a, b, c, d in zip(model.parameters(), *gradients, strict=True):
        parameter.grad = ((a + b) + (c + d)) / 4
    return sum(losses).detach() / 4


@torch.no_grad()
def loss_of(weights):
    """The loss on 1,000 passages from all over the text."""
    model = torch.nn.Sequential(*(layer() for layer in layer_factories(width=32, depth=2)))
    model.load_state_dict(weights)
    inputs, targets = rows_of(passages(LENGTH), [*range(-1000, 0)])
    return next_byte_loss(model(inputs), targets).item()
