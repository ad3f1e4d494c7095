"""Where the pieces that an index lists lie in data files. A reader wants few of them, so each is built on demand."""

from array import array
from collections.abc import Iterator
from itertools import accumulate
from math import prod

from waypost.errors import CorruptError
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import checksum_of
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.rank_index import StoredFile
from waypost.universal_format.storage import Readable
from waypost.universal_format.transfer import StoredPiece

_ITEMSIZES = {dtype.itemsize for dtype in DTYPES.values()}


class FilePieces:
    def __init__(self, file: StoredFile, path: str, index_url: str) -> None:
        self.file, self.path = file, path
        self._malformed = f"{index_url} is malformed: the pieces of {file.name} do not add up"
        self._starts = list(accumulate([piece.nbytes for piece in file.pieces], initial=file.header_bytes))
        self._blocks = list(accumulate([-(-piece.nbytes // piece.block_bytes) for piece in file.pieces], initial=0))
        self.nbytes = self._starts[-1]
        if 8 * self._blocks[-1] != len(file.checksums):
            raise CorruptError(self._malformed)

    def __iter__(self) -> Iterator[StoredPiece]:
        return map(self.at, range(len(self.file.pieces)))

    def at(self, number: int) -> StoredPiece:
        piece = self.file.pieces[number]
        box, volume = Box(piece.offset, piece.shape), prod(piece.shape)
        itemsize, excess = divmod(piece.nbytes, volume) if volume else (0, 0)
        if excess or itemsize not in _ITEMSIZES or len(piece.offset) != len(piece.shape):
            raise CorruptError(self._malformed)
        checksums = array("Q", self.file.checksums[8 * self._blocks[number] : 8 * self._blocks[number + 1]])
        return StoredPiece(piece.name, box, self.path, self._starts[number], piece.nbytes, piece.block_bytes, checksums)

    def read_header(self, storage: Readable, into: memoryview) -> None:
        """Read the file's safetensors header, and verify it."""
        storage.read_into(self.path, 0, [into])
        if checksum_of(into) != self.file.header_checksum:
            raise CorruptError(f"{storage.describe(self.path)} is damaged: its header does not match its checksum")
