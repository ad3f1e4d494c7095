"""Going back to a saved position and forward to a mark, as a rollback does, and naming the samples of a step."""

import json
import random
import re

import pytest
import torch

from tests.data.streaming import all_numbers, flat, loader_of, numbers, read_numbers, step_together, take
from tests.ranks import run_ranks
from waypost import MismatchError, Shards, UsageError
from waypost.checkpoint.state.sources import sources_in
from waypost.data.loader import feed_of
from waypost.elastic.worker.batches import BatchSchedule, LoadedBatches

STREAM = numbers((40, 0, 7, 33, 1, 22)), {"lanes": 3, "shuffle_buffer": 12}
both = pytest.mark.parametrize(("data", "options"), [(range(103), {}), STREAM], ids=["indexed", "stream"])


def named_by(text, loader):
    """The samples that a description names."""
    pieces = re.findall(r"epoch (\d+) positions (\d+):(\d*)", text)
    return flat(loader.samples(int(epoch), int(start), int(stop) if stop else None) for epoch, start, stop in pieces)


@both
@pytest.mark.parametrize("more", [{}, {"drop_last": True}, {"num_workers": 2, "persistent_workers": True}])
def test_a_live_iterator_follows_restores_and_skips(data, options, more):
    control = loader_of(data, **options, drop_last="drop_last" in more)
    states, marks, batches = [], [], []
    for _ in range(45):
        states.append(control.state_dict())
        marks.append(json.dumps(control.mark()))
        batches += take(control, 1)
    loader, chance = loader_of(data, **options, **more), random.Random(0)
    live = loader.endless()
    for _ in range(25):
        back, forward = sorted(chance.choices(range(40), k=2))
        loader.load_state_dict(states[back])
        assert next(live) == batches[back]
        loader.skip_to(json.loads(marks[forward]))
        at = max(forward, back + 1)
        assert [next(live) for _ in range(3)] == batches[at : at + 3]
        assert loader.state_dict() == states[at + 3]


@both
def test_an_epochs_iterator_ends_with_the_epoch_that_it_was_moved_to(data, options):
    control, loader = loader_of(data, **options), loader_of(data, num_workers=1, **options)
    take(control, 8)
    state, rest = control.state_dict(), list(control)
    take(loader, 14)
    live = iter(loader)
    next(live)
    loader.load_state_dict(state)
    assert (list(live), loader.mark()) == (rest, (1, 0))


@pytest.mark.parametrize("data", [range(103), numbers()], ids=["indexed", "stream"])
def test_a_mark_is_met_exactly_under_another_global_batch(data):
    control, loader = loader_of(data), loader_of(data, global_batch=7, drop_last=True)
    take(control, 3)
    loader.skip_to(control.mark())
    assert flat(take(loader, 10)) == flat(take(control, 7))


def test_skipping_collates_nothing_and_reads_no_epoch_in_between():
    read = []
    stream = Shards([(0, 320)], lambda shard: (read.append(it) or it for it in read_numbers(shard)))
    loader = loader_of(stream, shuffle=False, collate_fn=pytest.fail)
    loader.skip_to((1000, 20))
    assert loader.mark() == (1000, 20)
    assert len(read) <= 64


def test_a_mark_after_the_end_of_a_stream_that_has_lost_a_line_leads_to_the_next_epoch():
    loader = loader_of(numbers([25]), shuffle=False)
    loader.skip_to((0, 26))
    assert (take(loader, 1), loader.mark()) == ([all_numbers([10])], (1, 10))


@both
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("accumulation", [1, 4, 13])
def test_a_description_leads_back_to_the_samples_of_a_step(data, options, accumulation, drop_last):
    loader = loader_of(data, drop_last=drop_last, **options)
    live, later = loader.endless(), loader_of(data, **options)
    for _ in range(24 // accumulation):
        mark = loader.mark()
        assert loader.describe_since(mark) == ""
        samples = flat(next(live) for _ in range(accumulation))
        text, state = loader.describe_since(mark), loader.state_dict()
        assert named_by(text, later) == named_by(text, loader) == samples
        assert loader.state_dict() == state


def test_a_description_lists_the_first_indices():
    loader = loader_of(range(100), global_batch=4)
    (batch,) = take(loader, 1)
    assert loader.describe_since((0, 0)) == f"epoch 0 positions 0:4 (indices {str(batch)[1:-1]})"
    batch += flat(take(loader, 9))
    assert loader.describe_since((0, 0)) == f"epoch 0 positions 0:40 (indices {str(batch[:32])[1:-1]}, ...)"
    loader.skip_to((500, 8))
    assert loader.describe_since((0, 0)).endswith("...); and on to epoch 500 position 8")


class Noisy:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index + torch.rand(()).item()


def test_samples_come_back_with_their_noise_and_leave_the_generators_alone():
    loader = loader_of(Noisy())
    batches, before = take(loader, 4), torch.get_rng_state()
    assert loader.samples(1, 10) == batches[3]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("mark", [None, 3, (1,), (0, -1), (0.5, 1), "12", (2**32, 0)])
def test_what_is_not_a_mark_is_refused(mark):
    with pytest.raises(UsageError, match=r"DataLoader: (a mark|epoch|position) "):
        loader_of(range(9)).skip_to(mark)


def test_a_mark_outside_the_dataset_is_refused():
    with pytest.raises(MismatchError, match="position 10 lies outside a dataset of 9"):
        loader_of(range(9)).skip_to((0, 10))


def test_a_states_loaders_are_found_by_name():
    class Wrapper:
        def __getattr__(self, name):
            return print

    train, other = loader_of(range(9)), loader_of(numbers())
    state = {"model": torch.nn.Linear(1, 1), "data": train, "more": {"mix": [other]}, "wrapper": Wrapper()}
    assert sources_in(state) == {"data": train, "more/mix/0": other}


@both
@pytest.mark.parametrize("num_workers", [0, 2])
def test_elastic_workers_swap_spans_go_back_and_leave_steps_out(data, options, num_workers):
    control = loader_of(data, **options)
    states, batches = zip(*[(control.state_dict(), *take(control, 1)) for _ in range(40)], strict=True)
    workers = [loader_of(data, num_workers=num_workers, **options) for _ in range(2)]
    usual, chance = [[range(3), range(3, 5)], [range(5, 10)]], random.Random(1)
    for _ in range(10):
        back, left_out = chance.randrange(20), chance.randrange(15)
        for worker in workers:
            worker.load_state_dict(states[back])
        assert step_together(workers, usual) == batches[back]
        for worker in workers:
            LoadedBatches(worker).skip(left_out)
        at = back + 1 + left_out
        assert named_by(LoadedBatches(workers[0]).describe(), control) == batches[at]
        assert flat(flat(feed_of(it).load(spans) for it, spans in zip(workers, usual, strict=True))) == batches[at]
        assert step_together(workers[::-1], usual) == batches[at]
        assert step_together(workers, usual) == batches[at + 1]
        assert [worker.state_dict() for worker in workers] == [states[at + 2]] * 2


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("samples", [5, 30])
def test_a_loader_shows_the_samples_of_a_loop_that_has_only_indices(samples, shuffle):
    schedule, loader = BatchSchedule(samples, 12, 4, shuffle, 3), loader_of(range(samples), seed=3, shuffle=shuffle)
    for step in range(6):
        assert named_by(schedule.describe(step), loader) == flat(schedule.indices(step, at) for at in range(3))


def roll_back_on_ranks(rank):
    opened, found = set(), []
    stream = Shards(list(enumerate([30] * 8)), lambda shard: opened.add(shard[0]) or read_numbers(shard))
    for data, options in [(range(103), {"num_workers": 1}), (stream, {"lanes": 8, "global_batch": 16})]:
        loader = loader_of(data, **options)
        live, start = loader.endless(), loader.state_dict()
        loader.skip_to((0, 5 * options.get("global_batch", 10)))
        first_opened, batches = {*opened}, [next(live) for _ in range(20)]
        mark = loader.mark()
        loader.load_state_dict(start)
        batches.append(next(live))
        loader.skip_to(mark)
        if not rank:
            loader.samples(*mark, mark[1] + 1)
        found.append(batches + [next(live) for _ in range(12)])
    return found, first_opened


def test_ranks_roll_back_together_and_each_reads_only_its_own_lanes_to_skip():
    (first, first_opened), (second, second_opened) = run_ranks(2, roll_back_on_ranks)
    assert len(first_opened) == len(second_opened) == 4
    controls = loader_of(range(103)), loader_of(numbers([30] * 8), lanes=8, global_batch=16)
    for control, *shares in zip(controls, first, second, strict=True):
        batches = take(control, 37)
        assert list(map(flat, zip(*shares, strict=True))) == [*batches[5:25], batches[0], *batches[25:]]
