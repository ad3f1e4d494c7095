"""Freeing the shared memory that other runs of this user left on this node, without losing their work.

What their roots have superseded, or what belonged to a root that was deleted, is removed. The rest is moved to the
temporary folder once it is old or the memory is short. A restore of that run finds it there.
"""

import os
import shutil
from contextlib import suppress
from functools import cache
from time import time

from waypost.checkpoint.levels.parts import PART_FILE, Label
from waypost.checkpoint.levels.shelf import DISK, MEMORY, Lease, Shelf, anchor_of, shelves_here
from waypost.checkpoint.saving.retention import NodeView, may_delete
from waypost.errors import WaypostError
from waypost.universal_format.deadlines import blocking_call
from waypost.universal_format.run_log import read_run
from waypost.universal_format.storage import open_storage

_STALE_SECONDS = 24 * 3600


def clear_dead_runs(memory: Shelf, fallback: Shelf) -> None:
    """The arguments are this job's own shelves, which say where to look and are left alone."""

    @cache
    def view_of(root: str, anchor: str) -> NodeView:
        # No store is called that a record merely names, and in another container the path may be another folder.
        if not anchor or anchor != anchor_of(root):
            return NodeView(writing=True)
        try:
            run = read_run(open_storage(root))
        except WaypostError:
            return NodeView(writing=True)
        return NodeView(writing=True, history=None if run.damage else run.history)

    def is_needless(lease: Lease, label: Label | None) -> bool:
        return label is None or may_delete(label, view_of(label.root, lease.shelf.anchor_in(lease.folder)))

    for shelf in shelves_here(memory.base, None):
        name = os.path.basename(shelf.path)
        if name.partition("-")[0] == os.path.basename(memory.path).partition("-")[0]:
            continue
        for lease, part in shelf.orphans(lambda _: True):
            try:
                with suppress(OSError), blocking_call(f"clearing {lease.path}"):
                    if is_needless(lease, part.label if part else None):
                        lease.remove()
                if lease.release.alive and shelf.level == MEMORY and fallback.base != memory.base:
                    with suppress(OSError):
                        _move_if_in_the_way(lease, Shelf(DISK, os.path.join(os.path.dirname(fallback.path), name)))
            finally:
                lease.release()


def _move_if_in_the_way(lease: Lease, target: Shelf) -> None:
    memory = shutil.disk_usage(lease.shelf.base)
    is_stale = time() - os.path.getmtime(os.path.join(lease.path, PART_FILE)) > _STALE_SECONDS
    # Half, because this job is about to take at least two slots of its own.
    if (is_stale or memory.used > memory.total // 2) and (
        shutil.disk_usage(target.base).free > 2 * lease.shelf.nbytes_of(lease.folder)
    ):
        lease.move_to(target)
