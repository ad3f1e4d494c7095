"""Lays out the zip archive that `torch.save` would write, without torch.

Ranges of a file are written in any order, so the checksums of storages appear only in the zip's central directory,
which is where torch and Python's zipfile look for them.
"""

import struct
from collections import OrderedDict
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from waypost.reshard.files.pickling import PersistentId, PickleCall, PickleGlobal, pickled
from waypost.reshard.files.segments import CrcSegment, Segment, TensorSegment, size_of
from waypost.reshard.files.torch_pickle import STORAGE_CLASSES
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import strides_of
from waypost.universal_format.values import DTypeName

_ALIGNMENT = 64
# The placeholder for a number that is in a zip64 field, and the smallest number that needs such a field.
_ZIP64 = _WIDE_FROM = 0xFFFFFFFF
# The sizes and checksum follow the data, and names are UTF-8.
_FLAGS = 0x0808
_DATE = 0x21  # 1980-01-01, the earliest date that zip can hold


class _Member(NamedTuple):
    name: bytes
    offset: int
    nbytes: int
    crc: int | None


def torch_segments(value: Any) -> list[Segment]:
    """The segments of one archive, whose size is a multiple of 64. A tensor that appears twice is stored once."""
    tensors: dict[int, tuple[str, Tensor]] = {}

    def for_tensor(tensor: Tensor) -> PickleCall:
        key, _ = tensors.setdefault(id(tensor), (str(len(tensors)), tensor))
        typed = STORAGE_CLASSES.get(tensor.dtype)
        kind, count = (f"torch.{typed}", tensor.numel) if typed else ("torch.storage.UntypedStorage", tensor.nbytes)
        storage = PersistentId(("storage", PickleGlobal(kind), key, "cpu", count))
        args: tuple[Any, ...]
        args = (storage, 0, tensor.shape, strides_of(tuple(size or 1 for size in tensor.shape)), False, OrderedDict())
        if typed:
            return PickleCall("torch._utils._rebuild_tensor_v2", args)
        return PickleCall("torch._utils._rebuild_tensor_v3", (*args, DTypeName(tensor.dtype)))

    contents: dict[str, bytes | TensorSegment] = {"data.pkl": pickled(value, for_tensor), "byteorder": b"little"}
    contents |= {f"data/{key}": TensorSegment(tensor, crc=True) for key, tensor in tensors.values()}
    contents["version"] = b"3\n"
    segments: list[Segment] = []
    members, at = [], 0
    for name, content in contents.items():
        crc = crc32(content) if isinstance(content, bytes) else None
        members.append(member := _Member(f"archive/{name}".encode(), at, size_of(content), crc))
        segments += [_local_header(member), content, _descriptor(member)]
        at += sum(map(size_of, segments[-3:]))
    blank = [0] * len(tensors)
    gap = bytes(-(at + len(_directory(members, at, blank))) % _ALIGNMENT)
    start = at + len(gap)
    late = CrcSegment(len(_directory(members, start, blank)), lambda crcs: _directory(members, start, crcs))
    return [*segments, gap, late]


def _local_header(member: _Member) -> bytes:
    extra = struct.pack("<HHQQ", 1, 16, 0, 0) if member.nbytes >= _WIDE_FROM else b""
    padding = -(member.offset + 30 + len(member.name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    fixed = struct.pack("<4sHHHHH12xHH", b"PK\x03\x04", 45, _FLAGS, 0, 0, _DATE, len(member.name), len(extra))
    return fixed + member.name + extra


def _descriptor(member: _Member) -> bytes:
    layout = "<4sIQQ" if member.nbytes >= _WIDE_FROM else "<4sIII"
    return struct.pack(layout, b"PK\x07\x08", member.crc or 0, member.nbytes, member.nbytes)


def _narrow(number: int) -> int:
    return _ZIP64 if number >= _WIDE_FROM else number


def _directory(members: list[_Member], start: int, crcs: list[int]) -> bytes:
    entries, found = [], iter(crcs)
    for name, offset, nbytes, crc in members:
        wide = [number for number in (nbytes, nbytes, offset) if number >= _WIDE_FROM]
        extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        sizes = (next(found) if crc is None else crc, _narrow(nbytes), _narrow(nbytes), len(name), len(extra))
        fixed = struct.pack("<4s6H3I2H10xI", b"PK\x01\x02", 45, 45, _FLAGS, 0, 0, _DATE, *sizes, _narrow(offset))
        entries.append(fixed + name + extra)
    count, size = len(entries), sum(map(len, entries))
    short = min(count, 0xFFFF)
    return b"".join(
        [
            *entries,
            struct.pack("<4sQHH8x4Q", b"PK\x06\x06", 44, 45, 45, count, count, size, start),
            struct.pack("<4s4xQI", b"PK\x06\x07", start + size, 1),
            struct.pack("<4s4xHHII2x", b"PK\x05\x06", short, short, _narrow(size), _narrow(start)),
        ]
    )
