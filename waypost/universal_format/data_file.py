"""safetensors files: their header, and the layout of a rank's data file and of the buffer it is written from."""

from array import array
from collections.abc import Mapping, Sequence
from math import gcd
from typing import Annotated

import msgspec

from waypost.errors import StateError
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import block_bytes_for, block_checksums, checksum_of
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.manifest import TensorEntry, pre_encoded
from waypost.universal_format.rank_index import MAX_HEADER_BYTES, PieceRecord, StoredFile
from waypost.universal_format.storage import Ready

METADATA_KEY = "__metadata__"
_HEADER_ALIGNMENT = 64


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
        self._pieces: list[PieceRecord] = []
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
            self._pieces.append(PieceRecord(entry.name, *box, nbytes, block_bytes_for(box.shape, dtype.itemsize)))
            size += nbytes
        self.header = encode_header(header)
        if len(self.header) > MAX_HEADER_BYTES:
            raise StateError(f"one rank holds {len(boxes)} tensors, more than a safetensors file can list; stack some")
        self.starts = [len(self.header) + start for start in starts]
        self.nbytes = len(self.header) + size
        self._encoded_pieces = pre_encoded(self._pieces)

    def hash(self, contents: memoryview, ready: Ready) -> StoredFile:
        """The index record of this file with these contents, hashing each piece as soon as it is ready."""
        checksums, start = array("Q"), len(self.header)
        for piece in self._pieces:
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
