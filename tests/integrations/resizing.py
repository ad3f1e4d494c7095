"""What the tests of a change of size share. A run is a series of lives, and a life a list of `Step`s on each rank."""

import json
from itertools import pairwise
from typing import NamedTuple

import pytest
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR
from torch.utils.data import IterableDataset, get_worker_info

from tests.elastic.jobs import RunningJob
from tests.elastic.training import wait_until
from tests.ranks import run_ranks
from waypost.elastic.protocol.questions import AskScale

SAMPLES = 50
# Schedules of `n` steps, whose rate at many a step is also that of one with another length.
SHAPES = {
    "flat, then falling": lambda optimizer, n: LambdaLR(optimizer, lambda step: min(max(5 * (1 - step / n), 0), 1)),
    "stairs": lambda optimizer, n: LambdaLR(optimizer, lambda step: 1 if step < n * 0.7 else 0.1),
    "fixed warm-up": lambda optimizer, n: LambdaLR(optimizer, lambda step: max(min(step / 8, (n - step) / (n - 8)), 0)),
    "two functions": lambda optimizer, n: SequentialLR(
        optimizer,
        [LambdaLR(optimizer, lambda step: (step + 1) / (n // 5)), LambdaLR(optimizer, lambda step: 1 - step / n)],
        [n // 5],
    ),
    "a function, then settings": lambda optimizer, n: SequentialLR(
        optimizer,
        [LambdaLR(optimizer, lambda step: (step + 1) / (n // 5)), CosineAnnealingLR(optimizer, n - n // 5)],
        [n // 5],
    ),
    "fixed settings, then a function": lambda optimizer, n: SequentialLR(
        optimizer, [LinearLR(optimizer, 0.5, 1, 2), LambdaLR(optimizer, lambda step: max(1 - step / (n - 2), 0))], [2]
    ),
}


class Step(NamedTuple):
    epoch: int
    samples: list
    rate: float


class Stop(Exception):
    pass


class Numbers(IterableDataset):
    """The same stream on every rank, of which each worker takes a part."""

    def __init__(self, make=int):
        self.make = make

    def __iter__(self):
        worker = get_worker_info()
        return map(self.make, range(worker.id, SAMPLES, worker.num_workers) if worker else range(SAMPLES))


def joined(ranks):
    """The steps of all ranks as one list, each with the samples of all."""
    return [
        Step(steps[0].epoch, sorted(sample for step in steps for sample in step.samples), round(steps[0].rate, 9))
        for steps in zip(*ranks, strict=True)
    ]


def epochs_of(steps):
    return [[step.samples for step in steps if step.epoch == epoch] for epoch in range(steps[-1].epoch + 1)]


def assert_each_sample_once(steps, *, dropped=0):
    """Only an epoch's last step may repeat samples, as padding, and at most `dropped` may be left out."""
    for epoch in epochs_of(steps):
        earlier = [sample for step in epoch[:-1] for sample in step]
        assert len(set(earlier)) == len(earlier), epoch
        assert set(epoch[-1]) - set(earlier), epoch
        assert len({*earlier, *epoch[-1]}) >= SAMPLES - dropped, epoch


def assert_falls_to_the_end(steps, slack=1.01):
    """A linear schedule goes on from where it was, and would reach 0 just after the last step."""
    rates = [step.rate / steps[0].rate for step in steps]
    assert 0 < rates[-1] < slack * (rates[-2] - rates[-1]), rates
    assert all(-0.05 < before - after < 0.2 for before, after in pairwise(rates)), rates


def assert_same_rates(steps, truth, case=None):
    assert [step.rate for step in steps] == pytest.approx([step.rate for step in truth], abs=1e-8), case


def _lives(rank, train, runs):
    return {name: train(**options) for name, options in runs.items()}


def on(ranks, train, runs):
    """Call `train(**options)` for each of `runs` in turn, on one set of ranks, and give its joined steps by name."""
    found = run_ranks(ranks if ranks > 1 else 0, _lives, train, runs, timeout=280)
    return {name: joined([each[name] for each in found]) for name in runs}


def through_a_resize(train, folder, before, after, **options):
    """The steps of an elastic job that goes from `before` workers to `after` at its third step."""

    def program(job):
        def note(step):
            with open(folder / f"steps-{job.world_size}-{job.rank}", "a") as file:
                print(json.dumps(step), file=file)
            if job.world_size == before and len(lines(before, job.rank)) == 3:
                job.log("waiting")
                wait_until((folder / "go").exists)

        train(job.checkpoint, note=note, **options)

    def lines(ranks, rank):
        return (folder / f"steps-{ranks}-{rank}").read_text().splitlines()

    with RunningJob(program, folder, mode="restart", checkpoint=folder / "root", workers=(1, 2)) as job:
        job.wait_for("user")
        job.ask(AskScale(after))
        job.wait_for("scaled")
        (folder / "go").touch()
        job.result()
    lives = ([[Step(*json.loads(it)) for it in lines(size, rank)] for rank in range(size)] for size in (before, after))
    return [step for life in lives for step in joined(life)]
