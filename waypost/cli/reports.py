"""Builds each command's report: the object that `--json` prints."""

import os
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from msgspec import to_builtins

from waypost.checkpoint.levels.node_store import NodeStore, node_stores_here
from waypost.checkpoint.levels.parts import NodeCopies, Part, PartSummary, group_by_checkpoint, newer_than_root
from waypost.checkpoint.reports import LEVELS, ROOT
from waypost.errors import CorruptError, FormatVersionError, NotFoundError, UsageError, WaypostError
from waypost.recovery.guard import FAILED_AUDIT, FAULT, ROLLBACK, SKIP, VETO, from_lineage
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.reader import ForeignReader, is_foreign
from waypost.universal_format.checksums import ZARR_FEATURE
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, Lineage, TensorEntry
from waypost.universal_format.rank_files import SHARED
from waypost.universal_format.reader import RankView, ShardedReader, StoredReader
from waypost.universal_format.run_listing import RunListing, locate, read_run, unfinished_attempts
from waypost.universal_format.run_log import pin, unpin, unused_shared_files
from waypost.universal_format.storage import Storage, open_storage
from waypost.universal_format.writer import detach

Report = dict[str, Any]


def listing(storage: Storage, staging_dir: str, local_dir: str | None) -> Report:
    """`waypost ls`: the root's checkpoints, and the snapshots of that run on this machine."""
    run = _run_at(storage)
    if run.is_empty:
        raise NotFoundError(f"there is no run at {run.url}")
    here = _copies_here(storage, run, staging_dir, local_dir)
    checkpoints = [
        {
            "step": found.step,
            "identity": to_builtins(found.identity),
            "folder": found.folder,
            "created": found.created,
            "nbytes": found.nbytes,
            "shared_bytes": found.shared_bytes,
            "ranks": found.world_size,
            "metrics": found.metrics,
            "pinned": found.folder in run.pinned,
            "damaged": found.damaged,
            "healthy": found.healthy,
            "current": run.is_current(found),
            "levels": _levels_of(here.pop(found.identity, None)) | {ROOT: found.world_size},
        }
        for found in run.checkpoints
    ]
    snapshots = [
        {
            "step": copies.label.step,
            "identity": to_builtins(identity),
            "ranks": copies.label.world_size,
            "saved": copies.label.saved,
            "healthy": copies.healthy,
            "current": run.history.is_current(identity),
            "levels": _levels_of(copies),
        }
        for identity, copies in sorted(here.items())
    ]
    return {
        "root": run.url,
        "checkpoints": checkpoints,
        "snapshots": snapshots,
        "unfinished": unfinished_attempts(run),
        "log_damage": run.damage,
    }


def contents(url: str, options: ReadOptions, match: str | None, rank: int | None) -> Report:
    """`waypost inspect`: the tensors and values of one checkpoint, in any format."""
    foreign = ForeignReader(url, options) if is_foreign(url, options) else None
    run, reader = (None, foreign) if foreign else locate(open_storage(url), options.step, even_unhealthy=True)
    manifest, per_rank = reader.manifest, set(reader.manifest.per_rank)
    if rank is not None and rank >= manifest.world_size:
        raise NotFoundError(f"{reader.url} was saved by {manifest.world_size} ranks, so it has no rank {rank}")
    # Without a rank only the manifest is read, so a checkpoint with damaged indexes can still be looked at.
    view = RankView(0, reader.entries, manifest.values) if rank is None else reader.view(rank)
    tensors: list[Report] = []
    values: list[Report] = []
    for name, entry in view.entries.items():
        if match is not None and not fnmatchcase(name, match):
            continue
        common = {"name": name, "per_rank": name in per_rank}
        if isinstance(entry, TensorEntry):
            kind = {"dtype": entry.dtype, "shape": list(entry.shape), "nbytes": entry.nbytes}
            tensors.append({**common, **kind, "alias_of": entry.alias_of})
        else:
            values.append({**common, "value": view.values[name]})
    if match is not None and not tensors and not values:
        raise NotFoundError(f"no name in {reader.url} matches {match!r}; a pattern must match the whole name")
    lineage = run.history.lineage_of(manifest) if run else manifest.lineage
    is_zarr = ZARR_FEATURE in manifest.features
    return {
        "url": reader.url,
        "format": foreign.contents.format if foreign else f"waypost {'Zarr' if is_zarr else 'sharded'}",
        "version": None if foreign else manifest.version,
        "step": manifest.step,
        "identity": None if foreign else to_builtins(manifest.identity),
        "created": manifest.created,
        "nbytes": manifest.nbytes,
        "shared_bytes": manifest.shared_bytes,
        "ranks": manifest.world_size,
        "metrics": manifest.metrics,
        "non_finite": manifest.non_finite,
        "producer": manifest.producer,
        "lineage": to_builtins({"parent": manifest.lineage.parent, "events": lineage.events}),
        "bad_steps": _bad_steps(lineage),
        "tensors": tensors,
        "values": values,
        "notes": foreign.contents.notes if foreign else [],
        "left_behind": [left._asdict() for left in foreign.contents.left_behind] if foreign else [],
        "log_damage": run.damage if run else [],
    }


def _bad_steps(lineage: Lineage) -> Report:
    """What the guard had done up to a checkpoint. The lineage has only its latest events, but the counts of all."""
    state = from_lineage(lineage)
    names = {"vetoed_steps": VETO, "skipped_steps": SKIP, "rollbacks": ROLLBACK}
    names |= {"worker_faults": FAULT, "failed_audits": FAILED_AUDIT}
    counts = {name: state.totals.get(kind, 0) for name, kind in names.items()}
    return counts | {"left_out": [[one.start, one.stop] for one in state.left_out]}


def findings(storage: Storage, step: int | None, every: bool) -> Report:
    """`waypost verify`: the damage in one checkpoint, or in `every` one of a run."""
    log_damage: list[str] = []
    if os.path.isfile(storage.url):
        _refuse_foreign(storage.url, step)
    if storage.exists(MANIFEST_FILE):
        checked = [_verify_single(storage, step)]
    else:
        run = read_run(storage)
        if run.is_empty and not run.damage:
            _refuse_foreign(storage.url, step)
        log_damage = run.damage
        if run.checkpoints and every:
            chosen = run.checkpoints
        else:
            chosen = [run.choose(step, even_unhealthy=True)] if run.checkpoints or not log_damage else []
        checked = []
        for found in chosen:
            try:
                damage = _damage_in(ShardedReader(storage, found.path, found.manifest))
            except (CorruptError, FormatVersionError) as error:
                damage = [str(error)]
            # Files that a running job's retention has deleted meanwhile are not damage.
            if not damage or any(found.folder == kept.folder for kept in read_run(storage).checkpoints):
                checked.append({"url": storage.describe(found.path), "step": found.step, "damage": damage})
        if chosen and not checked:
            raise NotFoundError(f"retention removed what was being verified at {run.url}; pin a step and verify that")
    ok = not log_damage and not any(found["damage"] for found in checked)
    return {"ok": ok, "checkpoints": checked, "log_damage": log_damage}


def _refuse_foreign(url: str, step: int | None) -> None:
    if is_foreign(url, ReadOptions(step=step)):
        raise NotFoundError(f"{url} is not in waypost's sharded or Zarr form, and verify checks only those")


def _damage_in(reader: StoredReader) -> list[str]:
    from waypost.universal_format.verify import find_damage  # importing its CRC library would slow every command

    return find_damage(reader)


def _verify_single(storage: Storage, step: int | None) -> Report:
    try:
        _, reader = locate(storage, step)
    except (CorruptError, FormatVersionError) as error:
        return {"url": storage.url, "step": None, "damage": [str(error)]}
    return {"url": storage.url, "step": reader.manifest.step, "damage": _damage_in(reader)}


def set_pin(storage: Storage, step: int, pinned: bool) -> Report:
    """`waypost pin`: exempt a step's checkpoint from retention, or hand it back."""
    run = _run_at(storage)
    changed = [run.choose(step)]
    if pinned:
        pin(storage, changed[0])
    else:
        # After a rollback, the pinned checkpoint of a step need not be the newest of that step.
        changed = [found for found in run.checkpoints if found.step == step and found.folder in run.pinned]
        for found in changed:
            unpin(storage, found)
    return {"root": run.url, "step": step, "pinned": pinned, "folders": [found.folder for found in changed]}


def detached(storage: Storage, step: int | None) -> Report:
    """`waypost detach`: give a checkpoint's folder its own copy of the files that it shares with others."""
    _, reader = locate(storage, step)
    copied = detach(reader) if isinstance(reader, ShardedReader) else {}
    return {"url": reader.url, "step": reader.manifest.step, "copied": list(copied), "nbytes": sum(copied.values())}


def _run_at(storage: Storage) -> RunListing:
    if storage.exists(MANIFEST_FILE):
        raise UsageError(f"{storage.url} is a single checkpoint; give its run's root, or use inspect")
    return read_run(storage)


def collect(root: Storage | None, staging_dir: str, local_dir: str | None, force: bool, dry_run: bool) -> Report:
    """`waypost gc`: remove what ended jobs have left in this machine's memory and on its local disk."""

    @cache
    def run_at(url: str) -> RunListing | None:
        """Read a run, but only at the user's root or a local one. gc contacts no store that only a snapshot names."""
        try:
            return read_run(root or open_storage(url)) if root or "://" not in url else None
        except WaypostError:
            return None

    def why_keep(part: Part | None) -> str | None:
        """A save's part must stay while its upload to the root may still be pending."""
        if force or part is None or not (label := part.label).saved:
            return None
        if (run := run_at(label.root)) is None:
            return "it is a save that its root may lack; give that root, or --force"
        ours = run.has_seen(label.identity) and not run.disowns(label.identity, label.writer)
        if ours and label.healthy and not run.history.is_superseded(label.identity):
            return "it is a save that the next start will finish; --force removes it"
        return None

    removed, kept = [], []
    for node_store in node_stores_here(staging_dir, local_dir, root):
        seen = {name: _describe_part(node_store, name, node_store.part_in(name)) for name in node_store.folders()}
        for lock, part in node_store.orphans(lambda _: True):
            seen.pop(lock.folder, None)
            described = _describe_part(node_store, lock.folder, part)
            if why := why_keep(part):
                kept.append(described | {"why": why})
            else:
                removed.append(described)
            if why or dry_run:
                lock.release()
            else:
                lock.remove()
        kept += [described | {"why": "its job is running"} for described in seen.values()]
    if root is not None and (names := root.list(SHARED)):
        for name in unused_shared_files(read_run(root), names, of_any_run=True):
            path, unknown = f"{SHARED}/{name}", dict.fromkeys(("step", "rank"))
            described = {
                "path": root.describe(path),
                "level": ROOT,
                "nbytes": root.size(path),
                "root": root.url,
            } | unknown
            if not force:
                # No lock shows whether a job on another machine is about to commit a checkpoint that has it.
                kept.append(described | {"why": "a running job may be about to use it; --force removes it"})
                continue
            removed.append(described)
            if not dry_run:
                root.remove_file(path)
    return {"removed": removed, "kept": kept, "nbytes": sum(found["nbytes"] for found in removed), "dry_run": dry_run}


def _describe_part(node_store: NodeStore, folder: str, part: Part | None) -> Report:
    label = part.label if part else None
    return {
        "path": f"{node_store.path}/{folder}",
        "level": node_store.level,
        "nbytes": node_store.nbytes_of(folder),
        "root": label and label.root,
        "step": label and label.step,
        "rank": label and label.rank,
    }


def _copies_here(root: Storage, run: RunListing, staging_dir: str, local_dir: str | None) -> dict[Identity, NodeCopies]:
    """The run's checkpoints and snapshots on this machine, without those that the root has deleted or predates."""
    stores = node_stores_here(staging_dir, local_dir, root)
    found = group_by_checkpoint({number: map(PartSummary.of, store.held()) for number, store in enumerate(stores)}, run)
    seen_commits = (pair for store in stores for pair in store.seen_commits())
    stale_identities = {*newer_than_root(run, found, seen_commits), *run.history.deleted}
    return {identity: copies for identity, copies in found.items() if identity not in stale_identities}


def _levels_of(copies: NodeCopies | None) -> dict[str, int]:
    """How many ranks' parts each level has."""
    return {level: len(copies.ranks[level]) for level in LEVELS if copies and level in copies.ranks}
