"""Opens a source's path or URL as a folder or a file, and reads its files, refusing paths that lead out of it."""

import json
import os
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

from waypost.errors import CorruptError
from waypost.reshard.files.read_ahead import SourceFile
from waypost.universal_format.checksums import refuse_lfs_pointer
from waypost.universal_format.storage import Storage, Url, open_storage

MAX_TEXT_BYTES = 256 << 20
_UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")


def decode_text(data: bytes, where: str) -> str:
    """Decode text as editors save it: UTF-8 or UTF-16, with or without a BOM, and with any line ends."""
    refuse_lfs_pointer(data, where)
    try:
        text = data.decode("utf-16" if data.startswith(_UTF16_BOMS) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise CorruptError(f"{where} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_json(data: bytes, where: str) -> Any:
    text = decode_text(data, where)
    try:
        return json.loads(text)
    except RecursionError:
        raise CorruptError(f"{where} is malformed: it is nested too deeply") from None
    except ValueError as error:
        raise CorruptError(f"{where} is not valid JSON: {error}") from None


class Folder:
    """A folder of a source. Its subfolders share its `checks_crc` and `stamps`."""

    def __init__(self, storage: Storage, path: str = "", parent: "Folder | None" = None, crc: bool = True) -> None:
        self.storage, self.path = storage, path
        # Whether the checksums that archives carry are compared.
        self.checks_crc: bool = parent.checks_crc if parent else crc
        # The size and version of each file when it was first used, by path, to detect a source that changes.
        self.stamps: dict[str, tuple[int, str]] = parent.stamps if parent else {}
        self._names: list[str] | None = None
        self._files: dict[str, SourceFile] = {}

    @property
    def url(self) -> str:
        return self.storage.describe(self.path)

    def describe(self, file: str) -> str:
        return self.file(file).where

    def file(self, name: str) -> SourceFile:
        """The one object for this file, which all its tensors share."""
        if not isinstance(name, str) or name not in self._files:
            return self._files.setdefault(name, SourceFile(self.storage, self.path_of(name)))
        return self._files[name]

    def path_of(self, file: str) -> str:
        """The storage path of `file`. The name is checked, since it may come from an untrusted index file."""
        is_text = isinstance(file, str) and file.encode(errors="ignore").decode() == file and "\0" not in file
        if not is_text or not file or file.startswith("/") or ".." in file.split("/"):
            shown = repr(file[:200]) if isinstance(file, str) else f"a {type(file).__name__}"
            raise CorruptError(f"{self.url} is malformed: it refers to {shown}, which is no file in it")
        return posixpath.join(self.path, posixpath.normpath(file))

    def sub(self, name: str) -> "Folder":
        return Folder(self.storage, self.path_of(name), self)

    def names(self) -> list[str]:
        """The names of the files and folders in it; [] if the path is missing or is a file."""
        if self._names is None:
            is_file = "://" not in self.storage.url and posixpath.isfile(self.url)
            self._names = [] if is_file else sorted(self.storage.list(self.path))
        return self._names

    def size(self, file: str) -> int:
        if (path := self.file(file).path) not in self.stamps:
            self.stamps[path] = self.storage.stamp(path)
        return self.stamps[path][0]

    def read(self, file: str, start: int = 0, nbytes: int | None = None) -> bytes:
        """Read a range, or without `nbytes` a whole small file. The size is checked before anything is allocated."""
        size = self.size(file)
        if nbytes is None and size > MAX_TEXT_BYTES:
            raise CorruptError(f"{self.describe(file)} has {size} bytes; such a file has at most {MAX_TEXT_BYTES}")
        nbytes = size if nbytes is None else nbytes
        if not 0 <= start <= start + nbytes <= size:
            self.check_holds(file, start, nbytes)
        contents = bytearray(nbytes)
        self.file(file).read_into(start, memoryview(contents))
        return bytes(contents)

    def check_holds(self, file: str, start: int, nbytes: int) -> None:
        size = self.size(file)
        if start < 0 or nbytes < 0 or start + nbytes > size:
            refuse_lfs_pointer(self.read(file, 0, min(size, 64)), self.describe(file))
            raise CorruptError(f"{self.describe(file)} is truncated: it has {size} bytes of at least {start + nbytes}")

    def text(self, file: str) -> str:
        return decode_text(self.read(file), self.describe(file))

    def json(self, file: str) -> dict[str, Any]:
        if not isinstance(found := decode_json(self.read(file), self.describe(file)), dict):
            raise CorruptError(f"{self.describe(file)} is malformed: it should hold a JSON object")
        return found


class SourceLocation(NamedTuple):
    """A folder, or one `file` in it."""

    folder: Folder
    file: str | None = None


def parent_and_name(url: str) -> tuple[str, str] | None:
    """Split off the last part of a URL. None for the top of a disk or a bucket."""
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
    """Whether the location that `top`'s storage was opened at is a file."""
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
