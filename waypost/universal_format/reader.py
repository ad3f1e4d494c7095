"""Reading the sharded form. Only the tables and indexes that the wanted boxes need are ever fetched."""

import posixpath
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from waypost.errors import CorruptError
from waypost.universal_format.boxes import Box, Shape, cover_fault
from waypost.universal_format.checksums import MAX_RECORD_BYTES, seal_of, unseal
from waypost.universal_format.deadlines import in_parallel
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.manifest import MANIFEST_FILE, Entry, Manifest, TensorEntry, checked_entries
from waypost.universal_format.planner import Overlap, Tiling, find_overlaps
from waypost.universal_format.rank_index import RankIndex, StoredFile, index_file
from waypost.universal_format.storage import Storage
from waypost.universal_format.tilings import TILINGS_FILE, decode_tiling
from waypost.universal_format.transfer import Copy, Destination, StoredPiece

_TABLE_GAP_BYTES = 256 << 10


@dataclass(frozen=True)
class RankView:
    """A checkpoint as one saving rank had it: the shared entries, with that rank's own in their place."""

    rank: int
    entries: dict[str, Entry]
    values: dict[str, Any]


@dataclass(frozen=True)
class RankFiles:
    index: RankIndex
    # By name, offset, and whether the piece is the rank's own.
    pieces: dict[tuple[str, Shape, bool], StoredPiece]


class ShardedReader:
    def __init__(self, storage: Storage, folder: str, checksum: str | None = None) -> None:
        self.storage, self.folder = storage, folder
        self.url = storage.describe(folder)
        where = storage.describe(self.path(MANIFEST_FILE))
        data = storage.read(self.path(MANIFEST_FILE), MAX_RECORD_BYTES)
        self.manifest = unseal(data, Manifest, where, checksum)
        self.checksum = seal_of(data)
        self.entries = checked_entries(self.manifest.entries, self.manifest.values, where)
        for name, entry in self.entries.items():
            stored = isinstance(entry, TensorEntry) and entry.alias_of is None and entry.nbytes
            if stored and (entry.tiling is None or entry.tiling >= len(self.manifest.tilings)):  # type: ignore[union-attr]
                raise CorruptError(f"{where} is malformed: {name[:200]!r} has no tiling")
        self._ranks: dict[int, RankFiles] = {}
        self._tilings: dict[tuple[int | None, Shape], Tiling] = {}

    def path(self, file: str) -> str:
        return posixpath.join(self.folder, file)

    @property
    def indexes_read(self) -> int:
        return len(self._ranks)

    def view(self, rank: int = 0) -> RankView:
        if not self.manifest.per_rank:
            return RankView(rank, self.entries, self.manifest.values)
        index = self.rank_files(rank).index
        own = checked_entries(index.entries, index.values, self.storage.describe(self.path(index_file(rank))))
        return RankView(rank, self.entries | own, self.manifest.values | index.values)

    def rank_files(self, rank: int) -> RankFiles:
        if rank not in self._ranks:
            path = self.path(index_file(rank))
            where = self.storage.describe(path)
            index = unseal(self.storage.read(path, MAX_RECORD_BYTES), RankIndex, where, self.manifest.indexes[rank])
            pieces = {
                (piece.name, piece.box.offset, file.own): piece
                for file in index.files
                for piece in self._pieces_of(file, where)
            }
            self._ranks[rank] = RankFiles(index, pieces)
        return self._ranks[rank]

    def plan(self, view: RankView, wanted: Sequence[tuple[str, Destination]]) -> list[Copy]:
        """The copies that fill each destination from the named tensor. Nothing is allocated for what files lack."""
        stored = [(stored_entry(view, name), destination) for name, destination in wanted if destination.box.volume]
        self._load_tilings(entry for entry, _ in stored)
        known: dict[object, list[Overlap]] = {}
        found: list[tuple[TensorEntry, Overlap, Destination]] = []
        for entry, destination in stored:
            key = (entry.tiling, entry.shape, destination.box)
            if key not in known:
                known[key] = self._overlaps(entry, destination.box, view.rank)
            found += [(entry, overlap, destination) for overlap in known[key]]
        holders = {overlap.holder for overlaps in known.values() for overlap in overlaps} - self._ranks.keys()
        in_parallel((partial(self.rank_files, rank) for rank in sorted(holders)), self.storage.read_threads)
        return [Copy(self._piece(entry, overlap), overlap.part, destination) for entry, overlap, destination in found]

    def _overlaps(self, entry: TensorEntry, wanted: Box, rank: int) -> list[Overlap]:
        if entry.tiling is None:
            return [Overlap(rank, Box.whole(entry.shape), wanted)]
        overlaps = find_overlaps(wanted, self._tilings[entry.tiling, entry.shape])
        parts = [overlap.part for overlap in overlaps]
        # The sum is checked first because it is cheap whatever a hostile table holds.
        adds_up = sum(part.volume for part in parts) == wanted.volume
        if fault := cover_fault(wanted, parts) if adds_up else "a gap or an overlap":
            raise CorruptError(f"{self.url} is malformed: the boxes of {entry.name} leave {fault}")
        return overlaps

    def _piece(self, entry: TensorEntry, overlap: Overlap) -> StoredPiece:
        box = overlap.source
        piece = self._ranks[overlap.holder].pieces.get((entry.name, box.offset, entry.tiling is None))
        if piece is None or piece.box != box or piece.nbytes != box.volume * DTYPES[entry.dtype].itemsize:
            where = self.storage.describe(self.path(index_file(overlap.holder)))
            raise CorruptError(f"{where} is malformed: it does not list {entry.name}{box} as {entry.dtype}")
        return piece

    def _pieces_of(self, file: StoredFile, index: str) -> list[StoredPiece]:
        blocks = [-(-piece.nbytes // piece.block_bytes) for piece in file.pieces]
        if 8 * sum(blocks) != len(file.checksums) or any(
            not piece.nbytes or len(piece.offset) != len(piece.shape) for piece in file.pieces
        ):
            raise CorruptError(f"{index} is malformed: the pieces of {file.name} do not fit its checksums")
        path, checksums = self.path(file.name), array("Q", file.checksums)
        pieces, start, block = [], file.header_bytes, 0
        for piece, count in zip(file.pieces, blocks, strict=True):
            box, own_checksums = Box(piece.offset, piece.shape), checksums[block : block + count]
            pieces.append(StoredPiece(piece.name, box, path, start, piece.nbytes, piece.block_bytes, own_checksums))
            start += piece.nbytes
            block += count
        if (size := self.storage.size(path)) != start:
            raise CorruptError(f"{self.storage.describe(path)} is damaged: it has {size} bytes and should have {start}")
        return pieces

    def _load_tilings(self, entries: Iterable[TensorEntry]) -> None:
        places = self.manifest.tilings
        keys = {(entry.tiling, entry.shape) for entry in entries if entry.tiling is not None}
        needed = sorted((key for key in keys if key not in self._tilings), key=lambda key: places[key[0]].start)
        if not needed:
            return
        path = self.path(TILINGS_FILE)
        where, size = self.storage.describe(path), self.storage.size(path)
        if size != (expected := max(place.start + place.size for place in places)):
            raise CorruptError(f"{where} is damaged: it has {size} bytes and should have {expected}")
        runs: list[list[tuple[int, Shape]]] = []
        end = -_TABLE_GAP_BYTES
        for key in needed:
            if places[key[0]].start >= end + _TABLE_GAP_BYTES:
                runs.append([])
            runs[-1].append(key)
            end = max(end, places[key[0]].start + places[key[0]].size)
        for run in runs:
            start = places[run[0][0]].start
            data = memoryview(bytearray(max(places[number].start + places[number].size for number, _ in run) - start))
            self.storage.read_into(path, start, [data])
            for number, shape in run:
                place = places[number]
                table = data[place.start - start :][: place.size]
                self._tilings[number, shape] = decode_tiling(table, place, shape, self.manifest.world_size, where)


def stored_entry(view: RankView, name: str) -> TensorEntry:
    """The entry whose bytes are those of the tensor `name`, which differs from its own for an alias."""
    entry = view.entries[name]
    owner = view.entries[entry.alias_of] if isinstance(entry, TensorEntry) and entry.alias_of else entry
    if not (isinstance(entry, TensorEntry) and isinstance(owner, TensorEntry)) or (
        (owner.dtype, owner.shape) != (entry.dtype, entry.shape)
    ):
        raise CorruptError(f"the checkpoint is malformed: {name} is an alias of no stored tensor like it")
    return owner
