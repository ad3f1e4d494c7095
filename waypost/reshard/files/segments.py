"""A file to write, as a list of segments. All sizes are known in advance, so any range can be written on its own."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from waypost.reshard.model.tensors import Tensor


class TensorSegment(NamedTuple):
    """A tensor's elements, row-major. It must begin at a multiple of its item size."""

    tensor: Tensor
    # Whether a later `CrcSegment` needs the CRC-32 of these bytes.
    crc: bool = False
    # If not 0, the XXH3 checksum of each block of this size is computed, and passed to `Output.closing`.
    block_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes


class CrcSegment(NamedTuple):
    """Bytes that `make` builds from the CRC-32 of each `TensorSegment` with `crc` since the previous `CrcSegment`."""

    nbytes: int
    make: Callable[[list[int]], bytes]


Segment = bytes | TensorSegment | CrcSegment


def size_of(segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else segment.nbytes


class OutputFile:
    def __init__(self, path: str, segments: Iterable[Segment]) -> None:
        self.path, self.segments = path, list(segments)

    @cached_property
    def starts(self) -> list[int]:
        """The offset of each segment, followed by the file's size."""
        return list(accumulate(map(size_of, self.segments), initial=0))

    @property
    def nbytes(self) -> int:
        return self.starts[-1]

    @property
    def tensors(self) -> list[Tensor]:
        return [segment.tensor for segment in self.segments if isinstance(segment, TensorSegment)]
