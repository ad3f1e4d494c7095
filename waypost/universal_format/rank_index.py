"""A rank's index: where its boxes lie in its files, their checksums, and what belongs to that rank alone."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from waypost.universal_format.checksums import MAX_BLOCK_BYTES, Checksum, Count
from waypost.universal_format.manifest import Entry, StoredShape

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def index_file(rank: int) -> str:
    return f"index-{rank:05d}.json"


class PieceRecord(Struct, frozen=True, array_like=True, gc=False):
    """One box of one tensor, row-major. A file's pieces follow its header and each other without a gap."""

    name: str
    offset: StoredShape
    shape: StoredShape
    nbytes: Count
    block_bytes: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]


class StoredFile(Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,63}\.safetensors\Z")]
    # The pieces are whole per-rank tensors, which replace the manifest's for this rank only.
    own: bool
    header_bytes: Annotated[int, Meta(ge=8, le=MAX_HEADER_BYTES)]
    header_checksum: Checksum
    pieces: list[PieceRecord]
    # Little-endian 64-bit checksums of every block of every piece, in order.
    checksums: bytes


class RankIndex(Struct, frozen=True, kw_only=True):
    rank: Count
    files: list[StoredFile]
    entries: list[Entry] = []
    values: dict[str, Any] = {}
    # Of the manifest's entries that are `partial` or not `everywhere`, those that this rank held.
    held: list[str] = []
    generators: dict[str, Any] = {}
