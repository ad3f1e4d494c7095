"""Feeding direct writes from memory that a disk can take in large requests."""

import mmap
from collections.abc import Callable
from functools import partial

import numpy as np

from waypost.runtime.deadlines import in_parallel
from waypost.runtime.descriptors import keep_from_children
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES, Ready
from waypost.universal_format.storage.huge_pages import HugeMapping

_RELAY_FROM_BYTES = 4 * WRITE_CHUNK_BYTES


def relay(contents: memoryview, ready: Ready, write: Callable[[memoryview], None]) -> None:
    """Pass the leading whole chunks of a large buffer to `write` by way of huge pages, unless it has its own.

    Other memory is made of scattered small pages. A direct write from it is cut into many small requests, which
    halved a virtual disk's speed. The copy of each chunk runs beside the write of the one before.
    """
    if len(contents) < _RELAY_FROM_BYTES or isinstance(contents.obj, HugeMapping):
        return
    try:
        mapping = mmap.mmap(-1, 2 * WRITE_CHUNK_BYTES, mmap.MAP_PRIVATE)
        # A fork must not share pages that a direct write is reading.
        keep_from_children(mapping)
        mapping.madvise(mmap.MADV_HUGEPAGE)
    except (OSError, AttributeError):
        return
    halves = np.frombuffer(mapping, np.uint8).reshape(2, WRITE_CHUNK_BYTES)
    count = len(contents) // WRITE_CHUNK_BYTES

    def copy(number: int) -> None:
        if number < count:
            ready((number + 1) * WRITE_CHUNK_BYTES)
            halves[number % 2] = np.frombuffer(contents, np.uint8, WRITE_CHUNK_BYTES, number * WRITE_CHUNK_BYTES)

    copy(0)
    for number in range(count):
        in_parallel([partial(write, halves[number % 2].data), partial(copy, number + 1)], threads=2)
