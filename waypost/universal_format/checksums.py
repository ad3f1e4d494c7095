"""Detecting damage: XXH3 checksums of tensor blocks and of JSON records, and Git LFS pointers in place of files."""

from array import array
from math import prod
from typing import Annotated, Any, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from waypost.errors import CorruptError, FormatVersionError, StateError
from waypost.universal_format.boxes import Shape

FORMAT_VERSION = 1
ZARR_FEATURE = "zarr"
SHARED_FEATURE = "shared-files"
OBJECTS_FEATURE = "objects"
KNOWN_FEATURES = frozenset({ZARR_FEATURE, SHARED_FEATURE, OBJECTS_FEATURE})
MAX_BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 256 << 20

Checksum = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
RecordT = TypeVar("RecordT")

_MIN_BLOCK_BYTES = 32 << 10
_SEAL_BYTES = len('{"checksum":"0123456789abcdef",')

MAX_POINTER_BYTES = 1024
_POINTER = b"version https://git-lfs"


def checksum_of(data: bytes | memoryview) -> str:
    return xxh3_64_hexdigest(data)


def block_bytes_for(shape: Shape, itemsize: int) -> int:
    """The size of a box's checksum blocks: 2^n rows, and many per box, so that reading some rows reads few others."""
    row_bytes = prod(shape[1:]) * itemsize
    target = min(max(prod(shape) * itemsize // 16, _MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)
    if row_bytes > target:
        return min(row_bytes, MAX_BLOCK_BYTES)
    return row_bytes << ((target // row_bytes).bit_length() - 1)


def block_checksums(data: memoryview, block_bytes: int) -> "array[int]":
    if 0 < len(data) <= block_bytes:
        return array("Q", [xxh3_64_intdigest(data)])
    return array("Q", [xxh3_64_intdigest(data[at : at + block_bytes]) for at in range(0, len(data), block_bytes)])


def pre_encoded(value: Any) -> Any:
    """`value` as JSON that a record embeds as it is, for the parts that do not change between saves."""
    return msgspec.Raw(msgspec.json.encode(value))


def seal(record: msgspec.Struct) -> bytes:
    """A record as JSON whose first field is the checksum of all the bytes after that field."""
    body = msgspec.json.encode(record)[1:]
    return b'{"checksum":"' + checksum_of(body).encode() + b'",' + body


def seal_of(data: bytes) -> str:
    """The checksum at the start of a sealed record."""
    return data[_SEAL_BYTES - 18 : _SEAL_BYTES - 2].decode("ascii", "replace")


class _Requirements(msgspec.Struct):
    version: int = FORMAT_VERSION
    features: tuple[str, ...] = ()


def unseal(data: bytes, kind: type[RecordT], where: str, expected: str | None = None) -> RecordT:
    """Decode what `seal` wrote. `expected` is its checksum according to the record that points to it."""
    intact = data[:_SEAL_BYTES] == b'{"checksum":"' + checksum_of(data[_SEAL_BYTES:]).encode() + b'",'
    needs = _unmet_requirement(data)
    if not intact:
        refuse_lfs_pointer(data, where)
        claim = f" (it claims {needs}, which this release cannot read)" if needs else ""
        raise CorruptError(f"{where} is damaged: its contents do not match its checksum{claim}")
    if needs:
        raise FormatVersionError(f"{where} has {needs}, which this release cannot read; upgrade waypost")
    if expected not in (None, seal_of(data)):
        raise CorruptError(f"{where} is not the file that was committed: it belongs to another rank or checkpoint")
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise CorruptError(f"{where} is malformed: it is nested too deeply") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise CorruptError(f"{where} is malformed: {str(error)[:300]}") from None


def refuse_lfs_pointer(head: bytes, where: str) -> None:
    """Raise if a file begins like the pointer that a clone without Git LFS leaves in its place."""
    if head.startswith(_POINTER):
        raise CorruptError(f"{where} is a Git LFS pointer and not the file itself; run `git lfs pull`")


def check_readable(data: bytes, kind: object, what: str) -> None:
    """Raise unless `data` decodes. Encoding checks no limits, so a save could otherwise commit what no reader takes."""
    try:
        msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise StateError(f"{what} cannot be stored: {str(error)[:300]}") from None


def _unmet_requirement(data: bytes) -> str | None:
    try:
        needs = msgspec.json.decode(data, type=_Requirements)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if needs.version > FORMAT_VERSION:
        return f"format version {needs.version}"
    unknown = sorted(set(needs.features) - KNOWN_FEATURES)
    return f"the format feature {unknown[0][:80]!r}" if unknown else None
