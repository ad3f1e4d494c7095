"""The stage that writes to each node's own disk. It frees the slot early, so that a slow root holds up nothing."""

import logging
import os
import threading
from concurrent.futures import Future
from contextlib import suppress

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.levels.node_store import FolderLock, NodeStore
from waypost.checkpoint.levels.parts import PART_FILE, Extent, Part
from waypost.checkpoint.reports import DISK
from waypost.checkpoint.save.cleanup.leftovers import LeftoverFolders
from waypost.checkpoint.save.cleanup.retention import kept_on_disk
from waypost.checkpoint.save.slots.pool import SlotLease
from waypost.checkpoint.save.states import Finalized, Planned, error_of
from waypost.errors import DeadlineError, PeerError, StorageError, WaypostError
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.checksums import seal
from waypost.universal_format.manifest import Identity
from waypost.universal_format.rank_files import StoredFile
from waypost.universal_format.writer import IntactFiles

_log = logging.getLogger("waypost")


class LocalDisk:
    """Keeps the newest `keep` checkpoints in `node_store`, each in a folder that it holds the lock on."""

    def __init__(self, coordinator: Coordinator, leftovers: LeftoverFolders, node_store: NodeStore, keep: int) -> None:
        self._coordinator, self._leftovers, self._node_store, self._keep = coordinator, leftovers, node_store, keep
        # The folders that are whole on all ranks, oldest first, and the saves among them that the root still lacks.
        self._kept: list[FolderLock] = []
        self._uploading: dict[Identity | None, FolderLock] = {}
        # Saves whose upload failed. If a rank has died, the next start finishes them, so they stay until all ranks
        # have gone on: by a commit, or by a write that began after the failure.
        self._failed: list[FolderLock] = []
        # A folder whose round never answered. Keep it: other ranks may have seen success, and deleted the older one.
        self._in_doubt: FolderLock | None = None
        self._lock = threading.Lock()
        self._committed: Identity | None = None
        self._newest_healthy: Identity | None = None
        self._deleting = threading.Lock()
        self._intact = IntactFiles()

    def write(self, planned: Planned, pending: "Future[Finalized]", lease: SlotLease) -> FolderLock | None:
        """Collective. Returns the job's folder, or None if the job is not worth keeping. Raises on all ranks alike."""
        request, watch = planned.request, self._coordinator.watch
        # The folders to delete at the end, which at first is the new one.
        unwanted: list[FolderLock] = []
        failure: WaypostError | None = None
        is_written, failed_before = False, self._failed.copy()
        try:
            watch(lambda: self._write_data(planned, lease, unwanted))
        except WaypostError as error:
            failure = error

        def finish() -> None:
            nonlocal is_written
            if failure is not None:
                raise failure
            watch(lambda: self._write_rest(pending.result(), unwanted[0]))
            is_written = True

        try:
            # A snapshot with NaN must not push out one that a restore would take.
            if error_of(pending) is not None or not (request.is_save or pending.result().healthy):
                return None
            self._coordinator.gather_decide(request.topic("disk"), request.doing, finish, lambda ranks: ranks)
            folder, identity = unwanted.pop(), pending.result().label.identity
            request.promise.reach(DISK)
            with self._lock:
                self._kept.append(folder)
                self._failed = [other for other in self._failed if other not in failed_before]
                if pending.result().healthy:
                    self._newest_healthy = identity
                if request.is_save:
                    self._uploading[identity] = folder
            if self._in_doubt is not None:
                unwanted, self._in_doubt = [self._in_doubt], None
            return folder
        except (DeadlineError, PeerError):
            if is_written and self._in_doubt is None:
                self._in_doubt = unwanted.pop()
            raise
        finally:
            self._delete_old(unwanted)

    def note_upload_ended(self, identity: Identity | None, *, is_committed: bool) -> None:
        with self._lock:
            folder = self._uploading.pop(identity, None)
            if is_committed:
                self._committed, self._failed = identity, []
            elif folder is not None:
                self._failed.append(folder)
        self._delete_old([])

    def close(self) -> None:
        for folder in filter(None, [*self._kept, self._in_doubt]):
            folder.release()

    def _write_data(self, planned: Planned, lease: SlotLease, made: list[FolderLock]) -> None:
        if isinstance(plan := planned.plan, WaypostError):
            return
        try:
            with blocking_call(f"making a folder in {self._node_store.base}"):
                made.append(self._node_store.new_folder())
        except OSError as error:
            raise StorageError(f"making a folder in {self._node_store.base} failed: {error.strerror}") from None
        if plan.writes_data:
            file, is_ready = plan.data_file, planned.captured.progress.watermark.wait_for
            made[0].storage.write(file.name, lease.slot.memory[: file.nbytes], is_ready)

    def _write_rest(self, finalized: Finalized, folder: FolderLock) -> None:
        rest = {stored.name: contents for stored, contents in finalized.data if stored.own}
        rest |= {name: memoryview(contents) for name, contents in finalized.records.items()}
        for name, contents in rest.items():
            folder.storage.write(name, contents)
        for stored, use in finalized.shared:
            if not self._link(stored, folder):
                self._intact.write(folder.storage, stored.name, stored, use.checked_contents())
            rest[stored.name] = use.buffer.memory
        self._intact.keep_only(stored for stored, _ in finalized.shared)
        files = {stored.name: contents for stored, contents in finalized.data} | rest
        part = Part(label=finalized.label, files={name: Extent(name, 0, len(data)) for name, data in files.items()})
        folder.storage.publish(PART_FILE, seal(part))

    def _link(self, shared: StoredFile, folder: FolderLock) -> bool:
        """Link to a shared file that an earlier checkpoint on this disk has, unless that is damaged."""
        store, name = self._node_store, shared.name
        with blocking_call(f"looking for {name} in {store.base}"):
            newest = [kept.folder for kept in self._kept[-1:] if kept.storage.exists(name)]
            other = newest[0] if newest else store.folder_with(name)
            if other is None or not folder.link(name, os.path.join(store.path, other, name)):
                return False
        if (damage := self._intact.damage(folder.storage, name, shared)) is not None:
            _log.warning("%s, so it is written again", damage)
            folder.storage.remove(name)
        return damage is None

    def _delete_old(self, unwanted: list[FolderLock]) -> None:
        with self._lock:
            kept = kept_on_disk(self._kept, self._keep, [*self._uploading.values(), *self._failed])
            retired, self._kept = [folder for folder in self._kept if folder not in kept], kept
            room = self._keep - len(kept)

        def remove() -> None:
            with blocking_call(f"removing old checkpoints from {self._node_store.base}"), self._deleting:
                for folder in (*unwanted, *retired):
                    folder.remove()
                for folder in self._kept.copy():
                    with suppress(StorageError):
                        if self._committed is not None:
                            folder.record_seen_commit(self._committed)
                if self._newest_healthy is not None:
                    self._leftovers.clear_disk(self._node_store, self._newest_healthy, room)

        try:
            self._coordinator.watch(remove)
        except WaypostError as error:
            _log.warning("old checkpoints were not removed: %s", error)
