"""Tests a store's consistency and speed in a folder that no run reads. It claims no root, so it fences no job."""

import mmap
import os
import uuid
from collections.abc import Callable
from functools import partial
from statistics import median
from time import monotonic
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from waypost.errors import ErrorCode, StorageError, UnusableStoreError
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.storage import Storage

PREFIX = ".waypost-doctor-"

_RACES, RACERS = 3, 8
_FIRST_SAMPLE_BYTES = 16 << 20
_SLOW_SECONDS = 2.0
# The calls of a save that carry no tensors: the index, the manifest, and reading and extending the log.
_CALLS_PER_SAVE = 10


class Speed(NamedTuple):
    """A store's measured throughput, and the latency of a small write."""

    sample_bytes: int
    write_bytes_per_second: float
    read_bytes_per_second: float
    call_seconds: float

    def save_seconds(self, nbytes: int) -> float:
        return nbytes / self.write_bytes_per_second + _CALLS_PER_SAVE * self.call_seconds


class StoreProbe:
    """Runs tests on a store, in a new folder which `remove` deletes."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._folder = storage, f"{PREFIX}{uuid.uuid4().hex}"
        self.url = storage.describe(self._folder)
        self.wrote = False  # whether anything is known to have been stored

    def visibility_fault(self) -> str | None:
        """Test that a write is visible at once. Returns what is wrong, or None."""
        storage, path, contents = self._storage, f"{self._folder}/record", uuid.uuid4().bytes
        storage.list(self._folder)  # so that any cache of listings has the empty folder in it
        storage.publish(path, contents)
        self.wrote = True
        is_listed = "record" in storage.list(self._folder)
        if is_listed and storage.exists(path) and storage.read(path, 1 << 10) == contents:
            return None
        return f"a file that was just written is not {'read back' if is_listed else 'listed'}"

    def speed(self, most_bytes: int) -> Speed:
        """Time a small sample, and then one of `most_bytes` unless the store was slow on the first."""
        small = (partial(self._storage.publish, f"{self._folder}/small-{number}", b"1") for number in range(3))
        call_seconds = median(map(_seconds, small))
        self.wrote = True
        for nbytes in sorted({min(_FIRST_SAMPLE_BYTES, most_bytes), most_bytes}):
            write_seconds, read_seconds = self._round_trip(nbytes)
            if write_seconds > _SLOW_SECONDS:
                break
        return Speed(nbytes, nbytes / write_seconds, nbytes / read_seconds, call_seconds)

    def remove(self) -> None:
        self._storage.remove(self._folder)
        self._storage.abort_writes(self._folder, lambda _: True)
        if left := self._storage.list(self._folder):
            raise StorageError(f"{len(left)} removed file(s) are still listed")

    def exclusive_create_fault(self) -> str | None:
        """Test that exactly one of several racing creates succeeds. Returns what is wrong, or None."""
        storage = self._storage
        try:
            storage.create(f"{self._folder}/slot", b"first")
        except UnusableStoreError as error:
            if error.code is not ErrorCode.NO_EXCLUSIVE_CREATE:
                raise
            return "the store cannot create a file exclusively"
        if storage.create(f"{self._folder}/slot", b"second"):
            return "the store let a file be created twice"
        for race in range(_RACES):
            path, payloads = f"{self._folder}/race-{race}", [uuid.uuid4().bytes for _ in range(RACERS)]
            won = in_parallel([partial(storage.create, path, payload) for payload in payloads], RACERS)
            if sum(won) != 1:
                return f"{sum(won)} of {RACERS} racing creates of one file succeeded"
            if storage.read(path, 1 << 10) != payloads[won.index(True)]:
                return "a create that lost a race overwrote the winner's file"
        return None

    def _round_trip(self, nbytes: int) -> tuple[float, float]:
        """Write a file of `nbytes` and read it back. Returns the seconds that each took."""
        storage, path = self._storage, f"{self._folder}/sample-{nbytes}"
        # The sample is page-aligned like a staging buffer, so that it is written the same way, and incompressible.
        memory, step = memoryview(mmap.mmap(-1, nbytes)), storage.read_bytes
        parts = {start: memory[start : start + step] for start in range(0, nbytes, step)}
        for part in parts.values():
            part[:] = os.urandom(len(part))
        written = xxh3_64_intdigest(memory)
        write_seconds = _seconds(partial(storage.write, path, memory))
        for part in parts.values():
            part[:] = bytes(len(part))
        reads = [partial(storage.read_into, path, start, [part]) for start, part in parts.items()]
        read_seconds = _seconds(partial(in_parallel, reads, storage.read_threads))
        if xxh3_64_intdigest(memory) != written:
            raise StorageError(f"{storage.describe(path)} came back with other bytes than were written")
        return write_seconds, read_seconds


def _seconds(work: Callable[[], object]) -> float:
    began = monotonic()
    work()
    return max(monotonic() - began, 1e-9)
