"""The same data must give the same text, or a restart is refused. Other data must give another."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from waypost.integrations.fingerprint import fingerprint


class Augmented(Dataset):
    def __init__(self, shift):
        self.shift, self.unseeded, self.reader = shift, np.random.default_rng(), None

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.reader = os.getpid()
        return {"image": self.unseeded.random(3), "crop": random.random(), "label": index + self.shift}


class Stream(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        raise AssertionError("reading a stream may use it up")


KINDS = {
    "floats": lambda n: [{"labels": 5.0 * (-1) ** n}] * 16,
    "small labels": lambda n: TensorDataset(torch.full((50, 4), 1e9), torch.full((50,), n / 10)),
    "one text": lambda n: [f"text {index * (1 + n * (index == 123))}" for index in range(1000)],
    "tokens": lambda n: [{"input_ids": list(range(n, n + 20))}],
    "order": lambda n: Subset(TensorDataset(torch.arange(9.0)), [n, 1 - n, 2]),
    "augmented": Augmented,
    "stream": lambda n: Stream(f"shard-{n}"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_tells_other_data_from_the_same(kind):
    assert fingerprint(KINDS[kind](0)) == fingerprint(KINDS[kind](0)) != fingerprint(KINDS[kind](1))


def test_a_file_is_known_by_what_it_holds_and_not_by_its_folder(tmp_path):
    def of(folder, text):
        (tmp_path / folder).mkdir()
        (path := tmp_path / folder / "train.txt").write_text(text)
        return fingerprint(Stream(str(path))), fingerprint(Stream(path)), fingerprint([{"path": str(path)}])

    first, copied, other = of("job-1", "wiki"), of("job-2", "wiki"), of("job-3", "book")
    assert first == copied and not {*first} & {*other}


def test_another_machines_rounding_does_not_count():
    values = torch.arange(4000.0).view(-1, 8).sin()
    rounded = torch.where(values > 0.5, values.nextafter(torch.tensor(2.0)), values)
    assert fingerprint(TensorDataset(values)) == fingerprint(TensorDataset(rounded))


def test_training_reads_what_it_would_have_read():
    def states():
        return random.getstate(), torch.get_rng_state().tolist(), dataset.unseeded.bit_generator.state

    dataset = Augmented(0)
    before = states()
    in_worker = fingerprint(dataset, DataLoader(dataset, num_workers=2))
    assert dataset.reader is None
    assert fingerprint(dataset) == in_worker
    assert states() == before
