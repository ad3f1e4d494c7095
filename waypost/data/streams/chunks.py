"""Reading a shard a few samples at a time, from a place in it that is checked against the data.

A place is a count of samples, and a checksum of the first sample in the chunk that has the last of them. A resume
reads that chunk again, and so notices if the samples before it have changed in number.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from waypost.data.streams.stages import CHUNK, Pass, changed_data

START = (0, 0)
# How many items of a long sequence go into a checksum.
_ITEMS = 16


def chunk_start(place: Sequence[int]) -> int:
    """How many samples a resume from `place` may leave out."""
    return max(0, place[0] - 1) // CHUNK * CHUNK


def read_chunks(
    run: Pass, shard: int, samples: Iterator[Any], start: int, place: Sequence[int]
) -> Iterator[list[tuple[Any, tuple[int, int]]]]:
    """Yield each chunk's samples that follow `place`, with the place after each. `samples` begins at `start`.

    Each chunk is read at once under a seed of its own, so a reader's random draws are the same after a resume.
    """
    done, expected = place
    for first in count(start, CHUNK):
        run.seed_noise("read", shard, first)
        chunk = list(islice(samples, CHUNK))
        checksum = zlib.crc32(repr(_exact_parts(chunk[:1])).encode())
        if first < done <= first + CHUNK and checksum != expected:
            raise changed_data()
        if len(chunk) < CHUNK and first + len(chunk) < done:
            raise changed_data()
        yield [(sample, (number, checksum)) for number, sample in enumerate(chunk, first + 1) if number > done]
        if len(chunk) < CHUNK:
            return


def _exact_parts(value: Any) -> Any:
    """A sample's text, bytes and integers. Floats and decoded images may differ from one machine to the next."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim <= 1:
        value = value.reshape(-1)[-_ITEMS:].tolist()
    elif hasattr(value, "to_pylist"):  # an Arrow table
        value = value.to_pylist()
    if isinstance(value, Mapping):
        return sorted(repr(_exact_parts(part)) for part in value.values())
    if isinstance(value, list | tuple):
        return [part for part in map(_exact_parts, value[-_ITEMS:]) if part is not None]
    # A URL of the Hub names a commit, which changes with any file of the repository.
    return value if type(value) in (int, bytes) or (type(value) is str and "hf://" not in value) else None
