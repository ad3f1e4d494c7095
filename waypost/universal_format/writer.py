"""Writing the sharded form, or copying it between stores: each rank its data and then its index, the manifest last."""

import mmap
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from math import isfinite
from typing import Any, NamedTuple

from msgspec.structs import replace

from waypost.errors import CorruptError, StateError
from waypost.universal_format import checksums
from waypost.universal_format.checksums import MAX_RECORD_BYTES, check_readable, checksum_of, pre_encoded, seal
from waypost.universal_format.layout import WriteLayout
from waypost.universal_format.manifest import MANIFEST_FILE, Entry, Identity, Lineage, Manifest, TensorEntry
from waypost.universal_format.planner import TILINGS_FILE, encode_tilings
from waypost.universal_format.rank_files import RankIndex, StoredFile, index_file
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.storage import Readable, Storage
from waypost.universal_format.transfer import FilePieces, PieceCopy, ReadTarget, run_copies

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
    ) -> EncodedManifest:
        manifest = Manifest(
            version=checksums.FORMAT_VERSION,
            features=self._features,
            identity=identity,
            step=step,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            producer=self._producer,
            lineage=lineage,
            # JSON has no NaN or infinity, and a diverged loss must not cost the checkpoint.
            metrics={name: value for name, value in metrics.items() if isfinite(value)},
            non_finite=sorted(non_finite)[:_MAX_NON_FINITE],
            never_finite=never_finite,
            nbytes=self._nbytes,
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
    contents = memoryview(mmap.mmap(-1, pieces.nbytes, mmap.MAP_PRIVATE))
    source.first_intact(lambda: pieces.read_header(source, contents[: file.header_bytes]))
    places = [(piece, contents[piece.start : piece.start + piece.nbytes]) for piece in pieces]
    run_copies(source, [PieceCopy(piece, piece.box, ReadTarget(piece.box, into)) for piece, into in places])
    target.write(f"{folder}/{file.name}", contents)


def copy_rank(reader: ShardedReader, rank: int, target: Storage, folder: str) -> None:
    """Copy one rank's data files, and then its index."""
    index, data = reader.read_sealed(index_file(rank), RankIndex, reader.manifest.indexes[rank])
    for file in index.files:
        copy_data_file(reader.storage, reader.path(file.name), file, target, folder)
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
    if len(data := seal(record)) > MAX_RECORD_BYTES:
        raise StateError(
            f"the state's plain values take {len(data)} bytes as JSON, and the limit is {MAX_RECORD_BYTES}; "
            "keep large ones as tensors or NumPy arrays"
        )
    return data
