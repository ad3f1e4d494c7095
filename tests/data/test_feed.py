"""A loader's feed, used as a loop does whose workers come, go and change their shares."""

import functools
import gc
import itertools
import multiprocessing
import random

import pytest
import torch

from tests.data.streaming import flat, loader_of, numbers, read_numbers, step_together, take
from waypost import Shards
from waypost.data.loader import feed_of


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(("data", "options"), [(range(103), {}), (numbers(), {"lanes": 5, "shuffle_buffer": 30})])
def test_any_shares_aborts_and_lost_reports_give_the_plain_loops_batches(data, options, num_workers):
    def newcomer(state):
        return loader_of(data, state, num_workers=num_workers, **options)

    chance, control = random.Random(0), loader_of(data, **options)
    workers = [newcomer(None) for _ in range(3)]
    spans = [range(start, start + 2) for start in range(0, 10, 2)]
    for step in range(100):
        if step % 40 == 39:
            workers[chance.randrange(3)] = newcomer(workers[0].state_dict())
        if step % 3 == 0:
            cuts = [0, *sorted(chance.choices(range(6), k=2)), 5]
        if chance.random() < 0.3:
            for batch in feed_of(chance.choice(workers)).load(spans[chance.randrange(5) :], ahead=step % 2 == 0):
                batch.clear()
        shares = [spans[start:stop] for start, stop in itertools.pairwise(cuts)]
        assert step_together(workers, shares, lose=[chance.randrange(9)]) == take(control, 1)[0]
        assert [worker.state_dict() for worker in workers] == [control.state_dict()] * 3


def test_with_reports_a_worker_reads_only_the_start_of_other_lanes():
    read = [[] for _ in range(4)]

    def worker(log):
        stream = Shards(
            [(number, 200) for number in range(8)], lambda it: (log.append(x) or x for x in read_numbers(it))
        )
        return loader_of(stream, global_batch=8, lanes=4, shuffle_buffer=32)

    workers = list(map(worker, read))
    samples = flat(step_together(workers, [[range(2 * n, 2 * n + 2)] for n in range(4)]) for _ in range(200))
    assert len(set(samples)) == 1600
    assert [len(log) for log in read] == [400 + 3 * 32] * 4
    assert len(feed_of(workers[0]).report()) < 100


def test_a_step_that_is_done_again_gets_samples_that_collation_has_not_changed():
    stream = Shards([0], lambda _: ({"x": x} for x in range(9)))
    feed = feed_of(loader_of(stream, shuffle=False, collate_fn=lambda samples: [it.pop("x") for it in samples]))
    assert list(feed.load([range(2)])) == list(feed.load([range(2)])) == [[0, 1]]


@pytest.mark.parametrize(("data", "options"), [(range(999), {}), (numbers(), {"lanes": 2})])
def test_a_loader_in_a_reference_cycle_tells_its_workers_to_end(data, options, monkeypatch):
    """Otherwise torch waits for each of them in vain, and then terminates it."""
    before, terminated = set(multiprocessing.active_children()), []
    cycle = [loader_of(data, num_workers=2, **options)]
    take(cycle[0], 2)
    workers = set(multiprocessing.active_children()) - before
    for worker in workers:
        monkeypatch.setattr(worker, "terminate", functools.partial(terminated.append, worker))
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 60)
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert ([worker.exitcode for worker in workers], terminated) == ([0, 0], [])
