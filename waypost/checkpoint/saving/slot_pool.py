"""The staging slots of one rank, and where new ones come from when shared memory is short."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

from waypost.checkpoint.levels.protect import PARITY_BUFFER
from waypost.checkpoint.levels.shelf import MEMORY, Lease, Shelf
from waypost.checkpoint.levels.stripes import Redundancy
from waypost.checkpoint.saving.slots import BUFFER, Slot, check_room
from waypost.errors import StateError, StorageError
from waypost.universal_format.manifest import Identity

_log = logging.getLogger("waypost")
_RETRY_SECONDS = 60.0
_FIX = "enlarge it (docker run --shm-size, or the memory limit) or pass staging_dir="


class SlotPool:
    """Keeps the slots that are not in use. Its user bounds how many there are, and each is made only if needed.

    `shelves` are the one in memory and the one on disk to fall back to; with none, slots are private.
    """

    def __init__(
        self, shelves: Sequence[Shelf], recycle: Callable[[Shelf], Lease | None], redundancy: Redundancy | None = None
    ) -> None:
        self._shelves, self._recycle, self._redundancy = shelves, recycle, redundancy
        self._idle: deque[Slot] = deque()
        self._lock = threading.Lock()
        self._announced: set[str] = set()
        self._lasting: dict[Slot, Lease] = {}
        self._nbytes = 0
        # Snapshots take turns in the slots that are kept and one more.
        self._needed = 2
        # When the shelves were last found too small for those.
        self._too_small_at: float | None = None
        self._committed: Identity | None = None
        self._witnessing = threading.Lock()

    @property
    def _nothing_lasts(self) -> bool:
        return self._too_small_at is not None and monotonic() - self._too_small_at < _RETRY_SECONDS

    def witness(self, committed: Identity | None = None) -> None:
        """Note the newest commit in every slot's folder."""
        with self._witnessing:
            self._committed = committed = committed or self._committed
            with self._lock:
                leases = list(self._lasting.values())
            for lease in leases:
                with suppress(StorageError):
                    if committed is not None:
                        lease.witness(committed)

    def expect(self, nbytes: int) -> None:
        """Say at start-up what the first save would otherwise find out."""
        try:
            if self._shelves and not self._shelves[0].folders():
                check_room(nbytes, self._shelves[0].base, in_memory=True)
        except FileNotFoundError:
            return
        except OSError as error:
            self._announce(nbytes, error, "private memory")

    def has_room_for_snapshot(self, kept: int) -> bool:
        """One slot besides the `kept` is enough to go on with, so another is not worth a slower kind."""
        with self._lock:
            self._needed = max(kept, 1) + 1
            if self._nothing_lasts or any(slot.lease for slot in self._idle) or len(self._lasting) < self._needed:
                return not self._nothing_lasts
            shelf = next(iter(self._lasting.values())).shelf
        with suppress(OSError):
            check_room(self._nbytes + self._nbytes // 32, shelf.base, in_memory=shelf.level == MEMORY)
            return True
        return False

    def take(self, nbytes: int, *, lasting: bool) -> Slot:
        """`lasting` puts outliving the process before speed, and room for the slot's parity too."""
        slot = self._take(nbytes, lasting)
        if not (lasting and self._redundancy and slot.lease and slot.lease.shelf.level == MEMORY):
            return slot
        with self._lock:
            known = [other.parity_bytes for other in self._lasting if other.parity_bytes is not None]
        parity = max(known, default=nbytes * self._redundancy.m // self._redundancy.k)
        try:
            slot.reserve_parity(parity)
        except OSError as error:
            # A slot's parity lies in its own folder. If the disk is full too, a snapshot without parity is still one.
            with suppress(OSError):
                cramped, slot = slot, self._new(nbytes, self._shelves[1])
                self.discard(cramped)
                self._announce(nbytes + parity, error, f"files in {self._shelves[1].base}")
        return slot

    def _take(self, nbytes: int, lasting: bool) -> Slot:
        self._nbytes = nbytes
        while slot := self._oldest_idle():
            suits = len(slot.memory) >= nbytes and (slot.lease or not lasting or self._nothing_lasts)
            if suits and not slot.is_lost:
                with self._witnessing:
                    slot.clear()
                return slot
            self.discard(slot)
        memory, disk = self._shelves or (None, None)
        places = [memory, disk, None] if lasting else [memory, None, disk]
        failures: list[OSError] = []
        for shelf in dict.fromkeys(places):
            try:
                slot = self._new(nbytes, shelf)
            except OSError as error:
                failures.append(error)
                continue
            if failures:
                self._announce(nbytes, failures[0], f"files in {shelf.base}" if shelf else "private memory")
            if lasting and shelf is None and len(self._lasting) < self._needed:
                if self._too_small_at is None:
                    _log.warning(
                        "snapshots are skipped: no folder has room for %d of %d bytes; saves work", self._needed, nbytes
                    )
                self._too_small_at = monotonic()
            return slot
        reasons = "; ".join(dict.fromkeys(str(error.strerror) for error in failures))
        raise StateError(f"staging needs {nbytes} bytes of memory on this rank, and there is no room: {reasons}")

    def give_back(self, slot: Slot) -> None:
        with self._lock:
            self._idle.append(slot)

    def discard(self, slot: Slot) -> None:
        with self._lock:
            self._lasting.pop(slot, None)
        with self._witnessing:
            slot.discard()

    def close(self, *, keep: bool) -> None:
        """With `keep`, whole parts stay on their shelf for the next process."""
        while slot := self._oldest_idle():
            if keep and slot.lease and slot.lease.shelf.part_in(slot.lease.folder):
                slot.leave()
            else:
                self.discard(slot)

    def _oldest_idle(self) -> Slot | None:
        with self._lock:
            return self._idle.popleft() if self._idle else None

    def _new(self, nbytes: int, shelf: Shelf | None) -> Slot:
        if shelf is None:
            return Slot(nbytes, None)
        lease = self._recycle(shelf) or shelf.lease()
        try:
            lease.empty(spare=(BUFFER, PARITY_BUFFER))
            slot = Slot(nbytes, lease)
        except BaseException:
            lease.remove()
            raise
        with self._lock:
            self._lasting[slot] = lease
        self.witness()
        return slot

    def _announce(self, nbytes: int, error: OSError, fallback: str) -> None:
        if fallback not in self._announced:
            self._announced.add(fallback)
            where = self._shelves[0].base if self._shelves else "memory"
            _log.warning(
                "staging needs at least %d bytes in %s (%s), so it falls back to %s; %s",
                *(nbytes, where, error.strerror, fallback, _FIX),
            )
