"""What this machine's memory and disk hold, and removing what no process will come back for."""

from functools import cache
from typing import Any

from waypost.checkpoint.levels.node_store import NodeStore, node_stores_here
from waypost.checkpoint.levels.parts import Label, Part
from waypost.checkpoint.levels.survey import Copies, PartSummary, collate, outrun
from waypost.checkpoint.reports import LEVELS
from waypost.errors import WaypostError
from waypost.universal_format.manifest import Identity
from waypost.universal_format.run_log import Run, read_run
from waypost.universal_format.storage import Storage, open_storage


def copies_here(root: Storage, run: Run, staging_dir: str, local_dir: str | None) -> dict[Identity, Copies]:
    node_stores = node_stores_here(staging_dir, local_dir, root)
    found = collate(
        {number: map(PartSummary.of, node_store.held()) for number, node_store in enumerate(node_stores)}, run
    )
    disowned = outrun(run, found, (pair for node_store in node_stores for pair in node_store.witnesses())) | {
        *run.history.deleted
    }
    return {identity: copies for identity, copies in found.items() if identity not in disowned}


def levels_of(copies: Copies | None) -> dict[str, int]:
    """How many ranks' parts each level has."""
    return {level: len(copies.ranks[level]) for level in LEVELS if copies and level in copies.ranks}


def collect(
    root: Storage | None, staging_dir: str, local_dir: str | None, force: bool, dry_run: bool
) -> dict[str, Any]:
    @cache
    def run_at(url: str) -> Run | None:
        """Only a root that was named, or a local one: gc calls no store that it merely read of."""
        try:
            return read_run(root or open_storage(url)) if root or "://" not in url else None
        except WaypostError:
            return None

    def why_keep(part: Part | None) -> str | None:
        if force or part is None or not part.label.saved:
            return None
        return _why_owed(part.label, run_at(part.label.root))

    removed, kept = [], []
    for node_store in node_stores_here(staging_dir, local_dir, root):
        seen = {folder: _segment(node_store, folder, node_store.part_in(folder)) for folder in node_store.folders()}
        for lease, part in node_store.orphans(lambda _: True):
            seen.pop(lease.folder, None)
            segment = _segment(node_store, lease.folder, part)
            if why := why_keep(part):
                kept.append(segment | {"why": why})
            else:
                removed.append(segment)
            if why or dry_run:
                lease.release()
            else:
                lease.remove()
        kept += [segment | {"why": "its job is running"} for segment in seen.values()]
    return {"removed": removed, "kept": kept, "nbytes": sum(found["nbytes"] for found in removed), "dry_run": dry_run}


def _why_owed(label: Label, run: Run | None) -> str | None:
    if run is None:
        return "it is a save that its root may lack; give that root, or --force"
    ours = run.has_seen(label.identity) and not run.disowns(label.identity, label.writer)
    if ours and label.healthy and not run.history.is_superseded(label.identity):
        return "it is a save that the next start will finish; --force removes it"
    return None


def _segment(node_store: NodeStore, folder: str, part: Part | None) -> dict[str, Any]:
    label = part.label if part else None
    return {
        "path": f"{node_store.path}/{folder}",
        "level": node_store.level,
        "nbytes": node_store.nbytes_of(folder),
        "root": label and label.root,
        "step": label and label.step,
        "rank": label and label.rank,
    }
