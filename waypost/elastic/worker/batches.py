"""Which samples make up each step and microbatch, at any world size, and which rank computes each microbatch."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from heapq import heapify, heapreplace
from itertools import accumulate, pairwise

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from waypost.checkpoint.device import streams
from waypost.data.loader import permutation

# For `seed_generators`, in place of a microbatch's number: the code before a step's microbatches, and after them.
BEFORE, AFTER = -1, -2
# In place of a step's number: a pipeline's layer factories, and its evaluations.
BUILDING, EVALUATING = -1, -2
_order = lru_cache(maxsize=2)(permutation)


@dataclass(frozen=True)
class BatchSchedule:
    """Epochs follow each other without a gap, so every batch is whole, and one may reach into the next epoch."""

    samples: int
    global_batch: int
    microbatch: int
    shuffle: bool
    seed: int

    @property
    def count(self) -> int:
        """The number of microbatches in a step. The last may be short."""
        return -(-self.global_batch // self.microbatch)

    def size_of(self, microbatch: int) -> int:
        return min(self.microbatch, self.global_batch - microbatch * self.microbatch)

    def epoch_of(self, step: int) -> int:
        return step * self.global_batch // self.samples

    def indices(self, step: int, microbatch: int) -> list[int]:
        at, left = step * self.global_batch + microbatch * self.microbatch, self.size_of(microbatch)
        found: list[int] = []
        while len(found) < left:
            epoch, start = divmod(at + len(found), self.samples)
            stop = min(start + left - len(found), self.samples)
            found += _order(self.samples, self.seed, epoch)[start:stop].tolist() if self.shuffle else range(start, stop)
        return found


def shares(count: int, ranks: int, slow: Mapping[int, float] | None = None, first: int = 0) -> list[range]:
    """Each rank's range of microbatches. A slow rank keeps one if there are enough, so that its speed stays known.

    `slow` has speeds by rank, where ranks are numbered from `first`.
    """
    sizes = [count // ranks + (rank < count % ranks) for rank in range(ranks)]
    if slow:
        speeds = [slow.get(first + rank, 1.0) for rank in range(ranks)]
        sizes = [int(count >= ranks)] * ranks
        ends = [((size + 1) / speed, rank) for rank, (size, speed) in enumerate(zip(sizes, speeds, strict=True))]
        heapify(ends)
        for _ in range(count - sum(sizes)):
            rank = ends[0][1]
            sizes[rank] += 1
            heapreplace(ends, ((sizes[rank] + 1) / speeds[rank], rank))
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def seed_generators(*key: int) -> None:
    seed = xxh3_64_intdigest(repr(key).encode())
    random.seed(seed)
    # Not the same number: all three are Mersenne Twisters, and would give the same stream.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    streams.seed(seed)
