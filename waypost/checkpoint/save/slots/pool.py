"""The staging slots of one rank: where new ones come from, and the leases that keep a slot from being reused."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import torch

from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.node_store import FolderLock, NodeStore
from waypost.checkpoint.levels.parity import PARITY_BUFFER
from waypost.checkpoint.reports import MEMORY
from waypost.checkpoint.save.cleanup.leftovers import LeftoverFolders
from waypost.checkpoint.save.slots.slot import BUFFER, Slot, SpareBuffers, check_room, fits, size_of_buffer
from waypost.errors import DeadlineError, StateError, StorageError
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, raise_if_abandoned, supervise
from waypost.universal_format.manifest import Identity

_log = logging.getLogger("waypost")
_RETRY_SECONDS = 60.0
# A smaller slot is made in a few milliseconds.
_LEAST_PREPARED_BYTES = 8 << 20
_CANCEL_SECONDS = 30.0
_PRIVATE = "private memory"
_FIX = "enlarge it (docker run --shm-size, or the memory limit) or pass staging_dir="


class SlotPool:
    """Makes slots, and holds those that nobody has a lease on. `Admission` bounds how many there are.

    Slots are files in the node store in memory, or else in the one on disk. With neither, they are private memory.
    """

    def __init__(self, cluster: Cluster, leftovers: LeftoverFolders, spares: SpareBuffers | None) -> None:
        self._node_stores, self._redundancy = cluster.staging, cluster.redundancy
        self._leftovers, self._spares = leftovers, spares
        self._idle: deque[Slot] = deque()
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._file_backed: dict[Slot, FolderLock] = {}
        self._nbytes = 0
        # How many slots snapshots need: one for each snapshot that is kept, and one to write the next.
        self._needed = 2
        # When the node stores were last found too small for that many.
        self._too_small_at: float | None = None
        self._committed: Identity | None = None
        self._editing_folders = threading.Lock()
        # Held while a slot is made in the background, by the newest of the threads that were started for that.
        self._making = threading.Lock()
        self._maker: threading.Timer | None = None
        # The idle slots that were made ahead and have never been taken, and the CUDA device that they are pinned for.
        self._unused: set[Slot] = set()
        self._pinned_for: torch.device | None = None

    @property
    def _no_folder_has_room(self) -> bool:
        return self._too_small_at is not None and monotonic() - self._too_small_at < _RETRY_SECONDS

    def note_commit(self, committed: Identity | None = None) -> None:
        """Note the newest commit in every slot's folder, so that a restore ignores the slot if the root loses it."""
        with self._editing_folders:
            self._committed = committed = committed or self._committed
            with self._lock:
                folder_locks = list(self._file_backed.values())
            for folder_lock in folder_locks:
                with suppress(StorageError):
                    if committed is not None:
                        folder_lock.record_seen_commit(committed)

    def warn_if_short(self, nbytes: int) -> None:
        """Warn at start-up, and not at the first save, if shared memory has no room for a slot."""
        try:
            if self._node_stores and not self._node_stores[0].folders():
                check_room(nbytes, self._node_stores[0].base, in_memory=True)
        except FileNotFoundError:
            return
        except OSError as error:
            self.warn_of_fallback(nbytes, error, _PRIVATE)

    def has_room_for(self, count: int, nbytes: int, ranks: int) -> bool:
        """Whether shared memory could have `count` slots for each of `ranks` ranks, with those that it has already."""
        if not self._node_stores:
            return False
        memory = self._node_stores[0]
        try:
            present = sum(map(memory.nbytes_of, memory.folders()))
            # A `staging_dir` is made only with the first slot.
            base = Path(memory.base).absolute()
            nearest = next(folder for folder in (base, *base.parents) if folder.exists())
            check_room(max(count * nbytes * ranks - present, 0), str(nearest), in_memory=True)
        except OSError:
            return False
        return True

    def prepare(self, nbytes: int, device: torch.device, ranks: int, delay: float) -> bool:
        """Make slots in the background, as `ranks` ranks of this node do. False if it is too late or not worth it."""
        if self._nbytes or nbytes < _LEAST_PREPARED_BYTES:
            return False
        self._pinned_for = device if device.type == "cuda" else None
        if not self._node_stores or _PRIVATE in self._warned:
            self._make_in_background(nbytes, 1, None, delay)
            return True
        # Snapshots need two from the start. A program that only saves must not miss the memory of the second.
        for count, room in ((2, 4), (1, 1)):
            with suppress(OSError):
                check_room(room * nbytes * ranks, self._node_stores[0].base, in_memory=True)
                self._make_in_background(nbytes, count, self._node_stores[0], delay)
                break
        return True

    def cancel_preparing(self) -> None:
        maker, self._maker = self._maker, None
        if maker is not None:
            maker.cancel()

    def defers_snapshot(self) -> bool:
        """Whether to skip a snapshot while its slot is made, because pinning it would hold the trainer for seconds."""
        with self._lock:
            if self._pinned_for is None or not self._nbytes or not self._file_backed or self._idle:
                return False
            count, node_store = len(self._file_backed) + 1, next(iter(self._file_backed.values())).node_store
        if self._maker is None or not self._maker.is_alive():
            self._make_in_background(self._nbytes, count, node_store, 0.0)
        return True

    def has_room_for_snapshot(self, kept: int) -> bool:
        """Whether a slot is available besides the `kept` ones. An extra slot never falls back to slower storage."""
        with self._lock:
            self._needed = max(kept, 1) + 1
            if self._no_folder_has_room:
                return False
            if any(slot.folder_lock for slot in self._idle) or len(self._file_backed) < self._needed:
                return True
            node_store = next(iter(self._file_backed.values())).node_store
        with suppress(OSError):
            check_room(self._nbytes + self._nbytes // 32, node_store.base, in_memory=node_store.level == MEMORY)
            return True
        return False

    def take(self, nbytes: int, *, must_outlive: bool, beside: int = 0) -> Slot:
        """With `must_outlive`, a file on disk is preferred to private memory, and room for parity is reserved too.

        `beside` is how many bytes of shared files the node store in memory lacks. They must be where the slot is.
        """
        is_crowded = must_outlive and beside > 0 and not self._has_memory_for(nbytes + beside)
        slot = self._take(nbytes, must_outlive, is_crowded)
        if not (must_outlive and self._redundancy and slot.folder_lock and slot.folder_lock.node_store.level == MEMORY):
            return slot
        with self._lock:
            known = [other.parity_bytes for other in self._file_backed if other.parity_bytes is not None]
        parity = max(known, default=nbytes * self._redundancy.m // self._redundancy.k)
        try:
            slot.reserve_parity(parity)
        except OSError as error:
            # A slot's parity lies in its own folder. If the disk is full too, keep the snapshot without parity.
            with suppress(OSError):
                replaced, slot = slot, self._register(self._new(nbytes, self._node_stores[1]))
                self.discard(replaced)
                self.warn_of_fallback(nbytes + parity, error, f"files in {self._node_stores[1].base}")
        return slot

    def _has_memory_for(self, nbytes: int) -> bool:
        try:
            if self._node_stores:
                check_room(nbytes, self._node_stores[0].base, in_memory=True)
        except FileNotFoundError:
            return True
        except OSError as error:
            self.warn_of_fallback(nbytes, error, f"files in {self._node_stores[1].base}")
            return False
        return True

    def _take(self, nbytes: int, must_outlive: bool, is_crowded: bool) -> Slot:
        self._nbytes = nbytes
        if self._spares is not None:
            self._spares.forget_lost()
        while slot := self._oldest_idle() or self._await_maker():
            is_private = must_outlive and not slot.folder_lock and not self._no_folder_has_room
            is_in_memory = slot.folder_lock is not None and slot.folder_lock.node_store.level == MEMORY
            if slot.buffer.is_lost or is_private or (is_crowded and is_in_memory):
                self.discard(slot)
                continue
            with self._editing_folders:
                slot.clear()
            with suppress(OSError):
                return self._register(slot if fits(len(slot.memory), nbytes) else self._resized(slot, nbytes))
        memory, disk = self._node_stores or (None, None)
        places = [disk, None] if is_crowded else [memory, disk, None] if must_outlive else [memory, None, disk]
        failures: list[OSError] = []
        for node_store in dict.fromkeys(places):
            try:
                slot = self._register(self._new(nbytes, node_store))
            except OSError as error:
                failures.append(error)
                continue
            if failures:
                self.warn_of_fallback(nbytes, failures[0], f"files in {node_store.base}" if node_store else _PRIVATE)
            if must_outlive and node_store is None and len(self._file_backed) < self._needed:
                if self._too_small_at is None:
                    message = "snapshots are skipped: no folder has room for %d of %d bytes; saves work"
                    _log.warning(message, self._needed, nbytes)
                self._too_small_at = monotonic()
            return slot
        reasons = "; ".join(dict.fromkeys(str(error.strerror) for error in failures))
        raise StateError(f"staging needs {nbytes} bytes of memory on this rank, and there is no room: {reasons}")

    def give_back(self, slot: Slot) -> None:
        """The snapshot in the slot lasts until `take` deletes it for a later job, or `close` does."""
        with self._lock:
            self._idle.append(slot)

    def discard(self, slot: Slot) -> None:
        with self._lock:
            self._file_backed.pop(slot, None)
        with self._editing_folders:
            slot.discard()

    def close(self, *, keep: bool) -> None:
        """With `keep`, snapshots stay in their node store for the next process. All other slots are deleted."""
        self.cancel_preparing()
        if self._making.acquire(timeout=_CANCEL_SECONDS):
            self._making.release()
        while slot := self._oldest_idle():
            # Until this process has written, any part in a slot is an earlier process's.
            is_kept = (keep or not self._nbytes) and slot.holds_part
            if is_kept or (slot.folder_lock is None and self._spares is not None):
                slot.leave()
            else:
                self.discard(slot)

    def _oldest_idle(self) -> Slot | None:
        with self._lock:
            slot = self._idle.popleft() if self._idle else None
            self._unused -= {slot}
            if slot is not None and slot.folder_lock is not None:
                self._file_backed[slot] = slot.folder_lock
        return slot

    def _await_maker(self) -> Slot | None:
        """Wait for the slot that is being made in the background, which is ready sooner than a new one."""
        while not self._making.acquire(timeout=0.01):
            raise_if_abandoned()
            if slot := self._oldest_idle():
                return slot
        self.cancel_preparing()
        self._making.release()
        return self._oldest_idle()

    def _make_in_background(self, nbytes: int, count: int, node_store: NodeStore | None, delay: float) -> None:
        def make() -> None:
            with self._making:
                self._make(nbytes, count, node_store, lambda: self._maker is maker)

        def check_not_cancelled(_: bool) -> None:
            if self._maker is None:
                raise DeadlineError("these slots are no longer wanted")

        def run() -> None:
            try:
                supervise(make, DEFAULT_TIMEOUT, check_not_cancelled)
            except OSError:
                # The save that needs the slot looks for another place, and says so.
                if self._maker is maker:
                    self._pinned_for = None

        maker = threading.Timer(delay, run)
        maker.name, maker.daemon = "waypost-slots", True
        # An earlier thread finishes the slot that it is making, which this thread then keeps or resizes.
        self._maker, earlier = maker, self._maker
        if earlier is not None:
            earlier.cancel()
        maker.start()

    def _make(self, nbytes: int, count: int, node_store: NodeStore | None, is_wanted: Callable[[], bool]) -> None:
        """Make slots until there are `count`. Resize or pin any that were made for an earlier guess."""
        while is_wanted():
            nbytes = self._nbytes or nbytes
            with self._lock:
                unfit = [slot for slot in self._unused if not (fits(len(slot.memory), nbytes) or slot.holds_part)]
                unpinned = [slot for slot in self._unused if self._pinned_for is not None and slot.buffer.may_pin]
                if (slot := next(iter(unfit + unpinned), None)) is not None:
                    self._unused.remove(slot)
                    self._idle.remove(slot)
                elif max(len(self._file_backed.keys() | self._unused), bool(self._nbytes)) >= count:
                    return
            if slot is None:
                slot = self._borrowed(node_store) or self._new(nbytes, node_store)
            elif unfit:
                slot = self._resized(slot, nbytes)
            try:
                if self._pinned_for is not None:
                    slot.buffer.pin(self._pinned_for)
            finally:
                with self._lock:
                    self._idle.appendleft(slot)
                    self._unused.add(slot)

    def _borrowed(self, node_store: NodeStore | None) -> Slot | None:
        """A slot in a leftover folder that the first save would recycle. What the folder holds stays until then."""
        folder_lock = None if node_store is None else self._leftovers.borrow(node_store, self._is_mapped)
        if folder_lock is None:
            return None
        try:
            return Slot(max(size_of_buffer(folder_lock), 0), folder_lock, self._spares)
        except BaseException:
            folder_lock.release()
            raise

    def _resized(self, slot: Slot, nbytes: int) -> Slot:
        """An empty slot of another size. A file keeps its pages."""
        if slot.folder_lock is None:
            self.discard(slot)
            return Slot(nbytes, None, self._spares)
        slot.buffer.unpin()
        try:
            return self._in_folder(nbytes, slot.folder_lock)
        finally:
            with self._lock:
                self._file_backed.pop(slot, None)

    def _new(self, nbytes: int, node_store: NodeStore | None) -> Slot:
        if node_store is None:
            return Slot(nbytes, None, self._spares)
        return self._in_folder(nbytes, self._leftovers.recycle(node_store, self._is_mapped) or node_store.new_folder())

    def _in_folder(self, nbytes: int, folder_lock: FolderLock) -> Slot:
        try:
            folder_lock.empty(spare=(BUFFER, PARITY_BUFFER))
            return Slot(nbytes, folder_lock, self._spares)
        except BaseException:
            folder_lock.remove()
            raise

    def _is_mapped(self, path: str) -> bool:
        return self._spares is not None and self._spares.has(path)

    def _register(self, slot: Slot) -> Slot:
        if slot.folder_lock is not None:
            with self._lock:
                self._file_backed[slot] = slot.folder_lock
            self.note_commit()
        return slot

    def warn_of_fallback(self, nbytes: int, error: OSError, fallback: str = _PRIVATE) -> None:
        if fallback not in self._warned:
            self._warned.add(fallback)
            where = self._node_stores[0].base if self._node_stores else "memory"
            message = "staging needs at least %d bytes in %s (%s), so it falls back to %s; %s"
            _log.warning(message, nbytes, where, error.strerror, fallback, _FIX)


@dataclass
class _Reservation:
    # None until the job knows how large a slot it needs.
    slot: Slot | None = None
    leases: int = 1
    is_reusable: bool = True


@dataclass(eq=False)
class SlotLeases:
    """Counts the slots that are leased. `_changed` guards all leases, and is notified when a slot comes free."""

    _pool: SlotPool
    _changed: threading.Condition
    slots_in_use: int = 0

    def reserve(self) -> "SlotLease":
        """The first lease on a slot that `SlotLease.attach` supplies later."""
        with self._changed:
            self.slots_in_use += 1
        return SlotLease(self, _Reservation())

    def _free(self, reservation: _Reservation) -> None:
        slot, reservation.slot = reservation.slot, None
        if slot is not None and reservation.is_reusable:
            self._pool.give_back(slot)
        elif slot is not None:
            self._pool.discard(slot)
        with self._changed:
            self.slots_in_use -= 1
            self._changed.notify_all()


class SlotLease:
    """One user's guarantee that a slot is not overwritten."""

    def __init__(self, leases: SlotLeases, reservation: _Reservation) -> None:
        self._leases, self._reservation, self._is_held = leases, reservation, True

    @property
    def slot(self) -> Slot:
        assert self._is_held and self._reservation.slot is not None
        return self._reservation.slot

    def attach(self, slot: Slot) -> None:
        self._reservation.slot = slot

    def forbid_reuse(self) -> None:
        """Have the slot discarded after its last lease."""
        self._reservation.is_reusable = False

    def share(self) -> "SlotLease":
        """Another lease on the same slot, while some lease on it is still held."""
        lease = self.share_if_leased()
        assert lease is not None
        return lease

    def share_if_leased(self) -> "SlotLease | None":
        """Like `share`, but None if the last lease has been released."""
        with self._leases._changed:
            if not self._reservation.leases:
                return None
            self._reservation.leases += 1
        return SlotLease(self._leases, self._reservation)

    def release(self) -> None:
        """Releasing twice is harmless."""
        with self._leases._changed:
            if not self._is_held:
                return
            self._is_held = False
            self._reservation.leases -= 1
            if self._reservation.leases:
                return
        self._leases._free(self._reservation)
