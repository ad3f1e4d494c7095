"""Copying a checkpoint's files as they are from one store to another, verified on the way."""

import mmap

from waypost.errors import CorruptError
from waypost.universal_format.checksums import MAX_RECORD_BYTES, checksum_of
from waypost.universal_format.manifest import MANIFEST_FILE, Manifest
from waypost.universal_format.rank_index import RankIndex, StoredFile, index_file
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.storage import Readable, Storage
from waypost.universal_format.tilings import TILINGS_FILE
from waypost.universal_format.transfer import FilePieces, PieceCopy, ReadTarget, run_copies
from waypost.universal_format.writer import EncodedManifest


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
            raise CorruptError(f"{reader.storage.describe(reader.path(TILINGS_FILE))} is damaged")
        return tilings

    return EncodedManifest(manifest, data, reader.storage.first_intact(read_tilings))
