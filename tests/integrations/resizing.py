"""What the tests of a change of size share. A run is a series of lives, and a life a list of `Step`s on each rank."""

from itertools import pairwise
from typing import NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

SAMPLES = 50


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
