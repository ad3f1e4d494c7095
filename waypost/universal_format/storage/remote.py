"""A `Storage` over any file system that fsspec opens, with parallel uploads for Google Cloud Storage and Azure."""

import os
import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from glob import has_magic
from typing import Any

import fsspec
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from waypost.errors import StorageError, UnusableStoreError, UsageError
from waypost.redaction import MASK, secrets_in, without_secrets
from waypost.runtime.deadlines import in_parallel, unless_abandoned
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES, Ready, Storage, always_ready, joined

_UPLOAD_STREAMS = 8
_MAX_AZURE_BLOCKS = 50_000
# Google Cloud Storage joins at most 32 objects in one request. A smaller part is not worth its extra requests.
_MAX_JOINED_PARTS, _LEAST_PART_BYTES = 32, 4 * WRITE_CHUNK_BYTES
_SECRET_OPTION = re.compile("token|secret|passw|key|credential|connection_string|authorization", re.IGNORECASE)


class FsspecStorage(Storage):
    read_threads = 8
    read_bytes = 8 << 20

    def __init__(self, url: str, options: Mapping[str, Any], *, single_writer: bool = False) -> None:
        super().__init__(without_secrets(url), single_writer=single_writer)
        self._secrets = [*secrets_in(url), *_secrets_among(options)]
        # A library would misparse a URL with an unescaped password, and quote part of the password as a bad port.
        if any(re.search("[/?#]", secret) and f":{secret}@" in url for secret in secrets_in(url)):
            raise UsageError(f"the password for {self.url} holds '/', '?' or '#'; write those as %2F, %3F and %23")
        # An instance of our own, so that neither its cached listings nor the user's can hide a commit.
        uncached = {"skip_instance_cache": True, "use_listings_cache": False}
        # In a chained URL, plain options reach only the first link.
        inner = {name: {**options.get(name, {}), **uncached} for name in re.findall(r"::(\w+)://", url)}
        self._connect = partial(_file_system_at, url, {**options, **uncached, **inner})
        try:
            file_system, self._root = self._connect()
        except Exception as error:
            # An unknown protocol, a package that is not installed, or an option that it does not take.
            is_permanent = isinstance(error, ValueError | ImportError | TypeError) or self._is_permanent(error)
            kind = UnusableStoreError if is_permanent else StorageError
            reason, cause = self._explain(error)
            raise kind(f"cannot open {self.url}: {reason}") from cause
        self._by_process = {os.getpid(): file_system}
        protocols = {file_system.protocol} if isinstance(file_system.protocol, str) else set(file_system.protocol)
        self._stages_blocks, self._joins_parts = "abfs" in protocols, "gs" in protocols

    @property
    def _fs(self) -> Any:
        """A forked child, such as a loader worker, can use neither its parent's connections nor its event loop."""
        if (process := os.getpid()) not in self._by_process:
            self._by_process.setdefault(process, self._connect()[0])
        return self._by_process[process]

    def describe(self, path: str) -> str:
        if not self.url.startswith(("http://", "https://")):
            return super().describe(path)
        # An HTTP URL is split at its last slash, so `path` may hold some of the query, which can be a secret.
        return self.url if "?" in self._root else super().describe(path.partition("?")[0])

    def list(self, folder: str) -> list[str]:
        with self._call("listing", folder), suppress(FileNotFoundError):
            return [posixpath.basename(name.rstrip("/")) for name in self._fs.ls(self._full(folder), detail=False)]
        return []

    def size(self, path: str) -> int:
        with self._call("reading", path):
            return int(self._fs.size(self._full(path)))

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        wanted = sum(map(len, buffers))
        with self._call("reading", path):
            data = memoryview(self._fs.cat_file(self._full(path), start=start, end=start + wanted))
        if len(data) != wanted:
            raise self._cut_short(path)
        with unless_abandoned():
            for buffer in buffers:
                buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    def write(self, path: str, contents: memoryview, ready: Ready = always_ready) -> None:
        if self._joins_parts and len(contents) > _LEAST_PART_BYTES and self._write_in_parts(path, contents, ready):
            return
        if self._stages_blocks:
            # adlfs uploads the blocks of one write side by side.
            block = max(WRITE_CHUNK_BYTES, -(-len(contents) // _MAX_AZURE_BLOCKS))
            self._stream(path, contents, ready, block * _UPLOAD_STREAMS, block_size=block)
        else:
            self._stream(path, contents, ready, WRITE_CHUNK_BYTES)

    def _write_in_parts(self, path: str, contents: memoryview, ready: Ready) -> bool:
        """Upload parts side by side, and have the store join them. False if this kind of bucket cannot."""
        step, token = max(_LEAST_PART_BYTES, -(-len(contents) // _MAX_JOINED_PARTS)), uuid.uuid4().hex
        parts = {start: f"{path}.{token}-{start // step}.tmp" for start in range(0, len(contents), step)}

        def send(start: int) -> None:
            part = contents[start : start + step]
            self._stream(parts[start], part, lambda nbytes: ready(start + nbytes), WRITE_CHUNK_BYTES)

        try:
            in_parallel([partial(send, start) for start in parts], _UPLOAD_STREAMS)
            with self._call("writing", path), suppress(NotImplementedError):
                self._fs.merge(self._full(path), list(map(self._full, parts.values())))
                return True
            self._joins_parts = False
            return False
        finally:
            # A part that cannot be removed now is removed with its checkpoint's folder.
            for part in parts.values():
                with suppress(StorageError), self._call("removing", part, always=True):
                    self._fs.rm_file(self._full(part))

    def _stream(self, path: str, contents: memoryview, ready: Ready, step: int, **options: Any) -> None:
        with self._call("writing", path):
            file = self._open(path, "wb", **options)
        try:
            for start in range(0, len(contents), step):
                chunk = contents[start : start + step]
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
        self._check_exclusive_create(path, self._create_probe)
        with self._call("writing", path):
            return self._create_once(path, contents)

    def _create_probe(self, path: str, contents: bytes) -> bool:
        """Create the probe file exclusively. Raise if the file system has no exclusive mode."""
        with self._call("writing", path), suppress(NotImplementedError, ValueError, TypeError):
            return self._create_once(path, contents)
        # A file system raises those for a mode that it does not know, but gcsfs also raises ValueError for any request
        # that is refused as invalid. The mode is to blame only if a plain write works, and the mode then fails again.
        self.publish(path, contents)
        with self._call("writing", path), suppress(NotImplementedError, ValueError, TypeError):
            return self._create_once(path, contents)
        with suppress(StorageError):
            self.remove(path)
        raise self._no_exclusive_create()

    def _create_once(self, path: str, contents: bytes) -> bool:
        try:
            if self._fs.async_impl:
                self._fs.pipe_file(self._full(path), contents, mode="create")
            else:
                with self._open(path, "xb") as file:
                    file.write(contents)
                    self._sync(file)
        except OSError as error:
            # Not every store calls a lost race FileExistsError.
            if isinstance(error, FileExistsError) or self._fs.exists(self._full(path)):
                return False
            if isinstance(error, FileNotFoundError) and self._fs.async_impl:
                raise UnusableStoreError(f"cannot write to {self.url}: its bucket does not exist") from None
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

    def _explain(self, error: Exception) -> tuple[str, BaseException | None]:
        reason, cause = super()._explain(error)
        for secret in self._secrets:
            reason = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, reason)
        # The library's error may quote a secret in a form that no pattern knows.
        return reason, None if self._secrets else cause

    def _is_permanent(self, error: Exception) -> bool:
        # aiohttp, Azure and Google each have their own name for the HTTP status, and gcsfs gives a 403 only in words.
        status = next((getattr(error, name) for name in ("status", "status_code", "code") if hasattr(error, name)), 0)
        is_refused = status in (401, 403) or str(error).startswith("Forbidden")
        is_wrong = isinstance(error, PermissionError | NotADirectoryError | NotImplementedError)
        is_wrong |= getattr(error, "error_code", None) == "ContainerNotFound"
        return is_refused or is_wrong or super()._is_permanent(error)

    def _full(self, path: str) -> str:
        return joined(self._root, path)

    def _open(self, path: str, mode: str, **options: Any) -> Any:
        # Object stores have no folders, and would try to make the bucket.
        if not self._fs.async_impl:
            self._fs.makedirs(posixpath.dirname(self._full(path)), exist_ok=True)
        return self._fs.open(self._full(path), mode, **options)

    def _sync(self, file: Any) -> None:
        if isinstance(self._fs, LocalFileSystem) and hasattr(file, "fileno"):
            file.flush()
            os.fsync(file.fileno())


def _file_system_at(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    file_system, root = fsspec.core.url_to_fs(url, **options)
    if isinstance(file_system, DirFileSystem):  # It would put the root in front of our paths a second time.
        return file_system.fs, file_system.path
    return file_system, root


def _secrets_among(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_among(value)
        # A shorter value is a keyword such as gcsfs's token="anon".
        elif isinstance(value, str) and len(value) >= 8 and _SECRET_OPTION.search(str(name)):
            yield value
