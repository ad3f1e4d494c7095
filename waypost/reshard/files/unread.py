"""Naming each file of a source that the target does not get, and why."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator

from waypost.errors import some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.side_files import BASE_FILE, CODE, DOCUMENT, STEP_FOLDER, is_folder
from waypost.reshard.model.contents import Contents
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.zarr_reader import NODE_FILE

# The first pattern that matches a file's name gives the reason.
_REASONS = (
    (DOCUMENT, "it is a document or a hidden file, which no loader reads"),
    (CODE, "it is code, which is never run or carried over; copy it if you trust it"),
    (r"adapter_(model\..*|config\.json)", "it is of a PEFT adapter, which is read if its config is the source"),
    (
        r"(rng_state|scaler|training_args|(trainer|waypost)_state|optimizer|scheduler).*",
        "it is the Trainer's own state",
    ),
    (STEP_FOLDER, "it is another step"),
    (r"(config|params)\.json", "it is no config of transformers, diffusers or timm, so only its settings are read"),
    (r"(?s).*", "it is none of the weights that were read, and no config or tokenizer file"),
)
_NATIVE = r"log|checkpoints|events|swept\.json|tilings\.bin|(manifest|zarr|index-\d+)\.json|(data|own)-\d+\.safetensors"


def leave_unread(contents: Contents, folder: Folder, used: Iterable[str | None]) -> None:
    """Record the files of a folder that a reader has not `used`. Documents matter only to a conversion."""
    paths = _others(folder, {folder.describe(path) for path in (*used, *contents.side_files) if path})
    _leave(contents, [path for path in paths if not re.fullmatch(DOCUMENT, posixpath.basename(path))])


def leave_files(contents: Contents, folder: Folder, used: Collection[str], prefix: str = "") -> None:
    """Record all files of the folder whose URLs are not `used`, unless they are on the list already."""
    named = {name for left in contents.left_behind for name in left.name.split(", ")}
    _leave(contents, [prefix + path for path in _others(folder, used) if prefix + path not in named])


def _leave(contents: Contents, paths: list[str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for path in paths:
        why = next(why for pattern, why in _REASONS if re.fullmatch(pattern, posixpath.basename(path)))
        by_reason.setdefault(why, []).append(path)
    for why, names in by_reason.items():
        contents.leave_behind(some_of(names, len(names)), why)


def _others(top: Folder, used: Collection[str]) -> Iterator[str]:
    """The paths that are not `used`. A folder of which nothing is used stands for all its files."""
    above: set[str] = set()
    for url in used:
        while "/" in url and (url := url.rpartition("/")[0]) not in above:
            above.add(url)

    def under(folder: Folder, at: str) -> Iterator[str]:
        names = folder.names()
        # Of waypost's own checkpoints only the manifest is marked as used. It vouches for the rest.
        is_native = folder.describe(MANIFEST_FILE) in used or folder.describe("checkpoints") in above
        for name in names:
            url = f"{folder.url.rstrip('/')}/{name}"
            if (
                url in used
                or name.startswith(".waypost-")
                or name == BASE_FILE
                or (is_native and re.fullmatch(_NATIVE, name))
            ):
                continue
            if not name.isprintable():
                yield at + ascii(name)
            elif url in above:
                yield from under(folder.sub(name), f"{at}{name}/")
            elif is_native and NODE_FILE in names and NODE_FILE in folder.sub(name).names():
                continue
            elif "://" in url or not (is_folder(folder, name) and os.access(url, os.R_OK) and not os.listdir(url)):
                yield at + name

    return under(top, "")
