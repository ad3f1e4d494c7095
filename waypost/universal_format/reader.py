"""The interface of checkpoint readers, and the sharded form's reader, which fetches only the indexes that it needs."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from waypost.errors import CorruptError, NotFoundError, UsageError, reworded
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format import checksums
from waypost.universal_format.boxes import Box, Shape, cover_fault
from waypost.universal_format.checksums import MAX_RECORD_BYTES, ZARR_FEATURE, RecordT, seal_of, unseal
from waypost.universal_format.manifest import DTYPES, MANIFEST_FILE, Entry, Manifest, TensorEntry, checked_entries
from waypost.universal_format.planner import TILINGS_FILE, Overlap, Tiling, decode_tiling, find_overlaps
from waypost.universal_format.rank_files import RankIndex, StoredFile, index_file, origin_of, path_of_file
from waypost.universal_format.storage import Readable, Storage
from waypost.universal_format.storage.base import MissingFileError
from waypost.universal_format.transfer import FilePieces, PieceCopy, ReadTarget, StoredPiece, Transferred, run_copies

_TABLE_GAP_BYTES = 256 << 10
_TABLE_RUN_BYTES = 16 << 20
_MAX_CACHED_BOXES = 64


@dataclass(frozen=True)
class RankView:
    """A checkpoint as one saving rank had it: the shared entries, with that rank's own in their place."""

    rank: int
    entries: dict[str, Entry]
    values: dict[str, Any]


@dataclass(frozen=True)
class _RankFiles:
    index: RankIndex
    # By a piece's name, its offset and whether it is per-rank: its file, and its number in that file.
    pieces: dict[tuple[str, Shape, bool], tuple[FilePieces, int]]


class CheckpointReader(ABC):
    """One checkpoint, in whatever form, as a restore needs it."""

    url: str
    manifest: Manifest
    entries: dict[str, Entry]
    # Remarks for the user, such as which newer checkpoints were skipped.
    notes: Sequence[str] = ()

    @abstractmethod
    def view(self, rank: int = 0) -> RankView: ...

    @abstractmethod
    def index_of_rank(self, rank: int) -> RankIndex:
        """The index of one saving rank, which says what it held and has its random generators."""

    @abstractmethod
    def prepare(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> Callable[[int | None], Transferred]:
        """Plan the reads. Call the result, with a number of threads, once every target has its `into`."""


class SealedManifest(NamedTuple):
    manifest: Manifest
    checksum: str


class StoredReader(CheckpointReader):
    """A checkpoint in one of waypost's own forms: a sealed manifest, and pieces with checksums."""

    def __init__(self, storage: Readable, folder: str, sealed: SealedManifest) -> None:
        self.storage, self.folder = storage, folder
        self.url = storage.describe(folder)
        self.manifest, self.checksum = sealed
        self.entries = checked_entries(self.manifest.entries, self.manifest.values, self.describe(MANIFEST_FILE))

    def path(self, file: str) -> str:
        return posixpath.join(self.folder, file)

    def describe(self, file: str) -> str:
        return self.storage.describe(self.path(file))

    def check_size(self, path: str, expected: int) -> None:
        if (size := self.storage.size(path)) != expected:
            where = self.storage.describe(path)
            if size <= checksums.MAX_POINTER_BYTES:
                checksums.refuse_lfs_pointer(self.storage.read(path, checksums.MAX_POINTER_BYTES), where)
            raise CorruptError(f"{where} is damaged: it has {size} bytes and should have {expected}")

    def read_sealed(self, file: str, kind: type[RecordT], checksum: str | None) -> tuple[RecordT, bytes]:
        return _read_sealed(self.storage, self.path(file), kind, checksum)

    @abstractmethod
    def plan(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> list[PieceCopy]:
        """The copies that fill each target from the named tensor. File sizes are checked before any allocation."""

    def prepare(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> Callable[[int | None], Transferred]:
        return partial(self._transfer, self.plan(view, wanted))

    def _transfer(self, copies: Sequence[PieceCopy], threads: int | None) -> Transferred:
        bytes_read = run_copies(self.storage, copies, threads)
        return Transferred(bytes_read, bytes_read - sum(copy.nbytes for copy in copies))


class ShardedReader(StoredReader):
    def __init__(
        self, storage: Readable, folder: str, checksum: str | None = None, *, sealed: SealedManifest | None = None
    ) -> None:
        super().__init__(storage, folder, sealed or read_manifest(storage, folder, checksum))
        if ZARR_FEATURE in self.manifest.features:
            raise CorruptError(f"{self.url} is a consolidated checkpoint, which no run can hold; move it elsewhere")
        for name, entry in self.entries.items():
            if not isinstance(entry, TensorEntry) or entry.alias_of is not None or 0 in entry.shape:
                continue
            if entry.tiling is None or entry.tiling >= len(self.manifest.tilings):
                raise CorruptError(f"{self.describe(MANIFEST_FILE)} is malformed: {name[:200]!r} has no tiling")
        self._ranks: dict[int, _RankFiles] = {}
        self._tilings: dict[tuple[int | None, Shape], Tiling] = {}
        # The shared files that are missing or cut short, by path.
        self._unreadable: dict[str, CorruptError] = {}
        # The damage to shared files that a restore has got round, since the live state had those tensors.
        self.passed_over: set[str] = set()
        # Overlaps are cached between plans, since a conversion plans each tensor apart and most are cut alike.
        self._cached_overlaps: dict[object, list[Overlap]] = {}

    def view(self, rank: int = 0) -> RankView:
        if not self.manifest.per_rank:
            return RankView(rank, self.entries, self.manifest.values)
        index = self._rank_files(rank).index
        own = checked_entries(index.entries, index.values, self.describe(index_file(rank)))
        return RankView(rank, self.entries | own, self.manifest.values | index.values)

    def index_of_rank(self, rank: int) -> RankIndex:
        return self._rank_files(rank).index

    def _rank_files(self, rank: int) -> _RankFiles:
        if rank not in self._ranks:
            index = self.read_index(rank)
            files = [self._pieces_if_needed(rank, file) for file in index.files]
            listed = [(f, at, f.file.pieces[at]) for f in files for at in f.numbers]
            pieces = {(piece.name, piece.offset, f.file.own): (f, at) for f, at, piece in listed}
            if len(pieces) != len(listed):
                raise CorruptError(f"{self.describe(index_file(rank))} is malformed: it lists a piece twice")
            self._ranks[rank] = _RankFiles(index, pieces)
        return self._ranks[rank]

    def read_index(self, rank: int) -> RankIndex:
        """A rank's index, without a look at the files that it lists."""
        if rank in self._ranks:
            return self._ranks[rank].index
        if not 0 <= rank < self.manifest.world_size:
            raise UsageError(f"{self.url} was saved by {self.manifest.world_size} ranks, so it has no rank {rank}")
        index, _ = self.read_sealed(index_file(rank), RankIndex, self.manifest.indexes[rank])
        where = self.describe(index_file(rank))
        if index.rank != rank:
            raise CorruptError(f"{where} is malformed: it is the index of rank {index.rank}")
        if any(isinstance(entry, TensorEntry) and entry.tiling is not None for entry in index.entries):
            raise CorruptError(f"{where} is malformed: a tensor of the rank's own has a tiling")
        return index

    def plan(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> list[PieceCopy]:
        stored = [(stored_entry(view, name), target) for name, target in wanted if target.box.volume]
        self._load_tilings(entry for entry, _ in stored)
        cached = self._cached_overlaps = self._cached_overlaps if len(self._cached_overlaps) < _MAX_CACHED_BOXES else {}
        found: list[tuple[TensorEntry, Overlap, ReadTarget]] = []
        for entry, target in stored:
            key = (entry.tiling, entry.shape, target.box, view.rank)
            if (overlaps := cached.get(key)) is None:
                overlaps = cached[key] = self._overlaps(entry, target.box, view.rank)
            for overlap in overlaps:
                found.append((entry, overlap, target))
        holders = {overlap.holder for _, overlap, _ in found} - self._ranks.keys()
        in_parallel((partial(self._rank_files, rank) for rank in sorted(holders)), self.storage.read_threads)
        copies = [PieceCopy(self._piece(entry, overlap), overlap.part, target) for entry, overlap, target in found]
        if not self._unreadable:
            return copies
        for copy in copies:
            if (error := self._unreadable.get(copy.piece.path)) is not None:
                if not copy.is_needless():
                    raise reworded(error, str(error))
                self.passed_over.add(str(error))
        return [copy for copy in copies if copy.piece.path not in self._unreadable]

    def _transfer(self, copies: Sequence[PieceCopy], threads: int | None) -> Transferred:
        """Damage to a shared file would cost every checkpoint. But the program has often loaded that base itself."""
        if not self.manifest.shared:
            return super()._transfer(copies, threads)
        is_shared = cache(lambda path: origin_of(posixpath.basename(path)) is not None)
        shared = [copy for copy in copies if copy.destination.present and is_shared(copy.piece.path)]
        others = [copy for copy in copies if not (copy.destination.present and is_shared(copy.piece.path))]
        try:
            first = super()._transfer([copy.verified_first() for copy in shared], threads)
        except CorruptError as error:
            first = super()._transfer([copy for copy in shared if not copy.is_needless()], threads)
            self.passed_over.add(str(error))
        rest = super()._transfer(others, threads)
        return Transferred(first.bytes_read + rest.bytes_read, first.excess_bytes + rest.excess_bytes)

    def _overlaps(self, entry: TensorEntry, wanted: Box, rank: int) -> list[Overlap]:
        entry.check_box(wanted)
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
        place = self._ranks[overlap.holder].pieces.get((entry.name, box.offset, entry.tiling is None))
        piece = FilePieces.at(*place) if place else None
        if piece is None or piece.box != box or piece.nbytes != box.volume * DTYPES[entry.dtype].itemsize:
            where = self.describe(index_file(overlap.holder))
            raise CorruptError(f"{where} is malformed: it does not list {entry.name}{box} as {entry.dtype}")
        return piece

    def pieces_of(self, rank: int, file: StoredFile) -> FilePieces:
        """Where the pieces of one of a rank's files lie, once the file is known to have the right size."""
        pieces = FilePieces(file, self.path_of(file), self.describe(index_file(rank)))
        try:
            self.check_size(pieces.path, pieces.nbytes)
        except MissingFileError as error:
            if origin_of(file.name) is None:
                raise
            raise MissingFileError(
                f"{error}. It holds tensors that this checkpoint shares with others of its run. Copy a run's root as a "
                "whole, or run `waypost detach` on a checkpoint before you copy its folder"
            ) from None
        return pieces

    def _pieces_if_needed(self, rank: int, file: StoredFile) -> FilePieces:
        """Like `pieces_of`, but a shared file of the wrong size is an error only for a plan that needs it."""
        try:
            return self.pieces_of(rank, file)
        except CorruptError as error:
            if origin_of(file.name) is None:
                raise
            self._unreadable[path := self.path_of(file)] = error
            return FilePieces(file, path, self.describe(index_file(rank)))

    def path_of(self, file: StoredFile) -> str:
        # A source that reads from all levels knows by itself where each file is.
        storage = self.storage
        return path_of_file(storage, self.folder, file.name) if isinstance(storage, Storage) else self.path(file.name)

    def _load_tilings(self, entries: Iterable[TensorEntry]) -> None:
        """Read the tables that these entries need. Tables that lie close together share one read."""
        places = self.manifest.tilings
        keys = {(entry.tiling, entry.shape) for entry in entries if entry.tiling is not None}
        needed = sorted((key for key in keys if key not in self._tilings), key=lambda key: places[key[0]].start)
        if not needed:
            return
        path = self.path(TILINGS_FILE)
        self.check_size(path, max(place.start + place.size for place in places))
        runs: list[list[tuple[int, Shape]]] = []
        end = -_TABLE_GAP_BYTES
        for key in needed:
            start = places[key[0]].start
            if start >= end + _TABLE_GAP_BYTES or start >= places[runs[-1][0][0]].start + _TABLE_RUN_BYTES:
                runs.append([])
            runs[-1].append(key)
            end = max(end, places[key[0]].start + places[key[0]].size)
        for run in runs:
            self.storage.first_intact(partial(self._load_run, path, run))

    def _load_run(self, path: str, run: list[tuple[int, Shape]]) -> None:
        places, where = self.manifest.tilings, self.storage.describe(path)
        start = places[run[0][0]].start
        data = memoryview(bytearray(max(places[number].start + places[number].size for number, _ in run) - start))
        self.storage.read_into(path, start, [data])
        for number, shape in run:
            place = places[number]
            table = data[place.start - start :][: place.size]
            self._tilings[number, shape] = decode_tiling(table, place, shape, self.manifest.world_size, where)


def read_manifest(storage: Readable, folder: str, checksum: str | None) -> SealedManifest:
    manifest, data = _read_sealed(storage, posixpath.join(folder, MANIFEST_FILE), Manifest, checksum)
    return SealedManifest(manifest, seal_of(data))


def _read_sealed(storage: Readable, path: str, kind: type[RecordT], checksum: str | None) -> tuple[RecordT, bytes]:
    def read() -> tuple[RecordT, bytes]:
        data = storage.read(path, MAX_RECORD_BYTES)
        return unseal(data, kind, storage.describe(path), checksum), data

    return storage.first_intact(read)


def stored_entry(view: RankView, name: str) -> TensorEntry:
    """The entry whose bytes are those of the tensor `name`, which differs from its own for an alias."""
    entry = view.entries.get(name)
    if not isinstance(entry, TensorEntry):
        raise NotFoundError(f"the checkpoint has no tensor named {name!r}")
    if (owner := entry.owner_in(view.entries)) is None:
        raise CorruptError(f"the checkpoint is malformed: {name} is an alias of no stored tensor like it")
    return owner
