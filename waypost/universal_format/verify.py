"""Checking every byte of a checkpoint."""

from collections.abc import Callable
from functools import partial

from fastcrc.crc32 import iscsi as crc32c

from waypost.errors import CorruptError
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import MAX_RECORD_BYTES, block_checksums, checksum_of
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.rank_files import StoredFile
from waypost.universal_format.reader import RankView, ShardedReader, StoredReader
from waypost.universal_format.transfer import ReadTarget, StoredPiece
from waypost.universal_format.zarr_reader import TRAILER_BYTES, ZarrReader, node_path


def find_damage(reader: StoredReader, ranks: slice = slice(None)) -> list[str]:
    """One message for each damaged file; none if it is whole. Several processes can share out the saving `ranks`."""
    if isinstance(reader, ZarrReader):
        return _consolidated_damage(reader)
    assert isinstance(reader, ShardedReader)
    shared = RankView(0, reader.entries, reader.manifest.values)
    found = _damage_from(_check_complete, reader, shared, list(reader.entries))

    def check_rank(rank: int) -> None:
        index = reader.read_index(rank)
        for file in index.files:
            found.extend(_damage_from(_check_file, reader, rank, file))
        if index.entries:
            _check_complete(reader, reader.view(rank), [entry.name for entry in index.entries])

    for rank in range(reader.manifest.world_size)[ranks]:
        found.extend(_damage_from(check_rank, rank))
    return list(dict.fromkeys(found))


def _check_complete(reader: ShardedReader, view: RankView, names: list[str]) -> None:
    tensors = [entry for name in names if isinstance(entry := view.entries.get(name), TensorEntry)]
    reader.plan(view, [(entry.name, ReadTarget(Box.whole(entry.shape))) for entry in tensors])


def _check_file(reader: ShardedReader, rank: int, file: StoredFile) -> None:
    reader.pieces_of(rank, file).verify(reader.storage)


def _consolidated_damage(reader: ZarrReader) -> list[str]:
    """Also checks what only other tools read: each zarr.json and crc32c, and the arrays of aliases."""
    try:
        nodes = reader.index_of_rank(0).nodes
    except CorruptError as error:
        return [str(error)]
    checks = [partial(_check_node, reader, folder, checksum) for folder, checksum in nodes.items()]
    for entry in reader.entries.values():
        if isinstance(entry, TensorEntry):
            checks += [partial(_check_chunk, reader, chunk) for chunk in reader.chunks(entry)]
    found = in_parallel((partial(_damage_from, check) for check in checks), reader.storage.read_threads)
    return [message for messages in found for message in messages]


def _damage_from(check: Callable[..., None], *arguments: object) -> list[str]:
    try:
        check(*arguments)
    except CorruptError as error:
        return [str(error)]
    return []


def _check_node(reader: ZarrReader, folder: str, checksum: str) -> None:
    if checksum_of(reader.storage.read(reader.path(node_path(folder)), MAX_RECORD_BYTES)) != checksum:
        raise CorruptError(f"{reader.describe(node_path(folder))} is damaged: its contents do not match its checksum")


def _check_chunk(reader: ZarrReader, chunk: StoredPiece) -> None:
    reader.check_size(chunk.path, chunk.nbytes + TRAILER_BYTES)
    data, trailer = memoryview(bytearray(chunk.nbytes)), memoryview(bytearray(TRAILER_BYTES))
    reader.storage.read_into(chunk.path, 0, [data, trailer])
    if block_checksums(data, chunk.block_bytes) != chunk.checksums or crc32c(data) != int.from_bytes(trailer, "little"):
        where = reader.storage.describe(chunk.path)
        raise CorruptError(f"{where} is damaged: {chunk.name} does not match its checksum")
