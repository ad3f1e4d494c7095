"""The tilings file: which rank wrote which box. Tensors that are cut alike share one table."""

from collections.abc import Sequence

import numpy as np

from waypost.errors import CorruptError
from waypost.universal_format.boxes import Shape
from waypost.universal_format.checksums import checksum_of
from waypost.universal_format.manifest import TilingPlace
from waypost.universal_format.planner import Tiling

TILINGS_FILE = "tilings.bin"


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
