"""Detecting a location's format from the names in it. A path one level too high or too low is followed or explained."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from waypost.errors import CorruptError, NotFoundError, StorageError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.locations import SourceLocation, folder_or_file, parent_of
from waypost.reshard.formats.registry import DETECTION_ORDER, SHARDED, TORCH, Format, format_in
from waypost.universal_format.manifest import MANIFEST_FILE, SIDE_FOLDER, UNFINISHED_FILE
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import Storage, Url, open_storage

_MAX_SCANNED = 256
_NATIVE_DATA = r"(data|own)-\d{5,}\.safetensors"
WEIGHTS = r".*\.(pt|pth|ckpt|bin|safetensors|pt\.tar|pth\.tar)"
# Files that are only a part of a checkpoint, wherever they have been copied to.
_NEVER_WHOLE = (
    r".*-\d+-of-0*(?!1\.)[1-9]\d*\.(safetensors|bin)|layer_\d+(-model_\d+)?-model_states\.pt|model_optim_rng\.pt"
)
_UNIVERSAL_SLOTS = {"fp32.pt", "exp_avg.pt", "exp_avg_sq.pt"}
_UNIVERSAL_PART = r".*/zero/([^/]+/(fp32|exp_avg|exp_avg_sq|step)|optimizer_state)\.pt"
_RANK = r"(?<![a-z])(rank|shard|stage|tp|pp|mp|consolidated)[._-]?\d+"


class NothingFoundError(NotFoundError):
    """Neither the location nor the level above or below it holds a checkpoint."""


class Detected(NamedTuple):
    """What a location holds. SHARDED stands for both of waypost's forms and TORCH for any single file.

    Their readers tell the rest from the files' contents.
    """

    format: Format
    location: SourceLocation
    # What to tell the user about how the checkpoint was found.
    note: str | None = None


def is_native(storage: Storage) -> bool:
    """Whether the folder is a waypost run or checkpoint."""
    if "://" not in storage.url and not os.path.isdir(storage.url):
        return False
    names = storage.list("")
    if MANIFEST_FILE in names:
        # Other tools write a manifest.json too. Even a damaged one of waypost's has waypost's other files beside it.
        has_weights = any(re.fullmatch(WEIGHTS, name) and not re.fullmatch(_NATIVE_DATA, name) for name in names)
        return has_native_files(names) or not (has_weights or format_in(Folder(storage)))
    if not any(name in names and Folder(storage, name).names() for name in ("log", "checkpoints")):
        return False
    if "://" not in storage.url and any(os.path.isfile(storage.describe(name)) for name in ("log", "checkpoints")):
        return False
    return not read_run(storage).is_empty


def detect(url: Url, options: Mapping[str, Any] | None, step: int | None = None, crc: bool = True) -> Detected:
    folder, file = folder_or_file(url, options, crc)
    if file is not None:
        return _single_file(folder, file)
    refuse_unfinished(folder)
    if is_native(folder.storage):
        return Detected(SHARDED, SourceLocation(folder))
    above = parent_of(url, folder) if folder.names() else None
    parent = Folder(open_storage(above[0], options)) if above else None
    if parent and UNFINISHED_FILE in _names_if_allowed(parent):
        refuse_unfinished(parent)
    if found := format_in(folder):
        return Detected(found, SourceLocation(folder))
    if parent and above:
        _refuse_part(parent, above[1])
    return _found_inside(os.fspath(url), folder, options, step)


def refuse_unfinished(folder: Folder) -> None:
    if UNFINISHED_FILE in folder.names():
        raise NotFoundError(f"{folder.url} is a conversion that has not finished; run the same `waypost convert` again")


def has_native_files(names: Sequence[str]) -> bool:
    return any(re.fullmatch(r"tilings\.bin|zarr\.json|index-\d+\.json", name) for name in names)


def _single_file(folder: Folder, name: str) -> Detected:
    names = _names_if_allowed(folder)
    if UNFINISHED_FILE in names:
        refuse_unfinished(folder)
    _refuse_part(folder, name)
    if re.fullmatch(_NEVER_WHOLE, name) or re.fullmatch(_UNIVERSAL_PART, folder.describe(name)):
        raise NotFoundError(f"{folder.describe(name)} is one part of a checkpoint; give the folder that has them all")
    # A file that is named like a rank's gets only a note: ranks often save the same state, and users look into one
    # rank's file to write a spec.
    note = None
    if re.search(_RANK, name) and (
        others := [o for o in names if o != name and _without_rank(o) == _without_rank(name)]
    ):
        note = f"{name} may be one rank's part, as {some_of(others, 2)} is beside it; --spec joins ranks' files"
    return Detected(TORCH, SourceLocation(folder, name), note)


def _without_rank(name: str) -> str:
    return re.sub(_RANK, "#", name)


def _names_if_allowed(folder: Folder) -> list[str]:
    """The folder's names, or none if listing is refused. A user need not have access above the path they gave."""
    try:
        return folder.names()
    except StorageError:
        return []


def _refuse_part(parent: Folder, name: str) -> None:
    """Raise if `name` is a part of a checkpoint. One rank's file often loads by itself, as a fraction of the model."""
    for signs, _ in DETECTION_ORDER:
        if not re.fullmatch(signs.part, name):
            continue
        if re.fullmatch(r".*/mp_rank_\d+(_\d+)*", parent.url):
            whole = parent.url.rpartition("/")[0]
        elif _names_if_allowed(parent) and format_in(parent):
            whole = parent.url
        else:
            continue
        raise NotFoundError(f"{parent.describe(name)} is one part of a {signs.title} checkpoint; give {whole}")
    names = _names_if_allowed(parent)
    is_ours = MANIFEST_FILE in names and {"tilings.bin", "zarr.json"} & {*names}
    is_in_run = name in ("log", SIDE_FOLDER) and {"log", "checkpoints"} <= {*names}
    if is_ours or is_in_run or re.fullmatch(_NATIVE_DATA, name):
        raise NotFoundError(f"{parent.describe(name)} is one part of a waypost checkpoint; give {parent.url}")


def _found_inside(url: str, folder: Folder, options: Mapping[str, Any] | None, step: int | None) -> Detected:
    """The one checkpoint that lies directly inside the folder. Raises if there is none, or several."""
    names = [name for name in folder.names() if not name.startswith(".")]
    if any(re.fullmatch(_NATIVE_DATA, name) for name in names):
        raise NothingFoundError(
            f"there is no checkpoint at {folder.url}: it has no manifest, so its save never finished"
        )
    if {*names} >= _UNIVERSAL_SLOTS:
        raise NotFoundError(f"{folder.url} is one part of a DeepSpeed checkpoint; give the folder that holds `zero`")
    files = [name for name in names if re.fullmatch(WEIGHTS, name) and not folder.sub(name).names()[1:]]
    inner = [name for name in names[:_MAX_SCANNED] if name not in files and _may_hold_checkpoint(folder.sub(name))]
    candidates = files + inner
    if len(candidates) > 1 and step is not None:
        candidates = [name for name in candidates if re.search(rf"(?<!\d)0*{step}(?!\d)", name)] or candidates
    if len(candidates) > 1 or (candidates and len(names) > _MAX_SCANNED):
        may_be_ranks = files[1:] or all(re.search(_RANK, name) for name in candidates)
        ranks = "; if they are the ranks of one checkpoint, describe them with --spec" if may_be_ranks else ""
        raise NotFoundError(f"{folder.url} holds several checkpoints ({some_of(candidates)}); give one of them{ranks}")
    if not candidates and "zarr.json" in names:
        raise NothingFoundError(
            f"there is no checkpoint at {folder.url}: it is Zarr with no {MANIFEST_FILE}; if it is one part of a "
            "waypost checkpoint, give the folder that has that file"
        )
    if not candidates:
        holds = f", which holds {some_of(names, 4)}" if names and not {"log", "checkpoints"} & {*names} else ""
        raise NothingFoundError(f"there is no checkpoint at {folder.url}{holds}")
    note = f"{folder.url} holds one checkpoint, {candidates[0]}, which is the one that was read"
    if candidates[0] in files:
        return _single_file(folder, candidates[0])._replace(note=note)
    return detect(f"{url.rstrip('/')}/{candidates[0]}", options, step, folder.checks_crc)._replace(note=note)


def _may_hold_checkpoint(folder: Folder) -> bool:
    try:
        names = folder.names()
        is_ours = MANIFEST_FILE in names or UNFINISHED_FILE in names or {"log", "checkpoints"} <= {*names}
        return is_ours or format_in(folder) is not None or any(re.fullmatch(WEIGHTS, name) for name in names)
    except (StorageError, CorruptError):
        return False
