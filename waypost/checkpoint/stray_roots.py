"""Telling a new run from a slightly wrong URL, at which starting from step 0 would silently ignore checkpoints."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from waypost.checkpoint.options import DIRECT_ADVICE, Advice
from waypost.errors import CorruptError, NotFoundError, StorageError, some_of
from waypost.reshard.files.folder import Folder
from waypost.universal_format.manifest import UNFINISHED_FILE
from waypost.universal_format.rank_files import SHARED
from waypost.universal_format.storage import Storage, Url, open_storage

_CHECKPOINT = r"step-([0-9]+|none)-e[0-9]+-c[0-9]+-[0-9a-f]{8}"
_CHECKPOINT_FILES = r"tilings\.bin|zarr\.json|index-[0-9]{5,}\.json|data-[0-9]{5,}\.safetensors"
# A plain .bin file is as often a set of tokens as a checkpoint, so only the names of Hugging Face's count.
_FOREIGN_FILES = (
    r".*\.(pt|pth|ckpt|safetensors|distcp|pt\.tar|pth\.tar)|(.*/)?(pytorch_model.*\.bin|mp_rank_[0-9_]+)"
    r"|(.*/)?(latest_checkpointed_iteration\.txt|latest_universal)"
)
_MAX_LOOKED_INTO = 256


def check_is_new(storage: Storage, advice: Advice = DIRECT_ADVICE) -> None:
    """Raise if a location with no checkpoint in its log is no new root, but part of a root or of a conversion."""
    url, names = storage.url, sorted(storage.list(""))
    if UNFINISHED_FILE in names:
        raise NotFoundError(f"{url} is a conversion that has not finished; run the same `waypost convert` again")
    if folders := [name for name in names if re.fullmatch(_CHECKPOINT, name)]:
        raise NotFoundError(
            f"{url} is not a run's root, but holds checkpoints such as {folders[-1]}; give the root above "
            f"`checkpoints`, or read that one folder with {advice.go_on_from.format('folder')}"
        )
    is_named_like_one = re.fullmatch(_CHECKPOINT, url.rstrip("/").rpartition("/")[2])
    if is_named_like_one or any(re.fullmatch(_CHECKPOINT_FILES, name) for name in names):
        raise NotFoundError(
            f"{url} is the folder of a checkpoint that has no manifest: it never finished, or has been removed; "
            "give its run's root"
        )


def check_has_no_foreign(url: Url, options: Mapping[str, Any] | None, advice: Advice = DIRECT_ADVICE) -> None:
    """Raise if a root with no checkpoint of its own holds other frameworks', as after a job has moved to waypost."""
    folder = Folder(open_storage(url, options))
    names = [name for name in folder.names() if name not in ("log", "pins", "checkpoints", SHARED)]
    if "checkpoints" in folder.names():
        inner = folder.sub("checkpoints").names()
        names += [f"checkpoints/{name}" for name in inner if not re.fullmatch(_CHECKPOINT, name)]
    if theirs := [name for name in names[-_MAX_LOOKED_INTO:] if _is_foreign(folder, name)]:
        raise NotFoundError(
            f"{folder.url} has no checkpoint of waypost's to resume from, but it holds {some_of(theirs, 4)}. To go "
            f"on from one, use {advice.go_on_from.format('its path')}{advice.until_saved}. To "
            f"begin at step 0, give the run a folder of its own, or use {advice.start_anew}"
        )


def _is_foreign(root: Folder, name: str) -> bool:
    if re.fullmatch(_FOREIGN_FILES, name):
        return True
    with suppress(CorruptError, StorageError):
        inside = root.sub(name).names()
        # A root of waypost's in a subfolder, such as one for the best weights, is not this run's.
        is_ours = {"log", "checkpoints"} <= {*inside}
        return not is_ours and any(re.fullmatch(_FOREIGN_FILES, file) for file in inside)
    return False
