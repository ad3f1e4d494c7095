"""Reads what `torch.save` writes, without torch.

That is a zip archive of one pickle and its storages. The legacy format, from before torch 1.6, is five pickles and then
each storage after its count of elements.
"""

import io
import struct
import zipfile
from typing import Any

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.file_tensors import FileRange
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.torch_pickle import unpickle_torch
from waypost.reshard.files.unpickling import MAX_PICKLE_BYTES, TruncatedPickleError
from waypost.universal_format.checksums import refuse_lfs_pointer

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_BLOCK_BYTES = 16 << 10
_MAX_DIRECTORY_BYTES = 128 << 20
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_FIRST_READ_BYTES = 256 << 10
_COUNT_BYTES = 8


def read_pickle(folder: Folder, file: str) -> Any:
    """Read a file that is one bare pickle, such as DCP's `.metadata`."""
    where, size = folder.describe(file), folder.size(file)
    if size > MAX_PICKLE_BYTES:
        raise CorruptError(f"{where} has {size} bytes; a pickle may have at most {MAX_PICKLE_BYTES}")
    refuse_lfs_pointer(data := folder.read(file, 0, size), where)
    return unpickle_torch(data, where)[0]


def read_torch(folder: Folder, file: str, start: int = 0, nbytes: int | None = None, *, shards: bool = False) -> Any:
    """The saved object, with lazy tensors and `OpaqueObject`s in it. The archive may be a range of the file.

    DTensors and ShardedTensors are refused, unless `shards` says that the caller joins `RankShard`s.
    """
    nbytes = folder.size(file) if nbytes is None else nbytes
    folder.check_holds(file, start, nbytes)
    return _Archive(folder, file, start, nbytes).load(shards)


class _Archive(io.RawIOBase):
    """The archive as a file object from which `zipfile` reads the directory. Members are located and read here."""

    def __init__(self, folder: Folder, file: str, start: int, nbytes: int) -> None:
        self._folder, self._file, self._start, self._nbytes = folder, file, start, nbytes
        self._where, self._at = folder.describe(file), 0
        # A cache for the many small, close reads of parsing. None once the archive is loaded.
        self._blocks: dict[int, bytes] | None = {}
        self._records: dict[str, zipfile.ZipInfo] = {}
        self._ranges: dict[str, FileRange] = {}
        self._locate = self._data_start  # bound once, for all ranges

    def load(self, shards: bool) -> Any:
        refuse_lfs_pointer(head := self._bytes(0, 64), self._where)
        if is_legacy(head):
            return _read_legacy(self._folder, self._file, self._start, self._nbytes)
        if not head.startswith(ZIP_MAGIC):
            raise CorruptError(f"{self._where} is not a file that torch.save wrote")
        try:
            with zipfile.ZipFile(self) as archive:
                listed = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error):
            raise CorruptError(f"{self._where} is truncated or damaged: its zip directory is unreadable") from None
        self._records = {found.filename.partition("/")[2]: found for found in listed}
        if len(self._records) < len(listed):
            raise CorruptError(f"{self._where} is not an archive as torch.save writes it: it has a name twice")
        if "constants.pkl" in self._records:
            raise UnsupportedError(f"{self._where} is a TorchScript archive; save the module's state_dict() instead")
        if "byteorder" in self._records and self._small("byteorder") != b"little":
            raise UnsupportedError(f"{self._where} was saved on a big-endian machine")
        found, _ = unpickle_torch(self._small("data.pkl"), self._where, self._storage, self._nbytes, shards=shards)
        # Each tensor keeps this object alive, and a job's ranks have a hundred thousand of them.
        self._blocks, self._records, self._ranges = None, {}, {}
        return found

    def _record(self, name: str) -> zipfile.ZipInfo:
        if (found := self._records.get(name)) is None:
            raise CorruptError(f"{self._where} is not a whole torch.save archive: it lacks {name[:80]}")
        if found.compress_type != zipfile.ZIP_STORED or found.flag_bits & 1:
            raise UnsupportedError(f"{self._where} has been compressed or encrypted since torch.save wrote it")
        if not 0 <= found.header_offset <= self._nbytes - found.file_size:
            raise CorruptError(f"{self._where} is truncated or damaged: {name[:80]} lies beyond its end")
        return found

    def _small(self, name: str) -> bytes:
        record = self._record(name)
        if record.file_size > MAX_PICKLE_BYTES:
            raise CorruptError(f"{self._where} has a {name} of more than {MAX_PICKLE_BYTES} bytes")
        start = self._data_start(self._start + record.header_offset, record.file_size)
        data = self._bytes(start - self._start, record.file_size)
        if self._folder.checks_crc and record.CRC not in (0, zipfile.crc32(data)):  # type: ignore[attr-defined]
            raise CorruptError(f"{self._where} is damaged: {name} does not match its CRC; copy the file again")
        return data

    def _storage(self, key: str, count: int, itemsize: int) -> FileRange:
        if key not in self._ranges:
            record = self._record(f"data/{key}")
            header = self._start + record.header_offset
            self._ranges[key] = FileRange(self._folder, self._file, header, record.file_size, record.CRC, self._locate)
        if self._ranges[key].nbytes != count * itemsize:
            raise CorruptError(f"{self._where} is damaged: storage {key[:40]} does not have the size that it should")
        return self._ranges[key]

    def _data_start(self, header: int, nbytes: int) -> int:
        """Where in the file the data begins of the member whose header is at the file's byte `header`."""
        fields = self._bytes(header - self._start, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(fields)
        start: int = header + _LOCAL_HEADER.size + name_bytes + extra_bytes
        if magic != ZIP_MAGIC or start + nbytes > self._start + self._nbytes:
            raise CorruptError(f"{self._where} is damaged: the header at byte {header} is unreadable")
        return start

    def _bytes(self, at: int, count: int) -> bytes:
        count = max(min(count, self._nbytes - at), 0)
        number, skip = divmod(at, _BLOCK_BYTES)
        if self._blocks is None or not count or skip + count > _BLOCK_BYTES:
            return self._folder.read(self._file, self._start + at, count) if count else b""
        if number not in self._blocks:
            size = min(_BLOCK_BYTES, self._nbytes - (at - skip))
            self._blocks[number] = self._folder.read(self._file, self._start + at - skip, size)
        return self._blocks[number][skip : skip + count]

    def read(self, size: int = -1) -> bytes:
        if size > _MAX_DIRECTORY_BYTES:
            raise ValueError("too large")
        data = self._bytes(self._at, self._nbytes if size < 0 else size)
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._nbytes)[whence]) < 0:
            raise OSError("before the start")
        self._at = at
        return at


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def _read_legacy(folder: Folder, file: str, start: int, nbytes: int) -> Any:
    """Nothing records where the pickles end, so parse ever longer prefixes of the file until they fit."""
    size, most = _FIRST_READ_BYTES, min(nbytes, MAX_PICKLE_BYTES)
    while True:
        try:
            return _parse_legacy(folder.read(file, start, min(size, most)), folder, file, start, nbytes)
        except TruncatedPickleError:
            if size >= most:
                raise
        size *= 4


def _parse_legacy(data: bytes, folder: Folder, file: str, start: int, nbytes: int) -> Any:
    where = folder.describe(file)
    ranges: dict[str, FileRange] = {}
    starts: dict[str, int] = {}

    def find_storage(key: str, count: int, itemsize: int) -> FileRange:
        if key not in ranges:
            ranges[key] = FileRange(folder, file, 0, count * itemsize, 0, lambda *_: data_start(key, count))
        if ranges[key].nbytes != count * itemsize:
            raise CorruptError(f"{where} is damaged: storage {key!r} has two sizes")
        return ranges[key]

    def data_start(key: str, count: int) -> int:
        if int.from_bytes(folder.read(file, starts[key], _COUNT_BYTES), "little") != count:
            raise CorruptError(f"{where} is damaged: storage {key!r} does not have the size that it should")
        return starts[key] + _COUNT_BYTES

    at = 0
    for _ in ("magic", "version", "system"):
        system, at = unpickle_torch(data, where, start=at)
    if not isinstance(system, dict) or system.get("little_endian") is not True:
        raise UnsupportedError(f"{where} does not say that it was saved on a little-endian machine")
    found, at = unpickle_torch(data, where, find_storage, nbytes, at)
    keys, at = unpickle_torch(data, where, start=at)
    if type(keys) is not list or any(type(key) is not str for key in keys) or sorted(keys) != sorted(ranges):
        raise CorruptError(f"{where} is damaged: the storages that it lists are not those that it uses")
    for key in keys:
        starts[key] = start + at
        at += _COUNT_BYTES + ranges[key].nbytes
    folder.check_holds(file, start, at)
    if at != nbytes:
        raise CorruptError(f"{where} is damaged: it has {nbytes} bytes and should have {at}")
    return found
