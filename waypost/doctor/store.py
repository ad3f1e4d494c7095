"""Tests a store's consistency and speed in a folder that no run reads. It claims no root, so it fences no job."""

import mmap
import os
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from statistics import median
from time import monotonic
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from waypost.doctor.findings import CheckResult, size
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
_TORCHRUN_SECONDS = 30


class Speed(NamedTuple):
    """A store's measured throughput, and the latency of a small write."""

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


class StoreProbe:
    """Runs tests on a store, in a new folder which `remove` deletes."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._folder = storage, f"{PREFIX}{uuid.uuid4().hex}"
        self.url = storage.describe(self._folder)
        # Whether anything is known to have been stored.
        self.wrote = False

    def protocol(self, single_writer: bool) -> Iterator[CheckResult]:
        """Check what commits rely on: a write shows at once, and exactly one of several racing creates succeeds."""
        storage, path, contents = self._storage, f"{self._folder}/record", uuid.uuid4().bytes
        storage.list(self._folder)  # so that any cache of listings has the empty folder in it
        storage.publish(path, contents)
        self.wrote = True
        is_listed = "record" in storage.list(self._folder)
        if not (is_listed and storage.exists(path) and storage.read(path, 1 << 10) == contents):
            message = f"a file that was just written is not {'read back' if is_listed else 'listed'}"
            fix = "use a store with read-after-write consistency, and turn off any cache in front of it"
            yield CheckResult(_CHECK, "problem", f"{message}, so a restart could miss the newest checkpoint", fix)
        elif not (fault := self._exclusive_create_fault()):
            yield CheckResult(_CHECK, "ok", f"writes show at once, and one of {_RACERS} racing creates wins")
        elif single_writer:
            fix = "make sure that a job has ended before its successor starts"
            yield CheckResult(
                _CHECK, "warning", f"{fault}, so single_writer=True is all that keeps two jobs apart", fix
            )
        else:
            fix = (
                "use a store with conditional writes or hard links; or, if only one job will ever write there at a "
                "time, pass single_writer=True"
            )
            yield CheckResult(_CHECK, "problem", f"{fault}, so two jobs could not be kept apart", fix)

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
            path, payloads = f"{self._folder}/race-{race}", [uuid.uuid4().bytes for _ in range(_RACERS)]
            won = in_parallel([partial(storage.create, path, payload) for payload in payloads], _RACERS)
            if sum(won) != 1:
                return f"{sum(won)} of {_RACERS} racing creates of one file succeeded"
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


def check_grace(grace: float, share: int, nodes: int, root: Speed | None, local: Speed | None) -> CheckResult:
    """Check that a node's `share` of bytes can be saved between a scheduler's signal and its kill."""
    if root is None:
        return CheckResult("grace time", "skipped", "the store's speed is not known", "mend the store, and ask again")
    seconds = root.save_seconds(share)
    each = f" from each of {nodes} nodes, if the store gives them all this speed," if nodes > 1 else ""
    message = f"{size(share)}{each} reaches the root in about {seconds:.1f} s of the {grace:g} s"
    # Allow for two saves, since an earlier one may still be pending when the signal comes.
    enough = 2 * seconds
    fix = f"ask the scheduler for {ceil(enough)} s and one step's time, or use a faster store or more nodes"
    if enough <= grace:
        if grace > _TORCHRUN_SECONDS:
            message += f"; torchrun allows {_TORCHRUN_SECONDS} s unless its --shutdown-timeout is raised"
        return CheckResult("grace time", "ok", message)
    if seconds <= grace:
        return CheckResult("grace time", "warning", f"{message}, which is too tight if an earlier save is pending", fix)
    fallback = "node memory"
    if local is not None and local.save_seconds(share) <= grace:
        fallback = f"the local disk, which it reaches in {local.save_seconds(share):.1f} s"
    return CheckResult(
        "grace time", "problem", f"{message}; only a restart on the same nodes finds it, in {fallback}", fix
    )


def _seconds(work: Callable[[], object]) -> float:
    began = monotonic()
    work()
    return max(monotonic() - began, 1e-9)
