"""Measure the guard against bad steps: what it catches, its false alarms, and what it costs a loop or a trainer.

`scripts/benchmark elastic --parts guarded` has its cost in an elastic job.
"""

import argparse
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import torch
from torch.nn.parallel import DistributedDataParallel

import waypost
from scripts.benchmarks.elastic_training import Large
from scripts.benchmarks.measure import in_fresh_process, judge, show, timed
from scripts.soaks.guard import programs, trials
from tests.ranks import run_ranks

SEED, FAULTS, HEALTHY_STEPS, DIVERGING_STEPS, TIMED_STEPS = 0, 100, 10_000, 600, 384
# Enough for one of the copies that the guard makes every 128 steps.
ADAPTER_STEPS = 136
_ALL_MODES = ("plain", *trials.MODES)


def faults(folder: Path) -> None:
    """NaN and large values on one worker, and a worker that flips one low bit."""
    for mode in trials.MODES:
        found = trials.strike_workers(mode, folder, SEED, FAULTS)
        judge(f"{mode}: caught, with the right worker named", min(found.caught, found.named), "", FAULTS, at_least=True)
        judge(f"{mode}: ends on an undisturbed loop's bits", found.is_exact, "", 1, at_least=True)
        judge(f"{mode}: audits until the flips are named", trials.flip_bits(mode, folder, SEED) or torch.inf, "", 1)


def poison(folder: Path) -> None:
    """Three batches that give NaN on any worker."""
    for mode in _ALL_MODES:
        is_exact = trials.poison_batches(mode, folder, SEED)
        judge(f"{mode}: equals a loop that leaves them out", is_exact, "", 1, at_least=True)


def divergence(folder: Path) -> None:
    """The last loss after five steps at 300 times the learning rate."""
    for mode in _ALL_MODES:
        healthy, lost, guarded = trials.diverge(mode, folder, SEED, DIVERGING_STEPS)
        show(f"{mode}: the last loss", guarded, "", f"a healthy run {healthy:.3f}, with no guard {lost:.3f}")


def healthy(folder: Path) -> None:
    """10,000 steps of a small Llama on the Python reference."""
    truth = programs.plain_loop(programs.Plan(HEALTHY_STEPS))
    for mode in ("plain", "loop"):
        weights, rollbacks = trials.train(programs.Plan(HEALTHY_STEPS, mode), folder, workers=2)
        judge(f"{mode}: rollbacks", rollbacks, "", 0)
        judge(f"{mode}: ends on an unguarded loop's bits", trials.are_equal(weights, truth), "", 1, at_least=True)


def overhead(folder: Path) -> None:
    """A Llama of 3 million parameters on two DDP ranks. Loops with and without the guard take turns, step by step."""
    without, guarded = run_ranks(2, _mean_step_times, folder, timeout=1800)[0]
    show("a step with guard=False and no check", without, "s")
    judge("added by the guard and check", 100 * (guarded / without - 1), "%", 2)


def _mean_step_times(rank: int, folder: Path) -> list[float]:
    loops = [_train(rank, folder / name, is_guarded) for name, is_guarded in (("without", False), ("guarded", True))]
    times = [[timed(loop.__next__) for loop in loops] for _ in range(TIMED_STEPS)]
    for loop in loops:
        list(loop)
    return [fmean(column[8:]) for column in zip(*times, strict=True)]


def _train(rank: int, root: Path, is_guarded: bool) -> Iterator[None]:
    task = Large()
    model = DistributedDataParallel(task.model, gradient_as_bucket_view=True)
    with waypost.Checkpointer(root, {"model": model, "optimizer": task.optimizer}) as ckpt:
        for step in ckpt.steps(TIMED_STEPS, save_every=500, guard=is_guarded):
            # Each turn waits for its own snapshot, which would otherwise be copied at the other loop's expense.
            ckpt.wait()
            yield
            first = (2 * step + rank) * 8
            (loss := task.loss(model, [*range(first, first + 8)])).backward()
            if not is_guarded or ckpt.check(loss=loss):
                task.optimizer.step()
            task.optimizer.zero_grad()


def adapters(folder: Path) -> None:
    """The same Llama in one process, under the Trainer and Lightning. Runs with and without the guard take turns."""
    from scripts.benchmarks.guard_adapters import TRAININGS, mean_step_times

    for name in TRAININGS:
        without, guarded = in_fresh_process(mean_step_times, name, folder, ADAPTER_STEPS)
        show(f"{name}: a step with guard=False", without, "s")
        judge(f"{name}: added by the guard", 100 * (guarded / without - 1), "%", 2)


PARTS = {part.__name__: part for part in (faults, poison, divergence, healthy, overhead, adapters)}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark guard", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    torch.set_num_threads(1)  # as on the workers, whose bits are compared with this process's
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # as under Ray, or each closed store prints a C++ stack
    logging.getLogger("waypost").setLevel(logging.ERROR)
    for name in parser.parse_args(arguments).parts:
        print(f"{name}: {PARTS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder))
