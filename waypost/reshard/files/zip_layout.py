"""The zip archive of a file of torch's, as segments.

Ranges of a file are written in any order, so the checksums of storages appear only in the zip's central directory,
which is where torch and Python's zipfile look for them.
"""

import struct
from array import array
from collections.abc import Iterable
from functools import partial

from zlib_ng.zlib_ng import crc32

from waypost.reshard.files.output import CrcSegment, Segment, TensorSegment, size_of

_ALIGNMENT = 64
# The placeholder for a number that is in a zip64 field, and the smallest number that needs such a field.
_ZIP64 = _WIDE_FROM = 0xFFFFFFFF
# The sizes and checksum follow the data, and names are UTF-8.
_FLAGS = 0x0808
_CRC_IN_ENTRY = 16
_DATE = 0x21  # 1980-01-01, the earliest date that zip can hold


class ZipLayout:
    """Lays out a zip archive, member by member."""

    def __init__(self) -> None:
        self._segments: list[Segment] = []
        # The bytes laid out so far, of which the last are not in a segment yet.
        self._nbytes, self._pending = 0, b""
        # The central directory's entries, their count, and where in them each tensor's CRC is to go.
        self._entries, self._count, self._crc_places = bytearray(), 0, array("q")

    def add(self, name: str, content: bytes | TensorSegment) -> None:
        path, nbytes = f"archive/{name}".encode(), size_of(content)
        crc = crc32(content) if isinstance(content, bytes) else 0
        if isinstance(content, TensorSegment):
            self._crc_places.append(len(self._entries) + _CRC_IN_ENTRY)
        self._entries += _directory_entry(path, self._nbytes, nbytes, crc)
        header = _local_header(path, self._nbytes, nbytes)
        descriptor = struct.pack("<4sIQQ" if nbytes >= _WIDE_FROM else "<4sIII", b"PK\x07\x08", crc, nbytes, nbytes)
        if isinstance(content, bytes):
            self._pending = b"".join((self._pending, header, content, descriptor))
        else:
            self._segments += self._pending + header, content
            self._pending = descriptor
        self._nbytes += len(header) + nbytes + len(descriptor)
        self._count += 1

    def finish(self) -> list[Segment]:
        size = len(self._entries)
        gap = bytes(-(self._nbytes + size + len(_directory_end(0, 0, 0))) % _ALIGNMENT)
        blank = bytes(self._entries) + _directory_end(self._count, size, self._nbytes + len(gap))
        directory = CrcSegment(len(blank), partial(_with_crcs, blank, self._crc_places))
        return [*self._segments, self._pending + gap, directory]


def _with_crcs(blank: bytes, places: Iterable[int], crcs: list[int]) -> bytes:
    directory = bytearray(blank)
    for at, crc in zip(places, crcs, strict=True):
        struct.pack_into("<I", directory, at, crc)
    return bytes(directory)


def _local_header(name: bytes, offset: int, nbytes: int) -> bytes:
    extra = struct.pack("<HHQQ", 1, 16, 0, 0) if nbytes >= _WIDE_FROM else b""
    padding = -(offset + 30 + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return struct.pack("<4sHHHHH12xHH", b"PK\x03\x04", 45, _FLAGS, 0, 0, _DATE, len(name), len(extra)) + name + extra


def _narrow(number: int) -> int:
    return _ZIP64 if number >= _WIDE_FROM else number


def _directory_entry(name: bytes, offset: int, nbytes: int, crc: int) -> bytes:
    wide = [number for number in (nbytes, nbytes, offset) if number >= _WIDE_FROM]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    sizes = (crc, _narrow(nbytes), _narrow(nbytes), len(name), len(extra), _narrow(offset))
    return struct.pack("<4s6H3I2H10xI", b"PK\x01\x02", 45, 45, _FLAGS, 0, 0, _DATE, *sizes) + name + extra


def _directory_end(count: int, size: int, start: int) -> bytes:
    short = min(count, 0xFFFF)
    zip64_end = struct.pack("<4sQHH8x4Q", b"PK\x06\x06", 44, 45, 45, count, count, size, start)
    zip64_locator = struct.pack("<4s4xQI", b"PK\x06\x07", start + size, 1)
    end = struct.pack("<4s4xHHII2x", b"PK\x05\x06", short, short, _narrow(size), _narrow(start))
    return zip64_end + zip64_locator + end
