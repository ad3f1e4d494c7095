"""Trying a store in a folder that no run looks at. It takes no slot of a log, and so fences no job."""

import mmap
import os
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from time import monotonic
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from waypost.doctor.findings import Finding, size
from waypost.errors import StorageError, UnusableStoreError
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.storage import Storage

PREFIX = ".waypost-doctor-"

_RACES, _RACERS = 3, 8
_FIRST_SAMPLE_BYTES = 16 << 20
_SLOW_SECONDS = 2.0
# The calls of a save that carry no tensors: the index, the manifest, and reading and extending the log.
_CALLS_PER_SAVE = 10
_CHECK = "commit protocol"


class Speed(NamedTuple):
    sample_bytes: int
    write_bytes_per_second: float
    read_bytes_per_second: float
    call_seconds: float

    def save_seconds(self, nbytes: int) -> float:
        return nbytes / self.write_bytes_per_second + _CALLS_PER_SAVE * self.call_seconds

    def __str__(self) -> str:
        return (
            f"writes {size(self.write_bytes_per_second)}/s and reads {size(self.read_bytes_per_second)}/s, on a file "
            f"of {size(self.sample_bytes)}; a small write takes {1000 * self.call_seconds:.1f} ms"
        )


class Probe:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._folder = storage, f"{PREFIX}{uuid.uuid4().hex}"
        self.url = storage.describe(self._folder)
        # Whether anything is known to have been stored.
        self.wrote = False

    def protocol(self, single_writer: bool) -> Iterator[Finding]:
        """What the log relies on: a write shows at once, and of those who create one file, one succeeds."""
        storage, path, contents = self._storage, f"{self._folder}/record", uuid.uuid4().bytes
        storage.list(self._folder)  # for a cache of listings to remember
        storage.publish(path, contents)
        self.wrote = True
        is_listed = "record" in storage.list(self._folder)
        if not (is_listed and storage.exists(path) and storage.read(path, 1 << 10) == contents):
            message = f"a file that was just written is not {'read back' if is_listed else 'listed'}"
            fix = "use a store with read-after-write consistency, and turn off any cache in front of it"
            yield Finding(_CHECK, "problem", f"{message}, so a restart could miss the newest checkpoint", fix)
        elif not (fault := self._exclusive_create_fault()):
            yield Finding(_CHECK, "ok", f"writes show at once, and one of {_RACERS} racing creates wins")
        elif single_writer:
            fix = "make sure that a job has ended before its successor starts"
            yield Finding(_CHECK, "warning", f"{fault}, so single_writer=True is all that keeps two jobs apart", fix)
        else:
            fix = (
                "use a store with conditional writes or hard links; or, if only one job will ever write there at a "
                "time, pass single_writer=True"
            )
            yield Finding(_CHECK, "problem", f"{fault}, so two jobs could not be kept apart", fix)

    def speed(self, most_bytes: int) -> Speed:
        """A store that is slow on a small sample is spared the large one."""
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

    def _exclusive_create_fault(self) -> str | None:
        storage = self._storage
        try:
            storage.create(f"{self._folder}/slot", b"first")
        except UnusableStoreError as error:
            if "single_writer" not in str(error):
                raise
            return "the store cannot create a file exclusively"
        if storage.create(f"{self._folder}/slot", b"second"):
            return "the store let a file be created twice"
        for race in range(_RACES):
            path, bids = f"{self._folder}/race-{race}", [uuid.uuid4().bytes for _ in range(_RACERS)]
            won = in_parallel([partial(storage.create, path, bid) for bid in bids], _RACERS)
            if sum(won) != 1:
                return f"{sum(won)} of {_RACERS} racing creates of one file succeeded"
            if storage.read(path, 1 << 10) != bids[won.index(True)]:
                return "a create that lost a race overwrote the winner's file"
        return None

    def _round_trip(self, nbytes: int) -> tuple[float, float]:
        storage, path = self._storage, f"{self._folder}/sample-{nbytes}"
        # Aligned as a slot is, so that it takes the same path; random, so that nothing can compress it.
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
