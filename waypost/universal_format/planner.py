"""Intersecting a wanted box with a tiling, the table of who holds which box. Every restore and conversion does this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from waypost.errors import CorruptError
from waypost.universal_format.boxes import Box, Shape, span_in, strides_of
from waypost.universal_format.checksums import checksum_of
from waypost.universal_format.manifest import TilingPlace

TILINGS_FILE = "tilings.bin"  # tensors that are cut alike share a table


@dataclass(frozen=True, eq=False)
class Tiling:
    """Boxes of one tensor and who has each: a row per box of holder, offset and shape."""

    rows: NDArray[np.int64]

    @classmethod
    def of(cls, held: Sequence[tuple[int, Box]], axes: int) -> "Tiling":
        rows = [(holder, *box.offset, *box.shape) for holder, box in held]
        return cls(np.array(rows, dtype="<i8").reshape(len(rows), 1 + 2 * axes))

    @property
    def holders(self) -> NDArray[np.int64]:
        return self.rows[:, 0]

    @property
    def offsets(self) -> NDArray[np.int64]:
        return self.rows[:, 1 : 1 + self.rows.shape[1] // 2]

    @property
    def shapes(self) -> NDArray[np.int64]:
        return self.rows[:, 1 + self.rows.shape[1] // 2 :]


@dataclass(frozen=True, slots=True)
class Overlap:
    """`part` of a wanted box lies in the box `source`, which `holder` has."""

    holder: int
    source: Box
    part: Box


def find_overlaps(wanted: Box, available: Tiling) -> list[Overlap]:
    starts = np.maximum(available.offsets, np.array(wanted.offset, dtype=np.int64))
    sizes = np.minimum(available.offsets + available.shapes, np.array(wanted.end, dtype=np.int64)) - starts
    hits = np.flatnonzero((sizes > 0).all(axis=1))
    columns = (available.holders, available.offsets, available.shapes, starts, sizes)
    return [
        Overlap(holder, Box(tuple(offset), tuple(shape)), Box(tuple(start), tuple(size)))
        for holder, offset, shape, start, size in zip(*(column[hits].tolist() for column in columns), strict=True)
    ]


def split_by_span(part: Box, source: Box, max_elements: int) -> Iterator[Box]:
    """Cut a non-empty `part` into boxes that each span at most `max_elements` of a row-major `source`."""
    first, stop = span_in(part, source)
    if stop - first <= max_elements:
        yield part
        return
    axis = next(axis for axis, size in enumerate(part.shape) if size > 1)
    # Cuts at powers of two from the source's origin fall on the edges of its checksum blocks.
    step = 1 << (max(1, max_elements // strides_of(source.shape)[axis]).bit_length() - 1)
    start, end = part.offset[axis], part.end[axis]
    for edge in range(start - (start - source.offset[axis]) % step, end, step):
        yield from split_by_span(part.cut(axis, max(edge, start), min(edge + step, end)), source, max_elements)


def encode_tilings(tilings: Sequence[Tiling]) -> tuple[bytes, list[TilingPlace]]:
    tables = [tiling.rows.tobytes() for tiling in tilings]
    places, start = [], 0
    for table in tables:
        places.append(TilingPlace(start, len(table), checksum_of(table)))
        start += len(table)
    return b"".join(tables), places


def decode_tiling(table: memoryview, place: TilingPlace, shape: Shape, world_size: int, where: str) -> Tiling:
    if checksum_of(table) != place.checksum:
        raise CorruptError(f"{where} is damaged: the table at byte {place.start} does not match its checksum")
    width = 1 + 2 * len(shape)
    if len(table) % (8 * width) == 0:
        tiling = Tiling(np.frombuffer(table, dtype="<i8").reshape(-1, width))
        if (
            (tiling.rows >= 0).all()
            and (tiling.holders < world_size).all()
            and (tiling.shapes <= np.array(shape, dtype=np.int64) - tiling.offsets).all()
        ):
            return tiling
    raise CorruptError(f"{where} is malformed: the table at byte {place.start} does not fit the shape {list(shape)}")
