"""Telling whether a path or URL is a folder or a file, on a disk or in an object store."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from waypost.errors import CorruptError
from waypost.reshard.files.folder import Folder
from waypost.universal_format.storage import Url, open_storage


class SourceLocation(NamedTuple):
    """A folder, or one `file` in it."""

    folder: Folder
    file: str | None = None


def parent_and_name(url: str) -> tuple[str, str] | None:
    """None for the top of a disk or a bucket."""
    scheme, separator, path = url.rstrip("/").rpartition("://")
    parent, slash, name = path.rpartition("/")
    if not name or (separator and not slash):
        return None
    return f"{scheme}{separator}{parent or '/'}", name


def folder_or_file(url: Url, options: Mapping[str, Any] | None, crc: bool = True) -> SourceLocation:
    """A folder; or for a file, the folder that it is in and its name."""
    folder = Folder(open_storage(url, options), crc=crc)
    if (above := parent_of(url, folder)) and is_file(folder):
        return SourceLocation(Folder(open_storage(above[0], options), crc=crc), above[1])
    return SourceLocation(folder)


def is_file(top: Folder) -> bool:
    """Of the location that its storage was opened at."""
    if "://" not in top.url:
        return os.path.isfile(top.url)
    # Some stores list a file as a folder that holds itself.
    above = parent_and_name(top.url)
    if above is None or top.names() not in ([], [above[1]]):
        return False
    try:
        return top.storage.size("") > 0
    except CorruptError:
        return False


def parent_of(url: Url, folder: Folder) -> tuple[str, str] | None:
    """`parent_and_name` of a folder opened at `url`. A remote `url` is used as given, as it may hold credentials."""
    return parent_and_name(os.fspath(url) if "://" in folder.url else folder.url)
