"""Freeing the shared memory that other runs of this user left on this node, without losing their work.

What belonged to a root that was deleted is removed. The rest stays for a quick restart until it is in the way. Then it
is removed if its root has superseded it, and otherwise moved to the temporary folder, where a restore still finds it.
"""

import os
import shutil
from contextlib import suppress
from functools import cache
from time import time

from waypost.checkpoint.levels.parts import Label
from waypost.checkpoint.levels.shelf import DISK, MEMORY, Shelf, anchor_of, shelves_here
from waypost.checkpoint.saving.retention import NodeView, may_delete
from waypost.errors import WaypostError
from waypost.universal_format.deadlines import blocking_call
from waypost.universal_format.history import History
from waypost.universal_format.run_log import read_run
from waypost.universal_format.storage import open_storage

_STALE_SECONDS = 24 * 3600


def clear_dead_runs(memory: Shelf, fallback: Shelf) -> None:
    """The arguments are this job's own shelves, which say where to look and are left alone."""
    history_of = cache(_history_of)

    def clear(shelf: Shelf, folder: str, label: Label | None) -> None:
        history = history_of(label.root, shelf.anchor_in(folder)) if label else None
        is_of_deleted_root = label is not None and history is not None and history.run != label.identity.run
        if not (is_of_deleted_root or _is_in_the_way(shelf, folder)) or (lease := shelf.take(folder, label)) is None:
            return
        try:
            if may_delete(label, NodeView(writing=True, history=history)):
                lease.remove()
            elif shelf.level == MEMORY and shutil.disk_usage(fallback.base).free > 2 * shelf.nbytes_of(folder):
                lease.move_to(Shelf(DISK, os.path.join(os.path.dirname(fallback.path), os.path.basename(shelf.path))))
        finally:
            lease.release()

    own_root = os.path.basename(memory.path).partition("-")[0]
    for shelf in shelves_here(memory.base, None):
        for folder in shelf.folders() if not os.path.basename(shelf.path).startswith(own_root) else ():
            with suppress(OSError), blocking_call(f"clearing {shelf.path}"):
                clear(shelf, folder, part.label if (part := shelf.part_in(folder)) else None)


def _history_of(root: str, anchor: str) -> History | None:
    """None for a remote root, since no store is called that a record merely names, and for one on another mount."""
    with suppress(WaypostError):
        if anchor and anchor == anchor_of(root) and not (run := read_run(open_storage(root))).damage:
            return run.history
    return None


def _is_in_the_way(shelf: Shelf, folder: str) -> bool:
    room = shutil.disk_usage(shelf.base)
    # A quarter, because slots never take more than half, and this job is about to need its own.
    is_short = shelf.level == MEMORY and room.used > room.total // 4
    return is_short or time() - os.path.getmtime(os.path.join(shelf.path, folder)) > _STALE_SECONDS
