"""The files of one rank: its safetensors data files, and its index of their boxes, checksums and per-rank values."""

import posixpath
import re
from array import array
from collections.abc import Mapping, Sequence
from math import gcd
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from waypost.errors import StateError
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import (
    MAX_BLOCK_BYTES,
    Checksum,
    Count,
    block_bytes_for,
    block_checksums,
    checksum_of,
    pre_encoded,
)
from waypost.universal_format.manifest import DTYPES, Entry, Identity, StoredShape, TensorEntry
from waypost.universal_format.storage import LocalStorage, Ready, Storage

METADATA_KEY = "__metadata__"
_HEADER_ALIGNMENT = 64

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


# The root's folder of shared files, which hold the tensors that do not change from one checkpoint to the next.
SHARED = "shared"
_SHARED_FILE = re.compile(r"shared-[0-9]+-[0-9]+-(e[0-9]{1,18}-c[0-9]{1,18}-[0-9a-f]{8}-[0-9a-f]{8})\.safetensors")


def index_file(rank: int) -> str:
    return f"index-{rank:05d}.json"


def shared_file(rank: int, number: int, identity: Identity, writer: str) -> str:
    """The name has the writer's nonce because a root that is put back from a backup repeats its identities."""
    origin = f"e{identity.epoch}-c{identity.counter}-{identity.run[:8]}-{writer[:8]}"
    return f"shared-{rank:05d}-{number}-{origin}.safetensors"


def origin_of(file: str) -> str | None:
    """Names the attempt that made a shared file, for all its ranks alike. None for any other file."""
    match = _SHARED_FILE.fullmatch(file)
    return match[1] if match else None


def path_of_file(storage: Storage, folder: str, file: str) -> str:
    """Where a checkpoint's file is. A shared one is in the root, unless the checkpoint's folder has a copy."""
    inside = posixpath.join(folder, file)
    return inside if origin_of(file) is None or storage.exists(inside) else path_in_root(storage, folder, file)


def path_in_root(storage: Storage, folder: str, file: str) -> str:
    """Where the root of the checkpoint in `folder` has a shared file."""
    path = posixpath.normpath(posixpath.join(folder, "../..", SHARED, file))
    # If `checkpoints` is a link to another disk, `..` leads away from the root.
    if path.startswith("../") and isinstance(storage, LocalStorage) and not storage.exists(path):
        return storage.back_through_links(path)
    return path


class PieceRecord(Struct, frozen=True, array_like=True, gc=False):
    """One box of one tensor, row-major. A file's pieces follow its header and each other without a gap."""

    name: str
    offset: StoredShape
    shape: StoredShape
    nbytes: Count
    block_bytes: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]


class StoredFile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,63}\.safetensors\Z")]
    # The pieces are whole per-rank tensors, which replace the manifest's for this rank only.
    own: bool
    header_bytes: Annotated[int, Meta(ge=8, le=MAX_HEADER_BYTES)]
    header_checksum: Checksum
    pieces: list[PieceRecord]
    # Little-endian 64-bit checksums of every block of every piece, in order.
    checksums: bytes
    # Of a shared file: the numbers of the pieces that are no part of this checkpoint, since their tensors have changed.
    unused: list[Count] = []
    # Of a shared file, by piece: what a later writer needs to tell that a tensor is unchanged, and to rebuild the file.
    dtypes: list[str] = []
    digests: list[bytes] = []


class SavedBuffer(Struct, frozen=True, array_like=True):
    """A non-persistent buffer that has not changed since the run's first save."""

    dtype: str
    shape: StoredShape
    # Empty if all are zero, and None if there are too many to keep.
    data: bytes | None


class RankIndex(Struct, frozen=True, kw_only=True):
    rank: Count
    files: list[StoredFile]
    entries: list[Entry] = []
    values: dict[str, Any] = {}
    # Of the manifest's entries that are `partial` or not `everywhere`, those that this rank held.
    held: list[str] = []
    generators: dict[str, Any] = {}
    buffers: dict[str, SavedBuffer] = {}
    features: tuple[str, ...] = ()


class HeaderEntry(msgspec.Struct):
    """One tensor in a safetensors header. `data_offsets` count from the end of the header."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[Annotated[int, msgspec.Meta(ge=0)], int]


def encode_header(tensors: Mapping[str, HeaderEntry], metadata: Mapping[str, str] | None = None) -> bytes:
    """All that precedes the data in a safetensors file: 8 bytes of length, then JSON padded to align the data."""
    text = msgspec.json.encode({METADATA_KEY: {"format": "pt", **(metadata or {})}, **tensors})
    text += b" " * (-(8 + len(text)) % _HEADER_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


class DataFile:
    """The layout of one data file. `order` lists the boxes as they lie in it; box `i` begins at byte `starts[i]`."""

    def __init__(self, name: str, boxes: Sequence[tuple[TensorEntry, Box]], *, own: bool = False) -> None:
        self.name, self._own = name, own
        # safetensors allows no padding, so sizes that keep the alignment go first. Every tensor is then aligned for
        # its type, and most to a cache line, without which some processors copy three times slower.
        sizes = [box.volume * DTYPES[entry.dtype].itemsize for entry, box in boxes]
        self.order = sorted(range(len(boxes)), key=lambda i: -gcd(sizes[i], _HEADER_ALIGNMENT))
        self.pieces: list[PieceRecord] = []
        header: dict[str, HeaderEntry] = {}
        starts, size = [0] * len(boxes), 0
        for i in self.order:
            entry, box = boxes[i]
            dtype, nbytes = DTYPES[entry.dtype], sizes[i]
            starts[i] = size
            if not nbytes:
                continue
            key = entry.name if box.shape == entry.shape else f"{entry.name}{box}"
            while key in header or key == METADATA_KEY:
                key += "'"
            shape = box.shape if dtype.labels_per_item == 1 else (*box.shape, dtype.labels_per_item)
            header[key] = HeaderEntry(dtype.label, list(shape), (size, size + nbytes))
            self.pieces.append(PieceRecord(entry.name, *box, nbytes, block_bytes_for(box.shape, dtype.itemsize)))
            size += nbytes
        self.header = encode_header(header)
        if len(self.header) > MAX_HEADER_BYTES:
            raise StateError(f"one rank holds {len(boxes)} tensors, more than a safetensors file can list; stack some")
        self.starts = [len(self.header) + start for start in starts]
        self.nbytes = len(self.header) + size
        self._encoded_pieces = pre_encoded(self.pieces)

    def hash(self, contents: memoryview, ready: Ready) -> StoredFile:
        """The index record of this file with these contents, hashing each piece as soon as it is ready."""
        checksums, start = array("Q"), len(self.header)
        for piece in self.pieces:
            ready(start + piece.nbytes)
            checksums += block_checksums(contents[start : start + piece.nbytes], piece.block_bytes)
            start += piece.nbytes
        return self.record(checksums.tobytes())

    def record(self, checksums: bytes) -> StoredFile:
        return StoredFile(
            name=self.name,
            own=self._own,
            header_bytes=len(self.header),
            header_checksum=checksum_of(self.header),
            pieces=self._encoded_pieces,
            checksums=checksums,
        )
