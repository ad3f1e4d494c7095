"""The state that a program's own dataset keeps between epochs."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import waypost
from waypost.data.replay import LoaderState, check_resumable


class Stream(IterableDataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __iter__(self):
        return iter(self.files)


def test_orders_and_a_shared_epoch_are_restored_and_counts_are_left_alone():
    def make():
        return Stream(files=["a", "b", "c"], order=torch.arange(3), seen=np.zeros(3, int), _epoch=torch.tensor(0))

    saving, resuming = make(), make()
    own, other = LoaderState(DataLoader(saving)), LoaderState(DataLoader(resuming))
    saving.files.reverse()
    saving.order = saving.order.roll(1)
    saving._epoch += 2
    # The program has restored this one itself, to a later moment.
    resuming.seen += 5
    shared = resuming._epoch

    other.load(own.state(orders=True))

    assert (resuming.files, resuming.order.tolist(), shared.item()) == (["c", "b", "a"], [2, 0, 1], 2)
    assert resuming.seen.tolist() == [5, 5, 5]


def test_a_second_run_in_the_process_finds_the_first_order():
    stream = Stream(files=["a", "b", "c"])
    began = LoaderState(DataLoader(stream)).state(orders=True)
    stream.files.reverse()
    LoaderState(DataLoader(stream)).load(began)
    assert stream.files == ["a", "b", "c"]


def test_a_hub_stream_that_is_shuffled_with_no_seed_is_refused():
    def shuffled_and_mapped(seed):
        """Built as the `datasets` package builds it."""
        shuffle = SimpleNamespace(generator=np.random.default_rng(seed), ex_iterable=SimpleNamespace())
        return Stream(_ex_iterable=SimpleNamespace(ex_iterable=shuffle))

    check_resumable(DataLoader(copy.deepcopy(shuffled_and_mapped(7))))
    with pytest.raises(waypost.UsageError, match="with no seed"):
        check_resumable(DataLoader(shuffled_and_mapped(None)))
