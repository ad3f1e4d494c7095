"""The level on each node's own disk. It takes a checkpoint off its slot, so that a slow root holds up nothing."""

import logging
import threading
from collections import deque
from contextlib import suppress

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.levels.node_store import Lease, NodeStore
from waypost.checkpoint.levels.parts import PART_FILE, Extent, Part
from waypost.checkpoint.reports import DISK
from waypost.checkpoint.save.finalizer import records_of
from waypost.checkpoint.save.leftovers import Leftovers
from waypost.checkpoint.save.save_job import SaveJob
from waypost.errors import DeadlineError, PeerError, StorageError, WaypostError
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.checksums import seal
from waypost.universal_format.manifest import Identity

_log = logging.getLogger("waypost")


class LocalDisk:
    def __init__(self, coordinator: Coordinator, leftovers: Leftovers, node_store: NodeStore, keep: int) -> None:
        self._coordinator, self._leftovers, self._node_store, self.keep = coordinator, leftovers, node_store, keep
        # Those that are whole on all ranks, oldest first, and those among them that the root still waits for.
        self._kept: deque[Lease] = deque()
        self._draining: set[Lease] = set()
        # This rank never heard whether it is whole on all. Others may have, and so have removed the one before.
        self._in_doubt: Lease | None = None
        self._lock = threading.Lock()
        self._committed: Identity | None = None
        self._newest_healthy: Identity | None = None
        self._tidying = threading.Lock()

    def write(self, job: SaveJob) -> None:
        """Collective. Sets `job.on_disk` if all ranks succeed, and raises on all if one does not."""
        leases: list[Lease] = []
        failure: WaypostError | None = None
        is_written = False
        try:
            self._coordinator.watch(lambda: self._write_data(job, leases))
        except WaypostError as error:
            failure = error
        job.sealed.wait()

        def finish() -> None:
            nonlocal is_written
            if failure is not None:
                raise failure
            self._coordinator.watch(lambda: self._write_rest(job, leases[0]))
            is_written = True

        try:
            # A snapshot with NaN must not push out one that a restore would take.
            if job.error is None and (job.saved or job.healthy):
                self._coordinator.gather_decide(job.topic("disk"), job.doing, finish, lambda ranks: ranks)
                job.on_disk = leases.pop()
                job.handle._reach(DISK)
                with self._lock:
                    self._kept.append(job.on_disk)
                    self._newest_healthy = job.identity if job.healthy else self._newest_healthy
                    self._draining.update([job.on_disk] if job.saved else [])
                if self._in_doubt is not None:
                    leases, self._in_doubt = [self._in_doubt], None
        except (DeadlineError, PeerError):
            if is_written and self._in_doubt is None:
                self._in_doubt = leases.pop()
            raise
        finally:
            self._tidy(leases)

    def drained(self, job: SaveJob) -> None:
        with self._lock:
            self._draining -= {job.on_disk}
            self._committed = job.identity if job.committed else self._committed
        self._tidy([])

    def close(self) -> None:
        for lease in filter(None, [*self._kept, self._in_doubt]):
            lease.release()

    def _write_data(self, job: SaveJob, leases: list[Lease]) -> None:
        if job.plan is None or job.slot is None:
            return
        try:
            with blocking_call(f"making a folder in {self._node_store.base}"):
                leases.append(self._node_store.lease())
        except OSError as error:
            raise StorageError(f"making a folder in {self._node_store.base} failed: {error.strerror}") from None
        if job.plan.writes_data:
            file = job.plan.data_file
            leases[0].storage.write(file.name, job.slot.memory[: file.nbytes], job.watermark.wait_for)

    def _write_rest(self, job: SaveJob, lease: Lease) -> None:
        assert job.label is not None
        rest = {stored.name: contents for stored, contents in job.data if stored.own}
        rest |= {name: memoryview(contents) for name, contents in records_of(job).items()}
        for name, contents in rest.items():
            lease.storage.write(name, contents)
        sizes = {stored.name: len(contents) for stored, contents in job.data} | {n: len(c) for n, c in rest.items()}
        part = Part(label=job.label, files={name: Extent(name, 0, size) for name, size in sizes.items()})
        lease.storage.publish(PART_FILE, seal(part))

    def _tidy(self, failed: list[Lease]) -> None:
        with self._lock:
            retired = [lease for lease in list(self._kept)[: -self.keep] if lease not in self._draining]
            for lease in retired:
                self._kept.remove(lease)
            room = self.keep - len(self._kept)

        def remove() -> None:
            with blocking_call(f"removing old checkpoints from {self._node_store.base}"), self._tidying:
                for lease in (*failed, *retired):
                    lease.remove()
                for lease in self._kept.copy():
                    with suppress(StorageError):
                        if self._committed is not None:
                            lease.witness(self._committed)
                if self._newest_healthy is not None:
                    self._leftovers.clear_disk(self._node_store, self._newest_healthy, room)

        try:
            self._coordinator.watch(remove)
        except WaypostError as error:
            _log.warning("old checkpoints were not removed: %s", error)
