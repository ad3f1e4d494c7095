"""Encoding the consolidated form, band by band and in any order. The caller writes the files."""

import uuid
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from msgspec.structs import replace
from numpy.typing import NDArray

from waypost.errors import CorruptError, StateError, UsageError
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.checksums import (
    MAX_BLOCK_BYTES,
    ZARR_FEATURE,
    block_bytes_for,
    block_checksums,
    checksum_of,
    seal_of,
)
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.layout import WriteLayout
from waypost.universal_format.manifest import MANIFEST_FILE, Entry, Identity, Lineage, TensorEntry, checked_entries
from waypost.universal_format.rank_index import index_file
from waypost.universal_format.writer import ManifestWriter, encode_index
from waypost.universal_format.zarr.grid import (
    MAX_CHUNKS,
    TRAILER_BYTES,
    StoredArray,
    ZarrIndex,
    band_and_chunk,
    cell_count,
    cells,
    chunk_path,
    clipped,
)
from waypost.universal_format.zarr.nodes import array_folder, array_node, encode_nodes, node_path

# Every reader fetches the one index, so blocks grow once a checkpoint would have more than this many.
_BLOCKS_WANTED = 4 << 20


class _Array(NamedTuple):
    entry: TensorEntry
    folder: str
    band_shape: Shape
    chunk_shape: Shape
    chunk_bytes: int
    block_bytes: int


def bands(entry: TensorEntry) -> list[Box]:
    """Boxes of at most 16 MiB that cover the tensor once, in row-major order; none if it is empty."""
    band_shape, _ = band_and_chunk(entry.shape, DTYPES[entry.dtype].itemsize)
    return [clipped(band, entry.shape) for band in cells(Box.whole(entry.shape), band_shape)]


class ZarrWriter:
    """Encodes a Zarr checkpoint. It is immutable, so threads may share it; writers of equal entries share digests."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = [replace(entry, tiling=None) if isinstance(entry, TensorEntry) else entry for entry in entries]
        self._check_entries(dict.fromkeys(entry.name for entry in entries))
        tensors = {entry.name: entry for entry in self._entries if isinstance(entry, TensorEntry)}
        least_block_bytes = sum(entry.nbytes for entry in tensors.values()) // _BLOCKS_WANTED
        self._arrays = {
            name: _array_of(entry, array_folder(name, tensors), least_block_bytes) for name, entry in tensors.items()
        }

    def encode_band(
        self, entry: TensorEntry, band: Box, elements: NDArray[Any]
    ) -> tuple[list[tuple[str, memoryview]], str]:
        """The band's chunk files, by relative path, and the digest of them that `closing_files` needs."""
        array = self._arrays[entry.name]
        shape = array.entry.shape
        if (
            not (band.volume and band.lies_in(shape))
            or any(start % step for start, step in zip(band.offset, array.band_shape, strict=True))
            or band != clipped(Box(band.offset, array.band_shape), shape)
        ):
            raise UsageError(f"{band} is not one of the bands of {entry.name}")
        if (elements.shape, elements.itemsize) != (band.shape, DTYPES[array.entry.dtype].itemsize):
            raise UsageError(f"{entry.name}{band} cannot be made of {elements.dtype} {list(elements.shape)}")
        files, checksums = [], b""
        for chunk in cells(band, array.chunk_shape):
            part = clipped(chunk, shape)
            buffer = (np.empty if part == chunk else np.zeros)(array.chunk_bytes + TRAILER_BYTES, np.uint8)
            padded = buffer[:-TRAILER_BYTES].view(elements.dtype).reshape(chunk.shape)
            padded[part.slices(chunk.offset)] = elements[part.slices(band.offset)]
            contents = buffer.data
            contents[-TRAILER_BYTES:] = crc32c(contents[:-TRAILER_BYTES]).to_bytes(TRAILER_BYTES, "little")
            checksums += block_checksums(contents[:-TRAILER_BYTES], array.block_bytes).tobytes()
            files.append((chunk_path(array.folder, chunk), contents))
        return files, b64encode(checksums).decode()

    def closing_files(
        self,
        *,
        values: dict[str, Any],
        digests: Mapping[str, Sequence[str]],
        step: int | None,
        metrics: dict[str, float],
        lineage: Lineage,
        producer: dict[str, str],
        generators: dict[str, Any],
        non_finite: Iterable[str] = (),
    ) -> list[tuple[str, bytes]]:
        """The metadata files, in the order to write them once every chunk is durable. The manifest is the last."""
        self._check_entries(values)
        described = {array.folder: array_node(array.entry, array.chunk_shape) for array in self._arrays.values()}
        nodes = encode_nodes(described, step)
        index = encode_index(
            ZarrIndex(
                rank=0,
                files=[],
                held=[entry.name for entry in self._entries if entry.partial or not entry.everywhere],
                generators=generators,
                arrays={name: _stored(array, digests.get(name, ())) for name, array in self._arrays.items()},
                nodes={folder: checksum_of(node) for folder, node in nodes.items()},
            )
        )
        layout = WriteLayout(self._entries, tilings=[], always_per_rank=[], assignments=[])
        manifest = ManifestWriter(layout, producer, features=(ZARR_FEATURE,)).encode(
            identity=Identity(uuid.uuid4().hex, 1, 1),
            step=step,
            lineage=lineage,
            metrics=metrics,
            values=values,
            differing=(),
            indexes=[seal_of(index)],
            non_finite=non_finite,
        )
        files = [(node_path(folder), node) for folder, node in nodes.items()]
        return [*files, (index_file(0), index), (MANIFEST_FILE, manifest.data)]

    def _check_entries(self, values: dict[str, Any]) -> None:
        try:
            checked_entries(self._entries, values, "the state")
        except CorruptError as error:
            raise StateError(str(error)) from None


def _array_of(entry: TensorEntry, folder: str, least_block_bytes: int) -> _Array:
    itemsize = DTYPES[entry.dtype].itemsize
    band_shape, chunk_shape = band_and_chunk(entry.shape, itemsize)
    if cell_count(entry.shape, chunk_shape) > MAX_CHUNKS:
        raise StateError(f"{entry.name} has {entry.nbytes} bytes, too many for one Zarr array; use the sharded form")
    block_bytes = block_bytes_for(chunk_shape, itemsize)
    while block_bytes < least_block_bytes and 2 * block_bytes <= MAX_BLOCK_BYTES:
        block_bytes *= 2
    return _Array(entry, folder, band_shape, chunk_shape, prod(chunk_shape) * itemsize, block_bytes)


def _stored(array: _Array, digests: Sequence[str]) -> StoredArray:
    try:
        parts = [b64decode(digest, validate=True) for digest in digests]
    except ValueError:
        parts = []
    per_band = 8 * cell_count(array.band_shape, array.chunk_shape) * -(-array.chunk_bytes // array.block_bytes)
    if list(map(len, parts)) != [per_band] * cell_count(array.entry.shape, array.band_shape):
        raise UsageError(f"the digests of {array.entry.name} are not those of its bands; write it again")
    return StoredArray(array.folder, array.chunk_shape, array.block_bytes, b"".join(parts))
