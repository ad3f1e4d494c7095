"""A file that is yet to be written. Its size is known beforehand, so any range of it can be made on its own."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from waypost.reshard.model.tensors import Tensor


class Data(NamedTuple):
    """A tensor's elements, row-major. It must begin at a multiple of its item size."""

    tensor: Tensor
    # Whether a `Late` needs its CRC-32.
    crc: bool = False
    # If not 0, the XXH3 checksums of blocks of this size are kept for the closing files.
    block_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes


class Late(NamedTuple):
    """Bytes that depend on the CRC-32s of each `Data` with `crc` since the `Late` before."""

    nbytes: int
    make: Callable[[list[int]], bytes]


Segment = bytes | Data | Late


def size_of(segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else segment.nbytes


class File:
    def __init__(self, path: str, segments: Iterable[Segment]) -> None:
        self.path, self.segments = path, list(segments)

    @cached_property
    def starts(self) -> list[int]:
        """Of each segment, and then the file's end."""
        return list(accumulate(map(size_of, self.segments), initial=0))

    @property
    def nbytes(self) -> int:
        return self.starts[-1]

    @property
    def tensors(self) -> list[Tensor]:
        return [segment.tensor for segment in self.segments if isinstance(segment, Data)]
