"""Writing the sharded form, or copying it between stores: each rank its data and then its index, the manifest last."""

import mmap
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from math import isfinite
from typing import Any, NamedTuple

from msgspec.structs import replace

from waypost.errors import CorruptError, StateError
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format import checksums
from waypost.universal_format.checksums import (
    MAX_RECORD_BYTES,
    SHARED_FEATURE,
    block_checksums,
    check_readable,
    checksum_of,
    pre_encoded,
    seal,
)
from waypost.universal_format.layout import WriteLayout
from waypost.universal_format.manifest import MANIFEST_FILE, Entry, Identity, Lineage, Manifest, TensorEntry
from waypost.universal_format.planner import TILINGS_FILE, encode_tilings
from waypost.universal_format.rank_files import SHARED, RankIndex, StoredFile, index_file, origin_of, path_in_root
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.storage import Readable, Storage
from waypost.universal_format.transfer import FilePieces, PieceCopy, ReadTarget, run_copies
from waypost.universal_format.values import OBJECT_MARK

_MAX_NON_FINITE = 64


class EncodedManifest(NamedTuple):
    manifest: Manifest
    data: bytes
    tilings: bytes

    @property
    def checksum(self) -> str:
        return checksums.seal_of(self.data)

    def write(self, storage: Storage, folder: str) -> None:
        """Call this once every rank's files are durable."""
        storage.write(f"{folder}/{TILINGS_FILE}", memoryview(self.tilings))
        storage.publish(f"{folder}/{MANIFEST_FILE}", self.data)


class ManifestWriter:
    """Encodes each save's manifest. What the layout determines is encoded once, so a save costs nothing per box."""

    def __init__(self, layout: WriteLayout, producer: dict[str, str], features: tuple[str, ...] = ()) -> None:
        self._producer, self._features = producer, features
        self._tilings, places = encode_tilings(layout.tilings)
        self._places, self._entries = pre_encoded(places), pre_encoded(layout.entries)
        check_readable(bytes(self._entries), list[Entry], "the state")
        self._always_per_rank = layout.always_per_rank
        tensors = [entry for entry in layout.entries if isinstance(entry, TensorEntry)]
        self._nbytes = sum(entry.nbytes for entry in tensors if entry.alias_of is None)

    def encode(
        self,
        *,
        identity: Identity,
        step: int | None,
        lineage: Lineage,
        metrics: dict[str, float],
        values: dict[str, Any],
        differing: Iterable[str],
        indexes: Sequence[str],
        non_finite: Iterable[str] = (),
        never_finite: dict[str, list[str]] | None = None,
        shared: Collection[str] = (),
        shared_bytes: int = 0,
        temporary: bool = False,
    ) -> EncodedManifest:
        manifest = Manifest(
            version=checksums.FORMAT_VERSION,
            features=(*self._features, SHARED_FEATURE) if shared else self._features,
            identity=identity,
            step=step,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            producer=self._producer,
            lineage=lineage,
            # JSON has no NaN or infinity, and a diverged loss must not cost the checkpoint.
            metrics={name: value for name, value in metrics.items() if isfinite(value)},
            non_finite=sorted(non_finite)[:_MAX_NON_FINITE],
            never_finite=never_finite,
            temporary=temporary,
            nbytes=self._nbytes,
            shared=sorted(shared),
            shared_bytes=shared_bytes,
            entries=self._entries,
            values=values,
            per_rank=sorted({*self._always_per_rank, *differing}),
            tilings=self._places,
            indexes=list(indexes),
        )
        check_readable(seal(replace(manifest, entries=[], values={}, tilings=[])), Manifest, "this checkpoint")
        return EncodedManifest(manifest, seal_within_limit(manifest), self._tilings)


def copy_data_file(source: Readable, path: str, file: StoredFile, target: Storage, folder: str) -> None:
    """Read and verify the whole file in memory, then write it, so that damage never reaches the target."""
    pieces = FilePieces(file, path, source.describe(path))
    if source.size(path) != pieces.nbytes:
        raise CorruptError(f"{source.describe(path)} is damaged: it should have {pieces.nbytes} bytes")
    _write_over(target, f"{folder}/{file.name}", file, _verified_contents(source, pieces))


def _write_over(storage: Storage, path: str, file: StoredFile, contents: memoryview) -> None:
    """Write a data file. Earlier checkpoints may have its unused pieces, so those that `contents` lacks are kept."""
    if file.unused and storage.exists(path):
        given, contents = contents, memoryview(mmap.mmap(-1, len(contents), mmap.MAP_PRIVATE))
        contents[:] = given
        for piece in map(FilePieces(file, path, storage.describe(path)).at, file.unused):
            place = contents[piece.start : piece.start + piece.nbytes]
            with blocking_call("checking a shared file"):
                is_lacking = block_checksums(place, piece.block_bytes) != piece.checksums
            with suppress(CorruptError):
                if is_lacking:
                    storage.read_into(path, piece.start, [place])
    storage.write(path, contents)


def _verified_contents(source: Readable, pieces: FilePieces) -> memoryview:
    contents = memoryview(mmap.mmap(-1, pieces.nbytes, mmap.MAP_PRIVATE))
    source.first_intact(lambda: pieces.read_header(source, contents[: pieces.file.header_bytes]))
    places = [(piece, contents[piece.start : piece.start + piece.nbytes]) for piece in pieces]
    run_copies(source, [PieceCopy(piece, piece.box, ReadTarget(piece.box, into)) for piece, into in places])
    return contents


def damage_of(storage: Readable, path: str, file: StoredFile) -> str | None:
    """Read a data file, and say what is wrong with it, if anything."""
    pieces = FilePieces(file, path, storage.describe(path))
    try:
        if (size := storage.size(path)) != pieces.nbytes:
            return f"{storage.describe(path)} is damaged: it has {size} bytes and should have {pieces.nbytes}"
        pieces.verify(storage)
    except CorruptError as error:
        return str(error)
    return None


class IntactFiles:
    """Remembers which shared files were intact, so that each is read again only if the store shows a change."""

    def __init__(self) -> None:
        # By name: the file's stamp, and the pieces that were not looked at.
        self._seen: dict[str, tuple[tuple[int, str], set[int]]] = {}
        # After a failed sync a file reads back whole from the cache, although the disk may lack it.
        self._unfinished: set[str] = set()

    def __contains__(self, file: StoredFile) -> bool:
        return file.name in self._seen

    def damage(self, storage: Storage, path: str, file: StoredFile) -> str | None:
        if file.name in self._unfinished:
            return f"the last write of {storage.describe(path)} failed"
        try:
            stamp = storage.stamp(path)
        except CorruptError as error:
            return str(error)
        known, unread = self._seen.get(file.name, (None, set()))
        if stamp == known and unread.issubset(file.unused):
            return None
        if (damage := damage_of(storage, path, file)) is None:
            self._seen[file.name] = stamp, set(file.unused)
        return damage

    def write(self, storage: Storage, path: str, file: StoredFile, contents: memoryview) -> None:
        self._unfinished.add(file.name)
        _write_over(storage, path, file, contents)
        self._unfinished.discard(file.name)
        self._seen[file.name] = storage.stamp(path), set(file.unused)

    def distrust(self) -> None:
        self._seen = {name: ((-1, ""), unread) for name, (_, unread) in self._seen.items()}

    def keep_only(self, files: Iterable[StoredFile]) -> None:
        self._seen = {file.name: self._seen[file.name] for file in files if file in self}


def detach(reader: ShardedReader) -> dict[str, int]:
    """Copy a checkpoint's shared files into its folder, which then stands alone. Returns the sizes of the copies."""
    storage, copied = reader.storage, {}
    assert isinstance(storage, Storage)
    for rank in range(reader.manifest.world_size if reader.manifest.shared else 0):
        for file in reader.read_index(rank).files:
            if origin_of(file.name) is not None and damage_of(storage, inside := reader.path(file.name), file):
                # A damaged copy stays until it can be replaced, since it may be the only one.
                source = path_in_root(storage, reader.folder, file.name)
                if storage.exists(inside) and not storage.exists(source):
                    raise CorruptError(
                        f"{storage.describe(inside)} is damaged, and {storage.describe(source)} is missing"
                    )
                pieces = FilePieces(file, source, reader.describe(index_file(rank)))
                # Readers prefer this copy, so it must not be seen half-written.
                storage.publish(inside, bytes(_verified_contents(storage, pieces)))
                copied[file.name] = pieces.nbytes
    return copied


def copy_rank(reader: ShardedReader, rank: int, target: Storage, folder: str) -> None:
    """Copy one rank's data files, and then its index, into a root. Shared files that are intact there stay."""
    index, data = reader.read_sealed(index_file(rank), RankIndex, reader.manifest.indexes[rank])
    for file in index.files:
        if origin_of(file.name) is None:
            copy_data_file(reader.storage, reader.path_of(file), file, target, folder)
        elif damage_of(target, f"{SHARED}/{file.name}", file):
            copy_data_file(reader.storage, reader.path_of(file), file, target, SHARED)
    target.write(f"{folder}/{index_file(rank)}", memoryview(data))


def encoded_manifest(reader: ShardedReader) -> EncodedManifest:
    """The verified manifest and tilings of a checkpoint, ready to be written elsewhere."""
    manifest, data = reader.read_sealed(MANIFEST_FILE, Manifest, reader.checksum)

    def read_tilings() -> bytes:
        tilings = reader.storage.read(reader.path(TILINGS_FILE), 16 * MAX_RECORD_BYTES)
        if any(checksum_of(tilings[at.start : at.start + at.size]) != at.checksum for at in manifest.tilings):
            raise CorruptError(f"{reader.describe(TILINGS_FILE)} is damaged")
        return tilings

    return EncodedManifest(manifest, data, reader.storage.first_intact(read_tilings))


def seal_within_limit(record: Manifest | RankIndex) -> bytes:
    # A reader that does not know the tag would take the checkpoint for damaged, and resume from an older one.
    if OBJECT_MARK in (data := seal(record)):
        data = seal(replace(record, features=(*record.features, checksums.OBJECTS_FEATURE)))
    if len(data) > MAX_RECORD_BYTES:
        raise StateError(
            f"the state's plain values take {len(data)} bytes as JSON, and the limit is {MAX_RECORD_BYTES}; "
            "keep large ones as tensors or NumPy arrays"
        )
    return data
