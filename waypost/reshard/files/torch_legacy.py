"""Reads the format of `torch.save` before 1.6: five pickles, and then each storage after its count of elements."""

from functools import partial
from typing import Any

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.file_tensors import FileRange
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.torch_pickle import unpickle_torch
from waypost.reshard.files.unpickling import MAX_PICKLE_BYTES, TruncatedPickleError

_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_FIRST_READ_BYTES = 256 << 10
_COUNT_BYTES = 8


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _MAGIC in head[:32]


def read_legacy(folder: Folder, file: str, start: int, nbytes: int) -> Any:
    """Nothing records where the pickles end, so parse ever longer prefixes of the file until they fit."""
    size, most = _FIRST_READ_BYTES, min(nbytes, MAX_PICKLE_BYTES)
    while True:
        try:
            return _parse(folder.read(file, start, min(size, most)), folder, file, start, nbytes)
        except TruncatedPickleError:
            if size >= most:
                raise
        size *= 4


def _parse(data: bytes, folder: Folder, file: str, start: int, nbytes: int) -> Any:
    where = folder.describe(file)
    extents: dict[str, FileRange] = {}
    starts: dict[str, int] = {}

    def find_storage(key: str, count: int, itemsize: int) -> FileRange:
        if key not in extents:
            extents[key] = FileRange(folder, file, partial(data_start, key, count), count * itemsize)
        if extents[key].nbytes != count * itemsize:
            raise CorruptError(f"{where} is damaged: storage {key!r} has two sizes")
        return extents[key]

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
    if type(keys) is not list or any(type(key) is not str for key in keys) or sorted(keys) != sorted(extents):
        raise CorruptError(f"{where} is damaged: the storages that it lists are not those that it uses")
    for key in keys:
        starts[key] = start + at
        at += _COUNT_BYTES + extents[key].nbytes
    folder.check_holds(file, start, at)
    if at != nbytes:
        raise CorruptError(f"{where} is damaged: it has {nbytes} bytes and should have {at}")
    return found
