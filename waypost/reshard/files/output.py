"""What a target format plans to write: large files of known size, and the small ones that complete the checkpoint.

A large file is a list of segments. All sizes are known in advance, so any range of it can be written on its own.
"""

import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

from waypost.reshard.model.tensors import Array, Tensor
from waypost.universal_format.boxes import Box

_KEPT_FILES = 4


class TensorSegment(NamedTuple):
    """A tensor's elements, row-major. It must begin at a multiple of its item size."""

    tensor: Tensor
    # Whether a later `CrcSegment` needs the CRC-32 of these bytes.
    crc: bool = False
    # If not 0, the XXH3 checksum of each block of this size is computed, and passed to `Output.closing`.
    block_bytes: int = 0


class CrcSegment(NamedTuple):
    """Bytes that `make` builds from the CRC-32 of each `TensorSegment` with `crc` since the previous `CrcSegment`."""

    nbytes: int
    make: Callable[[list[int]], bytes]


Segment = bytes | TensorSegment | CrcSegment


def size_of(segment: Segment) -> int:
    if isinstance(segment, TensorSegment):
        return segment.tensor.nbytes
    return len(segment) if isinstance(segment, bytes) else segment.nbytes


@dataclass
class OutputFile:
    path: str
    segments: Sequence[Segment]
    # The tensors that the segments are cut from, if those are made again at each use.
    cut_from: Sequence[Tensor] | None = None

    @cached_property
    def starts(self) -> Sequence[int]:
        """The offset of each segment, followed by the file's size."""
        return array("Q", accumulate(map(size_of, self.segments), initial=0))

    @property
    def nbytes(self) -> int:
        return self.starts[-1]


def files_on_demand(makers: Mapping[str, Callable[[], list[Segment]]], cut_from: Sequence[Tensor]) -> list[OutputFile]:
    """Files of which only the last few used keep their segments, since all ranks' together would take gigabytes."""
    made, lock = lru_cache(_KEPT_FILES)(lambda path: makers[path]()), threading.Lock()

    def segments_of(path: str) -> list[Segment]:
        with lock:  # threads that write parts of one file would each lay it out
            return made(path)

    return [OutputFile(path, _OnDemand(partial(segments_of, path)), cut_from) for path in makers]


class _OnDemand(Sequence[Segment]):
    def __init__(self, get: Callable[[], list[Segment]]) -> None:
        self._get = get

    def __getitem__(self, at: Any) -> Any:
        return self._get()[at]

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())


class Band(NamedTuple):
    """A box of a tensor that is read once and encoded as several files, such as a row of Zarr chunks."""

    key: str
    tensor: Tensor
    box: Box
    # Takes the box's elements, and returns each file's path and bytes, and a digest.
    encode: Callable[[Array], tuple[list[tuple[str, memoryview]], str]]


class Digests(NamedTuple):
    """The checksums that were computed while writing, for `Output.closing`."""

    # By file: the block checksums of each `TensorSegment` that has `block_bytes`, in order.
    blocks: Mapping[str, bytes]
    # By key, in the order of the bands.
    bands: Mapping[str, Sequence[str]]


@dataclass
class Output:
    """A target's plan. The same contents must give the same plan in any process; only `closing` may read a clock."""

    files: list[OutputFile]
    # Returns the files to write once all others are durable. The last of them marks the target as complete.
    closing: Callable[[Digests], Sequence[tuple[str, bytes]]] = lambda _: ()
    bands: list[Band] = field(default_factory=list)
    # The target's URL names the only file, so that file's `path` is ignored.
    single_file: bool = False
    # The paths that `closing` writes, so that a clash with existing files shows before any work. Paths in a
    # folder that only this output can have may be left out.
    closing_paths: Sequence[str] = ()
    # For a spec with ranks: a regular expression for each path level, matching the files of any number of ranks.
    rank_files: str | None = None
    # Paths that the source has chosen, as a tokenizer's or a hook's. In a checkpoint they count as that one's own.
    carried: Sequence[str] = ()

    @property
    def paths(self) -> list[str]:
        return [*(file.path for file in self.files), *self.closing_paths]

    @classmethod
    def closed_by(
        cls, files: list[OutputFile], closing: Sequence[tuple[str, bytes]], carried: Iterable[str] = ()
    ) -> "Output":
        """An output whose closing files do not depend on the digests."""
        return cls(files, lambda _: closing, closing_paths=[path for path, _ in closing], carried=list(carried))
