"""Reusing and deleting the snapshots and copies that ended processes left on this node. `may_delete` decides."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from time import time

from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.node_store import FolderLock, NodeStore, mount_id_of, node_stores_here
from waypost.checkpoint.levels.parts import PartLabel
from waypost.checkpoint.reports import DISK, MEMORY
from waypost.checkpoint.save.cleanup.retention import NodeView, may_delete
from waypost.errors import WaypostError
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.log_records import RunHistory
from waypost.universal_format.manifest import Identity
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage

_STALE_SECONDS = 24 * 3600
SHARED_BUFFER_PREFIX = "linked-"


class LeftoverFolders:
    """Collects what this process learns about its run. It deletes nothing until the process has begun to write."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # `NodeView` says what these mean. Different threads set them, so each is an attribute of its own.
        self._writing = False
        self._history: RunHistory | None = None
        self._committed: Identity | None = None
        self._own: Identity | None = None
        self._safe: Identity | None = None
        self._restored = self._passed_over = self._stale_identities = frozenset[Identity]()
        # The saves of earlier processes that this one is copying to the root.
        self.finishing: set[Identity] = set()
        # By step, what earlier processes left on the nodes and the run may yet roll back to.
        self.held: dict[int, Identity] = {}

    @property
    def _view(self) -> NodeView:
        history, committed = self._history, self._committed
        return NodeView(
            writing=self._writing,
            history=history.after_commit(committed) if history and committed else history,
            own=self._own,
            safe=self._safe,
            in_use=frozenset({*self.finishing, *self.held.values()})
            | (self._restored if self._safe is None else frozenset()),
            passed_over=self._passed_over,
            stale_identities=self._stale_identities,
        )

    def note_restored(
        self, identity: Identity | None, history: RunHistory, stale_identities: Collection[Identity]
    ) -> None:
        inherited = {found for node_store in self._cluster.here.node_stores for found in node_store.inherited}
        self._restored = frozenset([identity] if identity else [])
        self._passed_over, self._stale_identities = frozenset(inherited) - self._restored, frozenset(stale_identities)
        self._history, self._committed, self._safe = history if history.run else None, None, None

    def hold_only(self, steps: Collection[int]) -> None:
        self.held = {step: found for step, found in self.held.items() if step in steps}

    def begin_writing(self) -> None:
        self._writing = True

    def note_claimed(self, own: Identity, history: RunHistory | None) -> None:
        """`own` is any checkpoint of this training job, and `history` the root's as of its claim or its last branch."""
        self._own = own
        if history != self._history:
            self._history, self._committed = history, None

    def note_committed(self, identity: Identity) -> None:
        """Call it only for a healthy checkpoint."""
        self._committed = max(identity, self._committed or identity)

    def note_safe(self, identity: Identity) -> bool:
        """Note a healthy checkpoint of this process that is as well protected as earlier ones. True if the first."""
        is_first, self._safe = self._safe is None, self._safe or identity
        return is_first

    def recycle(self, node_store: NodeStore, is_preferred: Callable[[str], bool]) -> FolderLock | None:
        """Take over a folder that may be deleted, since its pages are already allocated."""
        view = self._view
        # A folder with no whole part is of use to nobody, even before this process writes.
        orphans = node_store.orphans(lambda part: part is None or may_delete(part.label, view), is_preferred)
        return next((lock for lock, _ in orphans), None)

    def borrow(self, node_store: NodeStore, is_preferred: Callable[[str], bool]) -> FolderLock | None:
        """Before this process writes, lock a folder that no restore would choose, for its first save to reuse."""
        older = frozenset(found for found in self._passed_over if any(found < kept for kept in self._restored))
        view = replace(self._view, writing=True, passed_over=older, stale_identities=frozenset())
        orphans = node_store.orphans(lambda part: part is not None and may_delete(part.label, view), is_preferred)
        return next((lock for lock, _ in orphans), None)

    def clear_memory(self) -> None:
        cluster = self._cluster
        disk = cluster.disk.path if cluster.disk else None
        self._delete([node_store for node_store in cluster.staging if node_store.path != disk], self._view, ())

    def clear_disk(self, node_store: NodeStore, newest: Identity, room: int) -> None:
        """Delete earlier processes' copies beyond `local_keep`, or a run that restarts often would fill the disk.

        `newest` is this process's newest healthy copy there, and `room` how many more checkpoints the disk may keep.
        """
        # A snapshot in memory is no replacement for a copy that would survive a reboot.
        view = replace(self._view, safe=newest, passed_over=frozenset())
        dead = {held.part.label.identity for held in node_store.held() if not held.alive}
        usable = [found for found in dead if found.run == newest.run and found.epoch != newest.epoch]
        usable = [found for found in usable if not (view.history and view.history.is_abandoned(found))]
        self._delete([node_store], view, sorted(usable, reverse=True)[: max(room, 0)])

    def _delete(self, node_stores: Iterable[NodeStore], view: NodeView, spared: Collection[Identity]) -> None:
        for node_store in node_stores if self._cluster.is_node_leader else ():
            for lock, part in node_store.orphans(lambda part: may_delete(part.label if part else None, view)):
                if part is not None and part.label.identity in spared:
                    lock.release()
                else:
                    lock.remove()


def clear_dead_runs(memory: NodeStore, fallback: NodeStore) -> None:
    """Free the shared memory that other runs of this user left beside this run's node stores, and lose no work.

    What belonged to a deleted root is deleted. The rest stays for a quick restart until it is in the way. Then it is
    deleted if its root has superseded it, and otherwise moved to the temporary folder, where a restore still finds it.
    The shared buffers of ended processes go at once, also this run's, which is about to need the room for its own.
    """
    history_of = cache(_history_of)

    def clear(store: NodeStore, folder: str, label: PartLabel | None) -> None:
        history = history_of(label.root, store.root_mount_in(folder)) if label else None
        is_of_deleted_root = label is not None and history is not None and history.run != label.identity.run
        is_unwanted = is_of_deleted_root or _is_in_the_way(store, folder)
        if not is_unwanted or (lock := store.take(folder, label)) is None:
            return
        try:
            if may_delete(label, NodeView(writing=True, history=history)):
                lock.remove()
            elif store.level == MEMORY and shutil.disk_usage(fallback.base).free > 2 * store.nbytes_of(folder):
                path = os.path.join(os.path.dirname(fallback.path), os.path.basename(store.path))
                lock.move_to(NodeStore(DISK, path))
        finally:
            lock.release()

    own_root = os.path.basename(memory.path).partition("-")[0]
    for node_store in node_stores_here(memory.base, None):
        for folder in node_store.folders():
            with suppress(OSError), blocking_call(f"clearing {node_store.path}"):
                if _holds_shared_buffers(node_store, folder) and (lock := node_store.take(folder, None)):
                    lock.remove()
                elif not os.path.basename(node_store.path).startswith(own_root):
                    clear(node_store, folder, part.label if (part := node_store.part_in(folder)) else None)


def _holds_shared_buffers(node_store: NodeStore, folder: str) -> bool:
    """Such a folder is of no use once its process has ended, since the snapshots have links of their own."""
    return any(name.startswith(SHARED_BUFFER_PREFIX) for name in os.listdir(os.path.join(node_store.path, folder)))


def _history_of(root: str, mount_id: str) -> RunHistory | None:
    """None for a root on another mount, and for a remote one: no store is called just because a record names it."""
    with suppress(WaypostError):
        if mount_id and mount_id == mount_id_of(root) and not (run := read_run(open_storage(root))).damage:
            return run.history
    return None


def _is_in_the_way(node_store: NodeStore, folder: str) -> bool:
    room = shutil.disk_usage(node_store.base)
    # A quarter, because slots never take more than half, and this process is about to need its own.
    is_short = node_store.level == MEMORY and room.used > room.total // 4
    return is_short or time() - os.path.getmtime(os.path.join(node_store.path, folder)) > _STALE_SECONDS
