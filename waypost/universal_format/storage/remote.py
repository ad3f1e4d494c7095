"""Any file system that fsspec opens."""

import os
import posixpath
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from glob import has_magic
from typing import Any

import fsspec
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from waypost.errors import StorageError, UnusableStoreError
from waypost.universal_format.deadlines import check_wanted
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES, Ready, Storage, always_ready


class FsspecStorage(Storage):
    read_threads = 8
    read_bytes = 8 << 20

    def __init__(self, url: str, options: Mapping[str, Any], *, single_writer: bool = False) -> None:
        super().__init__(_without_secrets(url), single_writer=single_writer)
        # An instance of our own, so that neither its cached listings nor the user's can hide a commit.
        uncached = {"skip_instance_cache": True, "use_listings_cache": False}
        # In a chained URL, plain options reach only the first link.
        inner = {name: {**options.get(name, {}), **uncached} for name in re.findall(r"::(\w+)://", url)}
        try:
            self._fs, self._root = fsspec.core.url_to_fs(url, **{**options, **uncached, **inner})
        except Exception as error:
            # An unknown protocol, a package that is not installed, or an option that it does not take.
            is_permanent = isinstance(error, ValueError | ImportError | TypeError) or self._is_permanent(error)
            kind = UnusableStoreError if is_permanent else StorageError
            raise kind(f"cannot open {self.url}: {str(error).replace(url, self.url)}") from error
        if isinstance(self._fs, DirFileSystem):  # it would put the root in front of our paths a second time
            self._fs, self._root = self._fs.fs, self._fs.path
        self._exclusive_create_works = False

    def list(self, folder: str) -> list[str]:
        with self._call("listing", folder):
            try:
                found = self._fs.ls(self._full(folder), detail=False)
            except FileNotFoundError:
                return []
        return [posixpath.basename(name.rstrip("/")) for name in found]

    def size(self, path: str) -> int:
        with self._call("reading", path):
            return int(self._fs.size(self._full(path)))

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        wanted = sum(map(len, buffers))
        with self._call("reading", path):
            data = memoryview(self._fs.cat_file(self._full(path), start=start, end=start + wanted))
        if len(data) != wanted:
            raise self._cut_short(path)
        check_wanted()
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    def write(self, path: str, contents: memoryview, ready: Ready = always_ready) -> None:
        with self._call("writing", path):
            file = self._open(path, "wb")
        try:
            for start in range(0, len(contents), WRITE_CHUNK_BYTES):
                chunk = contents[start : start + WRITE_CHUNK_BYTES]
                ready(start + len(chunk))
                with self._call("writing", path):
                    file.write(chunk)
            with self._call("writing", path):
                self._sync(file)
        finally:
            with self._call("writing", path, always=True):
                file.close()

    def publish(self, path: str, contents: bytes) -> None:
        # Object stores show a file only when it is whole. Elsewhere the checksum in every record exposes a torn one.
        self.write(path, memoryview(contents))

    def _create_exclusively(self, path: str, contents: bytes) -> bool:
        if not self._exclusive_create_works:
            # Some stores accept the condition and ignore it.
            probe = f"{path}.{uuid.uuid4().hex}.tmp"
            self._exclusive_create_works = self._try_create(probe, b"1") and not self._try_create(probe, b"2")
            self.remove(probe)
            if not self._exclusive_create_works:
                raise self._no_exclusive_create()
        return self._try_create(path, contents)

    def _try_create(self, path: str, contents: bytes) -> bool:
        with self._call("writing", path):
            try:
                if self._fs.async_impl:
                    self._fs.pipe_file(self._full(path), contents, mode="create")
                else:
                    with self._open(path, "xb") as file:
                        file.write(contents)
                        self._sync(file)
            except (NotImplementedError, ValueError, TypeError) as error:
                raise self._no_exclusive_create() from error
            except OSError as error:
                # Not every store calls a lost race FileExistsError.
                if isinstance(error, FileExistsError) or self._fs.exists(self._full(path)):
                    return False
                raise
        return True

    def remove(self, path: str) -> None:
        full = self._full(path)
        with self._call("removing", path), suppress(FileNotFoundError):
            if not has_magic(full):
                self._fs.rm(full, recursive=True)
                return
            # `rm` takes its argument for a pattern, so under "run[1]" it would remove the files of "run1".
            for file in self._fs.find(full):
                self._fs.rm_file(file)
            with suppress(OSError):
                self._fs.rmdir(full)

    def _is_permanent(self, error: Exception) -> bool:
        # aiohttp, Azure and Google each have their own name for the HTTP status, and gcsfs gives a 403 only in words.
        statuses = [getattr(error, name, None) for name in ("status", "status_code", "code")]
        is_refused = 401 in statuses or 403 in statuses or str(error).startswith("Forbidden")
        is_wrong = isinstance(error, PermissionError | NotADirectoryError | NotImplementedError)
        return is_refused or is_wrong or super()._is_permanent(error)

    def _full(self, path: str) -> str:
        return posixpath.join(self._root, path)

    def _open(self, path: str, mode: str) -> Any:
        # Object stores have no folders, and would try to make the bucket.
        if not self._fs.async_impl:
            self._fs.makedirs(posixpath.dirname(self._full(path)), exist_ok=True)
        return self._fs.open(self._full(path), mode)

    def _sync(self, file: Any) -> None:
        if isinstance(self._fs, LocalFileSystem) and hasattr(file, "fileno"):
            file.flush()
            os.fsync(file.fileno())


def _without_secrets(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0]
