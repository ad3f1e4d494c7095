"""Checking every byte of a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

from waypost.errors import CorruptError
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import checksum_of
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.rank_index import StoredFile
from waypost.universal_format.reader import RankView, ShardedReader
from waypost.universal_format.transfer import Copy, Destination, run_copies


def find_damage(reader: ShardedReader) -> list[str]:
    """One message for each damaged file; none if the checkpoint is whole."""
    found: list[str] = []

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            found.append(str(error))

    with noting():
        _check_complete(reader, RankView(0, reader.entries, reader.manifest.values), list(reader.entries))
    for rank in range(reader.manifest.world_size):
        with noting():
            index = reader.read_index(rank)
            for file in index.files:
                with noting():
                    _check_file(reader, rank, file)
            if index.entries:
                _check_complete(reader, reader.view(rank), [entry.name for entry in index.entries])
    return list(dict.fromkeys(found))


def _check_complete(reader: ShardedReader, view: RankView, names: list[str]) -> None:
    tensors = [entry for name in names if isinstance(entry := view.entries.get(name), TensorEntry)]
    reader.plan(view, [(entry.name, Destination(Box.whole(entry.shape))) for entry in tensors])


def _check_file(reader: ShardedReader, rank: int, file: StoredFile) -> None:
    pieces = reader.pieces_of(rank, file)
    path, header = reader.path(file.name), memoryview(bytearray(file.header_bytes))
    reader.storage.read_into(path, 0, [header])
    if checksum_of(header) != file.header_checksum:
        raise CorruptError(f"{reader.storage.describe(path)} is damaged: its header does not match its checksum")
    run_copies(reader.storage, [Copy(piece, piece.box, Destination(piece.box)) for piece in pieces])
