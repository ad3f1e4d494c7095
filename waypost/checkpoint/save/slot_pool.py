"""The staging slots of one rank, and where new ones come from when shared memory is short."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

import torch

from waypost.checkpoint.levels.node_store import Lease, NodeStore
from waypost.checkpoint.levels.protect import PARITY_BUFFER
from waypost.checkpoint.levels.stripes import Redundancy
from waypost.checkpoint.reports import MEMORY
from waypost.checkpoint.save.buffers import Spares, check_room, suits
from waypost.checkpoint.save.leftovers import Leftovers
from waypost.checkpoint.save.slots import BUFFER, Slot, size_of_buffer
from waypost.errors import DeadlineError, StateError, StorageError
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, check_wanted, supervise
from waypost.universal_format.manifest import Identity

_log = logging.getLogger("waypost")
_RETRY_SECONDS = 60.0
# A smaller slot is made in a few milliseconds.
_LEAST_PREPARED_BYTES = 8 << 20
_CANCEL_SECONDS = 30.0
_PRIVATE = "private memory"
_FIX = "enlarge it (docker run --shm-size, or the memory limit) or pass staging_dir="


class SlotPool:
    """Keeps the slots that are not in use. Its user bounds how many there are.

    `shelves` are the one in memory and the one on disk to fall back to; with none, slots are private.
    """

    def __init__(
        self,
        node_stores: Sequence[NodeStore],
        leftovers: Leftovers,
        redundancy: Redundancy | None,
        spares: Spares | None,
    ) -> None:
        self._node_stores, self._leftovers, self._redundancy, self._spares = node_stores, leftovers, redundancy, spares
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
        # Held while a slot is made in the background, by the newest of the threads that were started for that.
        self._making = threading.Lock()
        self._maker: threading.Timer | None = None
        # The idle slots that were made ahead and have never been taken, and the CUDA device that they are pinned for.
        self._unused: set[Slot] = set()
        self._pinned_for: torch.device | None = None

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
            if self._node_stores and not self._node_stores[0].folders():
                check_room(nbytes, self._node_stores[0].base, in_memory=True)
        except FileNotFoundError:
            return
        except OSError as error:
            self._announce(nbytes, error, _PRIVATE)

    def prepare(self, nbytes: int, device: torch.device, ranks: int, delay: float) -> bool:
        """Make slots in the background, as `ranks` ranks of this node do. False if it is too late or not worth it."""
        if self._nbytes or nbytes < _LEAST_PREPARED_BYTES:
            return False
        self._pinned_for = device if device.type == "cuda" else None
        if not self._node_stores or _PRIVATE in self._announced:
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
            if self._pinned_for is None or not self._nbytes or not self._lasting or self._idle:
                return False
            count, node_store = len(self._lasting) + 1, next(iter(self._lasting.values())).node_store
        if self._maker is None or not self._maker.is_alive():
            self._make_in_background(self._nbytes, count, node_store, 0.0)
        return True

    def has_room_for_snapshot(self, kept: int) -> bool:
        """One slot besides the `kept` is enough to go on with, so another is not worth a slower kind."""
        with self._lock:
            self._needed = max(kept, 1) + 1
            if self._nothing_lasts or any(slot.lease for slot in self._idle) or len(self._lasting) < self._needed:
                return not self._nothing_lasts
            node_store = next(iter(self._lasting.values())).node_store
        with suppress(OSError):
            check_room(self._nbytes + self._nbytes // 32, node_store.base, in_memory=node_store.level == MEMORY)
            return True
        return False

    def take(self, nbytes: int, *, lasting: bool) -> Slot:
        """`lasting` puts outliving the process before speed, and room for the slot's parity too."""
        slot = self._take(nbytes, lasting)
        if not (lasting and self._redundancy and slot.lease and slot.lease.node_store.level == MEMORY):
            return slot
        with self._lock:
            known = [other.parity_bytes for other in self._lasting if other.parity_bytes is not None]
        parity = max(known, default=nbytes * self._redundancy.m // self._redundancy.k)
        try:
            slot.reserve_parity(parity)
        except OSError as error:
            # A slot's parity lies in its own folder. If the disk is full too, a snapshot without parity is still one.
            with suppress(OSError):
                cramped, slot = slot, self._register(self._new(nbytes, self._node_stores[1]))
                self.discard(cramped)
                self._announce(nbytes + parity, error, f"files in {self._node_stores[1].base}")
        return slot

    def _take(self, nbytes: int, lasting: bool) -> Slot:
        self._nbytes = nbytes
        if self._spares is not None:
            self._spares.forget_lost()
        while slot := self._oldest_idle() or self._await_maker():
            if slot.buffer.is_lost or (lasting and not slot.lease and not self._nothing_lasts):
                self.discard(slot)
                continue
            with self._witnessing:
                slot.clear()
            with suppress(OSError):
                return self._register(slot if suits(len(slot.memory), nbytes) else self._resized(slot, nbytes))
        memory, disk = self._node_stores or (None, None)
        places = [memory, disk, None] if lasting else [memory, None, disk]
        failures: list[OSError] = []
        for node_store in dict.fromkeys(places):
            try:
                slot = self._register(self._new(nbytes, node_store))
            except OSError as error:
                failures.append(error)
                continue
            if failures:
                self._announce(nbytes, failures[0], f"files in {node_store.base}" if node_store else _PRIVATE)
            if lasting and node_store is None and len(self._lasting) < self._needed:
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
        self.cancel_preparing()
        if self._making.acquire(timeout=_CANCEL_SECONDS):
            self._making.release()
        while slot := self._oldest_idle():
            # Until this process has written, a part is one that it only borrowed.
            if ((keep or not self._nbytes) and slot.holds_part) or (slot.lease is None and self._spares is not None):
                slot.leave()
            else:
                self.discard(slot)

    def _oldest_idle(self) -> Slot | None:
        with self._lock:
            slot = self._idle.popleft() if self._idle else None
            self._unused -= {slot}
            if slot is not None and slot.lease is not None:
                self._lasting[slot] = slot.lease
        return slot

    def _await_maker(self) -> Slot | None:
        """A slot that is under way is ready sooner than a new one."""
        while not self._making.acquire(timeout=0.01):
            check_wanted()
            if slot := self._oldest_idle():
                return slot
        self.cancel_preparing()
        self._making.release()
        return self._oldest_idle()

    def _make_in_background(self, nbytes: int, count: int, node_store: NodeStore | None, delay: float) -> None:
        def make() -> None:
            with self._making:
                if self._maker is maker:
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
        # An earlier one finishes the slot that it is making, which this one then keeps or resizes.
        self._maker, earlier = maker, self._maker
        if earlier is not None:
            earlier.cancel()
        maker.start()

    def _make(self, nbytes: int, count: int, node_store: NodeStore | None, is_wanted: Callable[[], bool]) -> None:
        """Until there are `count` slots. Those that were made for an earlier guess of size or device are put right."""
        while is_wanted():
            nbytes = self._nbytes or nbytes
            with self._lock:
                unfit = [slot for slot in self._unused if not (suits(len(slot.memory), nbytes) or slot.holds_part)]
                unpinned = [slot for slot in self._unused if self._pinned_for is not None and slot.buffer.may_pin]
                if (slot := next(iter(unfit + unpinned), None)) is not None:
                    self._unused.remove(slot)
                    self._idle.remove(slot)
                elif max(len(self._lasting.keys() | self._unused), bool(self._nbytes)) >= count:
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
        """A folder that the first save would recycle. What it holds stays until then."""
        lease = None if node_store is None else self._leftovers.borrow(node_store, self._is_mapped)
        if lease is None:
            return None
        try:
            return Slot(max(size_of_buffer(lease), 0), lease, self._spares)
        except BaseException:
            lease.release()
            raise

    def _resized(self, slot: Slot, nbytes: int) -> Slot:
        """An empty slot of another size. A file keeps its pages."""
        if slot.lease is None:
            self.discard(slot)
            return Slot(nbytes, None, self._spares)
        slot.buffer.unpin()
        try:
            return self._on_lease(nbytes, slot.lease)
        finally:
            with self._lock:
                self._lasting.pop(slot, None)

    def _new(self, nbytes: int, node_store: NodeStore | None) -> Slot:
        if node_store is None:
            return Slot(nbytes, None, self._spares)
        return self._on_lease(nbytes, self._leftovers.recycle(node_store, self._is_mapped) or node_store.lease())

    def _on_lease(self, nbytes: int, lease: Lease) -> Slot:
        try:
            lease.empty(spare=(BUFFER, PARITY_BUFFER))
            return Slot(nbytes, lease, self._spares)
        except BaseException:
            lease.remove()
            raise

    def _is_mapped(self, path: str) -> bool:
        return self._spares is not None and self._spares.has(path)

    def _register(self, slot: Slot) -> Slot:
        if slot.lease is not None:
            with self._lock:
                self._lasting[slot] = slot.lease
            self.witness()
        return slot

    def _announce(self, nbytes: int, error: OSError, fallback: str) -> None:
        if fallback not in self._announced:
            self._announced.add(fallback)
            where = self._node_stores[0].base if self._node_stores else "memory"
            _log.warning(
                "staging needs at least %d bytes in %s (%s), so it falls back to %s; %s",
                *(nbytes, where, error.strerror, fallback, _FIX),
            )
