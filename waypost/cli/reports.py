"""What each command finds, as the object that `--json` prints."""

import os
from fnmatch import fnmatchcase
from typing import Any

from msgspec import to_builtins

from waypost.checkpoint.reports import ROOT
from waypost.cli.levels import copies_here, levels_of
from waypost.errors import CorruptError, FormatVersionError, NotFoundError, UsageError
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.reader import ForeignReader, is_foreign
from waypost.universal_format.manifest import MANIFEST_FILE, TensorEntry
from waypost.universal_format.reader import RankView, ShardedReader, StoredReader
from waypost.universal_format.run_log import Run, locate, pin, read_run, unfinished_attempts, unpin
from waypost.universal_format.storage import Storage, open_storage

Report = dict[str, Any]


def listing(storage: Storage, staging_dir: str, local_dir: str | None) -> Report:
    run = _run_at(storage)
    if not run.slot and not run.checkpoints:
        raise NotFoundError(f"there is no run at {run.url}")
    here = copies_here(storage, run, staging_dir, local_dir)
    checkpoints = [
        {
            "step": found.step,
            "identity": to_builtins(found.identity),
            "folder": found.folder,
            "created": found.created,
            "nbytes": found.nbytes,
            "ranks": found.world_size,
            "metrics": found.metrics,
            "pinned": found.folder in run.pinned,
            "damaged": found.damaged,
            "healthy": found.healthy,
            "current": run.is_current(found),
            "levels": levels_of(here.pop(found.identity, None)) | {ROOT: found.world_size},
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
            "levels": levels_of(copies),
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


def contents(url: str, reading: ReadOptions, match: str | None, rank: int | None) -> Report:
    foreign = ForeignReader(url, reading) if is_foreign(url, reading) else None
    run, reader = (None, foreign) if foreign else locate(open_storage(url), reading.step, even_unhealthy=True)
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
    return {
        "url": reader.url,
        "format": foreign.contents.format if foreign else f"waypost {'Zarr' if manifest.features else 'sharded'}",
        "version": None if foreign else manifest.version,
        "step": manifest.step,
        "identity": None if foreign else to_builtins(manifest.identity),
        "created": manifest.created,
        "nbytes": manifest.nbytes,
        "ranks": manifest.world_size,
        "metrics": manifest.metrics,
        "non_finite": manifest.non_finite,
        "producer": manifest.producer,
        "lineage": to_builtins({"parent": manifest.lineage.parent, "events": manifest.lineage.events}),
        "tensors": tensors,
        "values": values,
        "notes": foreign.contents.notes if foreign else [],
        "left_behind": [left._asdict() for left in foreign.contents.left_behind] if foreign else [],
        "log_damage": run.damage if run else [],
    }


def findings(storage: Storage, step: int | None, every: bool) -> Report:
    log_damage: list[str] = []
    if os.path.isfile(storage.url):
        _refuse_foreign(storage.url, step)
    if storage.exists(MANIFEST_FILE):
        checked = [_check_alone(storage, step)]
    else:
        run = read_run(storage)
        if not (run.slot or run.checkpoints or run.damage):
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
            # Files that a running job's retention took meanwhile are not damage.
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


def _check_alone(storage: Storage, step: int | None) -> Report:
    try:
        _, reader = locate(storage, step)
    except (CorruptError, FormatVersionError) as error:
        return {"url": storage.url, "step": None, "damage": [str(error)]}
    return {"url": storage.url, "step": reader.manifest.step, "damage": _damage_in(reader)}


def set_pin(storage: Storage, step: int, pinned: bool) -> Report:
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


def _run_at(storage: Storage) -> Run:
    if storage.exists(MANIFEST_FILE):
        raise UsageError(f"{storage.url} is a single checkpoint; give its run's root, or use inspect")
    return read_run(storage)
