"""How the consolidated form cuts a tensor into chunks, and the index that lists them."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Annotated

from msgspec import Meta, Struct

from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.checksums import MAX_BLOCK_BYTES, Checksum
from waypost.universal_format.manifest import StoredShape
from waypost.universal_format.rank_index import RankIndex

# The crc32c that follows a chunk's elements.
TRAILER_BYTES = 4
MAX_CHUNK_BYTES = 16 << 20
MAX_CHUNKS = 1 << 22

_BAND_BYTES = MAX_CHUNK_BYTES
_MIN_CHUNK_BYTES = 3 << 19
# Narrower columns would cost all readers more in strided copies than they save the readers of column shards.
_MIN_COLUMN_BYTES = 64
_MAX_PADDING = 0.01
_COUNTS_TRIED = 64


class StoredArray(Struct, frozen=True):
    folder: str
    chunk_shape: StoredShape
    block_bytes: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
    # Little-endian 64-bit checksums of every block of every chunk, padding included, in row-major order of chunks.
    checksums: bytes


class ZarrIndex(RankIndex, frozen=True, kw_only=True):
    arrays: dict[str, StoredArray]
    # By folder, the checksum of each zarr.json. Only other tools read those.
    nodes: dict[str, Checksum]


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


def cell_count(shape: Shape, cell: Shape) -> int:
    return prod(-(-size // step) for size, step in zip(shape, cell, strict=True))


def cells(region: Box, cell: Shape) -> Iterator[Box]:
    """The boxes of shape `cell` that cover `region`, in row-major order. Those at its far edges may stick out."""
    if region.volume:
        for offset in product(*map(range, region.offset, region.end, cell)):
            yield Box(offset, cell)


def clipped(box: Box, shape: Shape) -> Box:
    return Box(box.offset, tuple(min(size, limit - at) for at, size, limit in zip(*box, shape, strict=True)))


def chunk_path(folder: str, chunk: Box) -> str:
    return ".".join([f"{folder}/c", *(str(start // size) for start, size in zip(*chunk, strict=True))])
