"""What the pipeline benchmark trains: the demo's Llama with 6 blocks of width 256, which is 4.6M parameters."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from waypost import elastic
from waypost.demo.llama import layer_factories, next_byte_loss
from waypost.demo.text import passages
from waypost.elastic.driver import registry
from waypost.elastic.pipeline.reducer import StageReducer
from waypost.elastic.protocol.questions import AskScale, AskStatus

LENGTH, MICROBATCH, ROUND_STEPS = 64, 2, 5
_PATIENCE_SECONDS = 300

layers = partial(layer_factories, width=256, depth=6)
make_optimizer = partial(torch.optim.AdamW, lr=1e-3, fused=True)


def layer_bytes() -> list[int]:
    return [3 * sum(parameter.nbytes for parameter in make().parameters()) for make in layers()]


def _steps(job: elastic.Job, pipe: elastic.Pipeline, total: int, microbatches: int) -> Iterator[tuple[Any, Callable]]:
    """Each step, and what runs it, given what to do between its passes and its commit."""
    text = passages(LENGTH)
    for step in job.steps(total, samples=len(text), global_batch=microbatches * MICROBATCH, microbatch=MICROBATCH):

        def run(midway: Callable[[], object] = lambda: None, step: elastic.Step = step) -> None:
            with step:
                pipe.optimizer.zero_grad()
                pipe.forward_backward(step, lambda indices: (text[indices, :-1], text[indices, 1:]))
                midway()
                step.commit()
                pipe.optimizer.step()

        yield step, run


def beside_torch(job: elastic.Job, rounds: int, meeting: Path) -> list[tuple[float, float, float]]:
    """For each round after the first, a step's seconds: ours, torch's, and those of ours that go to the norms."""
    pipe = job.pipeline(layers(), loss=next_byte_loss, optimizer=make_optimizer, stages=2)
    found, torch_step, began, norms, squares = [], None, 0.0, [0.0], StageReducer.squared_norms

    def timed_squares(sums: StageReducer) -> dict[int, float]:
        norms[0] -= time.perf_counter()
        result = squares(sums)
        norms[0] += time.perf_counter()
        return result

    StageReducer.squared_norms = timed_squares
    for step, run in _steps(job, pipe, (rounds + 1) * ROUND_STEPS, 8):
        torch_step = torch_step or _torch_step(job.rank, pipe.stages[job.rank], meeting)
        run()
        if (step.number + 1) % ROUND_STEPS:
            continue
        dist.barrier()
        ours, began = time.perf_counter() - began, time.perf_counter()
        for _ in range(ROUND_STEPS):
            torch_step()
        dist.barrier()
        found.append(tuple(seconds / ROUND_STEPS for seconds in (ours, time.perf_counter() - began, norms[0])))
        began, norms[0] = time.perf_counter(), 0.0
    return found[1:]


def _torch_step(rank: int, stage: range, meeting: Path) -> Callable[[], None]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    module, rows = nn.Sequential(*(layers()[layer]() for layer in stage)), passages(LENGTH)[: 8 * MICROBATCH]
    schedule = Schedule1F1B(PipelineStage(module, rank, 2, torch.device("cpu")), 8, loss_fn=next_byte_loss)
    optimizer = make_optimizer(module.parameters())

    def step() -> None:
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(rows[:, :-1].contiguous())
        else:
            schedule.step(target=rows[:, 1:].contiguous(), return_outputs=False)
        optimizer.step()

    return step


def killed(job: elastic.Job, name: str, kills: Path, times: int) -> None:
    pipe = job.pipeline(layers(), loss=next_byte_loss, optimizer=make_optimizer, stages=3)

    def die() -> None:
        with open(kills, "a") as file:
            print(time.time(), file=file)
        os.kill(os.getpid(), signal.SIGKILL)

    for step, run in _steps(job, pipe, 2 * ROUND_STEPS * times + 2, 4):
        is_due = pipe.stage == 1 and step.number == 2 * ROUND_STEPS * (len(kills.read_text().split()) + 1)
        if is_due:
            _wait_for_workers(name, 4)
        run(die) if is_due else run()


def scaled(job: elastic.Job, name: str, sizes: tuple[int, ...]) -> None:
    pipe = job.pipeline(layers(), loss=next_byte_loss, optimizer=make_optimizer, stages=4)
    due = {ROUND_STEPS * (at + 1): size for at, size in enumerate(sizes)}
    for step, run in _steps(job, pipe, max(due) + 2, 4):
        if job.rank == 0 and step.number in due:
            registry.ask(name, AskScale(due[step.number], 1), _PATIENCE_SECONDS)
            _wait_for_workers(name, due[step.number])
        run()


def _wait_for_workers(name: str, count: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while sum(w["state"] in ("member", "spare") for w in registry.ask(name, AskStatus(), 60)["workers"]) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{count} workers have not started")
        time.sleep(0.1)
