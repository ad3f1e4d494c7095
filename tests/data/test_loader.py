import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks
from waypost import DataLoader, MismatchError, UsageError


class Noisy:
    """Each sample is its index and one draw from each generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = [random.random(), np.random.normal(), torch.rand(()).item()]
        return torch.tensor([index, *noise], dtype=torch.float64)


def take(loader, count):
    return [batch.tolist() for batch in itertools.islice(loader.endless(), count)]


def joined(shares):
    """Global batches, from each rank's batches."""
    return [list(itertools.chain(*parts)) for parts in zip(*shares, strict=True)]


def resume_and_take(rank, state, count, **options):
    loader = DataLoader(Noisy(103), global_batch=10, seed=5, **options)
    if state is not None:
        loader.load_state_dict(state)
    return take(loader, count), loader.state_dict()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_global_batches_and_noise_equal_control_through_changes_of_world_size(num_workers):
    state, batches = None, []
    for world_size, count in [(4, 3), (2, 4), (3, 6), (4, 9)]:
        shares, states = zip(
            *run_ranks(world_size, resume_and_take, state, count, num_workers=num_workers), strict=True
        )
        state = states[0]
        assert all(other == state for other in states)
        batches += joined(shares)

    assert batches == resume_and_take(0, None, 22)[0]
    for epoch in (batches[:11], batches[11:]):
        assert sorted(sample[0] for batch in epoch for sample in batch) == list(range(103))


def test_stopping_twice_inside_the_third_epoch_keeps_the_order():
    state, batches = None, []
    for count in (24, 3, 13):
        taken, state = resume_and_take(0, state, count)
        batches += taken
    assert batches == resume_and_take(0, None, 40)[0]


def test_the_order_is_fixed_for_good():
    # A change here would make every saved position point at other samples.
    loader = DataLoader(range(8), global_batch=8, seed=3)
    assert take(loader, 2) == [[1, 4, 7, 0, 2, 5, 3, 6], [1, 5, 0, 3, 2, 6, 4, 7]]
    assert take(DataLoader(range(5), global_batch=3, shuffle=False), 3) == [[0, 1, 2], [3, 4], [0, 1, 2]]


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_loop_resumes_after_any_batch(drop_last):
    def train(state):
        loader = DataLoader(range(10), global_batch=4, drop_last=drop_last)
        if state is not None:
            loader.load_state_dict(state)
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                yield (epoch, batch.tolist()), loader.state_dict()
            yield (epoch, "evaluate"), loader.state_dict()

    events, states = zip(*train(None), strict=True)
    assert len(events) == 3 * (len(DataLoader(range(10), global_batch=4, drop_last=drop_last)) + 1)
    assert len(events) == (9 if drop_last else 12)
    for done, state in enumerate(states, 1):
        assert tuple(event for event, _ in train(state)) == events[done:]


def test_an_endless_iterator_resumes_after_an_epochs_last_batch():
    before, state = resume_and_take(0, None, 11)
    assert state == {"epoch": 0, "position": 103, "samples": 103, "seed": 5, "shuffle": True}
    assert before + resume_and_take(0, state, 2)[0] == resume_and_take(0, None, 13)[0]


def test_another_global_batch_continues_at_the_same_sample():
    first, second = DataLoader(range(20), global_batch=3), DataLoader(range(20), global_batch=5)
    seen = list(itertools.chain(*take(first, 2)))
    second.load_state_dict(first.state_dict())
    sizes = []
    for batch in second:
        seen += batch.tolist()
        sizes.append(second.current_global_batch)
    assert sizes == [5, 5, 4]
    assert [seen] == take(DataLoader(range(20), global_batch=20), 1)


def test_noise_differs_by_sample_epoch_seed_and_generator():
    epochs = [
        *take(DataLoader(Noisy(20), global_batch=20), 2),
        *take(DataLoader(Noisy(20), global_batch=20, seed=1), 1),
    ]
    draws = [draw for epoch in epochs for sample in epoch for draw in sample[1:]]
    assert len(set(draws)) == len(draws) == 180


def noisy_collate(samples):
    return torch.stack(samples) + random.random() + np.random.rand() + torch.rand(())


def test_loading_neither_reads_nor_moves_the_trainers_generators():
    def draws_after(count, seed):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        np.random.normal()  # leaves the second of a pair cached
        batches = take(DataLoader(Noisy(10), global_batch=4, collate_fn=noisy_collate), count)
        return batches, (random.random(), np.random.normal(), np.random.normal(), torch.rand(()).item())

    assert draws_after(7, seed=1)[1] == draws_after(0, seed=1)[1]
    assert draws_after(7, seed=1)[0] == draws_after(7, seed=2)[0]


def rewind_while_iterating(rank, options):
    loader = DataLoader(Noisy(103), global_batch=10, collate_fn=noisy_collate, **options)
    untouched = torch.get_rng_state()
    batches = loader.endless()
    next(batches)
    state = loader.state_dict()
    first = [next(batches).tolist() for _ in range(13)]
    loader.load_state_dict(state)
    again = [next(batches).tolist() for _ in range(13)]
    return state["position"], first, again, torch.equal(untouched, torch.get_rng_state())


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_prefetched_batches_are_not_counted_and_are_dropped_on_load(options):
    [(position, first, again, generator_untouched)] = run_ranks(0, rewind_while_iterating, options)
    assert position == 10
    assert first == again == take(DataLoader(Noisy(103), global_batch=10, collate_fn=noisy_collate), 14)[1:]
    assert generator_untouched


def test_a_batch_that_fails_is_not_skipped():
    dataset = {0: 0, 1: 1, 2: 2, 3: 3}
    loader = DataLoader(dataset, global_batch=1, shuffle=False)
    del dataset[1]
    with pytest.raises(KeyError):
        take(loader, 2)
    dataset[1] = 1
    assert take(loader, 3) == [[1], [2], [3]]


def read_in_pairs(rank):
    group, _ = dist.new_subgroups(2)
    return take(DataLoader(range(5), global_batch=5, shuffle=False, group=group), 1)


def test_a_group_decides_the_shares():
    assert run_ranks(4, read_in_pairs) == [[[0, 1, 2]], [[3, 4]]] * 2


Pair = collections.namedtuple("Pair", ["tokens", "label"])


def empty_share(dataset, collate_fn=None):
    loader = DataLoader(dataset, global_batch=1, rank=1, world_size=2, collate_fn=collate_fn)
    batch = next(iter(loader))
    assert loader.current_global_batch == 1
    return batch


def test_an_empty_share_keeps_the_batchs_structure():
    batch = empty_share([{"pair": Pair(torch.ones(3, dtype=torch.int16), 7), "name": "a", "single": (torch.ones(1),)}])
    assert (batch["pair"].tokens.shape, batch["pair"].tokens.dtype) == ((0, 3), torch.int16)
    assert batch["pair"].label.shape == (0,)
    assert batch["name"] == []
    assert batch["single"][0].shape == (0, 1)
    assert empty_share([torch.ones(3)], list) == []


@dataclasses.dataclass
class TimeFirst:
    tokens: np.ndarray
    count: int
    padding: int
    mask: None = None


def test_an_empty_share_finds_the_batch_axis():
    batch = empty_share([np.ones(3)], lambda samples: TimeFirst(np.stack(samples, axis=1), 3 * len(samples), -100))
    assert (batch.tokens.shape, batch.count, batch.padding, batch.mask) == ((3, 0), 0, -100, None)


def test_an_opaque_batch_cannot_be_empty():
    with pytest.raises(UsageError, match="drop_last"):
        empty_share([1], lambda samples: object())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples": 11}, "samples was 11 and is now 10"),
        ({"seed": 1}, "seed was 1 and is now 0"),
        ({"shuffle": False}, "shuffle was False and is now True"),
        ({"position": 11}, "outside"),
        ({"epoch": -1}, "outside"),
        ({"position": None}, "not a waypost.DataLoader's"),
    ],
)
def test_a_position_in_another_order_is_refused_and_changes_nothing(change, message):
    loader = DataLoader(range(10), global_batch=2)
    before = loader.state_dict()
    for method in (loader.check_state_dict, loader.load_state_dict):
        with pytest.raises(MismatchError, match=message):
            method({**before, "epoch": 2, "position": 4, **change})
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": []}, "empty"),
        ({"dataset": iter([1])}, "__getitem__"),
        ({"dataset": torch.utils.data.ChainDataset([])}, "__getitem__"),
        ({"global_batch": 0}, "global_batch"),
        ({"global_batch": 2.0}, "global_batch"),
        ({"global_batch": 11, "drop_last": True}, "no batch"),
        ({"seed": -1}, "seed"),
        ({"rank": 0}, "together"),
        ({"rank": 2, "world_size": 2}, "outside"),
        ({"group": "data"}, "process group"),
        ({"collate_fn": "stack"}, "callable"),
        ({"num_workers": -1}, "num_workers"),
        ({"persistent_workers": True}, "num_workers"),
        ({"timeout": 5}, "num_workers"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        DataLoader(**{"dataset": range(10), "global_batch": 2, **arguments})


def test_a_loop_that_stops_after_len_batches_gets_every_epoch():
    ended, left = (DataLoader(range(10), global_batch=4) for _ in range(2))
    for epoch in range(3):
        left.sampler.set_epoch(epoch)
        assert [it.tolist() for it in itertools.islice(left, len(left))] == [it.tolist() for it in ended]
    # A loop that reads a few batches at a time learns from this that the last epoch is over.
    assert (list(left), left.epoch) == ([], 3)
