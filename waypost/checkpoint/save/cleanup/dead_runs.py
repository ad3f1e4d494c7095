"""Freeing the shared memory that other runs of this user left on this node, without losing their work.

What belonged to a root that was deleted is removed. The rest stays for a quick restart until it is in the way. Then it
is removed if its root has superseded it, and otherwise moved to the temporary folder, where a restore still finds it.
"""

import os
import shutil
from contextlib import suppress
from functools import cache
from time import time

from waypost.checkpoint.levels.node_store import NodeStore, mount_id_of, node_stores_here
from waypost.checkpoint.levels.parts import PartLabel
from waypost.checkpoint.reports import DISK, MEMORY
from waypost.checkpoint.save.cleanup.retention import NodeView, may_delete
from waypost.errors import WaypostError
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.history import RunHistory
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage

_STALE_SECONDS = 24 * 3600


def clear_dead_runs(memory: NodeStore, fallback: NodeStore) -> None:
    """The arguments are this job's own node stores, which say where to look and are left alone."""
    history_of = cache(_history_of)

    def clear(node_store: NodeStore, folder: str, label: PartLabel | None) -> None:
        history = history_of(label.root, node_store.root_mount_in(folder)) if label else None
        is_of_deleted_root = label is not None and history is not None and history.run != label.identity.run
        if (
            not (is_of_deleted_root or _is_in_the_way(node_store, folder))
            or (lock := node_store.take(folder, label)) is None
        ):
            return
        try:
            if may_delete(label, NodeView(writing=True, history=history)):
                lock.remove()
            elif node_store.level == MEMORY and shutil.disk_usage(fallback.base).free > 2 * node_store.nbytes_of(
                folder
            ):
                lock.move_to(
                    NodeStore(DISK, os.path.join(os.path.dirname(fallback.path), os.path.basename(node_store.path)))
                )
        finally:
            lock.release()

    own_root = os.path.basename(memory.path).partition("-")[0]
    for node_store in node_stores_here(memory.base, None):
        for folder in node_store.folders() if not os.path.basename(node_store.path).startswith(own_root) else ():
            with suppress(OSError), blocking_call(f"clearing {node_store.path}"):
                clear(node_store, folder, part.label if (part := node_store.part_in(folder)) else None)


def _history_of(root: str, anchor: str) -> RunHistory | None:
    """None for a root on another mount, and for a remote one: no store is called just because a record names it."""
    with suppress(WaypostError):
        if anchor and anchor == mount_id_of(root) and not (run := read_run(open_storage(root))).damage:
            return run.history
    return None


def _is_in_the_way(node_store: NodeStore, folder: str) -> bool:
    room = shutil.disk_usage(node_store.base)
    # A quarter, because slots never take more than half, and this job is about to need its own.
    is_short = node_store.level == MEMORY and room.used > room.total // 4
    return is_short or time() - os.path.getmtime(os.path.join(node_store.path, folder)) > _STALE_SECONDS
