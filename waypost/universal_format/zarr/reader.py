"""Reading the consolidated form. Each chunk is a stored piece, so only the blocks that are wanted are fetched."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from math import prod

from waypost.errors import CorruptError, UsageError
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.manifest import MANIFEST_FILE, TensorEntry
from waypost.universal_format.planner import Tiling, find_overlaps
from waypost.universal_format.rank_index import index_file
from waypost.universal_format.reader import (
    RankView,
    SealedManifest,
    StoredReader,
    check_box,
    check_file_size,
    stored_entry,
)
from waypost.universal_format.storage import Readable
from waypost.universal_format.transfer import PieceCopy, ReadTarget, StoredPiece
from waypost.universal_format.zarr.grid import (
    MAX_CHUNK_BYTES,
    MAX_CHUNKS,
    TRAILER_BYTES,
    StoredArray,
    ZarrIndex,
    cell_count,
    cells,
    chunk_path,
)
from waypost.universal_format.zarr.nodes import is_valid_folder


class ZarrReader(StoredReader):
    def __init__(self, storage: Readable, folder: str, sealed: SealedManifest) -> None:
        super().__init__(storage, folder, sealed)
        if self.manifest.world_size != 1 or self.manifest.per_rank:
            where = storage.describe(self.path(MANIFEST_FILE))
            raise CorruptError(f"{where} is malformed: a consolidated checkpoint has one rank")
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
        where = self.storage.describe(self.path(index_file(0)))
        for name, entry in self.entries.items():
            if isinstance(entry, TensorEntry) and (fault := _fault_of(index.arrays.get(name), entry)):
                raise CorruptError(f"{where} is malformed: {name[:200]!r} {fault}")
        if not all(is_valid_folder(folder) for folder in index.nodes if folder):
            raise CorruptError(f"{where} is malformed: one of its nodes is not in a folder of the checkpoint")
        return index

    def plan(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> list[PieceCopy]:
        copies = []
        for name, destination in wanted:
            if destination.box.volume:
                entry = stored_entry(view, name)
                check_box(destination.box, entry)
                for overlap in find_overlaps(destination.box, self._tiling(entry)):
                    copies.append(
                        PieceCopy(self._piece(entry, overlap.holder, overlap.source), overlap.part, destination)
                    )
        pieces = {(copy.piece.path, copy.piece.nbytes): copy.piece for copy in copies}
        checks = (partial(self.check_size, piece) for key, piece in pieces.items() if key not in self._right_size)
        in_parallel(checks, self.storage.read_threads)
        self._right_size.update(pieces)
        return copies

    def chunks(self, entry: TensorEntry) -> Iterator[StoredPiece]:
        """The chunks of the entry's own array. For an alias, that array is a copy that only other tools read."""
        boxes = cells(Box.whole(entry.shape), self._index.arrays[entry.name].chunk_shape)
        return (self._piece(entry, number, box) for number, box in enumerate(boxes))

    def check_size(self, chunk: StoredPiece) -> None:
        check_file_size(self.storage, chunk.path, chunk.nbytes + TRAILER_BYTES)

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
