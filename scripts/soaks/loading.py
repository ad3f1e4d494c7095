"""Real forked loader workers for the programs of the soaks."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader


def ones(workers: int, epoch_length: int) -> Iterator[torch.Tensor]:
    """Endless batches that hold a 1. Each epoch forks new workers, whatever waypost's threads have open just then."""
    # With a generator of its own, the loader draws nothing from the one that the soaks check.
    options = {"num_workers": workers, "multiprocessing_context": "fork", "generator": torch.Generator()}
    loader = DataLoader(torch.ones(epoch_length, dtype=torch.int32), **options)
    while True:
        yield from loader
