"""Encoding the consolidated form as other Zarr v3 tools expect it, band by band. The caller writes the files."""

import re
import uuid
from base64 import b64decode, b64encode
from collections.abc import Container, Iterable, Mapping, Sequence
from hashlib import sha256
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from msgspec.structs import replace
from numpy.typing import NDArray

from waypost.errors import CorruptError, StateError, UsageError
from waypost.universal_format import checksums, manifest, zarr_reader
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.layout import WriteLayout
from waypost.universal_format.rank_files import index_file
from waypost.universal_format.writer import ManifestWriter, seal_within_limit
from waypost.universal_format.zarr_reader import MAX_CHUNKS, TRAILER_BYTES, StoredArray, cell_count, cells

# Every reader fetches the one index, so blocks grow once a checkpoint would have more than this many.
_BLOCKS_WANTED = 4 << 20

_BAND_BYTES = zarr_reader.MAX_CHUNK_BYTES
_MIN_CHUNK_BYTES = 3 << 19
# Narrower columns would cost all readers more in strided copies than they save the readers of column shards.
_MIN_COLUMN_BYTES = 64
_MAX_PADDING = 0.01
_COUNTS_TRIED = 64
# No escaped name holds this, since it is not UTF-8.
_HASHED_FOLDER = "%FF"
# zarr-python takes a backslash for a slash, and tensorstore keeps the suffix for its lock files.
_NEEDS_ESCAPE = re.compile(r"%(?=[0-9A-Fa-f]{2})|[\x00-\x1f\\/]|\A\.(?=\.*\Z)|\A_(?=_)|\.(?=__lock\Z)")
_CONVERSION_NAMES = (manifest.UNFINISHED_FILE, manifest.WORK_FOLDER, manifest.SIDE_FOLDER)
_RESERVED_NAMES = (manifest.MANIFEST_FILE, index_file(0), *_CONVERSION_NAMES)
_NATIVE = re.compile(r"bool|u?int\d+|float(16|32|64)|complex(64|128)")


class _Array(NamedTuple):
    entry: manifest.TensorEntry
    folder: str
    band_shape: Shape
    chunk_shape: Shape
    chunk_bytes: int
    block_bytes: int


def band_and_chunk(shape: Shape, itemsize: int) -> tuple[Shape, Shape]:
    """The shapes of a tensor's bands and chunks. A band is a contiguous run of rows, and a chunk a column of a band."""
    if not shape or 0 in shape:
        return (1,) * len(shape), (1,) * len(shape)
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) * itemsize <= _BAND_BYTES)
    rows = _even_step(shape[axis], _BAND_BYTES // (prod(shape[axis + 1 :]) * itemsize))
    band = (*(1,) * axis, rows, *shape[axis + 1 :])
    if axis + 1 < len(shape):
        for cuts in (8, 4, 2):
            width = -(-shape[axis + 1] // cuts)
            chunk = (*band[: axis + 1], width, *band[axis + 2 :])
            if (
                prod(chunk) * itemsize >= _MIN_CHUNK_BYTES
                and prod(chunk[axis + 1 :]) * itemsize >= _MIN_COLUMN_BYTES
                and _padding(shape[axis + 1], width) <= _MAX_PADDING
            ):
                return band, chunk
    return band, band


def _even_step(size: int, most: int) -> int:
    """A step of at most `most` that nearly divides `size`, since Zarr pads the last chunk to full size."""
    fewest = -(-size // most)
    steps = [-(-size // count) for count in range(fewest, fewest + _COUNTS_TRIED)]
    return min(steps, key=lambda step: max(_padding(size, step), _MAX_PADDING))


def _padding(size: int, step: int) -> float:
    return -size % step / size


def clipped(box: Box, shape: Shape) -> Box:
    return Box(box.offset, tuple(min(size, limit - at) for at, size, limit in zip(*box, shape, strict=True)))


def bands(entry: manifest.TensorEntry) -> list[Box]:
    """Boxes of at most 16 MiB that cover the tensor once, in row-major order; none if it is empty."""
    band_shape, _ = band_and_chunk(entry.shape, manifest.DTYPES[entry.dtype].itemsize)
    return [clipped(band, entry.shape) for band in cells(Box.whole(entry.shape), band_shape)]


class ZarrWriter:
    """Takes bands in any order. It is immutable, so threads may share it; writers of equal entries share digests."""

    def __init__(self, entries: Sequence[manifest.Entry]) -> None:
        self._entries = [
            replace(entry, tiling=None) if isinstance(entry, manifest.TensorEntry) else entry for entry in entries
        ]
        self._check_entries(dict.fromkeys(entry.name for entry in entries))
        tensors = {entry.name: entry for entry in self._entries if isinstance(entry, manifest.TensorEntry)}
        least_block_bytes = sum(entry.nbytes for entry in tensors.values()) // _BLOCKS_WANTED
        self._arrays = {
            name: _array_of(entry, array_folder(name, tensors), least_block_bytes) for name, entry in tensors.items()
        }

    def encode_band(
        self, entry: manifest.TensorEntry, band: Box, elements: NDArray[Any]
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
        if (elements.shape, elements.itemsize) != (band.shape, manifest.DTYPES[array.entry.dtype].itemsize):
            raise UsageError(f"{entry.name}{band} cannot be made of {elements.dtype} {list(elements.shape)}")
        files, sums = [], b""
        for chunk in cells(band, array.chunk_shape):
            part = clipped(chunk, shape)
            buffer = (np.empty if part == chunk else np.zeros)(array.chunk_bytes + TRAILER_BYTES, np.uint8)
            padded = buffer[:-TRAILER_BYTES].view(elements.dtype).reshape(chunk.shape)
            padded[part.slices(chunk.offset)] = elements[part.slices(band.offset)]
            contents = buffer.data
            contents[-TRAILER_BYTES:] = crc32c(contents[:-TRAILER_BYTES]).to_bytes(TRAILER_BYTES, "little")
            sums += checksums.block_checksums(contents[:-TRAILER_BYTES], array.block_bytes).tobytes()
            files.append((zarr_reader.chunk_path(array.folder, chunk), contents))
        return files, b64encode(sums).decode()

    def closing_files(
        self,
        *,
        values: dict[str, Any],
        digests: Mapping[str, Sequence[str]],
        step: int | None,
        metrics: dict[str, float],
        lineage: manifest.Lineage,
        producer: dict[str, str],
        generators: dict[str, Any],
        non_finite: Iterable[str] = (),
    ) -> list[tuple[str, bytes]]:
        """The metadata files, in the order to write them once every chunk is durable. The manifest is the last."""
        self._check_entries(values)
        described = {array.folder: array_node(array.entry, array.chunk_shape) for array in self._arrays.values()}
        nodes = encode_nodes(described, step)
        record = zarr_reader.ZarrIndex(
            rank=0,
            files=[],
            held=[entry.name for entry in self._entries if entry.is_listed_by_holders],
            generators=generators,
            arrays={name: _stored(array, digests.get(name, ())) for name, array in self._arrays.items()},
            nodes={folder: checksums.checksum_of(node) for folder, node in nodes.items()},
        )
        index = seal_within_limit(record)
        layout = WriteLayout(self._entries, tilings=[], always_per_rank=[], assignments=[])
        encoded = ManifestWriter(layout, producer, features=(checksums.ZARR_FEATURE,)).encode(
            identity=manifest.Identity(uuid.uuid4().hex, 1, 1),
            step=step,
            lineage=lineage,
            metrics=metrics,
            values=values,
            differing=(),
            indexes=[checksums.seal_of(index)],
            non_finite=non_finite,
        )
        files = [(zarr_reader.node_path(folder), node) for folder, node in nodes.items()]
        return [*files, (index_file(0), index), (manifest.MANIFEST_FILE, encoded.data)]

    def _check_entries(self, values: dict[str, Any]) -> None:
        try:
            manifest.checked_entries(self._entries, values, "the state")
        except CorruptError as error:
            raise StateError(str(error)) from None


def _array_of(entry: manifest.TensorEntry, folder: str, least_block_bytes: int) -> _Array:
    itemsize = manifest.DTYPES[entry.dtype].itemsize
    band_shape, chunk_shape = band_and_chunk(entry.shape, itemsize)
    if cell_count(entry.shape, chunk_shape) > MAX_CHUNKS:
        raise StateError(f"{entry.name} has {entry.nbytes} bytes, too many for one Zarr array; use the sharded form")
    block_bytes = checksums.block_bytes_for(chunk_shape, itemsize)
    while block_bytes < least_block_bytes and 2 * block_bytes <= checksums.MAX_BLOCK_BYTES:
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


def array_folder(name: str, tensors: Container[str]) -> str:
    """The folder of a tensor's array: its percent-escaped name, or its hash if the name is empty or too long."""
    segments, start = [], 0
    for at in (found.start() for found in re.finditer("/", name)):
        # Any other slash would leave a segment empty, or put an array inside an array.
        if start < at < len(name) - 1 and name[:at] not in tensors:
            segments.append(_escaped(name[start:at], top=not start))
            start = at + 1
    segments.append(_escaped(name[start:], top=not start))
    folder = "/".join(segments)
    return folder if zarr_reader.is_valid_folder(folder) else f"{_HASHED_FOLDER}/{sha256(name.encode()).hexdigest()}"


def _escaped(segment: str, top: bool) -> str:
    if segment == zarr_reader.NODE_FILE or (top and segment in _RESERVED_NAMES):
        return segment.replace(".", "%2E")
    return _NEEDS_ESCAPE.sub(lambda found: f"%{ord(found[0]):02X}", segment)


def array_node(entry: manifest.TensorEntry, chunk_shape: Shape) -> dict[str, Any]:
    # One array of a type that zarr-python lacks would keep it from listing the whole group.
    stored = entry.dtype if _NATIVE.fullmatch(entry.dtype) else f"uint{8 * manifest.DTYPES[entry.dtype].itemsize}"
    tie = {} if entry.alias_of is None else {"alias_of": entry.alias_of}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": entry.shape,
        "data_type": stored,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": False if stored == "bool" else [0, 0] if stored.startswith("complex") else 0,
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        "attributes": {"name": entry.name, "dtype": entry.dtype, **tie},
    }


def encode_nodes(arrays: Mapping[str, dict[str, Any]], step: int | None) -> dict[str, bytes]:
    """By folder, the zarr.json of these arrays, of the groups above them, and lastly of the root, which repeats all."""
    group = {"zarr_format": 3, "node_type": "group", "attributes": {}}
    nodes = {folder[: found.start()]: group for folder in arrays for found in re.finditer("/", folder)} | {**arrays}
    # zarr-python loses siblings that are not listed together.
    nodes = {folder: nodes[folder] for folder in sorted(nodes, key=lambda folder: folder.split("/"))}
    inline = {"kind": "inline", "must_understand": False, "metadata": nodes}
    root = group | {"attributes": {"step": step}, "consolidated_metadata": inline}
    return {folder: msgspec.json.encode(node) for folder, node in (nodes | {"": root}).items()}
