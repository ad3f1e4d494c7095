"""A stream in the state resumes where it was, or is refused before its first batch."""

from itertools import islice

import pytest
from torch.utils.data import ChainDataset, DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost

REFUSED = "data/0 is read by the workers of a DataLoader"


class Numbers(IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def take(loader, count):
    return [int(batch) for batch in islice(loader, count)]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("wrap", [lambda stream: stream, lambda stream: ChainDataset([stream])], ids=["bare", "chain"])
def test_workers_are_refused_whether_the_loader_is_made_before_or_after(tmp_path, kind, wrap):
    state = {"data": [Numbers()]}
    with waypost.Checkpointer(tmp_path, state):
        loader = kind(wrap(state["data"][0]), num_workers=1)
        with pytest.raises(waypost.StateError, match=REFUSED):
            iter(loader)
    with pytest.raises(waypost.StateError, match=REFUSED):
        waypost.Checkpointer(tmp_path, state)


def test_a_one_shot_save_finds_an_iterator_whose_loader_is_gone(tmp_path):
    state = {"data": [Numbers()]}
    batches = iter(DataLoader(state["data"][0], num_workers=1))
    next(batches)
    with pytest.raises(waypost.StateError, match=REFUSED):
        waypost.save(tmp_path, state)


def test_other_streams_and_later_loops_may_have_workers(tmp_path):
    stream = Numbers()
    with waypost.Checkpointer(tmp_path, {"data": stream}) as checkpointer:
        assert take(DataLoader(Numbers(), num_workers=1), 2) == [1, 2]
    assert take(DataLoader(checkpointer.state["data"], num_workers=1), 2) == [1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_resumes_without_workers_or_in_a_stateful_loader(tmp_path, workers):
    def run():
        state = {"data": Numbers()}
        if workers:
            loader = state["loader"] = StatefulDataLoader(state["data"], num_workers=workers)
        else:
            loader = DataLoader(state["data"])
        with waypost.Checkpointer(tmp_path, state) as checkpointer:
            checkpointer.restore()
            seen = take(loader, 3)
            checkpointer.save(seen[-1])
        return seen

    assert run() + run() == [1, 2, 3, 4, 5, 6]
