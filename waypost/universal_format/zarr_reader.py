"""Reading the consolidated form, a Zarr v3 hierarchy. Each chunk is a piece, so only wanted blocks are fetched."""

import posixpath
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from math import prod
from typing import Annotated

from msgspec import Meta, Struct

from waypost.errors import CorruptError, UsageError
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.checksums import MAX_BLOCK_BYTES, Checksum
from waypost.universal_format.manifest import DTYPES, MANIFEST_FILE, StoredShape, TensorEntry
from waypost.universal_format.planner import Tiling, find_overlaps
from waypost.universal_format.rank_files import RankIndex, index_file
from waypost.universal_format.reader import RankView, SealedManifest, StoredReader, stored_entry
from waypost.universal_format.storage import Readable
from waypost.universal_format.transfer import PieceCopy, ReadTarget, StoredPiece

# The crc32c that follows a chunk's elements.
TRAILER_BYTES = 4
MAX_CHUNK_BYTES = 16 << 20
MAX_CHUNKS = 1 << 22

NODE_FILE = "zarr.json"

_MAX_SEGMENT_BYTES = 255
# Leaves room for a root and a chunk's name in an object store's 1,024.
_MAX_FOLDER_BYTES = 640


class StoredArray(Struct, frozen=True):
    folder: str
    chunk_shape: StoredShape
    block_bytes: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
    # Little-endian 64-bit checksums of every block of every chunk, padding included, in row-major order of chunks.
    checksums: bytes


class ZarrIndex(RankIndex, frozen=True, kw_only=True):
    arrays: dict[str, StoredArray]
    # By folder, the checksum of each zarr.json. Only other tools read those.
    nodes: dict[str, Checksum]


def cell_count(shape: Shape, cell: Shape) -> int:
    return prod(-(-size // step) for size, step in zip(shape, cell, strict=True))


def cells(region: Box, cell: Shape) -> Iterator[Box]:
    """The boxes of shape `cell` that cover `region`, in row-major order. Those at its far edges may stick out."""
    if region.volume:
        for offset in product(*map(range, region.offset, region.end, cell)):
            yield Box(offset, cell)


def chunk_path(folder: str, chunk: Box) -> str:
    return ".".join([f"{folder}/c", *(str(start // size) for start, size in zip(*chunk, strict=True))])


def is_valid_folder(folder: str) -> bool:
    """Whether `folder` stays inside the checkpoint, and is a name that every store accepts."""
    data = folder.encode()
    fit = (segment.strip(b".") and len(segment) <= _MAX_SEGMENT_BYTES for segment in data.split(b"/"))
    return len(data) <= _MAX_FOLDER_BYTES and b"\0" not in data and all(fit)


def node_path(folder: str) -> str:
    return posixpath.join(folder, NODE_FILE)


class ZarrReader(StoredReader):
    def __init__(self, storage: Readable, folder: str, sealed: SealedManifest) -> None:
        super().__init__(storage, folder, sealed)
        if self.manifest.world_size != 1 or self.manifest.per_rank:
            raise CorruptError(f"{self.describe(MANIFEST_FILE)} is malformed: a consolidated checkpoint has one rank")
        self._tilings: dict[tuple[Shape, Shape], Tiling] = {}
        self._right_size: set[tuple[str, int]] = set()

    def view(self, rank: int = 0) -> RankView:
        return RankView(rank, self.entries, self.manifest.values)

    def index_of_rank(self, rank: int) -> ZarrIndex:
        if rank != 0:
            raise UsageError(f"{self.url} is consolidated, so it has no rank {rank}")
        return self._index

    @cached_property
    def _index(self) -> ZarrIndex:
        index, _ = self.read_sealed(index_file(0), ZarrIndex, self.manifest.indexes[0])
        where = self.describe(index_file(0))
        for name, entry in self.entries.items():
            if isinstance(entry, TensorEntry) and (fault := _fault_of(index.arrays.get(name), entry)):
                raise CorruptError(f"{where} is malformed: {name[:200]!r} {fault}")
        if not all(is_valid_folder(folder) for folder in index.nodes if folder):
            raise CorruptError(f"{where} is malformed: one of its nodes is not in a folder of the checkpoint")
        return index

    def plan(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> list[PieceCopy]:
        copies = []
        for name, target in wanted:
            if target.box.volume:
                entry = stored_entry(view, name)
                entry.check_box(target.box)
                for overlap in find_overlaps(target.box, self._tiling(entry)):
                    piece = self._piece(entry, overlap.holder, overlap.source)
                    copies.append(PieceCopy(piece, overlap.part, target))
        files = dict.fromkeys((copy.piece.path, copy.piece.nbytes + TRAILER_BYTES) for copy in copies)
        checks = (partial(self.check_size, *file) for file in files if file not in self._right_size)
        in_parallel(checks, self.storage.read_threads)
        self._right_size.update(files)
        return copies

    def chunks(self, entry: TensorEntry) -> Iterator[StoredPiece]:
        """The chunks of the entry's own array. For an alias, that array is a copy that only other tools read."""
        boxes = cells(Box.whole(entry.shape), self._index.arrays[entry.name].chunk_shape)
        return (self._piece(entry, number, box) for number, box in enumerate(boxes))

    def _tiling(self, entry: TensorEntry) -> Tiling:
        """The entry's chunks as a `Tiling`, with each chunk's number as its holder."""
        shape, chunk_shape = key = entry.shape, self._index.arrays[entry.name].chunk_shape
        if key not in self._tilings:
            self._tilings[key] = Tiling.of(list(enumerate(cells(Box.whole(shape), chunk_shape))), len(shape))
        return self._tilings[key]

    def _piece(self, entry: TensorEntry, number: int, box: Box) -> StoredPiece:
        stored = self._index.arrays[entry.name]
        nbytes = box.volume * DTYPES[entry.dtype].itemsize
        stride = 8 * -(-nbytes // stored.block_bytes)
        checksums = array("Q", stored.checksums[number * stride : (number + 1) * stride])
        path = self.path(chunk_path(stored.folder, box))
        return StoredPiece(entry.name, box, path, 0, nbytes, stored.block_bytes, checksums)


def _fault_of(stored: StoredArray | None, entry: TensorEntry) -> str | None:
    if stored is None:
        return "has no array"
    if not is_valid_folder(stored.folder):
        return "is not in a folder of the checkpoint"
    nbytes = prod(stored.chunk_shape) * DTYPES[entry.dtype].itemsize
    if len(stored.chunk_shape) != len(entry.shape) or not 0 < nbytes <= MAX_CHUNK_BYTES:
        return f"cannot have chunks of shape {list(stored.chunk_shape)}"
    if (count := cell_count(entry.shape, stored.chunk_shape)) > MAX_CHUNKS:
        return f"has more than {MAX_CHUNKS} chunks"
    if len(stored.checksums) != 8 * count * -(-nbytes // stored.block_bytes):
        return "does not have one checksum for each block"
    return None
